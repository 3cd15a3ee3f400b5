"""Holds each request until its node's other rows are in, then joins them."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import MATCHED_REQUESTS, REQUESTS
from hoplens_schemas.site import Site
from hoplens_streams.columns import integers
from hoplens_streams.enrich.joins import JOINS
from hoplens_streams.hashing import hash_text
from hoplens_streams.lateness import Watermark
from hoplens_streams.stage import Stage, State


class EnrichStage(Stage):
    name = "enrich"
    inputs = (MATCHED_REQUESTS, *(record for join in JOINS for record in join.inputs))

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._watermark = Watermark(self.name, self.counters)
        self._joins = [join(site, self.counters) for join in JOINS]
        self._waiting = MATCHED_REQUESTS.empty()

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        return hash_text(batch.table["node"])

    def feed(self, batch: Batch) -> None:
        self._watermark.note_late(batch)
        if batch.record is MATCHED_REQUESTS:
            self._waiting = pa.concat_tables([self._waiting, batch.table])
        for join in self._joins:
            if batch.record in join.inputs:
                join.feed(batch)

    def advance(self, watermark_ns: int) -> list[Batch]:
        watermark_ns = self._watermark.advance(watermark_ns)
        results = self._watermark.take_late()
        ready = integers(self._waiting, "time") < watermark_ns
        if ready.any():
            requests = self._waiting.filter(ready).sort_by([("time", "ascending"), ("id", "ascending")])
            self._waiting = self._waiting.filter(~ready)
            for join in self._joins:
                requests = join.join(requests)
            results.append(Batch(REQUESTS, REQUESTS.conform(requests)))
        return results + [batch for join in self._joins for batch in join.advance(watermark_ns)]

    def save(self) -> State:
        joins = {f"{join.name}.{key}": table for join in self._joins for key, table in join.save().items()}
        return {"waiting": self._waiting, **self._watermark.save(), **joins}

    def restore(self, state: State) -> None:
        self._waiting = MATCHED_REQUESTS.conform(state["waiting"])
        self._watermark.restore(state)
        for join in self._joins:
            prefix = f"{join.name}."
            if own := {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}:
                join.restore(own)
