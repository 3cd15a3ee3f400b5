"""Joining many small Arrow IPC batches of one record into one, as bytes.

Arrow makes several objects for each column of each batch. To read, check and join a host's message of 8 rows
and 40 columns takes it 45 µs, and this compiled loop 3.
The layout is that of https://arrow.apache.org/docs/format/Columnar.html.
"""

import contextlib
from collections.abc import Sequence
from functools import cache
from typing import Any, Final, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas import ipc
from hoplens_schemas.jit import entry, kernel
from hoplens_schemas.record import Record

Serialized = bytes | memoryview
"""One uncompressed batch of a stream: a head, and a body that holds the columns' buffers."""

_BITS, _TEXT, _LIST = 0, -1, -2
"""Kinds of column. Any other is its values' width in bytes. A list's items are the column after it."""
_MAX_BYTES: Final = 1 << 30
"""Offsets have 32 bits."""
_SMALL_BYTES = 100_000
"""Arrow is as fast on larger batches."""


class _Head(NamedTuple):
    """A head's length, and the places of its numbers, in words of 8 bytes. All else in it is fixed."""

    words: int
    rows: int
    body_bytes: int
    columns: int
    """Each has a length and a count of NULLs."""
    buffers: int
    """Each has a start in the body and a length."""


def join(record: Record, batches: Sequence[Serialized]) -> tuple[pa.Table, NDArray[np.int64]]:
    """One table, and the rows of each batch. All is checked but the texts' encoding and the NULLs' places.

    Raises ValueError if a batch is unsound, or not laid out as this version of Arrow does it.
    """
    kinds, template, head = _layout(record)
    sizes = np.array([0, *map(len, batches)])
    if (sizes & 7).any() or sizes.sum() > _MAX_BYTES:
        raise ValueError("the batches are cut short, or too large to be one")
    words, starts = np.frombuffer(b"".join(batches), np.int64), sizes.cumsum() >> 3
    # Batches without NULLs may get bitmaps. Pages that stay untouched cost nothing.
    out, used = np.empty(2 * len(words) + len(kinds), np.int64), 0
    with contextlib.suppress(IndexError):
        used = _join(words, starts, kinds, template, head, out)
    if not used:
        raise ValueError("a batch is unsound, or not laid out as expected")
    out.resize(used, refcheck=False)
    batch = pa.ipc.read_record_batch(pa.py_buffer(out.view(np.uint8)), record.arrow)
    return pa.Table.from_batches([batch]), words[starts[:-1] + head.rows]


def table_of(record: Record, batches: Sequence[Serialized]) -> pa.Table:
    """The rows of batches that are known to be sound, in one chunk."""
    if len(batches) > 1 and sum(map(len, batches)) < len(batches) * _SMALL_BYTES:
        with contextlib.suppress(ValueError):
            return join(record, batches)[0]
    aligned = (one if one.address % 8 == 0 else one.to_pybytes() for one in map(pa.py_buffer, batches))
    parts = [pa.ipc.read_record_batch(batch, record.arrow) for batch in aligned]
    return pa.Table.from_batches(parts, record.arrow).combine_chunks()


