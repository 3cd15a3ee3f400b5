"""The parts of an incident's story. Its headline figures are its own columns, never computed again."""

import math
import shlex
from collections.abc import Iterator, Sequence

from hoplens.explain.peers import Peers, Question
from hoplens.explain.table import Row, Table
from hoplens.prose import counted, milliseconds, share
from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.incidents import HOPS
from hoplens_sql.store import Store
from hoplens_sql.terms import ANSWERED, PARTS, between

INCIDENTS = """(
    SELECT *, toUnixTimestamp64Nano(start) AS start_ns, toUnixTimestamp64Nano(coalesce(end, time)) AS end_ns
    FROM incidents LEFT JOIN (
        SELECT id, toUnixTimestamp64Nano(min(start)) AS kept_from_ns,
            toUnixTimestamp64Nano(max(end)) AS kept_to_ns
        FROM packet_slices_data WHERE packets > 0 GROUP BY id
    ) AS slices USING id
) AS known"""
"""Incidents with their times as numbers, and the span of the packets that are kept for them, or 0 and 0."""
BEFORE_NS = 900 * SECOND
"""How far back what is usual is looked for."""
_MOST_CLIENTS = 1000
"""An incident stops counting its clients here."""
_MOST_EVENTS, _MOST_READ = 10, 10_000
_OF_WORKLOADS = ("rollout", "scaled_up", "scaled_down")
# A whole answer's wait includes its generation, so a median over both kinds would follow their mix.
_KINDS = {"stream": "streams", "unary": "whole answers", "unknown": "requests"}
_FAILING = (
    "replica_down",
    "hung_replica",
    "errors",
    "overload",
    "bad_deploy",
    "xid",
    "link_down",
    "budget_burn",
)
"""Causes that may show as failures rather than as long waits."""
_NO_NEW_NORMAL = ("replica_down", "hung_replica", "xid", "link_down", "rdma_security")
"""Accepting one of these would only mute it."""


def figures(row: Row) -> Iterator[tuple[str, str]]:
    """Each as its value and its meaning."""
    # Where requests fail rather than wait, those that are left may be quicker than usual.
    if row["observed_wait_ms"] is not None and row["observed_wait_ms"] >= (row["baseline_wait_ms"] or 0):
        observed, usual = (
            milliseconds(row[name], name in row["estimated"])
            for name in ("observed_wait_ms", "baseline_wait_ms")
        )
        yield observed, "median wait" + f", where {usual} is expected" * (usual != "unknown")
    if row["affected_requests"]:
        clients = counted(row["affected_clients"], "client")
        more = " or more" * (row["affected_clients"] >= _MOST_CLIENTS)
        yield (
            f"{row['affected_requests']:,}",
            "requests affected" + f", from {clients}{more}" * bool(row["clients"]),
        )
    if row["replicas"]:
        yield f"{len(row['replicas']):,} of {len(row['replicas']) + len(row['peers']):,}", "replicas at fault"
    elif row["nodes"]:
        yield f"{len(row['nodes']):,} of {max(row['fleet_nodes'], len(row['nodes'])):,}", "nodes affected"
    if row["peers_load"] is not None:
        yield f"≈ {share(row['peers_load'])}", "load on the peers if they take over"
    yield f"{row['confidence']:.2f}", "confidence (not a probability)"


def _names_of(row: Row) -> Row:
    """The parameters of the conditions below."""
    lists = {name: row[name] for name in ("nodes", "replicas", "peers")}
    return lists | {name: row[name] or "" for name in ("service", "model", "tenant")}


def _during(row: Row) -> str:
    return between("start", row["start_ns"], row["end_ns"] + 1)


def _same_work(row: Row) -> str:
    """SQL for the attempts at its replicas and at their peers."""
    if row["peers"] or not row["service"]:
        return "(replica IN {replicas:Array(String)} OR replica IN {peers:Array(String)})"
    alike = "service = {service:String}" + " AND model = {model:String}" * bool(row["model"])
    return f"(replica IN {{replicas:Array(String)}} OR ({alike}))"


