"""Reads many messages of one record at once.

Arrow takes as long over each column of a message as over a thousand rows, and hosts send a few rows at a
time. A message whose schema is byte for byte this release's has its buffers listed at known places, so a
column can be gathered from all such messages in one go. Whatever looks unusual is left to `wire.decode`.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas import topics, wire
from hoplens_schemas.jit import entry
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records import all_records
from hoplens_streams.columns import NUMPY_TYPES

_PREFIX = 8
"""A marker and a length stand before each part of a stream, and at its end."""
_WORD = 8
_HEADER_AT = 60, 1200
"""The bytes that may hold the header. What stands before it is of a fixed length."""
_HEADER = re.compile(
    rb'\{"format": %d, "source": "([ !#-\[\]-~]*)", "sequence": (0|[1-9][0-9]{0,18}), '
    rb'"watermark_ns": (0|[1-9][0-9]{0,18}), ("labels": [^\0]*)\0+' % wire.FORMAT_VERSION
)
_OFFSET = np.dtype(np.int32)

Ints = NDArray[np.int64]


class Peeked(NamedTuple):
    """A message whose rows have not been read."""

    source: str
    sequence: int
    watermark_ns: int
    labels: Mapping[str, str]
    record: Record
    batch: memoryview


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


def peek(data: bytes) -> Peeked | None:
    """The header of a message in the usual layout."""
    found = _HEADER.search(data, *_HEADER_AT)
    if found is None or len(data) > topics.MAX_MESSAGE_BYTES:
        return None
    source, sequence, watermark_ns, rest = found.groups()
    if (kind := _kind_of(rest)) is None:
        return None
    labels, record, fields = kind
    batch_at = _batch_at(data)
    if not data.startswith(fields, found.end(), batch_at) or (len(data) - batch_at) % _WORD:
        return None
    batch = memoryview(data)[batch_at:]
    return Peeked(source.decode(), int(sequence), int(watermark_ns), labels, record, batch)


@lru_cache(maxsize=1024)
def _kind_of(rest: bytes) -> tuple[Mapping[str, str], Record, bytes] | None:
    """The labels, record and schema that the end of a header stands for. Most sources share them."""
    try:
        header = json.loads("{" + rest.decode())
        record, labels = all_records()[header["record"]], header["labels"]
        usual = header.keys() == {"labels", "record", "version"} and header["version"] == record.version
        usual &= all(type(text) is str for text in labels.values())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return (labels, record, _layout(record).fields) if usual and record.topic else None


def gather(messages: Sequence[Peeked]) -> tuple[pa.Table, Ints]:
    """The rows of messages of one record, and how many each had. ValueError if any of them is unsound."""
    record = messages[0].record
    bundle = _Bundle([message.batch for message in messages], _layout(record))
    runs = _Runs.of(np.zeros_like(bundle.rows), bundle.rows)
    columns = [bundle.array(kind, runs) for kind in record.arrow.types]
    table = pa.Table.from_arrays(columns, schema=record.arrow)
    table.validate(full=True)
    _require(not any(c.null_count for c, f in zip(columns, record.fields, strict=True) if not f.nullable))
    return table, bundle.rows


class _Runs(NamedTuple):
    """Which of an array's values are wanted from each batch."""

    firsts: Ints
    counts: Ints
    total: int

    @classmethod
    def of(cls, firsts: Ints, counts: Ints) -> "_Runs":
        return cls(firsts, counts, int(counts.sum()))


