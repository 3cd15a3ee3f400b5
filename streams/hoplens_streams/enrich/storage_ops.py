"""Makes one `storage_ops` row of every tap's copies of an operation."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.storage_ops import NODE_STORAGE_EXCHANGES, STORAGE_OPS
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, floats, integers, with_columns
from hoplens_streams.directory import flow_hash
from hoplens_streams.hashing import mix
from hoplens_streams.match.hops import transit_ms
from hoplens_streams.pairing import Pairing
from hoplens_streams.stage import State


class StorageOps:
    def __init__(self, site: Site, counters: Counter[str]) -> None:
        skew_ns = int(site.clocks.max_skew_s * SECOND)
        roles = {site.role_of(tap) for tap in site.taps}
        wait_ns = skew_ns if not roles or {"storage"} < roles else 0
        self._kv_stores = [name for name, storage in site.storage.items() if storage.kv_cache]
        self._pairing = Pairing(NODE_STORAGE_EXCHANGES, skew_ns, wait_ns, counters)

    def feed(self, table: pa.Table) -> None:
        key = mix(flow_hash(table), integers(table, "seq"))
        self._pairing.add(table, key, equals(table, "role", "storage"))

    def advance(self, watermark_ns: int) -> list[Batch]:
        paired = self._pairing.take(watermark_ns)
        if not len(paired.both):
            return []
        near, far = paired.outer, paired.inner
        way_in, way_out = transit_ms(paired, "end")
        server_ms = np.where(paired.both, floats(far, "latency_ms"), np.nan)
        finished = ~np.isnan(server_ms + floats(near, "latency_ms"))
        table = with_columns(
            near,
            id=mix(near["_key"].to_numpy(), integers(near, "start")),
            time=paired.time,
            kv_cache=equals(near, "store", *self._kv_stores),
            far_tap=pc.if_else(paired.both, far["tap"], None),
            server_ms=server_ms,
            clock_offset_ms=np.where(finished, (way_in - way_out) / 2, np.nan),
        )
        return [Batch(STORAGE_OPS, STORAGE_OPS.conform(table))]

    def save(self) -> dict[str, pa.Table]:
        return self._pairing.save()

    def restore(self, state: State) -> None:
        self._pairing.restore(state)
