"""What the packet collector shows at /metrics, besides what every publisher does."""

from functools import cache

from prometheus_client import Counter

from hoplens_collectors.packets.frames import Frames

_FRAMES = Counter("hoplens_collector_frames_in", "Frames that were read", ["tap"])
_DROPPED = Counter("hoplens_collector_dropped_frames", "Frames that the capture itself lost", ["tap"])


@cache
def _counters(tap: str) -> tuple[Counter, Counter]:
    return _FRAMES.labels(tap), _DROPPED.labels(tap)


def count_frames(tap: str, frames: Frames) -> Frames:
    read, dropped = _counters(tap)
    read.inc(len(frames.index))
    if frames.dropped:
        dropped.inc(frames.dropped)
    return frames
