"""All layers on one time axis."""

from collections import defaultdict

from hoplens.explain.table import Row, Table
from hoplens.prose import listed
from hoplens.report import words
from hoplens.report.extent import SAMPLE_VIEWS, Extent, Period
from hoplens.report.layers import LAYERS, Series, Strip
from hoplens.report.marks import rule
from hoplens.report.sections import Keyed, Section, View
from hoplens.report.strips import Drawn, Values, strips
from hoplens.report.subject import Subject
from hoplens_schemas.clock import SECOND

_MOST_NODES = 8
_MOST_EVENTS = 40
_ALL = ""
_MISSING = "No node has requests or telemetry in this range. Capture traffic, or run hoplens collect host."


def timeline(subject: Subject) -> Section:
    extent = subject.extent
    nodes = {period: _nodes(subject, period) for period in extent.periods}
    # Each incident links to its first node.
    named = dict.fromkeys(
        (period, node)
        for one in subject.incidents.listed
        if (period := one.period)
        for node in one.row["nodes"][:1]
    )
    others = [(period, row["name"]) for period, rows in nodes.items() for row in rows]
    ranked = [*dict.fromkeys([*named, *sorted(others, key=lambda pair: pair[0].simulated)])]
    own = sorted(ranked[: max(_MOST_NODES, len(named))], key=lambda pair: pair[0].simulated)
    chosen = own + [(period, _ALL) for period, rows in nodes.items() if len(rows) > 1]
    found = {period: _read(extent, period, [n for p, n in chosen if p == period]) for period in nodes}
    notes = []
    if (total := sum(rows[0]["total"] for rows in nodes.values() if rows)) > len(own):
        notes.append(
            f"{len(own)} of {total:,} nodes have their own view: those in incidents, then the slowest."
        )
    events = {period: _events(extent, period, [n for p, n in chosen if p == period]) for period in nodes}
    views = [
        _view(
            subject, period, node, found[period][node], [one for one in events[period] if one["view"] == node]
        )
        for period, node in chosen
    ]
    return Section("layers", "All layers on one time axis", views, _MISSING, notes)


def node_key(period: Period, node: str) -> str:
    return f"{period.start_ns} {node}"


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
    return extent.rows(
        f"SELECT name, count() OVER () AS total FROM ({' UNION ALL '.join(parts)}) AS seen GROUP BY name "
        f"ORDER BY max(slow) DESC, max(n) DESC, name LIMIT {_MOST_NODES}"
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


def _view(
    subject: Subject, period: Period, node: str, found: dict[tuple[str, Series], Values], events: list[Row]
) -> View:
    drawn, flat, notes = [], [], []
    idle = not any(any(values.values()) for values in found.values())
    for layer in LAYERS:
        if not any(view == layer.view for view, _ in found):
            notes.append(f"{layer.name}: unknown. It needs {layer.needs}.")
        for strip in layer.strips:
            known = [(one, values) for one in strip.series if (values := found.get((layer.view, one)))]
            if moving := [(one, values) for one, values in known if idle or any(values.values())]:
                drawn.append(Drawn(strip, moving))
            if zero := [one.name for one, values in known if (one, values) not in moving]:
                flat.append(f"{strip.title} ({', '.join(zero)})")
    if flat:
        notes.insert(0, f"Zero throughout, so not drawn: {'; '.join(flat)}.")
    incidents = [
        one for one in subject.incidents.listed if node in (_ALL, *one.row["nodes"]) and one.within(period)
    ]
    name = node or "All nodes"
    combined = "" if node else " Means are over all nodes."
    overlay = subject.marks.on(period, incidents)
    finding = f"Each point covers {words.duration(period.step_s)}.{combined}"
    if events:
        shown = [f"{words.moment(event['at'])[11:]} {event['what']}" for event in events]
        cut = f" The first {_MOST_EVENTS} are drawn." * (len(events) == _MOST_EVENTS)
        notes.insert(0, f"Grey dotted lines: {listed(shown, 6)}.{cut}")
    shapes = overlay.shapes + [rule(event["at"], words.GREY) for event in events]
    figure = strips(period, drawn, shapes) if drawn else None
    peaks = [_peak(one.strip, series, values) for one in drawn for series, values in one.series]
    table = Table("Each line's peak", ("Line", "Peak", "At (UTC)"), peaks, folded=True) if drawn else None
    simulated = words.is_simulated(node) if node else period.simulated
    return View(
        name,
        finding,
        figure,
        table,
        notes,
        simulated,
        period.times_ns,
        node_key(period, node),
        marks=overlay.caption,
    )


def _peak(strip: Strip, series: Series, values: Values) -> tuple[str | Keyed, ...]:
    step = max(values, key=lambda step: (values[step], -step))
    peak = f"{words.number(values[step] or 0)} {strip.unit}"
    return Keyed(f"{strip.title}: {series.name}", series.colour), peak, words.moment(step * SECOND)


def _events(extent: Extent, period: Period, nodes: list[str]) -> list[Row]:
    """Each comes once for its node's `view`, and once for that of all nodes."""
    where = _of_service(extent)
    return extent.rows(
        f"""
        SELECT DISTINCT toUnixTimestamp64Nano(moment) AS at, what, arrayJoin([toString(node), '']) AS view
        FROM (
            SELECT time AS moment, node, concat('XID ', toString(xid), ' on ', node) AS what
            FROM gpu_events WHERE {period.holds("time")} AND {where} AND onset_known
            UNION ALL
            SELECT start, node, concat('job ', id, ifNull(' ' || name, ''), ' started')
            FROM jobs WHERE {period.holds("start")} AND {where}
            UNION ALL
            SELECT time, ifNull(node, ''), concat(replica, ' ', replaceAll(event, '_', ' '))
            FROM pod_events WHERE {period.holds("time")} AND {where}
                AND event IN ('restarted', 'oom_killed', 'evicted', 'failed', 'scaled_up', 'scaled_down')
        ) AS events WHERE view IN {{nodes:Array(String)}} ORDER BY at, what LIMIT {_MOST_EVENTS} BY view
        """,
        nodes=nodes,
    )
