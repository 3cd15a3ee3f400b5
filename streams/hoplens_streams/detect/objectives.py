"""Burn rates of the site's objectives, the budget that remains, and the trend that will break one."""

from dataclasses import dataclass, field
from math import exp
from typing import Any, Final

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import SECOND
from hoplens_schemas.site import Site
from hoplens_schemas.site.workloads import Objectives
from hoplens_streams.columns import integers
from hoplens_streams.detect.alarm import told
from hoplens_streams.detect.signals import MINUTE, STEP_NS, amount
from hoplens_streams.detect.windows.requests import BINS_PER_E, NO_BIN, promises

MAX_GAPS: Final = 1000
"""Spans in which a tap was not watched, of the last hour."""

_MINUTE_NS = 60 * SECOND
_LEAST_MISSES = 20
_LEAST_PER_MINUTE = 10
_TREND_MINUTES = 20
_LEAST_TREND_MINUTES = 10
_LEAST_AGREEMENT = 0.75
"""Kendall's tau: the share of pairs of minutes that rise, less the share that do not."""
_LEAST_BUDGET = 1e-6

Row = dict[str, Any]


@dataclass(slots=True)
class Minute:
    number: int
    requests: int = 0
    missed: int = 0
    unknown: int = 0
    level: float | None = None
    """The latency at the objective's target quantile."""


