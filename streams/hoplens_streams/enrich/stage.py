"""Holds each request until its node's other rows are in, then joins them."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import MATCHED_REQUESTS, REQUESTS
from hoplens_schemas.records.storage_ops import NODE_STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_streams.columns import rows_where, with_columns
from hoplens_streams.enrich.joins import JOINS
from hoplens_streams.enrich.queueing import Queueing
from hoplens_streams.enrich.storage_ops import StorageOps
from hoplens_streams.enrich.storage_time import StorageTime
from hoplens_streams.hashing import hash_text
from hoplens_streams.lateness import Watermark
from hoplens_streams.runs import order_by
from hoplens_streams.stage import Stage, State


class EnrichStage(Stage):
    name = "enrich"
    inputs = (
        MATCHED_REQUESTS,
        *Queueing.inputs,
        *StorageTime.inputs,
        *(record for join in JOINS for record in join.inputs),
    )

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._watermark = Watermark(self.name, self.counters)
        self._storage_time = StorageTime(site, self.counters)
        self._storage_ops = StorageOps(site, self.counters)
        self._queueing = Queueing(self.counters)
        self._joins = [join(site, self.counters) for join in JOINS]
        self._waiting = MATCHED_REQUESTS.empty()

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        return hash_text(batch.table["node"])

    def feed(self, batch: Batch) -> None:
        self._watermark.note_late(batch)
        if batch.record is MATCHED_REQUESTS:
            self._waiting = pa.concat_tables([self._waiting, self._watermark.caught_up(batch.table)])
        if batch.record is NODE_STORAGE_EXCHANGES:
            self._storage_ops.feed(self._watermark.caught_up(batch.table))
        if batch.record in Queueing.inputs:
            self._queueing.feed(Batch(batch.record, self._watermark.caught_up(batch.table)))
        if batch.record in StorageTime.inputs:
            self._storage_time.feed(batch)
        for join in self._joins:
            if batch.record in join.inputs:
                join.feed(batch)

    def advance(self, watermark_ns: int) -> list[Batch]:
        watermark_ns = self._watermark.advance(watermark_ns)
        results = self._watermark.take_late()
        self._waiting = self._waiting.combine_chunks()
        due = self._storage_time.due(self._waiting, watermark_ns)
        ready = due < watermark_ns
        if ready.any():
            rows = np.flatnonzero(ready)
            rows = rows[order_by(due[rows], self._waiting["id"].to_numpy()[rows])]
            requests = self._storage_time.join(with_columns(self._waiting.take(rows), time=due[rows]))
            self._waiting = rows_where(self._waiting, ~ready)
            requests = self._queueing.join(requests)
            keys = {f"{name}_key": hash_text(requests[name]) for name in ("node", "replica")}
            requests = with_columns(requests, **keys)
            for join in self._joins:
                requests = join.join(requests)
            results.append(Batch(REQUESTS, REQUESTS.conform(requests)))
        results += self._queueing.take_attempts(watermark_ns) + self._queueing.take_open(watermark_ns)
        self._queueing.advance(watermark_ns)
        self._storage_time.advance(watermark_ns)
        results += self._storage_ops.advance(watermark_ns)
        return results + [batch for join in self._joins for batch in join.advance(watermark_ns)]

    def save(self) -> State:
        joins = {f"{join.name}.{key}": table for join in self._joins for key, table in join.save().items()}
        parts = self._storage_time.save() | self._storage_ops.save() | self._queueing.save()
        return {"waiting": self._waiting, **self._watermark.save(), **parts, **joins}

    def restore(self, state: State) -> None:
        self._waiting = MATCHED_REQUESTS.conform(state["waiting"])
        self._watermark.restore(state)
        self._storage_time.restore(state)
        self._storage_ops.restore(state)
        self._queueing.restore(state)
        for join in self._joins:
            prefix = f"{join.name}."
            if own := {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}:
                join.restore(own)
