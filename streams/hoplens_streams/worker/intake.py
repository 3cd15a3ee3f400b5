"""Decoding and checking what collectors send, before any stage sees it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hoplens_schemas import ipc, topics, wire
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.wire import WireError
from hoplens_streams.columns import integers
from hoplens_streams.pipeline import next_stage
from hoplens_streams.values import check_values
from hoplens_streams.worker import bulk
from hoplens_streams.worker.messages import Message
from hoplens_streams.worker.timelines import Labels

_MAX_NAME = 512
_MAX_TAPS = 256
_MAX_TAPS_TEXT = 32_768
_LABELS = ("recorded", topics.COMMAND_LABEL, "host", "taps", "expects", "begins_ns", "ends_ns")


class RowRange(NamedTuple):
    """One message's part of a table."""

    record: Record
    table: pa.Table
    first: int
    end: int
    latest_ns: int


class Decoded(NamedTuple):
    message: Message
    """Its value is kept only if it is refused."""
    size: int
    refusal: Exception | None
    source: str = ""
    """Empty if the header cannot be read."""
    labels: Labels = Labels()
    sequence: int = 0
    watermark_ns: int = 0
    time_ns: int | None = None
    """Of its latest row or its watermark, if it has either."""
    rows: RowRange | None = None


def decode_all(messages: Sequence[Message]) -> Iterator[Decoded]:
    groups: dict[tuple[Record, int], dict[int, bulk.Peeked]] = defaultdict(dict)
    for at, message in enumerate(messages):
        if peeked := bulk.peek(message.value):
            # A compressed batch has a longer head, and must not send the others the slow way.
            groups[peeked.record, ipc.head_bytes(peeked.batch)][at] = peeked
    together = {at: found for group in groups.values() for at, found in _decode_together(group)}
    for at, message in enumerate(messages):
        try:
            yield _checked(message, *together[at]) if at in together else _decode_alone(message)
        except Exception as error:  # Anyone may write to a public topic, and no message may stop the log.
            yield Decoded(message, len(message.value), error)


def joined(parts: Sequence[RowRange]) -> Batch:
    runs = [(parts[0].first, parts[0])]
    for before, part in pairwise(parts):
        follows = part.table is before.table and part.first == before.end
        runs.append((runs.pop()[0] if follows else part.first, part))
    tables = [last.table.slice(first, last.end - first) for first, last in runs]
    return Batch(parts[0].record, pa.concat_tables(tables).combine_chunks() if tables[1:] else tables[0])


def _decode_together(group: Mapping[int, bulk.Peeked]) -> list[tuple[int, tuple[bulk.Peeked, RowRange]]]:
    """Messages of one record, by index. Those that are unsound are found by halving, and left out."""
    messages = list(group.values())
    try:
        table, counts = bulk.read(messages)
        check_values(Batch(record := messages[0].record, table))
    except ValueError:
        items, half = list(group.items()), len(group) // 2
        return _decode_together(dict(items[:half])) + _decode_together(dict(items[half:])) if half else []
    firsts = counts.cumsum() - counts
    spans = np.column_stack([firsts, firsts + counts, np.maximum.reduceat(integers(table, "time"), firsts)])
    rows = (RowRange(record, table, *span) for span in spans.tolist())
    return list(zip(group, zip(messages, rows, strict=True), strict=True))


def _decode_alone(message: Message) -> Decoded:
    if message.problem:
        raise WireError(message.problem)
    if len(message.value) > topics.MAX_MESSAGE_BYTES:
        raise WireError(f"oversized: {len(message.value)} bytes, and the limit is {topics.MAX_MESSAGE_BYTES}")
    content = wire.decode(message.value)
    if content.batch is None:
        return _checked(message, content, None)
    record, table = content.batch.record, content.batch.table
    # The columns that it lacked have been added since `wire` weighed it.
    if table.get_total_buffer_size() > wire.MAX_UNPACKED_BYTES:
        raise WireError(f"oversized: its rows take {table.get_total_buffer_size()} bytes when unpacked")
    latest_ns = int(integers(table, "time").max(initial=0)) if record.topic else 0
    decoded = _checked(message, content, RowRange(record, table, 0, len(table), latest_ns))
    try:
        check_values(content.batch)
    except WireError as error:  # Its sequence number and watermark still count.
        return decoded._replace(message=message, refusal=error, rows=None)
    return decoded


def _checked(message: Message, header: wire.Message | bulk.Peeked, rows: RowRange | None) -> Decoded:
    source, sequence, watermark_ns = header.source, header.sequence, header.watermark_ns
    if not (0 < len(source) <= _MAX_NAME and source.isprintable()):
        raise WireError(f"source: expected up to {_MAX_NAME} printable characters")
    if not (0 <= sequence < END and BEGINNING <= watermark_ns <= END):
        raise WireError("sequence and watermark_ns must be between 0 and 2^63 - 1")
    time_ns = watermark_ns if BEGINNING < watermark_ns < END else None
    if rows is not None and rows.record.topic != message.partition.topic:
        raise WireError(f"{rows.record.name} does not belong in {message.partition.topic}")
    if rows is not None and rows.end > rows.first:
        time_ns = max(time_ns or 0, rows.latest_ns)
    else:
        rows = None
    labels = _labels(*map(header.labels.get, _LABELS))
    if labels.command and rows and next_stage(rows.record) is not None:
        raise WireError(f"a command cannot send {rows.record.name}")
    emptied = Message(message.partition, message.offset, message.appended_ns, b"", message.age_ms)
    return Decoded(emptied, len(message.value), None, source, labels, sequence, watermark_ns, time_ns, rows)


@lru_cache(maxsize=4096)
def _labels(*values: str | None) -> Labels:
    recorded, command, host, taps, expects, *span = values
    first, last = (END if ns is None else min(max(int(ns), BEGINNING), END) for ns in span)
    host = ascii(host or "")[:_MAX_NAME]
    return Labels(recorded is not None, command is not None, host, _names(taps), _names(expects), first, last)


def _names(label: str | None) -> tuple[str, ...]:
    if len(label or "") > _MAX_TAPS_TEXT:
        raise WireError(f"the labels taps and expects may each have {_MAX_TAPS_TEXT} characters")
    names = [] if label is None else json.loads(label)
    listed = isinstance(names, list) and len(names) <= _MAX_TAPS
    if not (listed and all(isinstance(name, str) and name.isprintable() for name in names)):
        raise WireError("the labels taps and expects must each be a JSON list of names")
    return tuple(names)
