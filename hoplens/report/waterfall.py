"""One request's waterfall."""

from collections.abc import Iterator

from hoplens.prose import counted, listed
from hoplens.report import charts, words
from hoplens.report.extent import Extent
from hoplens.report.model import Figure, Keyed, Row, Section, Table, View
from hoplens.report.subject import NO_REQUESTS, Subject
from hoplens.report.words import HOPS
from hoplens.usual import BEFORE_NS, added_ms, incidents_around, usual_for
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_sql.terms import between

_INCIDENTS_SHOWN = 5
_SERVICES_SHOWN = 3


def waterfall(subject: Subject, wanted: int | None) -> Section:
    views = [_view(subject.extent, *choice) for choice in _choices(subject, wanted)]
    notes = ["To draw any other request: hoplens report --request ID"] * bool(views)
    return Section("request", "One request", views, NO_REQUESTS, notes)


def _choices(subject: Subject, wanted: int | None) -> Iterator[tuple[str, Row]]:
    """Each request to draw, with its label."""
    extent = subject.extent
    if wanted is not None:
        if not (row := _first(extent, f"id = {wanted:d}", "start")):
            raise InputError(f"--request: no request has the id {wanted}; see the column id of requests")
        yield f"Request {wanted}", row
    felt = [
        one for one in subject.incidents.listed if one.row["hop"] in HOPS and one.row["affected_requests"]
    ]
    for incident in felt[:_INCIDENTS_SHOWN]:
        facts = incident.row
        end_ns = extent.end_ns if facts["resolution"] is None else facts["end_ns"] + 1
        during = f"{extent.served} AND {between('start', facts['start_ns'], end_ns)}"
        place = "service = {name:String} AND has({nodes:Array(String)}, node)"
        order = f"ttft_ms IS NULL, {facts['hop']}_ms DESC"
        if row := _first(
            extent, f"{during} AND {place}", order, name=facts["service"] or "", nodes=facts["nodes"]
        ):
            yield f"Worst in incident #{incident.number}", row
    for service in subject.answering[:_SERVICES_SHOWN]:
        if row := _first(extent, service.timed, "wait_ms DESC", name=service.name):
            when = words.moment(row["start_ns"])[11:]
            yield f"Slowest of {service.name}, at {when}", row


def _first(extent: Extent, where: str, order: str, **parameters: object) -> Row | None:
    """Its key is found first, so that the search reads few columns."""
    start = "toUnixTimestamp64Nano(start) AS start_ns"
    for key in extent.rows(
        f"SELECT id, {start} FROM requests WHERE {where} ORDER BY {order}, id LIMIT 1", **parameters
    ):
        then = between("start", key["start_ns"], key["start_ns"] + 1)
        return extent.rows(f"SELECT *, {start} FROM requests WHERE {then} AND id = {key['id']:d}")[0]
    return None


def _view(extent: Extent, label: str, row: Row) -> View:
    simulated = words.is_simulated(row["service"], row["node"])
    route = f"{row['method']} {row['route']}, " if row["route"] else ""
    status = f", status {row['status']}" if row["status"] else ""
    notes = [
        f"Request {row['id']}: {route}{words.scaled(row['request_bytes'], 'B')} from {row['client_id']} to "
        f"{row['service']} on {row['node']} at {words.moment(row['start_ns'])} UTC, over {row['protocol']}.",
        f"Answer: {words.scaled(row['response_bytes'], 'B')}{status}, {words.ms(row['duration_ms'])} in all "
        f"({row['kind']}; ending: {row['ending'].replace('_', ' ')}). "
        f"{counted(row['retransmits'], 'segment')} sent again.",
    ]
    if row["jobs"]:
        notes.append(f"Jobs on its node: {listed(row['jobs'], 5)}.")
    if row["wait_ms"] is None:
        finding = "No answer with content was seen, so its wait is unknown."
        return View(label, finding, notes=notes, simulated=simulated)
    usual = usual_for(extent.store, row, incidents_around(extent.store, row))
    if usual["n"]:
        notes.append(
            f"Usual is the median of {usual['n']:,} requests of its kind on that node, in the "
            f"{words.duration(BEFORE_NS / SECOND)} before {words.moment(usual['until_ns'])} UTC. "
            "It does not allow for their size."
        )
    absent = "switch" if row["gateway_ms"] is not None else "gateway"
    hops = [hop for hop in HOPS if hop != absent]
    cells = [(Keyed(HOPS[h].label, HOPS[h].colour), _own(row, h), _usual(row, usual, h)) for h in hops]
    total = ("Whole wait", _own(row, "wait"), _usual(row, usual, "wait"))
    table = Table("This request against the usual", ("Hop", "This request", "Usual"), [*cells, total])
    return View(label, _finding(row, usual), _figure(row, hops), table, notes, simulated)


def _own(row: Row, hop: str) -> str:
    return words.ms(row[f"{hop}_ms"], f"{hop}_ms" in row["estimated"])


def _usual(row: Row, usual: Row, hop: str) -> str:
    """Its peers were measured in the same way as it was."""
    return words.ms(usual[hop], f"{hop}_ms" in row["estimated"])


def _finding(row: Row, usual: Row) -> str:
    text = f"It waited {_own(row, 'wait')} for its {'first token' if row['kind'] == 'stream' else 'answer'}"
    if usual["wait"] is None:
        largest = max(HOPS, key=lambda hop: row[f"{hop}_ms"] or 0)
        return f"{text}, of which {_own(row, largest)} was the {HOPS[largest].label.lower()} hop."
    added = (
        f" The {HOPS[h].label.lower()} hop added {words.ms(ms)}." for h, ms in added_ms(row, usual).items()
    )
    return f"{text}, where {_usual(row, usual, 'wait')} is usual.{''.join(added)}"


def _figure(row: Row, hops: list[str]) -> Figure:
    lengths = [row[f"{hop}_ms"] or 0 for hop in hops]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [f"{HOPS[hop].label}<br><b>{_own(row, hop)}</b>" for hop in hops],
        "x": charts.rounded(lengths),
        "base": charts.rounded(sum(lengths[:at]) for at in range(len(hops))),
        "hoverinfo": "skip",
        "marker": {"color": [HOPS[hop].colour for hop in hops]},
    }
    return charts.figure(
        [bars],
        280,
        xaxis=charts.axis("The wait, hop by hop (ms)", rangemode="nonnegative"),
        yaxis=charts.axis(autorange="reversed", showgrid=False, ticklabelstandoff=6),
    )
