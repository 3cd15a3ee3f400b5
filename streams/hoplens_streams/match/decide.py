"""Decides, in order of event time, what each leg is.

A leg is looked at a few fixed times after it arrives. A close fit is taken early. At its last chance a
looser one will do, and a leg that still has none is a request, an attempt or internal traffic by itself.
"""

import math
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.jit import entry, kernel
from hoplens_streams.match import legs as fates
from hoplens_streams.match import topology
from hoplens_streams.match.evidence import lag_ms
from hoplens_streams.match.legs import NO_LEG, WAITING, Leg, Sighting
from hoplens_streams.match.memory import note_name, only_name, use_record
from hoplens_streams.match.search import (
    SURE,
    claim_retries,
    find_partner,
    find_twin,
    may_be_inner,
    may_be_outer,
)
from hoplens_streams.match.topology import Endpoint, Rules, World, is_recent

_ARRIVAL, _FIRST, _SECOND, _LAST, _AFTER_CHAIN, _AFTER_LINGERING = range(6)
_LEAST_WINDOW_NS: Final = 3 * SECOND
_LINGER_NS: Final = 300 * SECOND
_EARLY_SCORE, _LAST_SCORE = 8.0, 4.0
_MOST_GATEWAYS: Final = 3
_LEAST_STREAK: Final = 8


