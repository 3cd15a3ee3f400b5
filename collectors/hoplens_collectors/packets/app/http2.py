"""HTTP/2 and gRPC in clear text, split by stream."""

from hoplens_collectors.packets.app.body import end_body, request_body, response_body
from hoplens_collectors.packets.app.exchanges import (
    add_bytes,
    find_exchange,
    finish,
    open_exchange,
)
from hoplens_collectors.packets.app.hpack import decode_headers, forget_headers
from hoplens_collectors.packets.app.reading import gather, lose_place, resume
from hoplens_collectors.packets.jit.octets import Bytes, be32, be64, bytes_of, copy, part, u8, word
from hoplens_collectors.packets.jit.pools import NONE, take
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import (
    CLIENT_LEFT,
    COMPLETE,
    MESSAGES,
    SERVER_CLOSED,
    Exchange,
    exchange_at,
)
from hoplens_collectors.packets.state.flow import ADRIFT, AT_START, CLIENT, GRPC, Flow, Reader
from hoplens_schemas.jit import kernel

PREFACE = word(b"PRI * HT")
_PREFACE_BYTES = 24
_HEADER_BYTES = 9
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PUSH_PROMISE, _CONTINUATION = 0, 1, 3, 4, 5, 9
_IGNORED = 0xFF
_END_STREAM, _PADDED, _PRIORITY = 0x01, 0x08, 0x20
_KNOWN_FLAGS = 0x2D
_IN_FRAME = 1
_STREAM_MASK = 0x7FFFFFFF


@kernel
def _kind(reader: Reader) -> int:
    """The reader's `word` holds a frame's padding, type, flags and stream."""
    return reader.word >> 40 & 0xFF


@kernel
def _flags(reader: Reader) -> int:
    return reader.word >> 32 & 0xFF


@kernel
def is_frames(data: Bytes, span: int) -> bool:
    """Whether a segment is made of whole frames, the first of them a request's or an answer's."""
    if data.size != span or not _may_be_frames(data, span):
        return False
    return u8(data, 3) <= _HEADERS and u8(data, 8) & 1 != 0


@kernel
def _may_be_frames(data: Bytes, span: int) -> bool:
    """Whether all the frame headers that were captured of a segment fit it. Enough where HTTP/2 is known."""
    at = 0
    while at + _HEADER_BYTES <= data.size:
        if u8(data, at + 3) > _CONTINUATION or u8(data, at + 4) & ~_KNOWN_FLAGS or u8(data, at + 5) != 0:
            return False
        at += _HEADER_BYTES + (be32(data, at) >> 8)
    return 0 < at <= span and (at == span or data.size < span) and be64(data, 1) != 0


@kernel
def is_greeting(data: Bytes) -> bool:
    """Whether these bytes begin with SETTINGS, which a server may send before the client has spoken."""
    if data.size < _HEADER_BYTES or be32(data, 5) != 0 or u8(data, 4) != 0:
        return False
    return u8(data, 3) == _SETTINGS and (be32(data, 0) >> 8) % 6 == 0 and be32(data, 0) >> 8 < 256


@kernel
def step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    reader = flow.sides[direction].reader
    if reader.phase == ADRIFT and not resume(engine, reader, _may_be_frames(data, span)):
        return span
    if reader.phase == AT_START:
        header = gather(engine, flow.sides[direction], data, span, _HEADER_BYTES)
        used = int(reader.used)
        if not reader.whole:
            return used
        if header.size < _HEADER_BYTES or not _begin_frame(engine, flow, direction, header):
            _lose_frames(engine, flow, direction)
            return span
    else:
        used = min(reader.remaining, span)
        _payload(engine, flow, direction, part(data, 0, used), used)
        reader.remaining -= used
    if reader.remaining == 0:
        _end_frame(engine, flow, direction)
    return used


@kernel
def _lose_frames(engine: Engine, flow: Flow, direction: int) -> None:
    reader = flow.sides[direction].reader
    lose_place(engine, reader)
    forget_headers(engine, reader.table)
    exchange = exchange_at(engine.exchanges, flow.first_open)
    # What was missed may have been any stream's first output.
    while exchange.index != NONE and direction != CLIENT:
        exchange.blind |= exchange.chunks + exchange.logged == 0
        exchange = exchange_at(engine.exchanges, exchange.following)


