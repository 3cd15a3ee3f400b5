"""Finds output and token counts in server-sent events, JSON lines and JSON bodies, without parsing them.

Inside a JSON string every quote is escaped, so a bare quote before a colon ends a key. The last eight bytes
before it then tell the keys of OpenAI's, vLLM's, SGLang's, Triton's, TGI's and Ollama's formats apart.
"""

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.app.pattern import note_chunk
from hoplens_collectors.packets.app.reading import COLON, CR, DIGIT_0, LF, QUOTE, SPACE, is_digit
from hoplens_collectors.packets.jit.octets import RUN_BYTES, Bytes, be64, places_of, trailing_zeros, u8, word
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import EVENTS, LINES, Exchange, Scan
from hoplens_schemas.jit import kernel

# What the bytes after a colon are looked at for.
_NOTHING, _DATA, _STRING, _DELTA, _CHARACTER, _LIST, _ELEMENT, _PROMPT_COUNT, _OUTPUT_COUNT = range(9)

_TEXT_KEYS = tuple(
    word(key[-7:] + b'"')
    for key in (
        b"content",
        b"text_output",
        b"arguments",
        b"reasoning",
        b"response",
        b"thinking",
        b"partial_json",
        b"refusal",
        b"transcript",
    )
)
_TEXT, _TOKEN, _DELTA_KEY = word(b'"text"'), word(b'"token"'), word(b'"delta"')
_LIST_KEYS = (word(b'l_calls"'), word(b'put_ids"'))
# An event with one of these, or with a text key, is in a known format. In any other, every event is output.
_CHOICES, _PROGRESS, _USAGE, _ERROR, _TYPE, _ROLE = map(
    word, (b'choices"', b'rogress"', b'"usage"', b'"error"', b'"type"', b'"role"')
)
_TOKENS, _COUNT = word(b'_tokens"'), word(b'l_count"')
_PROMPT, _INPUT, _PROMPT_EVAL = word(b'"prompt'), word(b'"input'), word(b"ompt_eva")
_COMPLETION, _OUTPUT, _GENERATED, _EVAL = (
    word(b"mpletion"),
    word(b'"output'),
    word(b"enerated"),
    word(b'"eva'),
)
_DATA_FIELD, _DONE, _PING = word(b"\ndata"), word(b"[DONE]"), word(b"nt: ping")
_FOUR, _FIVE, _SIX, _SEVEN = ((1 << 8 * count) - 1 for count in (4, 5, 6, 7))
_OPEN_LIST, _CLOSE_LIST = b"[]"
_MAX_TOKENS = 1 << 30

_ENDING_SPREAD, _ENDING_BITS = 0x9E3779B1, 10


def _key_endings() -> NDArray[np.bool_]:
    """Which values of `_ending` the keys above have. Most keys of an event are passed over by this alone."""
    keys = (*_TEXT_KEYS, *_LIST_KEYS, _TEXT, _TOKEN, _DELTA_KEY, _TOKENS, _COUNT)
    keys += (_CHOICES, _PROGRESS, _USAGE, _ERROR, _TYPE, _ROLE)
    endings = np.zeros(1 << _ENDING_BITS, bool)
    endings[[_hash_of_ending(key) for key in keys]] = True
    return endings


def _hash_of_ending(key: int) -> int:
    return ((key >> 8 & 0xFFFFFF) * _ENDING_SPREAD & _FOUR) >> (32 - _ENDING_BITS)


_ending = kernel(_hash_of_ending)
_KEY_ENDINGS = _key_endings()


@kernel
def scan_text(engine: Engine, exchange: Exchange, data: Bytes) -> None:
    """Only colons and line feeds matter, so the text is searched for them many bytes at a time."""
    scan = exchange.scan
    _read_value(exchange, data, 0)
    for base in range(0, data.size, RUN_BYTES):
        marks = _marks(data, base)
        while marks != 0:
            at = base + trailing_zeros(marks)
            marks &= marks - 1
            recent = be64(data, at - 8) if at >= 8 else _before(scan, data, at)
            if u8(data, at) == LF:
                _end_line(engine, exchange, recent, _before(scan, data, at - 8), data.size - at - 1)
            elif recent & 0xFF == QUOTE and _KEY_ENDINGS[_ending(recent)]:
                scan.expecting = _key(scan, recent, _before(scan, data, at - 8))
                _read_value(exchange, data, at + 1)
            elif recent & _FIVE == _DATA_FIELD:
                scan.in_data, scan.expecting = True, _DATA
                _read_value(exchange, data, at + 1)
    scan.recent, scan.older = _before(scan, data, data.size), _before(scan, data, data.size - 8)