@dataclass(slots=True)
class Budget:
    owner: str
    name: str
    objective: str
    minutes: list[Minute] = field(default_factory=list)
    """Those of the last hour."""
    days: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The requests that were judged and that missed."""
    open: Minute | None = None
    bins: dict[int, int] = field(default_factory=dict)
    alarm: str = ""

    @property
    def key(self) -> str:
        return f"{self.owner} {self.objective} {self.name}"


@dataclass
class Budgets:
    all: dict[str, Budget] = field(default_factory=dict)
    gaps: list[tuple[int, int]] = field(default_factory=list)

    def note_gaps(self, table: pa.Table) -> None:
        spans = zip(integers(table, "start").tolist(), integers(table, "end").tolist(), strict=True)
        self.gaps = sorted({*self.gaps, *(span for span in spans if 0 <= span[0] < span[1])})[-MAX_GAPS:]

    def advance(self, windows: pa.Table | None, until_ns: int, site: Site) -> tuple[list[Row], list[Row]]:
        """Count the windows, and return the burn rates and alarms of the minutes that have ended."""
        promised, closed = promises(site), []
        self.all = {k: b for k, b in self.all.items() if _promise(promised, b) is not None}
        for owner, name, objective, number, bin_, requests, missed, unknown in _by_minute(windows):
            new = Budget(owner, name, objective)
            if _promise(promised, new) is None:
                continue
            budget = self.all.setdefault(new.key, new)
            if budget.open and budget.open.number < number:
                closed.append(self._close(budget, promised[owner, name], site))
            minute = budget.open = budget.open or Minute(number)
            minute.requests, minute.missed = minute.requests + requests, minute.missed + missed
            minute.unknown += unknown
            if bin_ != NO_BIN:
                budget.bins[bin_] = budget.bins.get(bin_, 0) + requests
        for budget in self.all.values():
            if budget.open and (budget.open.number + 1) * _MINUTE_NS <= until_ns:
                closed.append(self._close(budget, promised[budget.owner, budget.name], site))
        return [rate for rate, _ in closed], [row for _, alarms in closed for row in alarms]

    def _close(self, budget: Budget, objectives: Objectives, site: Site) -> tuple[Row, list[Row]]:
        minute, name, settings = budget.open, budget.objective, site.detect
        assert minute is not None
        limit: float = getattr(objectives, name)
        allowed = max(limit if name == "error_ratio" else 1 - objectives.target, _LEAST_BUDGET)
        minute.level = _quantile(budget.bins, objectives.target)
        budget.minutes = hour = [*(m for m in budget.minutes if minute.number - m.number < 60), minute]
        budget.open, budget.bins = None, {}
        fast, slow = (
            _burn([m for m in own if minute.number - m.number < n], allowed)
            for own, n in ((hour[-5:], 5), (hour, 60))
        )
        trend = _trend(
            [m for m in hour[-_TREND_MINUTES:] if minute.number - m.number < _TREND_MINUTES], limit
        )
        end_ns = (minute.number + 1) * _MINUTE_NS
        unwatched_s = self._unwatched_s(end_ns - 60 * _MINUTE_NS, end_ns)
        rate = dict.fromkeys(("service", "model", "tenant"), "") | {
            "time": end_ns,
            budget.owner: budget.name,
            "objective": name,
            **{count: getattr(minute, count) for count in ("requests", "missed", "unknown")},
            "burn_5m": fast,
            "burn_1h": slow,
            "breaks_in_s": trend and 60 * trend[1],
            "allowed": allowed,
            "limit_ms": None if name == "error_ratio" else limit,
            "budget_left": _budget_left(budget, minute, allowed, settings.budget_days),
            "unwatched_s": unwatched_s,
            "verdict": verdict_of(hour, allowed, unwatched_s),
        }
        signal = words = ""
        # A loose objective cannot burn fast even if every request misses it.
        burns = min(fast or 0, slow or 0) >= min(settings.burn_rate, 0.9 / allowed)
        if burns and sum(m.missed for m in hour) >= _LEAST_MISSES:
            rates = f"{fast:,.1f} times as fast as it may over 5 minutes, and {slow:,.1f} times over an hour"
            signal, words = "budget_burn", f"the budget of {name} burns {rates}"
        elif trend and trend[1] <= settings.warning_minutes:
            reached = f"{amount(limit, 'ms')} in about {max(round(trend[1]), 1)} min"
            level = f"p{100 * objectives.target:g} for {name} is {amount(trend[0], 'ms')}"
            signal, words = "objective_at_risk", f"{level} and will be {reached}"
        changed, budget.alarm = sorted({budget.alarm, signal} - {""}), signal
        place = {"group": f"{budget.owner} {budget.name}", "subject": name, "note": words}
        return rate, [told(own, end_ns // STEP_NS, end_ns, own == signal, **place) for own in changed]

    def _unwatched_s(self, since_ns: int, until_ns: int) -> float:
        total = 0
        for start, end in self.gaps:
            total += max(min(end, until_ns) - max(start, since_ns), 0)
            since_ns = max(since_ns, end)
        return total / SECOND


def _promise(promised: dict[tuple[str, str], Objectives], budget: Budget) -> float | None:
    return getattr(promised.get((budget.owner, budget.name)), budget.objective, None)


def _by_minute(windows: pa.Table | None) -> list[tuple[Any, ...]]:
    if windows is None:
        return []
    keys, counts = ["owner", "name", "objective", "minute", "bin"], ("requests", "missed", "unknown")
    table = windows.append_column("minute", pa.array(integers(windows, "time") // (MINUTE * STEP_NS)))
    sums = table.group_by(keys, use_threads=False).aggregate([(name, "sum") for name in counts])
    sums = sums.sort_by([(key, "ascending") for key in keys])
    return list(
        zip(*(sums[name].to_pylist() for name in (*keys, *(f"{c}_sum" for c in counts))), strict=True)
    )


def _quantile(bins: dict[int, int], share: float) -> float | None:
    if (count := sum(bins.values())) < _LEAST_PER_MINUTE:
        return None
    left = int(share * (count - 1))
    return next(exp(own / BINS_PER_E) for own in sorted(bins) if (left := left - bins[own]) < 0)


def _burn(minutes: list[Minute], allowed: float) -> float | None:
    requests = sum([m.requests for m in minutes])
    return sum([m.missed for m in minutes]) / requests / allowed if requests else None


def _budget_left(budget: Budget, minute: Minute, allowed: float, days: int) -> float | None:
    today = minute.number // (24 * 60)
    requests, missed = budget.days.get(today, (0, 0))
    budget.days[today] = requests + minute.requests, missed + minute.missed
    budget.days = {day: counts for day, counts in budget.days.items() if today - day < days}
    requests, missed = map(sum, zip(*budget.days.values(), strict=True))
    return 1 - missed / (allowed * requests) if requests else None


def verdict_of(minutes: list[Minute], allowed: float, unwatched_s: float) -> str:
    """It is met only if it would be met had every request that was not seen or not judged missed it."""
    requests, missed, unknown = (
        sum([getattr(m, name) for m in minutes]) for name in ("requests", "missed", "unknown")
    )
    unseen = unknown + (requests + unknown) * unwatched_s / (60 * len(minutes))
    if missed > allowed * (requests + unseen):
        return "missed"
    return "met" if missed + unseen <= allowed * (requests + unseen) else "unknown"


def _trend(minutes: list[Minute], limit: float) -> tuple[float, float] | None:
    """The present level and the minutes until the limit, by Theil and Sen's line, if it rises steadily."""
    points = [(m.number - minutes[-1].number, m.level) for m in minutes if m.level is not None]
    if len(points) < _LEAST_TREND_MINUTES or points[-1][1] <= points[0][1]:
        return None
    x, y = np.array(points).T
    later = x[:, None] > x
    slopes = (y[:, None] - y)[later] / (x[:, None] - x)[later]
    if 2 * (slopes > 0).mean() - 1 < _LEAST_AGREEMENT:
        return None
    slope = float(np.median(slopes))
    level = float(np.median(y - slope * x))
    return level, max(limit - level, 0) / slope
