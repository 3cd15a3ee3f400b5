"""HTTP/1.1. Where it loses its place it goes by turns, until a segment begins with a message."""

from hoplens_collectors.packets.app import fields, turns
from hoplens_collectors.packets.app.body import end_body, request_body, response_body
from hoplens_collectors.packets.app.exchanges import (
    add_bytes,
    add_response_bytes,
    finish,
    open_exchange,
    rename,
)
from hoplens_collectors.packets.app.pattern import note_piece
from hoplens_collectors.packets.app.reading import (
    COLON,
    SPACE,
    extend_name,
    gather_line,
    hex_digit,
    leading_number,
    leading_word,
    lose_place,
    resume,
    trimmed,
)
from hoplens_collectors.packets.jit.octets import Bytes, be16, find, part, u8, word
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import (
    COMPLETE,
    EVENTS,
    LINES,
    PROBE,
    STREAM,
    UNKNOWN,
    UNTYPED,
    Exchange,
    exchange_at,
)
from hoplens_collectors.packets.state.flow import (
    ADRIFT,
    AT_START,
    CLIENT,
    HTTP2,
    SERVER,
    UNSEEN,
    WEBSOCKET,
    Flow,
    Reader,
)
from hoplens_schemas.jit import inlined, kernel

_HEADERS, _CHUNK_SIZE, _TRAILERS, _BODY, _CHUNK = range(1, 6)
_UNTIL_CLOSE = 1 << 62
_CRLF, _LINE_END = 2, word(b"\r\n")
_SIZE_DIGITS, _LEAST_CHUNK = 4, len(b"1\r\nx\r\n")
_METHODS = tuple(
    map(
        word,
        b"GET POST PUT HEAD DELETE OPTIONS PATCH CONNECT TRACE PROPFIND MKCOL COPY MOVE LOCK UNLOCK".split(),
    )
)
_VERSION = word(b"HTTP/1.")
_SWITCHING, _NO_CONTENT, _NOT_MODIFIED = 101, 204, 304


@kernel
def is_request(data: Bytes) -> bool:
    stop = find(part(data, 0, 9), SPACE)
    return stop < min(data.size, 9) and leading_word(part(data, 0, stop)) in _METHODS


@kernel
def is_response(data: Bytes) -> bool:
    return leading_word(part(data, 0, 7)) == _VERSION


@inlined
def whole_chunk(engine: Engine, flow: Flow, data: Bytes, span: int) -> bool:
    """Take a server's segment if it is exactly one small chunk of a body."""
    reader = flow.sides[SERVER].reader
    if reader.phase != _CHUNK_SIZE or reader.have != 0 or data.size != span or span < _LEAST_CHUNK:
        return False
    size = at = 0
    while at < _SIZE_DIGITS and hex_digit(u8(data, at)) >= 0:
        size = size * 16 + hex_digit(u8(data, at))
        at += 1
    start = at + _CRLF
    if size == 0 or be16(data, at) != _LINE_END or start + size + _CRLF != span:
        return False
    exchange = _exchange(engine, reader)
    add_response_bytes(engine, flow, exchange, start + size, start + size)
    response_body(engine, flow, exchange, part(data, start, start + size), size)
    add_response_bytes(engine, flow, exchange, _CRLF, _CRLF)
    return True


@kernel
def step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    side = flow.sides[direction]
    reader = side.reader
    if reader.phase == ADRIFT and not resume(
        engine, reader, is_request(data) if direction == CLIENT else is_response(data)
    ):
        return turns.step(engine, flow, direction, span)
    if reader.phase >= _BODY:
        return _body(engine, flow, direction, data, span)
    phase = int(reader.phase)
    line = gather_line(engine, side, data, span)
    if reader.whole and phase == AT_START and line.size > 0:
        _start_line(engine, flow, direction, line)
        if reader.exchange != NONE:
            _count(engine, flow, direction, side.delivered - reader.unit_position)
    if reader.phase == ADRIFT:
        return _go_by_turns(engine, flow, direction, span)
    if reader.phase != AT_START:
        _count(engine, flow, direction, reader.used)
    if reader.whole and phase != AT_START:
        _line(engine, flow, direction, line)
    return reader.used


@kernel
def _exchange(engine: Engine, reader: Reader) -> Exchange:
    return exchange_at(engine.exchanges, reader.exchange)


@kernel
def _count(engine: Engine, flow: Flow, direction: int, count: int) -> None:
    add_bytes(engine, flow, direction, _exchange(engine, flow.sides[direction].reader), count)


@kernel
def _go_by_turns(engine: Engine, flow: Flow, direction: int, span: int) -> int:
    exchange = _exchange(engine, flow.sides[direction].reader)
    if exchange.index == NONE:
        return turns.step(engine, flow, direction, span)
    _count(engine, flow, direction, span)
    if direction == SERVER:
        counted = exchange.logged + exchange.chunks > 0
        turns.fall_back(exchange)
        if exchange.framing in (EVENTS, LINES):
            exchange.kind = STREAM
        note_piece(engine, flow, exchange, span if counted else exchange.response_bytes)
    return span


