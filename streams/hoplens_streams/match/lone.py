"""What becomes of a leg that has found no partner."""

from typing import Any, Final

from hoplens_schemas.clock import SECOND
from hoplens_schemas.jit import kernel
from hoplens_streams.match import legs as fates
from hoplens_streams.match import topology
from hoplens_streams.match.legs import NO_LEG, Leg, Sighting
from hoplens_streams.match.memory import only_name, use_record
from hoplens_streams.match.merged import settle
from hoplens_streams.match.outcome import CLIENT_ERROR, SERVER_ERROR, UNKNOWN
from hoplens_streams.match.topology import ERROR_SIZES, Endpoint, is_recent
from hoplens_streams.match.usual import SAME_BYTES

ARRIVAL, FIRST, SECOND_LOOK, LAST, AFTER_CHAIN, AFTER_LINGERING = range(6)
"""The times at which a leg is looked at."""
_LEAST_STREAK: Final = 8
_TROUBLE_NS: Final = 60 * SECOND


@kernel
def note_failure(world: Any, leg: Leg, now: int) -> None:
    endpoint, sender = world.endpoints[leg.at_server], topology.gateway_of(world, leg, now)
    if sender != len(world.endpoints) - 1:
        world.endpoints[sender].failed_at = now
    if leg.brief:
        slot = 0
        for other in range(ERROR_SIZES):
            if endpoint.error_sizes[other] == leg.response_bytes:
                slot = other
                break
            slot = other if endpoint.error_times[other] < endpoint.error_times[slot] else slot
        endpoint.error_sizes[slot], endpoint.error_times[slot] = leg.response_bytes, now


@kernel
def has_surged(world: Any, leg: Leg, now: int) -> bool:
    """The first errors of an outage come before anything shows that it is one. They are judged later."""
    endpoint, surged = world.endpoints[leg.at_server], False
    for slot in range(ERROR_SIZES):
        same = abs(endpoint.error_sizes[slot] - leg.response_bytes) <= SAME_BYTES
        surged |= leg.brief and same and now - endpoint.error_times[slot] < _TROUBLE_NS
    return surged


@kernel
def _verdict(world: Any, leg: Leg, now: int) -> int:
    """An odd request that a working gateway turns away by itself is taken for the client's mistake."""
    endpoint = world.endpoints[leg.at_server]
    if has_surged(world, leg, now):
        return SERVER_ERROR
    works = endpoint.gateway_since != 0 and endpoint.found >= max(0.8 * endpoint.asked, 1)
    return CLIENT_ERROR if leg.brief and works and now - endpoint.failed_at > _TROUBLE_NS else UNKNOWN


@kernel
def leave(world: Any, at: int, fate: int, partner: int, now: int) -> None:
    settle(world.legs, at)
    leg = world.legs[at]
    leg.fate, leg.partner, leg.left_at = fate, partner, now


@kernel
def _is_no_replica(endpoint: Endpoint, leg: Leg) -> bool:
    return endpoint.gateway_since != 0 or endpoint.virtual or leg.virtual


@kernel
def show_attempt(world: Any, leg: Leg, now: int) -> None:
    endpoint = world.endpoints[leg.at_server]
    leg.at_gateway = _is_no_replica(endpoint, leg)
    if not (leg.probe or leg.at_gateway):
        leg.shown, leg.shown_at = True, now
        endpoint.replica |= leg.output


@kernel
def report_early(world: Any, leg: Leg, now: int) -> None:
    """Detection must not wait for the end of a retry."""
    endpoint = world.endpoints[leg.at_server]
    inside = topology.is_inside(world, leg, now)
    known = topology.is_at_replica(world, leg, now) if inside else endpoint.replica or leg.replica
    known = known and not topology.is_check(world, leg, inside, now)
    if known and not (leg.reported or leg.probe or _is_no_replica(endpoint, leg)):
        leg.reported, leg.early_at, leg.early_service = True, now, endpoint.called_as or leg.service


@kernel
def lingers(world: Any, leg: Leg, step: int, now: int) -> bool:
    """Whether its partner may be reported much later."""
    endpoint = world.endpoints[leg.at_server]
    behind = is_recent(endpoint.behind_at, now)
    if step == AFTER_LINGERING or leg.probe:
        return False
    if endpoint.gateway_since != 0:
        pairs = endpoint.found > 0 and (leg.multiplexed or leg.left or (leg.unmarked and leg.ok))
        return pairs or (behind and step < AFTER_CHAIN)
    if not topology.is_inside(world, leg, now):
        return False
    relayed = is_recent(world.endpoints[topology.gateway_of(world, leg, now)].behind_at, now)
    return leg.multiplexed or leg.retriable or (relayed and step < AFTER_CHAIN)


@kernel
def close(world: Any, at: int, now: int) -> None:
    leg = world.legs[at]
    endpoint = world.endpoints[leg.at_server]
    inside = topology.is_inside(world, leg, now) and not leg.probe
    leg.verdict = _verdict(world, leg, now)
    if topology.is_check(world, leg, inside, now) and not leg.reported:
        leave(world, at, fates.INTERNAL, NO_LEG, now)
    elif _is_no_replica(endpoint, leg):
        relayed = inside and is_recent(endpoint.behind_at, now)
        leave(world, at, fates.RELAYED if relayed else fates.REQUEST, NO_LEG, now)
        leg.at_gateway = True
        leg.service = only_name(endpoint.service) or leg.service
        leg.model = only_name(endpoint.model) if endpoint.model.streak >= _LEAST_STREAK else 0
    elif not topology.is_at_replica(world, leg, now) if inside else topology.is_internal(world, leg, now):
        leave(world, at, fates.INTERNAL, NO_LEG, now)
    else:
        leave(world, at, fates.LONE_ATTEMPT if inside else fates.REQUEST, NO_LEG, now)
        leg.service = endpoint.called_as or leg.service
        if not (inside and leg.reported):
            show_attempt(world, leg, now)
        leg.attempts = leg.shown


@kernel
def look_at_open(world: Any, leg: Sighting) -> None:
    """Before any request to its endpoint has ended, only a cluster tap or a silence speaks for a replica."""
    use_record(world.endpoints, leg.at_server, leg.time)
    endpoint = world.endpoints[leg.at_server]
    endpoint.outside_at = leg.time
    copied = is_recent(endpoint.direct_at, leg.time) and not leg.cluster
    likely = not leg.output if world.rules.one_sided else leg.cluster
    is_replica = leg.replica or endpoint.replica or (likely and not (leg.other or leg.opaque))
    leg.shown = is_replica and not (copied or endpoint.gateway_since != 0 or endpoint.virtual)
    leg.service = endpoint.called_as or leg.service
