"""Ten minutes of stored rows with known answers, for everything that reads the database.

The service `api` has two models, each on three replicas, and each model gets a request a second. `atlas`
has a rollout at 290 s, and from 300 s its replica a-0 takes 400 ms for 100. `borei` loses b-0 from 400 to
500 s: every other request that goes there is retried, and the rest get a 502 in 2 ms.
"""

import pyarrow as pa

from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_schemas.request_ids import request_id_hash
from hoplens_sql.rollup import Rollup

T0 = 1_800_000_000 * SECOND
SLOW, DOWN = 901, 902
"""The incidents' ids."""
FAILED, RETRIED, SLOWEST = 2402, 2405, 1333
"""Requests' ids. A request's X-Request-Id is req-ID, and its trace id is its id in hexadecimal."""


def batch(view, rows, start_ns=T0):
    """Each row is a second and the values that matter."""
    record = all_records()[view]
    blanks = {"string": "", "bool": False, "list<item: string>": []}

    def blank(field, second):
        return (
            start_ns + round(second * SECOND)
            if pa.types.is_timestamp(field.type)
            else blanks.get(str(field.type), 0)
        )

    required = [field for field in record.arrow if not field.nullable]
    full = [{field.name: blank(field, second) for field in required} | values for second, values in rows]
    return Batch(record, record.from_rows(full))


def put(store, view, rows, start_ns=T0):
    made, rollup = batch(view, rows, start_ns), Rollup(store.client)
    store.insert(made)
    rollup.note(made)
    rollup.refresh()


def request(second, number, cluster_ms=100, **values):
    hops = {"client_network_ms": 8, "upload_ms": 0, "gateway_ms": 2, "cluster_ms": cluster_ms, "queue_ms": 30}
    waits = {"wait_ms": cluster_ms + 10, "ttft_ms": cluster_ms + 10, "duration_ms": cluster_ms + 900}
    names = {"id": number, "service": "api", "node": "gpu-1", "client_id": "10.0.1.9", "protocol": "http1"}
    ids = {"x_request_id_hash": request_id_hash(f"req-{number}"), "trace_id": f"{number:032x}"}
    result = {"kind": "stream", "ending": "complete", "status": 200, "outcome": "ok", "failed": False}
    return second, hops | waits | names | ids | result | {"attempts": 1, "inter_chunk_mean_ms": 25} | values


ERROR = {"kind": "unary", "status": 502, "outcome": "server_error", "failed": True, "ttft_ms": None}
ERROR |= {"wait_ms": 2, "duration_ms": 2, "cluster_ms": 0, "queue_ms": None, "inter_chunk_mean_ms": None}


def _traffic():
    requests, attempts = [], []
    for second in range(600):
        for model, first in (("atlas", 1000), ("borei", 2000)):
            number, replica = first + second, f"{model[0]}-{second % 3}"
            values = {"model": model, "replica": replica, "tenant": "acme" if second % 4 else "zeta"}
            if replica == "a-0" and second >= 300:
                values["cluster_ms"] = 900 if number == SLOWEST else 400
            lost = replica == "b-0" and 400 <= second < 500
            if lost:
                refused = {
                    "replica": "b-0",
                    "model": model,
                    "outcome": "refused",
                    "failed": True,
                    "service": "api",
                }
                attempts.append((second, refused | {"id": 10_000 + number, "request_id": number}))
                values |= {"replica": "b-1", "attempts": 2} if second % 2 else ERROR
            _, row = request(second, number, **values)
            requests.append((second, row))
            if not row["failed"]:
                own = {name: row[name] for name in row.keys() & all_records()["attempts"].arrow.names}
                attempts.append((second + 0.003, own | {"request_id": number, "wait_ms": row["cluster_ms"]}))
    return requests, attempts


def tell(store, start_ns=T0):
    def at(second):
        return start_ns + second * 1000 * MILLISECOND

    requests, attempts = _traffic()
    incident = {"scope": "cluster", "hop": "cluster", "service": "api", "nodes": ["gpu-1"], "confidence": 0.9}
    incident |= {"evidence": ["what was seen"], "next_step": "Look at it.", "affected_clients": 1}
    slow = {
        "id": SLOW,
        "cause": "slow_replica",
        "model": "atlas",
        "replicas": ["a-0"],
        "peers": ["a-1", "a-2"],
    }
    slow |= {"summary": "a-0 waits 410 ms, where 110 ms is usual.", "time": at(599), "affected_requests": 100}
    slow |= {"observed_wait_ms": 410, "baseline_wait_ms": 110, "clients": ["10.0.1.9"]}
    down = {
        "id": DOWN,
        "cause": "replica_down",
        "model": "borei",
        "replicas": ["b-0"],
        "peers": ["b-1", "b-2"],
    }
    down |= {"summary": "b-0 refuses connections.", "end": at(499), "resolution": "recovered"}
    down |= {"affected_requests": 33, "silenced_until": at(480)}
    silence = {"action": "silence", "replica": "b-0", "who": "kim", "why": "swapping its GPU"}
    rollout = {"event": "rollout", "replica": "a-0", "workload": "atlas", "version": "v2", "model": "atlas"}
    objective = {"objective": "ttft_ms", "limit_ms": 200, "allowed": 0.05, "requests": 60}
    burning = {"model": "atlas", "missed": 20, "verdict": "missed", "budget_left": 0.25, "burn_5m": 6}
    blind = {"tenant": "zeta", "unknown": 30, "verdict": "unknown", "budget_left": 1}
    views = {
        "requests": requests,
        "attempts": attempts,
        "incidents": [(300, incident | slow), (400, incident | down)],
        "incident_controls": [(420, silence | {"until": at(7620)}), (450, silence | {"until": at(480)})],
        "pod_events": [(290, rollout | {"node": "gpu-1"})],
        "packet_slices": [(270, {"id": SLOW, "end": at(340), "packets": 9})],
        "gaps": [(130, {"cause": "unwatched", "tap": "edge", "start": at(100), "end": at(130)})],
        "burn_rates": [(s, objective | one) for s in range(360, 601, 60) for one in (burning, blind)],
    }
    for view, rows in views.items():
        put(store, view, rows, start_ns)
