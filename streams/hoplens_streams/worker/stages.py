"""The task for one partition of a stage's topic. Its output is a function of that log."""

import contextlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from hoplens_schemas import incident_json, topics
from hoplens_schemas.clock import END
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records import all_records
from hoplens_schemas.records.incidents import INCIDENTS
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import ROLES, Tap
from hoplens_streams import pipeline
from hoplens_streams.concat import Serialized, table_of
from hoplens_streams.stage import Stage, State
from hoplens_streams.worker import metrics, protocol, snapshot
from hoplens_streams.worker.messages import (
    COORDINATOR,
    FATAL,
    Message,
    Outgoing,
    Output,
    Partition,
    Watermark,
)
from hoplens_streams.worker.shuffle import EVERY_TIMELINE, Envelope, Group, Part, Shuffle, groups

MAX_COMMANDS = 1000
"""So many are kept, to be given to the stages of timelines that begin later."""

log = logging.getLogger(__name__)


class TimelineStages:
    """A group's stages for one timeline, with the rows that came since they last advanced."""

    def __init__(self, site: Site, group: Group, senders: int) -> None:
        self._site, self._group = site, group
        self.watermarks = [Watermark()] * senders
        """The latest from each partition upstream. The least is in force."""
        self.done = Watermark()
        self._pending: dict[Record, list[Serialized]] = defaultdict(list)
        self.stages: dict[int, Stage] = {}

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._pending[part.record].append(part.batch)

    def advance(self, output: Output, commands: list[Part]) -> Iterator[tuple[int, Batch]]:
        """Each batch that comes out, with its stage's index. A stage that starts over gets the `commands`."""
        before, self.done = self.done, min(self.watermarks)
        if not self.stages or before.taps != self.done.taps:
            self._make_stages(self._states())
        period_ns = pipeline.STAGES[self._group.stages.start].period_ns
        # Late rows may pile up behind a watermark that stands still, so those do not wait.
        if period_ns and self.done.ns // period_ns * period_ns <= before.ns < self.done.ns < END:
            return
        for record in list(self._pending):
            batch = Batch(record, table_of(record, self._pending.pop(record)))
            self._feed(batch, self._group.stages.start - 1, output)
        for index, stage in self.stages.items():
            try:
                results = stage.advance(self.done.ns)
            except FATAL:
                raise
            except Exception as error:  # The rows at fault are in its state, and would fail every later step.
                results, self.stages[index] = [], _start_over(stage, commands, output, error)
            for batch in results:
                if len(batch.table):
                    self._feed(batch, index, output)
                    yield index, batch

    def save(self) -> tuple[dict[str, Any], State]:
        tables = {f"early/{at}": table_of(*item) for at, item in enumerate(self._pending.items())}
        records = [record.name for record in self._pending]
        values = {"marks": self.watermarks, "done": self.done, "early": records, "made": bool(self.stages)}
        return values, tables | self._states()

    def restore(self, values: dict[str, Any], tables: State) -> None:
        self.done = Watermark(*values["done"])
        saved = [Watermark(*fields) for fields in values["marks"]]
        # In release 0.1 the first stage had one sender.
        self.watermarks = saved if len(saved) == len(self.watermarks) else [self.done] * len(self.watermarks)
        self.add(_parts(values["early"], _within("early", tables)))
        if values["made"]:
            self._make_stages(tables)

    def _feed(self, batch: Batch, after: int, output: Output) -> None:
        later = [stage for index, stage in self.stages.items() if index > after]
        takers = [stage for stage in later if batch.record in stage.inputs][:1]
        for stage in takers + [stage for stage in later if batch.record in stage.broadcast]:
            metrics.ROWS_IN.labels(stage.name, batch.record.name).inc(len(batch.table))
            try:
                stage.feed(batch)
            except FATAL:
                raise
            except Exception as error:  # A stage may fail in any way on values that it did not expect.
                output.dead_rows(stage.name, batch, error)

    def _folder(self, index: int) -> str:
        return "stage" if index == self._group.stages.start else f"stage.{pipeline.STAGES[index].name}"

    def _states(self) -> dict[str, pa.Table]:
        saved = ((self._folder(index), stage.save()) for index, stage in self.stages.items())
        return {f"{folder}/{key}": table for folder, state in saved for key, table in state.items()}

    def _make_stages(self, tables: State) -> None:
        """A stage waits for copies from the taps in its site, so it gets those that the watermark names."""
        site, taps = self._site, json.loads(self.done.taps)
        # A tap that only its collector's site file knows has no role here.
        if taps and all(tap in site.taps or tap in ROLES for tap in taps):
            site = site.model_copy(update={"taps": {tap: site.taps.get(tap, Tap()) for tap in taps}})
        stages = {index: pipeline.STAGES[index](site) for index in self._group.stages}
        for index, stage in stages.items():
            if state := _within(self._folder(index), tables):
                stage.restore(state)
        self.stages = stages


