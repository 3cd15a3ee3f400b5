"""A response's body in clear text, on either version of HTTP."""

from hoplens_collectors.packets.app.events import scan_text
from hoplens_collectors.packets.app.pattern import note_chunk, note_piece
from hoplens_collectors.packets.app.reading import LF, leading_word
from hoplens_collectors.packets.jit.octets import Bytes, part, u8, word
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import (
    EVENTS,
    JSON,
    LINES,
    MESSAGES,
    OPAQUE,
    READ,
    STREAM,
    UNARY,
    UNKNOWN_KIND,
    UNTYPED,
    Exchange,
)
from hoplens_collectors.packets.state.flow import STORAGE, Flow
from hoplens_schemas.jit import kernel

_EVENT_STARTS = (word(b"data:"), word(b"event"))
# Token counts stand at the end of a JSON answer.
_JSON_TAIL_BYTES = 16_384
_MESSAGE_PREFIX_BYTES = 5


@kernel
def response_body(engine: Engine, flow: Flow, exchange: Exchange, data: Bytes, span: int) -> None:
    """Take `span` bytes of it, which `response_bytes` already includes."""
    if span == 0:
        return
    if flow.purpose == STORAGE:
        exchange.moved += span if exchange.operation == READ else 0
        return
    if exchange.moved == 0:
        exchange.scan.recent = LF
        if exchange.framing in (UNTYPED, JSON) and leading_word(part(data, 0, 5)) in _EVENT_STARTS:
            exchange.framing = EVENTS
    exchange.moved += span
    if exchange.framing == MESSAGES:
        _messages(engine, exchange, data, span)
    elif exchange.framing in (EVENTS, LINES):
        _events(engine, flow, exchange, data, span)
    else:
        if exchange.framing != OPAQUE and exchange.content_length - exchange.moved < _JSON_TAIL_BYTES:
            scan_text(engine, exchange, data)
        if exchange.content_length < 0 or exchange.kind == STREAM:
            note_piece(engine, flow, exchange, span)
        elif exchange.chunks == 0:
            exchange.blind |= engine.in_gap
            note_chunk(exchange, engine.stamp, exchange.response_bytes - span + 1)


@kernel
def _events(engine: Engine, flow: Flow, exchange: Exchange, data: Bytes, span: int) -> None:
    exchange.kind = STREAM
    if data.size == span:
        scan_text(engine, exchange, data)
    elif engine.in_gap:
        exchange.blind |= exchange.chunks == 0
        exchange.inferred = True
    else:
        # The snap length cuts the events, so only their sizes and times are left.
        exchange.framing, exchange.inferred = OPAQUE, True
        note_piece(engine, flow, exchange, span)


@kernel
def _messages(engine: Engine, exchange: Exchange, data: Bytes, span: int) -> None:
    """gRPC: each message follows a flag byte and its length. An empty one is no output."""
    scan, at = exchange.scan, 0
    while at < span:
        if scan.number > 0:
            count = min(scan.number, span - at)
            scan.number -= count
            at += count
            if scan.number == 0:
                note_chunk(exchange, engine.stamp, exchange.response_bytes - span + at)
        elif at < data.size:
            scan.recent = scan.recent << 8 | u8(data, at)
            scan.expecting += 1
            at += 1
            if scan.expecting == _MESSAGE_PREFIX_BYTES:
                scan.number, scan.expecting = scan.recent & 0xFFFFFFFF, 0
        else:
            # The length was not captured. Take the rest of the frame for the message.
            scan.number, scan.expecting, exchange.inferred = span - at, 0, True
            exchange.blind |= engine.in_gap and exchange.chunks == 0
    exchange.kind = STREAM if exchange.chunks > 1 else UNKNOWN_KIND


@kernel
def end_body(time: int, exchange: Exchange) -> None:
    """The response has ended by its own framing."""
    exchange.terminated = True
    if exchange.framing in (EVENTS, LINES) and exchange.content_length != 0:
        exchange.kind = STREAM
    elif exchange.logged == 0 and exchange.kind != STREAM:
        exchange.kind = UNARY
        if exchange.chunks == 0:
            note_chunk(exchange, time, exchange.response_bytes)
        exchange.last_content = time
