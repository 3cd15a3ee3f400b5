"""How well two legs fit: the log of how much likelier they are to be one request than to meet by chance.

Each sign adds a term. Delays have Cauchy's long tails, about the median and width that the gateway has
shown, and each term has a floor, so that one odd value cannot outweigh the rest.
"""

import math
from typing import Final

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.jit import kernel
from hoplens_streams.match.legs import Leg
from hoplens_streams.match.topology import Endpoint, Spread, is_tight, way_in_ms, way_out_ms

IMPOSSIBLE: Final = -100.0

_CHANCE_MS: Final = 1000.0
_FIRST_WIDTH_MS: Final = 5.0
_LEAST_WIDTH_MS: Final = 0.25
_CLOSING_MS: Final = 2.0
# The inner leg may end this much later, as when its last frame only closes the stream.
_OVERHANG_MS: Final = 20.0
_LATE, _EARLY, _CLOCK_MOVED = -2.0, -6.0, -4.0
_SAME_WRITE_MS: Final = 1.5
_ERROR_BYTES: Final = 2000


@kernel
def width_ms(spread: Spread) -> float:
    return max(spread.width, _LEAST_WIDTH_MS, _FIRST_WIDTH_MS / (1 + spread.count))


@kernel
def _gain(deviation: float, width: float, chance: float) -> float:
    return math.log(chance * width / (math.pi * (width * width + deviation * deviation)))


@kernel
def _delay_gain(deviation: float, width: float) -> float:
    return max(_gain(deviation, width, _CHANCE_MS), _LATE if deviation > 0 else _EARLY)


