"""Captured frames, as every source hands them to the packet engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

NO_VLAN = -1

FRAME = np.dtype(
    [
        ("time", np.int64),  # nanoseconds since the epoch
        ("offset", np.int64),  # of the frame's first byte in `Frames.data`
        ("captured", np.int32),
        ("length", np.int32),  # on the wire
        ("link_type", np.int32),  # a LINKTYPE_ number of pcap: 1 is Ethernet
        ("vlan", np.int32),  # the id of a tag that the kernel took out of the frame, or NO_VLAN
    ],
    align=True,
)


@dataclass(frozen=True)
class Frames:
    """Frames in one buffer. Both arrays are contiguous, writable, and valid until the next block."""

    data: NDArray[np.uint8]
    index: NDArray[np.void]
    """One FRAME for each."""
    dropped: int | None = None
    """Frames that the capture itself lost since the last block, if it can tell."""

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, chosen: slice | NDArray[Any]) -> "Frames":
        """Some of the frames, in the same buffer."""
        return Frames(self.data, self.index[chosen])


NO_FRAMES = Frames(np.zeros(0, np.uint8), np.zeros(0, FRAME))
CLOCK_STEP = Frames(NO_FRAMES.data, NO_FRAMES.index)
"""This very block stands between two whose times cannot be compared."""


def join(blocks: Sequence[Frames]) -> Frames:
    """A copy of these blocks as one, which stays valid."""
    parts, indexes, size = [NO_FRAMES.data], [NO_FRAMES.index], 0
    for frames in filter(len, blocks):
        index = frames.index.copy()
        first, end = index["offset"].min(), (index["offset"] + index["captured"]).max()
        index["offset"] += size - first
        parts.append(frames.data[first:end])
        indexes.append(index)
        size += end - first
    return Frames(np.concatenate(parts), np.concatenate(indexes, dtype=FRAME))