@cache
def _layout(record: Record) -> tuple[NDArray[np.int64], NDArray[np.int64], _Head]:
    """The kinds of its columns, the head of one batch, and where that has its numbers."""
    blank = pa.record_batch([pa.nulls(1, kind) for kind in record.arrow.types], schema=record.arrow)
    batch = blank.serialize().to_pybytes()
    head = batch[: ipc.head_bytes(batch)]
    places = _Head(len(head) // 8, *(at // 8 for at in ipc.places_of_numbers(head)))
    kinds = [kind for column in record.arrow.types for kind in _kinds(column)]
    return np.array(kinds), np.frombuffer(head, np.int64), places


def _kinds(kind: pa.DataType) -> list[int]:
    if pa.types.is_list(kind):
        return [_LIST, *_kinds(kind.value_type)]
    return [_TEXT if pa.types.is_string(kind) else kind.bit_width // 8]


@kernel
def _is_sound(batch: Any, kinds: Any, template: Any, head: _Head) -> Any:
    """Whether it has the template's head, and buffers of the right sizes that follow each other."""
    slot, taken, body_bytes = head.buffers, 0, batch[head.body_bytes]
    sound = body_bytes == 8 * (len(batch) - head.words)
    for number in range(len(kinds)):
        kind, column = kinds[number], head.columns + 2 * number
        rows, nulls = batch[column], batch[column + 1]
        sound &= 0 <= nulls <= rows <= 8 * body_bytes and (nulls == 0 or 8 * batch[slot + 1] >= rows)
        sound &= rows == batch[head.rows] or (number > 0 and kinds[number - 1] == _LIST)
        offsets = 4 * (rows + 1) if rows else 0
        sound &= batch[slot + 3] >= (offsets if kind < 0 else rows * kind if kind else (rows + 7) // 8)
        for _ in range(3 if kind == _TEXT else 2):
            start, size = batch[slot], batch[slot + 1]
            sound &= start & 7 == 0 and taken <= start and 0 <= size <= body_bytes - start
            slot, taken = slot + 2, start + size
    for at in range(head.words):
        if not (head.buffers <= at < slot or head.columns <= at < head.columns + 2 * len(kinds)):
            sound &= at in (head.rows, head.body_bytes) or batch[at] == template[at]
    return sound


@kernel
def _start(words: Any, batch: Any, slot: Any, head: _Head) -> Any:
    """The word at which one of a batch's buffers begins."""
    return batch + head.words + (words[batch + slot] >> 3)


@kernel
def _append(source: Any, size: Any, out: Any, at: Any) -> Any:
    """Copy so many bytes to a place, and return the place after them."""
    target = out[at : at + size]
    for byte in range(min(len(target), len(source))):
        target[byte] = source[byte]
    return at + size


@kernel
def _join_bits(words: Any, batches: Any, column: Any, slot: Any, validity: Any, head: _Head, out: Any) -> Any:
    """A column's Booleans or its validity. Returns whether each batch has as many NULLs as it says."""
    count, word, sound = 0, 0, True
    for batch in batches:
        first, nulls, zeros = _start(words, batch, slot, head), words[batch + column + 1], 0
        for row in range(words[batch + column]):
            bit = 1 if validity and nulls == 0 else words[first + (row >> 6)] >> (row & 63) & 1
            word, count, zeros = word | bit << (count & 63), count + 1, zeros + 1 - bit
            if count & 63 == 0:
                out[(count >> 6) - 1], word = word, 0
        sound &= zeros == nulls or not validity
    out[count >> 6] = word
    return sound


@kernel
def _join_offsets(
    words: Any, batches: Any, column: Any, slot: Any, is_text: Any, head: _Head, out: Any
) -> Any:
    """Returns whether each batch's rise from 0, to the count of its lists' items or within its text."""
    numbers, count, total, sound = words.view(np.int32), 0, 0, True
    out[0] = 0
    for batch in batches:
        first, rows, last = 2 * _start(words, batch, slot, head), words[batch + column], 0
        for at in range(first + 1, first + 1 + rows):
            sound &= numbers[at] >= last
            last, count = numbers[at], count + 1
            out[count] = total + last
        sound &= rows == 0 or numbers[first] == 0
        sound &= last <= words[batch + slot + 3] if is_text else last == words[batch + column + 2]
        total += last
    return sound


@kernel
def _close_buffer(out: Any, slot: Any, at: Any, size: Any, head: _Head) -> Any:
    """Enter the buffer that was written at a word, pad it with zeros, and return the word after it."""
    out[slot], out[slot + 1] = 8 * (at - head.words), size
    out[at + (size >> 3)] &= (1 << 8 * (size & 7)) - 1
    return at + ((size + 7) >> 3)


@entry
def _join(words: Any, starts: Any, kinds: Any, template: Any, head: _Head, out: Any) -> int:
    """The words written, or 0 if a batch is unsound. `starts` are the batches' first words, and their end."""
    batches, source, target, numbers = (
        starts[:-1],
        words.view(np.uint8),
        out.view(np.uint8),
        words.view(np.int32),
    )
    for number in range(len(batches)):
        if not _is_sound(words[starts[number] : starts[number + 1]], kinds, template, head):
            return 0
    at, slot = _append(template, head.words, out, 0), head.buffers
    for number in range(len(kinds)):
        kind, column, rows, nulls = kinds[number], head.columns + 2 * number, 0, 0
        for batch in batches:
            rows, nulls = rows + words[batch + column], nulls + words[batch + column + 1]
        out[column], out[column + 1] = rows, nulls
        if nulls and not _join_bits(words, batches, column, slot, True, head, out[at:]):
            return 0
        at, slot = _close_buffer(out, slot, at, (rows + 7) // 8 if nulls else 0, head), slot + 2
        if kind == _BITS:
            _join_bits(words, batches, column, slot, False, head, out[at:])
        elif kind < 0 and not _join_offsets(
            words, batches, column, slot, kind == _TEXT, head, out[at:].view(np.int32)
        ):
            return 0
        if kind <= 0:
            at, slot = (
                _close_buffer(out, slot, at, 4 * (rows + 1) if kind else (rows + 7) // 8, head),
                slot + 2,
            )
        if kind > 0 or kind == _TEXT:
            end = 8 * at
            for batch in batches:
                size = words[batch + column] * kind
                if size < 0:  # Texts end at their last offset.
                    size = numbers[2 * _start(words, batch, slot - 2, head) + words[batch + column]]
                end = _append(source[8 * _start(words, batch, slot, head) :], size, target, end)
            at, slot = _close_buffer(out, slot, at, end - 8 * at, head), slot + 2
    out[head.rows], out[head.body_bytes] = out[head.columns], 8 * (at - head.words)
    return int(at)
