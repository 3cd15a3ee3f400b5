"""QUIC. All but sizes and times is encrypted, so each turn gets those and no first content."""

from hoplens_collectors.packets.app import turns
from hoplens_collectors.packets.jit.octets import Bytes, be32, u8
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.flow import CLIENT, INFERENCE, QUIC, Flow
from hoplens_schemas.jit import kernel

_LONG_HEADER = 0x80
_VERSIONS = (1, 0x6B3343CF)
_DRAFTS = 0xFF0000
# A header with a connection id, a tag and an ACK or a few control frames.
_MOST_CONTROL_BYTES = 72
# Past the longest connection id, where the bytes are ciphertext and so differ between packets.
_SAMPLE_AT = 24


@kernel
def datagram(engine: Engine, flow: Flow, direction: int, data: Bytes) -> None:
    if data.size < 5:
        return
    if u8(data, 0) & _LONG_HEADER:
        if flow.protocol != QUIC and (be32(data, 1) in _VERSIONS or be32(data, 1) >> 8 == _DRAFTS):
            flow.protocol, flow.multiplexed = QUIC, True
        return
    size = engine.packet.size
    if flow.protocol != QUIC or flow.purpose != INFERENCE or size <= _MOST_CONTROL_BYTES:
        return
    engine.stamp = engine.packet.time
    if direction == CLIENT:
        reader = flow.sides[CLIENT].reader
        # There is no sequence number to match taps by, so the ciphertext stands in.
        reader.unit_time = engine.stamp
        reader.unit_position = be32(data, _SAMPLE_AT) if data.size >= _SAMPLE_AT + 4 else size
        turns.request_piece(engine, flow, size, size, turns.was_answered(flow, turns.current(engine, flow)))
    else:
        turns.response_piece(engine, flow, size, size)
