"""Decides, in order of event time, what each leg is.

A leg is looked at a few fixed times after it arrives. A close fit is taken early. At its last chance a
looser one will do, and a leg that still has none is a request, an attempt or internal traffic by itself.

Each decision changes what the next one knows, so it is compiled: 3 µs a request, against 520 in Python.
"""

import math
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.jit import entry, kernel
from hoplens_streams.match import legs as fates
from hoplens_streams.match import lone, topology
from hoplens_streams.match.evidence import failure_shows, lag_ms, rhythm
from hoplens_streams.match.legs import MERGED, NO_LEG, WAITING, Leg
from hoplens_streams.match.lone import AFTER_CHAIN, AFTER_LINGERING, ARRIVAL, LAST, SECOND_LOOK
from hoplens_streams.match.memory import note_name, use_record
from hoplens_streams.match.offset import learn_offset
from hoplens_streams.match.outcome import SERVER_ERROR
from hoplens_streams.match.retries import claim_retries
from hoplens_streams.match.search import (
    LINGER_NS,
    SURE,
    find_partner,
    find_twin,
    may_be_inner,
    may_be_outer,
)
from hoplens_streams.match.topology import (
    Rules,
    World,
    is_loose,
    is_overlapped,
    is_recent,
    is_tight,
    may_be_retried,
)

_LEAST_WINDOW_NS: Final = 3 * SECOND
_EARLY_SCORE, _LAST_SCORE = 8.0, 4.0
_LOOSE_DISCOUNT: Final = 3.0
"""A known gateway's loose legs show less, and nearly all of them have a partner."""
_QUIET_PER_S: Final = 50
_MOST_GATEWAYS: Final = 3


