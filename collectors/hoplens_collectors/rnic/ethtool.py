"""An interface's statistics, as `ethtool -S` gets them. The calls need no privilege."""

import ctypes
import fcntl
import mmap
import socket
import struct
from collections.abc import Callable

_SIOCETHTOOL = 0x8946
_GSTRINGS, _GSTATS = 0x1B, 0x1D
_STATISTICS = 1
_NAME_BYTES = 32
_MAX_STATISTICS = 1 << 17
"""The kernel writes as many as the driver has, whatever room there is. So there is room for far more."""


class Statistics:
    """Reads the wanted statistics of any interface. A driver has thousands, so their places are kept."""

    def __init__(self, wanted: Callable[[str], object]) -> None:
        self._wanted = wanted
        self._places: dict[str, tuple[int, dict[str, int]]] = {}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._buffer = mmap.mmap(-1, 16 + _MAX_STATISTICS * _NAME_BYTES)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))

    def __call__(self, interface: str) -> dict[str, int]:
        """Raises OSError if the interface is gone or has no statistics."""
        count = self._ask(interface, _GSTATS, 0)[1]
        if self._places.get(interface, (None,))[0] != count:
            if len(self._places) > 1024:
                self._places.clear()
            self._places[interface] = self._find(interface)
            if self._ask(interface, _GSTATS, 0)[1] != self._places[interface][0]:
                raise OSError(f"{interface} is being reconfigured")
        places = self._places[interface][1]
        return {name: struct.unpack_from("Q", self._buffer, 8 + 8 * at)[0] for name, at in places.items()}

    def _find(self, interface: str) -> tuple[int, dict[str, int]]:
        count = self._ask(interface, _GSTRINGS, _STATISTICS)[2]
        fields = struct.iter_unpack(f"{_NAME_BYTES}s", self._buffer[12 : 12 + count * _NAME_BYTES])
        names = (field.partition(b"\0")[0].decode(errors="replace") for (field,) in fields)
        return count, {name: at for at, name in enumerate(names) if self._wanted(name)}

    def _ask(self, interface: str, command: int, argument: int) -> tuple[int, ...]:
        struct.pack_into("III", self._buffer, 0, command, argument, 0)
        request = struct.pack("16sP", interface.encode()[:15], self._address).ljust(40, b"\0")
        fcntl.ioctl(self._socket, _SIOCETHTOOL, request)
        return struct.unpack_from("III", self._buffer)
