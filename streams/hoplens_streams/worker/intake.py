"""Checking what collectors send, before any stage sees it."""

import ipaddress
import json
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import BEGINNING, END, MILLISECOND
from hoplens_schemas.fields import TIME
from hoplens_schemas.record import Batch
from hoplens_schemas.wire import WireError
from hoplens_streams.worker.effects import Entry
from hoplens_streams.worker.timelines import Sighting

_LATEST_NS = 2**62
"""Leaves room to add any window to a time."""
_MAX_NAME = 512
_MAX_TAPS = 256


class Arrival(NamedTuple):
    message: wire.Message
    sighting: Sighting | None
    """None if the message holds no time."""


def read(entry: Entry) -> Arrival:
    """Decode a collector's message, or raise the reason why it cannot be used."""
    if len(entry.value) > topics.MAX_MESSAGE_BYTES:
        raise WireError(f"oversized: {len(entry.value)} bytes, and the limit is {topics.MAX_MESSAGE_BYTES}")
    message = wire.decode(entry.value)
    if not (0 < len(message.source) <= _MAX_NAME and message.source.isprintable()):
        raise WireError(f"source: expected up to {_MAX_NAME} printable characters")
    if not (0 <= message.sequence < END and BEGINNING <= message.watermark_ns <= END):
        raise WireError("sequence and watermark_ns must be between 0 and 2^63 - 1")
    time_ns = message.watermark_ns if BEGINNING < message.watermark_ns < END else None
    if message.batch is not None:
        record, table = message.batch.record, message.batch.table
        if record.topic != entry.place.topic:
            raise WireError(f"{record.name} does not belong in {entry.place.topic}")
        if table.get_total_buffer_size() > 16 * topics.MAX_MESSAGE_BYTES:
            raise WireError(f"oversized: its rows take {table.get_total_buffer_size()} bytes when unpacked")
        if len(table):
            time_ns = max(time_ns or 0, int(table["time"].to_numpy().view("i8").max()))
    labels = message.labels
    taps, expects = _names(labels.get("taps", "[]")), _names(labels.get("expects", "[]"))
    if time_ns is None:
        return Arrival(message, None)
    sent_ns = entry.appended_ns - entry.age_ms * MILLISECOND
    span = (min(max(int(labels.get(name, END)), BEGINNING), END) for name in ("begins_ns", "ends_ns"))
    return Arrival(message, Sighting(time_ns, sent_ns, "recorded" in labels, taps, expects, *span))


def check_values(batch: Batch) -> None:
    """A stage would fail on these long after the message that held them could be told apart."""
    for field in batch.record.fields:
        column = batch.table[field.name]
        if field.type is TIME:
            least, most = (end.as_py() or 0 for end in pc.min_max(column.cast(pa.int64())).values())
            if least < 0 or most > _LATEST_NS:
                raise WireError(f"{batch.record.name}.{field.name}: a time is before 1970 or after 2116")
        elif field.name.endswith("_ip") and field.type.arrow == pa.string():
            for text in column.unique().drop_null().to_pylist():
                if not _is_address(text):
                    raise WireError(f"{batch.record.name}.{field.name}: {text!r:.80} is not an IP address")


@lru_cache(maxsize=65_536)
def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


@lru_cache(maxsize=256)
def _names(label: str) -> tuple[str, ...]:
    names = json.loads(label)
    if not (isinstance(names, list) and len(names) <= _MAX_TAPS and all(isinstance(n, str) for n in names)):
        raise WireError("the labels taps and expects must each be a JSON list of names")
    return tuple(names)
