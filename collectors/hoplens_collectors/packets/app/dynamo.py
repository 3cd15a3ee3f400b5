"""NVIDIA Dynamo's TCP planes, between its frontend and its workers.

The frontend sends each request on a lasting connection, and names a subject in it. The worker opens a new
connection back, names that subject and sends the answer there. The exchange moves over to that connection,
and keeps the addresses of the first.

A request is a path and JSON headers, each after a 16-bit length, a 32-bit length, and a two-part message.
Such a message has three 64-bit numbers (the parts' lengths and a checksum), a JSON header, and its data.
"""

from hoplens_collectors.packets.app.exchanges import (
    add_request_bytes,
    add_response_bytes,
    finish,
    open_exchange,
    rename,
    take_over,
)
from hoplens_collectors.packets.app.fields import text_hash
from hoplens_collectors.packets.app.outline import read_outline
from hoplens_collectors.packets.app.pattern import note_chunk
from hoplens_collectors.packets.app.reading import QUOTE, after, gather, leading_word, lose_place, resume
from hoplens_collectors.packets.jit.octets import (
    Bytes,
    be16,
    be32,
    be64,
    bytes_of,
    copy,
    find,
    part,
    u8,
    word,
)
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import COMPLETE, SERVER_CLOSED, STREAM, Exchange, exchange_at
from hoplens_collectors.packets.state.flow import ADRIFT, AT_START, CLIENT, INFERENCE, Flow, Reader
from hoplens_schemas.jit import kernel

_PATH, _HEADERS, _PREFIX, _HEADER, _DATA, _REST = range(1, 7)
_PREFIX_BYTES = 24
_MOST_PART_BYTES = 1 << 28
# What is read of a part. The rest is passed over.
_READ_BYTES = 1024
_LEAST_PATH, _MOST_PATH = 8, 255
_UUID_BYTES = 36
_SLASH, _OPEN_OBJECT, _OPEN_LIST, _CLOSE_LIST = b"/{[]"
_NO_COUNT = (word(b'":'), word(b"_d"))
_GENERATE, _SUBJECT, _TOKEN_IDS = word(b"generate"), word(b'"subject'), word(b"oken_ids")
_SENTINEL, _STOP, _KILL, _ERROR = word(b'"sentine'), word(b'"stop"'), word(b'"kill"'), word(b'{"error"')
_NULL, _PACKED_ERROR, _JSON_ERROR = word(b":null"), word(b"nt\xa5error"), word(b':"error"')
_PROMPT_TOKENS, _OUTPUT_TOKENS, _MODEL = word(b"t_tokens"), word(b"n_tokens"), word(b"\xa5model")
# MessagePack's types.
_EMPTY_LIST, _SHORT_STRING, _STRING, _UINT8, _UINT32 = 0x90, 0xA0, 0xD9, 0xCC, 0xCE
# The mark of the end is smaller, and a message that is this much larger than the last has more in it.
_LEAST_OUTPUT_BYTES = _MORE_THAN_A_TOKEN = 32


@kernel
def is_request(data: Bytes) -> bool:
    if data.size < 2 or not _LEAST_PATH <= be16(data, 0) <= min(_MOST_PATH, data.size - 6):
        return False
    path = part(data, 2, 2 + be16(data, 0))
    return find(path, _SLASH) < path.size and u8(data, path.size + 4) == _OPEN_OBJECT


@kernel
def is_message(data: Bytes, span: int) -> bool:
    """Whether these bytes begin with a whole message of an answer, which has one of its two parts."""
    if data.size < _PREFIX_BYTES or be32(data, 0) != 0 or be32(data, 8) != 0:
        return False
    header, body = be32(data, 4), be32(data, 12)
    if header == 0:
        return body != 0 and _PREFIX_BYTES + body == span
    return body == 0 and _PREFIX_BYTES + header <= span and _starts_json(data)


@kernel
def _starts_json(message: Bytes) -> bool:
    return message.size > _PREFIX_BYTES and u8(message, _PREFIX_BYTES) in (_OPEN_OBJECT, QUOTE)


