"""Decodes each frame a few ahead of its turn, so that its state can be fetched from memory meanwhile."""

from hoplens_collectors.packets.jit.octets import (
    LINE_BYTES,
    Bytes,
    bytes_of,
    exactly,
    fold,
    prefetch,
    rarely,
    zero,
)
from hoplens_collectors.packets.state.engine import Engine, digest, disguised, packet_of
from hoplens_collectors.packets.state.packet import Packet, frame_at
from hoplens_collectors.packets.transport.prefetch import warm_upcoming
from hoplens_collectors.packets.wire.decode import decode
from hoplens_collectors.packets.wire.layers import UNINTERESTING
from hoplens_collectors.packets.wire.link import SLL, SLL2, note_vlan
from hoplens_schemas.jit import inlined, kernel

# How many frames before it is decoded a frame's own bytes are fetched.
_HEADERS_AHEAD = 12
_INDEX_AHEAD_BYTES = 512


@inlined
def decode_ahead(engine: Engine, data: Bytes, number: int) -> None:
    later = frame_at(engine.frames, min(number + _HEADERS_AHEAD, engine.frames.count - 1))
    prefetch(bytes_of(later), _INDEX_AHEAD_BYTES)
    prefetch(data, later.offset)
    prefetch(data, later.offset + LINE_BYTES)
    frame, packet = frame_at(engine.frames, number), packet_of(engine, number)
    zero(bytes_of(packet))
    packet.time, packet.length, packet.end = frame.time, frame.length, frame.length
    # A frame that raises an error is not decoded again, and passes as one of no interest.
    engine.decoded, packet.layer = number + 1, UNINTERESTING
    content = exactly(data, frame.offset, frame.captured)
    packet.content_address, packet.content_size = content
    note_vlan(packet, frame.vlan)
    packet.layer = decode(engine.fragmented, packet, content, frame.link_type)
    if rarely(frame.link_type in (SLL, SLL2)):
        # A host shows a connection both inside its overlay and outside it.
        packet.network = 0
    _add_hashes(engine, packet)
    warm_upcoming(engine, number)


@kernel
def _add_hashes(engine: Engine, packet: Packet) -> None:
    source, destination = disguised(engine, packet.source), disguised(engine, packet.destination)
    # A product is the same in both directions.
    packet.flow_hash = fold(source ^ packet.source_port, destination ^ packet.destination_port)
    packet.digest = digest(packet.digest ^ packet.network, packet.source.low ^ packet.destination.low << 16)
