"""One partition of one stage: a function of its log. It does no I/O."""

import logging
from dataclasses import dataclass

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch
from hoplens_schemas.site import Site
from hoplens_streams import pipeline
from hoplens_streams.stage import Stage
from hoplens_streams.worker import metrics, snapshot
from hoplens_streams.worker.effects import Effects, Entry, Forwarder, dead_letter, dead_rows

_SEQUENCE_BITS = 20
_NO_MARK = (0, BEGINNING)

log = logging.getLogger(__name__)


@dataclass
class _Lane:
    """The stage for one timeline."""

    stage: Stage
    marks: list[tuple[int, int]]
    """The step and watermark that each partition of the stage before has reached."""
    done: tuple[int, int] = _NO_MARK


class Partition:
    def __init__(self, site: Site, pipeline_id: str, partitions: int, index: int, number: int) -> None:
        self.offset = 0
        """Of the next message."""
        self._site = site
        self._kind = pipeline.STAGES[index]
        self._name = self._kind.name
        self._number = number
        self._senders = partitions if index else 1
        self._forwarder = Forwarder(site, f"{self._name}/{number}@{pipeline_id}", index, partitions)
        self._seen: dict[str, int] = {}
        self._lanes: dict[str, _Lane] = {}

    @property
    def version(self) -> int:
        return self.offset

    def handle(self, entry: Entry) -> Effects:
        effects = Effects()
        self.offset = entry.offset + 1
        self._forwarder.sequence = entry.offset << _SEQUENCE_BITS
        try:
            advanced = self._take(wire.decode(entry.value))
        except MemoryError:
            raise
        except Exception as error:  # A replay would fail in the same way, so the message is set aside.
            effects.then.append(dead_letter(self._name, f"{entry.place}@{entry.offset}", entry.value, error))
        else:
            if advanced is not None:
                self._advance(effects, advanced)
        return effects

    def save(self) -> bytes:
        lanes = {name: [lane.marks, lane.done] for name, lane in self._lanes.items()}
        tables = {
            f"{name}/{key}": table
            for name, lane in self._lanes.items()
            for key, table in lane.stage.save().items()
        }
        return snapshot.pack({"offset": self.offset, "seen": self._seen, "lanes": lanes}, tables)

    def restore(self, data: bytes) -> None:
        saved, tables = snapshot.unpack(data)
        self.offset, self._seen = saved["offset"], saved["seen"]
        for name, (marks, done) in saved["lanes"].items():
            stage, prefix = self._kind(self._site), f"{name}/"
            stage.restore(
                {key.removeprefix(prefix): t for key, t in tables.items() if key.startswith(prefix)}
            )
            # A release that adds a stage before the first one changes the number of senders.
            known = [(step, ns) for step, ns in marks] if len(marks) == self._senders else []
            self._lanes[name] = _Lane(stage, known or [_NO_MARK] * self._senders, (done[0], done[1]))

    def _take(self, message: wire.Message) -> str | None:
        """Feed rows, or note a mark. Return the timeline if all senders have now moved on."""
        name = message.labels["timeline"]
        if message.sequence <= self._seen.get(message.source, -1):
            metrics.REPEATS.labels(self._name).inc()
            return None
        self._seen[message.source] = message.sequence
        if name not in self._lanes:
            self._lanes[name] = _Lane(self._kind(self._site), [_NO_MARK] * self._senders)
        lane = self._lanes[name]
        if message.batch is not None:
            if message.batch.record not in self._kind.inputs:
                raise wire.WireError(f"{self._name} does not take {message.batch.record.name}")
            metrics.ROWS_IN.labels(self._name, message.batch.record.name).inc(len(message.batch.table))
            lane.stage.feed(message.batch)
            return None
        lane.marks[int(message.labels["sender"])] = int(message.labels["step"]), message.watermark_ns
        return name if min(lane.marks) > lane.done else None

    def _advance(self, effects: Effects, name: str) -> None:
        lane = self._lanes[name]
        step, watermark_ns = lane.done = min(lane.marks)
        for batch in self._results(effects, name, watermark_ns):
            metrics.ROWS_OUT.labels(self._name, batch.record.name).inc(len(batch.table))
            try:
                self._forwarder.rows(effects, name, batch)
            except Exception as error:  # The next stage's keys failed on these values.
                effects.then += dead_rows(self._name, batch, error)
            if batch.record.stored:
                effects.stored.append(batch)
        self._forwarder.mark(effects, name, self._number, step, watermark_ns)
        for event, count in lane.stage.counters.items():
            metrics.EVENTS.labels(self._name, event).inc(count)
        lane.stage.counters.clear()
        if watermark_ns == END:
            del self._lanes[name]

    def _results(self, effects: Effects, name: str, watermark_ns: int) -> list[Batch]:
        lane = self._lanes[name]
        try:
            return [batch for batch in lane.stage.advance(watermark_ns) if len(batch.table)]
        except MemoryError:
            raise
        except Exception as error:
            # The rows at fault are somewhere in the state, and would fail every later step too.
            log.exception("%s/%d failed, and starts over without its open windows", self._name, self._number)
            broken, lane.stage = lane.stage, self._kind(self._site)
            for key, table in broken.save().items():
                for piece in topics.cut(table):
                    origin = f"the state of {self._name}/{self._number}"
                    value = snapshot.pack({}, {key: piece})
                    effects.then.append(dead_letter(self._name, origin, value, repr(error)))
            return []
