"""Splits storage time from `cluster_ms`."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import ARRIVALS
from hoplens_schemas.records.storage_ops import NODE_STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_streams.columns import NO_TIME, equals, floats, integers, with_columns, with_label
from hoplens_streams.directory import flow_hash
from hoplens_streams.enrich.alignment import align
from hoplens_streams.enrich.history import History, by_place
from hoplens_streams.enrich.ownership import EARLIER_NS, Read, Share, storage_share
from hoplens_streams.stage import State

HISTORY_NS = 900 * SECOND
"""A request whose wait began longer than this before its end gets no storage time."""
SETTLE_NS = 3 * SECOND // 2
"""An operation without visible framing is reported after a second of silence, so requests wait for it."""
_FORGET_EVERY_NS = 30 * SECOND
_READ_BACK_NS = 60 * SECOND


class _Request(NamedTuple):
    arrived: int
    wait_start: int
    wait_end: int
    due: int


class StorageTime:
    """Keeps each node's operations and arrivals, and gives each request its share of the reads."""

    inputs = (ARRIVALS, NODE_STORAGE_EXCHANGES)

    def __init__(self, site: Site, counters: Counter[str]) -> None:
        self._site = site
        roles = {site.role_of(tap) for tap in site.taps}
        self._expected = bool(site.storage_endpoints) or "storage" in roles
        self._skew_ns = int(site.clocks.max_skew_s * SECOND)
        self._other_taps = self._expected and len(site.taps) != 1
        self._operations = History(("start", "end", "bytes", "connection", "read", "time"), counters)
        self._arrivals = History(("start", "time"), counters)
        self._forgotten_ns = 0

    def feed(self, batch: Batch) -> None:
        table = batch.table
        columns = {"start": integers(table, "start"), "time": integers(table, "time")}
        if batch.record is ARRIVALS:
            self._arrivals.add(table["node"], table["tap"], columns)
            return
        connection = flow_hash(table)
        columns |= {
            "end": integers(table, "end"),
            "bytes": integers(table, "bytes"),
            "connection": connection.view(np.int64),
            "read": equals(table, "operation", "read").astype(np.int64),
        }
        self._operations.add(table["node"], table["tap"], columns)

    def due(self, requests: pa.Table, watermark_ns: int) -> NDArray[np.int64]:
        """When all operations that can matter to each request have been reported."""
        due = integers(requests, "time") + (SETTLE_NS if self._expected else 0)
        if self._other_taps:
            settled = np.flatnonzero(due < watermark_ns)
            for (node, tap), rows in by_place(
                requests["node"].take(settled), requests["inner_tap"].take(settled)
            ):
                # Another tap's clock may run ahead, and then its rows come later.
                chosen = settled[rows]
                due[chosen] += np.where(self._sees_storage(node, tap, due[chosen]), 0, self._skew_ns)
        return due

    def join(self, requests: pa.Table) -> pa.Table:
        """`requests` are `matched_requests` whose `time` is when they were due."""
        times = np.column_stack(
            [integers(requests, n) for n in ("inner_start", "wait_start", "wait_end", "time")]
        )
        usable = (times[:, 2] != NO_TIME) & (times[:, 0] > times[:, 3] - HISTORY_NS)
        usable &= ~equals(requests, "kind", "probe")
        storage_ms, fetched = np.full(len(requests), np.nan), np.full(len(requests), np.nan)
        estimated = np.zeros(len(requests), bool)
        for (node, tap), rows in by_place(requests["node"], requests["inner_tap"]):
            rows = rows[usable[rows]]
            for source in sorted(self._operations.taps(node), key=lambda other: other != tap):
                seen = self._sees_storage(node, source, times[rows, 3])
                chosen, rows = rows[seen], rows[~seen]
                if len(chosen):
                    shares = self._shares(node, tap, source, [_Request(*r) for r in times[chosen].tolist()])
                    overlap_ns, fetched[chosen], shared = np.array(shares, np.int64).T
                    storage_ms[chosen] = overlap_ns / MILLISECOND
                    estimated[chosen] = (shared != 0) | (source != tap)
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
        if watermark_ns - self._forgotten_ns >= _FORGET_EVERY_NS:
            before_ns = (
                END
                if watermark_ns == END
                else watermark_ns - HISTORY_NS - 2 * _READ_BACK_NS - 2 * self._skew_ns
            )
            self._operations.forget(before_ns)
            self._arrivals.forget(before_ns)
            self._forgotten_ns = 0 if watermark_ns == END else watermark_ns

    def save(self) -> dict[str, pa.Table]:
        return {"operations": self._operations.save(), "arrivals": self._arrivals.save()}

    def restore(self, state: State) -> None:
        self._operations.restore(state["operations"])
        self._arrivals.restore(state["arrivals"])

    def _sees_storage(self, node: str, tap: str, due: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether the tap has lately shown the node's storage traffic. If not, no reads is not zero."""
        reported = np.sort(self._operations.at(node, tap)["time"])
        return np.searchsorted(reported, due, side="right") > np.searchsorted(reported, due - HISTORY_NS)

    def _shares(self, node: str, tap: str, source: str, requests: list[_Request]) -> list[Share]:
        operations, arrivals = self._operations.at(node, source), self._arrivals.at(node, tap)
        earliest = min(request.arrived for request in requests) - _READ_BACK_NS - self._skew_ns
        operations = operations[np.searchsorted(operations["start"], earliest) :]
        all_reads = operations[operations["read"] != 0]
        starts = arrivals["start"][np.searchsorted(arrivals["start"], earliest - EARLIER_NS) :].tolist()
        shares = []
        for arrived, wait_start, wait_end, due in requests:
            offset = 0
            if source != tap and not self._site.clocks.synchronised:
                offset = align(self._operations.at(node, source), arrivals, arrived, due, self._skew_ns)
            low, high = np.searchsorted(all_reads["start"], (arrived + offset, wait_end + offset))
            near = all_reads[max(low - 256, 0) : high][
                ["start", "end", "bytes", "connection", "time"]
            ].tolist()
            oldest = arrived + offset - _READ_BACK_NS
            reads = sorted(
                Read(s - offset, e - offset, b, c) for s, e, b, c, t in near if t <= due and s >= oldest
            )
            shares.append(storage_share(arrived, (wait_start, wait_end), reads, starts))
        return shares
