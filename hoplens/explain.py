"""The story of one incident or request, from the database."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hoplens.arguments import parse_id
from hoplens.prose import counted, spelt_out
from hoplens_schemas.errors import InputError
from hoplens_schemas.records.incidents import HOPS
from hoplens_schemas.records.requests import REQUESTS

if TYPE_CHECKING:
    from hoplens_sql.store import Store

Row = dict[str, Any]

_ENDINGS = {
    "recovered": "It recovered.",
    "accepted": "It was accepted as the new normal.",
    "no_data": "Its samples stopped, so whether it recovered is not known.",
    "input_ended": "It had not been seen to recover when the input ended.",
}
_PARTS = ("client_network", "upload", *HOPS[1:])
_TELEMETRY = (
    *(
        "gpu_utilization",
        "tensor_active",
        "gpu_throttled",
        "engine_running",
        "engine_waiting",
        "kv_cache_usage",
    ),
    *("cpu_busy", "cpu_pressure", "rnic_retransmits_per_s", "rnic_cnps_per_s", "rnic_pauses_per_s"),
    *("storage_read_latency_ms", "storage_queue_depth"),
)
_LEAST_PEERS = 5
_AT = "fromUnixTimestamp64Nano({{{}:Int64}})"
_INCIDENTS = (
    "SELECT *, toUnixTimestamp64Nano(start) AS start_ns, "
    "toUnixTimestamp64Nano(coalesce(end, time)) AS end_ns FROM incidents"
)


def headline(incident: Row) -> str:
    place = f"hop {incident['hop']}" if incident["hop"] else incident["scope"]
    return (
        f"{incident['start']:%Y-%m-%d %H:%M:%S} UTC: {place}, cause {incident['cause']}, "
        f"confidence {incident['confidence']:.2f}, id {incident['id']}"
    )


def explain(store: "Store", wanted: str | None) -> str:
    """`wanted` is the id of an incident or a request. Without one, the newest incident."""
    if wanted is None:
        rows = store.rows(f"{_INCIDENTS} ORDER BY start DESC, id LIMIT 1")
        lines = _incident(store, rows[0]) if rows else iter(["There are no incidents."])
        return "\n".join(map(spelt_out, lines))
    number = parse_id(wanted, "an incident or a request")
    requests = "SELECT *, toUnixTimestamp64Nano(start) AS start_ns FROM requests"
    for query, tell in ((_INCIDENTS, _incident), (requests, _request)):
        if rows := store.rows(f"{query} WHERE id = {number:d} LIMIT 1"):
            return "\n".join(map(spelt_out, tell(store, rows[0])))
    raise InputError(f"no incident or request has the id {number}; see the column id of those two views")


def _incident(store: "Store", row: Row) -> Iterator[str]:
    yield from (f"Incident at {headline(row)}", "", row["summary"], "")
    opened = f"It was opened {(row['opened'] - row['start']).total_seconds():.0f} s after its first sign."
    if row["end"] is None:
        yield f"{opened} It is open, as of {row['time']:%H:%M:%S}."
    else:
        yield f"{opened} Its last sign was at {row['end']:%H:%M:%S}. {_ENDINGS.get(row['resolution'], '')}"
    if row["nodes"]:
        yield f"Nodes: {', '.join(row['nodes'])} ({len(row['nodes'])} of {row['fleet_nodes']})"
    if row["affected_requests"]:
        who = f"{counted(row['affected_clients'], 'client')}, above all {', '.join(row['clients'][:5])}"
        yield f"Affected: {counted(row['affected_requests'], 'request')} to {row['service']} from {who}"
    yield f"Causes, the likeliest first: {', '.join(row['causes'])}"
    yield from ("", "Evidence", *(f"  {line}" for line in row["evidence"]))
    if row["scope"] == "cluster" and row["service"]:
        yield from _before_and_during(store, row)
    yield from ("", f"Next: {row['next_step']}")
    if row["end"] is None and row["scope"] != "objective":
        yield f'If this is the new normal, add "{row["id"]}" to detect.accept in the site file.'


def _medians(store: "Store", where: str, parameters: Row) -> Row:
    medians = ", ".join(f"quantileExactOrNull(0.5)({part}_ms) AS {part}" for part in (*_PARTS, "wait"))
    (row,) = store.rows(f"SELECT count() AS n, {medians} FROM requests WHERE {where}", parameters)
    return row


def _before_and_during(store: "Store", row: Row) -> Iterator[str]:
    parameters = {"nodes": row["nodes"], "service": row["service"], "a": row["start_ns"], "b": row["end_ns"]}
    place = "has({nodes:Array(String)}, node) AND service = {service:String} AND kind != 'probe'"
    start, end = _AT.format("a"), _AT.format("b")
    earlier = f"{place} AND start < {start} AND start >= {start} - INTERVAL 15 MINUTE"
    inside = f"{place} AND start BETWEEN {start} AND {end}"
    before, during = _medians(store, earlier, parameters), _medians(store, inside, parameters)
    if before["n"] and during["n"]:
        yield from ("", f"Medians of {before['n']:,} requests before it and {during['n']:,} during it (ms)")
        yield from _table(("before", "during"), before, during)
    column = f"{row['hop']}_ms" if row["hop"] in HOPS else "wait_ms"
    query = f"SELECT id FROM requests WHERE {inside} AND {column} IS NOT NULL ORDER BY {column} DESC LIMIT 3"
    if worst := store.rows(query, parameters):
        yield "The slowest requests at that hop: " + ", ".join(str(request["id"]) for request in worst)


def _table(headings: tuple[str, str], *columns: Row) -> Iterator[str]:
    yield f"  {'':<15}{headings[0]:>10}{headings[1]:>10}"
    for part in (*_PARTS, "wait"):
        if any(column[part] is not None for column in columns):
            cells = ("unknown" if column[part] is None else f"{column[part]:,.1f}" for column in columns)
            yield f"  {part:<15}" + "".join(f"{cell:>10}" for cell in cells)


def _request(store: "Store", row: Row) -> Iterator[str]:
    yield f"Request {row['id']} at {row['start']:%Y-%m-%d %H:%M:%S} UTC"
    yield f"{row['client_id']} sent {row['request_bytes']:,} bytes to {row['service']} on {row['node']}."
    status = f", status {row['status']}" if row["status"] else ""
    yield (
        f"Answer: {row['kind']} over {row['protocol']}{status}, {row['response_bytes']:,} bytes, "
        f"{row['duration_ms']:,.0f} ms in all, ending {row['ending']}."
    )
    at, parameters = _AT.format("at"), {name: row[name] for name in ("node", "service", "kind")}
    parameters["at"] = row["start_ns"]
    during = f"start - INTERVAL 1 SECOND <= {at} AND {at} <= coalesce(end, time + INTERVAL 1 MINUTE)"
    near = (
        f"{_INCIDENTS} WHERE scope != 'objective' AND has(nodes, {{node:String}}) AND {during} ORDER BY start"
    )
    incidents = store.rows(near, parameters)
    # The usual is taken from before any incident that it fell into.
    parameters["until"] = min([row["start_ns"], *(incident["start_ns"] for incident in incidents)])
    until, same = (
        _AT.format("until"),
        " AND ".join(f"{n} = {{{n}:String}}" for n in ("node", "service", "kind")),
    )
    usual = _medians(
        store, f"{same} AND start < {until} AND start >= {until} - INTERVAL 15 MINUTE", parameters
    )
    yield from ("", *_hops({part: row[f"{part}_ms"] for part in (*_PARTS, "wait")}, usual))
    if row["estimated"]:
        yield f"Inferred, not read: {', '.join(row['estimated'])}"
    if row["retransmits"]:
        yield f"{counted(row['retransmits'], 'segment')} had to be sent again while it ran."
    if row["microburst"]:
        yield f"A microburst at {row['microburst']:%H:%M:%S} held up one of its packets."
    if known := [name for name in _TELEMETRY if row[name] is not None]:
        meanings = {field.name: field.comment for field in REQUESTS.fields}
        yield from ("", "Its node when it began", *(f"  {n} {row[n]:.3g}: {meanings[n]}" for n in known))
    if row["jobs"]:
        yield f"Jobs on its node: {', '.join(row['jobs'])}"
    for incident in incidents:
        yield from ("", f"It fell into the incident at {headline(incident)}", f"  {incident['summary']}")


def _hops(own: Row, usual: Row) -> Iterator[str]:
    if own["wait"] is None:
        yield "No content was seen, so its wait is not known."
        return
    if usual["n"] < _LEAST_PEERS:
        usual = dict.fromkeys(own)
    yield "Its wait, and the median of earlier requests of its kind on that node (ms)"
    yield from _table(("this", "usual"), own, usual)
    added = {part: own[part] - usual[part] for part in _PARTS if None not in (own[part], usual[part])}
    if added and usual["wait"] is not None and own["wait"] > 1.2 * usual["wait"]:
        longer = own["wait"] - usual["wait"]
        most = sorted((p for p in added if added[p] > longer / 5), key=added.__getitem__, reverse=True)
        parts = "".join(f"; {part} added {added[part]:,.0f} ms" for part in most)
        yield f"It waited {longer:,.0f} ms longer than usual{parts}."
