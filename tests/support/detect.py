"""Made-up rows for detection. Times are seconds from a midnight."""

import random

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.fields import TIME
from hoplens_schemas.outcomes import FAILED
from hoplens_schemas.record import Batch
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_schemas.site import Site
from hoplens_streams.pipeline import Pipeline
from hoplens_streams.worker import snapshot
from tests.support.corpus import plain_rows

MIDNIGHT = 1_767_571_200 * SECOND


def at(seconds):
    return MIDNIGHT + round(seconds * SECOND)


def batch(record, rows):
    """Rows with their times in seconds. Fields that may not be NULL are filled with zeros or empty text."""
    blank = {"string": "", "bool": False}
    kinds = {f.name: str(f.type.arrow) for f in record.fields if not f.nullable}
    defaults = {name: [] if kind.startswith("list") else blank.get(kind, 0) for name, kind in kinds.items()}
    times = {f.name for f in record.fields if f.type is TIME}
    return Batch(
        record,
        record.from_rows(defaults | {k: at(v) if k in times else v for k, v in r.items()} for r in rows),
    )


def requests(until_s, change=lambda t, node: {}, nodes=("a",), every_s=1, since_s=0, clients=5):
    """Streams that wait about 300 ms. `change` gives the fields that differ at a time and node."""
    rng, rows = random.Random(1), []
    for step in range(int(since_s / every_s), int(until_s / every_s)):
        for node in nodes:
            t = step * every_s
            row = {
                "id": len(rows),
                "start": t,
                "time": t + 1.5,
                "node": node,
                "service": "chat",
                "kind": "stream",
                "ending": "complete",
                "client_id": f"c{step % clients}",
                "workload": ("U2", "A1", "unknown")[step % 3],
                "request_bytes": rng.randrange(500, 1000),
                "response_bytes": 4000,
                "client_network_ms": 2.0,
                "switch_ms": 0.1,
                "cluster_ms": 300 * rng.lognormvariate(0, 0.1),
            } | change(t, node)
            hops = (row.get(f"{hop}_ms") or 0 for hop in ("client_network", "switch", "gateway", "cluster"))
            wait = None if row["cluster_ms"] is None else sum(hops)
            outcome = row.get("outcome", "ok")
            rows.append(
                row | {"wait_ms": wait, "ttft_ms": wait, "outcome": outcome, "failed": FAILED[outcome]}
            )
    return batch(REQUEST_TIMINGS, rows)


def samples(record, until_s, fields, nodes=("a",)):
    """A sample every 5 seconds, unless `fields(t, node)` is None."""
    rows = ((t, node, fields(t, node)) for t in range(0, until_s, 5) for node in nodes)
    return batch(
        record, [{"time": t, "node": node, "interval_s": 5} | f for t, node, f in rows if f is not None]
    )


def during(start_s, end_s, fields, only=None, otherwise=None):
    return lambda t, node: fields if start_s <= t < end_s and only in (None, node) else otherwise or {}


def rows_of(name, batches):
    tables = [b.table for b in batches if b.record.name == name]
    return plain_rows(tables) if tables else []


def detect(*batches, site=None):
    return Pipeline(site or Site()).step(batches, END)


def incidents(*batches, site=None):
    """The last row of each incident."""
    return list({row["id"]: row for row in rows_of("incidents", detect(*batches, site=site))}.values())


def restarted(pipeline, site):
    again = Pipeline(site)
    for before, after in zip(pipeline.stages, again.stages, strict=True):
        after.restore(snapshot.unpack(snapshot.pack({}, before.save()))[1])
    return again
