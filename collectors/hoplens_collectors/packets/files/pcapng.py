"""The pcapng file format. Packet blocks are scanned by compiled code, and the few others are read here."""

import struct
from collections.abc import Iterator

import numpy as np

from hoplens_collectors.packets.files.cursor import Cursor, Scanner, add_frame, fetch_ahead, number
from hoplens_collectors.packets.files.window import MAX_RECORD_BYTES, Damage, Window
from hoplens_collectors.packets.frames import FRAME, Frames
from hoplens_collectors.packets.jit.octets import Bytes, be16, le16, part
from hoplens_collectors.packets.jit.structs import Struct, accessor, attach
from hoplens_schemas.clock import SECOND
from hoplens_schemas.jit import entry, kernel

MAGIC = b"\n\r\r\n"
MAX_INTERFACES = 65_536

_INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _STATISTICS, _PACKET = 1, 2, 3, 5, 6
_BLOCK_FRAMING = 12
_PACKET_HEAD = 28
_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_END_OF_OPTIONS, _IF_TSRESOL, _IF_TSOFFSET = 0, 9, 14
_ISB_IFDROP, _ISB_OSDROP = 5, 7
# Of a block that is no packet. The options that matter stand well within it.
_MOST_READ_BYTES = 1 << 18
# No link type is so large.
_UNKNOWN_LINK = 1 << 16
_LAST_SECOND = 1 << 32


class _Interface(Struct):
    link_type: int
    snaplen: int
    ticks_per_second: int
    offset_seconds: int


_interface_at = accessor(_Interface)


def read(window: Window) -> Iterator[Frames]:
    scanner = Scanner(_scan)
    interfaces = np.zeros(MAX_INTERFACES, _Interface.dtype)
    attach(scanner.cursor["interfaces"], interfaces, count=0)
    table = scanner.cursor["interfaces"]
    order = "<"
    drops: dict[int, int] = {}
    while window.need(_BLOCK_FRAMING):
        head = window.peek(_BLOCK_FRAMING)
        if head.startswith(MAGIC):
            if head[8:] not in _ORDERS:
                raise Damage("a section header has no byte order mark")
            order, table["count"], drops = _ORDERS[head[8:]], 0, {}
            scanner.cursor["big_endian"] = order == ">"
        kind, size = struct.unpack_from(f"{order}II", head)
        if size < _BLOCK_FRAMING or size % 4 or size > MAX_RECORD_BYTES:
            raise Damage(f"a block claims to be {size} bytes long")
        if not window.need(size):
            return
        if kind in (_PACKET, _OLD_PACKET, _SIMPLE_PACKET):
            position = window.position
            yield from scanner.frames(window)
            if window.position == position:
                raise Damage("a packet block's lengths disagree")
            continue
        body = window.peek(min(size - 4, _MOST_READ_BYTES))[8:]
        window.consume(size)
        if kind == _INTERFACE and table["count"] < MAX_INTERFACES:
            interfaces[table["count"]] = _interface(body, order)
            table["count"] += 1
        elif kind == _STATISTICS and (total := _dropped(body, order)) is not None:
            # Each block counts from the start of the capture.
            interface = struct.unpack_from(f"{order}I", body)[0] % MAX_INTERFACES
            yield Frames(window.data, np.zeros(0, FRAME), max(total - drops.get(interface, 0), 0))
            drops[interface] = total


def _options(body: bytes, at: int, order: str) -> dict[int, bytes]:
    options = {}
    while at + 4 <= len(body):
        code, size = struct.unpack_from(f"{order}HH", body, at)
        if code == _END_OF_OPTIONS:
            break
        options[code] = body[at + 4 : at + 4 + size]
        at += 4 + size + -size % 4
    return options


def _interface(body: bytes, order: str) -> tuple[int, int, int, int]:
    if len(body) < 8:
        raise Damage("an interface block is too short")
    link_type, snaplen = struct.unpack_from(f"{order}H2xI", body)
    options = _options(body, 8, order)
    resolution = (options.get(_IF_TSRESOL) or b"\x06")[0]
    ticks = 2 ** (resolution & 0x7F) if resolution & 0x80 else 10**resolution
    if ticks >= 1 << 62:
        raise Damage(f"an interface counts {ticks:.0e} ticks a second")
    offset = options.get(_IF_TSOFFSET, b"")
    seconds = struct.unpack(f"{order}q", offset)[0] if len(offset) == 8 else 0
    return link_type, snaplen, ticks, max(min(seconds, _LAST_SECOND), -_LAST_SECOND)


def _dropped(body: bytes, order: str) -> int | None:
    options = _options(body, 12, order)
    values = [options[code] for code in (_ISB_IFDROP, _ISB_OSDROP) if len(options.get(code, b"")) == 8]
    # All ones means that the writer did not know.
    counts = [count for value in values if (count := struct.unpack(f"{order}q", value)[0]) >= 0]
    return min(sum(counts), 1 << 48) if counts else None


@kernel
def _nanoseconds(interface: _Interface, high: int, low: int) -> int:
    per_second = interface.ticks_per_second
    # The count is unsigned, so it is divided in two halves.
    half = high << 31 | low >> 1
    seconds, rest = min(half // per_second, _LAST_SECOND) * 2, half % per_second * 2 + (low & 1)
    fraction = rest * SECOND // per_second if per_second <= SECOND else int(rest * (SECOND / per_second))
    return min(seconds + interface.offset_seconds, _LAST_SECOND) * SECOND + fraction


@kernel
def _add_packet(cursor: Cursor, kind: int, block: Bytes, offset: int) -> bool:
    room = block.size - 4
    if kind == _SIMPLE_PACKET:
        if room < _BLOCK_FRAMING:
            return False
        only = _interface_at(cursor.interfaces, 0)
        length = number(cursor, block, 8)
        captured = min(length, room - _BLOCK_FRAMING, only.snaplen if only.snaplen else length)
        add_frame(cursor, offset + _BLOCK_FRAMING, captured, length, only.link_type)
        return True
    if room < _PACKET_HEAD or number(cursor, block, 20) > room - _PACKET_HEAD:
        return False
    index = number(cursor, block, 8)
    if kind == _OLD_PACKET:
        index = be16(block, 8) if cursor.big_endian else le16(block, 8)
    link_type = _UNKNOWN_LINK
    if index < cursor.interfaces.count:
        interface = _interface_at(cursor.interfaces, index)
        link_type = interface.link_type
        cursor.last_time = _nanoseconds(interface, number(cursor, block, 12), number(cursor, block, 16))
    add_frame(cursor, offset + _PACKET_HEAD, number(cursor, block, 20), number(cursor, block, 24), link_type)
    return True


@entry
def _scan(cursor: Cursor, data: Bytes) -> int:
    at = 0
    while cursor.frames.count < cursor.frames.capacity and at + _BLOCK_FRAMING <= data.size:
        fetch_ahead(data, at)
        kind, size = number(cursor, data, at), number(cursor, data, at + 4)
        if kind not in (_PACKET, _OLD_PACKET, _SIMPLE_PACKET) or at + size > data.size:
            break
        if not _add_packet(cursor, kind, part(data, at, at + size), at):
            break
        at += size
    return at
