"""Finds the offset between two taps' clocks where no single pair of legs can show it.

A multiplexed request under TLS shows only its start and size, so it pairs only once the offset is known. But
the starts of several such requests form a pattern, which the legs inside the gateway repeat.
"""

from typing import Any, Final

import numpy as np

from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.jit import kernel
from hoplens_streams.match.legs import MERGED, Leg
from hoplens_streams.match.search import BY_START, waits
from hoplens_streams.match.topology import note_value

_BUSY_PER_S, _EVERY_NS = 50, SECOND // 4
_SAME_NS: Final = 3 * MILLISECOND // 2
_PATTERN, _CANDIDATES = 8, 64
"""Legs that are looked at in each direction."""
_LEAST_HITS: Final = 4
_LEAST_CHANGE_MS: Final = 10.0
"""Single pairs follow a smaller change, and a busy gateway's own delay varies by as much."""


@kernel
def _is_inside(leg: Leg, other: Leg, now: int) -> bool:
    """NAT keeps sequence numbers, and is no gateway."""
    return other.cluster and other.server != leg.server and other.seq != leg.seq and waits(leg, other, now)


@kernel
def _has_inside_leg(world: Any, leg: Leg, due: int, now: int) -> bool:
    keys = world.keys[BY_START]
    for place in range(int(np.searchsorted(keys, due - _SAME_NS)), len(keys)):
        if keys[place] > due + _SAME_NS:
            break
        if _is_inside(leg, world.legs[world.order[BY_START, place]], now):
            return True
    return False


@kernel
def _hits(world: Any, leg: Leg, offset_ns: int, now: int) -> int:
    """How many of the nearest requests to this leg's gateway have an inside leg at this offset."""
    keys, hits = world.keys[BY_START], 0
    for step in (1, -1):
        place, looked, last = int(np.searchsorted(keys, leg.request_end)), 0, leg.request_end
        while 0 <= place < len(keys) and looked < _PATTERN and abs(keys[place] - last) < world.rules.skew_ns:
            other, place = world.legs[world.order[BY_START, place]], place + step
            apart = abs(other.request_end - last) > 2 * _SAME_NS
            if apart and other.server == leg.server and other.part <= MERGED and waits(leg, other, now):
                looked, last = looked + 1, other.request_end
                hits += _has_inside_leg(world, other, last + offset_ns, now)
    return hits


@kernel
def learn_offset(world: Any, leg: Leg, now: int) -> None:
    """If one offset clearly fits the waiting legs best, it becomes the gateway's usual way in."""
    gateway, keys = world.endpoints[leg.at_server], world.keys[BY_START]
    if world.hosts[leg.at_group].crowd > _BUSY_PER_S and now - gateway.offset_sought_at < _EVERY_NS:
        return
    gateway.offset_sought_at = now
    best_ns = best = runner_up = 0
    middle = int(np.searchsorted(keys, leg.request_end))
    for step in (1, -1):
        place, looked = middle if step > 0 else middle - 1, 0
        while 0 <= place < len(keys) and looked < _CANDIDATES:
            other, offset_ns = world.legs[world.order[BY_START, place]], keys[place] - leg.request_end
            if abs(offset_ns) > world.rules.skew_ns:
                break
            place += step
            if _is_inside(leg, other, now):
                looked, hits = looked + 1, _hits(world, leg, offset_ns, now)
                if abs(offset_ns - best_ns) > 2 * _SAME_NS:
                    runner_up = max(runner_up, min(hits, best))
                if hits > best:
                    best_ns, best = offset_ns, hits
    best_ms, usual = best_ns / MILLISECOND, gateway.way_in
    if best >= max(_LEAST_HITS, 2 * runner_up + 1) and abs(best_ms - usual.middle) > _LEAST_CHANGE_MS:
        gateway.gateway_since = gateway.gateway_since or now
        # The old way out would turn a step of the clock into the gateway's time.
        usual.count, gateway.way_out.count, gateway.way_out.middle = 0, 0, -best_ms
        for _ in range(best + 1):
            note_value(usual, best_ms)
