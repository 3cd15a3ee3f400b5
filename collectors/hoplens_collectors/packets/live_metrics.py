"""What the packet collector shows at /metrics, besides what every publisher does."""

from prometheus_client import Counter

from hoplens_collectors.packets.frames import Frames

_FRAMES = Counter("hoplens_collector_frames_in", "Frames that were read", ["tap"])
_DROPPED = Counter("hoplens_collector_dropped_frames", "Frames that the capture itself lost", ["tap"])


def count_frames(tap: str, frames: Frames) -> Frames:
    _FRAMES.labels(tap).inc(len(frames.index))
    _DROPPED.labels(tap).inc(frames.dropped or 0)
    return frames
