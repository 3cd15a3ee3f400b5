"""Telling a replay's rows from new ones. The store replaces a row that comes again, but a counter cannot."""

import time

import numpy as np

from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import ATTEMPTS, REQUESTS
from hoplens_sql import ddl
from hoplens_sql.store import Store
from hoplens_sql.terms import between
from hoplens_streams.columns import integers, rows_where

_CHECK_FOR_S = 30
_PAUSE_S = 5
"""A worker that stood still for this long may have lost its partitions, and not know it yet."""


class Repeats:
    """Asks the store only while repeats are likely: after a takeover or a pause, and until they end."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._check_until = self._pause_at = 0.0

    def expect(self) -> None:
        self._check_until = time.monotonic() + _CHECK_FOR_S

    def without(self, batch: Batch) -> Batch:
        """The batch, less the requests or attempts that are stored already."""
        if batch.record not in (REQUESTS, ATTEMPTS) or not len(batch.table):
            return batch
        if time.monotonic() > self._pause_at:
            self.expect()
        self._pause_at = time.monotonic() + _PAUSE_S
        if time.monotonic() > self._check_until:
            return batch
        times = {name: integers(batch.table, name) for name in ("start", "time")}
        spans = " AND ".join(between(name, int(ns.min()), int(ns.max()) + 1) for name, ns in times.items())
        stored = self._store.arrow(f"SELECT id FROM {ddl.table_of(batch.record)} WHERE {spans}")
        repeated = np.isin(integers(batch.table, "id"), integers(stored, "id") if len(stored) else [])
        if repeated.any():
            self.expect()
        return Batch(batch.record, rows_where(batch.table, ~repeated))