@kernel
def request_step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    side = flow.sides[direction]
    reader = side.reader
    if direction != CLIENT:
        _acknowledge(engine, flow)
        return span
    if reader.phase == ADRIFT and not resume(engine, reader, is_request(data)):
        return span
    if reader.phase >= _HEADER:
        return _parts(engine, flow, direction, data, span, True)
    want = 2 if reader.phase == AT_START else reader.remaining
    unit = gather(engine, side, data, span, want)
    if reader.phase > _PATH:
        add_request_bytes(engine, _exchange(engine, reader), reader.used, reader.used)
    if reader.whole and unit.size < want:
        _lose(engine, reader)
    elif reader.whole and reader.phase == AT_START:
        reader.phase, reader.remaining, reader.exchange = _PATH, be16(unit, 0) + 2, NONE
    elif reader.whole and reader.phase == _PATH:
        _begin_request(engine, flow, part(unit, 0, want - 2))
        reader.phase, reader.remaining = _HEADERS, be16(unit, want - 2) + 4
    elif reader.whole and reader.phase == _HEADERS:
        reader.phase, reader.remaining = _PREFIX, _PREFIX_BYTES
    elif reader.whole:
        _begin_parts(engine, reader, unit)
    if reader.phase in (_PATH, _HEADERS) and reader.remaining > _READ_BYTES:
        _lose(engine, reader)
    return span if reader.phase == ADRIFT else reader.used


@kernel
def answer_step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    side = flow.sides[direction]
    reader = side.reader
    reader.exchange = flow.first_open
    used = span
    if reader.phase >= _HEADER:
        return _parts(engine, flow, direction, data, span, False)
    if reader.phase != ADRIFT or resume(engine, reader, is_message(data, span)):
        prefix = gather(engine, side, data, span, _PREFIX_BYTES)
        if reader.whole:
            _begin_parts(engine, reader, prefix)
        used = span if reader.phase == ADRIFT else reader.used
    if direction == CLIENT and reader.exchange != NONE:
        add_response_bytes(engine, flow, _exchange(engine, reader), used, used)
    return used


@kernel
def _exchange(engine: Engine, reader: Reader) -> Exchange:
    return exchange_at(engine.exchanges, reader.exchange)


@kernel
def _lose(engine: Engine, reader: Reader) -> None:
    exchange = _exchange(engine, reader)
    exchange.blind |= exchange.chunks == 0
    exchange.inferred = True
    lose_place(engine, reader)


@kernel
def _acknowledge(engine: Engine, flow: Flow) -> None:
    """The worker has taken what was sent, and calls back at once. If that is not seen, the tap lost it."""
    exchange = exchange_at(engine.exchanges, flow.last_open)
    while exchange.index != NONE and not exchange.handed_over:
        exchange.handed_over = True
        exchange = exchange_at(engine.exchanges, exchange.previous)


@kernel
def _begin_request(engine: Engine, flow: Flow, path: Bytes) -> None:
    """The path is instance/namespace/component/endpoint. Other endpoints are Dynamo's own business."""
    reader = flow.sides[CLIENT].reader
    if leading_word(part(path, path.size - 8, path.size)) == _GENERATE:
        exchange = open_exchange(engine, flow, reader.unit_time, reader.unit_position, reader.unit_position)
        copy(bytes_of(exchange.route), part(path, find(path, _SLASH), path.size))
        add_request_bytes(engine, exchange, path.size + 4, path.size + 4)
        exchange.kind, reader.exchange = STREAM, exchange.index


@kernel
def _begin_parts(engine: Engine, reader: Reader, prefix: Bytes) -> None:
    """`remaining` is what is left of the current part, and `word` the length of the data after the header."""
    if prefix.size < _PREFIX_BYTES or not 0 < be64(prefix, 0) | be64(prefix, 8) < _MOST_PART_BYTES:
        _lose(engine, reader)
        return
    reader.remaining, reader.word = 0, be64(prefix, 8)
    if be64(prefix, 0) > 0:
        reader.phase, reader.remaining = _HEADER, be64(prefix, 0)
    else:
        _next_part(reader)


@kernel
def _next_part(reader: Reader) -> None:
    reader.phase, reader.remaining, reader.word = _DATA if reader.word else AT_START, reader.word, 0


