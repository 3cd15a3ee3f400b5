"""Keeping `request_minutes` up to date.

A materialized view would add a request each time that it is stored. Here each minute that an insert
touched is computed again from `requests`, which shows no duplicates.
"""

import threading

import numpy as np
import pyarrow as pa
from clickhouse_connect.driver.client import Client

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS

_MINUTE_NS = 60 * SECOND
_SPANS_PER_QUERY = 100
_REFRESH = """
INSERT INTO hoplens.request_minutes_data (* EXCEPT ingested)
SELECT
    fromUnixTimestamp64Nano(intDiv(toUnixTimestamp64Nano(start), {minute_ns}) * {minute_ns}, 'UTC') AS minute,
    service, node, kind, {version:d},
    count(), countIf(ifNull(status, 0) >= 500 OR ifNull(grpc_status, 0) > 0),
    sum(request_bytes), sum(response_bytes),
    quantileExact(0.5)(ttft_ms), quantileExact(0.95)(ttft_ms), quantileExact(0.99)(ttft_ms),
    avg(client_network_ms), avg(upload_ms), avg(switch_ms), avg(gateway_ms), avg(storage_ms),
    avg(cluster_ms), avg(wait_ms)
FROM hoplens.requests_data FINAL
WHERE {spans}
GROUP BY minute, service, node, kind
SETTINGS max_partitions_per_insert_block = 0
"""


class Rollup:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._minutes: set[int] = set()
        self._guard = threading.Lock()

    def note(self, batch: Batch) -> None:
        """Call it for every batch that is stored."""
        if batch.record is REQUESTS:
            starts = batch.table["start"].cast(pa.int64()).to_numpy()
            with self._guard:
                self._minutes.update(np.unique(starts[starts >= 0] // _MINUTE_NS).tolist())

    def refresh(self) -> None:
        with self._guard:
            if self._minutes:
                self._recompute()
                self._minutes.clear()

    def _recompute(self) -> None:
        # Read before the rows are, so of several writers' results the highest version has seen the most.
        version = int(str(self._client.command("SELECT toUnixTimestamp64Micro(now64(6))")))
        spans = [
            f"(start >= {_time(first)} AND start < {_time(end)})" for first, end in _spans(self._minutes)
        ]
        for at in range(0, len(spans), _SPANS_PER_QUERY):
            condition = " OR ".join(spans[at : at + _SPANS_PER_QUERY])
            self._client.command(_REFRESH.format(minute_ns=_MINUTE_NS, version=version, spans=condition))


def _time(minute: int) -> str:
    return f"fromUnixTimestamp64Nano(toInt64({min(minute * _MINUTE_NS, END):d}))"


def _spans(minutes: set[int]) -> list[tuple[int, int]]:
    firsts = sorted(minute for minute in minutes if minute - 1 not in minutes)
    ends = sorted(minute + 1 for minute in minutes if minute + 1 not in minutes)
    return list(zip(firsts, ends, strict=True))
