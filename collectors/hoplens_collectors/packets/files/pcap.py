"""The pcap file format."""

import struct
from collections.abc import Iterator

from hoplens_collectors.packets.files.cursor import Cursor, Scanner, add_frame, fetch_ahead, number
from hoplens_collectors.packets.files.window import MAX_RECORD_BYTES, Damage, Window
from hoplens_collectors.packets.frames import Frames
from hoplens_collectors.packets.jit.octets import Bytes
from hoplens_schemas.clock import MICROSECOND, SECOND
from hoplens_schemas.jit import entry

HEADER_BYTES = 24

# Nanoseconds per tick and the size of a record's header. The last is Kuznetzov's patched tcpdump.
_VARIANTS = {0xA1B2C3D4: (MICROSECOND, 16), 0xA1B23C4D: (1, 16), 0xA1B2CD34: (MICROSECOND, 24)}
MAGICS = {
    struct.pack(f"{order}I", magic): (order, *rest) for magic, rest in _VARIANTS.items() for order in "<>"
}
_MAGIC_NUMBERS = tuple(int.from_bytes(magic) for magic in MAGICS)
# The upper bits say whether frames end in a check sequence.
_LINK_TYPE_MASK = 0xFFFF
_ZEROS = -1


def read(window: Window) -> Iterator[Frames]:
    scanner = Scanner(_scan)
    cursor = scanner.cursor
    wanted = HEADER_BYTES
    while window.need(wanted):
        # A header may come again, in files that were joined with cat.
        if window.peek(4) in MAGICS:
            if not window.need(HEADER_BYTES):
                return
            order, cursor["nanoseconds_per_tick"], cursor["header_bytes"] = MAGICS[window.peek(4)]
            cursor["big_endian"] = order == ">"
            cursor["link_type"] = (
                struct.unpack(f"{order}20xI", window.peek(HEADER_BYTES))[0] & _LINK_TYPE_MASK
            )
            window.consume(HEADER_BYTES)
        yield from scanner.frames(window)
        wanted = HEADER_BYTES if window.peek(4) in MAGICS else int(cursor["wanted"])
        if wanted == _ZEROS:
            raise Damage("zeros stand where a packet should")
        if wanted > MAX_RECORD_BYTES:
            raise Damage(f"a packet claims to be {wanted} bytes long")


@entry
def _scan(cursor: Cursor, data: Bytes) -> int:
    at = 0
    while cursor.frames.count < cursor.frames.capacity:
        fetch_ahead(data, at)
        cursor.wanted = cursor.header_bytes
        if at + cursor.wanted > data.size:
            break
        seconds, captured, length = (
            number(cursor, data, at),
            number(cursor, data, at + 8),
            number(cursor, data, at + 12),
        )
        cursor.wanted += captured
        if seconds == 0 and captured == 0 and length == 0:
            cursor.wanted = _ZEROS
            break
        if at + cursor.wanted > data.size or seconds in _MAGIC_NUMBERS:
            break
        cursor.last_time = seconds * SECOND + number(cursor, data, at + 4) * cursor.nanoseconds_per_tick
        add_frame(cursor, at + cursor.header_bytes, captured, length, cursor.link_type)
        at += cursor.wanted
    return at
