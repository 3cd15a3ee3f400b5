"""Finds the inside leg of each outside leg of a proxy.

An inside leg fits an outside leg if it lies within it in time, and their answers are alike. A request id
that both carry narrows the choice first. The clocks' offset is learned from pairs that fit in shape alone.
Each rule looks only at a stretch of an index, so a leg costs the same however many others are waiting.
"""

from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import END, MILLISECOND
from hoplens_schemas.jit import entry, kernel
from hoplens_streams.columns import NO_TIME

NO_LEG: Final = -1
OFFSETS_KEPT: Final = 15

_SLACK_NS: Final = 5 * MILLISECOND
_MOST_LAG_NS: Final = 250 * MILLISECOND
_SAME_SHAPE_NS: Final = 3 * MILLISECOND
# How long a proxy holds a request varies far more than how long it holds an answer.
_HOLD_WEIGHT: Final = 50
# Headers, framing and TLS differ between the legs.
_SIZE_SLACK_BYTES: Final = 2048
_SIZE_SLACK_RATIO: Final = 0.5

_FIELDS = "start", "first", "last", "request_bytes", "response_bytes", "chunks", "request_id", "time", "until"
LEG: Final = np.dtype([(name, np.int64) for name in _FIELDS])
"""`first` and `last` are the times of its content. `until` is when its window closes. Unknown is -1."""

_BY_ID, _BY_LAST, _BY_SPAN, _EMPTY_BY_START = range(4)


class _Rules(NamedTuple):
    skew_ns: int
    offset_ns: int
    """How far the inside tap's clock is ahead."""
    by_id: bool
    """Whether only legs with the same request id count."""


def partners(
    outside: NDArray[np.void], count: int, inside: NDArray[np.void], offsets: list[int], skew_ns: int
) -> tuple[NDArray[np.int64], list[int]]:
    """The inside leg, or NO_LEG, of the first `count` outside legs, and then the clocks' latest offsets.

    Outside legs come in the order in which they close. Of inside legs that fit equally, the first is taken.
    """
    rivals = outside.take(np.argsort(outside["last"]))
    empty = inside["first"] == NO_TIME
    keys = np.empty((4, len(inside)), np.int64)
    keys[_BY_ID] = inside["request_id"]
    keys[_BY_LAST] = np.where(empty, END, inside["last"])
    keys[_BY_SPAN] = np.where(empty, END, inside["last"] - inside["first"])
    keys[_EMPTY_BY_START] = np.where(empty, inside["start"], END)
    order = np.argsort(keys)
    keys = np.take_along_axis(keys, order, axis=1)
    chosen, latest = np.empty(count, np.int64), np.zeros(OFFSETS_KEPT, np.int64)
    latest[: len(offsets)] = offsets
    known = _pair_all(
        outside[:count], rivals, inside.copy(), keys, order, latest, len(offsets), skew_ns, chosen
    )
    return chosen, latest[:known].tolist()


@kernel
def _is_near(outer: Any, inner: Any, skew_ns: int) -> bool:
    """Whether the two legs wait at the same time. One that has been taken waits no longer."""
    in_reach: bool = outer.start - skew_ns <= inner.start < max(outer.first, outer.start) + skew_ns
    return in_reach and inner.time <= outer.until <= inner.until


@kernel
def _is_alike(outer_bytes: int, inner_bytes: int) -> bool:
    return abs(inner_bytes - outer_bytes) <= _SIZE_SLACK_BYTES + _SIZE_SLACK_RATIO * outer_bytes


@kernel
def _may_pair(outer: Any, inner: Any, rules: _Rules) -> bool:
    return (
        _is_near(outer, inner, rules.skew_ns)
        and (not rules.by_id or inner.request_id == outer.request_id)
        and _is_alike(outer.request_bytes, inner.request_bytes)
        and _is_alike(outer.response_bytes, inner.response_bytes)
    )


@kernel
def _stretch(keys: Any, index: int, least: int, most: int) -> tuple[int, int]:
    """The places of an index that have keys from `least` to `most`."""
    first, end = np.searchsorted(keys[index], least), np.searchsorted(keys[index], most, side="right")
    return int(first), int(end)


@kernel
def _by_id(outer: Any, inside: Any, keys: Any, order: Any, skew_ns: int) -> tuple[int, bool]:
    """The only leg with this one's request id, and whether there are several."""
    found = NO_LEG
    if outer.request_id != NO_TIME:
        first, end = _stretch(keys, _BY_ID, outer.request_id, outer.request_id)
        for leg in order[_BY_ID, first:end]:
            if _is_near(outer, inside[leg], skew_ns):
                if found != NO_LEG:
                    return NO_LEG, True
                found = leg
    return found, False


@kernel
def _by_start(outer: Any, inside: Any, keys: Any, order: Any, rules: _Rules) -> int:
    """For a leg without content, the only other such that starts after it."""
    found, earliest = NO_LEG, outer.start + rules.offset_ns - _SLACK_NS
    first, end = _stretch(keys, _EMPTY_BY_START, earliest, outer.start + rules.skew_ns)
    for leg in order[_EMPTY_BY_START, first:end]:
        if _may_pair(outer, inside[leg], rules):
            if found != NO_LEG:
                return NO_LEG
            found = leg
    return found


