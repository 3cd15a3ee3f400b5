"""Walks a frame's headers."""

from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, exactly, rarely
from hoplens_collectors.packets.jit.structs import Table
from hoplens_collectors.packets.state.packet import TCP, UDP, Packet
from hoplens_collectors.packets.wire import headers, ip, link, tunnel
from hoplens_collectors.packets.wire.layers import (
    ANY_IP,
    DONE,
    ERSPAN_I,
    ERSPAN_II,
    ERSPAN_III,
    ETHERNET,
    IP_PROTOCOL,
    IPV4,
    IPV6,
    MAC_CONTROL,
    MALFORMED,
    MPLS,
    PPP,
    UNINTERESTING,
)
from hoplens_schemas.jit import inlined, kernel

MAX_HEADERS = 32

_ETHERNET_BYTES, _IPV4_BYTES, _TCP_BYTES = 14, 20, 20
# The EtherType, and the first byte of an IPv4 header without options.
_PLAIN_IPV4 = IPV4 << 8 | 0x45
_FRAGMENT_AND_PROTOCOL = 0x3FFF00FF


@inlined
def decode(fragmented: Table, packet: Packet, frame: Bytes, link_type: int) -> int:
    """Fill in a zeroed packet. Returns DONE, MAC_CONTROL, UNINTERESTING or MALFORMED."""
    if rarely(link_type != link.ETHERNET_LINK or not _is_usual(packet, frame)):
        return _walk(fragmented, packet, frame, link_type)
    header = exactly(frame, _ETHERNET_BYTES, _IPV4_BYTES)
    packet.at, packet.end = _ETHERNET_BYTES + _IPV4_BYTES, _ETHERNET_BYTES + be16(header, 2)
    ip.ipv4_fields(packet, header)
    return headers.tcp_header(fragmented, packet, frame)


@inlined
def _is_usual(packet: Packet, frame: Bytes) -> bool:
    """TCP in IPv4 without options, which is no fragment and says where it ends."""
    if frame.size < _ETHERNET_BYTES + _IPV4_BYTES + _TCP_BYTES or be32(frame, 12) >> 8 != _PLAIN_IPV4:
        return False
    header = exactly(frame, _ETHERNET_BYTES, _IPV4_BYTES)
    whole = _IPV4_BYTES <= be16(header, 2) <= packet.end - _ETHERNET_BYTES <= ip.MAX_LENGTH
    return whole and be32(header, 6) & _FRAGMENT_AND_PROTOCOL == TCP


@kernel
def _walk(fragmented: Table, packet: Packet, frame: Bytes, link_type: int) -> int:
    layer = link.first_layer(packet, frame, link_type)
    for _ in range(MAX_HEADERS):
        if layer == ETHERNET:
            packet.source_mac_at = packet.at + 6
            layer = link.next_type(packet, frame, 12, 14)
        if layer == IPV4:
            layer = ip.ipv4(packet, frame)
        elif layer == IPV6:
            layer = ip.ipv6(packet, frame)
        if packet.fragment_offset != 0 and layer >= IP_PROTOCOL:
            return headers.later_fragment(fragmented, packet, layer)
        if layer == IP_PROTOCOL + TCP:
            return headers.tcp_header(fragmented, packet, frame)
        if layer <= MALFORMED or layer == MAC_CONTROL:
            return layer
        if layer == IP_PROTOCOL + UDP:
            layer = headers.udp_header(packet, frame)
            if layer == DONE:
                layer = tunnel.over_udp(packet, frame)
        elif layer >= IP_PROTOCOL:
            layer = _over_ip(packet, frame, layer)
        else:
            layer = _over_link(packet, frame, layer)
    return MALFORMED


@kernel
def _over_ip(packet: Packet, frame: Bytes, layer: int) -> int:
    if layer in ip.EXTENSIONS:
        return ip.extension(packet, frame, layer)
    if layer == tunnel.GRE:
        return tunnel.gre(packet, frame)
    if layer in (tunnel.IP_IN_IP, tunnel.IPV6_IN_IP):
        return ANY_IP
    return MPLS if layer == tunnel.MPLS_IN_IP else UNINTERESTING


@kernel
def _over_link(packet: Packet, frame: Bytes, layer: int) -> int:
    if layer in link.VLAN_TAGS:
        return link.vlan_tag(packet, frame)
    if layer == ANY_IP:
        return ip.by_version(packet, frame)
    if layer in (MPLS, link.MPLS_MULTICAST):
        return link.mpls_labels(packet, frame)
    if layer in (ERSPAN_I, ERSPAN_II, ERSPAN_III):
        return tunnel.erspan(packet, frame, layer)
    if layer == link.ARISTA_HEADER:
        return link.arista_header(packet, frame)
    if layer == link.VN_TAG:
        return link.next_type(packet, frame, 4, 6)
    if layer in (link.E_TAG, link.CISCO_METADATA):
        return link.next_type(packet, frame, 6, 8)
    if layer == link.BACKBONE_TAG:
        packet.at += 4
        return ETHERNET
    if layer == link.PPPOE:
        packet.at += 6
        return PPP
    if layer == PPP:
        return link.ppp(packet, frame)
    return layer if layer == ETHERNET else UNINTERESTING
