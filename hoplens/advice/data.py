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

_IN_SCOPE = f"{IN_RANGE} AND ({{service:String}} = '' OR service = {{service:String}})"

_REQUESTS = f"""
SELECT
    service, node, actor, workload, shared, kind,
    cityHash64(client_id, ifNull(session_id, 0)) AS session,
    toUnixTimestamp64Nano(start) / 1e9 AS start_s,
    toUnixTimestamp64Nano(end) / 1e9 AS end_s,
    toFloat64(request_bytes) AS size,
    upload_ms, wait_ms, ttft_ms, storage_ms, inter_chunk_mean_ms, inter_chunk_max_ms, gpu_utilization,
    toFloat32(failed) AS failed
FROM request_workloads
WHERE {_IN_SCOPE}
ORDER BY start DESC, id
LIMIT {MAX_REQUESTS}
"""
_LAST_LEFT_OUT = f"""
SELECT toUnixTimestamp64Nano(start) AS start_ns FROM requests WHERE {_IN_SCOPE} AND kind != 'probe'
ORDER BY start DESC LIMIT 1 OFFSET {MAX_REQUESTS}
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
        return {"from": start or 0, "to": min(end or END, END), "service": self.service or ""}


def check_service(store: Store, service: str | None) -> None:
    """Refuse a name that no stored request has, since it is most likely mistyped."""
    query = "SELECT 1 FROM requests WHERE service = {service:String} LIMIT 1"
    if service is not None and not store.rows(query, {"service": service.encode(errors="replace").decode()}):
        known = store.rows("SELECT DISTINCT service FROM requests ORDER BY 1 LIMIT 20")
        raise InputError(f"--service: no requests to {service!r}; there are {[r['service'] for r in known]}")


def load_requests(store: Store, scope: Scope) -> pd.DataFrame:
    """The scope's requests with their labels, oldest first. Probes are left out."""
    parameters = scope.parameters
    # Narrowing the range first spares the join with sessions the rows that would be cut.
    for row in store.rows(_LAST_LEFT_OUT, parameters):
        logging.getLogger(__name__).warning(
            "advice uses only the latest %d requests of the range", MAX_REQUESTS
        )
        parameters["from"] = row["start_ns"]
    return store.frame(_REQUESTS, parameters)[::-1].reset_index(drop=True)
