"""Finds a leg's partner among all the legs that wait.

Each search looks only at the nearest entries of a few indexes, and less far the busier the taps are. So a
leg's cost is bounded however many wait.
A leg counts only from its own `time` until it has left, so batches change nothing.
"""

from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.jit import kernel
from hoplens_streams.match.evidence import IMPOSSIBLE, fit, width_ms
from hoplens_streams.match.legs import MERGED, NO_LEG, WAITING, Leg
from hoplens_streams.match.memory import Records
from hoplens_streams.match.topology import (
    gateway_of,
    is_recent,
    is_tight,
    may_be_retried,
    way_in_ms,
    way_out_ms,
)

SURE: Final = 12.0
LINGER_NS: Final = 300 * SECOND
"""How long a leg waits whose partner may still be streaming."""
_MARGIN: Final = 2.5
"""A pair must be e to this power times as likely as any other for either leg."""
_SAME_REQUEST_BYTES: Final = 4
_NEAREST: Final = 12
_MOST_PASSED: Final = 64
"""Of the legs that wait, counting those that are on the wrong side."""
_MOST_IN_REACH: Final = 512
_NEAR_WIDTHS: Final = 30
_FAR_NS: Final = 5 * SECOND
_DURATION_REACH_MS: Final = 50

_BY_ID, _BY_FINISH, BY_START, _LOOSE_BY_START, _BY_DURATION, _BY_SEQ, FAILED_BY_START = range(7)


class _Question(NamedTuple):
    at: int
    as_outer: bool
    gateway: int
    """The place of the endpoint whose delays say where to look."""
    proposed: int
    """A leg to leave out, or NO_LEG."""
    now: int


class _Best(NamedTuple):
    leg: int
    score: float
    runner_up: float


def indexes(legs: Records) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    ids = np.where(legs["request_id"] != 0, legs["request_id"], legs["response_id"])
    keys = np.stack(
        [
            np.where(ids != 0, ids >> 1, END),
            legs["finish"],
            legs["request_end"],
            np.where(legs["loose"] | legs["unmarked"], legs["request_end"], END),
            legs["finish"] - legs["request_end"],
            legs["seq"],
            np.where(legs["retriable"], legs["start"], END),
        ]
    )
    order = np.argsort(keys, kind="stable")
    return np.take_along_axis(keys, order, axis=1), order


@kernel
def waits(leg: Leg, other: Leg, now: int) -> bool:
    return other.fate == WAITING and other.time <= now and other.group == leg.group


@kernel
def may_be_outer(world: Any, leg: Leg, now: int) -> bool:
    if leg.gateway:
        return True
    direct = leg.direct or is_recent(world.endpoints[leg.at_server].direct_at, now)
    return not (direct or leg.replica or leg.request_bytes == 0)


@kernel
def may_be_inner(world: Any, leg: Leg) -> bool:
    """Where a cluster tap is known, no other tap sees the way to the replicas."""
    return leg.cluster or leg.replica or leg.sent_by_gateway or not world.rules.two_sided


@kernel
def _may_pair(world: Any, outer: Leg, inner: Leg, question: _Question) -> bool:
    across = inner.cluster and not outer.cluster
    if outer.doubted or inner.doubted:
        return False
    if outer.server == inner.server or (outer.cluster and not inner.cluster and not outer.gateway):
        return False
    if not (across or inner.client != outer.client or inner.client == outer.host):
        return False
    if inner.client != outer.host and is_recent(world.hosts[inner.at_client].relays_at, question.now):
        return False
    retries = world.endpoints[outer.at_server].passes_failures < 0
    if retries and may_be_retried(outer, inner) and question.now - inner.time < LINGER_NS:
        return False
    fits = outer.opaque or not inner.opaque
    return fits and may_be_outer(world, outer, question.now) and may_be_inner(world, inner)


@kernel
def _score(world: Any, outer: Leg, inner: Leg, least: float) -> float:
    gateway = world.endpoints[outer.at_server]
    trusted = gateway.gateway_since != 0 or outer.cluster != inner.cluster or inner.client == outer.host
    if not trusted and is_tight(outer, inner) and min(way_in_ms(outer, inner), way_out_ms(outer, inner)) <= 0:
        # Where nothing else suggests a gateway, one leg must lie wholly within the other.
        return IMPOSSIBLE
    return fit(gateway, outer, inner, trusted and outer.tap != inner.tap, least)


@kernel
def may_precede(earlier: Leg, later: Leg) -> bool:
    """Whether the later leg may be a retry of the earlier."""
    sent = earlier.request_bytes > 0 and later.request_bytes > 0
    # The replica's address is in the request, and may be longer.
    same = abs(earlier.request_bytes - later.request_bytes) <= _SAME_REQUEST_BYTES
    in_turn = earlier.client == later.client and earlier.finish <= later.start + MILLISECOND
    return earlier.retriable and in_turn and (same or not sent)


@kernel
def _ranked(best: _Best, legs: Any, other: int, score: float, as_outer: bool) -> _Best:
    """Tries of one request are no rivals. The last of them is wanted."""
    leader, leg = legs[max(best.leg, 0)], legs[other]
    first, second = (leader, leg) if leader.start < leg.start else (leg, leader)
    if as_outer and min(score, best.score) > 0 and may_precede(first, second):
        by_id = leg.request_id != 0 and leg.request_id == leader.request_id
        if by_id or (second.retriable and abs(score - best.score) < _MARGIN):
            return _Best(
                other if leg.start > leader.start else best.leg, max(score, best.score), best.runner_up
            )
    if score > best.score:
        return _Best(other, score, best.score)
    return _Best(best.leg, best.score, max(best.runner_up, score))


