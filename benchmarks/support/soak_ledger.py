"""The accounts of `benchmarks.soak`. Messages are read with pyarrow alone, as docs/kafka.md describes."""

import hashlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from benchmarks.support.soak_traffic import TAPS
from benchmarks.support.soak_witness import sent_messages
from hoplens_schemas import topics
from hoplens_schemas.records import all_records
from tests.support.stack import Stack

_IN_MEMORY_S = 12
"""A message that is lost this soon before its collector's death cannot have met a full spool."""
_OPEN_S = 3
"""A request's own length, and the steps in which it is written and read."""
_CLIENT = ("client_ip", "client_port")
_UNWATCHED = """SELECT place, toFloat64(min(start)) AS first, toFloat64(max(end)) AS last
FROM gaps WHERE cause = 'unwatched' GROUP BY place"""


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


def _digest(value: bytes) -> bytes:
    return hashlib.sha256(value).digest()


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
        self._dropped = sum((run.dropped for run in runs), Counter())
        self._asked = {client for run in runs for client in run.asked}
        self._counts: Counter[str] = Counter()
        self._deaths: dict[str, float] = {}
        """When each packet collector that Kafka had heard of was killed, on the wall clock."""
        self._in_kafka: dict[bytes, Message] = {}
        for topic in topics.collector_topics():
            for value in (message.value() for message in stack.messages(topic)):
                self._counts["repeats"] += _digest(value) in self._in_kafka
                self._in_kafka[_digest(value)] = _read(value)
        self._keys: dict[str, list[tuple]] = defaultdict(list)
        sequences: dict[str, set[int]] = defaultdict(set)
        for message in self._in_kafka.values():
            sequences[message.source].add(message.sequence)
            if message.record:
                self._keys[message.record] += message.keys
        self._holes = {(s, n) for s, seen in sequences.items() for n in range(max(seen)) if n not in seen}
        for run in runs:
            self._enter(run)

    def problems(self) -> list[str]:
        """What does not add up, as the database stands now."""
        return [*self._collectors(), *self._requests(), *self._other_rows(), *self._gaps()]

    def table(self) -> str:
        counts, dropped = self._counts, self._dropped
        lines = {
            "Rows sent": counts["sent"],
            "… stored as they are": counts["stored"],
            "… replaced by their next revision": counts["revised"],
            "… joined into requests": counts["joined"],
            "… lost with a killed collector": counts["killed"],
            "… lost otherwise": counts["lost"],
            "Rows that collectors counted as `killed`, an upper bound": dropped["killed"],
            "Rows that collectors counted as `spool_full`": dropped["spool_full"],
            "Requests made": len(self._asked),
            "… stored, each once": self._stack.count("requests"),
            "… in lost rows": counts["measured"] - len(set(self._keys["exchanges"])),
            "… open or unread when their collector was killed, so in no row": counts["open"],
            "Packet collectors killed": len(self._deaths),
            "… with an `unwatched` gap over that moment, at both taps": counts["unwatched"],
            "Messages missing from a sequence": len(self._holes),
            "Messages in the view `gaps`, which also has those that came later": counts["gaps"],
            "Messages that Kafka got twice": counts["repeats"],
        }
        return "\n".join(
            ["| Ledger | Count |", "|---|---|", *(f"| {k} | {n:,.0f} |" for k, n in lines.items())]
        )

    def _enter(self, run: Run) -> None:
        measured, last_source = set(), None
        for moment, value in sent_messages(run.copy):
            arrived = self._in_kafka.get(_digest(value))
            message = arrived or _read(value)
            self._counts["sent"] += len(message.keys)
            if arrived and run.asked and run.killed_at is not None:
                last_source = message.source
            if message.record == "exchanges":
                measured.update(message.keys)
            if not arrived:
                in_memory = run.killed_at is not None and moment > run.killed_at - _IN_MEMORY_S
                self._counts["killed" if in_memory else "lost"] += len(message.keys)
        if last_source:
            self._deaths[last_source] = run.killed_at + time.time() - time.monotonic()
        latest = max((run.asked.get(client, 0) for client in measured), default=0)
        for client in run.asked.keys() - measured:
            was_open = run.killed_at is not None and run.asked[client] > latest - _OPEN_S
            self._counts["open" if was_open else "missed"] += 1
        self._counts["measured"] += len(measured)

    def _collectors(self) -> Iterator[str]:
        counts, killed = self._counts, self._dropped["killed"]
        if counts["lost"] != (others := self._dropped.total() - killed):
            yield f"{counts['lost']} rows never reached Kafka, but {others:.0f} were counted"
        # Some of those that Kafka had not confirmed have arrived all the same.
        if counts["killed"] > killed:
            yield f"kills lost {counts['killed']} rows, but {killed:.0f} were counted"
        arrived = sum(map(len, self._keys.values()))
        if counts["sent"] != arrived + counts["lost"] + counts["killed"]:
            yield f"{counts['sent']} rows were sent, which is not the {arrived} in Kafka and those lost"
        if counts["missed"]:
            yield f"{counts['missed']} requests were never measured"

    def _requests(self) -> Iterator[str]:
        arrived = set(self._keys["exchanges"])
        yield from self._compare("requests", _CLIENT, arrived)
        if strange := arrived - self._asked:
            yield f"{len(strange)} requests were never made, such as {min(strange)}"

    def _other_rows(self) -> Iterator[str]:
        stored = revised = joined = 0
        for name, keys in self._keys.items():
            record = all_records()[name]
            if not record.stored:
                joined += len(keys)
                continue
            yield from self._compare(name, record.key, set(keys))
            stored += self._stack.count(name)
            if record.revision:
                revised += len(keys) - len(set(keys))
            elif len(set(keys)) < len(keys):
                yield f"{name}: {len(keys) - len(set(keys))} rows were replaced by others with the same key"
        self._counts["stored"], self._counts["revised"], self._counts["joined"] = stored, revised, joined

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
        self._counts["gaps"] = len(noted)
        if unnoticed := self._holes - noted:
            yield f"{len(unnoticed)} missing messages are not in gaps, such as {min(unnoticed)}"
        spans = self._stack.store.rows(_UNWATCHED)
        told = Counter(
            source
            for source, moment in self._deaths.items()
            for span in spans
            if span["place"].startswith(f"{source} ") and span["first"] <= moment <= span["last"]
        )
        self._counts["unwatched"] = sum(times == len(TAPS) for times in told.values())
        if untold := [source for source in self._deaths if told[source] != len(TAPS)]:
            yield f"{len(untold)} killed collectors left no gap, such as {untold[0]}"
        if letters := self._stack.messages(topics.DEAD_LETTERS):
            yield f"{len(letters)} dead letters, such as {dict(letters[0].headers())}"
