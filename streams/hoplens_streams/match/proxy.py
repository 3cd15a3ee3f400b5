"""Pairs the two legs of a request through a proxy, which share no sequence number.

An inside leg fits an outside leg if it lies within it in time, and their answers are alike. A request id
that both carry narrows the choice first. The clocks' offset is learned from pairs that fit in shape alone.
"""

from collections import deque
from dataclasses import dataclass
from statistics import median

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND
from hoplens_streams.columns import NO_TIME, integers
from hoplens_streams.match.gateways import Sides
from hoplens_streams.stage import State

_SLACK_NS = 5 * MILLISECOND
_MOST_LAG_NS = 250 * MILLISECOND
_SAME_SHAPE_NS = 3 * MILLISECOND
_OFFSETS_KEPT = 15
# How long a proxy holds a request varies far more than how long it holds an answer.
_HOLD_WEIGHT = 50
# Headers, framing and TLS differ between the legs.
_SIZE_SLACK_BYTES = 2048
_SIZE_SLACK_RATIO = 0.5

Ints = NDArray[np.int64]
Rows = NDArray[np.intp]


@dataclass(frozen=True)
class _Legs:
    start: Ints
    request_end: Ints
    first: Ints
    last: Ints
    request_bytes: Ints
    response_bytes: Ints
    chunks: Ints
    request_id: Ints
    time: Ints
    until: Ints

    @classmethod
    def of(cls, table: pa.Table) -> "_Legs":
        names = ("start", "request_end", "first_content", "last_content", "request_bytes", "response_bytes")
        return cls(*(integers(table, name) for name in (*names, "chunks", "request_id", "time", "_until")))


class ProxyMatcher:
    def __init__(self, skew_ns: int) -> None:
        self._skew_ns = skew_ns
        self._offsets: dict[str, deque[int]] = {}

    def choose(self, waiting: pa.Table, sides: Sides, watermark_ns: int) -> tuple[Rows, Rows]:
        """Rows of outside legs whose window has closed, and of the inside legs that they pair with."""
        legs = _Legs.of(waiting)
        gateways = sides.gateway.to_numpy(zero_copy_only=False)
        closing = np.flatnonzero(sides.proxied & ~sides.inner & (legs.until < watermark_ns))
        closing = closing[np.lexsort((legs.start[closing], legs.until[closing]))]
        free = np.ones(len(waiting), bool)
        pairs = []
        for gateway in sorted(set(gateways[closing])):
            inside = np.flatnonzero(sides.inner & (gateways == gateway))
            inside = inside[np.argsort(legs.start[inside], kind="stable")]
            starts = legs.start[inside]
            offsets = self._offsets.setdefault(gateway, deque(maxlen=_OFFSETS_KEPT))
            for row in closing[gateways[closing] == gateway]:
                reach = legs.start[row] - self._skew_ns, max(legs.first[row], legs.start[row]) + self._skew_ns
                near = inside[slice(*np.searchsorted(starts, reach))]
                near = near[
                    free[near] & (legs.time[near] <= legs.until[row]) & (legs.until[near] >= legs.until[row])
                ]
                if (partner := _partner(legs, int(row), near, offsets)) is not None:
                    free[partner] = False
                    pairs.append((row, partner))
        chosen = np.array(pairs, np.intp).reshape(-1, 2)
        return chosen[:, 0], chosen[:, 1]

    def save(self) -> dict[str, pa.Table]:
        offsets = pa.array([list(values) for values in self._offsets.values()], pa.list_(pa.int64()))
        return {
            "proxy_offsets": pa.table({"gateway": pa.array(list(self._offsets), pa.string()), "ns": offsets})
        }

    def restore(self, state: State) -> None:
        rows = state["proxy_offsets"].to_pylist()
        self._offsets = {row["gateway"]: deque(row["ns"], maxlen=_OFFSETS_KEPT) for row in rows}


def _partner(legs: _Legs, row: int, near: Rows, offsets: deque[int]) -> int | None:
    named = (
        near[legs.request_id[near] == legs.request_id[row]] if legs.request_id[row] != NO_TIME else near[:0]
    )
    if len(named) == 1:
        partner: int | None = int(named[0])
    else:
        near = named if len(named) else near
        near = near[_alike(legs.request_bytes, row, near) & _alike(legs.response_bytes, row, near)]
        partner = _by_time(legs, row, near, int(median(offsets)) if offsets else 0)
        if partner is None:
            partner = _by_shape(legs, row, near)
    if partner is not None and NO_TIME not in (legs.last[row], legs.last[partner]):
        # A proxy may hold a request, but passes an answer on at once. So the way out gives the offset.
        offsets.append(int(legs.last[partner] - legs.last[row]))
    return partner


def _alike(sizes: Ints, row: int, near: Rows) -> NDArray[np.bool_]:
    alike: NDArray[np.bool_] = (
        np.abs(sizes[near] - sizes[row]) <= _SIZE_SLACK_BYTES + _SIZE_SLACK_RATIO * sizes[row]
    )
    return alike


def _by_time(legs: _Legs, row: int, near: Rows, offset: int) -> int | None:
    """Of the legs that lie within this one, that whose content it follows most evenly."""
    near = near[(legs.first[near] == NO_TIME) == (legs.first[row] == NO_TIME)]
    after_start = legs.start[near] - offset - legs.start[row]
    if legs.first[row] == NO_TIME:
        within = near[after_start >= -_SLACK_NS]
        return int(within[0]) if len(within) == 1 else None
    first_lag, last_lag = (times[row] - (times[near] - offset) for times in (legs.first, legs.last))
    within = (after_start >= -_SLACK_NS - np.abs(last_lag)) & (last_lag >= -_SLACK_NS)
    # Under TLS the outside leg may have taken an opening event for first content, and then has a chunk more.
    within &= (first_lag >= -_SLACK_NS) | (legs.chunks[near] < legs.chunks[row])
    # Until an offset is learned, lying within a long request is no evidence. The ends must be close too.
    within &= last_lag <= np.maximum(after_start, 0) + _MOST_LAG_NS
    cost = (
        np.minimum(np.abs(first_lag - last_lag), 2 * _SLACK_NS)
        + np.abs(last_lag)
        + np.abs(after_start) // _HOLD_WEIGHT
    )
    cost = cost + np.abs(legs.chunks[near] - legs.chunks[row]) * MILLISECOND
    return int(near[within][np.argmin(cost[within])]) if within.any() else None


def _by_shape(legs: _Legs, row: int, near: Rows) -> int | None:
    """The only leg whose answer took as long as this one's, whatever the clocks say."""
    if legs.first[row] == NO_TIME:
        return None
    near = near[legs.first[near] != NO_TIME]
    span, wait = legs.last[row] - legs.first[row], legs.first[row] - legs.start[row]
    shorter_by = wait - (legs.first[near] - legs.start[near])
    same = (np.abs(legs.last[near] - legs.first[near] - span) <= _SAME_SHAPE_NS) & (shorter_by >= -_SLACK_NS)
    if span <= 10 * _SAME_SHAPE_NS:
        same &= shorter_by <= _SLACK_NS
    return int(near[same][0]) if same.sum() == 1 else None
