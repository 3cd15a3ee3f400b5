"""Driving the router and the stages' partitions that this worker holds.

Results are always written before the state and offset that follow from them are saved or committed. Any
worker can therefore load a checkpoint and replay the log from there, and two that do so write the same.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.record import Batch
from hoplens_schemas.site import Site
from hoplens_streams.worker import metrics
from hoplens_streams.worker.checkpoints import Checkpoints
from hoplens_streams.worker.effects import (
    INTERNAL,
    ROUTE,
    TICKS,
    Effects,
    Entry,
    Parcel,
    Place,
    Skip,
    dead_letter,
)
from hoplens_streams.worker.layout import START_AFRESH, Layout, stage_topics
from hoplens_streams.worker.logs import Logs
from hoplens_streams.worker.partition import Partition
from hoplens_streams.worker.reader import Reader
from hoplens_streams.worker.router import Router, decode_tick, encode_tick
from hoplens_streams.worker.sink import Sink
from hoplens_streams.worker.threads import Outbox, in_thread
from hoplens_streams.worker.throttle import Throttle

_TICK_S = 0.4
_INSERT_S = 0.7
_WATCH_S = 2
_OUTBOX_BYTES = 32 << 20
_MAX_DOUBTS = 50

log = logging.getLogger(__name__)

Commit = Callable[[Mapping[Place, int]], Awaitable[bool]]


def _progress(unit: Router | Partition) -> int:
    """Ticks that cover nothing do not count."""
    return sum(unit.positions.values()) if isinstance(unit, Router) else unit.offset


class Runner:
    def __init__(self, site: Site, kafka: Kafka, layout: Layout, logs: Logs, sink: Sink) -> None:
        self._site, self._kafka, self._layout, self._logs, self._sink = site, kafka, layout, logs, sink
        self._throttle = Throttle(logs, layout.partitions)
        self._to_kafka = Outbox(logs.append, _OUTBOX_BYTES, metrics.BUFFERED.labels("kafka"))
        self._to_store = Outbox(self._insert, _OUTBOX_BYTES, metrics.BUFFERED.labels("store"))
        self._public = Reader(kafka)
        self._units: dict[Place, Router | Partition] = {}
        self._turns: dict[Place, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._checkpoints = Checkpoints(site.worker.checkpoint_s)
        self._uncommitted: Counter[Place] = Counter()
        self._committed: dict[Place, int] = {}
        self._assigned: set[Place] = set()
        self._commit_due = asyncio.Event()
        self._closed = False
        self._saving = asyncio.Lock()

    def assign(self, places: set[Place]) -> None:
        if places != self._assigned:
            log.info("working on %d partitions%s", len(places), ", the router too" if TICKS in places else "")
        self._assigned, self._committed = places, {}
        metrics.PARTITIONS.set(len(places))
        self._commit_due.set()

    def duties(self, commit: Commit) -> list[Coroutine[Any, Any, None]]:
        """What must run beside the agents. None of them returns."""
        return [self._send(), self._store(), self._tick(), self._watch(), self._keep_checkpoints(commit)]

    async def deliver(self, entry: Entry) -> None:
        """Take a message from an agent. After a rebalance it may be behind the state, or ahead of it."""
        async with self._turns[entry.place]:
            unit = await self._catch_up(entry.place, entry.offset)
            if entry.offset == unit.offset:
                await self._apply(unit, entry)

    async def finish(self, commit: Commit) -> None:
        """Write a last checkpoint, so that nothing is replayed under another release or site file."""
        self._closed = True
        async with self._saving:
            await self._checkpoint(commit)

    async def close(self) -> None:
        await self._public.close()

    async def _catch_up(self, place: Place, offset: int) -> Router | Partition:
        unit = self._units.get(place) or await self._load(place)
        if unit.offset < offset:
            reader = Reader(self._kafka)
            try:
                async for item in reader.read({place: range(unit.offset, offset)}):
                    metrics.REFETCHED.inc()
                    await self._apply(unit, item)
            finally:
                await reader.close()
        return unit

    async def _load(self, place: Place) -> Router | Partition:
        pipeline_id, count = self._layout.pipeline_id, self._layout.partitions
        unit: Router | Partition
        if place == TICKS:
            unit = Router(self._site, pipeline_id, count)
        elif place.topic != TICKS.topic and place.partition < count:
            unit = Partition(
                self._site, pipeline_id, count, stage_topics().index(place.topic), place.partition
            )
        else:
            raise InputError(
                f"{place.topic} has gained partitions, which its keys cannot follow. {START_AFRESH}"
            )
        if data := await in_thread(partial(self._sink.load, str(place))):
            try:
                unit.restore(data)
            except MemoryError:
                raise
            except Exception as error:  # Damaged state may fail in any way.
                raise InputError(
                    f"cannot use the checkpoint of {place}: {error!r}. {START_AFRESH}"
                ) from error
        self._units[place] = unit
        self._checkpoints.note_loaded(place, unit)
        return unit

    async def _apply(self, unit: Router | Partition, item: Entry | Skip) -> None:
        await self._make_room()
        if isinstance(item, Skip):
            effects, unit.offset = Effects(), item.offsets.stop
            # Ticks only point into the public topics, so the next one covers what expired ones did.
            if item.expired and isinstance(unit, Partition):
                effects.gap(time.time_ns(), "expired", str(item.place), item.offsets)
            self._emit(effects)
        elif isinstance(unit, Router):
            await self._route(unit, item)
        else:
            with metrics.timed(item.place.topic.removeprefix(INTERNAL)):
                self._emit(unit.handle(item))
            self._uncommitted[item.place] += 1
            if self._uncommitted[item.place] >= self._throttle.windows[item.place]:
                self._commit_due.set()

    async def _route(self, router: Router, tick: Entry) -> None:
        try:
            ends = decode_tick(tick.value)
        except (ValueError, KeyError, TypeError) as error:
            ends = {}
            self._emit(Effects(then=[dead_letter(ROUTE, tick.origin, tick.value, error)]))
        items: list[Entry | Skip] = []
        size = 0
        async for item in self._public.read(
            {p: range(router.positions.get(p, 0), end) for p, end in ends.items()}
        ):
            items.append(item)
            size += len(item.value) + 100 if isinstance(item, Entry) else 0
            if size >= self._site.worker.step_mb * 1_000_000:
                await self._throttle.wait(tick.offset)
                await self._step(router, tick, items, last=False)
                items, size = [], 0
        await self._step(router, tick, items, last=True)

    async def _step(self, router: Router, tick: Entry, items: list[Entry | Skip], *, last: bool) -> None:
        await self._make_room()
        with metrics.timed(ROUTE):
            self._emit(router.step(tick, items, last=last))

    async def _make_room(self) -> None:
        await self._to_kafka.make_room()
        await self._to_store.make_room()
        if self._closed:
            await asyncio.Future()

    def _emit(self, effects: Effects) -> None:
        """No await may come between a change of state and this, or a checkpoint could lose the output."""
        if parcels := effects.first + effects.then:
            self._to_kafka.add(Effects(effects.first, effects.then), sum(len(p.value) for p in parcels))
        for batch in effects.stored:
            self._to_store.add(batch, batch.table.get_total_buffer_size() + 4096)

    def _insert(self, batches: list[Batch]) -> None:
        if refused := self._sink.insert(batches):
            self._logs.append([Effects(then=refused)])

    async def _send(self) -> None:
        while True:
            await self._to_kafka.filled.wait()
            await self._to_kafka.flush()

    async def _store(self) -> None:
        while True:
            await self._to_store.filled.wait()
            await asyncio.sleep(_INSERT_S)
            await self._to_store.flush()

    async def _tick(self) -> None:
        """If this worker has the router, write down what it is to read next."""
        doubts = 0
        while True:
            await asyncio.sleep(_TICK_S)
            router = self._units.get(TICKS)
            if TICKS not in self._assigned or not isinstance(router, Router):
                continue
            positions = router.positions | {TICKS: router.offset}
            own = {place: unit.offset for place, unit in self._units.items() if place != TICKS}
            ends = await in_thread(partial(self._logs.ends, [TICKS, *own], public=True))
            behind = [place for place, offset in own.items() if ends.pop(place, 0) > offset]
            short = [place for place, end in ends.items() if end < positions.get(place, 0)]
            # A partition's new leader may understate its end for a moment.
            doubts = doubts + 1 if short else 0
            if doubts > _MAX_DOUBTS:
                raise InputError(f"{short[0]} is shorter than what was read of it. {START_AFRESH}")
            # Without every partition's end, a source in a missing one would seem to have fallen silent.
            if ends.pop(TICKS, None) != router.offset or self._logs.problem:
                continue
            unread = {place: end for place, end in ends.items() if end > router.positions.get(place, 0)}
            if (unread or router.timelines.busy) and self._throttle.may_tick(stages_behind=bool(behind)):
                self._emit(Effects(then=[Parcel(TICKS, encode_tick(unread))]))
                await self._to_kafka.flush()

    async def _watch(self) -> None:
        """Measure the lag, and read whatever an agent will not deliver: Faust starts at the commit."""
        before, before_ends = dict[Place, int](), dict[Place, int]()
        async with asyncio.TaskGroup() as helpers:
            while True:
                for place in self._assigned - self._units.keys():
                    if not self._turns[place].locked():
                        helpers.create_task(self._read_up_to(place, 0))
                ends = await in_thread(
                    partial(self._logs.ends, set(self._assigned), public=TICKS in self._assigned)
                )
                now = {place: _progress(unit) for place, unit in self._units.items()}
                # While any unit moves, the agents may just not have had their turn.
                for place, end in before_ends.items() if now == before else ():
                    stuck = place in self._units and self._units[place].offset < end
                    if stuck and place in self._assigned and not self._turns[place].locked():
                        helpers.create_task(self._read_up_to(place, end))
                before, before_ends = now, ends
                self._show_lag(ends)
                await asyncio.sleep(
                    _WATCH_S if self._assigned <= self._units.keys() and self._assigned else 0.2
                )

    async def _read_up_to(self, place: Place, offset: int) -> None:
        async with self._turns[place]:
            await self._catch_up(place, offset)

    def _show_lag(self, ends: Mapping[Place, int]) -> None:
        router = self._units.get(TICKS)
        read = dict(router.positions) if isinstance(router, Router) else {}
        read |= {place: unit.offset for place, unit in self._units.items()}
        lags: Counter[str] = Counter()
        for place, end in ends.items():
            lags[place.topic] += max(end - read.get(place, 0), 0)
        metrics.LAG.clear()
        for topic, lag in lags.items():
            metrics.LAG.labels(topic).set(lag)

    async def _keep_checkpoints(self, commit: Commit) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._commit_due.wait(), self._checkpoints.wait_s())
            self._commit_due.clear()
            async with self._saving:
                await self._checkpoint(commit)

    async def _checkpoint(self, commit: Commit) -> None:
        """Save the units that are due. A commit needs no checkpoint, only that the results are written."""
        urgent = self._units.keys() if self._closed else self._units.keys() - self._assigned
        is_round, checkpoints = self._checkpoints.take(self._units, urgent)
        offsets = {place: unit.offset for place, unit in self._units.items()}
        self._uncommitted.clear()
        await self._to_kafka.flush()
        await self._to_store.flush()
        if is_round or checkpoints:
            await in_thread(partial(self._sink.save, checkpoints))
            metrics.CHECKPOINTS.inc(len(checkpoints))
        for place in self._units.keys() - self._assigned:
            if not self._turns[place].locked():
                del self._units[place]
                if place == TICKS:
                    async with self._turns[place]:
                        await self._public.close()
        offsets = {place: offset for place, offset in offsets.items() if place in self._assigned}
        if offsets and offsets != self._committed and await commit(offsets):
            self._committed = offsets
