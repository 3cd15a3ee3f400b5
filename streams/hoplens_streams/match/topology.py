"""What the traffic has shown of gateways, of the addresses that they connect from, and of replicas."""

import math
from typing import Annotated, Any, Final, NamedTuple

import numpy as np

from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.jit import kernel
from hoplens_schemas.structs import Struct
from hoplens_streams.match.legs import Leg
from hoplens_streams.match.memory import Learned, Only

OVERHANG_MS: Final = 20.0
"""The inner leg may end this much later, as when its last frame only closes the stream."""
ERROR_SIZES: Final = 4
STEP: Final = 1 / 8
_SAMPLES: Final = 11
_RECENT_NS: Final = 3600 * SECOND
_OUTSIDE_NS: Final = 300 * SECOND
_MOST_FAILURES: Final = 6
_ODD_BYTES: Final = 16
_HOPELESS, _SAMPLED, _BUSY_PER_S = 256, 32, 100
_VOTES: Final = 3
_MOST_ASKED: Final = 64


class Spread(Struct):
    """The latest values of something, with their median, twice their median deviation, and their least."""

    samples: Annotated[list[float], _SAMPLES]
    count: int
    middle: float
    width: float
    least: float


class Endpoint(Learned):
    gateway_since: int
    """0 unless it is a proxy."""
    virtual: bool
    replica: bool
    direct_at: int
    behind_at: int
    """When a gateway last passed it a request."""
    outside_at: int
    """When it last got a request."""
    asked: float
    found: float
    """Of the requests that were asked about, those that had a leg inside. Both are halved now and then."""
    unpaired: int
    """Rises with each of its legs, and falls by much more with each pair."""
    caller: int
    """The client of the last such leg."""
    passes_ids: bool
    passes_failures: int
    """Above 0 if it has lately passed failed attempts on to the client, below if it has retried them."""
    way_in: Spread
    way_out: Spread
    """Milliseconds from one tap to the other. They include the clocks' offset, which their sum does not."""
    offset_sought_at: int
    excess: Spread
    growth: Spread
    odd_growth: Spread
    """The bytes that it adds to most requests, and to the others, such as the first on a connection."""
    last_bytes: int
    variety: float
    """By how many bytes one request differs from the next, as a running mean."""
    swell: Spread
    """The log of the factor by which it enlarges an answer."""
    last_answer: float
    answer_variety: float
    """As above, for the logs of the answers' sizes."""
    rhythm: float
    """How well its writes follow its replicas', as a running mean."""
    service: Only
    model: Only
    failed_at: int
    """When one of its attempts last failed."""
    error_sizes: Annotated[list[int], ERROR_SIZES]
    error_times: Annotated[list[int], ERROR_SIZES]
    """The sizes of the brief answers that have surged, and when they last did."""
    called_as: int
    """For a replica, the service of its last request."""


class Host(Learned):
    """An address, the name of a gateway, or a group of legs that may pair with each other."""

    inside_at: int
    """When it last passed on a request, for the endpoint `gateway` and to `port`."""
    gateway: int
    port: int
    relays_at: int
    """The same, for a request to this very address."""
    replica_at: int
    probed_at: int
    called_at: int
    """When it last sent a probe, and a request since its first probe."""
    outside_at: int
    crowd: float
    """About how many legs the group got in the second before it was last seen."""


class Rules(NamedTuple):
    skew_ns: int
    one_tap: bool
    one_sided: bool
    two_sided: bool
    """Neither holds if the site names no taps."""


class World(NamedTuple):
    legs: Any
    keys: Any
    order: Any
    """Each index is a row of sorted `keys`, and a row of `order` with the legs that have them."""
    endpoints: Any
    hosts: Any
    rules: Rules


@kernel
def _median(values: Any, count: int, middle: float, of_deviations: bool) -> float:
    """The lower one. Compiled code cannot allocate, so it counts instead of sorting."""
    best = math.inf
    for candidate in values[:count]:
        value, level = abs(candidate - middle) if of_deviations else candidate, 0
        for other in values[:count]:
            level += (abs(other - middle) if of_deviations else other) <= value
        best = min(best, value) if 2 * level >= count else best
    return best


@kernel
def note_value(spread: Spread, value: float) -> None:
    spread.samples[spread.count % _SAMPLES] = value
    spread.count += 1
    # Once it is full, every other sample is often enough.
    if spread.count <= _SAMPLES or spread.count % 2 == 0:
        count = min(spread.count, _SAMPLES)
        spread.middle = _median(spread.samples, count, 0.0, False)
        spread.width = 2 * _median(spread.samples, count, spread.middle, True)
    spread.least = value
    for sample in spread.samples[: min(spread.count, _SAMPLES)]:
        spread.least = min(spread.least, sample)


