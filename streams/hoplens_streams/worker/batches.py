"""Kafka's record batches. Its clients unpack one to any size, so a small batch could end every worker."""

import mmap
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cramjam
import zstandard
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.util import calc_crc32c

from hoplens_schemas import topics
from hoplens_schemas.clock import MILLISECOND
from hoplens_streams.worker.effects import Entry, Place

MAX_UNPACKED_BYTES = 16 << 20
MAX_MESSAGES = 65_536

# First offset, length from the next field on, format, checksum, attributes, last offset less the first,
# latest time, and the number of messages.
_HEAD = struct.Struct(">qi4xBIHi8xq14xi")
_LENGTH = struct.Struct(">i")
_LENGTH_AT, _LENGTH_END, _ATTRIBUTES_AT = 8, 12, 21
_FORMAT = 2
_CODEC_BITS, _CONTROL_BIT = 0x07, 0x20
_XERIAL = b"\x82SNAPPY\0"
_XERIAL_HEAD_BYTES = 16
_UNREADABLE = (
    cramjam.DecompressionError,
    zstandard.ZstdError,
    CorruptRecordException,
    ValueError,
    struct.error,
)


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
        self._plain = memoryview(mmap.mmap(-1, _HEAD.size + MAX_UNPACKED_BYTES))
        """The batch as it would be without compression. Only the pages that were used take memory."""
        self._body = self._plain[_HEAD.size :]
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
        first, _, version, checksum, attributes, last, latest_ms, count = _HEAD.unpack_from(batch)
        if version != _FORMAT or calc_crc32c(batch[_ATTRIBUTES_AT:]) != checksum:
            raise CorruptRecordException(f"{place}@{first} is damaged, or in a format before Kafka 0.11")
        end = first + max(last, 0) + 1
        if attributes & _CONTROL_BIT:
            return Unpacked([], end)
        if not 0 <= count <= MAX_MESSAGES:
            problem = f"oversized: a batch of {count:,} messages, and the limit is {MAX_MESSAGES:,}"
        else:
            try:
                return Unpacked(_entries(place, self._decompressed(batch, attributes), first, end), end)
            except _UNREADABLE:
                problem = f"its batch is unreadable, or unpacks to over {MAX_UNPACKED_BYTES:,} bytes"
        return Unpacked([Entry(place, first, latest_ms * MILLISECOND, bytes(batch), problem=problem)], end)

    def _decompressed(self, batch: memoryview, attributes: int) -> memoryview:
        if not (codec := attributes & _CODEC_BITS):
            return batch
        if codec not in self._codecs:
            raise ValueError(f"codec {codec} is unknown")
        size = self._codecs[codec](batch[_HEAD.size :], self._body)
        self._plain[: _HEAD.size] = batch[: _HEAD.size]
        self._plain[_ATTRIBUTES_AT + 1] &= ~_CODEC_BITS
        return self._plain[: _HEAD.size + size]

    def _zstd_into(self, packed: memoryview, target: memoryview) -> int:
        """Collectors use this codec. cramjam makes a new decoder for each call, which is most of the cost."""
        stream = self._zstd.stream_reader(packed, read_across_frames=True)
        size = stream.readinto(target)
        if size == len(target) and stream.read(1):
            raise ValueError("too large")
        return size


def _entries(place: Place, batch: memoryview, first: int, end: int) -> list[Entry]:
    entries = []
    for record in DefaultRecordBatch(batch):
        if not first <= record.offset < end:
            raise ValueError("its offsets are out of order")
        first, age_ms = record.offset + 1, 0
        for name, age in record.headers:
            if name == topics.AGE_HEADER and age and age.isdigit() and len(age) < 16:
                age_ms = int(age)
        appended_ns = (record.timestamp or 0) * MILLISECOND
        entries.append(Entry(place, record.offset, appended_ns, record.value or b"", age_ms))
    return entries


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
