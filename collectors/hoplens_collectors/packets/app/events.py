"""Finds output, errors and token counts in events, JSON lines and JSON bodies, without parsing them.

Inside a JSON string every quote is escaped, so a bare quote before a colon ends a key. The last eight bytes
before it then tell the keys of OpenAI's, vLLM's, SGLang's, Triton's, TGI's and Ollama's formats apart.
"""

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.app.pattern import note_chunk
from hoplens_collectors.packets.app.reading import COLON, CR, LF, QUOTE
from hoplens_collectors.packets.app.signals import judge_event
from hoplens_collectors.packets.app.values import (
    CACHE_READ,
    CACHE_WRITTEN,
    CODE,
    DATA,
    DELTA,
    DONE,
    ERROR,
    LIST,
    NOTHING,
    OUTPUT_COUNT,
    PROMPT_COUNT,
    REASON,
    STRING,
    TYPE,
    read_value,
)
from hoplens_collectors.packets.jit.octets import RUN_BYTES, Bytes, be64, places_of, trailing_zeros, u8, word
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import EVENTS, LINES, Exchange, Scan
from hoplens_schemas.jit import kernel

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
_REASON, _ERROR_TYPE, _CODE, _DONE_KEY = map(word, (b'_reason"', b'or_type"', b'"code"', b'"done"'))
_FINISH, _CACHE_WRITTEN, _CACHE_READ = word(b'"finish'), word(b"on_input"), word(b"ad_input")
_TOKENS, _COUNT = word(b'_tokens"'), word(b'l_count"')
_PROMPT, _INPUT, _PROMPT_EVAL = word(b'"prompt'), word(b'"input'), word(b"ompt_eva")
_COMPLETION, _OUTPUT, _GENERATED, _EVAL = (
    word(b"mpletion"),
    word(b'"output'),
    word(b"enerated"),
    word(b'"eva'),
)
_DATA_FIELD, _DONE, _PING = word(b"\ndata"), word(b"[DONE]"), word(b"nt: ping")
_ERROR_EVENTS = (word(b"t: error"), word(b"nt:error"))
_FOUR, _FIVE, _SIX, _SEVEN = ((1 << 8 * count) - 1 for count in (4, 5, 6, 7))

_ENDING_SPREAD, _ENDING_BITS = 0x9E3779B1, 10


def _key_endings() -> NDArray[np.bool_]:
    """Which values of `_ending` the keys above have. Most keys of an event are passed over by this alone."""
    keys = (*_TEXT_KEYS, *_LIST_KEYS, _TEXT, _TOKEN, _DELTA_KEY, _TOKENS, _COUNT)
    keys += (_CHOICES, _PROGRESS, _USAGE, _ERROR, _TYPE, _ROLE, _REASON, _ERROR_TYPE, _CODE, _DONE_KEY)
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
    read_value(exchange, data, 0)
    for base in range(0, data.size, RUN_BYTES):
        marks = marks_from(data, base)
        while marks != 0:
            at = base + trailing_zeros(marks)
            marks &= marks - 1
            recent = be64(data, at - 8) if at >= 8 else _before(scan, data, at)
            if u8(data, at) == LF:
                _end_line(engine, exchange, recent, _before(scan, data, at - 8), data.size - at - 1)
            elif recent & 0xFF == QUOTE and _KEY_ENDINGS[_ending(recent)]:
                scan.expecting = _key(scan, recent, _before(scan, data, at - 8))
                read_value(exchange, data, at + 1)
            elif recent & _FIVE == _DATA_FIELD:
                scan.in_data, scan.expecting = True, DATA
                read_value(exchange, data, at + 1)
    scan.recent, scan.older = _before(scan, data, data.size), _before(scan, data, data.size - 8)


@kernel
def marks_from(data: Bytes, base: int) -> int:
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
def _key(scan: Scan, key: int, before: int) -> int:
    """What the key's value is to be read as."""
    scan.number = 0
    if key in _TEXT_KEYS or key & _SIX == _TEXT or key & _SEVEN == _TOKEN:
        scan.has_known_key = True
        return NOTHING if scan.deltas else STRING
    if key & _SEVEN == _DELTA_KEY:
        return DELTA
    if key == _REASON:
        return REASON if before & _SEVEN == _FINISH else NOTHING
    if key == _TOKENS or key == _COUNT:  # noqa: SIM109
        return _count_key(scan, before)
    if key in _LIST_KEYS:
        return LIST
    if key & _SIX == _CODE or key & _SIX == _DONE_KEY:
        return CODE if key & _SIX == _CODE else DONE
    if key in (_CHOICES, _PROGRESS) or key & _SEVEN in (_USAGE, _ERROR) or key & _SIX in (_TYPE, _ROLE):
        scan.has_known_key = True
    if key & _SIX == _TYPE or key == _ERROR_TYPE:
        return TYPE
    return ERROR if key & _SEVEN == _ERROR else NOTHING


@kernel
def _count_key(scan: Scan, before: int) -> int:
    if before & _SEVEN == _PROMPT or before & _SIX == _INPUT or before == _PROMPT_EVAL:
        scan.cache_apart = before & _SIX == _INPUT
        return PROMPT_COUNT
    if before in (_CACHE_WRITTEN, _CACHE_READ):
        return CACHE_READ if before == _CACHE_READ else CACHE_WRITTEN
    output = before in (_COMPLETION, _GENERATED) or before & _SEVEN == _OUTPUT or before & _FOUR == _EVAL
    return OUTPUT_COUNT if output else NOTHING


@kernel
def _end_line(engine: Engine, exchange: Exchange, line: int, before: int, bytes_after: int) -> None:
    scan = exchange.scan
    if exchange.framing not in (EVENTS, LINES):
        return
    if line & 0xFF == CR:
        line = (line >> 8) & _SEVEN | before << 56
    blank = line & 0xFF == LF
    if exchange.framing == LINES:
        scan.in_data = scan.has_text = not blank
    elif not scan.in_data and line in _ERROR_EVENTS:
        scan.erred = scan.has_known_key = True
    has_output = scan.in_data and (scan.has_output or (scan.has_text and not scan.has_known_key))
    if line & _SIX == _DONE and exchange.framing == EVENTS:
        scan.closing, has_output = True, False
    elif has_output and not scan.counted:
        scan.counted = True
        note_chunk(exchange, engine.stamp, exchange.response_bytes - bytes_after)
    judge_event(exchange, has_output)
    scan.has_known_key |= line == _PING
    scan.in_data = scan.has_text = scan.has_output = False
    if blank or exchange.framing == LINES:
        scan.counted = scan.has_known_key = False
