"""Plotly figures as plain data. Its Python classes would take longer to import than a report takes."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import pairwise
from statistics import median
from typing import Any

from hoplens.prose import spelt_out
from hoplens.report import words
from hoplens.report.extent import Period
from hoplens.report.sections import Figure
from hoplens_schemas.clock import SECOND

Part = dict[str, Any]

LEGEND = {"orientation": "h", "x": 0, "y": 1.06, "yanchor": "bottom"}
_BAR_SHARE = 0.88
_GRID = "rgba(128,136,148,0.22)"


def literal(text: str) -> str:
    """Plotly reads tags and entities in any text. Names must also stay out of its templates."""
    return html.escape(spelt_out(text), quote=False)


def rounded(values: Iterable[float | None]) -> list[float | None]:
    return [float(f"{v:.4g}") if v is not None and math.isfinite(v) else None for v in values]


@lru_cache(4096)
def at(seconds: float) -> str:
    """A time as text without a zone, which plotly shows as it is. It would show a number in local time."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3].removesuffix(".000")


def axis(title: str | None = None, **options: Any) -> Part:
    return {"title": {"text": title}, "gridcolor": _GRID, "zeroline": False, "automargin": True} | options


def log_axis(title: str, **options: Any) -> Part:
    return axis(title, type="log", minorloglabels="complete", nticks=7) | options


def time_axis(period: Period) -> Part:
    step = period.step_s
    first, last = period.start_ns // SECOND // step * step, (period.end_ns // SECOND // step + 1) * step
    return axis("Time (UTC)", type="date", range=[at(first), at(last)], hoverformat="%Y-%m-%d %H:%M:%S UTC")


def line(name: str, colour: str, period: Period, values: Mapping[int, float | None]) -> Part:
    """Values by their step's start. The line breaks where they stop for longer than is usual for them."""
    steps = sorted(step for step, value in values.items() if value is not None)
    usual = median([later - step for step, later in pairwise(steps)] or [0])
    points: list[tuple[int, float | None]] = []
    for step in steps:
        if points and step - points[-1][0] > 3 * usual:
            points.append((points[-1][0] + period.step_s, None))
        points.append((step, values[step]))
    runs = "".join(" " if value is None else "x" for _, value in points).split()
    return {
        "type": "scatter",
        "name": name,
        # A point by itself makes no line.
        "mode": "lines+markers" if "x" in runs else "lines",
        "x": [at(step + period.step_s / 2) for step, _ in points],
        "y": rounded(value for _, value in points),
        "line": {"color": colour, "width": 1.5},
        "marker": {"color": colour, "size": 3 if len(points) > 3 else 7},
    }


def bars(name: str, colour: str, period: Period, values: Mapping[int, float | None]) -> Part:
    values = dict(sorted(values.items()))
    return {
        "type": "bar",
        "name": name,
        "x": [at(step + period.step_s / 2) for step in values],
        "y": rounded(values.values()),
        "width": _BAR_SHARE * 1000 * period.step_s,
        "marker": {"color": colour, "line": {"width": 0}},
    }


def level(name: str, xs: Sequence[Any], value: float) -> Part:
    """A dashed line for a limit."""
    style = {"color": words.GREY, "dash": "dash", "width": 1.5}
    return {
        "name": name,
        "mode": "lines",
        "x": xs,
        "y": [value] * len(xs),
        "line": style,
        "hoverinfo": "skip",
    }


def figure(traces: list[Part], height: int = 380, **layout: Any) -> Figure:
    base = {
        "height": height,
        "margin": {"l": 8, "r": 12, "t": 24, "b": 8},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "showlegend": False,
        "hoverlabel": {"bgcolor": "#fff", "font": {"color": "#1b2027"}, "namelength": -1},
    }
    return {"data": traces, "layout": base | layout}
