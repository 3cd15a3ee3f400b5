"""Keeping the rollups of requests up to date.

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
from hoplens_sql import sketches

_MINUTE_NS = 60 * SECOND
_SPANS_PER_QUERY = 100
_MINUTES_PER_QUERY = 360
# Until then, long requests keep changing the hour.
_SETTLING_MINUTES = 10
_MISSING = """
SELECT DISTINCT intDiv(toUnixTimestamp64Nano(start), 60000000000) FROM hoplens.requests_data
WHERE toUnixTimestamp64Nano(start) >= 0
EXCEPT
SELECT intDiv(toUnixTimestamp64Nano(minute), 60000000000) FROM hoplens.request_minutes_data
WHERE answered IS NOT NULL
"""


class Rollup:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._minutes: set[int] = set()
        self._settled: int | None = None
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
                self._store_minutes(sorted(self._minutes))
                self._store_hours(min(self._minutes), max(self._minutes))
                self._minutes.clear()

    def fill(self) -> None:
        """Roll up the stored requests that have not been."""
        self._minutes.update(row[0] for row in self._client.query(_MISSING).result_rows)
        self.refresh()

    def _store_minutes(self, minutes: list[int]) -> None:
        # Read before the rows are, so of several writers' results the highest version has seen the most.
        version = int(str(self._client.command("SELECT toUnixTimestamp64Micro(now64(6))")))
        for first in range(0, len(minutes), _MINUTES_PER_QUERY):
            spans = [
                f"(start >= {_time(start)} AND start < {_time(end)})"
                for start, end in _spans(set(minutes[first : first + _MINUTES_PER_QUERY]))
            ]
            for at in range(0, len(spans), _SPANS_PER_QUERY):
                condition = " OR ".join(spans[at : at + _SPANS_PER_QUERY])
                self._client.command(sketches.STORE_MINUTES.format(version=version, spans=condition))

    def _store_hours(self, oldest: int, newest: int) -> None:
        """Only when another hour has settled. The view is right without this, which makes it quick."""
        settled = (newest - _SETTLING_MINUTES) // 60 * 60
        before = oldest if self._settled is None else self._settled
        if before < settled:
            self._client.command(sketches.STORE_HOURS.format(before=_time(settled)))
        self._settled = settled if self._settled is None else max(settled, self._settled)


def _time(minute: int) -> str:
    return f"fromUnixTimestamp64Nano(toInt64({min(minute * _MINUTE_NS, END):d}))"


def _spans(minutes: set[int]) -> list[tuple[int, int]]:
    firsts = sorted(minute for minute in minutes if minute - 1 not in minutes)
    ends = sorted(minute + 1 for minute in minutes if minute + 1 not in minutes)
    return list(zip(firsts, ends, strict=True))
