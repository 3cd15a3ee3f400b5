"""The loop of `collect host`."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hoplens_collectors.merge import SET_BACK_NS
from hoplens_collectors.sampling.rows import BASELINE, Row, merge, to_table
from hoplens_collectors.telemetry.runner import Outcome, Runner
from hoplens_collectors.telemetry.statuses import Statuses
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.records.engines import JOBS
from hoplens_schemas.records.gpu import GPU_EVENTS
from hoplens_schemas.records.host import HOST_SAMPLES, TELEMETRY_SOURCES

_TURN_S = 0.02
"""Sources take turns this long at most, since threads that run at once waste CPU on Python's lock."""
_GRACE_S = 0.5
"""Samples that are done this soon share their round's time, so that one device's rows merge."""
_WATERMARK_EVERY_S = 1.0
_NEVER_STALE = (GPU_EVENTS, JOBS)

_log = logging.getLogger(__name__)


class HostCollector:
    def __init__(self, node: str, runners: Sequence[Runner], interval_s: float, timeout_s: float) -> None:
        self._node = node
        self._runners = runners
        self._interval_s = interval_s
        self._timeout_s = timeout_s
        self._time_ns = 0
        self._rows: dict[Record, list[tuple[int, Row]]] = defaultdict(list)
        self._statuses = Statuses(node)
        self._xids: dict[str, int] = {}
        self._keep_baselines = False
        self._round: list[Runner] = []

    def reports(self, stop: threading.Event, count: int | None = None) -> Iterator[Report]:
        """Sample `count` times, or until `stop` is set. Long intervals have bare watermarks between.

        The watermark falls only where the clock was set far back. What follows is a new source's.
        """
        self._keep_baselines = count == 1
        due, rounds, late_s = time.monotonic(), 0, None
        try:
            while not stop.is_set():
                rounds += 1
                if (ahead_ns := self._time_ns - time.time_ns()) > SET_BACK_NS:
                    _log.warning("the clock was set back by %.0f s", ahead_ns / SECOND)
                    self._time_ns = 0
                self._sample(late_s, everything=rounds == count)
                if rounds == count:
                    self._finish(stop)
                yield self._report()
                if rounds == count:
                    return
                # Rounds that were missed are not made up for, and the next keeps its distance.
                due += self._interval_s
                if due < time.monotonic() + self._interval_s / 4:
                    due = time.monotonic() + self._interval_s
                while due - time.monotonic() > 1.5 * _WATERMARK_EVERY_S and not stop.wait(_WATERMARK_EVERY_S):
                    self._collect_slow()
                    yield self._report()
                asleep = time.monotonic() < due
                stop.wait(due - time.monotonic())
                late_s = max(time.monotonic() - due, 0) if asleep else None
        finally:
            for runner in self._runners:
                runner.close()

    def _sample(self, late_s: float | None, *, everything: bool) -> None:
        self._collect_slow()
        began = time.monotonic()
        self._round = [runner for runner in self._runners if not runner.busy]
        self._ask([runner for runner in self._round if everything or self._is_due(runner, began)])
        for _, row in self._rows.get(HOST_SAMPLES, ()):
            if row["time"] == self._time_ns and late_s is not None:
                row["wakeup_latency_us"] = late_s * 1e6

    def _is_due(self, runner: Runner, now: float) -> bool:
        return runner.started is None or now - runner.started >= runner.period_s - self._interval_s / 2

    def _ask(self, runners: Sequence[Runner]) -> None:
        self._tick()
        deadline = time.monotonic() + min(_GRACE_S, self._interval_s / 2)
        for runner in runners:
            runner.start()
            self._take(runner, runner.wait(_TURN_S))
        for runner in runners:
            if runner.busy:
                self._take(runner, runner.wait(deadline - time.monotonic()))

    def _collect_slow(self) -> None:
        """Take what has come since the last report. It is stamped with the time at which it came."""
        earliest_ns = self._time_ns + 1
        self._tick()
        for runner in self._runners:
            if runner.busy and runner.started is not None:
                outcome = runner.wait(0)
                running_s = time.monotonic() - runner.started
                if outcome:
                    done_ns = self._time_ns - round((running_s - outcome.duration_s) * SECOND)
                    self._take(runner, outcome, max(min(done_ns, self._time_ns), earliest_ns))
                elif running_s >= self._timeout_s:
                    self._note(runner, Outcome("timeout", [], "no answer in time", running_s))

    def _finish(self, stop: threading.Event) -> None:
        """Wait for the slow sources, and give those that were busy in the last round their last sample."""
        self._await(stop)
        self._ask([runner for runner in self._runners if not runner.busy and runner not in self._round])
        self._await(stop)

    def _await(self, stop: threading.Event) -> None:
        while True:
            now = time.monotonic()
            self._collect_slow()
            waiting = any(r.busy and now - (r.started or 0) < self._timeout_s for r in self._runners)
            if not waiting or stop.wait(_TURN_S):
                return

    def _tick(self) -> None:
        # The watermark is a promise, which a clock that is set back must not break.
        self._time_ns = max(time.time_ns(), self._time_ns + 1)

    def _take(self, runner: Runner, outcome: Outcome | None, time_ns: int | None = None) -> None:
        if outcome is None:
            return
        if outcome.status == "ok" and outcome.duration_s > self._timeout_s:
            kept = [(record, row) for record, row in outcome.rows if record in _NEVER_STALE]
            outcome = Outcome("timeout", kept, "no answer in time", outcome.duration_s)
        rank = self._runners.index(runner)
        # A few nanoseconds keep rows from merging.
        time_ns = (time_ns or self._time_ns) + (rank if runner.apart else 0)
        for record, row in outcome.rows:
            if (self._keep_baselines or not row.get(BASELINE)) and (
                record is not GPU_EVENTS or self._is_news(row)
            ):
                row["time"] = time_ns
                row.setdefault("node", self._node)
                self._rows[record].append((rank, row))
        self._note(runner, outcome)

    def _is_news(self, event: Row) -> bool:
        """DCGM repeats, up to a minute later, the XID that NVML has reported."""
        if event["source"] == "nvml":
            self._xids[event["uuid"]] = event["xid"]
            return True
        return bool(self._xids.get(event["uuid"]) != event["xid"])

    def _note(self, runner: Runner, outcome: Outcome) -> None:
        if row := self._statuses.note(runner.name, outcome, self._time_ns):
            self._rows[TELEMETRY_SOURCES].append((0, row))

    def _report(self) -> Report:
        gathered, self._rows = self._rows, defaultdict(list)
        batches = []
        for record, ranked in gathered.items():
            rows = [row for _, row in sorted(ranked, key=lambda pair: pair[0])]
            # A job's later row replaces its earlier one, and takes nothing from it.
            batches.append(Batch(record, to_table(record, rows if record is JOBS else merge(record, rows))))
        return Report(batches, self._time_ns)
