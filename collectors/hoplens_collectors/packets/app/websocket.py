"""WebSocket. Messages name no request, so it goes by turns, with pings and other control frames left out.

A server's JSON messages are read as events once one of them has opened a response, as in the Responses and
Realtime APIs. Other messages are known only by their sizes and times.
"""

from hoplens_collectors.packets.app import turns
from hoplens_collectors.packets.app.events import scan_text
from hoplens_collectors.packets.app.exchanges import add_response_bytes
from hoplens_collectors.packets.app.outline import read_outline
from hoplens_collectors.packets.app.pattern import note_chunk
from hoplens_collectors.packets.app.reading import gather, lose_place
from hoplens_collectors.packets.app.signals import judge_event
from hoplens_collectors.packets.jit.octets import Bytes, be16, be64, part, u8
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import SOCKET, STREAM, Exchange
from hoplens_collectors.packets.state.flow import ADRIFT, AT_START, CLIENT, SERVER, Flow
from hoplens_schemas.jit import kernel

_LENGTH, _PAYLOAD = 1, 2
# In a frame's first two bytes.
_FINAL, _COMPRESSED, _OPCODE, _CONTROL_OPCODE = 0x8000, 0x4000, 0x0F00, 0x0800
_CONTINUATION, _TEXT, _CLOSE = 0x0000, 0x0100, 0x0800
# Close codes: an internal error, a restart, "try again later" and a bad gateway.
_SERVER_FAULTS = (1011, 1012, 1013, 1014)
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
        if direction != CLIENT:
            _payload(engine, flow, part(data, 0, used), used)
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
def _payload(engine: Engine, flow: Flow, data: Bytes, span: int) -> None:
    reader, exchange = flow.sides[SERVER].reader, turns.current(engine, flow)
    opcode, at_start = reader.word & _OPCODE, reader.remaining == reader.unit_size
    if opcode == _CLOSE and at_start and data.size >= 2 and not exchange.terminated:
        exchange.error_in_body |= be16(data, 0) in _SERVER_FAULTS
    if reader.word & _CONTROL_OPCODE:
        return
    if opcode != _CONTINUATION:
        exchange.scan.in_data = opcode == _TEXT and not reader.word & _COMPRESSED
    if exchange.scan.in_data and data.size == span:
        exchange.framing, exchange.body_read = SOCKET, True
        if exchange.chunks == 0:
            read_outline(exchange, data, span, True)
        scan_text(engine, exchange, data)
    else:
        exchange.scan.in_data = False


@kernel
def _end_frame(engine: Engine, flow: Flow, direction: int, wire_size: int) -> None:
    reader, exchange = flow.sides[direction].reader, turns.current(engine, flow)
    if reader.word & _CONTROL_OPCODE:
        return
    if direction == CLIENT:
        turns.request_piece(engine, flow, wire_size, wire_size, turns.was_answered(flow, exchange))
    elif exchange.scan.in_data and (exchange.scan.will_close or exchange.scan.erred):
        add_response_bytes(engine, flow, exchange, wire_size, wire_size)
        if reader.word & _FINAL:
            _end_event(engine, exchange)
    else:
        exchange.scan.has_output = False
        turns.response_piece(engine, flow, wire_size, wire_size)


@kernel
def _end_event(engine: Engine, exchange: Exchange) -> None:
    scan = exchange.scan
    has_output = scan.has_output and not exchange.terminated and not scan.closing
    if exchange.chunks == 0 and scan.will_close:
        exchange.kind, exchange.inferred, exchange.logged = STREAM, False, 0
    if has_output:
        note_chunk(exchange, engine.stamp, exchange.response_bytes)
    judge_event(exchange, has_output)
    exchange.terminated |= exchange.error_in_body
    scan.has_output = False
