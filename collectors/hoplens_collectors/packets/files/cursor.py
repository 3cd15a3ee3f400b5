"""What the compiled scanners of both file formats share."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hoplens_collectors.packets.files.window import Window
from hoplens_collectors.packets.frames import FRAME, NO_VLAN, Frames
from hoplens_collectors.packets.jit.octets import LINE_BYTES, Bytes, be32, le32, prefetch, view
from hoplens_collectors.packets.jit.structs import Struct, Table, attach
from hoplens_collectors.packets.state.packet import frame_at
from hoplens_schemas.jit import kernel

_MAX_FRAMES = 1 << 17
_AHEAD_BYTES = 4096
_LINES_PER_RECORD = 6


class Cursor(Struct):
    frames: Table
    interfaces: Table
    big_endian: bool
    link_type: int
    nanoseconds_per_tick: int
    header_bytes: int
    last_time: int
    wanted: int
    """The size of the record that the scan stopped at, or of its header if that is not whole."""


@kernel
def number(cursor: Cursor, data: Bytes, at: int) -> int:
    return be32(data, at) if cursor.big_endian else le32(data, at)


@kernel
def add_frame(cursor: Cursor, offset: int, captured: int, length: int, link_type: int) -> None:
    frame = frame_at(cursor.frames, cursor.frames.count)
    cursor.frames.count += 1
    frame.time = cursor.last_time
    frame.offset = offset
    frame.captured = captured
    frame.length = min(max(length, captured), 0x7FFFFFFF)
    frame.link_type = link_type
    frame.vlan = NO_VLAN


@kernel
def fetch_ahead(data: Bytes, at: int) -> None:
    """Each record says where the next begins, so without this a scan would wait for memory at every one."""
    for line in range(_LINES_PER_RECORD):
        prefetch(data, at + _AHEAD_BYTES + line * LINE_BYTES)


class Scanner:
    def __init__(self, scan: Callable[..., int]) -> None:
        self._scan = scan
        self._index = np.empty(_MAX_FRAMES, FRAME)
        self.cursor: Any = np.zeros(1, Cursor.dtype)[0]

    def frames(self, window: Window) -> Iterator[Frames]:
        """The whole packet records at the start of the window."""
        while True:
            attach(self.cursor["frames"], self._index, count=0)
            data = window.data
            window.consume(self._scan(self.cursor, view(data)))
            count = self.cursor["frames"]["count"]
            if count:
                yield Frames(data, self._index[:count])
            if count < _MAX_FRAMES:
                return
