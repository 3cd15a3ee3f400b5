"""How each source is doing: in the log, on /metrics, and in `telemetry_sources`."""

import logging
import math
import time

from prometheus_client import Gauge

from hoplens_collectors.sampling.rows import Row
from hoplens_collectors.telemetry.runner import Outcome

_EVERY_S = 30.0
_WELL = ("ok", "absent")
_UP = Gauge("hoplens_source_up", "Whether a source's last sample succeeded or found no hardware", ["source"])
_DURATION = Gauge("hoplens_source_duration_seconds", "How long a source's last sample took", ["source"])
_log = logging.getLogger(__name__)


class Statuses:
    def __init__(self, node: str) -> None:
        self._node = node
        self._latest: dict[str, tuple[Outcome, float]] = {}

    def note(self, source: str, outcome: Outcome, time_ns: int) -> Row | None:
        """A row when the status changes, and now and then while it does not."""
        now = time.monotonic()
        before, reported = self._latest.get(source, (None, -math.inf))
        changed = before is None or before.status != outcome.status
        due = changed or now - reported >= _EVERY_S
        self._latest[source] = outcome, now if due else reported
        if before is None:
            _UP.labels(source).set_function(lambda: self._latest[source][0].status in _WELL)
            _DURATION.labels(source).set_function(lambda: self._latest[source][0].duration_s)
        if changed:
            level = logging.INFO if outcome.status in _WELL else logging.WARNING
            _log.log(level, "%s: %s%s", source, outcome.status, f" ({outcome.error})" * bool(outcome.error))
        if not due:
            return None
        return {
            "time": time_ns,
            "node": self._node,
            "source": source,
            "status": outcome.status,
            "duration_ms": outcome.duration_s * 1000,
            "rows": len(outcome.rows),
            "error": outcome.error,
        }
