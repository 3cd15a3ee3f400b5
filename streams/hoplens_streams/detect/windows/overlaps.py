"""What else a replica was doing while an attempt waited or was answered.

A wait inside a replica is mostly queueing behind other prompts, which says nothing of the replica's health.
The wire shows every arrival and first token, so that part can be taken out. No engine's scheduler is assumed:
where prompts overlapped, the measure is marked as shared and is only compared with others like it.
"""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens_streams.columns import ranges
from hoplens_streams.detect.signals import MINUTE, STEP_S, Floats, Ints, Keys, Mask
from hoplens_streams.runs import heads, order_by, running_max

KEPT: Final = 2 * MINUTE
"""Steps for which an attempt that has ended still counts as another's neighbour."""
MAX_NEIGHBOURS: Final = 4096
"""Attempts that one is set against. Beyond it, the earliest are left out."""
NEVER: Final = float((1 << 42) - 1)

REPORT: Final = np.dtype(
    [
        *((name, np.uint64) for name in ("id", "replica")),
        # It is the attempt's latest report from step `step` on, and until step `until`.
        *((name, np.int64) for name in ("step", "until")),
        # In ms since the epoch, or NEVER: its last request byte, first and last content, end, and the report.
        *((name, np.float64) for name in ("arrival", "first", "last", "end", "reported", "bytes")),
        *((name, np.bool_) for name in ("whole", "shown")),
    ],
    align=True,
)
"""One report of an attempt, open or ended. `shown` says that it or an earlier one showed output."""

Reports = NDArray[Any]

_PAIRED = ("id", "arrival", "first", "end", "bytes", "whole")
_SAME_STEP_MS = 3
"""First tokens this close together came from one forward pass."""
_UNSEEN_PREFILL_MS = 1000
"""A whole answer hides its first token. Its prompt is taken to be computed within this time."""
_FIXED_MS, _MARGIN = 50, 1.5
"""The most that a prompt takes whatever its size, and by how much prompts' speeds can differ."""
_CLOCKS_MS = 30_000
_BYTES_PER_SEQUENCE = 16_000
"""A context of this size adds about as much to a decode step as one more sequence does."""
_MOST_STALLED = 0.6
_PAIRS_AT_ONCE = 30_000
"""So that their columns stay in the CPU's cache."""


class Pairs(NamedTuple):
    """Some queries, each with its neighbours in the order of their arrivals."""

    queries: slice
    query: Ints
    """For each pair, its query, counted from the first of these."""
    other: dict[str, NDArray[Any]]

    def total(self, values: NDArray[Any]) -> Floats:
        return np.bincount(self.query, values, self.queries.stop - self.queries.start).astype(np.float64)

    def most(self, values: Floats, where: Mask) -> Floats:
        greatest = np.zeros(self.queries.stop - self.queries.start)
        np.maximum.at(greatest, self.query.compress(where), values.compress(where))
        return greatest


