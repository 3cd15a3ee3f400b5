"""Replicas beside their peers: those of each incident at its time, and those of each model."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from hoplens.explain.incident import packets_of
from hoplens.explain.peers import MOST_IN_FOCUS, PEERS, Peers, Question, beside_peers
from hoplens.explain.table import Row
from hoplens.prose import counted
from hoplens.report import charts, words
from hoplens.report.extent import Period
from hoplens.report.incidents import STEPS_OF_A_REPLICA, Incident
from hoplens.report.layers import Series, Strip
from hoplens.report.models import MOST_DRAWN, Model
from hoplens.report.sections import Figure, Keyed, Link, Section, View
from hoplens.report.strips import Drawn, Values, strips
from hoplens.report.subject import Subject
from hoplens_schemas.clock import SECOND

_COLOURS = (words.RED, words.BLUE, words.GREEN, words.VIOLET, words.ORANGE)
_MOST_READ = 100_000
_STRIPS: dict[Strip, Callable[[Row, int], float | None]] = {
    Strip("First token, median", "ms", ()): lambda row, _: row["first_token_ms"][0],
    Strip("Of that in the queue, estimated", "ms", ()): lambda row, _: row["queue_ms"][0],
    Strip("Gap between chunks, median", "ms", ()): lambda row, _: row["gap_ms"][0],
    Strip("Whole answers, median", "ms", ()): lambda row, _: row["answer_ms"][0],
    Strip("Failed", "%", ()): lambda row, _: 100 * row["failures"] / row["known"] if row["known"] else None,
    Strip("Attempts at a replica", "/s", ()): lambda row, step_s: row["n"] / row["replicas"] / step_s,
}
_MISSING = (
    "No request in this range shows its replica. That takes a tap that sees the replicas' own addresses: "
    "behind a gateway, a cluster tap."
)
_NOTE = "Attempts are tries at a replica, so a failure counts here even if a retry saved the request."


def replicas(subject: Subject) -> Section:
    extent = subject.extent
    models = [model for model in subject.models if model.health["replicas"]][:MOST_DRAWN]
    ranked = {
        period: extent.answer("replica_health", period, "replica, service, model", _MOST_READ)
        for period in {model.whole for model in models}
    }
    named = [(model, names) for model in models if (names := _replicas_of(model, ranked[model.whole]))]
    answers = beside_peers(extent.store, [_question(model, names) for model, names in named])
    views = [_of_incident(subject, one) for one in subject.incidents.listed]
    views += [
        _of_model(subject, model, len(names), peers)
        for (model, names), peers in zip(named, answers, strict=True)
    ]
    found = sorted(filter(None, views), key=lambda view: view.simulated)
    return Section("replicas", "Replicas beside their peers", found, _MISSING, [_NOTE] * bool(found))


def _of_incident(subject: Subject, incident: Incident) -> View | None:
    row, period, peers = incident.row, incident.close_up, incident.peers
    if period is None or peers is None:
        return None
    overlay = subject.marks.on(period, [incident])
    figure, legend = _chart(period, peers, overlay.shapes + _levels(incident, period))
    dashed = " The dashed lines are the incident's median wait, and what was expected."
    return View(
        f"{incident.key} {incident.headline}",
        row["summary"] + dashed * bool(figure and _levels(incident, period)),
        figure,
        first_table=incident.comparison,
        simulated=bool(row["simulated"]),
        times_ns=period.times_ns,
        key=incident.key,
        marks=overlay.caption,
        legend=legend,
        links=[Link("The request that it hit hardest", "request", incident.key)],
        commands=list(packets_of(row)),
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


def _replicas_of(model: Model, ranked: list[Row]) -> list[str]:
    return [
        row["replica"]
        for row in ranked
        if row["service"] in model.whole_services
        or (row["model"] == model.health["model"] and row["service"] in model.services)
    ]


def _question(model: Model, names: list[str]) -> Question:
    focus, during_ns = names[:MOST_IN_FOCUS], model.whole.times_ns
    # A failed attempt may show no model.
    where = f"(({model.own}) OR (model IS NULL AND replica IN {{focus:Array(String)}}))"
    return Question(focus, where, model.names | {"focus": focus}, during_ns, during_ns, _axis(model).step_s)


def _axis(model: Model) -> Period:
    return replace(model.period, steps=STEPS_OF_A_REPLICA)


def _of_model(subject: Subject, model: Model, total: int, peers: Peers) -> View:
    period, focus = _axis(model), peers.focus
    overlay = subject.marks.on(period, [one for one in subject.incidents.listed if model.suffers(one)])
    figure, legend = _chart(period, peers, overlay.shapes)
    cut = f" The {len(focus)} that fail most or are slowest have their own lines." * (total > len(focus))
    return View(
        model.name,
        f"It had {counted(total, 'replica')}.{cut}",
        figure,
        first_table=peers.table("Over the whole period"),
        simulated=model.simulated,
        times_ns=period.times_ns,
        key=model.key,
        marks=overlay.caption,
        legend=legend,
        links=[
            Link("Its latest failure", "request", f"failed {model.key}"),
            Link("Its slowest request", "request", model.key),
            Link("Where its wait goes", "hops", model.key),
        ],
    )


def _chart(period: Period, peers: Peers, shapes: list[charts.Part]) -> tuple[Figure | None, list[Keyed]]:
    found: dict[tuple[int, str], Values] = defaultdict(dict)
    for row in peers.steps:
        for at, figure in enumerate(_STRIPS.values()):
            if (value := figure(row, period.step_s)) is not None and value == value:
                found[at, row["name"]][row["step"]] = value
    series = {PEERS: Series("peers", words.GREY, "")}
    series |= {name: Series(name, colour, "") for name, colour in zip(peers.focus, _COLOURS, strict=False)}
    drawn = [
        Drawn(strip, lines)
        for at, strip in enumerate(_STRIPS)
        for lines in [[(one, found[at, name]) for name, one in series.items() if (at, name) in found]]
        if any(value for _, values in lines for value in values.values())
    ]
    present = {name for _, name in found}
    legend = [Keyed(one.name, one.colour) for name, one in series.items() if name in present]
    return (strips(period, drawn, shapes, 76, keys=False) if drawn else None), legend