@kernel
def _marks(data: Bytes, base: int) -> int:
    """A bit for each colon and line feed in the run of bytes from `base` on."""
    if data.size >= RUN_BYTES:
        start = min(base, data.size - RUN_BYTES)
        return (places_of(data, start, COLON) | places_of(data, start, LF)) >> (base - start)
    marks = 0
    for at in range(data.size):
        marks |= (u8(data, at) in (COLON, LF)) << at
    return marks


@kernel
def _before(scan: Scan, data: Bytes, at: int) -> int:
    """The eight bytes before a place from -8 on. Those before the start came with earlier segments."""
    if at >= 8:
        return be64(data, at - 8)
    value = scan.recent if at >= 0 else scan.older
    for place in range(0 if at >= 0 else -8, at):
        value = value << 8 | (u8(data, place) if place >= 0 else scan.recent >> -8 * (place + 1) & 0xFF)
    return value


@kernel
def _read_value(exchange: Exchange, data: Bytes, at: int) -> None:
    while exchange.scan.expecting != _NOTHING and at < data.size:
        exchange.scan.expecting = _value(exchange, exchange.scan.expecting, u8(data, at))
        at += 1


@kernel
def _key(scan: Scan, key: int, before: int) -> int:
    if key == _TOKENS or key == _COUNT:  # noqa: SIM109
        scan.number = -1
        if before & _SEVEN == _PROMPT or before & _SIX == _INPUT or before == _PROMPT_EVAL:
            return _PROMPT_COUNT
        output = before in (_COMPLETION, _GENERATED) or before & _SEVEN == _OUTPUT or before & _FOUR == _EVAL
        return _OUTPUT_COUNT if output else _NOTHING
    if key in _TEXT_KEYS or key & _SIX == _TEXT or key & _SEVEN == _TOKEN:
        scan.has_known_key = True
        return _NOTHING if scan.deltas else _STRING
    if key & _SEVEN == _DELTA_KEY:
        return _DELTA
    if key in _LIST_KEYS:
        return _LIST
    if key in (_CHOICES, _PROGRESS) or key & _SEVEN in (_USAGE, _ERROR) or key & _SIX in (_TYPE, _ROLE):
        scan.has_known_key = True
    return _NOTHING


@kernel
def _value(exchange: Exchange, expecting: int, byte: int) -> int:
    scan = exchange.scan
    if expecting == _CHARACTER:
        scan.has_output |= byte != QUOTE
    elif expecting >= _PROMPT_COUNT and is_digit(byte):
        scan.number = min(max(scan.number, 0) * 10 + byte - DIGIT_0, _MAX_TOKENS)
        if expecting == _PROMPT_COUNT:
            exchange.prompt_tokens = scan.number
        else:
            exchange.output_tokens = scan.number
        return expecting
    elif byte == SPACE:
        return expecting
    elif expecting == _DATA:
        scan.has_text |= byte > SPACE
    elif byte == QUOTE and expecting in (_STRING, _DELTA):
        scan.deltas |= expecting == _DELTA
        return _CHARACTER
    elif expecting == _LIST and byte == _OPEN_LIST:
        return _ELEMENT
    elif expecting == _ELEMENT:
        scan.has_output |= byte != _CLOSE_LIST
    return _NOTHING


@kernel
def _end_line(engine: Engine, exchange: Exchange, line: int, before: int, bytes_after: int) -> None:
    scan = exchange.scan
    if line & 0xFF == CR:
        line = (line >> 8) & _SEVEN | before << 56
    blank = line & 0xFF == LF
    if exchange.framing == LINES:
        scan.in_data = scan.has_text = not blank
    if line & _SIX == _DONE and exchange.framing == EVENTS:
        exchange.terminated = True
    elif (
        scan.in_data and not scan.counted and (scan.has_output or (scan.has_text and not scan.has_known_key))
    ):
        scan.counted = True
        if exchange.framing in (EVENTS, LINES):
            note_chunk(exchange, engine.stamp, exchange.response_bytes - bytes_after)
    scan.has_known_key |= line == _PING
    scan.in_data = scan.has_text = scan.has_output = False
    if blank or exchange.framing == LINES:
        scan.counted = scan.has_known_key = False
