"""One partition of one stage: a function of its log. It does no I/O."""

import logging

import pyarrow as pa

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import END
from hoplens_schemas.record import Batch
from hoplens_schemas.site import Site
from hoplens_streams import pipeline
from hoplens_streams.worker import metrics, snapshot
from hoplens_streams.worker.effects import Effects, Entry, Forwarder, Mark, dead_letter, dead_rows
from hoplens_streams.worker.lane import Lane, within

_SEQUENCE_BITS = 20

log = logging.getLogger(__name__)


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
        self._lanes: dict[str, Lane] = {}

    @property
    def version(self) -> int:
        return self.offset

    def handle(self, entry: Entry) -> Effects:
        effects = Effects()
        self.offset = entry.offset + 1
        self._forwarder.sequence = entry.offset << _SEQUENCE_BITS
        try:
            ready = self._take(wire.decode(entry.value))
        except MemoryError:
            raise
        except Exception as error:  # A replay would fail in the same way, so the message is set aside.
            effects.then.append(dead_letter(self._name, entry.origin, entry.value, error))
        else:
            if ready is not None:
                self._advance(effects, ready)
        return effects

    def save(self) -> bytes:
        lanes, tables = {}, dict[str, pa.Table]()
        for name, lane in self._lanes.items():
            lanes[name], own = lane.save()
            tables |= {f"{name}/{key}": table for key, table in own.items()}
        return snapshot.pack({"offset": self.offset, "seen": self._seen, "lanes": lanes}, tables)

    def restore(self, data: bytes) -> None:
        saved, tables = snapshot.unpack(data)
        self.offset = int(saved["offset"])
        self._seen = {source: int(sequence) for source, sequence in saved["seen"].items()}
        for name, values in saved["lanes"].items():
            self._lane(name).restore(values, within(name, tables))

    def _lane(self, timeline: str) -> Lane:
        if timeline not in self._lanes:
            self._lanes[timeline] = Lane(self._kind, self._site, self._senders)
        return self._lanes[timeline]

    def _take(self, message: wire.Message) -> str | None:
        """Feed rows, or note a mark. Return the timeline if all senders have now moved on."""
        labels, batch = message.labels, message.batch
        timeline = labels["timeline"]
        if message.sequence <= self._seen.get(message.source, -1):
            metrics.REPEATS.labels(self._name).inc()
            return None
        self._seen[message.source] = message.sequence
        if batch is None:
            mark = Mark(int(labels["step"]), message.watermark_ns, labels["taps"])
            return timeline if self._lane(timeline).note(int(labels["sender"]), mark) else None
        if batch.record not in self._kind.inputs:
            raise wire.WireError(f"{self._name} does not take {batch.record.name}")
        metrics.ROWS_IN.labels(self._name, batch.record.name).inc(len(batch.table))
        self._lane(timeline).feed(batch)
        return None

    def _advance(self, effects: Effects, timeline: str) -> None:
        lane = self._lanes[timeline]
        for batch in self._results(effects, lane):
            metrics.ROWS_OUT.labels(self._name, batch.record.name).inc(len(batch.table))
            try:
                self._forwarder.rows(effects, timeline, batch)
            except MemoryError:
                raise
            except Exception as error:  # The next stage's keys failed on these values.
                effects.then += dead_rows(self._name, batch, error)
            if batch.record.stored:
                effects.stored.append(batch)
        self._forwarder.mark(effects, timeline, self._number, lane.done)
        if lane.stage is not None:
            for event, count in lane.stage.counters.items():
                metrics.EVENTS.labels(self._name, event).inc(count)
            lane.stage.counters.clear()
        if lane.done.watermark_ns == END:
            del self._lanes[timeline]

    def _results(self, effects: Effects, lane: Lane) -> list[Batch]:
        try:
            return [batch for batch in lane.advance() if len(batch.table)]
        except MemoryError:
            raise
        except Exception as error:
            # The rows at fault are somewhere in the state, and would fail every later step too.
            place = f"{self._name}/{self._number}"
            log.exception("%s failed, and starts over without its open windows", place)
            for key, table in lane.start_over().items():
                for piece in topics.cut(table):
                    value = snapshot.pack({}, {key: piece})
                    effects.then.append(dead_letter(self._name, f"the state of {place}", value, repr(error)))
            return []
