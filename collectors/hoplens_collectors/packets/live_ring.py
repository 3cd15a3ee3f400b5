"""Capture from an interface through an AF_PACKET ring (TPACKET_V3). It needs only CAP_NET_RAW.

The layouts are those of linux/if_packet.h.
"""

import mmap
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.frames import FRAME, NO_VLAN, Frames
from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, le16, le32, u8, view
from hoplens_collectors.packets.live_filter import attach_filter
from hoplens_collectors.packets.live_share import Share
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.jit import entry

BLOCK_BYTES = 1 << 20
RETIRE_MS = 100
"""The kernel hands over a block that is not full after this long."""
_BLOCKS_AT_ONCE = 8

_ETH_P_ALL = 3
_SOL_PACKET = 263
_ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION = 1, 5, 6, 10
_TPACKET_V3 = 2
_PROMISCUOUS = 1
_FRAME_BYTES = 2048
_ARPHRD_ETHER, _ARPHRD_LOOPBACK = 1, 772
_LINKTYPE_ETHERNET, _LINKTYPE_RAW = 1, 101

# Offsets in tpacket_block_desc, and in tpacket3_hdr with the sockaddr_ll after it.
_BLOCK_STATUS, _BLOCK_PACKETS, _BLOCK_FIRST = 8, 12, 16
_NEXT, _SECONDS, _NANOSECONDS, _CAPTURED, _LENGTH, _STATUS, _MAC, _VLAN_TCI = 0, 4, 8, 12, 16, 20, 24, 32
_PACKET_TYPE = 58
_STATUS_USER, _STATUS_VLAN_VALID = 1, 1 << 4
_OUTGOING = 4
_half_word, _word = (le16, le32) if sys.byteorder == "little" else (be16, be32)


class Ring:
    def __init__(
        self, interface: str, megabytes: int, expression: str | None = None, share: Share | None = None
    ) -> None:
        self.interface = interface
        self._blocks = megabytes
        self._next = 0
        try:
            self._index = socket.if_nametoindex(interface)
            hardware = _hardware_type(interface)
            ethernet = hardware in (_ARPHRD_ETHER, _ARPHRD_LOOPBACK)
            # Protocol 0 receives nothing until bind, so no frame passes before the filter is in place.
            self._socket = socket.socket(
                socket.AF_PACKET, socket.SOCK_RAW if ethernet else socket.SOCK_DGRAM, 0
            )
            attach_filter(self._socket, expression, share, ethernet=ethernet)
            self._data = self._map()
            # A mirror port's frames are addressed to other hosts.
            membership = struct.pack("iHH8x", self._index, _PROMISCUOUS, 0)
            self._socket.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, membership)
            self._socket.bind((interface, _ETH_P_ALL))
        except PermissionError as error:
            raise InputError(f"{interface}: capturing needs CAP_NET_RAW, or root") from error
        except OSError as error:
            raise InputError(f"{interface}: cannot capture: {error.strerror or error}") from error
        self._words = self._data.view(np.uint32)
        self._link_type = _LINKTYPE_ETHERNET if ethernet else _LINKTYPE_RAW
        # On loopback each frame passes twice: going out, and coming in.
        self._skip_outgoing = hardware == _ARPHRD_LOOPBACK

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def ready(self) -> bool:
        return self._is_ready(self._next)

    @contextmanager
    def take(self) -> Iterator[Frames]:
        """The frames that the kernel has handed over. Their blocks go back to it afterwards."""
        # Until the error of an interface's going down is read, the socket stays readable.
        self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        starts: list[int] = []
        while len(starts) < min(_BLOCKS_AT_ONCE, self._blocks) and self.ready:
            starts.append(self._next * BLOCK_BYTES)
            self._next = (self._next + 1) % self._blocks
        index = np.empty(sum(int(self._words[(start + _BLOCK_PACKETS) // 4]) for start in starts), FRAME)
        count = _list_frames(view(self._data), np.array(starts, np.int64), self._skip_outgoing, index)
        index["link_type"] = self._link_type
        # Reading these counters resets them.
        _, dropped, _ = struct.unpack("III", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))
        yield Frames(self._data, index[:count], dropped)
        for start in starts:
            self._words[(start + _BLOCK_STATUS) // 4] = 0

    def exists(self) -> bool:
        """An interface that goes down is captured again when it comes up. One that is removed is not."""
        try:
            return socket.if_nametoindex(self.interface) == self._index
        except OSError:
            return False

    def close(self) -> None:
        # The mapping keeps the socket open too, until the last view of it is gone.
        del self._data, self._words
        self._socket.close()

    def _is_ready(self, block: int) -> bool:
        return bool(self._words[(block * BLOCK_BYTES + _BLOCK_STATUS) // 4] & _STATUS_USER)

    def _map(self) -> NDArray[np.uint8]:
        size = self._blocks * BLOCK_BYTES
        request = struct.pack(
            "7I", BLOCK_BYTES, self._blocks, _FRAME_BYTES, size // _FRAME_BYTES, RETIRE_MS, 0, 0
        )
        self._socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V3)
        self._socket.setsockopt(_SOL_PACKET, _RX_RING, request)
        return np.frombuffer(mmap.mmap(self._socket.fileno(), size), np.uint8)


def compile_ring() -> None:
    """Compile now, so that no ring fills meanwhile."""
    _list_frames(Bytes(0, 0), np.empty(0, np.int64), False, np.empty(0, FRAME))


def _hardware_type(interface: str) -> int:
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as probe:
        probe.bind((interface, 0))
        return int(probe.getsockname()[3])


@entry
def _list_frames(ring: Bytes, starts: NDArray[np.int64], skip_outgoing: bool, index: NDArray[np.void]) -> int:
    count = 0
    for start in starts:
        at = start + _word(ring, start + _BLOCK_FIRST)
        for _ in range(_word(ring, start + _BLOCK_PACKETS)):
            if not (skip_outgoing and u8(ring, at + _PACKET_TYPE) == _OUTGOING):
                frame: Any = index[count]
                frame.time = _word(ring, at + _SECONDS) * SECOND + _word(ring, at + _NANOSECONDS)
                frame.offset = at + _half_word(ring, at + _MAC)
                frame.captured = _word(ring, at + _CAPTURED)
                frame.length = _word(ring, at + _LENGTH)
                tagged = _word(ring, at + _STATUS) & _STATUS_VLAN_VALID
                frame.vlan = _word(ring, at + _VLAN_TCI) & 0xFFF if tagged else NO_VLAN
                count += 1
            at += _word(ring, at + _NEXT)
    return count
