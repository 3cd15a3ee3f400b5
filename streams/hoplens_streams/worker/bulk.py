"""Reading many small messages of one record in one call to Arrow.

Hosts send a few rows at a time, and a message's schema takes longer to parse and to compare than its rows.
Messages whose schema is byte for byte this release's are joined into one stream under a single schema.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import pyarrow as pa

from hoplens_schemas import ipc, topics, wire
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records import all_records

_AT_ONCE = 32
"""Arrow's objects for so many messages stay in the CPU's cache, which saves about a quarter of the time."""
_PREFIX = 8
"""A marker and a length stand before each part of a stream, and at its end."""
_HEADER_AT = 60, 1200
"""The bytes that may hold the header. What stands before it is of a fixed length."""
_HEADER = re.compile(
    rb'\{"format": %d, "source": "([ !#-\[\]-~]*)", "sequence": (0|[1-9][0-9]{0,18}), '
    rb'"watermark_ns": (0|[1-9][0-9]{0,18}), ("labels": [^\0]*)\0+' % wire.FORMAT_VERSION
)


class Peeked(NamedTuple):
    """A message whose rows have not been read."""

    source: str
    sequence: int
    watermark_ns: int
    labels: Mapping[str, str]
    record: Record
    rows: int
    batch: memoryview


def peek(data: bytes) -> Peeked | None:
    """None unless the message has the usual layout."""
    found = _HEADER.search(data, *_HEADER_AT)
    if found is None or len(data) > topics.MAX_MESSAGE_BYTES or (kind := _kind_of(found[4])) is None:
        return None
    labels, record, fields, row_bytes = kind
    batch_at = _batch_at(data)
    batch = memoryview(data)[batch_at:-_PREFIX]
    rows = ipc.uncompressed_rows(batch)
    if not (data.startswith(fields, found.end(), batch_at) and 0 < rows * row_bytes <= len(batch)):
        return None
    return Peeked(found[1].decode(), int(found[2]), int(found[3]), labels, record, rows, batch)


def read(messages: Sequence[Peeked]) -> pa.Table:
    """The rows of messages of one record. ValueError if any of them is unsound."""
    record, parts = messages[0].record, []
    schema = record.arrow.serialize()
    for first in range(0, len(messages), _AT_ONCE):
        stream = b"".join([schema, *(message.batch for message in messages[first : first + _AT_ONCE])])
        try:
            part = pa.ipc.open_stream(stream).read_all()
            part.validate(full=True)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(str(error)) from error
        parts.append(part.combine_chunks())
    table = pa.concat_tables(parts).combine_chunks()
    if len(table) != sum(message.rows for message in messages):
        raise ValueError("a message holds other rows than it says")
    return record.conform(table)


@lru_cache(maxsize=4096)
def _kind_of(rest: bytes) -> tuple[Mapping[str, str], Record, bytes, int] | None:
    """The labels, record and layout that the end of a header stands for. Most sources share them."""
    try:
        header = json.loads("{" + rest.decode())
        record, labels = all_records()[header["record"]], header["labels"]
        usual = header.keys() == {"labels", "record", "version"} and header["version"] == record.version
        usual &= all(type(text) is str for text in labels.values())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return (labels, record, *_layout(record)) if usual and record.topic else None


@cache
def _layout(record: Record) -> tuple[bytes, int]:
    """What follows the header in the record's schema, and the least that a row takes.

    Flatbuffers are written from the end, so those bytes are the same whatever the header.
    """
    data = wire.encode(wire.Message("", 0, 0, Batch(record, record.empty())))
    found = _HEADER.search(data)
    assert found is not None
    widths = (kind.bit_width // 8 if pa.types.is_primitive(kind) else 4 for kind in record.arrow.types)
    # The padding at the end depends on the header's length.
    return data[found.end() : _batch_at(data)].rstrip(b"\0"), sum(widths)


def _batch_at(data: bytes) -> int:
    return _PREFIX + int.from_bytes(data[4:_PREFIX], "little")