@kernel
def way_in_gain(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    deviation = way_in_ms(outer, inner) - gateway.way_in.middle
    if inner.request_bytes == 0 and deviation < 0:
        # A gateway may connect while the upload goes on.
        deviation = min(deviation + (outer.request_end - outer.start) / MILLISECOND, 0.0)
    return _delay_gain(deviation, width_ms(gateway.way_in))


@kernel
def _way_out_gain(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    usual, width = gateway.way_out.middle, width_ms(gateway.way_out)
    if is_tight(outer, inner):
        return _delay_gain(way_out_ms(outer, inner) - usual, width)
    if outer.multiplexed or inner.multiplexed:
        return 0.0
    # Either side may close first, and under TLS a hang-up can pass for a whole answer.
    nearest = math.inf
    for outer_time, inner_time in (
        (outer.finish, inner.finish),
        (outer.closed, inner.closed),
        (outer.end, inner.end),
    ):
        nearest = min(nearest, abs((outer_time - inner_time) / MILLISECOND - usual))
    width = width if inner.request_bytes == 0 else max(width, _CLOSING_MS)
    return max(_gain(nearest, width, _CHANCE_MS), 0.0 if outer.loose or inner.loose else _LATE)


@kernel
def _timing(gateway: Endpoint, outer: Leg, inner: Leg, clocks_differ: bool) -> float:
    excess = way_in_ms(outer, inner) + way_out_ms(outer, inner)
    loose = outer.loose or inner.loose
    if (is_tight(outer, inner) and excess < -_OVERHANG_MS) or (
        outer.tap == inner.tap and inner.start < outer.start
    ):
        return IMPOSSIBLE
    way_in = way_in_gain(gateway, outer, inner)
    # Of several failed attempts the last is wanted, and that need not have started at the usual time.
    way_in = way_in / 2 if inner.failed and not inner.output and not loose else way_in
    steady = way_in + _way_out_gain(gateway, outer, inner)
    if not clocks_differ:
        return steady
    by_durations = 0.0 if loose else _delay_gain(excess - gateway.excess.middle, 2 * width_ms(gateway.excess))
    return max(steady, by_durations + _CLOCK_MOVED)


@kernel
def _sizes(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    score = 0.0
    if inner.request_bytes > 0:
        growth, size = gateway.growth, max(outer.request_bytes, 400)
        width = max(growth.width, 3 + size / 1000, 150 / (1 + growth.count) ** 2)
        score = max(_gain(inner.request_bytes - outer.request_bytes - growth.middle, width, 0.7 * size), -3.0)
    if outer.multiplexed or inner.multiplexed:
        return score
    if inner.response_bytes == 0:
        return IMPOSSIBLE if outer.response_bytes > _ERROR_BYTES else score
    if is_tight(outer, inner):
        # Headers, framing and compression differ between the legs.
        score += max(1 - 2 * abs(math.log((outer.response_bytes + 300) / (inner.response_bytes + 300))), -3.0)
    return score


@kernel
def _agreement(outer: int, inner: int, unknown: int, same: float, different: float) -> float:
    return 0.0 if unknown in (outer, inner) else same if outer == inner else different


@kernel
def _texts(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    """A gateway may make up ids of its own, and all calls of an agent may share a trace."""
    return (
        _agreement(outer.request_id, inner.request_id, 0, 15.0, -8.0 if gateway.passes_ids else 0.0)
        + _agreement(outer.response_id, inner.response_id, 0, 15.0, 0.0)
        + _agreement(outer.trace_id, inner.trace_id, 0, 6.0, -4.0)
        + _agreement(outer.prompt_tokens, inner.prompt_tokens, -1, 3.0, -3.0)
        + _agreement(outer.output_tokens, inner.output_tokens, -1, 2.0, -3.0)
        + _agreement(outer.status, inner.status, -1, 0.0, -3.0)
        + (-3.0 if outer.probe != inner.probe and inner.request_bytes > 0 else 0.0)
        + (4.0 if inner.client == outer.host and outer.client != outer.host else 0.0)
    )


@kernel
def _rhythm(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    """Whether the inner leg's writes show again outside. TLS does not hide that.

    Tokens come at an even pace, so one hit makes the next likely, and a gateway may hold writes back. So
    this counts for little either way. Without the writes' times, the length of the stream stands in.
    """
    tight = is_tight(outer, inner)
    if outer.written < 3 or inner.written < 3:
        streams = tight and min(outer.stream_ms, inner.stream_ms) > _OVERHANG_MS
        return (
            max(_gain(outer.stream_ms - inner.stream_ms, _SAME_WRITE_MS, _CHANCE_MS), 0.0) if streams else 0.0
        )
    lag = way_out_ms(outer, inner) if tight else gateway.excess.middle - way_in_ms(outer, inner)
    reach = max(_SAME_WRITE_MS, gateway.way_out.width)
    last = (outer.writes[outer.written - 1] - outer.writes[0]) / MILLISECOND
    chance = min(2 * reach * (outer.written - 1) / max(last, reach), 0.8)
    hits = misses = place = 0
    for write in inner.writes[: inner.written]:
        due = (write - outer.writes[0]) / MILLISECOND + lag
        if due > last + reach:
            break
        while (
            place < outer.written - 1 and (outer.writes[place] - outer.writes[0]) / MILLISECOND < due - reach
        ):
            place += 1
        hit = abs((outer.writes[place] - outer.writes[0]) / MILLISECOND - due) <= reach
        hits, misses = hits + hit, misses + (not hit)
    return min(max(hits * math.log(0.8 / chance) + misses * math.log(0.2 / (1 - chance)), -1.0), 6.0)


@kernel
def fit(gateway: Endpoint, outer: Leg, inner: Leg, clocks_differ: bool, least: float) -> float:
    """A result under `least` may be too low."""
    score = _timing(gateway, outer, inner, clocks_differ) + _sizes(gateway, outer, inner)
    score += _texts(gateway, outer, inner)
    return score + _rhythm(gateway, outer, inner) if score + 6 >= least else score


@kernel
def lag_ms(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    """How much later than the inner tap the outer one saw a write, across their clocks. NaN if in doubt.

    It cannot be less than if the gateway had passed the request on at once.
    """
    way_in = way_in_ms(outer, inner)
    if is_tight(outer, inner):
        return max(min(gateway.way_out.middle, way_out_ms(outer, inner)), -way_in)
    if outer.tap != inner.tap and way_in_gain(gateway, outer, inner) <= _LATE:
        # A long hold and a clock that has moved look alike. Only the end can tell them apart.
        return gateway.way_out.middle if _way_out_gain(gateway, outer, inner) > 0 else math.nan
    return max(gateway.way_out.middle if gateway.way_out.count else -gateway.way_in.middle, -way_in)
