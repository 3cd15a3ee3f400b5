"""Kafka's record batches, as aiokafka's producer makes them."""

import struct

from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c

CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
HEAD_BYTES = 61


def batch(values, first=0, codec="none", time_ms=1000, headers=(), control=False):
    builder = DefaultRecordBatchBuilder(2, CODECS[codec], False, -1, -1, -1, 1 << 30)
    for number, value in enumerate(values):
        builder.append(number, time_ms, b"key", value, list(headers))
    data = bytearray(builder.build())
    data[:8] = struct.pack(">q", first)
    data[22] |= 0x20 * control
    return sealed(data)


def sealed(data):
    """With the length and checksum that fit its bytes."""
    data = bytearray(data)
    data[8:12] = struct.pack(">i", len(data) - 12)
    data[17:21] = struct.pack(">I", calc_crc32c(bytes(data[21:])))
    return bytes(data)
