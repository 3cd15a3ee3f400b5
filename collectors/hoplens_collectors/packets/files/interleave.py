"""Reads one tap's files as one stream in order of time.

Rotated files follow each other, and are passed on as they are. Files that overlap are merged: the two
directions of an optical tap, or the members of a bond. A packet that two files hold is kept once.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hoplens_collectors.packets.frames import NO_FRAMES, Frames, join
from hoplens_collectors.packets.wire.summary import headers_of
from hoplens_schemas.clock import END, MICROSECOND
from hoplens_schemas.errors import InputError

MAX_OVERLAPPING_FILES = 64
_MOST_WAITING_FRAMES = 1 << 18


@dataclass
class Source:
    path: str
    start_ns: int
    blocks: Iterator[Frames]
    waiting: Frames = NO_FRAMES
    ended: bool = False

    @property
    def horizon_ns(self) -> int:
        """No frame before this is to come. It is a whole microsecond, since a copy may have lost the rest."""
        if self.ended:
            return END
        last = int(self.waiting.index["time"][-1]) if len(self.waiting) else self.start_ns
        return last - last % MICROSECOND

    def read(self) -> int | None:
        """Add the next block to what waits, and return its count of dropped frames."""
        # The next block takes the last one's memory.
        kept, frames = join([self.waiting]), next(self.blocks, None)
        self.ended = frames is None
        self.waiting = kept if frames is None else join([kept, frames]) if len(kept) else frames
        return None if frames is None else frames.dropped

    def take(self, horizon_ns: int) -> Frames:
        before = np.flatnonzero(self.waiting.index["time"] < horizon_ns)
        count = int(before[-1]) + 1 if len(before) else 0
        count = len(self.waiting) if len(self.waiting) - count > _MOST_WAITING_FRAMES else count
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        return taken


def interleave(sources: Sequence[Source], say: Callable[[str], None]) -> Iterator[Frames]:
    unopened, reading = deque(sorted(sources, key=lambda source: source.start_ns)), list[Source]()
    while unopened or reading:
        behind = min(reading, key=lambda source: source.horizon_ns, default=None)
        if behind is None or (unopened and unopened[0].horizon_ns <= behind.horizon_ns):
            reading.append(behind := unopened.popleft())
        if len(reading) > MAX_OVERLAPPING_FILES:
            raise InputError(
                f"{behind.path}: over {MAX_OVERLAPPING_FILES} files of one tap cover the same time"
            )
        if (dropped := behind.read()) is not None:
            yield Frames(NO_FRAMES.data, NO_FRAMES.index, dropped)
        horizon_ns = min(source.horizon_ns for source in (*reading, *([unopened[0]] if unopened else [])))
        parts = [(source.path, frames) for source in reading if len(frames := source.take(horizon_ns))]
        if parts:
            yield parts[0][1] if len(parts) == 1 else _merged(parts, say)
        reading = [source for source in reading if len(source.waiting) or not source.ended]


def _merged(parts: Sequence[tuple[str, Frames]], say: Callable[[str], None]) -> Frames:
    kept, known = [], np.zeros(0, np.int64)
    for path, frames in parts:
        headers, index = headers_of(frames), frames.index
        keys = headers["content"] ^ headers["sender"] ^ (index["time"] // MICROSECOND << 20) ^ index["length"]
        repeats = np.isin(keys, known)
        if repeats.any():
            say(f"{path}: another file holds some or all of its packets too; each is counted once")
        kept.append(frames[~repeats])
        known = np.concatenate([known, keys])
    merged = join(kept)
    return merged[np.argsort(merged.index["time"], kind="stable")]
