"""Redis (RESP2 and RESP3). Replies come in the order of their commands."""

from hoplens_collectors.packets.app import turns
from hoplens_collectors.packets.app.exchanges import add_bytes, finish, open_exchange
from hoplens_collectors.packets.app.reading import (
    LF,
    gather_line,
    is_digit,
    leading_number,
    leading_word,
    lose_place,
)
from hoplens_collectors.packets.jit.octets import Bytes, find, part, u8, word
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import COMPLETE, READ, WRITE, Exchange, exchange_at
from hoplens_collectors.packets.state.flow import ADRIFT, AT_START, CLIENT, SERVER, Flow
from hoplens_schemas.jit import kernel

_ELEMENT, _NAME, _STRING = 1, 2, 3
_ARRAY, _BULK, _PUSH, _MAP, _ATTRIBUTES, _ERROR, _BULK_ERROR, _VERBATIM, _SET = b"*$>%|-!=~"
_SIMPLE = tuple(b"+-:_,#(")
_READS = tuple(map(word, b"get mget getex getdel getrange hget hmget hgetall hvals lrange lindex".split()))
_WRITES = tuple(
    map(word, b"set mset setex psetex setnx msetnx setrange append hset hmset lpush rpush".split())
)
_LOWER_CASE = word(b" " * 8)
_CRLF = 2
_MAX_ELEMENTS = 1 << 32


@kernel
def is_command(data: Bytes) -> bool:
    after = find(part(data, 0, 12), LF) + 1
    return (
        4 <= after < data.size
        and u8(data, 0) == _ARRAY
        and is_digit(u8(data, 1))
        and u8(data, after) == _BULK
    )


@kernel
def step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    """The reader's `word` counts the elements still to come in the message, and `unit_size` those read."""
    side = flow.sides[direction]
    reader = side.reader
    adrift = flow.sides[CLIENT].reader.phase == ADRIFT or flow.sides[SERVER].reader.phase == ADRIFT
    if adrift and not _resume(engine, flow, direction, data):
        return turns.step(engine, flow, direction, span)
    if reader.phase == _STRING:
        used = min(reader.remaining, span)
        reader.remaining -= used
        reader.phase = _STRING if reader.remaining else _ELEMENT
    else:
        line = gather_line(engine, side, data, span)
        used = int(reader.used)
        if reader.whole and reader.phase != ADRIFT:
            _line(engine, flow, direction, line)
        if reader.phase == ADRIFT:
            turns.fall_back(exchange_at(engine.exchanges, flow.last_open))
            return turns.step(engine, flow, direction, span)
    if reader.phase == _ELEMENT and reader.word == 0:
        reader.phase = AT_START
        exchange = exchange_at(engine.exchanges, reader.exchange)
        add_bytes(engine, flow, direction, exchange, side.delivered + used - reader.unit_position)
        if direction == SERVER:
            finish(engine, flow, exchange, COMPLETE)
    return used


@kernel
def _resume(engine: Engine, flow: Flow, direction: int, data: Bytes) -> bool:
    """Both directions find their place again when a client that has had its answers sends a command."""
    if direction != CLIENT or not engine.at_boundary or not is_command(data):
        return False
    if flow.first_open != NONE and not turns.was_answered(
        flow, exchange_at(engine.exchanges, flow.first_open)
    ):
        return False
    turns.end_turn(engine, flow)
    for side in (CLIENT, SERVER):
        flow.sides[side].reader.phase = AT_START
    return True


@kernel
def _line(engine: Engine, flow: Flow, direction: int, line: Bytes) -> None:
    reader = flow.sides[direction].reader
    if reader.phase == _NAME:
        _name(exchange_at(engine.exchanges, reader.exchange), line)
        reader.phase = _ELEMENT
        return
    if line.size == 0:
        return
    kind, number = u8(line, 0), leading_number(part(line, 1, line.size), 10)
    if reader.phase == AT_START:
        reader.exchange = _begin_message(engine, flow, direction, kind).index
        reader.phase, reader.word, reader.unit_size = _ELEMENT, 1, 0
    reader.word -= 1
    reader.unit_size += 1
    if kind in (_ARRAY, _SET, _PUSH, _MAP, _ATTRIBUTES) and number < _MAX_ELEMENTS:
        # Attributes come before the element that they describe.
        reader.word += max(number, 0) * (2 if kind in (_MAP, _ATTRIBUTES) else 1) + (kind == _ATTRIBUTES)
    elif kind in (_BULK, _BULK_ERROR, _VERBATIM):
        if number >= 0:
            _string(engine, flow, direction, number)
    elif kind not in _SIMPLE and not (direction == CLIENT and reader.unit_size == 1):
        lose_place(engine, reader)


@kernel
def _begin_message(engine: Engine, flow: Flow, direction: int, kind: int) -> Exchange:
    reader = flow.sides[direction].reader
    if direction == CLIENT:
        return open_exchange(engine, flow, reader.unit_time, reader.unit_position, reader.unit_position)
    exchange = exchange_at(engine.exchanges, NONE if kind == _PUSH else flow.first_open)
    exchange.failed = kind in (_ERROR, _BULK_ERROR)
    return exchange


@kernel
def _string(engine: Engine, flow: Flow, direction: int, size: int) -> None:
    reader = flow.sides[direction].reader
    exchange = exchange_at(engine.exchanges, reader.exchange)
    # A command is its array's header, its name, a key, and then what it writes.
    reader.phase, reader.remaining = (
        _NAME if direction == CLIENT and reader.unit_size == 2 else _STRING,
        size + _CRLF,
    )
    if exchange.operation == (WRITE if direction == CLIENT else READ) and (
        direction == SERVER or reader.unit_size > 3
    ):
        exchange.moved += size


@kernel
def _name(exchange: Exchange, name: Bytes) -> None:
    exchange.method = leading_word(name)
    lower = exchange.method | _LOWER_CASE >> 8 * max(8 - name.size, 0)
    exchange.operation = READ if lower in _READS else WRITE if lower in _WRITES else 0
