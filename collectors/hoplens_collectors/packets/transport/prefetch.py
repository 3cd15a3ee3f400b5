"""Brings the state of frames to come into the CPU's cache. It changes no result.

With thousands of connections, waiting for their memory is most of a packet's cost.
"""

from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, bytes_of, part, prefetch, u8
from hoplens_collectors.packets.jit.pools import NONE, first_with
from hoplens_collectors.packets.state.engine import LOOK_AHEAD, Engine, keyed_hash
from hoplens_collectors.packets.state.exchange import exchange_at
from hoplens_collectors.packets.state.fabric import port_at
from hoplens_collectors.packets.state.flow import flow_at
from hoplens_collectors.packets.state.packet import IPV4_MAPPED, TCP, frame_at
from hoplens_collectors.packets.wire.layers import IPV4
from hoplens_schemas.jit import kernel

_LINE_BYTES = 64
# Ethernet, and IPv4 without options. Other frames go without.
_TYPE_AT, _PROTOCOL_AT, _ADDRESSES_AT, _PORTS_AT = 12, 23, 26, 34


@kernel
def _warm(memory: Bytes) -> None:
    for at in range(0, memory.size, _LINE_BYTES):
        prefetch(memory, at)


@kernel
def look_ahead(engine: Engine, data: Bytes) -> None:
    """Fetch the flow of a frame that is some way off, and the exchange of one that is nearer."""
    nearer = engine.upcoming[(engine.cursor + LOOK_AHEAD // 2) % LOOK_AHEAD]
    if nearer != NONE:
        _warm(bytes_of(exchange_at(engine.exchanges, flow_at(engine.flows, nearer).first_open)))
    index = NONE
    if engine.cursor + 2 * LOOK_AHEAD < engine.frames.count:
        prefetch(data, frame_at(engine.frames, engine.cursor + 2 * LOOK_AHEAD).offset + _PROTOCOL_AT)
        frame = frame_at(engine.frames, engine.cursor + LOOK_AHEAD)
        index = _likely_flow(engine, part(data, frame.offset, frame.offset + frame.captured))
    if index == engine.upcoming[(engine.cursor + LOOK_AHEAD - 1) % LOOK_AHEAD]:
        index = NONE
    if index != NONE:
        _warm(bytes_of(flow_at(engine.flows, index)))
    engine.upcoming[engine.cursor % LOOK_AHEAD] = index


@kernel
def _likely_flow(engine: Engine, frame: Bytes) -> int:
    """It fetches the frame's port on the way."""
    if frame.size < _PORTS_AT + 4 or be16(frame, _TYPE_AT) != IPV4 or u8(frame, _PROTOCOL_AT) != TCP:
        return NONE
    hash, address = TCP, engine.spare_address
    for end in range(2):
        address.low = IPV4_MAPPED | be32(frame, _ADDRESSES_AT + 4 * end)
        hash ^= keyed_hash(engine, address, be16(frame, _PORTS_AT + 2 * end))
    _warm(bytes_of(port_at(engine.ports, first_with(engine.port_buckets, keyed_hash(engine, address, 0)))))
    return first_with(engine.flow_buckets, hash)
