"""Checking what collectors send, before any stage sees it."""

import ipaddress
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import BEGINNING, END, MILLISECOND
from hoplens_schemas.fields import LABEL, LABELS, TIME
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.wire import WireError
from hoplens_streams.columns import integers
from hoplens_streams.worker import bundles
from hoplens_streams.worker.effects import Entry
from hoplens_streams.worker.timelines import Sighting

MAX_LABEL_BYTES = 4096
"""Stages keep such texts for every node, session and job."""
_HELD_TEXTS = ("forwarded_for", "id")
_LATEST_NS = 2**62
"""Leaves room to add any window to a time."""
_MAX_NAME = 512
_MAX_TAPS = 256
_MAX_TAPS_TEXT = 32_768
_LABELS = ("recorded", "taps", "expects", "begins_ns", "ends_ns")
LEAST_BUNDLE = 8
_IPV4 = "^" + r"\.".join(["(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"] * 4) + "$"


class Rows(NamedTuple):
    """One message's part of a table."""

    record: Record
    table: pa.Table
    first: int
    end: int
    latest_ns: int


class Arrival(NamedTuple):
    source: str
    sequence: int
    watermark_ns: int
    rows: Rows | None
    sighting: Sighting | None
    """None if the message holds no time."""


def read_all(entries: Sequence[Entry]) -> Iterator[Arrival | Exception]:
    """Decode collectors' messages. In place of one that cannot be used comes the reason."""
    for entry, bundled in zip(entries, _bundled(entries), strict=True):
        try:
            yield _arrival(entry, *(bundled or _decode(entry)))
        except Exception as error:  # Anyone may write to a public topic, and no message may stop the log.
            yield error


def joined(parts: Sequence[Rows]) -> Batch:
    runs = [parts[0]]
    first = [parts[0].first]
    for part in parts[1:]:
        if part.table is runs[-1].table and part.first == runs[-1].end:
            runs[-1] = part
        else:
            runs.append(part)
            first.append(part.first)
    tables = (run.table.slice(at, run.end - at) for at, run in zip(first, runs, strict=True))
    return Batch(parts[0].record, pa.concat_tables(tables).combine_chunks())


def _bundled(entries: Sequence[Entry]) -> list[tuple[bundles.Peeked, Rows] | None]:
    groups: dict[Record, dict[int, bundles.Peeked]] = defaultdict(dict)
    for at, entry in enumerate(entries):
        if not entry.problem and (peeked := bundles.peek(entry.value)):
            groups[peeked.record][at] = peeked
    found: list[tuple[bundles.Peeked, Rows] | None] = [None] * len(entries)
    for record, group in groups.items():
        if len(group) < LEAST_BUNDLE:
            continue
        try:
            table, counts = bundles.gather(list(group.values()))
        except ValueError:
            continue
        ends = counts.cumsum()
        latest = np.maximum.reduceat(integers(table, "time"), ends - counts)
        spans = zip((ends - counts).tolist(), ends.tolist(), latest.tolist(), strict=True)
        for (at, peeked), (first, end, latest_ns) in zip(group.items(), spans, strict=True):
            found[at] = peeked, Rows(record, table, first, end, latest_ns)
    return found


def _decode(entry: Entry) -> tuple[wire.Message, Rows | None]:
    if entry.problem:
        raise WireError(entry.problem)
    if len(entry.value) > topics.MAX_MESSAGE_BYTES:
        raise WireError(f"oversized: {len(entry.value)} bytes, and the limit is {topics.MAX_MESSAGE_BYTES}")
    message = wire.decode(entry.value)
    if message.batch is None:
        return message, None
    record, table = message.batch.record, message.batch.table
    # The columns that it lacked have been added since `wire` weighed it.
    if table.get_total_buffer_size() > wire.MAX_UNPACKED_BYTES:
        raise WireError(f"oversized: its rows take {table.get_total_buffer_size()} bytes when unpacked")
    latest_ns = int(integers(table, "time").max(initial=0)) if record.topic else 0
    return message, Rows(record, table, 0, len(table), latest_ns)


def _arrival(entry: Entry, header: wire.Message | bundles.Peeked, rows: Rows | None) -> Arrival:
    source, sequence, watermark_ns, labels = (
        header.source,
        header.sequence,
        header.watermark_ns,
        header.labels,
    )
    if not (0 < len(source) <= _MAX_NAME and source.isprintable()):
        raise WireError(f"source: expected up to {_MAX_NAME} printable characters")
    if not (0 <= sequence < END and BEGINNING <= watermark_ns <= END):
        raise WireError("sequence and watermark_ns must be between 0 and 2^63 - 1")
    time_ns = watermark_ns if BEGINNING < watermark_ns < END else None
    if rows is not None:
        record, _, first, end, latest_ns = rows
        if record.topic != entry.place.topic:
            raise WireError(f"{record.name} does not belong in {entry.place.topic}")
        if end > first:
            time_ns = max(time_ns or 0, latest_ns)
        else:
            rows = None
    told = _told(*map(labels.get, _LABELS)) if labels else ()
    sent_ns = entry.appended_ns - entry.age_ms * MILLISECOND
    sighting = None if time_ns is None else Sighting(time_ns, sent_ns, *told)
    return Arrival(source, sequence, watermark_ns, rows, sighting)


@lru_cache(maxsize=1024)
def _told(
    recorded: str | None, taps: str | None, expects: str | None, begins_ns: str | None, ends_ns: str | None
) -> tuple[bool, tuple[str, ...], tuple[str, ...], int, int]:
    """What a source's labels say of it."""
    first, last = (END if ns is None else min(max(int(ns), BEGINNING), END) for ns in (begins_ns, ends_ns))
    return recorded is not None, _names(taps), _names(expects), first, last


def check_values(batch: Batch) -> None:
    """A stage would fail on these long after the message that held them could be told apart."""
    for field in batch.record.fields:
        if field.type is TIME:
            column = batch.table[field.name]
            least, most = (end.as_py() or 0 for end in pc.min_max(column.cast(pa.int64())).values())
            if least < 0 or most > _LATEST_NS:
                raise WireError(f"{batch.record.name}.{field.name}: a time is before 1970 or after 2116")
        elif (field.type in (LABEL, LABELS) or field.name in _HELD_TEXTS) and _longest(
            batch.table[field.name]
        ) > MAX_LABEL_BYTES:
            raise WireError(f"{batch.record.name}.{field.name}: a value has over {MAX_LABEL_BYTES} bytes")
        elif field.name.endswith("_ip") and field.type.arrow == pa.string():
            texts = batch.table[field.name].unique().drop_null()
            for text in texts.filter(pc.invert(pc.match_substring_regex(texts, _IPV4))).to_pylist():
                if len(text) > _MAX_NAME or not _is_address(text):
                    raise WireError(f"{batch.record.name}.{field.name}: {text!r:.80} is not an IP address")


def _longest(column: pa.ChunkedArray) -> int:
    texts = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    return int(pc.max(pc.binary_length(texts)).as_py() or 0)


@lru_cache(maxsize=65_536)
def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _names(label: str | None) -> tuple[str, ...]:
    if len(label or "") > _MAX_TAPS_TEXT:
        raise WireError(f"the labels taps and expects may each have {_MAX_TAPS_TEXT} characters")
    names = [] if label is None else json.loads(label)
    if not (isinstance(names, list) and len(names) <= _MAX_TAPS and all(isinstance(n, str) for n in names)):
        raise WireError("the labels taps and expects must each be a JSON list of names")
    return tuple(names)
