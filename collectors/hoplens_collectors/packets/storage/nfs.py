"""NFS 3 and 4 over TCP: each call to its reply, by transaction id."""

from hoplens_collectors.packets.app.exchanges import add_bytes, find_exchange, finish, open_exchange
from hoplens_collectors.packets.app.reading import gather, lose_place, resume
from hoplens_collectors.packets.jit.octets import Bytes, be32
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import COMPLETE, READ, UNKNOWN, WRITE, Exchange, exchange_at
from hoplens_collectors.packets.state.flow import ADRIFT, AT_START, CLIENT, Flow
from hoplens_schemas.jit import kernel

_MARK_BYTES = 4
_LAST_FRAGMENT = 0x80000000
_MAX_FRAGMENT = 1 << 26
# Enough for the credentials, a file handle and the operations before a READ or WRITE.
_WANTED_BYTES = 1024
_HEAD, _REST, _NEXT_MARK = 1, 2, 3

_CALL, _REPLY = 0, 1
_RPC_VERSION, _PROGRAM = 2, 100_003
_V3_READ, _V3_WRITE, _V3_ATTRIBUTE_BYTES = 6, 7, 84
_COMPOUND = 1
_PUTFH, _PUTROOTFH, _V4_READ, _V4_WRITE, _SEQUENCE, _READ_PLUS = 22, 24, 25, 38, 53, 68
_STATE_AND_OFFSET_BYTES = 24


@kernel
def _number(head: Bytes, at: int) -> int:
    """An XDR integer, or UNKNOWN beyond what was captured."""
    return be32(head, at) if 0 <= at <= head.size - 4 else UNKNOWN


@kernel
def _after_opaque(head: Bytes, at: int) -> int:
    size = _number(head, at)
    return head.size if size < 0 else at + 4 + ((size + 3) & ~3)


@kernel
def is_call(data: Bytes) -> bool:
    return _number(data, 8) == _CALL and _number(data, 12) == _RPC_VERSION and _number(data, 16) == _PROGRAM


@kernel
def _is_known_reply(engine: Engine, flow: Flow, data: Bytes) -> bool:
    return _number(data, 8) == _REPLY and find_exchange(engine, flow, be32(data, 4)).index != NONE


@kernel
def step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    side = flow.sides[direction]
    reader = side.reader
    if reader.phase == ADRIFT and not resume(
        engine, reader, is_call(data) if direction == CLIENT else _is_known_reply(engine, flow, data)
    ):
        return span
    if reader.phase == _REST:
        used = min(reader.remaining, span)
        reader.remaining -= used
    else:
        want = min(reader.remaining, _WANTED_BYTES) if reader.phase == _HEAD else _MARK_BYTES
        head = gather(engine, side, data, span, want)
        used = int(reader.used)
        if not reader.whole:
            return used
        if not (
            _read_head(engine, flow, direction, head)
            if reader.phase == _HEAD
            else _read_mark(flow, direction, head)
        ):
            lose_place(engine, reader)
            return span
    if reader.phase == _REST and reader.remaining == 0:
        _end_fragment(engine, flow, direction)
    return used


@kernel
def _read_mark(flow: Flow, direction: int, mark: Bytes) -> bool:
    reader = flow.sides[direction].reader
    first = reader.phase == AT_START
    reader.word = _number(mark, 0)
    reader.phase = _HEAD if first else _REST
    reader.remaining = reader.unit_size = reader.word & ~_LAST_FRAGMENT
    return (8 if first else 0) <= reader.remaining <= _MAX_FRAGMENT


@kernel
def _read_head(engine: Engine, flow: Flow, direction: int, head: Bytes) -> bool:
    reader = flow.sides[direction].reader
    reader.phase, reader.exchange = _REST, NONE
    reader.remaining -= head.size
    kind = _number(head, 4)
    # NFS 4.1 servers make calls of their own on the connection.
    if kind == _CALL and direction == CLIENT and _number(head, 12) == _PROGRAM:
        reader.exchange = _call(engine, flow, head).index
    elif kind == _REPLY and direction != CLIENT:
        exchange = find_exchange(engine, flow, be32(head, 0))
        _reply(exchange, head, reader.unit_size)
        reader.exchange = exchange.index
    return kind in (_CALL, _REPLY)


@kernel
def _call(engine: Engine, flow: Flow, head: Bytes) -> Exchange:
    exchange, reader = find_exchange(engine, flow, be32(head, 0)), flow.sides[CLIENT].reader
    if exchange.index != NONE:
        return exchange  # a retry: the client has waited since the first
    exchange = open_exchange(engine, flow, reader.unit_time, reader.unit_position, be32(head, 0))
    version, procedure = _number(head, 16), _number(head, 20)
    exchange.status = version
    at = _after_opaque(head, _after_opaque(head, 28) + 4)
    if version == 3 and procedure in (_V3_READ, _V3_WRITE):
        exchange.operation = READ if procedure == _V3_READ else WRITE
        exchange.moved = _number(head, _after_opaque(head, at) + 8)
    elif version == 4 and procedure == _COMPOUND:
        _compound(exchange, head, _after_opaque(head, at) + 8)
    if exchange.moved < 0:
        exchange.moved, exchange.inferred = reader.unit_size if exchange.operation == WRITE else 0, True
    return exchange


@kernel
def _compound(exchange: Exchange, head: Bytes, at: int) -> None:
    while _number(head, at) in (_SEQUENCE, _PUTFH, _PUTROOTFH):
        operation = be32(head, at)
        at = (
            _after_opaque(head, at + 4) if operation == _PUTFH else at + (36 if operation == _SEQUENCE else 4)
        )
    operation, at = _number(head, at), at + 4 + _STATE_AND_OFFSET_BYTES
    if operation in (_V4_READ, _READ_PLUS):
        exchange.operation, exchange.moved = READ, _number(head, at)
    elif operation == _V4_WRITE:
        exchange.operation, exchange.moved = WRITE, _number(head, at + 4)
    elif operation == UNKNOWN:
        exchange.by_turns = True  # the snap length hides it, so sizes must tell


@kernel
def _reply(exchange: Exchange, head: Bytes, size: int) -> None:
    """The exchange's `status` holds the call's NFS version."""
    at = _after_opaque(head, 16)
    accepted, status = _number(head, at), _number(head, at + 4)
    exchange.failed = _number(head, 8) > 0 or accepted > 0 or status > 0
    if exchange.operation != READ:
        return
    at += 8
    if exchange.status == 3:
        at += 4 + (_V3_ATTRIBUTE_BYTES if _number(head, at) == 1 else 0)
    else:
        at = _after_opaque(head, at) + 4
        while _number(head, at) in (_SEQUENCE, _PUTFH, _PUTROOTFH):
            at += 44 if be32(head, at) == _SEQUENCE else 8
        at = at + 12 if _number(head, at) == _V4_READ else head.size
    # A read may return less than was asked for.
    count = 0 if exchange.failed else _number(head, at)
    exchange.moved = count if count >= 0 else min(exchange.moved, size) if exchange.moved else size


@kernel
def _end_fragment(engine: Engine, flow: Flow, direction: int) -> None:
    reader = flow.sides[direction].reader
    exchange = exchange_at(engine.exchanges, reader.exchange)
    add_bytes(engine, flow, direction, exchange, _MARK_BYTES + reader.unit_size)
    reader.phase = AT_START if reader.word & _LAST_FRAGMENT else _NEXT_MARK
    if reader.phase == AT_START and direction != CLIENT:
        finish(engine, flow, exchange, COMPLETE)
