"""What a task reads, and what it gives to be written."""

import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from confluent_kafka import KafkaException

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import BEGINNING
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.records.gaps import GAPS
from hoplens_streams.worker import metrics

INTERNAL = "hoplens.internal."
STEP_BITS = 28
"""Steps and checkpoints are numbered by an offset shifted so far, to rank above those of release 0.1."""
FATAL = (MemoryError, OSError, ImportError, InputError, KafkaException)
"""The machine is at fault, and not the rows. The worker ends, so that another replays them whole."""
_DEAD_LETTER_BYTES = 900_000

log = logging.getLogger(__name__)


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}/{self.number}"


COORDINATOR = Partition(INTERNAL + "route", 0)
ROUTERS = INTERNAL + "routers"


class Message(NamedTuple):
    partition: Partition
    offset: int
    appended_ns: int
    value: bytes
    age_ms: int = 0
    """How long it waited at its collector."""
    problem: str = ""
    """Why Kafka's client could not unpack it."""
    expired: int = 0
    """If not 0, this stands for so many messages that Kafka has deleted."""

    @property
    def origin(self) -> str:
        return f"{self.partition}@{self.offset}"

    @property
    def next_offset(self) -> int:
        return self.offset + (self.expired or 1)


class Watermark(NamedTuple):
    """How far a timeline has come in one step. It passes from stage to stage, behind that step's rows."""

    step: int = 0
    ns: int = BEGINNING
    taps: str = "[]"
    """A JSON list of the taps whose rows the stages should expect."""


class Outgoing(NamedTuple):
    partition: Partition
    value: bytes
    key: bytes | None = None
    headers: tuple[tuple[str, bytes], ...] = ()


@dataclass
class Output:
    early: list[Outgoing] = field(default_factory=list)
    """Rows that skip a stage. Kafka must have them before the watermark that covers them sets out."""
    messages: list[Outgoing] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    """For ClickHouse."""

    def dead_letter(self, stage: str, origin: str, value: bytes, reason: object) -> None:
        text = " ".join(str(reason).encode(errors="replace").decode().split())[:1000]
        log.warning("sent %s to %s: %r", origin, topics.DEAD_LETTERS, text)
        metrics.DEAD_LETTERS.labels(stage).inc()
        headers = {"reason": text, "origin": origin, "stage": stage, "bytes": str(len(value))}
        encoded = tuple((name, header.encode()) for name, header in headers.items())
        target = Partition(topics.DEAD_LETTERS, 0)
        self.messages.append(Outgoing(target, value[:_DEAD_LETTER_BYTES], headers=encoded))

    def dead_rows(self, stage: str, batch: Batch, reason: object) -> None:
        for table in topics.cut(batch.table):
            value = wire.encode(wire.Message(stage, 0, BEGINNING, Batch(batch.record, table)))
            self.dead_letter(stage, f"{len(table)} rows of {batch.record.name}", value, reason)

    def gap(self, time_ns: int, cause: str, place: str, lost: range, **span: Any) -> Batch:
        if lost:
            log.warning("gap in %s: messages %d to %d are %s", place, lost.start, lost.stop - 1, cause)
            metrics.GAPS.labels(cause).inc(len(lost))
        row = {"time": time_ns, "cause": cause, "place": place, "first": lost.start, "messages": len(lost)}
        self.batches.append(Batch(GAPS, GAPS.from_rows([row | span])))
        return self.batches[-1]

    def expired(self, time_ns: int, message: Message) -> None:
        self.gap(time_ns, "expired", str(message.partition), range(message.offset, message.next_offset))
