"""Replicas beside their peers: those of each incident at its time, and those of each model."""

from collections import defaultdict
from dataclasses import replace

from hoplens.explain import incident as story
from hoplens.explain.peers import PEERS, at_replicas, beside_peers
from hoplens.explain.table import Row
from hoplens.prose import counted
from hoplens.report import charts, words
from hoplens.report.extent import Period
from hoplens.report.incidents import Incident
from hoplens.report.layers import Series, Strip
from hoplens.report.models import MOST_DRAWN, Model
from hoplens.report.sections import Figure, Keyed, Link, Section, View
from hoplens.report.strips import Drawn, Values, strips
from hoplens.report.subject import Subject
from hoplens_schemas.clock import SECOND
from hoplens_sql.answers import rows_of

_STEPS = 50
"""One replica has few attempts, and a median needs several."""
_COLOURS = (words.RED, words.BLUE, words.GREEN, words.VIOLET, words.ORANGE)
_STRIPS = {
    Strip("First token, median", "ms", ()): "medianExact(first_token)",
    Strip("Of that in the queue, estimated", "ms", ()): "medianExact(queue)",
    Strip("Gap between chunks, median", "ms", ()): "medianExact(gap)",
    Strip("Whole answers, median", "ms", ()): "medianExact(answer)",
    Strip("Failed", "%", ()): "100 * avg(toFloat32(failed))",
    Strip("Attempts at a replica", "/s", ()): "sum(attempt) / uniqExact(replica) / step_s",
}
_MISSING = (
    "No request in this range shows its replica. That takes a tap that sees the replicas' own addresses: "
    "behind a gateway, a cluster tap."
)
_NOTE = "Attempts are tries at a replica, so a failure counts here even if a retry saved the request."


def replicas(subject: Subject) -> Section:
    views = [_of_incident(subject, one) for one in subject.incidents.listed if one.row["replicas"]]
    views += [_of_model(subject, model) for model in subject.models[:MOST_DRAWN] if model.health["replicas"]]
    found = sorted(filter(None, views), key=lambda view: view.simulated)
    return Section("replicas", "Replicas beside their peers", found, _MISSING, [_NOTE] * bool(found))


def _of_incident(subject: Subject, incident: Incident) -> View | None:
    row, whole = incident.row, incident.period(subject.extent)
    if whole is None:
        return None
    period, focus = replace(incident.close_up(whole), steps=_STEPS), row["replicas"][: story.MOST_REPLICAS]
    where = f"{story.same_work(row)} AND replica NOT IN {{others:Array(String)}}"
    names = story.names_of(row) | {"others": row["replicas"][len(focus) :]}
    overlay = subject.marks.on(period, [incident])
    figure, legend = _chart(subject, period, focus, where, names, overlay.shapes + _levels(incident, period))
    dashed = " The dashed lines are the incident's median wait, and what was expected."
    return View(
        f"#{incident.number} {words.title(row['cause'])}{story.place(row)}",
        row["summary"] + dashed * bool(figure and _levels(incident, period)) + overlay.caption,
        figure,
        first_table=incident.comparison,
        simulated=bool(row["simulated"]),
        times_ns=period.times_ns,
        key=incident.key,
        legend=legend,
        links=[Link("The request that it hit hardest", "request", incident.key)],
        commands=incident.commands[:1] if row["service"] else [],
    )


def _levels(incident: Incident, period: Period) -> list[charts.Part]:
    """The incident's own figures, on the first strip."""
    times = [charts.at(time_ns / SECOND) for time_ns in incident.within(period) or ()]
    return [
        {"type": "line", "x0": times[0], "x1": times[1], "y0": value, "y1": value}
        | {"line": {"color": colour, "dash": "dash", "width": 1}}
        for name, colour in (("observed_wait_ms", words.RED), ("baseline_wait_ms", words.GREY))
        if times and (value := incident.row[name]) is not None
    ]


def _of_model(subject: Subject, model: Model) -> View | None:
    store, period = subject.extent.store, replace(model.period, steps=_STEPS)
    name = model.health["model"]
    service = subject.extent.service if name else model.name
    worst = rows_of(
        store, "replica_health", *model.whole.times_ns, service=service, model=name, top=len(_COLOURS)
    )
    if not worst:
        return None
    focus, total = [row["replica"] for row in worst], max(worst[0]["peers"] + 1, len(worst))
    overlay = subject.marks.on(period, [one for one in subject.incidents.listed if model.suffers(one)])
    # A failed attempt may show no model.
    where = f"(({model.own}) OR ({model.whole.holds('start')} AND replica IN {{focus:Array(String)}}))"
    figure, legend = _chart(subject, period, focus, where, model.names, overlay.shapes)
    cut = f" The {len(focus)} that fail most or are slowest have their own lines." * (total > len(focus))
    return View(
        model.name,
        f"It had {counted(total, 'replica')}.{cut}{overlay.caption}",
        figure,
        first_table=beside_peers(store, "Over the whole period", focus, where, model.names),
        simulated=model.simulated,
        times_ns=period.times_ns,
        key=model.key,
        legend=legend,
        links=[
            Link("Its latest failure", "request", f"failed {model.key}"),
            Link("Its slowest request", "request", model.key),
            Link("Where its wait goes", "hops", model.key),
        ],
    )


def _chart(
    subject: Subject, period: Period, focus: list[str], where: str, names: Row, shapes: list[charts.Part]
) -> tuple[Figure | None, list[Keyed]]:
    columns = ", ".join(f"toFloat64({sql}) AS v{at}" for at, sql in enumerate(_STRIPS.values()))
    seen = at_replicas(f"{period.holds('start')} AND {where}")
    found: dict[tuple[int, str], Values] = defaultdict(dict)
    for row in subject.extent.rows(
        f"WITH {period.step_s} AS step_s SELECT {period.step_of('start')} AS step, name, {columns} "
        f"FROM {seen} GROUP BY step, name",
        **names,
        focus=focus,
    ):
        for at in range(len(_STRIPS)):
            if (value := row[f"v{at}"]) is not None and value == value:
                found[at, row["name"]][row["step"]] = value
    series = {PEERS: Series("peers", words.GREY, "")}
    series |= {name: Series(name, colour, "") for name, colour in zip(focus, _COLOURS, strict=False)}
    drawn = [
        Drawn(strip, lines)
        for at, strip in enumerate(_STRIPS)
        for lines in [[(one, found[at, name]) for name, one in series.items() if (at, name) in found]]
        if any(value for _, values in lines for value in values.values())
    ]
    present = {name for _, name in found}
    legend = [Keyed(one.name, one.colour) for name, one in series.items() if name in present]
    return (strips(period, drawn, shapes, 76, keys=False) if drawn else None), legend