@kernel
def _misfit(outer: Any, inner: Any, offset_ns: int) -> int:
    """How unevenly the outer leg follows the inner one's content, or END if that does not lie within it."""
    after_start = inner.start - offset_ns - outer.start
    first_lag, last_lag = outer.first - (inner.first - offset_ns), outer.last - (inner.last - offset_ns)
    if after_start < -_SLACK_NS - abs(last_lag):
        return END
    # Under TLS the outside leg may have taken an opening event for first content, and then has a chunk more.
    if first_lag < -_SLACK_NS and inner.chunks >= outer.chunks:
        return END
    # Until an offset is learned, lying within a long request is no evidence. The ends must be close too.
    if last_lag > max(after_start, 0) + _MOST_LAG_NS:
        return END
    uneven: int = (
        min(abs(first_lag - last_lag), 2 * _SLACK_NS) + abs(inner.chunks - outer.chunks) * MILLISECOND
    )
    return int(uneven + abs(last_lag) + abs(after_start) // _HOLD_WEIGHT)


@kernel
def _fits_a_rival(outer: Any, rivals: Any, inner: Any, rules: _Rules, misfit: int) -> bool:
    """Whether an outside leg that closes later has less of a misfit. So one whose own inside leg was not
    seen takes no other's. Only those count that have surely come, so batches change nothing.
    """
    last = inner.last - rules.offset_ns
    for rival in rivals[np.searchsorted(rivals.last, last - _SLACK_NS) :]:
        if rival.last - last >= misfit:
            break
        waits = rival.time <= outer.until < rival.until and rival.first != NO_TIME
        if waits and _may_pair(rival, inner, rules) and _misfit(rival, inner, rules.offset_ns) < misfit:
            return True
    return False


@kernel
def _by_time(outer: Any, rivals: Any, inside: Any, keys: Any, order: Any, rules: _Rules) -> int:
    """Of the legs that lie within this one, that whose content it follows most evenly."""
    found, least = NO_LEG, END
    last = outer.last + rules.offset_ns
    latest_start = max(outer.first - outer.start, 0) + rules.skew_ns - rules.offset_ns
    first, end = _stretch(keys, _BY_LAST, last - max(latest_start, 0) - _MOST_LAG_NS, last + _SLACK_NS)
    for place in range(end - 1, first - 1, -1):
        # The misfit is at least the lag, and that only grows from here on.
        if last - keys[_BY_LAST, place] > least:
            break
        leg = order[_BY_LAST, place]
        if _may_pair(outer, inside[leg], rules):
            misfit = _misfit(outer, inside[leg], rules.offset_ns)
            better = misfit < least or (misfit == least and leg < found)
            if better and not _fits_a_rival(outer, rivals, inside[leg], rules, misfit):
                found, least = leg, misfit
    return found


@kernel
def _by_shape(outer: Any, inside: Any, keys: Any, order: Any, rules: _Rules) -> int:
    """The only leg whose answer took as long as this one's, whatever the clocks say."""
    found, span = NO_LEG, outer.last - outer.first
    first, end = _stretch(keys, _BY_SPAN, span - _SAME_SHAPE_NS, span + _SAME_SHAPE_NS)
    for leg in order[_BY_SPAN, first:end]:
        inner = inside[leg]
        shorter_by = (outer.first - outer.start) - (inner.first - inner.start)
        # Many answers take next to no time, so there the waits must agree too.
        same = shorter_by >= -_SLACK_NS and (span > 10 * _SAME_SHAPE_NS or shorter_by <= _SLACK_NS)
        if same and _may_pair(outer, inner, rules):
            if found != NO_LEG:
                return NO_LEG
            found = leg
    return found


@kernel
def _median(values: Any, count: int) -> int:
    """Of the first `count` values, or 0 of none."""
    low = high = 0
    for value in values[:count]:
        below = level = 0
        for other in values[:count]:
            below, level = below + (other < value), level + (other <= value)
        low = value if below <= (count - 1) // 2 < level else low
        high = value if below <= count // 2 < level else high
    return int((low + high) / 2)


@kernel
def _partner(
    outer: Any, rivals: Any, inside: Any, keys: Any, order: Any, skew_ns: int, offset_ns: int
) -> int:
    leg, several = _by_id(outer, inside, keys, order, skew_ns)
    if leg != NO_LEG:
        return leg
    rules = _Rules(skew_ns, offset_ns, several)
    if outer.first == NO_TIME:
        return _by_start(outer, inside, keys, order, rules)
    leg = _by_time(outer, rivals, inside, keys, order, rules)
    if leg == NO_LEG:
        leg = _by_shape(outer, inside, keys, order, rules)
        # With a wrong offset many legs fit a little, so only a close fit speaks against the shape.
        if leg != NO_LEG and _fits_a_rival(outer, rivals, inside[leg], rules, 2 * _SLACK_NS):
            return NO_LEG
    return leg


@entry
def _pair_all(
    outside: Any,
    rivals: Any,
    inside: Any,
    keys: Any,
    order: Any,
    offsets: Any,
    count: int,
    skew_ns: int,
    chosen: Any,
) -> int:
    """Returns how many offsets are now known."""
    for row, outer in enumerate(outside):
        leg = chosen[row] = _partner(outer, rivals, inside, keys, order, skew_ns, _median(offsets, count))
        if leg == NO_LEG:
            continue
        inside[leg].until = NO_TIME
        if outer.last != NO_TIME and inside[leg].last != NO_TIME:
            if count == OFFSETS_KEPT:
                count -= 1
                for place in range(count):
                    offsets[place] = offsets[place + 1]
            # A proxy may hold a request, but passes an answer on at once. So the way out gives the offset.
            offsets[count] = inside[leg].last - outer.last
            count += 1
    return count
