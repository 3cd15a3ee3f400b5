"""Finds the attempts that came before a request's last."""

from typing import Any, Final

import numpy as np

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.jit import kernel
from hoplens_streams.match.evidence import way_in_gain, width_ms
from hoplens_streams.match.legs import RETRIED, Leg
from hoplens_streams.match.lone import leave
from hoplens_streams.match.search import BY_START, FAILED_BY_START, may_precede, waits
from hoplens_streams.match.topology import note_failure_passed

_MOST_LOOKED_AT: Final = 64
_NEIGHBOURS: Final = 4
_USUAL_START: Final = 2.0
_NEAR_NS: Final = 10 * MILLISECOND


@kernel
def _fits_a_rival(world: Any, outer: Leg, leg: Leg, now: int) -> bool:
    """Whether another request, which may itself have failed, started at a likelier time for this leg.

    Until the gateway has been seen to retry, a time that is about as likely is enough.
    """
    gateway, keys = world.endpoints[outer.at_server], world.keys[BY_START]
    centre = leg.request_end - int(gateway.way_in.middle * MILLISECOND)
    middle, reach = int(np.searchsorted(keys, centre)), abs(outer.request_end - centre)
    to_beat = max(way_in_gain(gateway, outer, leg), _USUAL_START)
    if gateway.passes_failures >= 0:
        to_beat, reach = min(to_beat - _USUAL_START, _USUAL_START), reach + _NEAR_NS
    for step in (1, -1):
        place, looked = middle if step > 0 else middle - 1, 0
        while 0 <= place < len(keys) and looked < _NEIGHBOURS and abs(keys[place] - centre) <= reach:
            rival, place = world.legs[world.order[BY_START, place]], place + step
            if waits(outer, rival, now) and rival.server == outer.server and not rival.ok:
                looked += 1
                if way_in_gain(gateway, rival, leg) > to_beat:
                    return True
    return False


@kernel
def _came_before(world: Any, outer: Leg, earlier: Leg, later: Leg, now: int) -> bool:
    """A try that was sent shows the request's id or size. Of one that got no connection only times tell."""
    gateway = world.endpoints[outer.at_server]
    if not may_precede(earlier, later):
        return False
    if earlier.request_bytes > 0 and later.request_bytes > 0:
        return earlier.request_id == later.request_id or not gateway.passes_ids
    first_try = way_in_gain(gateway, outer, earlier) > max(way_in_gain(gateway, outer, later), _USUAL_START)
    at_once = (later.start - earlier.finish) / MILLISECOND <= 1 + 3 * width_ms(gateway.way_in)
    return (first_try or at_once) and not _fits_a_rival(world, outer, earlier, now)


@kernel
def claim_retries(world: Any, request: int, outer: Leg, last: Leg, lag_ms: float, now: int) -> None:
    """Give a request the failed legs that lie between its own start and that of its last attempt."""
    head, keys, later = world.legs[request], world.keys[FAILED_BY_START], last
    earliest, looked = outer.start - int(lag_ms * MILLISECOND) - MILLISECOND // 10, 0
    for place in range(int(np.searchsorted(keys, last.start)) - 1, -1, -1):
        at = world.order[FAILED_BY_START, place]
        leg = world.legs[at]
        if keys[place] < earliest or looked == _MOST_LOOKED_AT:
            break
        if not waits(outer, leg, now):
            continue
        looked += 1
        if _came_before(world, outer, leg, later, now):
            # A connection that is never answered is reported long before the gateway gives up on it.
            head.retry_ns += (later.start if leg.request_bytes == 0 else leg.finish) - leg.start
            head.attempts += 1
            leave(world, at, RETRIED, request, now)
            leg.shown, leg.shown_at, leg.service, later = True, now, last.service, leg
            note_failure_passed(world.endpoints[outer.at_server], False)
