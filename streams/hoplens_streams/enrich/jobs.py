"""The join that gives a request the jobs that ran on its node at its start.

Where its replica is one of them, a pod, later joins also get these columns, which are not stored:

    pod_uid       a hash of the pod's UID
    pod_gpus      how many GPUs it holds; -1 if the replica is no pod
    pod_is_alone  no other pod on the node holds a GPU
"""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.engines import JOB_REPEAT_NS, JOBS
from hoplens_schemas.site import Site
from hoplens_streams.columns import NO_TIME, has_column, integers, with_columns
from hoplens_streams.enrich.join import Join
from hoplens_streams.enrich.timeline import pairs, pieces
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.stage import State

MAX_ROWS = 1_000_000
"""Beyond it, the rows of the jobs that were seen longest ago are dropped."""
_GRACE_NS = 5 * JOB_REPEAT_NS // 2
"""A job without an end is taken to run for this long after it was last seen."""


class RunningJobs(Join):
    """A job is reported many times. A request goes by the last report that came before its own."""

    name = "jobs"
    inputs = (JOBS,)

    def __init__(self, site: Site, counters: Counter[str]) -> None:
        super().__init__(site, counters)
        self._history_ns = round(site.telemetry.history_s * SECOND)
        self._unsent: list[pa.Table] = []
        self._fed: list[pa.Table] = []
        self._index(_brief(JOBS.empty()))

    def feed(self, batch: Batch) -> None:
        self._unsent.append(batch.table)
        self._fed.append(batch.table)

    def join(self, requests: pa.Table) -> pa.Table:
        self._absorb()
        if not len(self._rows):
            return requests
        nodes = requests["node_key"].to_numpy()
        starts, reported = integers(requests, "start"), integers(requests, "time")
        starts = np.where(reported - starts <= self._history_ns, starts, NO_TIME)
        near = np.flatnonzero(
            (self._time <= reported.max()) & (self._replaced > reported.min()) & (self._until > starts.min())
        )
        counts, running = np.zeros(len(requests), np.int32), []
        for piece in pieces(nodes, self._nodes[near]):
            request, row = pairs(nodes[piece], self._nodes[near])
            row, start, time = near[row], starts[piece][request], reported[piece][request]
            current = (self._time[row] <= time) & (time < self._replaced[row])
            current &= (self._start[row] <= start) & (start < self._until[row])
            counts[piece] = np.bincount(request[current], minlength=len(counts[piece]))
            running.append(row[current])
        offsets = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        rows = np.concatenate(running)
        jobs = pa.ListArray.from_arrays(offsets, self._rows["id"].take(rows).combine_chunks())
        return with_columns(
            requests, jobs=jobs, **self._pods(requests["replica_key"].to_numpy(), counts, rows)
        )

    def _pods(
        self, replicas: NDArray[np.uint64], counts: NDArray[np.int32], rows: NDArray[np.intp]
    ) -> dict[str, Any]:
        """`rows` are the jobs that ran, `counts` of them for each request."""
        request = np.repeat(np.arange(len(counts)), counts)
        own = self._names[rows] == replicas[request]
        uids, gpus = np.zeros(len(counts), np.uint64), np.full(len(counts), -1)
        uids[request[own]], gpus[request[own]] = self._uids[rows[own]], self._gpus[rows[own]].clip(0)
        others = np.bincount(request[~own & (self._gpus[rows] > 0)], minlength=len(counts))
        return {"pod_uid": uids, "pod_gpus": gpus, "pod_is_alone": others == 0}

    def advance(self, watermark_ns: int) -> list[Batch]:
        self._absorb()
        # A row that is not yet in force stays in any case, since it ends the one before it.
        needed = (self._until > watermark_ns - self._history_ns) | (self._time > watermark_ns)
        keep = needed & (self._replaced > watermark_ns)
        if keep.sum() > MAX_ROWS:
            self.counters["jobs_evicted"] += int(keep.sum()) - MAX_ROWS
            keep[np.argsort(np.where(keep, self._time, -1), kind="stable")[:-MAX_ROWS]] = False
        # Rebuilding costs more than a few rows that no request can match.
        if keep.sum() * 4 < len(keep) * 3 or len(keep) > MAX_ROWS:
            self._index(self._rows.filter(keep))
        unsent, self._unsent = self._unsent, []
        return [Batch(JOBS, pa.concat_tables(unsent))] if unsent else []

    def save(self) -> State:
        self._absorb()
        return {"rows": self._rows, "unsent": pa.concat_tables([JOBS.empty(), *self._unsent])}

    def restore(self, state: State) -> None:
        self._fed = []
        self._unsent = [JOBS.conform(state["unsent"])] if len(state["unsent"]) else []
        rows, unknown = state["rows"], np.zeros(len(state["rows"]), np.int64)
        if not has_column(rows, "uid"):
            rows = with_columns(rows, uid=unknown.view(np.uint64), gpus=unknown)
        self._index(rows)

    def _absorb(self) -> None:
        if self._fed:
            fed, self._fed = self._fed, []
            self._index(pa.concat_tables([self._rows, _brief(pa.concat_tables(fed))]))

    def _index(self, rows: pa.Table) -> None:
        """Sort by node, then by job in the order of their starts, then by time."""
        order = np.lexsort([rows[name].to_numpy() for name in ("time", "job", "start", "node")])
        self._rows = rows.take(order).combine_chunks()
        self._nodes, jobs, self._start, self._until, self._time = (
            self._rows[name].to_numpy() for name in ("node", "job", "start", "until", "time")
        )
        self._names = hash_text(self._rows["id"])
        self._uids, self._gpus = self._rows["uid"].to_numpy(), self._rows["gpus"].to_numpy()
        self._replaced = np.full(len(rows), END)
        self._replaced[:-1] = np.where(jobs[1:] == jobs[:-1], self._time[1:], END)


def _brief(jobs: pa.Table) -> pa.Table:
    nodes, start, end = hash_text(jobs["node"]), integers(jobs, "start"), integers(jobs, "end")
    last_seen = np.minimum(integers(jobs, "last_seen"), END - _GRACE_NS)
    return pa.table(
        {
            "node": nodes,
            "job": mix(nodes, hash_text(jobs["id"]), start),
            "id": jobs["id"],
            "start": start,
            "until": np.where(end == NO_TIME, last_seen + _GRACE_NS, end),
            "time": integers(jobs, "time"),
            "uid": hash_text(jobs["uid"]),
            "gpus": integers(jobs, "gpus"),
        }
    )
