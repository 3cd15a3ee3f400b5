"""What advice is, and the requests that it is drawn from."""

import logging
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pandas as pd

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.errors import InputError
from hoplens_sql.store import Store

MAX_REQUESTS = 1_000_000
LEAST_REQUESTS = 30
"""Nothing is said about fewer."""

IN_RANGE = "start >= fromUnixTimestamp64Nano({from:Int64}) AND start < fromUnixTimestamp64Nano({to:Int64})"

FAILED = """toFloat32(multiIf(
    ifNull(status >= 500 OR status = 429 OR grpc_status > 1, false), 1,
    ending IN ('stalled', 'unanswered', 'server_closed'), 1,
    ending IN ('multiplexed', 'capture_end', 'evicted', 'lost'), NULL,
    0
))"""
"""SQL for whether a request failed: 1, 0, or NULL where its end was not seen."""

_REQUESTS = f"""
SELECT
    service, node, actor, workload, shared, kind,
    cityHash64(client_id, ifNull(session_id, 0)) AS session,
    toUnixTimestamp64Nano(start) / 1e9 AS start_s,
    toUnixTimestamp64Nano(end) / 1e9 AS end_s,
    toFloat64(request_bytes) AS size,
    upload_ms, wait_ms, ttft_ms, storage_ms, inter_chunk_mean_ms, inter_chunk_max_ms, gpu_utilization,
    {FAILED} AS failed
FROM request_workloads
WHERE {IN_RANGE} AND ({{service:String}} = '' OR service = {{service:String}})
ORDER BY start DESC, id
LIMIT {MAX_REQUESTS}
"""


@dataclass(frozen=True)
class Advice:
    topic: str
    subject: str
    """The service, port or node that it is about."""
    text: str
    evidence: list[str]
    numbers: dict[str, Any]
    """The figures in the text, for programs. Units are in the names."""


@dataclass(frozen=True)
class Scope:
    """The rows to look at. None is no limit."""

    start: datetime | None = None
    end: datetime | None = None
    service: str | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        start, end = (round(time.timestamp() * SECOND) if time else None for time in (self.start, self.end))
        return {"from": start or 0, "to": end or END, "service": self.service or ""}


def check_service(store: Store, service: str | None) -> None:
    """Refuse a name that no stored request has, since it is most likely mistyped."""
    query = "SELECT 1 FROM requests WHERE service = {service:String} LIMIT 1"
    if service is not None and not store.rows(query, {"service": service}):
        known = store.rows("SELECT DISTINCT service FROM requests ORDER BY 1 LIMIT 20")
        raise InputError(f"--service: no requests to {service!r}; there are {[r['service'] for r in known]}")


def load_requests(store: Store, scope: Scope) -> pd.DataFrame:
    """The scope's requests with their labels, oldest first. Probes are left out."""
    requests = store.frame(_REQUESTS, scope.parameters)[::-1].reset_index(drop=True)
    if len(requests) == MAX_REQUESTS:
        logging.getLogger(__name__).warning("only the latest %d requests of the range are used", MAX_REQUESTS)
    return requests
