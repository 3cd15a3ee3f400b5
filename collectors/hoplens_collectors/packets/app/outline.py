"""Follows the outline of a JSON body as far as its model's name.

Only keys of the outermost object count, or of the "message" or "response" that wraps an event's. A key that
lies deeper may be part of a prompt or of an answer.
"""

from hoplens_collectors.packets.app.reading import COLON, LF, QUOTE, SPACE, extend_name, name_code
from hoplens_collectors.packets.jit.octets import Bytes, bytes_of, find, part, put, u8, zero
from hoplens_collectors.packets.state.exchange import EVENTS, MODEL_BYTES, Exchange, Outline
from hoplens_schemas.jit import kernel

_BETWEEN, _IN_STRING, _ESCAPED, _IN_MODEL, _IN_ID, FINISHED = range(6)
_MODEL_KEYS = tuple(map(name_code, (b"model", b"model_name", b"modelVersion")))
_WRAPPERS = (name_code(b"message"), name_code(b"response"))
_ID, _ERROR = name_code(b"id"), name_code(b"error")
_LONGEST_KEY = len(b"modelVersion")
_BACKSLASH, _COMMA, _OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST, _CLOSE_LIST = b"\\,{}[]"


@kernel
def read_outline(exchange: Exchange, data: Bytes, span: int, is_answer: bool) -> None:
    outline, at = exchange.outline, 0
    while at < data.size and outline.state != FINISHED:
        if outline.state == _IN_STRING:
            at = _pass_string(outline, data, at)
            continue
        byte = u8(data, at)
        at += 1
        if outline.state == _BETWEEN:
            _between_strings(exchange, byte, is_answer)
        elif outline.state == _ESCAPED:
            outline.state = _IN_STRING
        elif outline.state == _IN_MODEL:
            _model_byte(exchange, byte, is_answer)
        elif byte == QUOTE:
            outline.state = _BETWEEN
        else:
            exchange.response_id = extend_name(exchange.response_id, byte)
    if data.size < span:
        outline.state = FINISHED


@kernel
def _pass_string(outline: Outline, data: Bytes, start: int) -> int:
    """Go to the next quote. Enough of the string is hashed to tell a short key from any other."""
    stop = start + find(part(data, start, data.size), QUOTE)
    for at in range(start, min(stop, start + _LONGEST_KEY + 1)):
        outline.key = extend_name(outline.key, u8(data, at))
    before = stop
    while before > start and u8(data, before - 1) == _BACKSLASH:
        before -= 1
    escaping = (stop - before) & 1 != 0
    if stop == data.size and escaping:
        outline.state = _ESCAPED
    elif stop < data.size and not escaping:
        outline.state = _BETWEEN
    return stop + 1


@kernel
def _between_strings(exchange: Exchange, byte: int, is_answer: bool) -> None:
    outline = exchange.outline
    if outline.at_error and byte > SPACE:
        outline.at_error, outline.has_error = False, byte in (QUOTE, _OPEN_OBJECT)
    if byte == QUOTE and outline.depth > 0:
        outline.state = outline.value if outline.value != _BETWEEN else _IN_STRING
        outline.key, outline.value = 0, _BETWEEN
        if outline.state == _IN_MODEL:
            zero(bytes_of(exchange.model))
    elif byte == COLON:
        _end_key(exchange, is_answer)
    elif byte in (_OPEN_OBJECT, _OPEN_LIST, _CLOSE_OBJECT, _CLOSE_LIST, _COMMA):
        outline.depth += (byte in (_OPEN_OBJECT, _OPEN_LIST)) - (byte in (_CLOSE_OBJECT, _CLOSE_LIST))
        outline.value = _BETWEEN
    elif is_answer and exchange.framing == EVENTS:
        outline.depth = 0 if byte == LF else outline.depth
    elif outline.depth == 0 and byte > SPACE:
        outline.state = FINISHED  # it is not JSON


@kernel
def _end_key(exchange: Exchange, is_answer: bool) -> None:
    outline = exchange.outline
    if outline.depth == 1:
        outline.wrapped = is_answer and outline.key in _WRAPPERS
        outline.at_error = outline.key == _ERROR
    elif outline.depth != 2 or not outline.wrapped:
        return
    if outline.key in _MODEL_KEYS:
        outline.value = _IN_MODEL
    elif outline.key == _ID and is_answer and exchange.response_id == 0:
        outline.value = _IN_ID


@kernel
def _model_byte(exchange: Exchange, byte: int, is_answer: bool) -> None:
    """`key` counts the name's bytes."""
    outline = exchange.outline
    if byte == QUOTE or outline.key == MODEL_BYTES:
        outline.state, exchange.model_confirmed = FINISHED, is_answer
    elif byte != _BACKSLASH:
        put(bytes_of(exchange.model), outline.key, byte)
        outline.key += 1
