"""Reading the header of a message without Arrow, so that many of one record can be read together.

Hosts send a few rows at a time, and a message's schema takes longer to parse and to compare than its rows.
This serves the messages whose schema is byte for byte this release's.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas import ipc, topics, wire
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records import all_records
from hoplens_streams import concat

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
    batch: memoryview


def peek(data: bytes) -> Peeked | None:
    """None unless the message has the usual layout."""
    found = _HEADER.search(data, *_HEADER_AT)
    if found is None or len(data) > topics.MAX_MESSAGE_BYTES or (kind := _kind_of(found[4])) is None:
        return None
    labels, record, fields = kind
    batch_at = ipc.head_bytes(data)
    if not (data.startswith(fields, found.end(), batch_at) and data.endswith(ipc.END_OF_STREAM)):
        return None
    batch = memoryview(data)[batch_at : -len(ipc.END_OF_STREAM)]
    return Peeked(found[1].decode(), int(found[2]), int(found[3]), labels, record, batch) if batch else None


def read(messages: Sequence[Peeked]) -> tuple[pa.Table, NDArray[np.int64]]:
    """The rows of messages of one record, and how many each has. ValueError if any of them is unsound."""
    table, counts = concat.join(messages[0].record, [message.batch for message in messages])
    table.validate(full=True)
    if not 0 < counts.min() <= counts.max() <= wire.MAX_ROWS:
        raise ValueError("a message has no rows, or too many")
    return messages[0].record.conform(table), counts


@lru_cache(maxsize=4096)
def _kind_of(rest: bytes) -> tuple[Mapping[str, str], Record, bytes] | None:
    """The labels, record and layout that the end of a header stands for. Most sources share them."""
    try:
        header = json.loads("{" + rest.decode())
        record, labels = all_records()[header["record"]], header["labels"]
        usual = header.keys() == {"labels", "record", "version"} and header["version"] == record.version
        usual &= all(type(text) is str for text in labels.values())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return (labels, record, _fields(record)) if usual and record.topic else None


@cache
def _fields(record: Record) -> bytes:
    """What follows the header in the record's schema.

    Flatbuffers are written from the end, so those bytes are the same whatever the header.
    """
    data = wire.encode(wire.Message("", 0, 0, Batch(record, record.empty())))
    found = _HEADER.search(data)
    assert found is not None
    # The padding at the end depends on the header's length.
    return data[found.end() : ipc.head_bytes(data)].rstrip(b"\0")
