"""One request: its outcome, its attempts and its hops."""

from collections.abc import Iterator
from dataclasses import replace

from hoplens.explain.incident import worst_requests
from hoplens.explain.lookup import find_requests, load_requests
from hoplens.explain.request import Request
from hoplens.explain.table import Row
from hoplens.report import charts, words
from hoplens.report.sections import Figure, Keyed, Link, Section, View
from hoplens.report.subject import NO_REQUESTS, Subject
from hoplens.report.words import HOPS
from hoplens_schemas.errors import InputError

_MODELS_SHOWN = 3


def waterfall(subject: Subject, wanted: str | None) -> Section:
    choices = list(_choices(subject, wanted))
    requests = load_requests(subject.extent.store, [row for _, _, row in choices])
    views = [_view(subject, label, key, one) for (label, key, _), one in zip(choices, requests, strict=True)]
    notes = ["To draw any other request: hoplens report --request ID"] * bool(views)
    return Section("request", "One request", views, NO_REQUESTS, notes)


def _choices(subject: Subject, wanted: str | None) -> Iterator[tuple[str, str, Row]]:
    """The label, the key and the `id` and `start_ns` of each request to draw."""
    store = subject.extent.store
    if wanted is not None:
        if not (found := find_requests(store, wanted)):
            raise InputError(
                f"--request: no request has the id {wanted[:200]}; give the column id of requests, "
                "an X-Request-Id or a trace id"
            )
        yield f"Request {wanted}", "", found[0]
    for incident in subject.incidents.listed:
        for row in worst_requests(store, incident.row, 1):
            yield f"Worst in #{incident.number}", incident.key, row
    select = (
        "SELECT id, toUnixTimestamp64Nano(start) AS start_ns FROM requests WHERE {} ORDER BY {}, id LIMIT 1"
    )
    for model in [model for model in subject.models if model.health["failed"]][:_MODELS_SHOWN]:
        for row in subject.extent.rows(select.format(f"{model.own} AND failed", "start DESC"), **model.names):
            yield f"Latest failure of {model.name}", f"failed {model.key}", row
    for model in subject.answering[:_MODELS_SHOWN]:
        for row in subject.extent.rows(select.format(model.timed, "wait_ms DESC"), **model.names):
            yield f"Slowest of {model.name}", model.key, row


def _view(subject: Subject, label: str, key: str, request: Request) -> View:
    row, failed = request.row, request.row["failed"]
    table = request.hops_table()
    if table:
        table = replace(table, rows=[(_keyed(str(name)), *rest) for name, *rest in table.rows])
    ids = {one["id"] for one in request.incidents}
    own = [one for one in subject.incidents.listed if one.row["id"] in ids]
    commands = [("Its whole story", f"hoplens explain {row['id']}"), *request.packets()]
    return View(
        label,
        request.wait() if failed else f"{request.outcome()} {request.wait()}",
        _figure(request) if request.answered else None,
        table,
        [f"Request {row['id']}, at {words.moment(row['start_ns'])} UTC.", *request.facts()],
        words.is_simulated(row["service"], row["node"]),
        key=key,
        alarm=request.outcome() if failed else "",
        first_table=request.attempts_table(),
        links=[Link(f"Its replica in #{one.number}", "replicas", one.key) for one in own],
        commands=commands,
    )


def _keyed(name: str) -> str | Keyed:
    return Keyed(HOPS[name].label, HOPS[name].colour) if name in HOPS else name.capitalize()


def _figure(request: Request) -> Figure:
    row = request.row
    parts = [
        (one.label, one.colour, row[f"{hop}_ms"], f"{hop}_ms" in row["estimated"])
        for hop, one in HOPS.items()
    ]
    if None not in (row["queue_ms"], row["cluster_ms"]):
        own_work = max(row["cluster_ms"] - row["queue_ms"], 0)
        parts[-1:] = [
            ("Cluster: queue", words.GREY, row["queue_ms"], True),
            ("Cluster: own work", words.BLUE, own_work, True),
        ]
    parts = [part for part in parts if part[2] is not None]
    lengths = [length for _, _, length, _ in parts]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [f"{name}<br><b>{words.ms(length, inferred)}</b>" for name, _, length, inferred in parts],
        "x": charts.rounded(lengths),
        "base": charts.rounded(sum(lengths[:at]) for at in range(len(parts))),
        "hoverinfo": "skip",
        "marker": {"color": [colour for _, colour, _, _ in parts]},
    }
    return charts.figure(
        [bars],
        80 + 40 * len(parts),
        xaxis=charts.axis("The wait, hop by hop (ms)", rangemode="nonnegative"),
        yaxis=charts.axis(autorange="reversed", showgrid=False, ticklabelstandoff=6, fixedrange=True),
    )
