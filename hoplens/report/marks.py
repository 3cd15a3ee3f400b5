"""The marks on every time axis: incidents, deploys, silences, and spans in which a tap was not watched."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hoplens.explain.incident import pod_event
from hoplens.prose import listed
from hoplens.report import charts, words
from hoplens.report.extent import Extent, Period
from hoplens.report.incidents import Incident
from hoplens_schemas.clock import SECOND

_MOST_OF_A_KIND = 40


class Mark(NamedTuple):
    kind: str
    start_ns: int
    end_ns: int
    text: str


class Overlay(NamedTuple):
    shapes: list[charts.Part]
    caption: str


class Marks:
    def __init__(self, extent: Extent) -> None:
        self.unwatched = list(_unwatched(extent))
        self._all = [*_deploys(extent), *_silences(extent), *self.unwatched]

    def on(self, period: Period, incidents: Sequence[Incident]) -> Overlay:
        """The shapes for one time axis, and the sentences that name them."""
        bands = [(one, part) for one in incidents if (part := one.within(period))]
        shapes = [_band(period, *part, f"<b>#{one.number}</b>", words.RED, above=True) for one, part in bands]
        captions = {"Shaded": [f"#{one.number} {words.title(one.row['cause'])}" for one, _ in bands]}
        for mark in self._all:
            start_ns, end_ns = max(mark.start_ns, period.start_ns), min(mark.end_ns, period.end_ns)
            if start_ns > end_ns:
                continue
            captions.setdefault(mark.kind, []).append(f"{words.moment(mark.start_ns)[11:]} {mark.text}")
            if mark.kind == "Deploys":
                shapes.append(rule(start_ns, words.GREEN, "deploy"))
            elif mark.kind == "Silences":
                shapes.append(_band(period, start_ns, end_ns, "silenced", words.VIOLET))
            else:
                shapes.append(_band(period, start_ns, end_ns, "not watched", words.GREY))
        return Overlay(
            shapes, " ".join(f"{kind}: {listed(all_, 6)}." for kind, all_ in captions.items() if all_)
        )


def rule(time_ns: int, colour: str, label: str = "") -> charts.Part:
    """A dotted line across a chart."""
    x = charts.at(time_ns / SECOND)
    text = {"text": label, "textposition": "end", "xanchor": "right", "yanchor": "top"}
    return {
        "type": "line",
        "x0": x,
        "x1": x,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": colour, "dash": "dot", "width": 1.5},
        "label": text | {"font": {"color": colour, "size": 11}},
    }


def _band(
    period: Period, start_ns: int, end_ns: int, label: str, colour: str, *, above: bool = False
) -> charts.Part:
    """The label is drawn above the chart, or inside it."""
    red, green, blue = bytes.fromhex(colour[1:])
    text = {"text": label, "textposition": "top left", "yanchor": "bottom" if above else "top", "padding": 1}
    return {
        "type": "rect",
        "layer": "below",
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"width": 0},
        "x0": charts.at(start_ns / SECOND),
        "x1": charts.at(max(end_ns / SECOND, start_ns / SECOND + period.step_s / 2)),
        "fillcolor": f"rgba({red},{green},{blue},0.13)",
        "label": text | {"font": {"color": colour, "size": 11}},
    }


def _deploys(extent: Extent) -> Iterator[Mark]:
    for row in extent.rows(
        "SELECT *, toUnixTimestamp64Nano(time) AS time_ns FROM pod_events "
        f"WHERE event = 'rollout' AND {extent.holds('time')} ORDER BY time DESC LIMIT {_MOST_OF_A_KIND}"
    )[::-1]:
        yield Mark("Deploys", row["time_ns"], row["time_ns"], pod_event(row))


def _silences(extent: Extent) -> Iterator[Mark]:
    for row in extent.rows(
        f"{_spans(extent, 'incident_silences')} ORDER BY start DESC LIMIT {_MOST_OF_A_KIND}"
    )[::-1]:
        yield Mark(
            "Silences", row["start_ns"], row["end_ns"], f"{row['covers']} by {row['who']} ({row['why']})"
        )


def _unwatched(extent: Extent) -> Iterator[Mark]:
    """The longest first."""
    order = f"ORDER BY end_ns - start_ns DESC, start_ns, tap LIMIT {_MOST_OF_A_KIND}"
    for row in extent.rows(f"{_spans(extent, 'gaps')} AND tap IS NOT NULL {order}"):
        yield Mark("Not watched", row["start_ns"], row["end_ns"], f"tap {row['tap']}")


def _spans(extent: Extent, view: str) -> str:
    return (
        "SELECT *, toUnixTimestamp64Nano(start) AS start_ns, toUnixTimestamp64Nano(end) AS end_ns "
        f"FROM {view} WHERE start_ns < {extent.end_ns:d} AND end_ns > {extent.start_ns:d}"
    )