@kernel
def is_recent(time: int, now: int) -> bool:
    return time != 0 and now - time < _RECENT_NS


@kernel
def way_in_ms(outer: Leg, inner: Leg) -> float:
    return (inner.request_end - outer.request_end) / MILLISECOND


@kernel
def way_out_ms(outer: Leg, inner: Leg) -> float:
    return (outer.finish - inner.finish) / MILLISECOND


@kernel
def log_size(leg: Leg) -> float:
    """Of its answer, padded so that the headers of a small one count for less."""
    return math.log(leg.response_bytes + 300)


@kernel
def is_overlapped(outer: Leg, inner: Leg) -> bool:
    """Whether the answer on one leg cannot be told from others on its connection."""
    outlasted = way_in_ms(outer, inner) + way_out_ms(outer, inner) < -OVERHANG_MS
    return outer.multiplexed or inner.multiplexed or (outer.unmarked and outlasted)


@kernel
def is_loose(outer: Leg, inner: Leg) -> bool:
    return outer.loose or inner.loose or is_overlapped(outer, inner)


@kernel
def is_tight(outer: Leg, inner: Leg) -> bool:
    """Whether both ended with the same last byte."""
    return not (outer.broken or inner.broken or is_loose(outer, inner))


@kernel
def may_be_retried(outer: Leg, inner: Leg) -> bool:
    """Whether an attempt failed, and the request does not show if that was its end."""
    return outer.multiplexed and inner.failed and inner.retriable


@kernel
def note_arrival(world: Any, leg: Leg, now: int) -> None:
    group, endpoint = world.hosts[leg.at_group], world.endpoints[leg.at_server]
    group.crowd, group.seen = 1 + group.crowd * math.exp((group.seen - now) / SECOND), now
    endpoint.outside_at, endpoint.unpaired = now, min(endpoint.unpaired + 1, 2 * _HOPELESS)


@kernel
def note_pair(world: Any, outer: Leg, inner: Leg) -> None:
    for endpoint in (world.endpoints[outer.at_server], world.endpoints[inner.at_server]):
        endpoint.unpaired = max(endpoint.unpaired - 4 * _SAMPLED, 0)


@kernel
def is_worth_a_search(world: Any, leg: Leg) -> bool:
    """At a busy tap, a sample is enough for an endpoint whose legs have long had no partners."""
    endpoint = world.endpoints[leg.at_server]
    hopeless = endpoint.unpaired > _HOPELESS and endpoint.gateway_since == 0
    return not hopeless or world.hosts[leg.at_group].crowd < _BUSY_PER_S or leg.order % _SAMPLED == 0


@kernel
def note_request(endpoint: Endpoint, leg: Leg) -> None:
    change = abs(leg.request_bytes - endpoint.last_bytes)
    endpoint.variety += (change - endpoint.variety) * (STEP if endpoint.last_bytes else 1.0)
    endpoint.last_bytes = leg.request_bytes
    if not (leg.ok or leg.multiplexed):
        return
    if endpoint.asked >= _MOST_ASKED:
        endpoint.asked, endpoint.found = endpoint.asked / 2, endpoint.found / 2
    endpoint.asked += 1


@kernel
def vote(endpoint: Endpoint, outer: Leg, inner: Leg, sure: bool, now: int) -> None:
    """Count a pair toward the endpoint being a gateway.

    Among the requests of a busy tap some lie within others by chance. So one pair is enough only if it
    fits closely and something else speaks for it. Otherwise most of the endpoint's requests need one.
    """
    across = inner.cluster and not outer.cluster
    same_id = outer.request_id != 0 and outer.request_id == inner.request_id
    relayed = inner.client == outer.host and outer.client != outer.host
    backed = across or same_id or relayed
    endpoint.found += backed or endpoint.caller in (0, inner.client)
    endpoint.caller = inner.client
    enough = endpoint.found >= (1 if backed and sure else _VOTES)
    share = 0.6 if not backed else 0.3 if is_loose(outer, inner) else 0.1
    if endpoint.gateway_since == 0 and enough and endpoint.found >= share * endpoint.asked:
        endpoint.gateway_since = now


@kernel
def note_failure_passed(endpoint: Endpoint, passed: bool) -> None:
    """On a busy connection a write may follow a failure by chance, so that counts for less."""
    count = endpoint.passes_failures + (1 if passed else -2)
    endpoint.passes_failures = min(max(count, -_MOST_FAILURES), _MOST_FAILURES)