@kernel
def _start_line(engine: Engine, flow: Flow, direction: int, line: Bytes) -> None:
    reader = flow.sides[direction].reader
    reader.exchange = NONE
    if not (is_request(line) if direction == CLIENT else is_response(line)):
        lose_place(engine, reader)
        return
    first, rest = part(line, 0, find(line, SPACE)), part(line, find(line, SPACE) + 1, line.size)
    if direction == CLIENT:
        if flow.sides[SERVER].reader.phase == ADRIFT and turns.was_answered(
            flow, turns.current(engine, flow)
        ):
            turns.end_turn(engine, flow)
        exchange = open_exchange(engine, flow, reader.unit_time, reader.unit_position, reader.unit_position)
        fields.note_field(engine, exchange, CLIENT, fields.METHOD, first)
        fields.note_field(engine, exchange, CLIENT, fields.PATH, part(rest, 0, find(rest, SPACE)))
    else:
        exchange = _awaiting(engine, flow)
        fields.note_field(engine, exchange, SERVER, fields.STATUS, rest)
    reader.exchange = exchange.index
    reader.remaining, reader.word = UNKNOWN, False
    if reader.phase != ADRIFT:
        reader.phase = _HEADERS


@kernel
def _awaiting(engine: Engine, flow: Flow) -> Exchange:
    """The oldest request without a final response. Older ones, whose ends were not seen, are over."""
    exchange = exchange_at(engine.exchanges, flow.first_open)
    while exchange.index != NONE and exchange.first_byte != 0 and not 100 <= exchange.status < 200:
        turns.end_unframed(engine, flow, exchange)
        exchange = exchange_at(engine.exchanges, flow.first_open)
    # It may have been opened by turns, or had an interim response.
    exchange.by_turns = exchange.inferred = exchange.with_headers = exchange.terminated = False
    exchange.logged = exchange.pieces = exchange.spaced_pieces = exchange.first_byte = 0
    exchange.framing = UNTYPED
    return exchange


@kernel
def _line(engine: Engine, flow: Flow, direction: int, line: Bytes) -> None:
    reader = flow.sides[direction].reader
    exchange = _exchange(engine, reader)
    if reader.phase == _CHUNK_SIZE:
        size = leading_number(line, 16)
        if size < 0:
            lose_place(engine, reader)
        else:
            reader.phase, reader.remaining = _CHUNK if size else _TRAILERS, size + _CRLF
    elif line.size > 0:
        name, colon = 0, find(line, COLON)
        for at in range(colon):
            name = extend_name(name, u8(line, at))
        value = trimmed(part(line, colon + 1, line.size))
        if name == fields.LENGTH:
            reader.remaining = leading_number(value, 10)
        elif name == fields.TRANSFER:
            reader.word = fields.is_chunked(value)
        else:
            fields.note_field(engine, exchange, direction, name, value)
    elif reader.phase == _TRAILERS:
        _end_message(engine, flow, direction)
    else:
        _end_headers(engine, flow, direction, exchange)


@kernel
def _end_headers(engine: Engine, flow: Flow, direction: int, exchange: Exchange) -> None:
    """The reader holds the Content-Length in `remaining`, and whether the body is chunked in `word`."""
    reader = flow.sides[direction].reader
    if direction == SERVER:
        status = exchange.status
        if status == _SWITCHING or (exchange.method == fields.CONNECT and 200 <= status < 300):
            _switch(engine, flow, exchange)
            return
        if 100 <= status < 200:
            reader.phase = AT_START
            return
        if exchange.method == fields.HEAD or status in (_NO_CONTENT, _NOT_MODIFIED):
            reader.word = reader.remaining = 0
        exchange.content_length = UNKNOWN if reader.word else reader.remaining
        if not reader.word and reader.remaining < 0:
            reader.remaining, exchange.ends_at_close = _UNTIL_CLOSE, True
    if reader.word:
        reader.phase = _CHUNK_SIZE
    elif reader.remaining > 0:
        reader.phase = _BODY
    else:
        _end_message(engine, flow, direction)


@kernel
def _switch(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    for direction in (CLIENT, SERVER):
        flow.sides[direction].reader.phase = AT_START
    if exchange.status == _SWITCHING and exchange.to_http2:
        # The request goes on as stream 1.
        flow.protocol = exchange.protocol = HTTP2
        rename(engine, flow.index, exchange, 1)
        exchange.first_byte = 0
        return
    flow.protocol = WEBSOCKET if exchange.status == _SWITCHING else UNSEEN
    end_body(engine.stamp, exchange)
    # It asks nothing of a model. What follows on the connection does.
    exchange.kind = PROBE
    finish(engine, flow, exchange, COMPLETE)


@kernel
def _body(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    reader = flow.sides[direction].reader
    exchange = _exchange(engine, reader)
    count = min(reader.remaining, span)
    # A chunk's `remaining` includes the line end after it.
    content = max(min(count, reader.remaining - (_CRLF if reader.phase == _CHUNK else 0)), 0)
    _count(engine, flow, direction, content)
    if direction == SERVER:
        response_body(engine, flow, exchange, part(data, 0, content), content)
    else:
        request_body(flow, exchange, part(data, 0, content), content)
    _count(engine, flow, direction, count - content)
    reader.remaining -= count
    if reader.remaining == 0:
        if reader.phase == _CHUNK:
            reader.phase = _CHUNK_SIZE
        else:
            _end_message(engine, flow, direction)
    return count


@kernel
def _end_message(engine: Engine, flow: Flow, direction: int) -> None:
    reader = flow.sides[direction].reader
    reader.phase = AT_START
    exchange = _exchange(engine, reader)
    reader.exchange = NONE
    if direction == SERVER:
        end_body(engine.stamp, exchange)
        finish(engine, flow, exchange, COMPLETE)
