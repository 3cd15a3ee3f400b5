"""All layers on one time axis."""

from collections import defaultdict
from typing import NamedTuple

from hoplens.prose import listed
from hoplens.report import charts, words
from hoplens.report.extent import SAMPLE_VIEWS, Extent, Period
from hoplens.report.layers import LAYERS, Series, Strip
from hoplens.report.model import Figure, Keyed, Row, Section, Table, View
from hoplens.report.subject import Subject
from hoplens_schemas.clock import SECOND

_MOST_NODES = 8
_MOST_EVENTS = 40
_ALL = ""
_STRIP_PX, _TITLE_PX, _MARGIN_PX = 56, 30, 58
_MISSING = "No node has requests or telemetry in this range. Capture traffic, or run hoplens collect host."

Values = dict[int, float | None]


class _Drawn(NamedTuple):
    strip: Strip
    series: list[tuple[Series, Values]]


def timeline(subject: Subject) -> Section:
    extent = subject.extent
    nodes = {period: _nodes(subject, period) for period in extent.periods}
    ranked = [(period, row["name"]) for period, rows in nodes.items() for row in rows]
    ranked.sort(key=lambda pair: (pair[0].simulated, subject.incidents.rank(pair[0], "nodes", pair[1])))
    chosen = ranked[:_MOST_NODES] + [(period, _ALL) for period, rows in nodes.items() if len(rows) > 1]
    found = {period: _read(extent, period, [n for p, n in chosen if p == period]) for period in nodes}
    notes = []
    if (total := sum(rows[0]["total"] for rows in nodes.values() if rows)) > _MOST_NODES:
        notes.append(
            f"{_MOST_NODES} of {total:,} nodes have their own view: those in incidents, then the slowest."
        )
    views = [_view(subject, period, node, found[period][node]) for period, node in chosen]
    return Section("layers", "All layers on one time axis", views, _MISSING, notes)


def _of_service(extent: Extent) -> str:
    return "1" if extent.service is None else f"node IN (SELECT node FROM requests WHERE {extent.served})"


def _nodes(subject: Subject, period: Period) -> list[Row]:
    extent = subject.extent
    parts = [
        "SELECT toString(node) AS name, toFloat64(ifNull(avg(ttft_ms), 0)) AS slow, count() AS n "
        f"FROM requests WHERE {extent.served} AND {period.holds('start')} GROUP BY node"
    ]
    if extent.service is None:
        views = (*SAMPLE_VIEWS, "gpu_events")
        parts += [
            f"SELECT DISTINCT toString(node), 0, 0 FROM {v} WHERE {period.holds('time')}" for v in views
        ]
    named = [node for one in subject.incidents.listed if one.within(period) for node in one.row["nodes"][:2]]
    return extent.rows(
        f"SELECT name, count() OVER () AS total FROM ({' UNION ALL '.join(parts)}) GROUP BY name "
        "ORDER BY nullIf(indexOf({named:Array(String)}, name), 0), max(slow) DESC, max(n) DESC, name "
        f"LIMIT {_MOST_NODES}",
        named=named,
    )


def _read(extent: Extent, period: Period, nodes: list[str]) -> dict[str, dict[tuple[str, Series], Values]]:
    """For each of these nodes, each series by its view."""
    found: dict[str, dict[tuple[str, Series], Values]] = defaultdict(lambda: defaultdict(dict))
    for layer in LAYERS if nodes else ():
        every = [series for strip in layer.strips for series in strip.series]
        figures = ", ".join(f"toFloat64({series.sql}) AS v{at}" for at, series in enumerate(every))
        own = extent.served if layer.view == "requests" else _of_service(extent)
        select = f"WITH {period.step_s} AS step_s SELECT {period.step_of(layer.time)} AS step, {figures}"
        source = f"FROM {layer.view} WHERE {period.holds(layer.time)} AND {own}"
        chosen = "node IN {nodes:Array(String)}"
        rows = extent.rows(f"{select}, node {source} AND {chosen} GROUP BY node, step", nodes=nodes)
        if _ALL in nodes:
            rows += extent.rows(f"{select} {source} GROUP BY step")
        for row in rows:
            for at, series in enumerate(every):
                if (value := row[f"v{at}"]) is not None and value == value:
                    found[row.get("node", _ALL)][layer.view, series][row["step"]] = value
    return found


