"""Tunnels and remote mirrors. Flows are made of the innermost packet."""

from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, u8
from hoplens_collectors.packets.state.packet import Packet
from hoplens_collectors.packets.wire.layers import (
    ANY_IP,
    DONE,
    ERSPAN_I,
    ERSPAN_II,
    ERSPAN_III,
    ETHERNET,
    FIRST_ETHERTYPE,
    IP_PROTOCOL,
    IPV4,
    IPV6,
    MALFORMED,
    MPLS,
    PPP,
    UNINTERESTING,
)
from hoplens_collectors.packets.wire.link import join_network
from hoplens_schemas.jit import kernel

GRE, IP_IN_IP, IPV6_IN_IP, MPLS_IN_IP = (IP_PROTOCOL + n for n in (47, 4, 41, 137))

_VXLAN_PORTS = (4789, 8472)
_VXLAN_GPE_PORT, _GENEVE_PORT, _GTP_PORT, _MPLS_PORT = 4790, 6081, 2152, 6635
_GPE_LAYERS = (UNINTERESTING, IPV4, IPV6, ETHERNET)

_CHECKSUM, _ROUTING, _KEY, _SEQUENCE, _ACKNOWLEDGEMENT = 0x8000, 0x4000, 0x2000, 0x1000, 0x0080
_GRE_PPP = 0x880B


@kernel
def gre(packet: Packet, frame: Bytes) -> int:
    if packet.at + 4 > frame.size:
        return MALFORMED
    flags, kind = be16(frame, packet.at), be16(frame, packet.at + 2)
    packet.at += 8 if flags & (_CHECKSUM | _ROUTING) else 4
    if flags & _KEY:
        if kind == ETHERNET and packet.at + 4 <= frame.size:
            # NVGRE: the low byte varies by flow.
            join_network(packet, be32(frame, packet.at) >> 8)
        packet.at += 4
    packet.at += (4 if flags & _SEQUENCE else 0) + (4 if flags & _ACKNOWLEDGEMENT else 0)
    if kind == ERSPAN_II and not flags & _SEQUENCE:
        return ERSPAN_I
    if kind == _GRE_PPP:
        return PPP if packet.at < packet.end else UNINTERESTING
    return kind if kind >= FIRST_ETHERTYPE and not flags & _ROUTING else UNINTERESTING


@kernel
def erspan(packet: Packet, frame: Bytes, layer: int) -> int:
    # The mirror's own path says nothing of the mirrored packet.
    packet.vlan = packet.network = 0
    packet.congested = False
    start = packet.at
    if layer == ERSPAN_II:
        packet.at += 8
    elif layer == ERSPAN_III:
        if start + 12 > frame.size:
            return MALFORMED
        bits = be16(frame, start + 10)
        packet.at += 20 if bits & 1 else 12
        frame_type = bits >> 10 & 0x1F
        if frame_type != 0:
            return ANY_IP if frame_type == 2 else UNINTERESTING
    return ETHERNET


@kernel
def over_udp(packet: Packet, frame: Bytes) -> int:
    """The layer inside a UDP tunnel, or DONE for any other datagram."""
    at, port = packet.at, packet.destination_port
    if at + 8 > min(frame.size, packet.end):
        return DONE
    first = u8(frame, at)
    if port in _VXLAN_PORTS and first & 0x08:
        layer, size = ETHERNET, 8
    elif port == _VXLAN_GPE_PORT and first & 0x04 and 0 < u8(frame, at + 3) < len(_GPE_LAYERS):
        layer, size = _GPE_LAYERS[u8(frame, at + 3)], 8
    elif port == _GENEVE_PORT and first >> 6 == 0 and be16(frame, at + 2) in (ETHERNET, IPV4, IPV6):
        layer, size = be16(frame, at + 2), 8 + (first & 0x3F) * 4
    elif port == _GTP_PORT and first >> 4 == 3 and u8(frame, at + 1) == 0xFF:
        return _gtp(packet, frame)
    else:
        return MPLS if port == _MPLS_PORT else DONE
    join_network(packet, be32(frame, at + 4) >> 8)
    if packet.more_fragments:
        # The other fragments are not read, so what is inside counts as whole but cut short.
        packet.end = at + packet.size
    packet.at += size
    return layer


@kernel
def _gtp(packet: Packet, frame: Bytes) -> int:
    flags = u8(frame, packet.at)
    packet.at += 12 if flags & 7 else 8
    while flags & 4 and packet.at < frame.size and u8(frame, packet.at - 1) != 0:
        if u8(frame, packet.at) == 0:
            return MALFORMED
        packet.at += u8(frame, packet.at) * 4
    return ANY_IP