@kernel
def learn_delays(endpoint: Endpoint, outer: Leg, inner: Leg) -> None:
    if inner.response_bytes == 0 or inner.probe:
        return
    note_value(endpoint.way_in, way_in_ms(outer, inner))
    growth = float(inner.request_bytes - outer.request_bytes)
    note_value(endpoint.growth, growth)
    if abs(growth - endpoint.growth.middle) > _ODD_BYTES + 2 * endpoint.growth.width:
        note_value(endpoint.odd_growth, growth)
    if is_tight(outer, inner):
        note_value(endpoint.way_out, way_out_ms(outer, inner))
        note_value(endpoint.excess, way_in_ms(outer, inner) + way_out_ms(outer, inner))
        note_value(endpoint.swell, log_size(outer) - log_size(inner))
        change = abs(log_size(outer) - endpoint.last_answer) if endpoint.last_answer else 0.0
        endpoint.answer_variety += (change - endpoint.answer_variety) * max(STEP, 1 / endpoint.swell.count)
        endpoint.last_answer = log_size(outer)
    if outer.request_id != 0 and inner.request_id != 0:
        endpoint.passes_ids = outer.request_id == inner.request_id


@kernel
def learn_sides(world: Any, outer: Leg, inner: Leg, now: int) -> None:
    caller, server = world.hosts[inner.at_client], world.endpoints[inner.at_server]
    caller.seen = caller.inside_at = server.behind_at = now
    caller.gateway = outer.server
    caller.port = caller.port if inner.probe else inner.port
    caller.relays_at = now if inner.client == outer.host else caller.relays_at


@kernel
def gateway_of(world: Any, leg: Leg, now: int) -> int:
    """The place of the endpoint that the leg's client passes requests on for, else of the blank one."""
    caller, blank = world.hosts[leg.at_client], len(world.endpoints) - 1
    if not is_recent(caller.inside_at, now):
        return blank
    place = int(np.searchsorted(world.endpoints.key, caller.gateway))
    return place if world.endpoints[place].key == caller.gateway else blank


@kernel
def is_inside(world: Any, leg: Leg, now: int) -> bool:
    """Whether a gateway sent it whose clients' side a tap sees too. Otherwise it stands for its request."""
    outside_at: int = world.endpoints[gateway_of(world, leg, now)].outside_at
    if leg.sent_by_gateway:
        outside_at = max(outside_at, world.hosts[leg.at_door].outside_at)
    # An idle gateway still checks its replicas, and a refused check looks like any other refusal.
    return is_recent(outside_at, now) and (leg.time - outside_at < _OUTSIDE_NS or not leg.output)


@kernel
def is_at_replica(world: Any, leg: Leg, now: int) -> bool:
    """For a leg from a gateway, which also calls databases and the like."""
    endpoint = world.endpoints[leg.at_server]
    if endpoint.gateway_since != 0 or (leg.opaque and not leg.replica):
        return False
    usual_port = (
        is_recent(world.hosts[leg.at_client].inside_at, now) and leg.port == world.hosts[leg.at_client].port
    )
    return leg.replica or endpoint.replica or leg.inference or (usual_port and not leg.other)


@kernel
def note_client(world: Any, leg: Leg, now: int) -> None:
    client = world.hosts[leg.at_client]
    if leg.probe:
        client.seen = client.probed_at = now
    elif leg.request_bytes > 0 and is_recent(client.probed_at, now):
        client.seen = client.called_at = now


@kernel
def is_check(world: Any, leg: Leg, inside: bool, now: int) -> bool:
    """Whether it got no connection, and is a health check, a scrape or a scan for all that shows.

    A gateway's real attempts are told from those by the requests that they belong to.
    """
    if leg.request_bytes > 0:
        return False
    endpoint, client = world.endpoints[leg.at_server], world.hosts[leg.at_client]
    if inside:
        return leg.unready or not endpoint.replica
    prober = is_recent(client.probed_at, now) and not is_recent(client.called_at, now)
    serves = endpoint.replica or endpoint.gateway_since != 0 or endpoint.virtual or leg.direct
    return leg.unready or prober or not (serves or leg.named or leg.replica or leg.virtual)


@kernel
def is_internal(world: Any, leg: Leg, now: int) -> bool:
    """For a leg that no gateway sent: whether it is the cluster's own traffic."""
    if leg.inference or leg.replica or leg.direct or world.endpoints[leg.at_server].replica:
        return False
    client, host = world.hosts[leg.at_client], world.hosts[leg.at_host]
    from_replica = is_recent(client.replica_at, now) and leg.client != leg.host
    within = is_recent(host.replica_at, now) or is_recent(host.inside_at, now)
    return leg.other or (from_replica and not leg.named) or (leg.opaque and within)
