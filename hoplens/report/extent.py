"""What a report covers: its rows, and the periods that they fall into."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from hoplens.advice import Scope
from hoplens.explain.table import Row
from hoplens.report import words
from hoplens_schemas.clock import SECOND
from hoplens_sql.answers import rows_of
from hoplens_sql.store import Store
from hoplens_sql.terms import between

SAMPLE_VIEWS = ("gpu_samples", "engine_samples", "host_samples", "rnic_samples", "storage_samples")

_MOST_PERIODS = 6
_LEAST_GAP_NS = 120 * SECOND
_GAP_SHARE = 0.15
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)


@dataclass(frozen=True)
class Period:
    """A run of data with no long gap in it. Each has its own time axis."""

    start_ns: int
    end_ns: int
    simulated: bool
    steps: int = 160
    """The most that its time axis has."""

    @property
    def times_ns(self) -> tuple[int, int]:
        return self.start_ns, self.end_ns

    @cached_property
    def step_s(self) -> int:
        least = (self.end_ns - self.start_ns) / SECOND / self.steps
        return next((step for step in _STEPS_S if step >= least), 86_400 * (int(least // 86_400) + 1))

    def holds(self, column: str) -> str:
        return between(column, self.start_ns, self.end_ns)

    def step_of(self, column: str) -> str:
        """SQL for the start of a time's step, in seconds."""
        return f"intDiv(toUnixTimestamp64Nano({column}), {self.step_s * SECOND}) * {self.step_s}"


class Extent:
    """Queries are given the parameter `service`, which the conditions here refer to."""

    def __init__(self, store: Store, scope: Scope) -> None:
        self.store, self.service = store, scope.service
        self.start_ns, self.end_ns = scope.parameters["from"], scope.parameters["to"]
        self.of_service = "1" if self.service is None else "service = {service:String}"
        self.served = f"{self.holds('start')} AND kind != 'probe' AND {self.of_service}"
        """The condition for the requests that the report is about."""
        self.periods = _periods(self._minutes())

    def rows(self, query: str, **parameters: Any) -> list[Row]:
        return self.store.rows(query, {"service": self.service or ""} | parameters)

    def answer(self, name: str, period: Period, columns: str, top: int) -> list[Row]:
        return rows_of(self.store, name, *period.times_ns, columns=columns, service=self.service, top=top)

    def holds(self, column: str) -> str:
        return between(column, self.start_ns, self.end_ns)

    def _minutes(self) -> list[Row]:
        sources = [("requests", "start", "node", self.of_service)]
        if self.service is None:
            sources += [(view, "time", "node", "1") for view in (*SAMPLE_VIEWS, "gpu_events")]
            sources += [("captures", "start", "''", "frames > 0"), ("switch_samples", "time", "''", "1")]
        parts = (
            f"SELECT intDiv(toUnixTimestamp64Nano({time}), {60 * SECOND}) AS minute, "
            f"toUnixTimestamp64Nano(min({time})) AS a, toUnixTimestamp64Nano(max({time})) AS b, "
            f"toUInt8(max(match({node}, {{simulated:String}}))) AS s "
            f"FROM {view} WHERE {self.holds(time)} AND {condition} GROUP BY minute"
            for view, time, node, condition in sources
        )
        return self.rows(
            "SELECT min(a) AS first, max(b) AS last, max(s) AS simulated "
            f"FROM ({' UNION ALL '.join(parts)}) AS views GROUP BY minute ORDER BY minute",
            simulated=words.SIMULATED,
        )


def _periods(minutes: list[Row]) -> list[Period]:
    """Cut at each gap that would take a good share of what is left of the axis."""
    if not minutes:
        return []
    gaps = [(later["first"] - one["last"], at) for at, (one, later) in enumerate(pairwise(minutes), 1)]
    left, cuts = minutes[-1]["last"] - minutes[0]["first"], [0, len(minutes)]
    for gap, at in sorted(gaps, reverse=True)[: _MOST_PERIODS - 1]:
        if gap >= max(_LEAST_GAP_NS, _GAP_SHARE * left):
            left -= gap
            cuts.append(at)
    return [
        Period(minutes[a]["first"], minutes[b - 1]["last"] + 1, any(m["simulated"] for m in minutes[a:b]))
        for a, b in pairwise(sorted(cuts))
    ]
