"""What goes into the router and the stages' partitions, and what comes out."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas import incident_json, topics, wire
from hoplens_schemas.clock import BEGINNING
from hoplens_schemas.record import Batch
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.records.incidents import INCIDENTS
from hoplens_schemas.site import Site
from hoplens_streams import pipeline
from hoplens_streams.worker import metrics

INTERNAL = "hoplens.internal."
ROUTE = "route"
_DEAD_LETTER_BYTES = 900_000
_SURELY_FITS_BYTES = 400_000

log = logging.getLogger(__name__)


class Place(NamedTuple):
    topic: str
    partition: int

    def __str__(self) -> str:
        return f"{self.topic}/{self.partition}"


TICKS = Place(INTERNAL + ROUTE, 0)


class Entry(NamedTuple):
    """A message in a log."""

    place: Place
    offset: int
    appended_ns: int
    value: bytes
    age_ms: int = 0
    problem: str = ""
    """Why the batch that starts here was not unpacked. `value` is then the batch."""

    @property
    def origin(self) -> str:
        return f"{self.place}@{self.offset}"


class Skip(NamedTuple):
    """Offsets without a message: they have expired, or they hold transaction markers."""

    place: Place
    offsets: range
    expired: bool


class Mark(NamedTuple):
    """What the router decided for a timeline in one of its steps. It passes from stage to stage."""

    step: int = 0
    watermark_ns: int = BEGINNING
    taps: str = "[]"
    """A JSON list of the taps whose rows the stages should expect."""


class Parcel(NamedTuple):
    place: Place
    value: bytes
    headers: tuple[tuple[str, bytes], ...] = ()
    key: bytes | None = None


@dataclass
class Effects:
    first: list[Parcel] = field(default_factory=list)
    """Rows that pass over the next stage. They must be in their log before the watermark sets out."""
    then: list[Parcel] = field(default_factory=list)
    stored: list[Batch] = field(default_factory=list)

    def gap(self, time_ns: int, cause: str, place: str, numbers: range) -> None:
        log.warning("gap in %s: messages %d to %d are %s", place, numbers.start, numbers.stop - 1, cause)
        metrics.GAPS.labels(cause).inc(len(numbers))
        row = {"time": time_ns, "cause": cause, "place": place, "first": numbers.start}
        self.stored.append(Batch(GAPS, GAPS.from_rows([row | {"messages": len(numbers)}])))


def dead_letter(stage: str, origin: str, value: bytes, reason: object) -> Parcel:
    text = " ".join(str(reason).encode(errors="replace").decode().split())[:1000]
    log.warning("sent %s to %s: %r", origin, topics.DEAD_LETTERS, text)
    metrics.DEAD_LETTERS.labels(stage).inc()
    headers = {"reason": text, "origin": origin, "stage": stage, "bytes": str(len(value))}
    encoded = tuple((name, header.encode()) for name, header in headers.items())
    return Parcel(Place(topics.DEAD_LETTERS, 0), value[:_DEAD_LETTER_BYTES], encoded)


def dead_rows(stage: str, batch: Batch, reason: object) -> Iterator[Parcel]:
    for table in topics.cut(batch.table):
        value = wire.encode(wire.Message(stage, 0, BEGINNING, Batch(batch.record, table)))
        yield dead_letter(stage, f"{len(table)} rows of {batch.record.name}", value, reason)


def incident_parcels(batch: Batch) -> Iterator[Parcel]:
    for key, value in incident_json.messages(batch.table):
        yield Parcel(Place(topics.INCIDENTS, 0), value, key=key)


def _pieces(table: pa.Table, targets: NDArray[np.uint16]) -> Iterator[tuple[int, pa.Table]]:
    """Each partition's rows, in their order, in pieces that fit a message."""
    counts, first = np.bincount(targets), 0
    if np.count_nonzero(counts) > 1:
        table = table.take(np.argsort(targets, kind="stable"))
    small = table.get_total_buffer_size() < _SURELY_FITS_BYTES
    for partition in np.flatnonzero(counts).tolist():
        part = table.slice(first, counts[partition])
        first += len(part)
        yield from ((partition, piece) for piece in ([part] if small else topics.cut(part)))


class Forwarder:
    """Addresses one partition's output to the later stages.

    Its numbers follow from the offset being read, so a replay gives each message the same one.
    """

    def __init__(self, site: Site, source: str, after: int, partitions: int) -> None:
        self.sequence = 0
        self._source = source
        self._after = after
        self._partitions = partitions
        self._later = {i: stage(site) for i, stage in enumerate(pipeline.STAGES) if i > after}

    def rows(self, effects: Effects, timeline: str, batch: Batch) -> bool:
        """Send a batch to the stage that takes it. False if none does."""
        if batch.record is INCIDENTS:
            effects.then += incident_parcels(batch)
        index = pipeline.next_stage(batch.record, self._after)
        if index is None:
            return False
        stage = self._later[index]
        targets = stage.keys(batch) % np.uint64(self._partitions)
        parcels = effects.then if index == self._after + 1 else effects.first
        for partition, table in _pieces(batch.table, targets.astype(np.uint16)):
            value = self._encode(BEGINNING, Batch(batch.record, table), {"timeline": timeline})
            if len(value) > topics.MAX_MESSAGE_BYTES:
                effects.then.append(
                    dead_letter(stage.name, f"a row of {batch.record.name}", value, "oversized")
                )
            else:
                parcels.append(Parcel(Place(INTERNAL + stage.name, partition), value))
        return True

    def mark(self, effects: Effects, timeline: str, sender: int, mark: Mark) -> None:
        """Tell every partition of the next stage how far this one has come."""
        if stage := self._later.get(self._after + 1):
            labels = {"timeline": timeline, "sender": str(sender), "step": str(mark.step), "taps": mark.taps}
            value = self._encode(mark.watermark_ns, None, labels)
            effects.then += [Parcel(Place(INTERNAL + stage.name, p), value) for p in range(self._partitions)]

    def _encode(self, watermark_ns: int, batch: Batch | None, labels: dict[str, str]) -> bytes:
        self.sequence += 1
        return wire.encode(wire.Message(self._source, self.sequence, watermark_ns, batch, labels))
