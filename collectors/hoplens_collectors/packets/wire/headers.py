"""TCP and UDP headers, and the fragments that lack one."""

from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, be64, exactly, rarely, u8
from hoplens_collectors.packets.jit.structs import Table
from hoplens_collectors.packets.state.engine import digest
from hoplens_collectors.packets.state.packet import ACK, TCP, UDP, Packet, fragmented_at
from hoplens_collectors.packets.wire.layers import DONE, IP_PROTOCOL, MALFORMED, UNINTERESTING
from hoplens_schemas.jit import inlined, kernel

_END, _PADDING, _SACK, _TIMESTAMP = 0, 1, 5, 8
_USUAL_TIMESTAMP = 0x0101080A
# The checksum and the urgent pointer need not have been captured.
_TCP_READ_BYTES = 16


@kernel
def seq_diff(a: int, b: int) -> int:
    """How far sequence number a is after b, where they wrap at 32 bits."""
    return (((a & 0xFFFFFFFF) - (b & 0xFFFFFFFF) + 0x80000000) & 0xFFFFFFFF) - 0x80000000


@inlined
def tcp_header(fragmented: Table, packet: Packet, frame: Bytes) -> int:
    at = packet.at
    if at + _TCP_READ_BYTES > frame.size:
        return MALFORMED
    header = exactly(frame, at, _TCP_READ_BYTES)
    header_bytes = (u8(header, 12) >> 4) * 4
    if header_bytes < 20 or at + header_bytes > packet.end:
        return MALFORMED
    packet.transport = TCP
    packet.source_port, packet.destination_port = be16(header, 0), be16(header, 2)
    packet.seq, packet.ack = be32(header, 4), be32(header, 8)
    packet.flags, packet.window = u8(header, 13), be16(header, 14)
    packet.at += header_bytes
    packet.size = packet.end - packet.at
    packet.digest = digest(be64(header, 0) ^ packet.ip_id << 40, be64(header, 8) ^ packet.size << 44)
    _options(packet, frame, at + 20, min(packet.at, frame.size))
    if packet.more_fragments:
        name = _datagram(packet)
        kept = fragmented_at(fragmented, name & (fragmented.capacity - 1))
        kept.digest, kept.base_seq, kept.ack = name, packet.seq - header_bytes, packet.ack
        kept.source_port, kept.destination_port = packet.source_port, packet.destination_port
    return DONE


@inlined
def _options(packet: Packet, frame: Bytes, at: int, end: int) -> None:
    if at + 12 <= end and be32(frame, at) == _USUAL_TIMESTAMP:
        packet.timestamp = be32(frame, at + 4)
        at += 12
    if rarely(at < end):
        _other_options(packet, frame, at, end)
    packet.digest ^= packet.timestamp << 32


@kernel
def _other_options(packet: Packet, frame: Bytes, at: int, end: int) -> None:
    while at + 2 <= end and u8(frame, at) != _END:
        kind, size = u8(frame, at), u8(frame, at + 1)
        if kind == _PADDING:
            size = 1
        elif size < 2 or at + size > end:
            break
        elif kind == _TIMESTAMP and size == 10:
            packet.timestamp = be32(frame, at + 2)
        elif kind == _SACK and size >= 10:
            packet.already_received = _is_dsack(packet, frame, at + 2, size > 10)
            packet.digest = digest(packet.digest, be64(frame, at + 2))
        at += size


@kernel
def _is_dsack(packet: Packet, frame: Bytes, at: int, more_blocks: bool) -> bool:
    """RFC 2883: the first block lies below the acknowledgement, or inside the second block."""
    left, right = be32(frame, at), be32(frame, at + 4)
    if seq_diff(right, packet.ack) <= 0:
        return True
    if not more_blocks or at + 16 > frame.size:
        return False
    return seq_diff(left, be32(frame, at + 8)) >= 0 and seq_diff(right, be32(frame, at + 12)) <= 0


@kernel
def udp_header(packet: Packet, frame: Bytes) -> int:
    at = packet.at
    if at + 8 > min(frame.size, packet.end):
        return MALFORMED
    packet.transport = UDP
    packet.source_port, packet.destination_port = be16(frame, at), be16(frame, at + 2)
    packet.at += 8
    packet.size = packet.end - packet.at
    stated = be16(frame, at + 4) - 8
    # The first fragment stands for the whole datagram.
    if stated >= 0 and (packet.more_fragments or stated < packet.size):
        packet.size = stated
    return DONE


@kernel
def later_fragment(fragmented: Table, packet: Packet, layer: int) -> int:
    """Make a TCP segment of a fragment whose first was seen."""
    name = _datagram(packet)
    kept = fragmented_at(fragmented, name & (fragmented.capacity - 1))
    if layer != IP_PROTOCOL + TCP or kept.digest != name or packet.at > packet.end:
        return UNINTERESTING
    packet.transport, packet.flags, packet.window = TCP, ACK, 1
    packet.source_port, packet.destination_port = kept.source_port, kept.destination_port
    packet.seq, packet.ack = (kept.base_seq + packet.fragment_offset) & 0xFFFFFFFF, kept.ack
    packet.size = packet.end - packet.at
    packet.digest = digest(name, packet.fragment_offset)
    return DONE


@kernel
def _datagram(packet: Packet) -> int:
    return digest(digest(packet.source.low, packet.destination.low), packet.ip_id)
