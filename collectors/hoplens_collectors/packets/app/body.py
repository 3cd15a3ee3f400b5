"""The bodies of a request and its response in clear text, on either version of HTTP."""

from hoplens_collectors.packets.app.events import scan_text
from hoplens_collectors.packets.app.grpc import read_messages
from hoplens_collectors.packets.app.outline import FINISHED, read_outline
from hoplens_collectors.packets.app.pattern import note_chunk, note_piece
from hoplens_collectors.packets.app.reading import LF, leading_word, trimmed
from hoplens_collectors.packets.app.template import read_events
from hoplens_collectors.packets.jit.octets import Bytes, bytes_of, part, word, zero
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
    UNTYPED,
    WRITE,
    Exchange,
)
from hoplens_collectors.packets.state.flow import STORAGE, Flow
from hoplens_schemas.jit import kernel

_EVENT_STARTS = (word(b"data:"), word(b"event"))
# A JSON answer names its model near its start, and has its token counts at its end.
_JSON_HEAD_BYTES = _JSON_TAIL_BYTES = 16_384
# gzip's header, and the empty block with which a compressor flushes when it has nothing to say.
_GZIP_HEADER_BYTES, _EMPTY_BLOCK_BYTES = 10, 5
_OK = 200


@kernel
def request_body(flow: Flow, exchange: Exchange, data: Bytes, span: int) -> None:
    if flow.purpose == STORAGE:
        exchange.moved += span if exchange.operation == WRITE else 0
    elif exchange.first_byte == 0:
        read_outline(exchange, data, span, False)


@kernel
def response_body(engine: Engine, flow: Flow, exchange: Exchange, data: Bytes, span: int) -> None:
    """Take `span` bytes of it, which `response_bytes` already includes."""
    if span == 0:
        return
    if flow.purpose == STORAGE:
        exchange.moved += span if exchange.operation == READ else 0
        return
    if exchange.moved == 0 and not _begin_body(exchange, data, span):
        return
    exchange.moved += span
    if exchange.framing == MESSAGES:
        read_messages(engine, exchange, data, span)
    elif exchange.framing in (EVENTS, LINES):
        _events(engine, flow, exchange, data, span)
    elif not exchange.compressed or min(span, exchange.moved - _GZIP_HEADER_BYTES) > _EMPTY_BLOCK_BYTES:
        _unframed(engine, flow, exchange, data, span)


@kernel
def _begin_body(exchange: Exchange, data: Bytes, span: int) -> bool:
    """False for the blanks with which a server keeps the connection alive before a JSON answer."""
    if (
        exchange.framing == JSON
        and exchange.content_length < 0
        and data.size == span
        and trimmed(data).size == 0
    ):
        return False
    zero(bytes_of(exchange.outline))
    exchange.scan.recent = LF
    if exchange.compressed:
        if exchange.framing in (EVENTS, LINES):
            exchange.kind, exchange.inferred = STREAM, True
        exchange.framing = OPAQUE
    elif exchange.framing in (UNTYPED, JSON) and leading_word(part(data, 0, 5)) in _EVENT_STARTS:
        exchange.framing = EVENTS
    exchange.body_read = exchange.framing != OPAQUE and data.size == span
    return True


@kernel
def _unframed(engine: Engine, flow: Flow, exchange: Exchange, data: Bytes, span: int) -> None:
    if exchange.framing != OPAQUE and exchange.moved - span < _JSON_HEAD_BYTES:
        read_outline(exchange, part(data, 0, _JSON_HEAD_BYTES), min(span, _JSON_HEAD_BYTES), True)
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
    if exchange.chunks == 0 and exchange.outline.state != FINISHED:
        read_outline(exchange, data, span, True)
    if data.size == span:
        read_events(engine, exchange, data)
    elif engine.in_gap:
        exchange.blind |= exchange.chunks == 0
        exchange.inferred = True
    else:
        # The snap length cuts the events, so only their sizes and times are left.
        exchange.framing, exchange.inferred, exchange.body_read = OPAQUE, True, False
        note_piece(engine, flow, exchange, span)


@kernel
def end_body(time: int, exchange: Exchange) -> None:
    """The response has ended by its own framing."""
    exchange.terminated = True
    if exchange.framing in (EVENTS, LINES) and exchange.content_length != 0:
        exchange.kind = STREAM
        exchange.scan.will_close |= exchange.moved == 0 and exchange.status == _OK
        # The last event may lack its line end.
        exchange.error_in_body |= exchange.scan.erred and not exchange.scan.succeeded
        exchange.scan.closed |= exchange.scan.closing
        return
    exchange.error_in_body |= exchange.scan.erred and exchange.outline.has_error
    if exchange.logged == 0 and exchange.kind != STREAM:
        exchange.kind = UNARY
        if exchange.chunks == 0:
            note_chunk(exchange, time, exchange.response_bytes)
        exchange.last_content = time