class StageTask:
    def __init__(self, site: Site, pipeline_id: str, partitions: int, group: Group, number: int) -> None:
        self.offset = 0
        self.name = group.name
        self._site, self._group, self._number, self._partitions = site, group, number, partitions
        self._shuffle = Shuffle(site, f"{self.name}/{number}@{pipeline_id}", number, partitions, group.stages)
        self._sequences: dict[str, int] = {}
        self._timelines: dict[str, TimelineStages] = {}
        self._commands: list[Part] = []

    def handle(self, message: Message, output: Output) -> None:
        envelope = Envelope.decode(message.value)
        if envelope.sequence <= self._sequences.get(envelope.source, -1):
            metrics.REPEATS.labels(self.name).inc()
            return
        self._sequences[envelope.source] = envelope.sequence
        for part in envelope.batches:
            if everywhere := part.timeline == EVERY_TIMELINE:
                self._commands = [*self._commands, part._replace(batch=bytes(part.batch))][-MAX_COMMANDS:]
            for timeline in self._timelines.values() if everywhere else [self._timeline(part.timeline)]:
                timeline.add([part])
        passed = {}
        for name, watermark in envelope.watermarks.items():
            timeline = self._timeline(name)
            for sender in range(self._partitions) if envelope.sender is None else [envelope.sender]:
                timeline.watermarks[sender] = watermark
            if min(timeline.watermarks) > timeline.done:
                self._advance(name, timeline, output)
                passed[name] = timeline.done
        self._shuffle.send(output, message.offset, passed)
        if passed and self._group == groups()[-1]:
            done = protocol.Done(self._number, max(passed.values()).step)
            output.messages.append(Outgoing(COORDINATOR, protocol.encode(done)))

    def save(self) -> bytes:
        timelines, tables = (
            {},
            {f"commands/{at}": part.read().table for at, part in enumerate(self._commands)},
        )
        for name, timeline in self._timelines.items():
            timelines[name], own = timeline.save()
            tables |= {f"{name}/{key}": table for key, table in own.items()}
        commands = [part.record.name for part in self._commands]
        # The keys are those that release 0.1 stored.
        values = {"offset": self.offset, "seen": self._sequences, "lanes": timelines, "commands": commands}
        return snapshot.pack(values, tables)

    def restore(self, data: bytes) -> None:
        saved, tables = snapshot.unpack(data)
        self.offset = int(saved["offset"])
        self._sequences = {source: int(sequence) for source, sequence in saved["seen"].items()}
        for name, values in saved["lanes"].items():
            self._timeline(name).restore(values, _within(name, tables))
        self._commands = _parts(saved.get("commands", ()), _within("commands", tables))

    def _timeline(self, name: str) -> TimelineStages:
        if name not in self._timelines:
            self._timelines[name] = TimelineStages(self._site, self._group, self._partitions)
            self._timelines[name].add(self._commands)
        return self._timelines[name]

    def _advance(self, name: str, timeline: TimelineStages, output: Output) -> None:
        for index, batch in timeline.advance(output, self._commands):
            self._emit(name, index, batch, output)
        for stage in timeline.stages.values():
            for event, count in stage.counters.items():
                metrics.EVENTS.labels(stage.name, event).inc(count)
            stage.counters.clear()
        if timeline.done.ns == END:
            del self._timelines[name]

    def _emit(self, timeline: str, index: int, batch: Batch, output: Output) -> None:
        metrics.ROWS_OUT.labels(pipeline.STAGES[index].name, batch.record.name).inc(len(batch.table))
        if batch.record.stored:
            output.batches.append(batch)
        if batch.record is INCIDENTS:
            for key, value in incident_json.messages(batch.table):
                output.messages.append(Outgoing(Partition(topics.INCIDENTS, 0), value, key))
        try:
            self._shuffle.add(timeline, batch, index)
        except FATAL:
            raise
        except Exception as error:  # The next stage's keys failed on these values.
            output.dead_rows(self.name, batch, error)


def _start_over(stage: Stage, commands: list[Part], output: Output, error: Exception) -> Stage:
    """Set a stage's state aside and return a new one. The others in its group keep their rows."""
    log.error("%s failed, and starts over without its open windows", stage.name, exc_info=error)
    tables: State = {}
    with contextlib.suppress(Exception):
        tables = stage.save()
    for key, table in tables.items():
        for piece in topics.cut(table):
            value = snapshot.pack({}, {key: piece})
            output.dead_letter(stage.name, f"the state of {stage.name}", value, repr(error))
    new = type(stage)(stage.site)
    for command in commands:
        if command.record in new.broadcast:
            new.feed(command.read())
    return new


def _parts(names: list[str], tables: State) -> list[Part]:
    records = enumerate(all_records()[name] for name in names)
    return [part for at, record in records for part in Part.of(EVERY_TIMELINE, record, tables[str(at)])]


def _within(folder: str, tables: State) -> dict[str, pa.Table]:
    prefix = f"{folder}/"
    return {key.removeprefix(prefix): table for key, table in tables.items() if key.startswith(prefix)}