@kernel
def _begin_frame(engine: Engine, flow: Flow, direction: int, header: Bytes) -> bool:
    reader = flow.sides[direction].reader
    reader.phase, reader.exchange = _IN_FRAME, NONE
    if be64(header, 0) == PREFACE:
        reader.word, reader.remaining = _IGNORED << 40, _PREFACE_BYTES - _HEADER_BYTES
        return True
    reader.word, reader.unit_size = be64(header, 1) & 0xFFFFFFFFFFFF, be32(header, 0) >> 8
    reader.remaining = reader.unit_size
    kind, stream = _kind(reader), reader.word & _STREAM_MASK
    if kind not in (_DATA, _HEADERS, _CONTINUATION, _RST_STREAM):
        # Unknown types are allowed, but a long one is more likely a lost place.
        return kind <= _CONTINUATION or reader.unit_size <= 0xFFFF
    exchange = find_exchange(engine, flow, stream)
    if direction == CLIENT and kind == _HEADERS and exchange.index == NONE:
        exchange = open_exchange(engine, flow, reader.unit_time, reader.unit_position, stream)
    elif (
        direction == CLIENT
        and kind == _DATA
        and reader.unit_size > 0
        and exchange.protocol == GRPC
        and (exchange.chunks > 0 or exchange.error_in_body)
    ):
        exchange = _next_call(engine, flow, exchange)
    reader.exchange = exchange.index
    if kind != _RST_STREAM and (direction != CLIENT or reader.unit_size > 0):
        add_bytes(engine, flow, direction, exchange, _HEADER_BYTES)
    return stream != 0


@kernel
def _next_call(engine: Engine, flow: Flow, answered: Exchange) -> Exchange:
    """A client that writes again on a gRPC stream that has answered, as Triton's do, makes a new request."""
    if answered.index == NONE:
        return answered
    reader, stream = flow.sides[CLIENT].reader, answered.id
    exchange = open_exchange(engine, flow, reader.unit_time, reader.unit_position, stream)
    exchange.protocol, exchange.framing = GRPC, MESSAGES
    exchange.method, exchange.status, exchange.scan.number = (
        answered.method,
        answered.status,
        answered.scan.number,
    )
    copy(bytes_of(exchange.route), bytes_of(answered.route))
    copy(bytes_of(exchange.agent), bytes_of(answered.agent))
    copy(bytes_of(exchange.tenant), bytes_of(answered.tenant))
    # Messages name no call, so the answers are given to the newest.
    exchange.inferred = True
    end_body(max(answered.last_content, answered.first_byte), answered)
    finish(engine, flow, answered, COMPLETE)
    return exchange


@kernel
def _payload(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> None:
    reader = flow.sides[direction].reader
    kind, flags, done = _kind(reader), _flags(reader), reader.unit_size - reader.remaining
    if kind not in (_DATA, _HEADERS, _CONTINUATION, _PUSH_PROMISE):
        return
    exchange = exchange_at(engine.exchanges, reader.exchange)
    if kind != _PUSH_PROMISE:
        add_bytes(engine, flow, direction, exchange, span)
    padded = flags & _PADDED != 0 and kind != _CONTINUATION
    if padded and done == 0 and data.size > 0:
        reader.word |= u8(data, 0) << 48
    lead = padded + (5 if kind == _HEADERS and flags & _PRIORITY else 0) + (4 if kind == _PUSH_PROMISE else 0)
    start, stop = max(lead - done, 0), min(reader.unit_size - (reader.word >> 48) - done, span)
    content = part(data, start, stop)
    if kind != _DATA:
        if reader.table == NONE:
            reader.table = take(engine.header_tables)
            engine.counts.overflows += reader.table == NONE
        decode_headers(engine, reader.table, exchange, direction, content)
        if content.size < stop - start:
            forget_headers(engine, reader.table)
    elif direction != CLIENT:
        response_body(engine, flow, exchange, content, max(stop - start, 0))
    else:
        request_body(flow, exchange, content, max(stop - start, 0))


@kernel
def _end_frame(engine: Engine, flow: Flow, direction: int) -> None:
    reader = flow.sides[direction].reader
    reader.phase = AT_START
    exchange = exchange_at(engine.exchanges, reader.exchange)
    if _kind(reader) == _RST_STREAM:
        finish(
            engine,
            flow,
            exchange,
            COMPLETE if exchange.terminated else CLIENT_LEFT if direction == CLIENT else SERVER_CLOSED,
        )
    elif direction != CLIENT and _kind(reader) <= _HEADERS and _flags(reader) & _END_STREAM:
        end_body(engine.stamp, exchange)
        finish(engine, flow, exchange, COMPLETE)
