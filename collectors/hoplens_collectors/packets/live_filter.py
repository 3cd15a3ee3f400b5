"""Capture filters: libpcap compiles tcpdump's syntax, and the kernel runs the result."""

import ctypes
import ctypes.util
import socket

from hoplens_collectors.packets.live_share import Share
from hoplens_schemas.errors import InputError

_SO_ATTACH_FILTER = 26
_DLT_ETHERNET, _DLT_RAW = 1, 12
_SNAPLEN = 1 << 20
_NETMASK_UNKNOWN = 0xFFFFFFFF


class _BpfProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_uint), ("instructions", ctypes.c_void_p))


class _SockFprog(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_void_p))


def attach_filter(
    sock: socket.socket, expression: str | None, share: Share | None, *, ethernet: bool
) -> None:
    """Let only those frames pass that match the expression and belong to the share."""
    if expression:
        _attach(sock, expression, f"--filter {expression!r}", ethernet)
    if share:
        # The share comes first, since `vlan` moves the offsets of all that follows it.
        parts = share.expression(ethernet=ethernet), expression
        _attach(sock, " and ".join(f"({part})" for part in parts if part), "--share", ethernet)


def _attach(sock: socket.socket, expression: str, flag: str, ethernet: bool) -> None:
    pcap = _libpcap(flag.split()[0])
    handle = ctypes.c_void_p(pcap.pcap_open_dead(_DLT_ETHERNET if ethernet else _DLT_RAW, _SNAPLEN))
    program = _BpfProgram()
    text = expression.encode(errors="replace")
    try:
        if pcap.pcap_compile(handle, ctypes.byref(program), text, 1, ctypes.c_uint32(_NETMASK_UNKNOWN)):
            raise InputError(f"{flag}: {pcap.pcap_geterr(handle).decode(errors='replace')}")
        code = _SockFprog(program.length, program.instructions)
        sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, bytes(code))
    except OSError as error:
        raise InputError(f"{flag}: the kernel refuses it: {error.strerror}") from error
    finally:
        pcap.pcap_freecode(ctypes.byref(program))
        pcap.pcap_close(handle)


def _libpcap(flag: str) -> ctypes.CDLL:
    name = ctypes.util.find_library("pcap")
    if name is None:
        raise InputError(f"{flag} needs libpcap; on Debian, install libpcap0.8")
    pcap = ctypes.CDLL(name)
    pcap.pcap_open_dead.restype = ctypes.c_void_p
    pcap.pcap_geterr.restype = ctypes.c_char_p
    return pcap
