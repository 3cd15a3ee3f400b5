"""The story of one incident or request, from the database."""

from collections.abc import Iterator

from hoplens.arguments import parse_id
from hoplens.prose import counted, spelt_out
from hoplens.usual import BEFORE_NS, INCIDENTS, Row, added_ms, incidents_around, medians, usual_for
from hoplens_schemas.errors import InputError
from hoplens_schemas.records.incidents import HOPS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_sql.store import Store
from hoplens_sql.terms import PARTS, between

_ENDINGS = {
    "recovered": "It recovered.",
    "accepted": "It was accepted as the new normal.",
    "no_data": "Its samples stopped, so whether it recovered is not known.",
    "input_ended": "It had not been seen to recover when the input ended.",
}
_TELEMETRY = (
    *("gpu_utilization", "tensor_active", "gpu_throttled"),
    *("engine_running", "engine_waiting", "kv_cache_usage"),
    *("cpu_busy", "cpu_pressure", "rnic_retransmits_per_s", "rnic_cnps_per_s", "rnic_pauses_per_s"),
    *("storage_read_latency_ms", "storage_queue_depth"),
)
# A whole answer's wait includes its generation, so a median over both kinds would follow their mix.
_KINDS = {"stream": "streams", "unary": "whole answers", "unknown": "requests"}
_NOTABLY_LONGER = 1.2


def headline(incident: Row) -> str:
    place = f"hop {incident['hop']}" if incident["hop"] else incident["scope"]
    return (
        f"{incident['start']:%Y-%m-%d %H:%M:%S} UTC: {place}, cause {incident['cause']}, "
        f"confidence {incident['confidence']:.2f}, id {incident['id']}"
    )


def explain(store: Store, wanted: str | None) -> str:
    """`wanted` is the id of an incident or a request. Without one, the newest incident."""
    if wanted is None:
        rows = store.rows(f"{INCIDENTS} ORDER BY start DESC, id LIMIT 1")
        lines = _incident(store, rows[0]) if rows else iter(["There are no incidents."])
        return "\n".join(map(spelt_out, lines))
    number = parse_id(wanted, "an incident or a request")
    requests = "SELECT *, toUnixTimestamp64Nano(start) AS start_ns FROM requests"
    for query, tell in ((INCIDENTS, _incident), (requests, _request)):
        if rows := store.rows(f"{query} WHERE id = {number:d} LIMIT 1"):
            return "\n".join(map(spelt_out, tell(store, rows[0])))
    raise InputError(f"no incident or request has the id {number}; see the column id of those two views")


def _incident(store: Store, row: Row) -> Iterator[str]:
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


def _before_and_during(store: Store, row: Row) -> Iterator[str]:
    """Of the first kind of request that was answered during the incident."""
    place = "has({nodes:Array(String)}, node) AND service = {service:String} AND kind = {kind:String}"
    earlier = f"{place} AND {between('start', row['start_ns'] - BEFORE_NS, row['start_ns'])}"
    inside = f"{place} AND {between('start', row['start_ns'], row['end_ns'] + 1)}"
    for kind, noun in _KINDS.items():
        parameters = {"nodes": row["nodes"], "service": row["service"], "kind": kind}
        during = medians(store, inside, parameters)
        if not during["n"]:
            continue
        yield ""
        if (before := medians(store, earlier, parameters))["n"]:
            yield f"Medians of {noun}, {before['n']:,} before it and {during['n']:,} during it (ms)"
            yield from _table(("before", "during"), before, during)
        column = f"{row['hop']}_ms" if row["hop"] in HOPS else "wait_ms"
        if worst := store.rows(
            f"SELECT id FROM requests WHERE {inside} AND {column} IS NOT NULL ORDER BY {column} DESC LIMIT 3",
            parameters,
        ):
            yield f"The slowest {noun} at that hop: " + ", ".join(str(request["id"]) for request in worst)
        return


def _table(headings: tuple[str, str], *columns: Row) -> Iterator[str]:
    yield f"  {'':<15}{headings[0]:>10}{headings[1]:>10}"
    for part in (*PARTS, "wait"):
        if any(column[part] is not None for column in columns):
            cells = ("unknown" if column[part] is None else f"{column[part]:,.1f}" for column in columns)
            yield f"  {part:<15}" + "".join(f"{cell:>10}" for cell in cells)


def _request(store: Store, row: Row) -> Iterator[str]:
    yield f"Request {row['id']} at {row['start']:%Y-%m-%d %H:%M:%S} UTC"
    yield f"{row['client_id']} sent {row['request_bytes']:,} bytes to {row['service']} on {row['node']}."
    status = f", status {row['status']}" if row["status"] else ""
    yield (
        f"Answer: {row['kind']} over {row['protocol']}{status}, {row['response_bytes']:,} bytes, "
        f"{row['duration_ms']:,.0f} ms in all, ending {row['ending']}."
    )
    incidents = incidents_around(store, row)
    yield from ("", *_hops(row, usual_for(store, row, incidents)))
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


def _hops(request: Row, usual: Row) -> Iterator[str]:
    own = {part: request[f"{part}_ms"] for part in (*PARTS, "wait")}
    if own["wait"] is None:
        yield "No content was seen, so its wait is not known."
        return
    yield "Its wait, and the median of earlier requests of its kind on that node (ms)"
    yield from _table(("this", "usual"), own, usual)
    if usual["wait"] is not None and own["wait"] > _NOTABLY_LONGER * usual["wait"]:
        parts = "".join(f"; {part} added {ms:,.0f} ms" for part, ms in added_ms(request, usual).items())
        yield f"It waited {own['wait'] - usual['wait']:,.0f} ms longer than usual{parts}."
