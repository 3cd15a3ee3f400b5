"""The accounts of `benchmarks.soak`. Messages are read with pyarrow alone, as docs/kafka.md describes."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from benchmarks.soak_witness import sent_messages
from hoplens_schemas import topics
from hoplens_schemas.records import all_records
from tests.support.stack import Stack

_IN_MEMORY_S = 12
"""A message that is lost this soon before its collector's death cannot have met a full spool."""
_OPEN_S = 3
"""A request's own length, and the steps in which it is written and read."""
_CLIENT = ("client_ip", "client_port")


@dataclass
class Run:
    """One life of a process."""

    copy: Path
    killed_at: float | None = None
    dropped: Counter[str] = field(default_factory=Counter)
    """Its own count, by reason."""
    asked: dict[tuple[str, int], float] = field(default_factory=dict)


class Message(NamedTuple):
    source: str
    sequence: int
    record: str | None
    keys: list[tuple]
    """Of each row: a request's client, or what identifies a stored row."""


def _keys(table: pa.Table, names: Iterable[str]) -> list[tuple]:
    columns = (table[name] for name in names)
    plain = (column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column for column in columns)
    return list(zip(*(column.to_pylist() for column in plain), strict=True))


def _read(value: bytes) -> Message:
    table = pa.ipc.open_stream(value).read_all()
    header = json.loads(table.schema.metadata[b"hoplens"])
    name = header.get("record")
    keys = _keys(table, all_records()[name].key or _CLIENT) if name else []
    return Message(header["source"], header["sequence"], name, keys)


class Ledger:
    """Made once every collector has ended."""

    def __init__(self, stack: Stack, runs: list[Run]) -> None:
        self._stack = stack
        self.lines: Counter[str] = Counter()
        delivered = [_read(m.value()) for topic in topics.collector_topics() for m in stack.messages(topic)]
        arrived = {message[:2]: message for message in delivered}
        self._arrived: dict[str | None, list[tuple]] = defaultdict(list)
        last: dict[str, int] = {}
        for message in arrived.values():
            self._arrived[message.record] += message.keys
            last[message.source] = max(message.sequence, last.get(message.source, 0))
        self.lines["messages that Kafka got twice"] = len(delivered) - len(arrived)
        self.lines["rows in Kafka"] = sum(map(len, self._arrived.values()))
        self._holes = {(s, n) for s, end in last.items() for n in range(end) if (s, n) not in arrived}
        self._dropped = sum((run.dropped for run in runs), Counter())
        self._asked = {client for run in runs for client in run.asked}
        for run in runs:
            self._enter(run, arrived)

    def _enter(self, run: Run, arrived: dict[tuple, Message]) -> None:
        measured = set()
        for moment, value in sent_messages(run.copy):
            message = _read(value)
            self.lines["rows sent"] += len(message.keys)
            if message.record == "exchanges":
                measured.update(message.keys)
            if message[:2] not in arrived:
                in_memory = run.killed_at is not None and moment > run.killed_at - _IN_MEMORY_S
                self.lines["rows lost in a kill" if in_memory else "rows lost otherwise"] += len(message.keys)
        latest = max((run.asked.get(client, 0) for client in measured), default=0)
        for client in run.asked.keys() - measured:
            was_open = run.killed_at is not None and run.asked[client] > latest - _OPEN_S
            self.lines["requests open or unread at a kill" if was_open else "requests never measured"] += 1
        self.lines["requests sent"] += len(measured)

    def problems(self) -> list[str]:
        """What does not add up, as the database stands now."""
        return [*self._collectors(), *self._requests(), *self._other_rows(), *self._gaps()]

    def table(self) -> str:
        counted = {f"rows counted as dropped: {reason}": n for reason, n in self._dropped.items() if n}
        rows = (
            f"| {name.capitalize()} | {n:,.0f} |" for name, n in sorted((dict(self.lines) | counted).items())
        )
        return "\n".join(["| Ledger | Count |", "|---|---|", *rows])

    def _collectors(self) -> Iterator[str]:
        lines, killed = self.lines, self._dropped["killed"]
        if lines["rows lost otherwise"] != (others := self._dropped.total() - killed):
            yield f"{lines['rows lost otherwise']} rows never reached Kafka, but {others:.0f} were counted"
        # Some of those that Kafka had not confirmed have arrived all the same.
        if lines["rows lost in a kill"] > killed:
            yield f"kills lost {lines['rows lost in a kill']} rows, but {killed:.0f} were counted"
        if lines["requests never measured"]:
            yield f"{lines['requests never measured']} requests were never measured"

    def _requests(self) -> Iterator[str]:
        self.lines["requests made"] = len(self._asked)
        arrived = set(self._arrived["exchanges"])
        self.lines["requests in Kafka"] = len(arrived)
        yield from self._compare("requests", _CLIENT, arrived)
        self.lines["requests stored"] = self._stack.count("requests")
        if strange := arrived - self._asked:
            yield f"{len(strange)} requests were never made, such as {min(strange)}"

    def _other_rows(self) -> Iterator[str]:
        stored = revised = joined = 0
        for name, keys in self._arrived.items():
            record = all_records().get(name)
            if record is None or not record.stored:
                joined += len(keys)
                continue
            yield from self._compare(name, record.key, set(keys))
            stored += self._stack.count(name)
            if record.revision:
                revised += len(keys) - len(set(keys))
            elif len(set(keys)) < len(keys):
                yield f"{name}: {len(keys) - len(set(keys))} rows were replaced by others with the same key"
        self.lines["rows in Kafka: stored as they are"] = stored
        self.lines["rows in Kafka: replaced by their next revision"] = revised
        self.lines["rows in Kafka: joined into requests"] = joined

    def _compare(self, view: str, names: tuple[str, ...], expected: set[tuple]) -> Iterator[str]:
        table = self._stack.store.arrow(f"SELECT {', '.join(names)} FROM {view}")
        found = Counter(_keys(table, names))
        for what, keys in (
            ("are not stored", expected - found.keys()),
            ("were never sent", found.keys() - expected),
            ("are stored twice", [key for key, times in found.items() if times > 1]),
        ):
            if keys:
                yield f"{view}: {len(keys)} rows {what}, such as {min(keys)}"

    def _gaps(self) -> Iterator[str]:
        gaps = self._stack.store.rows("SELECT place, first, messages FROM gaps")
        noted = {(gap["place"], gap["first"] + n) for gap in gaps for n in range(gap["messages"])}
        self.lines["messages missing within a sequence"] = len(self._holes)
        self.lines["messages in the view gaps"] = len(noted)
        if unnoticed := self._holes - noted:
            yield f"{len(unnoticed)} missing messages are not in gaps, such as {min(unnoticed)}"
        if letters := self._stack.messages(topics.DEAD_LETTERS):
            yield f"{len(letters)} dead letters, such as {dict(letters[0].headers())}"
