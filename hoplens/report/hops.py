"""Hops over time."""

from hoplens.prose import counted
from hoplens.report import charts, words
from hoplens.report.incidents import Incident
from hoplens.report.model import Figure, Keyed, Row, Section, Table, View
from hoplens.report.services import Service
from hoplens.report.subject import NO_REQUESTS, Subject
from hoplens.report.words import HOPS
from hoplens_sql.terms import between


def hops_over_time(subject: Subject) -> Section:
    return Section("hops", "Where the wait goes", [_view(subject, s) for s in subject.answering], NO_REQUESTS)


def _view(subject: Subject, service: Service) -> View:
    means = ", ".join(f"sum({hop}_ms) / count() AS {hop}_mean" for hop in (*HOPS, "wait"))
    spreads = ", ".join(
        f"count({hop}_ms) AS {hop}_known, countIf(has(estimated, '{hop}_ms')) AS {hop}_estimated, "
        f"quantilesExactInclusive(0.5, 0.95)({hop}_ms) AS {hop}_quantiles"
        for hop in HOPS
    )
    timed, step = f"FROM requests WHERE {service.timed}", service.period.step_of("start")
    steps = subject.extent.rows(f"SELECT {step} AS step, {means} {timed} GROUP BY step", name=service.name)
    (whole,) = subject.extent.rows(f"SELECT count() AS n, {means}, {spreads} {timed}", name=service.name)
    known = [hop for hop in HOPS if whole[f"{hop}_known"]]
    largest = max(known, key=lambda hop: whole[f"{hop}_mean"])
    finding = (
        f"Over {counted(whole['n'], service.noun)}, the mean {service.measure} was "
        f"{words.ms(whole['wait_mean'], service.estimated)}. The largest part, "
        f"{words.share(_share(whole, largest))}, was the {HOPS[largest].label.lower()} hop."
    )
    notes = [
        f"Each bar is the mean of the {service.noun}s that began in {words.duration(service.period.step_s)}."
    ]
    unknown = service.unknown_hops
    notes += [f"{HOPS[hop].label} time needs {HOPS[hop].needs}." for hop in unknown]
    table = Table(
        "The wait by hop",
        ("Hop", "Share", "Median", "p95", "Known for"),
        [_cells(whole, hop) for hop in HOPS if hop in known or hop in unknown],
    )
    own = [
        one
        for one in subject.incidents.listed
        if one.row["service"] in (service.name, None) and one.within(service.period)
    ]
    figure = _figure(service, steps, known, own)
    finding += service.blind_spots + charts.caption(own) + _change(subject, service, own)
    return View(service.name, finding, figure, table, notes, service.simulated, service.period.times_ns)


def _change(subject: Subject, service: Service, incidents: list[Incident]) -> str:
    """The hop that an incident slowed is seldom the largest, so it gets a sentence of its own."""
    for incident in incidents:
        hop, part = incident.row["hop"], incident.within(service.period)
        if hop not in HOPS or part is None or not incident.row["affected_requests"]:
            continue
        earlier = between("start", service.period.start_ns, part[0])
        (row,) = subject.extent.rows(
            f"SELECT medianExactIf({hop}_ms, {earlier}) AS before, "
            f"medianExactIf({hop}_ms, {between('start', *part)}) AS during, "
            f"avg(has(estimated, '{hop}_ms')) > 0.5 AS inferred "
            f"FROM requests WHERE {service.timed} AND node IN {{nodes:Array(String)}}",
            name=service.name,
            nodes=incident.row["nodes"],
        )
        if None in row.values() or not row["during"] > row["before"]:
            return ""
        before, during = (words.ms(row[name], bool(row["inferred"])) for name in ("before", "during"))
        return (
            f" In #{incident.number}, the median of the {HOPS[hop].label.lower()} hop went from "
            f"{before} to {during} on the nodes affected."
        )
    return ""


def _share(whole: Row, hop: str) -> float | None:
    return min(whole[f"{hop}_mean"] / whole["wait_mean"], 1) if whole["wait_mean"] else None


def _cells(whole: Row, hop: str) -> tuple[str | Keyed, ...]:
    name, known = Keyed(HOPS[hop].label, HOPS[hop].colour), whole[f"{hop}_known"]
    if not known:
        return name, "unknown", "unknown", "unknown", "0%"
    times = (words.ms(value, whole[f"{hop}_estimated"] > known / 2) for value in whole[f"{hop}_quantiles"])
    return name, words.share(_share(whole, hop)), *times, words.share(known / whole["n"])


def _figure(service: Service, steps: list[Row], known: list[str], incidents: list[Incident]) -> Figure:
    period = service.period
    bars = [
        charts.bars(HOPS[hop].label, HOPS[hop].colour, period, {r["step"]: r[f"{hop}_mean"] for r in steps})
        | {"hovertemplate": "%{y:,.1f} ms"}
        for hop in known
    ]
    return charts.figure(
        bars,
        360,
        showlegend=True,
        legend=charts.LEGEND | {"traceorder": "normal"},
        barmode="stack",
        hovermode="x unified",
        xaxis=charts.time_axis(period),
        yaxis=charts.axis(f"Mean {service.measure} (ms)", rangemode="tozero"),
        shapes=charts.shading(incidents, period),
    )