class Overlaps:
    def __init__(self, reports: Reports, earliest_ms: float) -> None:
        """No attempt that is asked about arrived before `earliest_ms`."""
        recent = reports["end"] >= earliest_ms - _UNSEEN_PREFILL_MS
        reports = reports.compress(recent & (reports["step"] < reports["until"]))
        self._replicas, rank = np.unique(reports["replica"], return_inverse=True)
        order = order_by(rank, reports["arrival"].astype(np.int64), reports["id"])
        reports, rank = reports.take(order), rank[order]
        self._columns = own = {name: reports[name].copy() for name in (*_PAIRED, "step", "until")}
        # Samples are taken seconds after their first token. What has none even then is hardly a stream.
        own["whole"] |= (own["first"] == NEVER) & (own["end"] == NEVER)
        self._arrivals = rank << 42 | own["arrival"].astype(np.int64)
        open_until = np.minimum(own["until"] * (1000.0 * STEP_S) + _CLOCKS_MS, NEVER)
        reach = np.where(own["end"] < NEVER, own["end"], open_until).astype(np.int64)
        self._reaches = rank << 42 | running_max(reach, rank)

    def queue(self, own: Reports, steps: Ints) -> Floats:
        """Each attempt's wait until the last of those that had come before it got its first token."""
        begin = np.zeros(len(own))
        for pairs in self._around(own["replica"], steps, own["arrival"], own["arrival"]):
            other, first = pairs.other, own["first"][pairs.queries][pairs.query]
            begin[pairs.queries] = pairs.most(
                other["first"], ~other["whole"] & (other["first"] < first - _SAME_STEP_MS)
            )
        queued: Floats = (begin - own["arrival"]).clip(0)
        return queued

    def prefill(self, own: Reports, steps: Ints) -> dict[str, NDArray[Any]]:
        """The time since earlier prompts were done, and the size of all that were done in that time."""
        begin, size, shared, follows, hidden, admitted = np.zeros((6, len(own)))
        for pairs in self._around(own["replica"], steps, own["arrival"] - _UNSEEN_PREFILL_MS, own["first"]):
            other, span = pairs.other, pairs.queries
            arrival, first, name = (own[column][span][pairs.query] for column in ("arrival", "first", "id"))
            stream = (other["id"] != name) & ~other["whole"] & (other["arrival"] < first)
            mate = stream & (np.abs(other["first"] - first) <= _SAME_STEP_MS)
            waits = stream & ~mate & (np.minimum(other["first"], other["end"]) > arrival)
            unseen = other["whole"] & (other["arrival"] > arrival - _UNSEEN_PREFILL_MS)
            earlier = (other["arrival"] < arrival) | ((other["arrival"] == arrival) & (other["id"] < name))
            overtook = waits & ~earlier & (other["first"] < first)
            ahead = waits & earlier & (other["first"] < first)
            begin[span] = pairs.most(other["first"], ahead)
            # A whole answer's prompt that queued just before this one was computed in its time.
            last_ahead = pairs.most(other["arrival"], ahead)[pairs.query]
            hidden[span] = pairs.total(
                other["whole"] & earlier & (other["arrival"] > last_ahead) & (last_ahead > 0)
            )
            since = np.maximum(begin[span][pairs.query], arrival)
            # In a full batch, a prompt's turn comes only when another answer ends.
            admitted[span] = pairs.most(first - other["end"], other["end"] > since + _SAME_STEP_MS)
            alone_ms = other["arrival"] - since - _FIXED_MS
            for _ in range(2):
                # One that came late, and was done far sooner than its size allows, came from the cache.
                most = (
                    _MARGIN * (own["bytes"] + size)[span][pairs.query] * (other["first"] - other["arrival"])
                )
                computed = (mate | overtook) & (other["bytes"] * alone_ms <= most)
                size[span] = pairs.total(other["bytes"] * computed)
            shared[span] = pairs.total((waits & ~overtook) | mate | (unseen & (other["arrival"] < first)))
            follows[span] = pairs.total(mate & earlier)
        begin = np.maximum(begin, own["arrival"])
        # Of prompts that were computed in one pass, the first stands for all.
        whole = (follows + hidden == 0) & (begin > _oldest_ms(steps))
        return {
            "prefill_ms": np.where(whole, own["first"] - begin, np.nan),
            "admitted_ms": np.where(admitted > 0, admitted, np.nan),
            "prompt_bytes": size + own["bytes"],
            "prefill_shared": shared > 0,
        }

    def decode(self, own: Reports, steps: Ints, gaps_ms: Floats) -> dict[str, NDArray[Any]]:
        """Each stream's gap between chunks without the time in which prompts were computed, and the load."""
        since = np.minimum(np.maximum(own["first"], _oldest_ms(steps)), own["last"])
        stalled, load = np.zeros(len(own)), np.zeros(len(own))
        for pairs in self._around(own["replica"], steps, since, own["last"], decoding=True):
            other, span = pairs.other, pairs.queries
            begin, end = since[span][pairs.query], own["last"][span][pairs.query]
            content = np.where(other["whole"], other["arrival"], np.minimum(other["first"], other["end"]))
            # Waits overlap, so each counts only from where the earlier ones ended.
            covered = np.roll(running_max(content.astype(np.int64), pairs.query), 1) * ~heads(pairs.query)
            waited = np.minimum(content, end) - np.maximum(np.maximum(other["arrival"], covered), begin)
            decoded = np.minimum(other["end"], end) - np.maximum(content, begin)
            stalled[span] = pairs.total(waited.clip(0))
            load[span] = pairs.total(decoded.clip(0) * (1 + other["bytes"] / _BYTES_PER_SEQUENCE))
        length = np.maximum(own["last"] - since, 1)
        return {
            "decode_ms": gaps_ms * (1 - np.minimum(stalled / length, _MOST_STALLED)),
            "decode_load": np.maximum(load / length, 1),
            "decode_shared": stalled > _MOST_STALLED * length,
        }

    def _around(
        self, replicas: Keys, steps: Ints, since: Floats, until: Floats, decoding: bool = False
    ) -> Iterator[Pairs]:
        """The latest reports, as of each step, of the replica's attempts that were open in each span.

        Most only decode all through it, and those are left out unless asked for.
        """
        # A replica that has no reports here gets an empty span.
        rank, upper = (np.searchsorted(self._replicas, replicas, side) << 42 for side in ("left", "right"))
        ends = np.searchsorted(self._arrivals, upper - (1 << 42) | until.astype(np.int64), "right")
        begins = np.searchsorted(self._reaches, rank | since.clip(0).astype(np.int64))
        counts = (ends - begins).clip(0, MAX_NEIGHBOURS)
        own, cuts = self._columns, np.flatnonzero(heads(counts.cumsum() // _PAIRS_AT_ONCE)).tolist()
        for span in map(slice, cuts, [*cuts[1:], len(counts)]):
            query = np.arange(span.stop - span.start).repeat(counts[span])
            rows = ranges((ends - counts)[span], counts[span])
            begin, end, last = since[span][query], until[span][query], own["end"][rows]
            near = last >= begin
            if not decoding:
                near &= (own["first"][rows] >= begin) | own["whole"][rows] | (last <= end)
            rows, query = rows.compress(near), query.compress(near)
            step = steps[span][query]
            known = (own["step"][rows] <= step) & (step < own["until"][rows])
            known &= own["arrival"][rows] <= until[span][query]
            rows = rows.compress(known)
            yield Pairs(span, query.compress(known), {name: own[name][rows] for name in _PAIRED})


def _oldest_ms(steps: Ints) -> Floats:
    return ((steps - KEPT + 1) * (1000 * STEP_S)).astype(np.float64)