@kernel
def _scan(world: Any, question: _Question, index: int, centre: int, reach: int, best: _Best) -> _Best:
    leg, keys = world.legs[question.at], world.keys[index]
    middle = int(np.searchsorted(keys, centre))
    for step in (1, -1):
        place, looked, passed = middle if step > 0 else middle - 1, 0, 0
        while 0 <= place < len(keys) and centre - reach <= keys[place] <= centre + reach:
            if looked == _NEAREST or passed == _MOST_PASSED:
                break
            at = world.order[index, place]
            other, place = world.legs[at], place + step
            if at == question.at or not waits(leg, other, question.now):
                continue
            passed += 1
            outer, inner = (leg, other) if question.as_outer else (other, leg)
            if _may_pair(world, outer, inner, question):
                looked += 1
                if at not in (best.leg, question.proposed):
                    score = _score(world, outer, inner, max(best.score, 0.0) - _MARGIN)
                    best = _ranked(best, world.legs, at, score, question.as_outer)
    return best


@kernel
def _best(world: Any, question: _Question, best: _Best) -> _Best:
    """It looks where the gateway's delays lead it to, and further only if that gives nothing sure."""
    leg, gateway = world.legs[question.at], world.endpoints[question.gateway]
    sign = MILLISECOND if question.as_outer else -MILLISECOND
    finish = leg.finish - int(sign * gateway.way_out.middle)
    start = leg.request_end + int(sign * gateway.way_in.middle)
    duration = leg.finish - leg.request_end - int(sign * gateway.excess.middle)
    far = min(_FAR_NS, int(SECOND * _MOST_IN_REACH / max(world.hosts[leg.at_group].crowd, 1.0)))
    near = min(
        int(_NEAR_WIDTHS * MILLISECOND * max(width_ms(gateway.way_out), width_ms(gateway.way_in))), far
    )
    like = min(int(MILLISECOND * (_DURATION_REACH_MS + 4 * gateway.excess.width)), far // 8)
    by_start, key = (
        BY_START if leg.loose or leg.unmarked else _LOOSE_BY_START,
        leg.request_id or leg.response_id,
    )
    searches = (
        (_BY_ID, key >> 1, 0 if key else -1),
        (_BY_FINISH, finish, near),
        (by_start, start, near),
        (_BY_FINISH, finish, far),
        (BY_START, start, far),
        (_BY_DURATION, duration, -1 if world.rules.one_tap else like),
    )
    for number in range(len(searches)):
        if number == len(searches) // 2 and best.score >= SURE:
            break
        index, centre, reach = searches[number]
        best = _scan(world, question, index, centre, reach, best)
    return best


@kernel
def find_partner(world: Any, at: int, as_outer: bool, last_chance: bool, now: int) -> tuple[int, float]:
    """The leg that fits this one best, if each is clearly the other's best, and its score. Else NO_LEG."""
    leg = world.legs[at]
    gateway = leg.at_server if as_outer else gateway_of(world, leg, now)
    question = _Question(at, as_outer, gateway, NO_LEG, now)
    best = _best(world, question, _Best(NO_LEG, IMPOSSIBLE / 2, IMPOSSIBLE))
    if best.leg == NO_LEG or best.score < 0 or best.score - best.runner_up < _MARGIN:
        return NO_LEG, 0.0
    gateway = gateway if as_outer else world.legs[best.leg].at_server
    question = _Question(best.leg, not as_outer, gateway, at, now)
    back = _best(world, question, _Best(at, best.score, IMPOSSIBLE))
    mutual = back.leg == at and back.score - back.runner_up >= _MARGIN
    # This leg is about to leave, which must not make its rival a sure partner.
    tied = abs(back.score - best.score) < _MARGIN and back.score - back.runner_up < _MARGIN
    world.legs[best.leg].doubted |= last_chance and tied and best.score > _MARGIN
    return best.leg if mutual else NO_LEG, best.score


@kernel
def _is_twin(leg: Leg, other: Leg) -> bool:
    same_client = leg.client == other.client and leg.client_port == other.client_port
    if leg.part > MERGED or other.part > MERGED:
        return False
    if leg.server == other.server:
        return same_client and leg.cluster != other.cluster
    if leg.gateway or other.gateway:
        return False
    across = leg.cluster != other.cluster
    return leg.virtual != other.virtual or (across and leg.request_bytes == other.request_bytes)


@kernel
def find_twin(world: Any, at: int, now: int) -> int:
    """Another tap's copy of the same connection, perhaps through NAT, which keeps sequence numbers."""
    leg, keys = world.legs[at], world.keys[_BY_SEQ]
    found, least = NO_LEG, world.rules.skew_ns
    for place in range(int(np.searchsorted(keys, leg.seq)), len(keys)):
        other = world.legs[world.order[_BY_SEQ, place]]
        if keys[place] != leg.seq or other.time > now:
            break
        if waits(leg, other, now) and abs(other.start - leg.start) <= least and _is_twin(leg, other):
            found, least = world.order[_BY_SEQ, place], abs(other.start - leg.start)
    return found
