"""How well two legs fit: the log of how much likelier they are to be one request than to meet by chance.

Each sign adds a term. Delays have Cauchy's long tails, about the median and width that the gateway has
shown, and each term has a floor, so that one odd value cannot outweigh the rest.
"""

import math
from typing import Final

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.jit import kernel
from hoplens_streams.match.legs import MERGED, WRITES, Leg
from hoplens_streams.match.topology import (
    OVERHANG_MS,
    Endpoint,
    Spread,
    is_loose,
    is_overlapped,
    is_tight,
    log_size,
    way_in_ms,
    way_out_ms,
)

IMPOSSIBLE: Final = -100.0

_CHANCE_MS: Final = 1000.0
_FIRST_WIDTH_MS: Final = 5.0
_LEAST_WIDTH_MS: Final = 0.25
_CLOSING_MS: Final = 2.0
_LATE, _EARLY, _CLOCK_MOVED = -3.0, -6.0, -4.0
_STALL_MS, _STALLED_SHARE = 20.0, 0.1
"""Even a quick gateway now and then waits for a processor."""
_LEAST_SWELL_WIDTH: Final = 0.003
_TOO_SOON, _ODD_SIZE, _HALF = -3.0, -1.0, -1.0
_ENOUGH_PAIRS, _SIZES_KNOWN = 3, 32
_ANSWER_MS: Final = 2.0
_SAME_WRITE_MS: Final = 1.5
_HEADER_BYTES: Final = 100.0
_LONGEST_STALL_MS: Final = 100.0
_MOST_RHYTHM, _SHARED_RHYTHM = 6.0, 1.0
_ERROR_BYTES: Final = 2000


@kernel
def width_ms(spread: Spread) -> float:
    return max(spread.width, _LEAST_WIDTH_MS, _FIRST_WIDTH_MS / (1 + spread.count))


@kernel
def _gain(deviation: float, width: float, chance: float) -> float:
    return math.log(chance * width / (math.pi * (width * width + deviation * deviation)))


@kernel
def _delay_gain(deviation: float, width: float) -> float:
    stalled = max(_gain(deviation, _STALL_MS, _STALLED_SHARE * _CHANCE_MS), _LATE)
    return max(_gain(deviation, width, _CHANCE_MS), stalled if deviation > 0 else _EARLY)


