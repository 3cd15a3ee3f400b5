"""The worker's one loop: read, process, write, save, commit.

Each partition of an internal topic has a task, whose output is a function of that partition's log. Output is
written before the state that follows from it is saved. So any worker can load a checkpoint and replay the log
from there, and two that do so write the same.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Site
from hoplens_streams.worker import metrics, snapshot
from hoplens_streams.worker.app import Agents
from hoplens_streams.worker.cluster import Cluster
from hoplens_streams.worker.coordinator import Coordinator
from hoplens_streams.worker.layout import START_AFRESH, Layout
from hoplens_streams.worker.messages import (
    COORDINATOR,
    FATAL,
    INTERNAL,
    ROUTERS,
    STEP_BITS,
    Message,
    Output,
    Partition,
)
from hoplens_streams.worker.reader import Reader
from hoplens_streams.worker.router import Read, Router
from hoplens_streams.worker.shuffle import groups
from hoplens_streams.worker.sink import Checkpoint, Sink
from hoplens_streams.worker.stages import StageTask

INTERVAL_BYTES = 1 << 20
"""A task waits one interval more for each such amount in its last checkpoint, so saving has a steady cost."""
MAX_INTERVALS = 24
_REPLAY_MESSAGES = 32
_OFFER_AGAIN_S = 10
_SHORT_LOG_S = 20

log = logging.getLogger(__name__)


class Task(Protocol):
    name: str
    offset: int
    """Of the next message in its log."""

    def handle(self, message: Message, output: Output) -> None: ...

    def save(self) -> bytes: ...

    def restore(self, data: bytes) -> None: ...


def new_task(site: Site, pipeline_id: str, count: int, partition: Partition, read: Read) -> Task:
    if partition == COORDINATOR:
        return Coordinator(site, pipeline_id, count)
    if partition.topic == COORDINATOR.topic or partition.number >= count:
        raise InputError(
            f"{partition.topic} has gained partitions, which its keys cannot follow. {START_AFRESH}"
        )
    if partition.topic == ROUTERS:
        return Router(site, pipeline_id, count, partition.number, read)
    (group,) = (group for group in groups() if group.topic == partition.topic)
    return StageTask(site, pipeline_id, count, group, partition.number)


def process(task: Task, message: Message, output: Output) -> None:
    task.offset = message.next_offset
    if message.expired:
        output.expired(time.time_ns(), message)
        return
    try:
        with metrics.timed(task.name, message.partition.number):
            task.handle(message, output)
    except FATAL:
        raise
    except Exception as error:  # A replay would fail in the same way, so the message is set aside.
        output.dead_letter(task.name, message.origin, message.value, error)


class Worker:
    def __init__(
        self, site: Site, layout: Layout, agents: Agents, reader: Reader, cluster: Cluster, sink: Sink
    ) -> None:
        self._site, self._layout = site, layout
        self._agents, self._reader, self._cluster, self._sink = agents, reader, cluster, sink
        self._tasks: dict[Partition, Task] = {}
        self._delivered: dict[Partition, int] = {}
        """How far each log is known to reach."""
        self._saved: dict[Partition, tuple[int, float]] = {}
        """The offset of each task's last checkpoint, and when its next is due."""
        self._save_at = self._offer_at = self._offer_again_at = 0.0
        self._short_since = float("inf")

    def run(self, stop: threading.Event) -> None:
        """End with a checkpoint, so that nothing is replayed under another release or site file."""
        while not stop.is_set():
            self.step()
        while not self.step(last=True):
            pass

    def step(self, *, last: bool = False) -> bool:
        """Read, process, write, save, commit. Returns whether it got as far as the commit."""
        output = Output()
        for message in self._read():
            process(self._tasks[message.partition], message, output)
        if not last:
            self._offer(output)
        due = last or time.monotonic() >= self._save_at or bool(self._tasks.keys() - self._agents.assigned)
        self._cluster.write(output)
        stored = self._sink.write(output.batches, now=due)
        if not (due and stored and self._save(last)):
            return False
        self._agents.commit({partition: offset for partition, (offset, _) in self._saved.items()})
        return True

    def _read(self) -> Iterator[Message]:
        """Each task's next messages. Faust starts at the commit, which may be behind or ahead of a task."""
        behind = [at for at, task in self._tasks.items() if task.offset < self._delivered.get(at, 0)]
        for partition in self._agents.assigned - self._tasks.keys():
            self._load(partition)
        for message in self._agents.take(0 if behind else min(self._offer_at - time.monotonic(), 0.2)):
            if task := self._tasks.get(partition := message.partition):
                self._delivered[partition] = max(self._delivered.get(partition, 0), message.next_offset)
                if message.offset == task.offset:
                    yield message
        for partition in behind:
            task, end = self._tasks[partition], self._delivered[partition]
            # A router reads as it handles each of these, so they are listed first.
            found = zip(
                range(_REPLAY_MESSAGES), self._reader.read({partition: range(task.offset, end)}), strict=False
            )
            messages = [message for _, message in found]
            metrics.REFETCHED.inc(len(messages))
            yield from messages
            if len(messages) < _REPLAY_MESSAGES:
                task.offset = max(task.offset, end)
                self._reader.forget(partition)

    def _load(self, partition: Partition) -> None:
        layout = self._layout
        task = new_task(self._site, layout.pipeline_id, layout.partitions, partition, self._reader.read)
        if data := self._sink.load(str(partition)):
            try:
                task.restore(data)
            except (MemoryError, ImportError):
                raise
            except Exception as error:  # Damaged state may fail in any way.
                raise InputError(
                    f"cannot use the checkpoint of {partition}: {error!r}. {START_AFRESH}"
                ) from error
        self._tasks[partition], self._saved[partition] = task, (task.offset, 0)

    def _offer(self, output: Output) -> None:
        """Have the routers start a step, if it is time for one."""
        now, step_s = time.monotonic(), self._site.worker.step_s
        tasks = [task for at, task in self._tasks.items() if task.offset >= self._delivered.get(at, 0)]
        routers = [task for task in tasks if isinstance(task, Router)]
        ready = [r for r in routers if not r.offered and (r.has_backlog or now >= self._offer_at)]
        if now >= self._offer_at:
            # Workers whose clocks agree then offer together, and none waits for another.
            self._offer_at = now + step_s - time.time() % step_s
            # An offer or its plan may have expired.
            ready = routers if now >= self._offer_again_at else ready
        elif not ready:
            return
        # Without every partition's end, a source in a missing one would seem to have fallen silent.
        if (ends := self._cluster.ends(self._tasks)) is None:
            self._short_since = float("inf")
            return
        own = {partition: range(task.offset, ends.pop(partition)) for partition, task in self._tasks.items()}
        self._delivered |= {at: unread.stop for at, unread in own.items() if at not in self._delivered}
        self._check_lag(
            own | {at: unread for router in routers for at, unread in router.unread(ends).items()}
        )
        for router in ready:
            with metrics.timed(router.name, router.number):
                router.offer(ends, now, output)
        if len(ready) == len(routers):
            self._offer_again_at = now + _OFFER_AGAIN_S

    def _check_lag(self, unread: dict[Partition, range]) -> None:
        lags: Counter[str] = Counter()
        for partition, offsets in unread.items():
            lags[partition.topic] += len(offsets)
        metrics.LAG.clear()
        for topic, lag in lags.items():
            metrics.LAG.labels(topic).set(lag)
        # A partition's new leader may understate its end for a moment.
        short = [partition for partition, offsets in unread.items() if offsets.stop < offsets.start]
        self._short_since = min(self._short_since, time.monotonic()) if short else float("inf")
        if time.monotonic() - self._short_since > _SHORT_LOG_S:
            raise InputError(f"{short[0]} is shorter than what was read of it. {START_AFRESH}")

    def _save(self, last: bool) -> bool:
        """Save the tasks that are due, and drop those that have gone to another worker."""
        now, interval_s = time.monotonic(), self._site.worker.checkpoint_s
        self._save_at, gone = now + interval_s, self._tasks.keys() - self._agents.assigned
        changed = [at for at, task in self._tasks.items() if task.offset != self._saved[at][0]]
        due, saved = [at for at in changed if last or at in gone or now >= self._saved[at][1]], {}

        def checkpoints() -> Iterator[Checkpoint]:
            for partition in due:
                offset, state = self._tasks[partition].offset, self._tasks[partition].save()
                intervals = min(1 + len(state) // INTERVAL_BYTES, MAX_INTERVALS)
                saved[partition] = offset, now + interval_s * intervals
                if _fits(partition, state):
                    yield Checkpoint(str(partition), offset << STEP_BITS, state)

        if not self._sink.save(checkpoints()):
            return False
        metrics.CHECKPOINTS.inc(len(saved))
        self._saved |= saved
        for partition in gone:
            task = self._tasks.pop(partition)
            del self._saved[partition]
            self._delivered.pop(partition, None)
            for read in (partition, *(task.offsets if isinstance(task, Router) else ())):
                self._reader.forget(read)
        return True


def _fits(partition: Partition, state: bytes) -> bool:
    metrics.CHECKPOINT_BYTES.labels(str(partition).removeprefix(INTERNAL)).set(len(state))
    if len(state) > snapshot.MAX_BYTES:
        metrics.EVENTS.labels(partition.topic.removeprefix(INTERNAL), "checkpoint_too_large").inc()
        log.warning("%s holds %d MB, too much to save. Use more partitions", partition, len(state) >> 20)
    return len(state) <= snapshot.MAX_BYTES
