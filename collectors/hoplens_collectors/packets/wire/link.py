"""Link layers, tags and labels."""

from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, le16, le32, u8
from hoplens_collectors.packets.state.engine import digest
from hoplens_collectors.packets.state.packet import Packet
from hoplens_collectors.packets.wire.layers import (
    ANY_IP,
    ETHERNET,
    FIRST_ETHERTYPE,
    IPV4,
    IPV6,
    MALFORMED,
    MPLS,
    PPP,
    UNINTERESTING,
)
from hoplens_schemas.jit import kernel

# pcap's LINKTYPE_ numbers.
_NULL, ETHERNET_LINK, _PPP, _PPP_HDLC, _CISCO_HDLC, _LOOP = 0, 1, 9, 50, 104, 108
_IPV4, _IPV6, _NFLOG = 228, 229, 239
SLL, SLL2 = 113, 276
_RAW = (12, 14, 101)
SEEN_BEFORE = -1
"""In place of a link type: this packet has passed another of the host's interfaces, and is only counted."""

# AF_INET6 differs between Linux, Windows and the BSDs.
_INET, _INET6 = 2, (10, 23, 24, 28, 30)
_NFLOG_PAYLOAD = 9

VLAN_TAGS = (0x8100, 0x88A8, 0x9100)
ARISTA_HEADER = 0xD28B
PPPOE = 0x8864
MPLS_MULTICAST = 0x8848
VN_TAG, E_TAG, CISCO_METADATA = 0x8926, 0x893F, 0x8909
BACKBONE_TAG = 0x88E7

_SNAP = 0xAAAA0300


@kernel
def next_type(packet: Packet, frame: Bytes, type_at: int, header_bytes: int) -> int:
    """Pass a header that has an EtherType in it."""
    if packet.at + header_bytes > frame.size:
        return MALFORMED
    kind = be16(frame, packet.at + type_at)
    packet.at += header_bytes
    if kind < FIRST_ETHERTYPE and packet.at + 8 <= frame.size and be32(frame, packet.at) == _SNAP:
        kind = be16(frame, packet.at + 6)
        packet.at += 8
    return kind if kind >= FIRST_ETHERTYPE else UNINTERESTING


@kernel
def first_layer(packet: Packet, frame: Bytes, link_type: int) -> int:
    if link_type == ETHERNET_LINK:
        return ETHERNET
    if link_type == SLL:
        packet.source_mac_at = 6
        return next_type(packet, frame, 14, 16)
    if link_type == SLL2:
        packet.source_mac_at = 12
        return next_type(packet, frame, 0, 20)
    if link_type in _RAW or link_type in (_IPV4, _IPV6):
        return ANY_IP
    if link_type in (_PPP, _PPP_HDLC):
        return PPP
    if link_type == _CISCO_HDLC:
        return next_type(packet, frame, 2, 4)
    if link_type == _NFLOG:
        return _nflog(packet, frame)
    if link_type in (_NULL, _LOOP) and frame.size >= 4:
        # The family is in the byte order of the machine that captured.
        family = min(le32(frame, 0), be32(frame, 0))
        packet.at = 4
        return ANY_IP if family == _INET or family in _INET6 else UNINTERESTING
    packet.mirrored = link_type == SEEN_BEFORE
    return UNINTERESTING if packet.mirrored else MALFORMED


@kernel
def _nflog(packet: Packet, frame: Bytes) -> int:
    at = 4
    while at + 4 <= frame.size and le16(frame, at) >= 4:
        if le16(frame, at + 2) == _NFLOG_PAYLOAD:
            packet.at = at + 4
            return ANY_IP
        at += (le16(frame, at) + 3) & ~3
    return MALFORMED


@kernel
def join_network(packet: Packet, number: int) -> None:
    """Note a VLAN id or a tunnel's network id."""
    packet.network = digest(packet.network, number) & 0x7FFFFFFF


@kernel
def note_vlan(packet: Packet, vlan: int) -> None:
    # VLAN 0 only carries a priority.
    if vlan > 0:
        packet.vlan = vlan
        join_network(packet, vlan)


@kernel
def vlan_tag(packet: Packet, frame: Bytes) -> int:
    if packet.at + 2 <= frame.size:
        note_vlan(packet, be16(frame, packet.at) & 0xFFF)
    return next_type(packet, frame, 2, 4)


@kernel
def arista_header(packet: Packet, frame: Bytes) -> int:
    if packet.at + 4 > frame.size:
        return MALFORMED
    if be16(frame, packet.at) != 1:
        return UNINTERESTING
    packet.stamp_at = packet.at
    # Format 1 has 32 bits of seconds, format 2 has 16.
    size = 12 if u8(frame, packet.at + 3) >> 4 == 1 else 10
    return next_type(packet, frame, size, size + 2)


@kernel
def mpls_labels(packet: Packet, frame: Bytes) -> int:
    bottom = False
    while not bottom:
        if packet.at + 5 > frame.size:
            return MALFORMED
        bottom = u8(frame, packet.at + 2) & 1 != 0
        packet.at += 4
    # Nothing names the payload but its first nibble: an IP version, or 0 for a pseudowire.
    nibble = u8(frame, packet.at) >> 4
    if nibble == 0:
        packet.at += 4
        return ETHERNET
    return ANY_IP if nibble in (4, 6) else UNINTERESTING


@kernel
def ppp(packet: Packet, frame: Bytes) -> int:
    if packet.at + 4 > frame.size:
        return MALFORMED
    if be16(frame, packet.at) == 0xFF03:
        packet.at += 2
    # An odd first byte is a protocol number compressed to one byte.
    short = u8(frame, packet.at) & 1 != 0
    protocol = u8(frame, packet.at) if short else be16(frame, packet.at)
    packet.at += 1 if short else 2
    if protocol == 0x21:
        return IPV4
    if protocol == 0x57:
        return IPV6
    return MPLS if protocol == 0x281 else UNINTERESTING
