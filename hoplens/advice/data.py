"""What advice is, and the requests that it is drawn from."""

import logging
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import numpy as np
import pandas as pd

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.errors import InputError
from hoplens_sql.store import Store
from hoplens_sql.terms import ANSWERED

MAX_REQUESTS = 1_000_000
LEAST_REQUESTS = 30
"""Nothing is said about fewer."""

IN_RANGE = "start >= fromUnixTimestamp64Nano({from:Int64}) AND start < fromUnixTimestamp64Nano({to:Int64})"

_IN_SCOPE = (
    f"{IN_RANGE} AND ({{service:String}} = '' OR service = {{service:String}}) "
    "AND ({model:String} = '' OR model = {model:String})"
)
_TIMES = ("wait_ms", "ttft_ms", "cluster_ms", "storage_ms", "inter_chunk_mean_ms", "inter_chunk_max_ms")
"""NULL for a request that failed, since an error's time is no latency.

Objectives judge a stream that broke off too, and read the columns `raw_*`.
"""

_REQUESTS = f"""
SELECT
    service, node, replica, model, tenant, outcome, actor, workload, shared, kind,
    cityHash64(client_id, ifNull(session_id, 0)) AS session,
    toUnixTimestamp64Nano(start) / 1e9 AS start_s,
    toUnixTimestamp64Nano(end) / 1e9 AS end_s,
    toFloat64(request_bytes) AS size,
    upload_ms, {", ".join(_TIMES)}, {ANSWERED} AS answered,
    gpu_utilization, prompt_tokens, chunks, has(estimated, 'ttft_ms') AS inferred,
    ttft_ms AS raw_ttft_ms, inter_chunk_max_ms AS raw_gap_ms, toFloat32(failed) AS failed
FROM request_workloads
WHERE {_IN_SCOPE}
ORDER BY start DESC, id
LIMIT {{most:UInt64}}
"""
_LAST_LEFT_OUT = f"""
SELECT toUnixTimestamp64Nano(start) AS start_ns FROM requests WHERE {_IN_SCOPE} AND kind != 'probe'
ORDER BY start DESC LIMIT 1 OFFSET {{most:UInt64}}
"""
_FAULTS = """
SELECT arrayJoin(replicas) AS replica, toUnixTimestamp64Nano(start) / 1e9 AS start_s,
    ifNull(toUnixTimestamp64Nano(end) / 1e9, inf) AS end_s
FROM incidents
WHERE start < fromUnixTimestamp64Nano({to:Int64}) AND end_s * 1e9 >= {from:Int64}
"""


@dataclass(frozen=True)
class Advice:
    topic: str
    subject: str
    """The service, model, tenant, port or node that it is about."""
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
    model: str | None = None
    most_requests: int = MAX_REQUESTS
    """Of more than this, the latest are used."""

    @property
    def parameters(self) -> dict[str, Any]:
        start, end = (round(time.timestamp() * SECOND) if time else None for time in (self.start, self.end))
        names = {"service": self.service or "", "model": self.model or ""}
        return {"from": start or 0, "to": min(end or END, END), "most": self.most_requests, **names}


def check_name(store: Store, kind: Literal["service", "model"], name: str | None) -> None:
    """Refuse a name that no stored request has, since it is most likely mistyped."""
    query = f"SELECT 1 FROM requests WHERE {kind} = {{name:String}} LIMIT 1"
    if name is not None and not store.rows(query, {"name": name.encode(errors="replace").decode()}):
        known = store.rows(
            f"SELECT DISTINCT {kind} AS name FROM requests WHERE name != '' ORDER BY 1 LIMIT 20"
        )
        raise InputError(f"--{kind}: no requests to {name!r}; there are {[row['name'] for row in known]}")


def load_requests(store: Store, scope: Scope) -> pd.DataFrame:
    """The scope's requests with their labels, oldest first. `faulty` marks those in a replica's incident."""
    parameters = scope.parameters
    # Narrowing the range first spares the join with sessions the rows that would be cut.
    for row in store.rows(_LAST_LEFT_OUT, parameters):
        logging.getLogger(__name__).warning(
            "advice uses only the latest %d requests of the range", scope.most_requests
        )
        parameters["from"] = row["start_ns"]
    requests = store.frame(_REQUESTS, parameters)[::-1].reset_index(drop=True)
    requests.loc[~requests.pop("answered").astype(bool), list(_TIMES)] = np.nan
    faulty, rows_of = np.zeros(len(requests), bool), requests.groupby("replica").indices
    for fault in store.rows(_FAULTS, parameters):
        rows = rows_of.get(fault["replica"], [])
        faulty[rows] |= requests["start_s"].iloc[rows].between(fault["start_s"], fault["end_s"]).to_numpy()
    return requests.assign(faulty=faulty)