def delays(rules: Rules) -> NDArray[np.int64]:
    """When a leg is looked at. Under TLS its partner may be reported 2 s later, after a silence."""
    window = _LEAST_WINDOW_NS if rules.one_tap else max(rules.skew_ns, _LEAST_WINDOW_NS)
    return np.array([0, SECOND // 2, 5 * SECOND // 2, window, window + SECOND, window + LINGER_NS])


@kernel
def _arrive(world: Any, leg: Leg, now: int) -> None:
    use_record(world.endpoints, leg.at_server, now)
    endpoint = world.endpoints[leg.at_server]
    topology.note_arrival(world, leg, now)
    topology.note_client(world, leg, now)
    if leg.failed:
        lone.note_failure(world, leg, now)
    elif not leg.probe:
        topology.note_request(endpoint, leg)
    if leg.gateway:
        door = world.hosts[leg.at_door]
        door.seen = door.outside_at = now
        endpoint.gateway_since = 1
    elif leg.replica:
        # Discovery says that the address has changed hands.
        endpoint.gateway_since = 0


@kernel
def _name_service(world: Any, outer: Leg, inner: Leg) -> None:
    gateway = world.endpoints[outer.at_server]
    from_inside = inner.service_rank > 0 and inner.service_rank >= outer.service_rank
    outer.service = inner.service = inner.service if from_inside else outer.service
    if not inner.probe:
        world.endpoints[inner.at_server].called_as = inner.service
        note_name(gateway.service, inner.service)
        note_name(gateway.model, inner.model)


@kernel
def _join_twins(world: Any, one: int, other: int, now: int) -> None:
    first, second = world.legs[one], world.legs[other]
    by_tap = second.cluster if first.cluster != second.cluster else first.start <= second.start
    outside, inside = (
        (one, other) if (first.virtual if first.virtual != second.virtual else by_tap) else (other, one)
    )
    outer, inner = world.legs[outside], world.legs[inside]
    endpoint = world.endpoints[outer.at_server]
    if outer.server == inner.server:
        endpoint.direct_at = now
    else:
        endpoint.virtual = True
    lone.leave(world, outside, fates.REQUEST, inside, now)
    lone.leave(world, inside, fates.LAST_ATTEMPT, outside, now)
    _name_service(world, outer, inner)
    lone.show_attempt(world, inner, now)
    outer.twin, outer.attempts = True, 1


@kernel
def _witness(world: Any, outer: Leg, inner: Leg, score: float, now: int) -> bool:
    """Learn from a pair. Returns whether its endpoint is known to be a gateway."""
    endpoint = world.endpoints[outer.at_server]
    if not outer.voted:
        outer.voted = True
        topology.note_pair(world, outer, inner)
        topology.learn_delays(endpoint, outer, inner)
        if is_tight(outer, inner) and inner.stream_ms > 0:
            endpoint.rhythm += (rhythm(endpoint, outer, inner) - endpoint.rhythm) * topology.STEP
        if inner.failed and inner.retriable:
            shows = failure_shows(endpoint, outer, inner) if outer.multiplexed else 1
            if shows != 0:
                topology.note_failure_passed(endpoint, shows > 0)
        if not inner.probe:
            topology.vote(endpoint, outer, inner, score >= SURE, now)
    if endpoint.gateway_since != 0:
        topology.learn_sides(world, outer, inner, now)
    known: bool = endpoint.gateway_since != 0
    return known


@kernel
def _join_legs(world: Any, request: int, inside: int, now: int) -> None:
    """It follows the request through further gateways, such as an engine's own router."""
    head = outer = world.legs[request]
    lone.leave(world, request, fates.REQUEST, inside, now)
    for hop in range(_MOST_GATEWAYS):
        inner = world.legs[inside]
        lag = lag_ms(world.endpoints[outer.at_server], outer, inner)
        head.lag_ms, head.partner = head.lag_ms + lag, inside
        lone.leave(world, inside, fates.RELAYED, request, now)
        if world.endpoints[inner.at_server].gateway_since == 0 or hop == _MOST_GATEWAYS - 1:
            break
        further, score = find_partner(world, inside, True, False, now)
        if further == NO_LEG or score < _LAST_SCORE:
            break
        _witness(world, inner, world.legs[further], score, now)
        outer, inside = inner, further
    if inner.other and not (inner.inference or head.inference or world.endpoints[inner.at_server].replica):
        # The gateway also fronts other things, such as web sites.
        head.fate = inner.fate = fates.INTERNAL
        return
    inner.fate, head.multiplexed = fates.LAST_ATTEMPT, is_overlapped(head, inner) and not inner.multiplexed
    if lone.has_surged(world, inner if inner.brief else head, now):
        head.verdict = SERVER_ERROR
    _name_service(world, head, inner)
    lone.show_attempt(world, inner, now)
    if inner.shown:
        host = world.hosts[inner.at_host]
        host.seen = host.replica_at = now
        head.attempts = 1
        if not math.isnan(lag):
            claim_retries(world, request, outer, inner, lag, now)


@kernel
def _may_leave(world: Any, outer: Leg, inner: Leg, step: int, now: int) -> bool:
    """A gateway's leg may yet prove to come from another gateway, and a brief answer to be one of many."""
    endpoint = world.endpoints[outer.at_server]
    if step < LAST and inner.brief and outer.brief and not (inner.failed or outer.failed):
        return False
    if may_be_retried(outer, inner) and step < (LAST if endpoint.passes_failures > 0 else AFTER_LINGERING):
        return False
    if is_recent(endpoint.behind_at, now):
        return step >= AFTER_CHAIN
    return step >= LAST or outer.cluster != inner.cluster or now - endpoint.gateway_since >= _LEAST_WINDOW_NS


@kernel
def _needed(world: Any, outer: Leg, inner: Leg, step: int) -> float:
    """The more legs there are, the likelier it is that two without partners fit by chance."""
    known, crowd = world.endpoints[outer.at_server].gateway_since != 0, world.hosts[outer.at_group].crowd
    at_last = min(_LAST_SCORE + math.log(max(crowd / _QUIET_PER_S, 1.0)), _EARLY_SCORE)
    # Until it is known, a pair only counts toward that.
    needed = _EARLY_SCORE if known and step < LAST else at_last
    trust = 1.0 if known else 0.5 * (inner.cluster and not outer.cluster)
    return needed - _LOOSE_DISCOUNT * trust * is_loose(outer, inner)


@kernel
def _try_to_pair(world: Any, at: int, step: int, now: int) -> None:
    leg = world.legs[at]
    twin = find_twin(world, at, now)
    if twin != NO_LEG:
        _join_twins(world, at, twin, now)
        return
    if leg.no_gateway or not topology.is_worth_a_search(world, leg):
        return
    if leg.multiplexed and not leg.cluster:
        learn_offset(world, leg, now)
    leaving = step >= LAST and not lone.lingers(world, leg, step, now)
    for as_outer in (False, True):
        if leg.fate != WAITING or not (
            may_be_outer(world, leg, now) if as_outer else may_be_inner(world, leg)
        ):
            continue
        other, score = find_partner(world, at, as_outer, leaving, now)
        if other == NO_LEG:
            continue
        outside, inside = (at, other) if as_outer else (other, at)
        outer, inner = world.legs[outside], world.legs[inside]
        if (
            score >= _needed(world, outer, inner, step)
            and _witness(world, outer, inner, score, now)
            and _may_leave(world, outer, inner, step, now)
        ):
            _join_legs(world, outside, inside, now)


@kernel
def _look(world: Any, at: int, step: int, now: int) -> None:
    leg = world.legs[at]
    if step == ARRIVAL and leg.part <= MERGED:
        _arrive(world, leg, now)
    elif step > ARRIVAL and leg.fate == WAITING:
        _try_to_pair(world, at, step, now)
        if leg.part > MERGED:
            return
        if leg.fate == WAITING and step >= LAST and not lone.lingers(world, leg, step, now):
            lone.close(world, at, now)
        if leg.fate == WAITING and (step >= LAST or (step == SECOND_LOOK and leg.failed)):
            lone.report_early(world, leg, now)


@entry
def decide(
    legs: Any,
    keys: Any,
    order: Any,
    endpoints: Any,
    hosts: Any,
    rules: Rules,
    still_open: Any,
    after: Any,
    cursors: Any,
    watermark_ns: int,
    room: int,
) -> int:
    """Take all steps that are due before the watermark. Returns how many legs were closed for room.

    `legs` and `still_open` are in order of time. Step i is due `after[i]` a leg's time, and `cursors[i]` is
    the first leg that has yet to take it.
    """
    world, opened = World(legs, keys, order, endpoints, hosts, rules), 0
    while True:
        step, now = 0, END
        for other in range(len(after)):
            if cursors[other] < len(legs) and legs[cursors[other]].time + after[other] < now:
                step, now = other, legs[cursors[other]].time + after[other]
        while opened < len(still_open) and still_open[opened].time < min(now, watermark_ns):
            lone.look_at_open(world, still_open[opened])
            opened += 1
        if now >= watermark_ns:
            break
        _look(world, cursors[step], step, now)
        cursors[step] += 1
    excess = -room
    for leg in legs[: cursors[ARRIVAL]]:
        excess += leg.fate == WAITING
    closed = 0
    for at in range(cursors[ARRIVAL]):
        if closed < excess and legs[at].fate == WAITING:
            lone.close(world, at, watermark_ns)
            closed += 1
    return closed