@kernel
def _parts(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int, is_request: bool) -> int:
    reader = flow.sides[direction].reader
    exchange, phase, want = _exchange(engine, reader), int(reader.phase), min(reader.remaining, _READ_BYTES)
    text, used = Bytes(0, 0), min(reader.remaining, span)
    if phase != _REST:
        text = gather(engine, flow.sides[direction], data, span, want)
        used = int(reader.used)
    if is_request:
        add_request_bytes(engine, exchange, used, used)
    elif direction == CLIENT and exchange.index != NONE:
        add_response_bytes(engine, flow, exchange, used, used)
    if phase != _REST and not reader.whole:
        return used
    if phase != _REST and text.size < want:
        _lose(engine, reader)
        return span
    reader.phase, reader.remaining = _REST, reader.remaining - (used if phase == _REST else want)
    if reader.remaining == 0:
        _next_part(reader)
    if phase == _HEADER and is_request:
        rename(engine, NONE, exchange, _subject(text))
    elif phase == _HEADER:
        _answer_header(engine, flow, exchange, text)
    elif phase == _DATA and is_request:
        _read_model(exchange, text)
    elif phase == _DATA:
        _answer_data(engine, exchange, text)
    return used


@kernel
def _subject(header: Bytes) -> int:
    """A hash of the UUID. In a request it lies in JSON that is itself a string, so its quotes are escaped."""
    value = after(header, _SUBJECT)
    for _ in range(2):
        value = part(value, find(value, QUOTE) + 1, value.size)
    return text_hash(part(value, 0, _UUID_BYTES))


@kernel
def _read_model(exchange: Exchange, data: Bytes) -> None:
    """The frontend refuses a model that no worker serves, so this one is confirmed."""
    if leading_word(part(data, 1, 7)) == _MODEL and data.size > 8:
        kind = u8(data, 7)
        start, size = (9, u8(data, 8)) if kind == _STRING else (8, kind - _SHORT_STRING)
        copy(bytes_of(exchange.model), part(data, start, start + size if 0 < size <= 0xFF else 0))
    else:
        read_outline(exchange, data, data.size, False)
    exchange.model_confirmed = True


@kernel
def _answer_header(engine: Engine, flow: Flow, exchange: Exchange, header: Bytes) -> None:
    start = leading_word(header)
    if start in (_SENTINEL, _STOP):
        exchange.terminated = True
        finish(engine, flow, exchange, COMPLETE)
    elif start == _KILL:
        finish(engine, flow, exchange, SERVER_CLOSED)  # the frontend is this connection's server
    elif start == _ERROR:
        exchange.error_in_body = leading_word(part(header, 8, 13)) != _NULL
    elif exchange.index == NONE:
        exchange, size = take_over(engine, flow, _subject(header)), _PREFIX_BYTES + header.size
        if exchange.index != NONE:
            flow.purpose = INFERENCE
            add_response_bytes(engine, flow, exchange, size, size)


@kernel
def _answer_data(engine: Engine, exchange: Exchange, data: Bytes) -> None:
    """It is MessagePack or JSON. A worker sends token ids, or text if it has the tokenizer."""
    tokens, exchange.body_read = after(data, _TOKEN_IDS), True
    if tokens.size > 3:
        has_output = u8(tokens, 0) != _EMPTY_LIST and (
            u8(tokens, 2) != _OPEN_LIST or u8(tokens, 3) != _CLOSE_LIST
        )
    else:
        exchange.error_in_body |= after(data, _PACKED_ERROR).size + after(data, _JSON_ERROR).size > 0
        has_output = data.size > _LEAST_OUTPUT_BYTES and not exchange.error_in_body
    if has_output:
        note_chunk(exchange, engine.stamp, exchange.response_bytes)
    if data.size > exchange.token_size + _MORE_THAN_A_TOKEN:
        exchange.prompt_tokens = max(_packed_count(after(data, _PROMPT_TOKENS)), exchange.prompt_tokens)
        exchange.output_tokens = max(_packed_count(after(data, _OUTPUT_TOKENS)), exchange.output_tokens)
    exchange.token_size = data.size


@kernel
def _packed_count(value: Bytes) -> int:
    """A MessagePack integer, or -1 where the key is JSON's or goes on with "_details"."""
    if value.size < 5 or leading_word(part(value, 0, 2)) in _NO_COUNT:
        return -1
    kind = u8(value, 0)
    if _UINT8 <= kind <= _UINT32:
        return min(leading_word(part(value, 1, 1 + (1 << (kind - _UINT8)))), 1 << 30)
    return kind if kind < 0x80 else -1