class _Bundle:
    """Batches side by side. Its arrays must be read in the order of the schema."""

    def __init__(self, batches: list[memoryview], layout: _Layout) -> None:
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

    def array(self, kind: pa.DataType, runs: _Runs) -> pa.Array:
        has_nulls, validity, values = next(self._null_counts) != 0, next(self._buffers), next(self._buffers)
        buffers, children = [self._bits(validity, runs, has_nulls) if has_nulls.any() else None], []
        if pa.types.is_boolean(kind):
            buffers.append(self._bits(values, runs, np.ones_like(has_nulls)))
        elif kind.id in NUMPY_TYPES:
            buffers.append(self._values(values, NUMPY_TYPES[kind.id].itemsize, runs))
        else:
            offsets, inner = self._offsets(values, runs)
            buffers.append(offsets)
            if pa.types.is_list(kind):
                _require((inner.firsts + inner.counts <= self._most).all())
                children = [self.array(kind.value_type, inner)]
            else:
                buffers.append(self._values(next(self._buffers), 1, inner))
        return pa.Array.from_buffers(kind, runs.total, buffers, children=children)

    def _values(self, buffer: tuple[Ints, Ints], size: int, runs: _Runs) -> pa.Buffer:
        starts, lengths = buffer
        _require(((runs.firsts + runs.counts) * size <= lengths).all())
        words = self._bytes.view(f"u{size}")
        values = np.empty(runs.total, words.dtype)
        _copy_values(words, starts // size + runs.firsts, runs.counts, values)
        return pa.py_buffer(values)

    def _bits(self, buffer: tuple[Ints, Ints], runs: _Runs, present: NDArray[np.bool_]) -> pa.Buffer:
        """A batch in which they are not `present` gives ones."""
        starts, lengths = buffer
        _require((~present | (runs.firsts + runs.counts <= 8 * lengths)).all())
        bits = np.empty(runs.total, np.uint8)
        _copy_bits(self._bytes, np.where(present, 8 * starts + runs.firsts, -1), runs.counts, bits)
        return pa.py_buffer(np.packbits(bits, bitorder="little"))

    def _offsets(self, buffer: tuple[Ints, Ints], runs: _Runs) -> tuple[pa.Buffer, _Runs]:
        """Of texts or lists, counted on from batch to batch, and the runs of what these hold."""
        starts, lengths = buffer
        _require(((runs.counts == 0) | ((runs.firsts + runs.counts + 1) * _OFFSET.itemsize <= lengths)).all())
        offsets, (firsts, counts) = np.zeros(runs.total + 1, _OFFSET), np.zeros((2, len(starts)), np.int64)
        starts = starts // _OFFSET.itemsize + runs.firsts
        _require(_copy_offsets(self._bytes.view(_OFFSET), starts, runs.counts, offsets, firsts, counts))
        return pa.py_buffer(offsets), _Runs.of(firsts, counts)


@entry
def _copy_values(source: Any, starts: Any, counts: Any, target: Any) -> int:
    end = np.uint64(0)
    for run in range(len(starts)):
        # Unsigned indexes spare each access the test for a negative one.
        start, count = np.uint64(starts[run]), np.uint64(counts[run])
        for at in range(count):
            target[end + at] = source[start + at]
        end += count
    return 0


@entry
def _copy_bits(source: Any, starts: Any, counts: Any, target: Any) -> int:
    end = 0
    for run in range(len(starts)):
        for at in range(starts[run], starts[run] + counts[run]):
            target[end] = starts[run] < 0 or source[at >> 3] >> (at & 7) & 1
            end += 1
    return 0


@entry
def _copy_offsets(source: Any, starts: Any, counts: Any, target: Any, firsts: Any, spans: Any) -> bool:
    """False unless the offsets of each run start at 0 or above and never fall."""
    end = 0
    for run in range(len(starts)):
        if counts[run]:
            first = last = np.int64(source[starts[run]])
            shift = target[end] - first
            for at in range(starts[run] + 1, starts[run] + counts[run] + 1):
                if first < 0 or source[at] < last or source[at] + shift >= 1 << 31:
                    return False
                end, last = end + 1, np.int64(source[at])
                target[end] = last + shift
            firsts[run], spans[run] = first, last - first
    return True


def _require(condition: bool | np.bool_) -> None:
    if not condition:
        raise ValueError("a message is not laid out as usual")


def _batch_at(data: bytes) -> int:
    return _PREFIX + int.from_bytes(data[4:_PREFIX], "little")


@cache
def _layout(record: Record) -> _Layout:
    """As Arrow writes this record. The words that differ between two samples are those that may vary."""
    heads = []
    for rows in (1, 100):
        columns = [pa.nulls(rows, kind) for kind in record.arrow.types]
        table = pa.Table.from_arrays(columns, schema=record.arrow)
        data = wire.encode(wire.Message("", 0, 0, Batch(record, table)))
        found = _HEADER.search(data)
        assert found is not None
        # The padding after it depends on the header's length.
        fields, batch = data[found.end() : _batch_at(data)].rstrip(b"\0"), data[_batch_at(data) :]
        heads.append(np.frombuffer(batch[: _batch_at(batch)], np.int64))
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
