"""Kafka's record batches. Its clients unpack one to any size, so a small batch could end every worker."""

import mmap
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cramjam
import zstandard
from aiokafka.errors import CorruptRecordException
from aiokafka.record.util import calc_crc32c

from hoplens_schemas import topics
from hoplens_schemas.clock import MILLISECOND
from hoplens_streams.worker.effects import Entry, Place

MAX_UNPACKED_BYTES = 16 << 20
MAX_MESSAGES = 65_536
_MAX_HEADERS = 64
"""The age is looked for among so many."""

_HEAD = struct.Struct(">q8xBIHiqq14xi")
_LENGTH = struct.Struct(">i")
_LENGTH_AT, _LENGTH_END, _ATTRIBUTES_AT = 8, 12, 21
_FORMAT = 2
_CODEC_BITS, _APPEND_TIME_BIT, _CONTROL_BIT = 0x07, 0x08, 0x20
_AGE = topics.AGE_HEADER.encode()
_XERIAL = b"\x82SNAPPY\0"
_XERIAL_HEAD_BYTES = 16
_UNREADABLE = cramjam.DecompressionError, zstandard.ZstdError, ValueError, IndexError, struct.error


class _Head(NamedTuple):
    first: int
    format: int
    checksum: int
    attributes: int
    last: int
    """The last offset, less the first."""
    first_ms: int
    latest_ms: int
    messages: int


class Unpacked(NamedTuple):
    entries: list[Entry]
    end: int
    """The offset after the batch. Those before it may have no message."""


def split(fetched: bytes) -> Iterator[memoryview]:
    """The whole batches. A broker cuts its answer at any byte."""
    view, at = memoryview(fetched), 0
    while at + _HEAD.size <= len(view):
        end = at + _LENGTH_END + _LENGTH.unpack_from(view, at + _LENGTH_AT)[0]
        if not at + _HEAD.size <= end <= len(view):
            return
        yield view[at:end]
        at = end


class Unpacker:
    def __init__(self) -> None:
        self._plain = memoryview(mmap.mmap(-1, MAX_UNPACKED_BYTES))
        """Only the pages that were used take memory."""
        self._zstd = zstandard.ZstdDecompressor()
        self._codecs: dict[int, Callable[[memoryview, memoryview], int]] = {
            1: cramjam.gzip.decompress_into,
            2: _snappy_into,
            3: cramjam.lz4.decompress_into,
            4: self._zstd_into,
        }

    def unpack(self, place: Place, batch: memoryview) -> Unpacked:
        """A batch that cannot be read gives one entry with a `problem`.

        Raises CorruptRecordException if it is not what its producer sent, since another copy may be.
        """
        head = _Head._make(_HEAD.unpack_from(batch))
        if head.format != _FORMAT or calc_crc32c(batch[_ATTRIBUTES_AT:]) != head.checksum:
            raise CorruptRecordException(f"{place}@{head.first} is damaged, or in a format before Kafka 0.11")
        end = head.first + max(head.last, 0) + 1
        if head.attributes & _CONTROL_BIT:
            return Unpacked([], end)
        if not 0 <= head.messages <= MAX_MESSAGES:
            problem = f"oversized: a batch of {head.messages:,} messages, and the limit is {MAX_MESSAGES:,}"
        else:
            try:
                body = self._decompressed(batch[_HEAD.size :], head.attributes & _CODEC_BITS)
                return Unpacked(_entries(place, head, body), end)
            except _UNREADABLE:
                problem = f"its batch is unreadable, or unpacks to over {MAX_UNPACKED_BYTES:,} bytes"
        refused = Entry(place, head.first, head.latest_ms * MILLISECOND, bytes(batch), problem=problem)
        return Unpacked([refused], end)

    def _decompressed(self, body: memoryview, codec: int) -> memoryview:
        if codec and codec not in self._codecs:
            raise ValueError(f"codec {codec} is unknown")
        return self._plain[: self._codecs[codec](body, self._plain)] if codec else body

    def _zstd_into(self, packed: memoryview, target: memoryview) -> int:
        """Collectors use this codec. cramjam makes a new decoder for each call, which is most of the cost."""
        stream = self._zstd.stream_reader(packed, read_across_frames=True)
        size = stream.readinto(target)
        if size == len(target) and stream.read(1):
            raise ValueError("too large")
        return size


def _entries(place: Place, head: _Head, body: memoryview) -> list[Entry]:
    """aiokafka's compiled reader overflows on a huge length."""
    entries, end, previous = [], 0, -1
    for _ in range(head.messages):
        size, at = _number(body, end)
        end = at + size
        # A byte of attributes, which has no use, comes first.
        later_ms, at = _number(body, at + 1)
        number, at = _number(body, at)
        _, at = _field(body, at)
        value, at = _field(body, at)
        headers, at = _number(body, at)
        age_ms = 0
        for _ in range(min(headers, _MAX_HEADERS)):
            name, at = _field(body, at)
            text, at = _field(body, at)
            if name == _AGE and len(text) < 16 and bytes(text).isdigit():
                age_ms = int(bytes(text))
        if not (at <= end <= len(body) and previous < number <= head.last):
            raise ValueError("a message passes its end, or is out of order")
        time_ms = head.latest_ms if head.attributes & _APPEND_TIME_BIT else head.first_ms + later_ms
        entries.append(Entry(place, head.first + number, time_ms * MILLISECOND, bytes(value), age_ms))
        previous = number
    return entries


def _number(body: memoryview, at: int) -> tuple[int, int]:
    """A signed number, seven bits to a byte and its sign in the lowest, and where it ends."""
    bits = byte = body[at]
    shift = 0
    while byte > 0x7F:
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise ValueError("a number is too long")
        byte = body[at]
        bits = bits & (1 << shift) - 1 | byte << shift
    return (bits >> 1) ^ -(bits & 1), at + 1


def _field(body: memoryview, at: int) -> tuple[memoryview, int]:
    """The bytes after a length, and where they end. NULL has a length of -1."""
    size, at = _number(body, at)
    end = at + size if size > 0 else at
    return body[at:end], end


def _snappy_into(packed: memoryview, target: memoryview) -> int:
    """librdkafka sends one block, and Java's client several, each after its length."""
    if packed[: len(_XERIAL)] != _XERIAL:
        return cramjam.snappy.decompress_raw_into(packed, target)
    at, size = _XERIAL_HEAD_BYTES, 0
    while at < len(packed):
        start = at + _LENGTH.size
        at = start + max(_LENGTH.unpack_from(packed, at)[0], 0)
        size += cramjam.snappy.decompress_raw_into(packed[start:at], target[size:])
    return size
