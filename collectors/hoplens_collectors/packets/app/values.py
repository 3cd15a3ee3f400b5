"""Reads the value after a key that matters, a byte at a time, since it may span segments."""

from hoplens_collectors.packets.app.reading import DIGIT_0, QUOTE, SPACE, extend_name, is_digit
from hoplens_collectors.packets.app.signals import note_word
from hoplens_collectors.packets.jit.octets import Bytes, u8
from hoplens_collectors.packets.state.exchange import LINES, Exchange
from hoplens_schemas.jit import kernel

# What a value is read as. Those with an underscore are within one.
(
    NOTHING, DATA, STRING, DELTA, LIST, TYPE, REASON, DONE, ERROR,
    _CHARACTER, _ELEMENT, _WORD, _ERROR_TEXT, _ERROR_KEY,
    CODE, PROMPT_COUNT, OUTPUT_COUNT, CACHE_WRITTEN, CACHE_READ,
) = range(19)  # fmt: skip

_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT, _TRUE, _NULL = b"[]{}tn"
_MAX_COUNT = 1 << 29


@kernel
def read_value(exchange: Exchange, data: Bytes, at: int) -> None:
    scan, expecting = exchange.scan, int(exchange.scan.expecting)
    while expecting != NOTHING and at < data.size:
        byte = u8(data, at)
        at += 1
        if expecting == _WORD and byte != QUOTE:
            scan.number = extend_name(scan.number, byte)
        elif expecting >= CODE:
            expecting = _digit(exchange, expecting, byte)
        elif expecting >= _CHARACTER:
            if expecting == _CHARACTER:
                exchange.template.prefix = at - 1
            _end_value(exchange, expecting, byte)
            expecting = NOTHING
        elif byte != SPACE:
            expecting = _begin_value(exchange, expecting, byte)
    scan.expecting = expecting


@kernel
def _begin_value(exchange: Exchange, expecting: int, byte: int) -> int:
    scan = exchange.scan
    if expecting == DATA:
        scan.has_text |= byte > SPACE
    elif expecting == REASON:
        scan.will_close, scan.closed = True, scan.closed or byte != _NULL
    elif expecting == DONE and exchange.framing == LINES:
        scan.will_close, scan.closing = True, byte == _TRUE
    elif expecting == LIST and byte == _OPEN_LIST:
        return _ELEMENT
    elif expecting == ERROR and byte in (QUOTE, _OPEN_OBJECT):
        return _ERROR_TEXT if byte == QUOTE else _ERROR_KEY
    if byte == QUOTE and expecting in (STRING, DELTA):
        scan.deltas |= expecting == DELTA
        return _CHARACTER
    return _WORD if byte == QUOTE and expecting in (TYPE, REASON) else NOTHING


@kernel
def _end_value(exchange: Exchange, expecting: int, byte: int) -> None:
    """Whether a string, list or object is empty shows in its second byte."""
    scan = exchange.scan
    if expecting == _WORD:
        note_word(exchange, scan.number)
    elif expecting in (_CHARACTER, _ELEMENT):
        scan.has_output |= byte != (QUOTE if expecting == _CHARACTER else _CLOSE_LIST)
    else:
        scan.erred |= byte != (QUOTE if expecting == _ERROR_TEXT else _CLOSE_OBJECT)


@kernel
def _digit(exchange: Exchange, expecting: int, byte: int) -> int:
    scan = exchange.scan
    if not is_digit(byte):
        if scan.number == 0 and byte == SPACE:
            return expecting
        if expecting == CODE and 400 <= scan.number < 600:
            exchange.error_status = scan.number
        return _WORD if expecting == CODE and byte == QUOTE else NOTHING
    scan.number = min(scan.number * 10 + byte - DIGIT_0, _MAX_COUNT)
    if expecting == PROMPT_COUNT:
        exchange.prompt_tokens = scan.number
    elif expecting == OUTPUT_COUNT:
        exchange.output_tokens = scan.number
    elif expecting == CACHE_WRITTEN:
        exchange.cache_written = scan.number
    elif expecting == CACHE_READ:
        exchange.cache_read = scan.number
    return expecting
