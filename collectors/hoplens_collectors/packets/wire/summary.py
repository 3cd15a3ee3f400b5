"""Every frame's innermost addresses and transport header as an array, for code outside the engine."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.frames import Frames
from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, bytes_of, part, u8, view, zero
from hoplens_collectors.packets.jit.structs import Int8, Int32, Struct, Table, accessor, attach
from hoplens_collectors.packets.state.engine import digest, set_address
from hoplens_collectors.packets.state.packet import Address, Fragmented, Packet, frame_at
from hoplens_collectors.packets.wire.decode import decode
from hoplens_collectors.packets.wire.layers import DONE
from hoplens_collectors.packets.wire.link import SLL, SLL2
from hoplens_schemas.jit import entry, kernel

_FRAGMENTED_ROWS = 256
_OUTGOING = 4


class Header(Struct):
    """All zeros for a frame that is neither TCP nor UDP. The hashes are the same in every run."""

    source: Address
    destination: Address
    flow: int
    """A hash of both endpoints, the same in both directions."""
    sender: int
    """A hash of both endpoints that differs by direction."""
    content: int
    """A hash of the TCP header's fields that forwarding and NAT leave alone."""
    seq: int
    ack: int
    timestamp: int
    size: Int32
    source_port: Int32
    destination_port: Int32
    interface: Int32
    """In a capture of all interfaces, a hash of where and which way it passed. Else 0."""
    interface_index: Int32
    flags: Int32
    transport: Int8
    direction: Int8
    """0 or 1, and the other for its answers."""
    outgoing: bool
    routed: bool
    """It has passed a router or a tunnel."""


class _Job(Struct):
    packet: Packet
    frames: Table
    headers: Table
    fragmented: Table


header_at = accessor(Header)
Headers = NDArray[np.void]


def headers_of(frames: Frames) -> Headers:
    headers, fragmented = np.zeros(len(frames), Header.dtype), np.zeros(_FRAGMENTED_ROWS, Fragmented.dtype)
    job: Any = np.zeros(1, _Job.dtype)[0]
    for name, rows in (("frames", frames.index), ("headers", headers), ("fragmented", fragmented)):
        attach(job[name], rows, count=len(rows))
    _decode_all(job, view(frames.data))
    return headers


@entry
def _decode_all(job: _Job, data: Bytes) -> int:
    packet = job.packet
    for number in range(job.frames.count):
        frame = frame_at(job.frames, number)
        content = part(data, frame.offset, frame.offset + frame.captured)
        zero(bytes_of(packet))
        packet.length = packet.end = frame.length
        if decode(job.fragmented, packet, content, frame.link_type) == DONE:
            header = header_at(job.headers, number)
            _summarise(header, packet)
            if frame.link_type in (SLL, SLL2):
                _locate(header, packet, content, frame.link_type)
    return 0


@kernel
def _summarise(header: Header, packet: Packet) -> None:
    set_address(header.source, packet.source)
    set_address(header.destination, packet.destination)
    header.source_port, header.destination_port = packet.source_port, packet.destination_port
    source = digest(digest(packet.source.high, packet.source.low), packet.source_port)
    destination = digest(digest(packet.destination.high, packet.destination.low), packet.destination_port)
    header.flow = digest(min(source, destination) ^ packet.transport, max(source, destination))
    header.sender, header.direction = digest(source, destination), source > destination
    header.seq, header.ack, header.timestamp = packet.seq, packet.ack, packet.timestamp
    header.size, header.flags, header.transport = packet.size, packet.flags, packet.transport
    header.content = digest(
        digest(packet.seq << 32 | packet.ack, packet.timestamp << 32 | packet.size),
        packet.ip_id << 8 | packet.flags,
    )
    # Hosts begin at 64, 128 or 255.
    header.routed = (packet.hop_limit & 0xFF) not in (64, 128, 255) or (
        packet.network != 0 and packet.vlan == 0
    )


@kernel
def _locate(header: Header, packet: Packet, frame: Bytes, link_type: int) -> None:
    """Version 1 of the cooked header names no interface, so the sender's MAC address stands in for it."""
    if link_type == SLL2:
        kind, place = u8(frame, 10), be32(frame, 4)
        header.interface_index = place
    else:
        kind, place = be16(frame, 0), be16(frame, 6) << 32 | be32(frame, 8)
    header.outgoing = kind == _OUTGOING
    header.interface = digest(place << 8 | kind, packet.network) | 1
