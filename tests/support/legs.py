"""Requests through a gateway, as rows of two taps."""

import random

from hoplens_schemas.clock import END
from hoplens_schemas.record import Batch
from hoplens_schemas.records.exchanges import REQUEST_PROGRESS
from hoplens_schemas.site import Site
from hoplens_streams.pipeline import Pipeline
from tests.support.corpus import by_record
from tests.support.rows import NODE, batches, exchange

GATEWAY = {"server_ip": "203.0.113.5", "server_port": 443}
BEHIND = {"client_ip": "10.0.2.1"}
SILENT = dict.fromkeys(("first_byte", "first_content", "last_content", "content_offset", "chunks"))
SILENT |= {"response_bytes": 0, "kind": "unknown"}
REFUSED = SILENT | {"ending": "refused", "protocol": "tcp", "request_bytes": 0}
ENCRYPTED = {"protocol": "tls", "inferred": True}


def mapped(mode, **more):
    gateway = {"outside": "203.0.113.5:443", "inside": f"{NODE}:8000", "mode": mode, **more}
    return Site(address_maps={"lb": gateway})


def staged(*exchanges, site=None, also=()):
    """The stored rows, from one step of the stages."""
    pipeline = Pipeline(site or Site())
    return by_record(pipeline.step([*also, *batches(exchanges)], END))


def requests(*exchanges, **options):
    return staged(*exchanges, **options)["requests"]


def progress(*exchanges):
    """What a tap reports of these at their first content."""
    names = REQUEST_PROGRESS.arrow.names
    rows = ({name: e.get(name) for name in names} | {"time": e["first_content"]} for e in exchanges)
    return Batch(REQUEST_PROGRESS, REQUEST_PROGRESS.from_rows(row for row in rows if row["time"]))


def through_proxy(count, offset=0, ids=False, seed=1, every=40):
    """Overlapping requests, each an outside and an inside leg. The proxy holds request n for 5 + n % 7 ms."""
    rng, rows = random.Random(seed), []
    for n in range(count):
        start, wait, held = n * every + rng.uniform(0, 30), rng.uniform(50, 400), 5 + n % 7
        common = {"stream": rng.uniform(200, 2000), "request_id": n + 1 if ids else None}
        common |= {"request_bytes": rng.randrange(400, 2000)} if count > 20 else {}
        rows.append(exchange("edge", start, wait + held, port=n, seq=10**6 + n, **common, **GATEWAY))
        inside = exchange(
            "cluster", start + held - 0.1 + offset, wait, port=1000 + n, seq=n, **common, **BEHIND
        )
        rows.append(inside)
    return rows
