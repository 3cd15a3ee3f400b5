"""Reads many small messages of one record at once.

Arrow takes as long over each column of a message as over a thousand rows, and hosts send a few rows at a
time. A message whose schema is byte for byte this release's has its buffers listed at known places, so a
column can be gathered from all such messages in one go. Whatever looks unusual is left to `wire.decode`.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas import wire
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records import all_records
from hoplens_streams.columns import NUMPY_TYPES, ranges

_MAX_BYTES = 48_000
"""Arrow is faster on a larger message."""
_PREFIX = 8
"""A marker and a length stand before each part of a stream, and at its end."""
_WORD = 8

Ints = NDArray[np.int64]


class Small(NamedTuple):
    """A message whose rows have not been read."""

    header: wire.Message
    record: Record
    batch: bytes


class _Layout(NamedTuple):
    fields: bytes
    """What follows the header in the schema. Flatbuffers are written from the end, so it never moves."""
    head: Ints
    """The words before a batch's body: some fixed ones, then a pair for each buffer and for each array."""
    fixed: NDArray[np.bool_]
    sizes_at: Ints
    """The words that hold the size of the body and the number of rows."""
    buffers_at: slice
    arrays_at: slice


def peek(data: bytes) -> Small | None:
    """The header of a small message in the usual layout."""
    if len(data) > _MAX_BYTES or (found := _split(data)) is None:
        return None
    text, fields, batch = found
    try:
        header = json.loads(text.decode())
        record, labels = all_records()[header["record"]], header["labels"]
        message = wire.Message(header["source"], header["sequence"], header["watermark_ns"], None, labels)
        usual = header["format"] == wire.FORMAT_VERSION and header["version"] == record.version
        usual &= all(type(text) is str for text in (message.source, *labels.values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    usual &= type(message.sequence) is int and type(message.watermark_ns) is int and not len(batch) % _WORD
    if usual and record.topic and fields == _layout(record).fields:
        return Small(message, record, batch)
    return None


def gather(messages: Sequence[Small]) -> tuple[pa.Table, Ints]:
    """The rows of messages of one record, and how many each had. ValueError if any of them is unsound."""
    record = messages[0].record
    bundle = _Bundle([message.batch for message in messages], _layout(record))
    owners = np.repeat(np.arange(len(messages)), bundle.rows)
    positions = ranges(np.zeros_like(bundle.rows), bundle.rows)
    columns = [bundle.array(kind, owners, positions) for kind in record.arrow.types]
    table = pa.Table.from_arrays(columns, schema=record.arrow)
    table.validate(full=True)
    _require(not any(c.null_count for c, f in zip(columns, record.fields, strict=True) if not f.nullable))
    return table, bundle.rows


class _Bundle:
    """Batches side by side. Its arrays must be read in the order of the schema."""

    def __init__(self, batches: list[bytes], layout: _Layout) -> None:
        self._bytes = np.frombuffer(b"".join(batches), np.uint8)
        sizes = np.fromiter(map(len, batches), np.int64, len(batches))
        _require((sizes > layout.head.nbytes).all())
        starts = sizes.cumsum() - sizes
        words = self._bytes.view(np.int64)
        heads = np.lib.stride_tricks.sliding_window_view(words, len(layout.head))[starts // _WORD].T.copy()
        _require((heads[layout.fixed] == layout.head[layout.fixed, None]).all())
        body, self.rows = heads[layout.sizes_at]
        _require((body == sizes - layout.head.nbytes - _PREFIX).all())
        _require(((self.rows > 0) & (self.rows <= body // _WORD)).all())
        buffers, arrays = heads[layout.buffers_at], heads[layout.arrays_at]
        offsets, lengths = buffers[::2], buffers[1::2]
        _require(((buffers >= 0) & (buffers <= body)).all() and not (offsets % _WORD).any())
        _require((offsets + lengths <= body).all() and (lengths.sum(axis=0) <= body).all())
        self._buffers = zip(offsets + starts + layout.head.nbytes, lengths, strict=True)
        self._null_counts = iter(arrays[1::2])
        self._most = body // 4

    def array(self, kind: pa.DataType, owners: Ints, positions: Ints) -> pa.Array:
        """The values at these positions of these batches."""
        has_nulls, validity, values = next(self._null_counts) != 0, next(self._buffers), next(self._buffers)
        buffers, children = [None], []
        if has_nulls.any():
            valid, doubtful = np.ones(len(owners), bool), has_nulls[owners]
            valid[doubtful] = self._bits(validity, owners[doubtful], positions[doubtful])
            buffers = [_packed(valid)]
        if pa.types.is_boolean(kind):
            buffers.append(_packed(self._bits(values, owners, positions)))
        elif kind.id in NUMPY_TYPES:
            buffers.append(pa.py_buffer(self._read(values, NUMPY_TYPES[kind.id], owners, positions)))
        else:
            first, end = (self._read(values, np.dtype(np.int32), owners, positions + n) for n in (0, 1))
            is_list = pa.types.is_list(kind)
            starts, limits = (None, self._most) if is_list else next(self._buffers)
            _require(((first >= 0) & (first <= end) & (end <= limits[owners])).all())
            counts = end - first
            buffers.append(pa.py_buffer(np.concatenate([[0], counts.cumsum()]).astype(np.int32)))
            if starts is None:
                children = [self.array(kind.value_type, owners.repeat(counts), ranges(first, counts))]
            else:
                buffers.append(pa.py_buffer(self._bytes[ranges(starts[owners] + first, counts)]))
        return pa.Array.from_buffers(kind, len(owners), buffers, children=children)

    def _read(self, buffer: tuple[Ints, Ints], kind: np.dtype[Any], owners: Ints, at: Ints) -> NDArray[Any]:
        starts, lengths = buffer
        _require((at < (lengths // kind.itemsize)[owners]).all())
        values: NDArray[Any] = self._bytes.view(kind)[(starts // kind.itemsize)[owners] + at]
        return values

    def _bits(self, buffer: tuple[Ints, Ints], owners: Ints, at: Ints) -> NDArray[np.bool_]:
        octets = self._read(buffer, np.dtype(np.uint8), owners, at >> 3)
        return np.asarray(octets >> (at & 7) & 1, bool)


def _packed(bits: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(bits, bitorder="little"))


def _require(condition: bool | np.bool_) -> None:
    if not condition:
        raise ValueError("a message is not laid out as usual")


def _split(data: bytes) -> tuple[bytes, bytes, bytes] | None:
    """A message's header, the rest of its schema, and its batch."""
    at = data.find(b'{"format"', _PREFIX, 200)
    if at < 0:
        return None
    end = at + int.from_bytes(data[at - 4 : at], "little")
    batch_at = _PREFIX + int.from_bytes(data[4:_PREFIX], "little")
    # The padding on both sides depends on the header's length.
    return data[at:end], data[end:batch_at].strip(b"\0"), data[batch_at:]


@cache
def _layout(record: Record) -> _Layout:
    """As Arrow writes this record. The words that differ between two samples are those that may vary."""
    heads = []
    for rows in (1, 100):
        columns = [pa.nulls(rows, kind) for kind in record.arrow.types]
        table = pa.Table.from_arrays(columns, schema=record.arrow)
        found = _split(wire.encode(wire.Message("", 0, 0, Batch(record, table))))
        assert found is not None
        _, fields, batch = found
        heads.append(np.frombuffer(batch[: _PREFIX + int.from_bytes(batch[4:_PREFIX], "little")], np.int64))
    kinds = [part for kind in record.arrow.types for part in _parts(kind)]
    arrays_at = len(heads[0]) - 2 * len(kinds)
    buffers_at = slice(arrays_at - 1 - 2 * sum(kind.num_buffers for kind in kinds), arrays_at - 1)
    fixed = heads[0] == heads[1]
    sizes_at = np.flatnonzero(~fixed[: buffers_at.start])
    fixed[buffers_at] = fixed[arrays_at:] = False
    return _Layout(fields, heads[0], fixed, sizes_at, buffers_at, slice(arrays_at, None))


def _parts(kind: pa.DataType) -> Iterator[pa.DataType]:
    yield kind
    if pa.types.is_list(kind):
        yield from _parts(kind.value_type)
