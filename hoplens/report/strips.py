"""Several small charts, one above the other, on one time axis."""

from collections.abc import Sequence
from typing import NamedTuple

from hoplens.report import charts
from hoplens.report.extent import Period
from hoplens.report.layers import Series, Strip
from hoplens.report.sections import Figure

_TITLE_PX, _MARGIN_PX = 30, 58

Values = dict[int, float | None]


class Drawn(NamedTuple):
    strip: Strip
    series: list[tuple[Series, Values]]


def strips(
    period: Period,
    drawn: Sequence[Drawn],
    shapes: list[charts.Part],
    strip_px: int = 56,
    *,
    keys: bool = True,
) -> Figure:
    """With `keys`, each strip's title names its series."""
    inner = len(drawn) * (strip_px + _TITLE_PX)
    traces, titles, axes = [], [], {}
    for at, (strip, lines) in enumerate(drawn):
        number, top = str(at + 1) * bool(at), 1 - (at * (strip_px + _TITLE_PX) + _TITLE_PX) / inner
        # The scale reaches 1 at least, so that noise near zero does not look like an event.
        scale: charts.Part = {"rangemode": "tozero", "autorangeoptions": {"include": 1}}
        if strip.unit == "%":
            scale = {"range": [-4, 104], "tickvals": [0, 50, 100]}
        domain = [max(top - strip_px / inner, 0), top]
        axes[f"yaxis{number}"] = charts.axis(domain=domain, nticks=4, fixedrange=True, **scale)
        draw = charts.bars if strip.counts else charts.line
        traces += [
            draw(f"{strip.title}: {charts.literal(one.name)}", one.colour, period, values)
            | {"yaxis": f"y{number}", "hovertemplate": f"%{{y:,.4~g}} {strip.unit}"}
            for one, values in lines
        ]
        names = "".join(f' <span style="fill:{one.colour}">●</span> {one.name}' for one, _ in lines if keys)
        titles.append(
            {"text": f"<b>{strip.title}</b> ({strip.unit}){names}", "showarrow": False, "font": {"size": 11}}
            | {"xref": "paper", "x": 0, "xanchor": "left", "xshift": -36}
            | {"yref": "paper", "y": top, "yanchor": "bottom", "yshift": 5}
        )
    times = charts.time_axis(period)
    # The chart can be taller than a screen, so it has the times at its top too. An axis needs a trace.
    above = {"overlaying": "x", "matches": "x", "side": "top", "anchor": "free", "position": 1}
    above |= {"title": None, "showgrid": False, "automargin": False, "ticklabelstandoff": 16}
    above["tickmode"] = "auto"
    traces.append({"xaxis": "x2", "x": times["range"], "y": [None, None], "hoverinfo": "skip"})
    return charts.figure(
        traces,
        inner + 2 * _MARGIN_PX,
        margin={"l": 44, "r": 12, "t": _MARGIN_PX, "b": _MARGIN_PX},
        barmode="overlay",
        hovermode="x unified",
        hoversubplots="axis",
        xaxis=times | {"anchor": "free", "position": 0},
        xaxis2=times | above,
        shapes=shapes,
        annotations=titles,
        **axes,
    )
