"""Round trips from the tap to each end: from a segment to its acknowledgement.

Receivers delay some acknowledgements by 40 ms or more, so the estimate is the least of several samples.
"""

from hoplens_collectors.packets.state.flow import TIMED_SEGMENTS, RoundTrip
from hoplens_schemas.jit import inlined, kernel

_ENOUGH_SAMPLES = 3


@kernel
def time_segment(trip: RoundTrip, end: int, time: int) -> None:
    if trip.waiting < TIMED_SEGMENTS:
        timed = trip.timed[trip.waiting]
        timed.end, timed.time = end, time
        trip.waiting += 1


@inlined
def take_sample(trip: RoundTrip, acked: int, time: int) -> None:
    covered = 0
    while covered < trip.waiting and trip.timed[covered].end <= acked:
        covered += 1
    if covered == 0:
        return
    sample = max(time - trip.timed[covered - 1].time, 1)
    trip.recent = sample if trip.samples == 0 else min(trip.recent, sample)
    trip.least = sample if trip.least == 0 else min(trip.least, sample)
    trip.samples += 1
    trip.waiting -= covered
    for index in range(trip.waiting):
        kept, moved = trip.timed[index], trip.timed[index + covered]
        kept.end, kept.time = moved.end, moved.time


@kernel
def estimate(trip: RoundTrip) -> int:
    """The current request's round trip. With few samples, a lower one from before is more likely right."""
    if trip.samples == 0:
        return trip.before
    return (
        trip.recent if trip.samples >= _ENOUGH_SAMPLES or trip.before == 0 else min(trip.recent, trip.before)
    )


@kernel
def restart(trip: RoundTrip) -> None:
    trip.before = estimate(trip)
    trip.samples = 0