def delays(rules: Rules) -> NDArray[np.int64]:
    """When a leg is looked at. Under TLS its partner may be reported 2 s later, after a silence."""
    window = _LEAST_WINDOW_NS if rules.one_tap else max(rules.skew_ns, _LEAST_WINDOW_NS)
    return np.array([0, SECOND // 2, 5 * SECOND // 2, window, window + SECOND, window + _LINGER_NS])


@kernel
def _arrive(world: Any, leg: Leg, now: int) -> None:
    use_record(world.endpoints, leg.at_server, now)
    endpoint = world.endpoints[leg.at_server]
    endpoint.outside_at = now
    if leg.gateway:
        door = world.hosts[leg.at_door]
        door.seen = door.outside_at = now
        endpoint.gateway_since = 1
    elif leg.replica:
        # Discovery says that the address has changed hands.
        endpoint.gateway_since = 0


@kernel
def _leave(leg: Leg, fate: int, partner: int, now: int) -> None:
    leg.fate, leg.partner, leg.left_at = fate, partner, now


@kernel
def _is_no_replica(endpoint: Endpoint, leg: Leg) -> bool:
    return endpoint.gateway_since != 0 or endpoint.virtual or leg.virtual


@kernel
def _show_attempt(world: Any, leg: Leg, now: int) -> None:
    endpoint = world.endpoints[leg.at_server]
    leg.at_gateway = _is_no_replica(endpoint, leg)
    if not (leg.probe or leg.at_gateway):
        leg.shown, leg.shown_at = True, now
        endpoint.replica |= leg.ok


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
    _leave(outer, fates.REQUEST, inside, now)
    _leave(inner, fates.LAST_ATTEMPT, outside, now)
    _name_service(world, outer, inner)
    _show_attempt(world, inner, now)
    outer.twin, outer.attempts = True, 1


@kernel
def _witness(world: Any, outer: Leg, inner: Leg, score: float, now: int) -> bool:
    """Learn from a pair. Returns whether its endpoint is known to be a gateway."""
    endpoint = world.endpoints[outer.at_server]
    if not outer.voted:
        outer.voted = True
        topology.learn_delays(endpoint, outer, inner)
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
    _leave(head, fates.REQUEST, inside, now)
    for hop in range(_MOST_GATEWAYS):
        inner = world.legs[inside]
        lag = lag_ms(world.endpoints[outer.at_server], outer, inner)
        head.lag_ms, head.partner = head.lag_ms + lag, inside
        _leave(inner, fates.RELAYED, request, now)
        if world.endpoints[inner.at_server].gateway_since == 0 or hop == _MOST_GATEWAYS - 1:
            break
        further, score = find_partner(world, inside, True, True, now)
        if further == NO_LEG or score < _LAST_SCORE:
            break
        _witness(world, inner, world.legs[further], score, now)
        outer, inside = inner, further
    inner.fate = fates.LAST_ATTEMPT
    _name_service(world, head, inner)
    _show_attempt(world, inner, now)
    if inner.shown:
        host = world.hosts[inner.at_host]
        host.seen = host.replica_at = now
        head.attempts = 1
        if not math.isnan(lag):
            claim_retries(world, request, outer, inner, lag, now)


@kernel
def _may_lead(world: Any, outer: Leg, inner: Leg, step: int, now: int) -> bool:
    """A gateway's leg may yet prove to come from another gateway, which then has the request."""
    endpoint = world.endpoints[outer.at_server]
    if is_recent(endpoint.behind_at, now):
        return step >= _AFTER_CHAIN
    return step >= _LAST or outer.cluster != inner.cluster or now - endpoint.gateway_since >= _LEAST_WINDOW_NS


@kernel
def _try_to_pair(world: Any, at: int, step: int, now: int) -> None:
    leg = world.legs[at]
    twin = find_twin(world, at, now)
    if twin != NO_LEG:
        _join_twins(world, at, twin, now)
        return
    for as_outer in (False, True):
        if leg.fate != WAITING or not (
            may_be_outer(world, leg, now) if as_outer else may_be_inner(world, leg)
        ):
            continue
        other, score = find_partner(world, at, as_outer, step >= _LAST, now)
        if other != NO_LEG and score >= (_LAST_SCORE if step >= _LAST else _EARLY_SCORE):
            outside, inside = (at, other) if as_outer else (other, at)
            outer, inner = world.legs[outside], world.legs[inside]
            if _witness(world, outer, inner, score, now) and _may_lead(world, outer, inner, step, now):
                _join_legs(world, outside, inside, now)


@kernel
def _report_early(world: Any, leg: Leg, now: int) -> None:
    """Detection must not wait for the end of a retry."""
    endpoint = world.endpoints[leg.at_server]
    inside = topology.is_inside(world, leg, now)
    known = topology.is_at_replica(world, leg, now) if inside else endpoint.replica or leg.replica
    if known and not (leg.reported or leg.probe or _is_no_replica(endpoint, leg)):
        leg.reported, leg.early_at, leg.early_service = True, now, endpoint.called_as or leg.service


@kernel
def _lingers(world: Any, leg: Leg, step: int, now: int) -> bool:
    """Whether its partner may be reported much later."""
    endpoint = world.endpoints[leg.at_server]
    behind = is_recent(endpoint.behind_at, now)
    if step == _AFTER_LINGERING or leg.probe:
        return False
    if endpoint.gateway_since != 0:
        pairs = endpoint.found > 0 and (leg.multiplexed or leg.left)
        return pairs or (behind and step < _AFTER_CHAIN)
    if not topology.is_inside(world, leg, now):
        return False
    relayed = is_recent(world.endpoints[topology.gateway_of(world, leg, now)].behind_at, now)
    return leg.multiplexed or not (leg.ok or (leg.left and leg.output)) or (relayed and step < _AFTER_CHAIN)


@kernel
def _close(world: Any, leg: Leg, now: int) -> None:
    endpoint = world.endpoints[leg.at_server]
    inside = topology.is_inside(world, leg, now) and not leg.probe
    if _is_no_replica(endpoint, leg):
        _leave(
            leg,
            fates.RELAYED if inside and is_recent(endpoint.behind_at, now) else fates.REQUEST,
            NO_LEG,
            now,
        )
        leg.at_gateway, leg.pairs_well = True, endpoint.found >= max(endpoint.asked / 4, 1)
        leg.service = only_name(endpoint.service) or leg.service
        leg.model = only_name(endpoint.model) if endpoint.model.streak >= _LEAST_STREAK else 0
    elif not topology.is_at_replica(world, leg, now) if inside else topology.is_internal(world, leg, now):
        _leave(leg, fates.INTERNAL, NO_LEG, now)
    else:
        _leave(leg, fates.LONE_ATTEMPT if inside else fates.REQUEST, NO_LEG, now)
        leg.service = endpoint.called_as or leg.service
        if not (inside and leg.reported):
            _show_attempt(world, leg, now)
        leg.attempts = leg.shown


@kernel
def _look(world: Any, at: int, step: int, now: int) -> None:
    leg = world.legs[at]
    if step == _ARRIVAL:
        _arrive(world, leg, now)
        if leg.ok and not leg.probe:
            topology.ask(world.endpoints[leg.at_server])
    elif leg.fate == WAITING:
        _try_to_pair(world, at, step, now)
        if leg.fate == WAITING and step >= _LAST and not _lingers(world, leg, step, now):
            _close(world, leg, now)
        if leg.fate == WAITING and (step >= _LAST or (step == _SECOND and leg.failed)):
            _report_early(world, leg, now)


@kernel
def _look_at_open(world: Any, leg: Sighting) -> None:
    """Before any request to its endpoint has ended, only a cluster tap or a silence speaks for a replica."""
    use_record(world.endpoints, leg.at_server, leg.time)
    endpoint = world.endpoints[leg.at_server]
    endpoint.outside_at = leg.time
    copied = is_recent(endpoint.direct_at, leg.time) and not leg.cluster
    likely = not leg.output if world.rules.one_sided else leg.cluster
    is_replica = leg.replica or endpoint.replica or (likely and not leg.other)
    leg.shown = is_replica and not (copied or endpoint.gateway_since != 0 or endpoint.virtual)
    leg.service = endpoint.called_as or leg.service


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
            _look_at_open(world, still_open[opened])
            opened += 1
        if now >= watermark_ns:
            break
        _look(world, cursors[step], step, now)
        cursors[step] += 1
    excess = -room
    for leg in legs[: cursors[_ARRIVAL]]:
        excess += leg.fate == WAITING
    closed = 0
    for leg in legs[: cursors[_ARRIVAL]]:
        if closed < excess and leg.fate == WAITING:
            _close(world, leg, watermark_ns)
            closed += 1
    return closed