def _concerned(row: Row) -> str:
    """SQL for the requests that it may have touched. One that failed may show no model."""
    parts = ["kind != 'probe'"]
    parts += [f"ifNull({n} = {{{n}:String}}, true)" for n in ("service", "model", "tenant") if row[n]]
    if row["replicas"]:
        parts.append("replica IN {replicas:Array(String)}")
    elif row["nodes"]:
        parts.append("node IN {nodes:Array(String)}")
    return " AND ".join(parts)


def peers_question(row: Row) -> Question:
    """Its replicas beside their peers while it lasted, all in one step."""
    during_ns = row["start_ns"], row["end_ns"] + 1
    return Question(row["replicas"], _same_work(row), _names_of(row), during_ns, during_ns, 86_400)


def comparison(store: Store, row: Row, peers: Peers | None) -> Table | None:
    """The answer to its `peers_question`, or else each hop before it and during it."""
    if peers:
        return peers.table("During the incident", at_fault=True)
    return _before_and_during(store, row) if row["scope"] == "cluster" and row["service"] else None


def _before_and_during(store: Store, row: Row) -> Table | None:
    """A fault that hits few requests shows only in the p95."""
    medians = ", ".join(
        f"quantilesExactInclusive(0.5, 0.95)({p}_ms) AS {p}, "
        f"avg(has(estimated, '{p}_ms')) > 0.5 AS {p}_inferred"
        for p in PARTS
    )
    found = store.rows(
        f"SELECT kind, {_during(row)} AS inside, count() AS n, {medians} FROM requests "
        f"WHERE {between('start', row['start_ns'] - BEFORE_NS, row['end_ns'] + 1)} AND {ANSWERED} "
        f"AND {_concerned(row)} GROUP BY kind, inside ORDER BY inside",
        _names_of(row),
    )
    for kind, noun in _KINDS.items():
        if len(spans := [span for span in found if span["kind"] == kind]) == 2:
            cells = [
                (
                    p,
                    *(
                        milliseconds(span[p][at], bool(span[f"{p}_inferred"]))
                        for at in (0, 1)
                        for span in spans
                    ),
                )
                for p in PARTS
                if not any(math.isnan(span[p][0]) for span in spans)
            ]
            caption = (
                f"Each hop, over {spans[0]['n']:,} {noun} before the incident and {spans[1]['n']:,} during it"
            )
            return Table(caption, ("Hop", "Median before", "during", "p95 before", "during"), cells)
    return None


def worst_requests(store: Store, row: Row, most: int) -> list[Row]:
    """The `id` and `start_ns` of those that it hit hardest."""
    if row["scope"] == "monitoring" or not row["affected_requests"]:
        return []
    column = f"{row['hop']}_ms" if row["hop"] in HOPS else "wait_ms"
    touched, order = f"{_concerned(row)} AND {ANSWERED}", f"kind != 'stream', {column} DESC, id"
    if row["cause"] in _FAILING:
        touched, order = _concerned(row), f"ifNull(failed, false) DESC, ifNull(attempts, 1) > 1 DESC, {order}"
        retried = f"SELECT request_id FROM attempts WHERE {_during(row)} AND failed"
        touched = f"(({touched}) OR id IN ({retried} AND replica IN {{replicas:Array(String)}}))"
    return store.rows(
        "SELECT id, toUnixTimestamp64Nano(start) AS start_ns FROM requests "
        f"WHERE {_during(row)} AND {touched} ORDER BY {order} LIMIT {most:d}",
        _names_of(row),
    )


