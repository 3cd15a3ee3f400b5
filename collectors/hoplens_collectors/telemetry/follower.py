"""The loop of `collect host --prometheus`: all nodes' telemetry, from a Prometheus that has it already."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from time import monotonic, time_ns

from hoplens_collectors.sampling.rows import Row, merge, to_table
from hoplens_collectors.telemetry.nodes import NodeNames
from hoplens_collectors.telemetry.prometheus_api import LEAD_NS, PrometheusReader
from hoplens_collectors.telemetry.runner import Outcome
from hoplens_collectors.telemetry.statuses import Statuses
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.records.host import TELEMETRY_SOURCES
from hoplens_schemas.site import Site

PATIENCE_S = 30
"""Workers wait for the watermark, so it is held back no longer than this while Prometheus fails."""
_NAMES_EVERY_NS = 30 * SECOND


class Follower:
    def __init__(self, url: str, node: str, site: Site, interval_s: float) -> None:
        """`node` stands for targets on Prometheus's own machine, and is where its status is reported."""
        self._reader = PrometheusReader(
            url, site, NodeNames(site), max(site.telemetry.timeout_s, PATIENCE_S / 2)
        )
        self._node = node
        self._interval_s = interval_s
        self._delay_ns = round(site.telemetry.prometheus.delay_s * SECOND)
        self._statuses = Statuses(node)
        self._names: list[str] = []
        self._names_ns = 0
        self._done_ns = 0

    def reports(self, stop: threading.Event, count: int | None = None) -> Iterator[Report]:
        """Samples keep the times of their scrapes. The watermark falls only if the clock was set back."""
        for number in itertools.count(1):
            yield self._poll(time_ns() - self._delay_ns)
            if number == count or stop.wait(self._interval_s):
                return

    def _poll(self, end_ns: int) -> Report:
        began, start_ns = monotonic(), self._done_ns
        if start_ns > end_ns + PATIENCE_S * SECOND or not start_ns:
            start_ns = self._done_ns = end_ns
            self._names_ns = 0
            lead_ns = LEAD_NS
        else:
            lead_ns = 0
        try:
            if end_ns - self._names_ns > _NAMES_EVERY_NS:
                self._names, self._names_ns = self._reader.known_names(end_ns - LEAD_NS, end_ns), end_ns
            # What came before the start only gives the counters their first readings.
            rows = [
                r
                for r in self._reader.rows(self._names, start_ns - lead_ns, end_ns)
                if r[1]["time"] >= start_ns
            ]
            outcome = Outcome("ok", rows, None, monotonic() - began)
            self._done_ns = max(end_ns, start_ns)
        except OSError as error:
            outcome = Outcome("failed", [], str(error)[:300], monotonic() - began)
            self._done_ns = max(start_ns, end_ns - PATIENCE_S * SECOND)
        gathered: dict[Record, list[Row]] = defaultdict(list)
        for record, row in outcome.rows:
            gathered[record].append(row | {"node": self._node} if row["node"] == "" else row)
        if status := self._statuses.note("prometheus", outcome, self._done_ns):
            gathered[TELEMETRY_SOURCES].append(status)
        return Report([Batch(r, to_table(r, merge(r, some))) for r, some in gathered.items()], self._done_ns)
