"""Burn rates of the site's objectives, and the trend that will break one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import combinations
from statistics import median
from typing import Any

from hoplens_schemas.site import Site
from hoplens_streams.detect.findings import Finding
from hoplens_streams.detect.readings import Reading, key_of
from hoplens_streams.detect.signals import MINUTE, TICK_NS, amount

_LEAST_MISSES = 20
_LEAST_PER_MINUTE = 10
_TREND_MINUTES = 20
_LEAST_TREND_MINUTES = 10
_LEAST_AGREEMENT = 0.75
"""Kendall's tau: the share of pairs of minutes that rise, less the share that do not."""
_LEAST_BUDGET = 1e-6


@dataclass(slots=True)
class Minute:
    number: int
    requests: int = 0
    missed: int = 0
    level: float | None = None
    """The latency at the objective's target quantile."""


@dataclass(slots=True)
class Budget:
    service: str
    objective: str
    minutes: list[Minute] = field(default_factory=list)
    open: Minute | None = None
    values: list[float] = field(default_factory=list)
    alarm: tuple[str, str] | None = None
    """The cause and the words, while it burns or is at risk."""
    judged: int = 0


def step(
    budgets: dict[str, Budget], tick: int, readings: Iterable[Reading], site: Site
) -> list[dict[str, Any]]:
    """Count a step's requests, and return the `burn_rates` of the minutes that it ends."""
    number, rows = (tick - 1) // MINUTE, []
    for key, budget in list(budgets.items()):
        promises = site.services[budget.service].objectives if budget.service in site.services else None
        if getattr(promises, budget.objective, None) is None:
            del budgets[key]
        elif budget.open and budget.open.number < number:
            rows.append(_close(budget, budget.open, site))
        elif number - budget.judged > 5:
            budget.alarm = None
    for reading in readings:
        names = reading.subject, reading.signal.name
        budget = budgets.setdefault(key_of(*names), Budget(*names))
        budget.open = budget.open or Minute(number)
        budget.open.requests += reading.rows
        budget.open.missed += round(reading.total)
        budget.values += [sample.size for sample in reading.samples]
    return rows


def alarms(budgets: dict[str, Budget], tick: int) -> Iterator[Finding]:
    for budget in budgets.values():
        if budget.alarm:
            now_ns, evidence = tick * TICK_NS, {budget.objective: budget.alarm}
            yield Finding("objective", None, "", now_ns, now_ns, evidence, service=budget.service)


def _close(budget: Budget, minute: Minute, site: Site) -> dict[str, Any]:
    promises, name = site.services[budget.service].objectives, budget.objective
    limit: float = getattr(promises, name)
    allowed = max(limit if name == "error_ratio" else 1 - promises.target, _LEAST_BUDGET)
    if name != "error_ratio" and len(budget.values) >= _LEAST_PER_MINUTE:
        minute.level = sorted(budget.values)[int(promises.target * (len(budget.values) - 1))]
    budget.minutes = [*(m for m in budget.minutes if minute.number - m.number < 60), minute]
    budget.open, budget.values, budget.judged = None, [], minute.number
    spans = [[m for m in budget.minutes if minute.number - m.number < length] for length in (5, 60)]
    fast, slow = (sum(m.missed for m in span) / sum(m.requests for m in span) / allowed for span in spans)
    trend = _trend([m for m in budget.minutes if minute.number - m.number < _TREND_MINUTES], limit)
    # A loose objective cannot burn fast even if every request misses it.
    alarming = min(site.detect.burn_rate, 0.9 / allowed)
    budget.alarm = None
    if min(fast, slow) >= alarming and sum(m.missed for m in budget.minutes) >= _LEAST_MISSES:
        rates = f"{fast:,.1f} times as fast as it may over 5 minutes, and {slow:,.1f} times over an hour"
        budget.alarm = "budget_burn", f"the budget of {name} burns {rates}"
    elif trend and trend[1] <= site.detect.warning_minutes:
        now, reached = amount(trend[0], "ms"), f"{amount(limit, 'ms')} in about {max(round(trend[1]), 1)} min"
        budget.alarm = (
            "objective_at_risk",
            f"p{100 * promises.target:g} for {name} is {now} and will be {reached}",
        )
    return {
        "time": (minute.number + 1) * MINUTE * TICK_NS,
        "service": budget.service,
        "objective": name,
        "requests": minute.requests,
        "missed": minute.missed,
        "model": "",
        "tenant": "",
        "unknown": 0,
        "burn_5m": fast,
        "burn_1h": slow,
        "breaks_in_s": trend and 60 * trend[1],
    }


def _trend(minutes: list[Minute], limit: float) -> tuple[float, float] | None:
    """The present level and the minutes until the limit, by Theil and Sen's line, if it rises steadily."""
    points = [(m.number - minutes[-1].number, m.level) for m in minutes if m.level is not None]
    if len(points) < _LEAST_TREND_MINUTES:
        return None
    slopes = [(y2 - y1) / (x2 - x1) for (x1, y1), (x2, y2) in combinations(points, 2)]
    if 2 * sum(slope > 0 for slope in slopes) / len(slopes) - 1 < _LEAST_AGREEMENT:
        return None
    slope = median(slopes)
    level = median(y - slope * x for x, y in points)
    return level, max(limit - level, 0) / slope
