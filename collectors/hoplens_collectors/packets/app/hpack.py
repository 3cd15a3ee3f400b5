"""HPACK (RFC 7541), a byte at a time, so that a header block of any size needs no buffer.

Indexes count back from the newest entry, and an encoder never names one that it has evicted. So a ring of the
newest entries is enough, with no account of their sizes. Only the values that matter are stored.
"""

from typing import Annotated, Any

import numpy as np
from hpack.huffman_constants import REQUEST_CODES, REQUEST_CODES_LENGTH
from hpack.table import HeaderTable
from numpy.typing import NDArray

from hoplens_collectors.packets.app.fields import is_kept, note_field
from hoplens_collectors.packets.app.reading import extend_name, name_code
from hoplens_collectors.packets.jit.octets import Bytes, bytes_of, copy, part, put, u8
from hoplens_collectors.packets.jit.pools import NONE, Entry
from hoplens_collectors.packets.jit.structs import Int8, Struct, accessor
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_schemas.jit import kernel

# The default table of 4,096 bytes holds no more.
MAX_ENTRIES = 128
_VALUE_BYTES = 112
_STATIC_ENTRIES = len(HeaderTable.STATIC_TABLE)

_OPCODE, _INDEXED, _NAME_INDEX, _RESIZE, _STRING_START, _STRING_LENGTH, _STRING = range(7)


class _Field(Struct):
    name: int
    size: int
    value: Annotated[list[Int8], _VALUE_BYTES]


class HeaderState(Entry):
    """One direction's dynamic table and decoder. Row 0 holds the static table."""

    added: int
    known: int
    """How many of the newest entries were seen."""
    state: int
    number: int
    shift: int
    node: int
    indexing: bool
    in_name: bool
    huffman: bool
    field: _Field
    entries: Annotated[list[_Field], MAX_ENTRIES]


state_at = accessor(HeaderState)


def fill_static_table(row: Any) -> None:
    for entry, (name, value) in zip(row["entries"], HeaderTable.STATIC_TABLE, strict=False):
        entry["name"], entry["size"] = name_code(name), len(value)
        entry["value"][: len(value)] = np.frombuffer(value, np.int8)


def _huffman_tree() -> NDArray[np.int16]:
    """Two children per node. A negative child is a leaf: the complement of its symbol."""
    tree = [0, 0]
    for symbol, (code, length) in enumerate(zip(REQUEST_CODES, REQUEST_CODES_LENGTH, strict=True)):
        node = 0
        for bit in range(length - 1, 0, -1):
            slot = node + (code >> bit & 1)
            if not tree[slot]:
                tree[slot] = len(tree)
                tree += [0, 0]
            node = tree[slot]
        tree[node + (code & 1)] = ~symbol
    return np.array(tree, np.int16)


_TREE = _huffman_tree()


@kernel
def forget_headers(engine: Engine, table: int) -> None:
    """Some of a header block was missed, and with it perhaps new entries."""
    if table != NONE:
        decoder = state_at(engine.header_tables, table)
        decoder.known, decoder.state = 0, _OPCODE


@kernel
def decode_headers(engine: Engine, table: int, exchange: Exchange, direction: int, data: Bytes) -> None:
    decoder = state_at(engine.header_tables, table)
    for at in range(data.size if table != NONE else 0):
        byte = u8(data, at)
        if decoder.state == _STRING:
            _string_byte(engine, decoder, byte)
        elif _read_number(decoder, byte):
            _use_number(engine, decoder)
        else:
            continue
        if decoder.state == _STRING and decoder.number == 0:
            decoder.state, decoder.in_name = _STRING_START if decoder.in_name else _OPCODE, False
        if decoder.state == _OPCODE:
            _end_field(engine, decoder, exchange, direction)


@kernel
def _read_number(decoder: HeaderState, byte: int) -> bool:
    """Take a byte of an integer. True once it is whole."""
    if decoder.state == _STRING_START:
        decoder.state, decoder.huffman, prefix = _STRING_LENGTH, byte >= 0x80, 0x7F
    elif decoder.state == _OPCODE:
        decoder.indexing = 0x40 <= byte < 0x80
        if byte >= 0x80:
            decoder.state, prefix = _INDEXED, 0x7F
        elif 0x20 <= byte < 0x40:
            decoder.state, prefix = _RESIZE, 0x1F
        else:
            decoder.state, prefix = _NAME_INDEX, 0x3F if decoder.indexing else 0x0F
    else:
        decoder.number += (byte & 0x7F) << min(decoder.shift, 28)
        decoder.shift += 7
        return byte < 0x80
    decoder.number, decoder.shift = byte & prefix, 0
    return decoder.number < prefix


@kernel
def _use_number(engine: Engine, decoder: HeaderState) -> None:
    if decoder.state == _STRING_LENGTH:
        decoder.state, decoder.node = _STRING, 0
        return
    field, index = decoder.field, decoder.number
    field.name = field.size = 0
    if decoder.state != _RESIZE:
        engine.counts.overflows += index - _STATIC_ENTRIES > MAX_ENTRIES
        if 0 < index <= _STATIC_ENTRIES:
            copy(bytes_of(field), bytes_of(state_at(engine.header_tables, 0).entries[index - 1]))
        elif 0 < index - _STATIC_ENTRIES <= decoder.known:
            copy(
                bytes_of(field),
                bytes_of(decoder.entries[(decoder.added - index + _STATIC_ENTRIES) % MAX_ENTRIES]),
            )
    if decoder.state == _NAME_INDEX:
        decoder.state, decoder.in_name, field.size = _STRING_START, index == 0, 0
    else:
        decoder.state = _OPCODE


@kernel
def _string_byte(engine: Engine, decoder: HeaderState, byte: int) -> None:
    decoder.number -= 1
    if not decoder.in_name and not is_kept(engine, decoder.field.name):
        return
    if not decoder.huffman:
        _character(decoder, byte)
        return
    for bit in range(7, -1, -1):
        decoder.node = _TREE[decoder.node + (byte >> bit & 1)]
        if decoder.node < 0:
            _character(decoder, ~decoder.node)
            decoder.node = 0


@kernel
def _character(decoder: HeaderState, character: int) -> None:
    field = decoder.field
    if decoder.in_name:
        field.name = extend_name(field.name, character)
    elif field.size < _VALUE_BYTES:
        put(bytes_of(field.value), field.size, character)
        field.size += 1


@kernel
def _end_field(engine: Engine, decoder: HeaderState, exchange: Exchange, direction: int) -> None:
    field = decoder.field
    if is_kept(engine, field.name):
        note_field(engine, exchange, direction, field.name, part(bytes_of(field.value), 0, field.size))
    if decoder.indexing:
        copy(bytes_of(decoder.entries[decoder.added % MAX_ENTRIES]), bytes_of(field))
        decoder.added += 1
        decoder.known = min(decoder.known + 1, MAX_ENTRIES)
