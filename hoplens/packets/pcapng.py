"""Writes slices as pcapng, with an interface for each tap."""

import struct
from collections.abc import Mapping

import numpy as np

from hoplens.packets.find import Slice

_SECTION, _INTERFACE, _PACKET = 0x0A0D0D0A, 1, 6
_BYTE_ORDER = 0x1A2B3C4D
_COMMENT, _IF_NAME, _SHB_USERAPPL, _IF_TSRESOL = 1, 2, 4, 9
_NANOSECONDS = b"\x09"
_ETHERNET = 1
_MOST_OPTION_BYTES = 0xFFFC


def pcapng(title: str, slices: Mapping[str, Slice], comments: Mapping[str, Mapping[int, list[str]]]) -> bytes:
    """`comments` has each tap's, by the packet's number in its slice."""
    notes = [f"Tap {tap} is cut short: {each.cut_short}." for tap, each in slices.items() if each.cut_short]
    about = [f"The packets of {title}. Headers only: payload was never kept.", *notes]
    options = [(_SHB_USERAPPL, b"hoplens"), *((_COMMENT, text.encode()) for text in about)]
    blocks = [_block(_SECTION, struct.pack("<IHHq", _BYTE_ORDER, 1, 0, -1), options)]
    packets: list[tuple[int, bytes]] = []
    for tap, each in slices.items():
        index, data = each.frames.index, each.frames.data.tobytes()
        interfaces = {}
        for link_type in np.unique(index["link_type"]).tolist() or [_ETHERNET]:
            interfaces[link_type] = len(blocks) - 1
            options = [(_IF_NAME, tap.encode()), (_IF_TSRESOL, _NANOSECONDS)]
            options += [(_COMMENT, f"Cut short: {each.cut_short}".encode())] if each.cut_short else []
            blocks.append(_block(_INTERFACE, struct.pack("<HHI", link_type, 0, 0), options))
        for number, (time, at, kept, length, link_type, _) in enumerate(index.tolist()):
            head = struct.pack("<IIIII", interfaces[link_type], time >> 32, time & 0xFFFFFFFF, kept, length)
            options = [(_COMMENT, text.encode()) for text in comments[tap].get(number, ())]
            packets.append((time, _block(_PACKET, head + data[at : at + kept], options)))
    packets.sort(key=lambda packet: packet[0])
    return b"".join([*blocks, *(block for _, block in packets)])


def _block(kind: int, body: bytes, options: list[tuple[int, bytes]]) -> bytes:
    body = _padded(body)
    for code, value in [*options, (0, b"")] if options else ():
        kept = value[:_MOST_OPTION_BYTES]
        body += struct.pack("<HH", code, len(kept)) + _padded(kept)
    size = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", kind) + size + body + size


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
