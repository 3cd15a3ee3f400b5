"""IPv4 and IPv6."""

from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, be64, exactly, u8
from hoplens_collectors.packets.state.packet import CONGESTION_EXPERIENCED, IPV4_MAPPED, Packet
from hoplens_collectors.packets.wire.layers import IP_PROTOCOL, IPV4, IPV6, MALFORMED
from hoplens_schemas.jit import inlined, kernel

HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, DESTINATION_OPTIONS = (
    IP_PROTOCOL + n for n in (0, 43, 44, 51, 60)
)
EXTENSIONS = (HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, DESTINATION_OPTIONS)

MAX_LENGTH = 0xFFFF
_MORE_FRAGMENTS = 0x2000


@kernel
def by_version(packet: Packet, frame: Bytes) -> int:
    if packet.at >= frame.size:
        return MALFORMED
    return IPV6 if u8(frame, packet.at) >> 4 == 6 else IPV4


@kernel
def _limit(packet: Packet, length: int, header_bytes: int) -> None:
    """End the packet where its header says, which leaves out padding and trailers."""
    # Segmentation offload may leave the length 0, and BIG TCP's does not fit.
    room = packet.end - packet.at - header_bytes
    if length != 0 and room <= MAX_LENGTH + 64:
        packet.end = min(packet.end, packet.at + header_bytes + length)


@kernel
def ipv4(packet: Packet, frame: Bytes) -> int:
    if packet.at + 20 > frame.size:
        return MALFORMED
    header = exactly(frame, packet.at, 20)
    header_bytes, length = (u8(header, 0) & 0xF) * 4, be16(header, 2)
    if u8(header, 0) >> 4 != 4 or header_bytes < 20 or 0 < length < header_bytes:
        return MALFORMED
    _limit(packet, length, 0)
    packet.at += header_bytes
    ipv4_fields(packet, header)
    packet.more_fragments = be16(header, 6) & _MORE_FRAGMENTS != 0
    packet.fragment_offset = (be16(header, 6) & 0x1FFF) * 8
    packet.source.high = packet.destination.high = 0
    return IP_PROTOCOL + u8(header, 9)


@inlined
def ipv4_fields(packet: Packet, header: Bytes) -> None:
    """All that an outermost packet needs, if it is no fragment."""
    if u8(header, 1) & 3 == CONGESTION_EXPERIENCED:
        packet.congested = True
    packet.ip_id, packet.hop_limit = be16(header, 4), u8(header, 8)
    packet.source.low = IPV4_MAPPED | be32(header, 12)
    packet.destination.low = IPV4_MAPPED | be32(header, 16)
    packet.addressed = True


@kernel
def ipv6(packet: Packet, frame: Bytes) -> int:
    if packet.at + 40 > frame.size:
        return MALFORMED
    header = exactly(frame, packet.at, 40)
    if u8(header, 0) >> 4 != 6:
        return MALFORMED
    _limit(packet, be16(header, 4), 40)
    packet.congested |= u8(header, 1) >> 4 & 3 == CONGESTION_EXPERIENCED
    packet.ip_id = packet.fragment_offset = 0
    packet.more_fragments, packet.hop_limit = False, u8(header, 7)
    packet.source.high, packet.source.low = be64(header, 8), be64(header, 16)
    packet.destination.high, packet.destination.low = be64(header, 24), be64(header, 32)
    packet.addressed = True
    packet.at += 40
    return IP_PROTOCOL + u8(header, 6)


@kernel
def extension(packet: Packet, frame: Bytes, layer: int) -> int:
    at = packet.at
    if at + 8 > frame.size:
        return MALFORMED
    if layer == FRAGMENT:
        packet.fragment_offset = be16(frame, at + 2) & ~7
        packet.more_fragments = u8(frame, at + 3) & 1 != 0
        packet.ip_id = be32(frame, at + 4)
        packet.at += 8
    elif layer == AUTHENTICATION:
        packet.at += (u8(frame, at + 1) + 2) * 4
    else:
        packet.at += (u8(frame, at + 1) + 1) * 8
    return IP_PROTOCOL + u8(frame, at)
