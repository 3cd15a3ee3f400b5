"""The HTTP header fields that matter. No other field's value is kept, and no query string."""

from hoplens_collectors.packets.app.addresses import parse_address
from hoplens_collectors.packets.app.reading import (
    SPACE,
    hex_digit,
    leading_number,
    leading_word,
    name_code,
    trimmed,
)
from hoplens_collectors.packets.jit.octets import Bytes, bytes_of, copy, find, part, put, u8, word, zero
from hoplens_collectors.packets.state.engine import Engine, digest
from hoplens_collectors.packets.state.exchange import (
    EVENTS,
    JSON,
    LINES,
    MESSAGES,
    READ,
    TRACE_FLAGS_AT,
    TRACE_SPAN_AT,
    UNKNOWN,
    WRITE,
    Exchange,
)
from hoplens_collectors.packets.state.flow import CLIENT, GRPC, HTTP2
from hoplens_schemas.jit import kernel
from hoplens_schemas.request_ids import MAX_ID_BYTES

METHOD, PATH, STATUS, GRPC_STATUS = map(name_code, (b":method", b":path", b":status", b"grpc-status"))
_TYPE, LENGTH, _ENCODING, TRANSFER = map(
    name_code, (b"content-type", b"content-length", b"content-encoding", b"transfer-encoding")
)
_AGENT, _REQUEST_ID, _TRACE, _FORWARDED, _UPGRADE = map(
    name_code, (b"user-agent", b"x-request-id", b"traceparent", b"x-forwarded-for", b"upgrade")
)
_KEPT = (
    METHOD,
    PATH,
    STATUS,
    GRPC_STATUS,
    _TYPE,
    LENGTH,
    _ENCODING,
    _AGENT,
    _REQUEST_ID,
    _TRACE,
    _FORWARDED,
    _UPGRADE,
)

GET, HEAD, PUT, POST, CONNECT = map(word, (b"GET", b"HEAD", b"PUT", b"POST", b"CONNECT"))
_EVENT_STREAM, _GRPC, _JSON, _IDENTITY, _CHUNKED, _H2C = map(
    word, (b"event-st", b"grpc", b"json", b"identity", b"chunked", b"h2c")
)
_JSON_LINES = (
    word(b"x-ndjson"),
    word(b"ndjson"),
    word(b"jsonl"),
    word(b"x-jsonl"),
    word(b"jsonline"),
    word(b"x-jsonli"),
)
_SLASH, _QUESTION, _HASH, _SEMICOLON, _COMMA = b"/?#;,"
_LOWER_CASE = word(b" " * 7)
_TRACE_ID_AT = len(b"00-")


@kernel
def is_chunked(codings: Bytes) -> bool:
    return leading_word(part(codings, codings.size - 7, codings.size)) | _LOWER_CASE == _CHUNKED


@kernel
def is_kept(engine: Engine, name: int) -> bool:
    return name in _KEPT or name == engine.tenant_field


@kernel
def note_field(engine: Engine, exchange: Exchange, direction: int, name: int, value: Bytes) -> None:
    if name == engine.tenant_field:
        # A gateway's own header comes after one that the client wrote, or in its response.
        zero(bytes_of(exchange.tenant))
        copy(bytes_of(exchange.tenant), value)
    elif name == _TYPE:
        _note_type(exchange, direction, value)
    elif name == _REQUEST_ID:
        if exchange.request_id == 0:
            exchange.request_id = text_hash(part(value, 0, MAX_ID_BYTES))
    elif direction == CLIENT:
        _note_request_field(exchange, name, value)
    elif name == STATUS:
        status = leading_number(value, 10)
        exchange.status = status if 100 <= status <= 999 else UNKNOWN
        exchange.failed = status >= 400
    elif name == LENGTH:
        exchange.content_length = leading_number(value, 10)
    elif name == GRPC_STATUS:
        exchange.grpc_status = min(leading_number(value, 10), 255)
    elif name == _ENCODING and leading_word(value) != _IDENTITY:
        exchange.compressed = True
    elif name == _UPGRADE:
        exchange.to_http2 = leading_word(value) == _H2C


@kernel
def _note_type(exchange: Exchange, direction: int, value: Bytes) -> None:
    subtype = trimmed(part(value, find(value, _SLASH) + 1, find(value, _SEMICOLON)))
    name = leading_word(subtype)
    is_grpc = leading_word(part(subtype, 0, 4)) == _GRPC
    if is_grpc and exchange.protocol == HTTP2:
        exchange.protocol = GRPC
    if direction == CLIENT:
        return
    if is_grpc:
        exchange.framing = MESSAGES
    elif name == _EVENT_STREAM:
        exchange.framing = EVENTS
    elif name in _JSON_LINES:
        exchange.framing = LINES
    elif name == _JSON:
        exchange.framing = JSON


@kernel
def _note_request_field(exchange: Exchange, name: int, value: Bytes) -> None:
    if name == METHOD:
        exchange.method = leading_word(value)
        exchange.operation = (
            READ if exchange.method == GET else WRITE if exchange.method in (PUT, POST) else 0
        )
    elif name == PATH:
        stop = min(find(value, _QUESTION), find(value, _HASH), find(value, _SEMICOLON))
        copy(bytes_of(exchange.route), part(value, 0, stop))
    elif name == _AGENT:
        copy(bytes_of(exchange.agent), part(value, 0, min(find(value, _SLASH), find(value, SPACE))))
    elif name == _TRACE:
        _note_trace(exchange, value)
    elif name == _FORWARDED:
        # The last address is the one that the nearest proxy saw. A client may have written the others.
        while find(value, _COMMA) < value.size:
            value = part(value, find(value, _COMMA) + 1, value.size)
        parse_address(trimmed(value), exchange.forwarded)


@kernel
def _note_trace(exchange: Exchange, value: Bytes) -> None:
    """All stays zero, which is no valid id, unless each of the three fields has its hex digits."""
    trace = bytes_of(exchange.trace)
    for at in range(trace.size):
        digits = _TRACE_ID_AT + 2 * at + (at >= TRACE_SPAN_AT) + (at >= TRACE_FLAGS_AT)
        if digits + 2 > value.size or min(hex_digit(u8(value, digits)), hex_digit(u8(value, digits + 1))) < 0:
            zero(trace)
            return
        put(trace, at, hex_digit(u8(value, digits)) << 4 | hex_digit(u8(value, digits + 1)))


@kernel
def text_hash(text: Bytes) -> int:
    """The same as `request_id_hash`."""
    hash = 0
    for at in range(0, text.size, 8):
        hash = digest(hash, leading_word(part(text, at, text.size)))
    return hash
