"""Copies each packet's headers into the ring. Nothing after the transport header, or RoCE's, is copied."""

from hoplens_collectors.packets.fabric.roce import ROCE_PORT
from hoplens_collectors.packets.jit.octets import (
    LINE_BYTES,
    Bytes,
    bytes_of,
    copy,
    exactly,
    part,
    prefetch,
    put,
    put_le16,
    put_le32,
    put_le64,
    u8,
)
from hoplens_collectors.packets.jit.structs import offset_of
from hoplens_collectors.packets.state.packet import UDP, Packet
from hoplens_collectors.packets.state.ring import MAX_HEADER_BYTES, PAGE_BYTES, Prefix, Ring, page_at
from hoplens_collectors.packets.wire.layers import DONE, MAC_CONTROL
from hoplens_schemas.jit import kernel

PREFIX_BYTES = Prefix.dtype.itemsize
_TIME_AT, _LENGTH_AT, _LINK_TYPE_AT, KEPT_AT, _RESENT_AT = (
    offset_of(Prefix, name) for name in ("time", "length", "link_type", "kept", "resent")
)
_AHEAD_BYTES = 1024
_BTH_BYTES, _AETH_BYTES, _ROCE_ACKNOWLEDGE = 12, 4, 0x11
# The opcode, the priorities and a time for each.
_PAUSE_BYTES = 20


@kernel
def _header_bytes(packet: Packet, frame: Bytes) -> int:
    """0 for a frame whose headers were not understood, since nothing says where its payload begins."""
    if packet.layer != DONE:
        return packet.at + _PAUSE_BYTES if packet.layer == MAC_CONTROL else 0
    if packet.transport == UDP and packet.destination_port == ROCE_PORT and packet.at < frame.size:
        return packet.at + _BTH_BYTES + (_AETH_BYTES if u8(frame, packet.at) == _ROCE_ACKNOWLEDGE else 0)
    return packet.at


@kernel
def keep_headers(ring: Ring, packet: Packet, frame: Bytes, link_type: int) -> None:
    headers = part(frame, 0, min(_header_bytes(packet, frame), MAX_HEADER_BYTES))
    if headers.size == 0 or packet.mirrored:
        return
    page = page_at(ring.pages, ring.current)
    if page.used + PREFIX_BYTES + headers.size > PAGE_BYTES:
        ring.current = ring.pages.count % ring.pages.capacity
        ring.pages.count += 1
        page = page_at(ring.pages, ring.current)
        page.used = 0
    if page.used == 0:
        page.first = page.last = packet.time
    page.first, page.last = min(page.first, packet.time), max(page.last, packet.time)
    data, size = bytes_of(page.data), PREFIX_BYTES + headers.size
    # The ring is far larger than the cache, and a store that misses holds up those behind it.
    prefetch(data, page.used + _AHEAD_BYTES)
    prefetch(data, page.used + _AHEAD_BYTES + LINE_BYTES)
    record = exactly(data, page.used, size)
    page.used += size
    put_le64(record, _TIME_AT, packet.time)
    put_le32(record, _LENGTH_AT, packet.length)
    put_le16(record, _LINK_TYPE_AT, link_type)
    put(record, KEPT_AT, headers.size)
    put(record, _RESENT_AT, packet.resent)
    copy(part(record, PREFIX_BYTES, size), headers)
