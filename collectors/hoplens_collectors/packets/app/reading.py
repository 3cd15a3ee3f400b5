"""Reading headers and lines that may span segments."""

from functools import reduce
from string import hexdigits

import numpy as np

from hoplens_collectors.packets.jit.octets import Bytes, be64, bytes_of, copy, find, part, u8
from hoplens_collectors.packets.jit.pools import NONE, give_back, take
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.flow import (
    ADRIFT,
    AT_START,
    BLOCK_BYTES,
    CLIENT,
    SERVER,
    Flow,
    Reader,
    Side,
    block_at,
)
from hoplens_schemas.jit import kernel

LF, CR, SPACE, QUOTE, COLON = b'\n\r ":'
DIGIT_0 = ord("0")
_MAX_DIGITS = 15
# Random digits would make a branch on their kind go wrong half the time.
_HEX_VALUES = np.array([int(chr(byte), 16) if chr(byte) in hexdigits else -1 for byte in range(256)], np.int8)
_NAME_MASK = (1 << 52) - 1


def _extended_name(code: int, byte: int) -> int:
    return (code * 131 + (byte | 0x20)) & _NAME_MASK


extend_name = kernel(_extended_name)


def name_code(name: bytes) -> int:
    """What `extend_name` makes of a name, a byte at a time. Letter case does not count."""
    return reduce(_extended_name, name, 0)


@kernel
def begin_unit(engine: Engine, side: Side) -> None:
    """Note where a message, frame or record begins, unless part of it has been read."""
    if side.reader.have == 0:
        side.reader.unit_time, side.reader.unit_position = engine.stamp, side.delivered


@kernel
def gather(engine: Engine, side: Side, data: Bytes, span: int, want: int) -> Bytes:
    """The next `want` bytes, once `reader.whole`. Fewer come back where the rest was not captured."""
    reader = _reader_for_more(engine, side)
    count = min(want - reader.have, span)
    reader.used = min(count, data.size)
    return _collect(engine, reader, part(data, 0, count), reader.have + count == want or data.size < count)


@kernel
def gather_line(engine: Engine, side: Side, data: Bytes, span: int) -> Bytes:
    """The next line without its end, once `reader.whole`. A long line is cut to one block.

    If its end was not captured, what there is comes back with the reader ADRIFT.
    """
    reader, at = _reader_for_more(engine, side), find(data, LF)
    reader.used = min(at + 1, data.size)
    cut = at == data.size and data.size < span
    line = _collect(engine, reader, part(data, 0, at), at < data.size or cut)
    if cut:
        lose_place(engine, reader)
    return part(line, 0, line.size - 1) if line.size > 0 and u8(line, line.size - 1) == CR else line


@kernel
def _reader_for_more(engine: Engine, side: Side) -> Reader:
    if side.reader.phase == AT_START:
        begin_unit(engine, side)
    return side.reader


@kernel
def _collect(engine: Engine, reader: Reader, more: Bytes, last: bool) -> Bytes:
    reader.whole = last
    if last and reader.have == 0:
        return more
    if reader.block == NONE:
        reader.block = take(engine.blocks)
        if reader.block == NONE:
            engine.counts.overflows += 1
            reader.whole = True
            return part(more, 0, 0)
    kept = bytes_of(block_at(engine.blocks, reader.block).data)
    reader.have += copy(part(kept, reader.have, BLOCK_BYTES), more)
    whole = part(kept, 0, reader.have)
    if last:
        # The block's bytes stay as they are until the next one is taken.
        _drop_gathered(engine, reader)
    return whole


@kernel
def _drop_gathered(engine: Engine, reader: Reader) -> None:
    if reader.block != NONE:
        give_back(engine.blocks, reader.block)
    reader.block = reader.have = NONE


@kernel
def lose_place(engine: Engine, reader: Reader) -> None:
    engine.counts.desyncs += reader.phase != ADRIFT
    reader.phase, reader.remaining = ADRIFT, 0
    _drop_gathered(engine, reader)


@kernel
def resume(engine: Engine, reader: Reader, begins_unit: bool) -> bool:
    """A reader that is ADRIFT finds its place again where a segment begins with a message or frame."""
    if engine.at_boundary and begins_unit:
        reader.phase = AT_START
    return reader.phase == AT_START


@kernel
def release_readers(engine: Engine, flow: Flow) -> None:
    for direction in (CLIENT, SERVER):
        reader = flow.sides[direction].reader
        _drop_gathered(engine, reader)
        if reader.table != NONE:
            give_back(engine.header_tables, reader.table)
            reader.table = NONE


@kernel
def is_digit(byte: int) -> bool:
    return DIGIT_0 <= byte < DIGIT_0 + 10


@kernel
def hex_digit(byte: int) -> int:
    """Its value, or -1."""
    return int(_HEX_VALUES[byte & 0xFF])


@kernel
def leading_number(text: Bytes, base: int) -> int:
    """The number that a text begins with, or -1."""
    value = at = 0
    while at < text.size and 0 <= hex_digit(u8(text, at)) < base:
        value = value * base + hex_digit(u8(text, at))
        at += 1
    return value if 0 < at <= _MAX_DIGITS else -1


@kernel
def leading_word(text: Bytes) -> int:
    """Up to eight bytes as `octets.word` gives them."""
    if text.size >= 8:
        return be64(text, 0)
    value = 0
    for at in range(text.size):
        value = value << 8 | u8(text, at)
    return value


@kernel
def after(text: Bytes, word: int) -> Bytes:
    """What follows the first place where these eight bytes stand. It is empty if they do not."""
    for at in range(text.size - 7):
        if be64(text, at) == word:
            return part(text, at + 8, text.size)
    return part(text, 0, 0)


@kernel
def contains(text: Bytes, word: int, size: int) -> bool:
    """Whether the `size` bytes of a word stand anywhere in a text."""
    while text.size >= size:
        at = find(text, word >> 8 * (size - 1) & 0xFF)
        if at + size <= text.size and leading_word(part(text, at, at + size)) == word:
            return True
        text = part(text, at + 1, text.size)
    return False


@kernel
def trimmed(text: Bytes) -> Bytes:
    start, stop = 0, text.size
    while start < stop and u8(text, start) <= SPACE:
        start += 1
    while stop > start and u8(text, stop - 1) <= SPACE:
        stop -= 1
    return part(text, start, stop)