def happenings(store: Store, rows: Sequence[Row]) -> list[list[str]]:
    """For each incident, what its pods and their workloads did around then, and what people said of it."""
    if not rows:
        return []
    first_ns = min(row["start_ns"] for row in rows)
    span = between("time", first_ns - BEFORE_NS, max(r["end_ns"] for r in rows) + 1)
    events = store.rows(
        f"SELECT *, toUnixTimestamp64Nano(time) AS time_ns FROM pod_events WHERE {span} "
        f"AND (replica IN {{replicas:Array(String)}} OR event IN {_OF_WORKLOADS}) "
        f"ORDER BY time DESC LIMIT {_MOST_READ}",
        {"replicas": [name for row in rows for name in row["replicas"]]},
    )
    ids = ", ".join(f"{row['id']:d}" for row in rows)
    controls = store.rows(
        f"SELECT * FROM incident_controls WHERE incident_id IN ({ids}) OR (incident_id IS NULL AND "
        f"toUnixTimestamp64Nano(until) >= {first_ns:d}) ORDER BY time DESC LIMIT {_MOST_READ}"
    )
    return [list(_happened(row, events, controls)) for row in rows]


def _concerns(event: Row, row: Row) -> bool:
    if not row["start_ns"] - BEFORE_NS <= event["time_ns"] <= row["end_ns"]:
        return False
    alike = any(row[name] and row[name] == event[name] for name in ("model", "service"))
    return event["replica"] in row["replicas"] or (alike and event["event"] in _OF_WORKLOADS)


def _covers(control: Row, row: Row) -> bool:
    if control["incident_id"] is not None:
        return bool(control["incident_id"] == row["id"])
    own = {
        "replica": row["replicas"],
        "node": row["nodes"],
        "model": [row["model"]],
        "service": [row["service"]],
    }
    overlaps = control["until"] >= row["start"] and control["time"] <= (row["end"] or row["time"])
    return overlaps and all(control[kind] in (None, *names) for kind, names in own.items())


def _happened(row: Row, events: list[Row], controls: list[Row]) -> Iterator[str]:
    for event in [event for event in events if _concerns(event, row)][:_MOST_EVENTS][::-1]:
        yield f"{event['time']:%H:%M:%S} {pod_event(event)}"
    for control in [control for control in controls if _covers(control, row)][:_MOST_EVENTS][::-1]:
        yield f"{control['time']:%H:%M:%S} {control['action']} by {control['who']}: {control['why']}"
    if row["silenced_until"]:
        yield f"Silenced until {row['silenced_until']:%Y-%m-%d %H:%M:%S} UTC: no paging and no mitigation."


def pod_event(event: Row) -> str:
    if event["event"] == "rollout":
        return f"rollout of {event['workload'] or event['replica']} to {event['version']}"
    subject = event["workload"] if event["event"].startswith("scaled") else None
    detail = f" ({event['detail']})" if event["detail"] else ""
    return f"{subject or event['replica']} {event['event'].replace('_', ' ')}{detail}"


def packets_of(row: Row, db_option: str = "") -> Iterator[tuple[str, str]]:
    if row["kept_to_ns"]:
        yield "The incident's packets", f"hoplens packets {db_option}{row['id']} --out incident.pcapng"


def commands(row: Row, db_option: str) -> Iterator[tuple[str, str]]:
    """Each as its purpose and its text. Only a running worker has open incidents, and takes controls."""
    yield from packets_of(row, db_option)
    if row["end"] is not None:
        return
    if not row["acknowledged_by"]:
        yield "Say that you are on it", f"hoplens incident ack {row['id']} --why TEXT"
    if not row["silenced_until"]:
        one = f"--replica {shlex.quote(row['replicas'][0])}" if len(row["replicas"]) == 1 else row["id"]
        yield "Hold back paging and mitigation", f"hoplens incident silence {one} --for 2h --why TEXT"
    if row["scope"] == "cluster" and row["cause"] not in _NO_NEW_NORMAL:
        yield "If this is the new normal", f"hoplens incident accept {row['id']} --why TEXT"
