"""WebSocket. Messages name no request, so it goes by turns, with pings and other control frames left out."""

from hoplens_collectors.packets.app import turns
from hoplens_collectors.packets.app.reading import gather, lose_place
from hoplens_collectors.packets.jit.octets import Bytes, be16, be64, u8
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.flow import ADRIFT, AT_START, CLIENT, Flow
from hoplens_schemas.jit import kernel

_LENGTH, _PAYLOAD = 1, 2
_CONTROL_OPCODE = 0x0800
_MASKED = 0x80
_SHORT_LENGTH, _LONG_LENGTH = 126, 127
_MAX_FRAME = 1 << 40


@kernel
def step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    side = flow.sides[direction]
    reader = side.reader
    if reader.phase == ADRIFT:
        return turns.step(engine, flow, direction, span)
    if reader.phase == _PAYLOAD:
        used = min(reader.remaining, span)
        reader.remaining -= used
    else:
        want = 8 if reader.phase == _LENGTH and reader.word & 0x7F == _LONG_LENGTH else 2
        head = gather(engine, side, data, span, want)
        used = int(reader.used)
        if not reader.whole:
            return used
        if head.size < want or (want == 8 and not 0 <= be64(head, 0) < _MAX_FRAME):
            lose_place(engine, reader)
            return turns.step(engine, flow, direction, span)
        if reader.phase == AT_START:
            reader.word, reader.unit_size = be16(head, 0), u8(head, 1) & 0x7F
            if reader.unit_size >= _SHORT_LENGTH:
                reader.phase = _LENGTH
                return used
        else:
            reader.unit_size = be64(head, 0) if want == 8 else be16(head, 0)
        reader.phase, reader.remaining = _PAYLOAD, reader.unit_size + (4 if reader.word & _MASKED else 0)
    if reader.remaining == 0:
        reader.phase = AT_START
        _end_frame(engine, flow, direction, side.delivered + used - reader.unit_position)
    return used


@kernel
def _end_frame(engine: Engine, flow: Flow, direction: int, wire_size: int) -> None:
    reader = flow.sides[direction].reader
    if reader.word & _CONTROL_OPCODE:
        return
    if direction == CLIENT:
        turns.request_piece(
            engine, flow, wire_size, reader.unit_size, turns.was_answered(flow, turns.current(engine, flow))
        )
    else:
        turns.response_piece(engine, flow, wire_size, reader.unit_size)
