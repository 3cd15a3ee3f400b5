"""Splits storage time from `cluster_ms`."""

from collections import Counter

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.requests import ARRIVALS
from hoplens_schemas.records.storage_ops import NODE_STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_streams.columns import NO_TIME, equals, floats, has_column, integers, with_columns, with_label
from hoplens_streams.directory import flow_hash
from hoplens_streams.enrich import history
from hoplens_streams.enrich.alignment import Alignment
from hoplens_streams.enrich.history import History, Keys
from hoplens_streams.enrich.ownership import READ_BACK_NS, READ_COLUMNS, Waits, storage_shares
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.stage import State

HISTORY_NS = 900 * SECOND
"""A request whose wait began longer than this before its end gets no storage time."""
SETTLE_NS = 3 * SECOND // 2
"""An operation without visible framing is reported after a second of silence, so requests wait for it."""
MAX_TAPS = 1024
"""Taps with storage traffic. The reads at further ones count only for the requests seen there too."""
_FORGET_EVERY_NS = 60 * SECOND


class StorageTime:
    """Keeps each node's operations and arrivals, and gives each request its share of the reads."""

    inputs = (ARRIVALS, NODE_STORAGE_EXCHANGES)
    _minute: int

    def __init__(self, site: Site, counters: Counter[str]) -> None:
        self._site = site
        roles = {site.role_of(tap) for tap in site.taps}
        self._expected = bool(site.storage_endpoints) or "storage" in roles
        self._skew_ns = int(site.clocks.max_skew_s * SECOND)
        self._other_taps = self._expected and len(site.taps) != 1
        self._counters = counters
        self._clear()

    def feed(self, batch: Batch) -> None:
        self._fed[batch.record].append(batch.table)

    def due(self, requests: pa.Table, watermark_ns: int) -> NDArray[np.int64]:
        """When all operations that can matter to each request have been reported."""
        self._absorb()
        due = integers(requests, "time") + (SETTLE_NS if self._expected else 0)
        if self._other_taps and len(settled := np.flatnonzero(due < watermark_ns)):
            # Another tap's clock may run ahead, and then its rows come later.
            places = _places(requests, "inner_tap")[settled]
            due[settled] += np.where(self._sees_storage(places, due[settled]), 0, self._skew_ns)
        return due

    def join(self, requests: pa.Table) -> pa.Table:
        """`requests` are `matched_requests` whose `time` is when they were due."""
        self._absorb()
        if not self._taps:
            return requests
        waits = Waits(*(integers(requests, n) for n in ("inner_start", "wait_start", "wait_end", "time")))
        usable = (waits.wait_end != NO_TIME) & (waits.arrived > waits.due - HISTORY_NS)
        usable &= ~equals(requests, "kind", "probe")
        nodes, places = hash_text(requests["node"]), _places(requests, "inner_tap")
        sources, rows = self._sources(nodes, places, waits.due, np.flatnonzero(usable))
        waits, sources, places = Waits(*(times[rows] for times in waits)), sources[rows], places[rows]
        offsets, apart = np.zeros(len(rows), np.int64), sources != places
        if apart.any() and not self._site.clocks.synchronised:
            offsets[apart] = self._alignment.offsets(
                sources[apart], places[apart], waits.arrived[apart], waits.due[apart]
            )
        shares = storage_shares(
            waits,
            offsets,
            self._reads,
            self._reads.spans(sources),
            self._arrivals,
            self._arrivals.spans(places),
        )
        storage_ms, fetched = np.full((2, len(requests)), np.nan)
        estimated = np.zeros(len(requests), bool)
        storage_ms[rows], fetched[rows] = shares.overlap_ns / MILLISECOND, shares.bytes
        estimated[rows] = shares.shared | apart
        inner_wait = floats(requests, "cluster_ms")
        storage_ms = np.minimum(storage_ms, inner_wait)
        return with_columns(
            requests,
            storage_ms=storage_ms,
            storage_bytes=fetched,
            cluster_ms=inner_wait - np.nan_to_num(storage_ms),
            estimated=with_label(requests["estimated"], "storage_ms", estimated),
        )

    def advance(self, watermark_ns: int) -> None:
        self._absorb()
        if watermark_ns == END:
            self._clear()
            return
        # It goes by the watermark's minute, so that a restart does not move it.
        minute = watermark_ns // _FORGET_EVERY_NS
        before_ns = minute * _FORGET_EVERY_NS - HISTORY_NS - 2 * READ_BACK_NS - 2 * self._skew_ns
        for kept in (self._reads, self._others, self._arrivals):
            if minute > self._minute or len(kept) > history.MAX_ROWS:
                kept.forget(before_ns)
        self._minute = minute

    def save(self) -> dict[str, pa.Table]:
        self._absorb()
        reads, others = self._reads.save(), self._others.save()
        read = np.arange(len(reads) + len(others)) < len(reads)
        return {
            "operations": with_columns(pa.concat_tables([reads, others]), read=read),
            "arrivals": self._arrivals.save(),
            "storage_taps": pa.table({"tap": pa.array(self._taps, pa.string())}),
        }

    def restore(self, state: State) -> None:
        self._clear()
        operations = state["operations"]
        self._add_arrivals(state["arrivals"])
        self._add_operations(
            operations, integers(operations, "connection"), integers(operations, "read") != 0
        )
        self._note_taps(state.get("storage_taps", operations))

    def _clear(self) -> None:
        self._reads = History(READ_COLUMNS, self._counters)
        self._others = History(READ_COLUMNS, self._counters)
        self._arrivals = History(("start", "time"), self._counters)
        self._alignment = Alignment(self._reads, self._arrivals, self._skew_ns)
        self._taps: list[str] = []
        self._fed: dict[Record, list[pa.Table]] = {record: [] for record in self.inputs}
        self._minute = 0

    def _absorb(self) -> None:
        """Many small batches cost as one."""
        if arrivals := self._fed[ARRIVALS]:
            self._add_arrivals(pa.concat_tables(arrivals))
        if operations := self._fed[NODE_STORAGE_EXCHANGES]:
            table = pa.concat_tables(operations)
            self._add_operations(table, flow_hash(table).view(np.int64), equals(table, "operation", "read"))
            self._note_taps(table)
        self._fed = {record: [] for record in self.inputs}

    def _add_arrivals(self, table: pa.Table) -> None:
        columns = {name: integers(table, name) for name in ("start", "time")}
        self._arrivals.add(_places(table), columns)
        self._alignment.note(columns["time"])

    def _add_operations(
        self, table: pa.Table, connections: NDArray[np.int64], read: NDArray[np.bool_]
    ) -> None:
        places = _places(table)
        columns = {name: integers(table, name) for name in READ_COLUMNS[:-1]} | {"connection": connections}
        for kept, chosen in ((self._reads, read), (self._others, ~read)):
            kept.add(places[chosen], {name: values[chosen] for name, values in columns.items()})
        self._alignment.note(columns["time"])

    def _note_taps(self, table: pa.Table) -> None:
        if new := set(table["tap"].unique().to_pylist()).difference(self._taps):
            self._counters["storage_taps_ignored"] += max(len(self._taps) + len(new) - MAX_TAPS, 0)
            self._taps = sorted([*self._taps, *sorted(new)][:MAX_TAPS])

    def _sources(
        self, nodes: Keys, places: Keys, due: NDArray[np.int64], wanted: NDArray[np.intp]
    ) -> tuple[Keys, NDArray[np.intp]]:
        """Where each request's reads are taken from, and the wanted requests that have such a place.

        That is its own tap if it can be, else the first by name.
        """
        sources, found = places.copy(), np.zeros(len(places), bool)
        found[wanted] = self._sees_storage(places[wanted], due[wanted])
        left = wanted[~found[wanted]]
        distinct, inverse = np.unique(nodes[left], return_inverse=True)
        taps = hash_text(pa.array(self._taps, pa.string()))
        candidates = mix(np.tile(distinct, len(taps)), taps.repeat(len(distinct)))
        reads, others = (np.less(*kept.spans(candidates)) for kept in (self._reads, self._others))
        known = (reads | others).reshape(len(taps), len(distinct))
        # A node is seen by few of the taps, so each round tries every node's next one.
        while known.any():
            tap, has_one = known.argmax(axis=0), known.max(axis=0)
            known[tap, np.arange(len(distinct))] = False
            chosen = has_one[inverse] & ~found[left]
            rows = left[chosen]
            sources[rows] = candidates[(tap * len(distinct) + np.arange(len(distinct)))[inverse[chosen]]]
            found[rows] = self._sees_storage(sources[rows], due[rows])
        return sources, np.flatnonzero(found)

    def _sees_storage(self, places: Keys, due: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether the tap has lately shown the node's storage traffic. If not, no reads is not zero."""
        reads, others = (kept.count(places, due - HISTORY_NS, due, 1) for kept in (self._reads, self._others))
        return reads + others > 0


def _places(table: pa.Table, tap: str = "tap") -> Keys:
    """Rows name their node and tap, and so do older checkpoints. Newer ones have the hash."""
    if has_column(table, "place"):
        return integers(table, "place").view(np.uint64)
    return mix(hash_text(table["node"]), hash_text(table[tap]))
