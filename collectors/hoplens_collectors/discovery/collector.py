"""The loop of `collect kubernetes`."""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from hoplens_collectors.discovery.api import PATHS, Change, Watcher
from hoplens_collectors.discovery.engines import Engines
from hoplens_collectors.discovery.tracker import Tracker
from hoplens_collectors.jobs.tracker import JobTracker
from hoplens_collectors.merge import SET_BACK_NS
from hoplens_collectors.sampling.rows import Row, Rows, to_table
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch, Record, Report

STEP_S = 0.5
_JOBS_EVERY_S = 5
_BUSY_SHARE = 0.25
"""In a cluster so large that a step takes more of the time than this, steps are further apart."""

_log = logging.getLogger(__name__)


class DiscoveryCollector:
    def __init__(self, api: Any, engines: Engines | None, stop: threading.Event) -> None:
        self._engines, self._stop = engines, stop
        self._changes: queue.SimpleQueue[Change] = queue.SimpleQueue()
        self._watchers = [Watcher(api, kind, self._changes.put, stop) for kind in PATHS]
        self._tracker = Tracker()
        self._jobs, self._jobs_due = JobTracker(self._tracker.cluster.jobs), 0.0
        self._time_ns = 0

    def problem(self) -> str | None:
        return next((problem for watcher in self._watchers if (problem := watcher.problem)), None)

    def reports(self) -> Iterator[Report]:
        """Until `stop` is set. The watermark falls only where the clock was set far back."""
        self._start()
        try:
            while not self._stop.is_set():
                began = time.thread_time()
                yield self._report(self._step())
                self._stop.wait(max(STEP_S, (time.thread_time() - began) / _BUSY_SHARE))
        finally:
            if self._engines:
                self._engines.close()

    def _start(self) -> None:
        """Names from half of the lists would change a moment later."""
        for watcher in self._watchers:
            watcher.start()
        while self.problem() and not self._stop.wait(0.05):
            if refused := [watcher.problem for watcher in self._watchers if watcher.refused]:
                raise InputError(
                    f"{refused[0]}. Discovery must list and watch pods, services, endpointslices and nodes"
                )

    def _step(self) -> Rows:
        for _ in range(self._changes.qsize()):
            self._apply(self._changes.get())
        now = time.time_ns()
        self._time_ns = now if self._time_ns - now > SET_BACK_NS else max(now, self._time_ns + 1)
        rows = self._tracker.rows(self._time_ns, current=self.problem() is None)
        if time.monotonic() >= self._jobs_due:
            self._jobs_due = time.monotonic() + _JOBS_EVERY_S
            rows += self._jobs()
        return rows + (self._engines.rows(self._tracker.cluster.pods.values()) if self._engines else [])

    def _apply(self, change: Change) -> None:
        if change.type == "LIST":
            _log.info("listed %d of %s", len(change.objects), PATHS[change.kind])
            self._tracker.replace(change.kind, change.objects)
            return
        for found in change.objects:
            # A deletion carries the object's last state, which may be news.
            self._tracker.put(change.kind, found)
            if change.type == "DELETED":
                self._tracker.remove(change.kind, found.name)

    def _report(self, rows: Rows) -> Report:
        by_record: dict[Record, list[Row]] = defaultdict(list)
        for record, row in rows:
            by_record[record].append(row | {"time": self._time_ns})
        batches = [Batch(record, to_table(record, some)) for record, some in by_record.items()]
        return Report(batches, self._time_ns)