@kernel
def way_in_gain(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    deviation = way_in_ms(outer, inner) - gateway.way_in.middle
    if inner.request_bytes == 0 and deviation < 0:
        # A gateway may connect while the upload goes on.
        deviation = min(deviation + (outer.request_end - outer.start) / MILLISECOND, 0.0)
    gain = _delay_gain(deviation, width_ms(gateway.way_in))
    # While no pair has shown that the clocks differ, a request cannot go on before it has come.
    in_step = gateway.way_in.count >= _ENOUGH_PAIRS and gateway.way_in.least > 0
    return gain + _TOO_SOON if in_step and inner.request_end < outer.start - MILLISECOND // 10 else gain


@kernel
def failure_shows(gateway: Endpoint, outer: Leg, inner: Leg) -> int:
    """1 if a multiplexed connection had a write just after an attempt failed, -1 if it had none, else 0."""
    due = inner.finish - inner.request_end + outer.request_end
    reach = int(MILLISECOND * (max(way_in_ms(outer, inner) - gateway.way_in.middle, 0) + _ANSWER_MS))
    for write in outer.writes[: outer.written]:
        if due - MILLISECOND <= write <= due + reach + gateway.excess.middle * MILLISECOND:
            return 1
    return -1 if outer.closed > due + 2 * reach and outer.written < WRITES else 0


@kernel
def _way_out_gain(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    usual, width = gateway.way_out.middle, width_ms(gateway.way_out)
    if is_tight(outer, inner):
        return _delay_gain(way_out_ms(outer, inner) - usual, width)
    if is_overlapped(outer, inner):
        passed = failure_shows(gateway, outer, inner) if inner.failed and inner.retriable else 0
        return 2.0 if passed > 0 else _LATE * (passed < 0)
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
    loose = is_loose(outer, inner)
    if (is_tight(outer, inner) and excess < -OVERHANG_MS) or (
        outer.tap == inner.tap and inner.start < outer.start
    ):
        return IMPOSSIBLE
    way_in = way_in_gain(gateway, outer, inner)
    # Of several failed attempts the last is wanted, and that need not have started at the usual time.
    way_in = way_in / 2 if inner.retriable and not loose else way_in
    # With no end to go by, a long hold leaves only the size.
    way_in = way_in - 1 if loose and way_in <= _LATE else way_in
    steady = way_in + _way_out_gain(gateway, outer, inner)
    if not clocks_differ:
        return steady
    by_durations = _delay_gain(excess - gateway.excess.middle, 2 * width_ms(gateway.excess))
    if gateway.excess.count < 2 * _ENOUGH_PAIRS:
        # The first pairs may be wrong ones, made before the right legs had come from a clock that is ahead.
        by_durations = max(by_durations, _delay_gain(excess, _FIRST_WIDTH_MS))
    return max(steady, (0.0 if loose else by_durations) + _CLOCK_MOVED)


@kernel
def _varied(gateway: Endpoint) -> float:
    """From 0 to 1. Where requests are all alike, as in a load test, equal sizes and counts say nothing."""
    return min(gateway.variety / _HEADER_BYTES, 1.0)


@kernel
def _from_recurring(gateway: Endpoint, added: int) -> float:
    """How far a growth is from one that the gateway has lately shown twice."""
    least = math.inf
    for spread in (gateway.growth, gateway.odd_growth):
        nearest = math.inf
        for sample in spread.samples[: spread.count]:
            distance = abs(added - sample)
            least, nearest = min(least, max(nearest, distance)), min(nearest, distance)
    return least


@kernel
def _growth_gain(gateway: Endpoint, outer_bytes: int, inner_bytes: int) -> float:
    """Gateways add much the same to each request. Header compression and clients make for exceptions."""
    growth, added, chance = gateway.growth, inner_bytes - outer_bytes, 0.7 * max(outer_bytes, 400)
    gain = _gain(added - growth.middle, max(growth.width, _HEADER_BYTES), chance)
    if growth.count:
        width = max(growth.width, 3 + chance / 700)
        usual = _gain(added - growth.middle, width, chance)
        gain += _ODD_SIZE * (growth.count >= _SIZES_KNOWN)
        gain = max(
            gain, usual, _gain(min(_from_recurring(gateway, added), chance), width, chance) + _ODD_SIZE
        )
    return min(max(gain, -3.0), math.log(1 + gateway.variety / 3))


@kernel
def _sizes(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    score = 0.0
    if inner.request_bytes > 0:
        score = _growth_gain(gateway, outer.request_bytes, inner.request_bytes)
    if is_overlapped(outer, inner):
        return score
    if inner.response_bytes == 0:
        return IMPOSSIBLE if outer.response_bytes > _ERROR_BYTES else score + outer.ok * _EARLY
    if is_tight(outer, inner):
        # Headers, framing and compression differ between the legs.
        deviation = log_size(outer) - log_size(inner) - gateway.swell.middle
        width = max(gateway.swell.width, _LEAST_SWELL_WIDTH)
        closely = _gain(deviation, width, width + 2 * gateway.answer_variety)
        score += max(closely, _varied(gateway) - 2 * abs(deviation), -3.0)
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
        + _agreement(outer.prompt_tokens, inner.prompt_tokens, -1, 3 * _varied(gateway), -3.0)
        + _agreement(outer.output_tokens, inner.output_tokens, -1, 2 * _varied(gateway), -3.0)
        + _agreement(outer.status, inner.status, -1, 2.5 * (outer.status >= 400), -3.0)
        + (-3.0 if outer.probe != inner.probe and inner.request_bytes > 0 else 0.0)
        + (4.0 if inner.client == outer.host and outer.client != outer.host else 0.0)
    )


@kernel
def rhythm(gateway: Endpoint, outer: Leg, inner: Leg) -> float:
    """Whether the inner leg's writes show again outside. TLS does not hide that.

    Tokens come at an even pace, so one hit makes the next likely, and the gain is capped. A miss costs
    little at a gateway that holds writes back. Without the writes' times, the stream's length stands in.
    """
    tight = is_tight(outer, inner)
    worst = -1 - max(gateway.rhythm, 0.0) if tight else -1.0
    if outer.written < 3 or inner.written < 3:
        streams = tight and min(outer.stream_ms, inner.stream_ms) > OVERHANG_MS
        alike = _gain(outer.stream_ms - inner.stream_ms, _SAME_WRITE_MS, _CHANCE_MS)
        return max(alike, worst) if streams else 0.0
    # The lag by this pair's own ends allows for a clock that has moved, and the usual one for a late end.
    own = way_out_ms(outer, inner) if tight else gateway.excess.middle - way_in_ms(outer, inner)
    usual = gateway.way_out.middle if gateway.way_out.count else -way_in_ms(outer, inner)
    reach = max(_SAME_WRITE_MS, gateway.way_out.width)
    gain = _same_writes(outer, inner, own, reach)
    if gain < _MOST_RHYTHM and abs(own - usual) > reach / 2 and abs(own - usual) < _LONGEST_STALL_MS:
        gain = max(gain, _same_writes(outer, inner, usual, reach))
    if is_overlapped(outer, inner):
        # The writes on a shared connection show only that the request was one of those on it.
        return min(max(gain, 0.0), _SHARED_RHYTHM)
    return min(max(gain, worst), _MOST_RHYTHM)


@kernel
def _same_writes(outer: Leg, inner: Leg, lag: float, reach: float) -> float:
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
    return hits * math.log(0.8 / chance) + misses * math.log(0.2 / (1 - chance))


@kernel
def fit(gateway: Endpoint, outer: Leg, inner: Leg, clocks_differ: bool, least: float) -> float:
    """A result under `least` may be too low."""
    score = _timing(gateway, outer, inner, clocks_differ) + _sizes(gateway, outer, inner)
    score += _texts(gateway, outer, inner) + _HALF * (outer.part > MERGED)
    return score + rhythm(gateway, outer, inner) if score + _MOST_RHYTHM >= least else score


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