def _view(subject: Subject, period: Period, node: str, found: dict[tuple[str, Series], Values]) -> View:
    drawn, flat, notes = [], [], []
    idle = not any(any(values.values()) for values in found.values())
    for layer in LAYERS:
        if not any(view == layer.view for view, _ in found):
            notes.append(f"{layer.name}: unknown. It needs {layer.needs}.")
        for strip in layer.strips:
            known = [(one, values) for one in strip.series if (values := found.get((layer.view, one)))]
            if moving := [(one, values) for one, values in known if idle or any(values.values())]:
                drawn.append(_Drawn(strip, moving))
            if zero := [one.name for one, values in known if (one, values) not in moving]:
                flat.append(f"{strip.title} ({', '.join(zero)})")
    if flat:
        notes.insert(0, f"Zero throughout, so not drawn: {'; '.join(flat)}.")
    incidents = [
        one for one in subject.incidents.listed if node in (_ALL, *one.row["nodes"]) and one.within(period)
    ]
    name = node or "All nodes"
    combined = "" if node else " Means are over all nodes."
    finding = f"Each point covers {words.duration(period.step_s)}.{combined}{charts.caption(incidents)}"
    events = _events(subject.extent, period, node)
    if events:
        shown = [f"{words.moment(event['at'])[11:]} {event['what']}" for event in events]
        cut = f" The first {_MOST_EVENTS} are drawn." * (len(events) == _MOST_EVENTS)
        notes.insert(0, f"Dotted lines: {listed(shown, 6)}.{cut}")
    figure = _figure(period, drawn, charts.shading(incidents, period), events) if drawn else None
    peaks = [_peak(one.strip, series, values) for one in drawn for series, values in one.series]
    table = Table("Each line's peak", ("Line", "Peak", "At (UTC)"), peaks, folded=True) if drawn else None
    simulated = words.is_simulated(node) if node else period.simulated
    return View(name, finding, figure, table, notes, simulated, period.times_ns)


def _peak(strip: Strip, series: Series, values: Values) -> tuple[str | Keyed, ...]:
    step = max(values, key=lambda step: (values[step], -step))
    peak = f"{words.number(values[step] or 0)} {strip.unit}"
    return Keyed(f"{strip.title}: {series.name}", series.colour), peak, words.moment(step * SECOND)


def _events(extent: Extent, period: Period, node: str) -> list[Row]:
    where = "node = {node:String}" if node else _of_service(extent)
    return extent.rows(
        f"""
        SELECT DISTINCT toUnixTimestamp64Nano(moment) AS at, what FROM (
            SELECT time AS moment, concat('XID ', toString(xid), ' on ', node) AS what
            FROM gpu_events WHERE {period.holds("time")} AND {where} AND onset_known
            UNION ALL
            SELECT start, concat('job ', id, ifNull(' ' || name, ''), ' started')
            FROM jobs WHERE {period.holds("start")} AND {where}
        ) ORDER BY at, what LIMIT {_MOST_EVENTS}
        """,
        node=node,
    )


def _figure(period: Period, drawn: list[_Drawn], shapes: list[charts.Part], events: list[Row]) -> Figure:
    inner = len(drawn) * (_STRIP_PX + _TITLE_PX)
    traces, titles, axes = [], [], {}
    for at, (strip, lines) in enumerate(drawn):
        number, top = str(at + 1) * bool(at), 1 - (at * (_STRIP_PX + _TITLE_PX) + _TITLE_PX) / inner
        # The scale reaches 1 at least, so that noise near zero does not look like an event.
        scale: charts.Part = {"rangemode": "tozero", "autorangeoptions": {"include": 1}}
        if strip.unit == "%":
            scale = {"range": [-4, 104], "tickvals": [0, 50, 100]}
        domain = [max(top - _STRIP_PX / inner, 0), top]
        axes[f"yaxis{number}"] = charts.axis(domain=domain, nticks=4, fixedrange=True, **scale)
        hover = f"%{{y:,.4~g}} {strip.unit}"
        draw = charts.bars if strip.counts else charts.line
        traces += [
            draw(f"{strip.title}: {one.name}", one.colour, period, values)
            | {"yaxis": f"y{number}", "hovertemplate": hover}
            for one, values in lines
        ]
        keys = " ".join(f'<span style="fill:{one.colour}">●</span> {one.name}' for one, _ in lines)
        titles.append(
            {"text": f"<b>{strip.title}</b> ({strip.unit}) {keys}", "showarrow": False, "font": {"size": 11}}
            | {"xref": "paper", "x": 0, "xanchor": "left", "xshift": -36}
            | {"yref": "paper", "y": top, "yanchor": "bottom", "yshift": 5}
        )
    for event in events:
        x, style = charts.at(event["at"] / SECOND), {"color": words.GREY, "dash": "dot", "width": 1.5}
        shapes.append({"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": style})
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
