"""Capture from an interface through an AF_PACKET ring (TPACKET_V3). It needs only CAP_NET_RAW.

The layouts are those of linux/if_packet.h.
"""

import mmap
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.frames import FRAME, NO_VLAN, Frames
from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, copy, exactly, le16, le32, put, u8, view
from hoplens_collectors.packets.live_filter import attach_filter
from hoplens_collectors.packets.live_share import Share
from hoplens_collectors.packets.wire.link import SLL2
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.jit import entry, kernel

ANY = "any"
"""All of the machine's interfaces, as for tcpdump."""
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
_PROTOCOL, _INTERFACE, _HARDWARE, _PACKET_TYPE = 50, 52, 56, 58
_COOKED_BYTES = 20
_STATUS_USER, _STATUS_VLAN_VALID = 1, 1 << 4
_OUTGOING = 4
_half_word, _word = (le16, le32) if sys.byteorder == "little" else (be16, be32)


class Ring:
    def __init__(
        self, interface: str, megabytes: int, expression: str | None = None, share: Share | None = None
    ) -> None:
        self.interface = interface
        self.blocks = megabytes
        self._next = 0
        one = interface != ANY
        try:
            self._index = socket.if_nametoindex(interface) if one else 0
            ethernet = one and _hardware_type(interface) in (_ARPHRD_ETHER, _ARPHRD_LOOPBACK)
            # No frame passes before the filter is in place: protocol 0 receives nothing until bind, and what
            # a socket for all interfaces has received is dropped when it gets its ring.
            self._socket = socket.socket(
                socket.AF_PACKET,
                socket.SOCK_RAW if ethernet else socket.SOCK_DGRAM,
                0 if one else socket.htons(_ETH_P_ALL),
            )
            attach_filter(self._socket, expression, share, ethernet=ethernet)
            self._data = self._map()
            if one:
                # A mirror port's frames are addressed to other hosts.
                membership = struct.pack("iHH8x", self._index, _PROMISCUOUS, 0)
                self._socket.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, membership)
                self._socket.bind((interface, _ETH_P_ALL))
        except PermissionError as error:
            raise InputError(f"{interface}: capturing needs CAP_NET_RAW, or root") from error
        except OSError as error:
            raise InputError(f"{interface}: cannot capture: {error.strerror or error}") from error
        self._words = self._data.view(np.uint32)
        self._link_type = _LINKTYPE_ETHERNET if ethernet else _LINKTYPE_RAW if one else SLL2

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
        while len(starts) < min(_BLOCKS_AT_ONCE, self.blocks) and self.ready:
            starts.append(self._next * BLOCK_BYTES)
            self._next = (self._next + 1) % self.blocks
        index = np.empty(sum(int(self._words[(start + _BLOCK_PACKETS) // 4]) for start in starts), FRAME)
        count = _list_frames(view(self._data), np.array(starts, np.int64), self._link_type == SLL2, index)
        index["link_type"] = self._link_type
        # Reading these counters resets them.
        _, dropped, _ = struct.unpack("III", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))
        yield Frames(self._data, index[:count], dropped)
        for start in starts:
            self._words[(start + _BLOCK_STATUS) // 4] = 0

    def exists(self) -> bool:
        """An interface that goes down is captured again when it comes up. One that is removed is not."""
        try:
            return self.interface == ANY or socket.if_nametoindex(self.interface) == self._index
        except OSError:
            return False

    def close(self) -> None:
        # The mapping keeps the socket open too, until the last view of it is gone.
        del self._data, self._words
        self._socket.close()

    def _is_ready(self, block: int) -> bool:
        return bool(self._words[(block * BLOCK_BYTES + _BLOCK_STATUS) // 4] & _STATUS_USER)

    def _map(self) -> NDArray[np.uint8]:
        size = self.blocks * BLOCK_BYTES
        request = struct.pack(
            "7I", BLOCK_BYTES, self.blocks, _FRAME_BYTES, size // _FRAME_BYTES, RETIRE_MS, 0, 0
        )
        self._socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V3)
        self._socket.setsockopt(_SOL_PACKET, _RX_RING, request)
        return np.frombuffer(mmap.mmap(self._socket.fileno(), size), np.uint8)


def compile_ring() -> None:
    """Compile now, so that no ring fills meanwhile."""
    _list_frames(Bytes(0, 0), np.empty(0, np.int64), False, np.empty(0, FRAME))


def physical_interfaces() -> list[int]:
    return [index for index, name in socket.if_nameindex() if os.path.exists(f"/sys/class/net/{name}/device")]


def _hardware_type(interface: str) -> int:
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as probe:
        probe.bind((interface, 0))
        return int(probe.getsockname()[3])


@kernel
def _write_cooked(ring: Bytes, at: int, header: Bytes) -> None:
    """LINKTYPE_LINUX_SLL2, from the sockaddr_ll. The kernel leaves room for it before the packet."""
    interface, hardware = _word(ring, at + _INTERFACE), _half_word(ring, at + _HARDWARE)
    words = be16(ring, at + _PROTOCOL) << 48 | interface
    for byte in range(8):
        put(header, byte, words >> 56 - 8 * byte)
    put(header, 8, hardware >> 8)
    put(header, 9, hardware)
    # The packet's type, and the sender's address with its length.
    copy(exactly(header, 10, 10), exactly(ring, at + _PACKET_TYPE, 10))


@entry
def _list_frames(ring: Bytes, starts: NDArray[np.int64], cooked: bool, index: NDArray[np.void]) -> int:
    count = 0
    for start in starts:
        at = start + _word(ring, start + _BLOCK_FIRST)
        for _ in range(_word(ring, start + _BLOCK_PACKETS)):
            # On loopback each frame passes twice: going out, and coming in.
            if (
                u8(ring, at + _PACKET_TYPE) != _OUTGOING
                or _half_word(ring, at + _HARDWARE) != _ARPHRD_LOOPBACK
            ):
                frame: Any = index[count]
                frame.time = _word(ring, at + _SECONDS) * SECOND + _word(ring, at + _NANOSECONDS)
                frame.offset = at + _half_word(ring, at + _MAC)
                frame.captured = _word(ring, at + _CAPTURED)
                frame.length = _word(ring, at + _LENGTH)
                tagged = _word(ring, at + _STATUS) & _STATUS_VLAN_VALID
                frame.vlan = _word(ring, at + _VLAN_TCI) & 0xFFF if tagged else NO_VLAN
                if cooked:
                    frame.offset -= _COOKED_BYTES
                    frame.captured += _COOKED_BYTES
                    frame.length += _COOKED_BYTES
                    _write_cooked(ring, at, exactly(ring, frame.offset, _COOKED_BYTES))
                count += 1
            at += _word(ring, at + _NEXT)
    return count
