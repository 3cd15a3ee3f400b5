"""NVMe/TCP: each command from its capsule to its completion, by command id."""

from hoplens_collectors.packets.app.exchanges import add_bytes, find_exchange, finish, open_exchange
from hoplens_collectors.packets.app.reading import gather, lose_place, resume
from hoplens_collectors.packets.jit.octets import Bytes, le16, le32, u8
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import COMPLETE, LOST, READ, WRITE, Exchange, exchange_at
from hoplens_collectors.packets.state.flow import ADRIFT, AT_START, CLIENT, Flow
from hoplens_schemas.jit import kernel

_COMMAND, _RESPONSE, _HOST_DATA, _CONTROLLER_DATA, _READY = 4, 5, 6, 7, 9
# The header length of each PDU type. Even types go to the controller.
_HEADER_BYTES = (128, 128, 24, 24, 72, 24, 24, 24, 0, 24)
_COMMON_BYTES = 8
_WANTED_BYTES = 44
_MAX_PDU = 1 << 28
_SUCCESS = 0x08
_SPECIFIC, _DATA = 1, 2

_WRITE, _READ, _ASYNC_EVENT, _FABRICS = 0x01, 0x02, 0x0C, 0x7F
_FABRICS_CONNECT = 1
_ALL_NAMESPACES = 0xFFFFFFFF


@kernel
def is_pdu(data: Bytes, direction: int) -> bool:
    if data.size < _COMMON_BYTES or u8(data, 0) >= len(_HEADER_BYTES) or u8(data, 0) & 1 != direction:
        return False
    header_bytes = _HEADER_BYTES[u8(data, 0)]
    return (
        u8(data, 1) < 0x10 and 0 < header_bytes == u8(data, 2) and header_bytes <= le32(data, 4) <= _MAX_PDU
    )


@kernel
def step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    reader = flow.sides[direction].reader
    if reader.phase == ADRIFT and not resume(engine, reader, is_pdu(data, direction)):
        return span
    if reader.phase == _DATA:
        used = min(reader.remaining, span)
        reader.remaining -= used
    else:
        want = _COMMON_BYTES
        if reader.phase == _SPECIFIC:
            want = min(_HEADER_BYTES[reader.word & 0xFF] - _COMMON_BYTES, _WANTED_BYTES)
        head = gather(engine, flow.sides[direction], data, span, want)
        used = int(reader.used)
        if not reader.whole:
            return used
        if head.size < want or (reader.phase == AT_START and not is_pdu(head, direction)):
            lose_place(engine, reader)
            return span
        if reader.phase == AT_START:
            reader.phase, reader.word, reader.unit_size = _SPECIFIC, le16(head, 0), le32(head, 4)
            return used
        reader.exchange = _read_header(engine, flow, direction, head).index
        reader.phase, reader.remaining = _DATA, reader.unit_size - _COMMON_BYTES - want
    if reader.remaining == 0:
        _end_pdu(engine, flow, direction)
    return used


@kernel
def _read_header(engine: Engine, flow: Flow, direction: int, head: Bytes) -> Exchange:
    """`head` is the PDU's header after the common part."""
    kind = flow.sides[direction].reader.word & 0xFF
    if kind == _COMMAND:
        return _command(engine, flow, head)
    if kind == _RESPONSE:
        exchange = find_exchange(engine, flow, le16(head, 12))
        # The lowest bit is the phase tag.
        exchange.failed = le16(head, 14) >> 1 != 0
        return exchange
    if kind in (_HOST_DATA, _CONTROLLER_DATA, _READY):
        exchange = find_exchange(engine, flow, le16(head, 0))
        if kind != _READY:
            exchange.moved = max(exchange.moved, le32(head, 4) + le32(head, 8))
        return exchange
    return exchange_at(engine.exchanges, NONE)


@kernel
def _command(engine: Engine, flow: Flow, entry: Bytes) -> Exchange:
    opcode, id, namespace = u8(entry, 0), le16(entry, 2), le32(entry, 4)
    if opcode == _FABRICS and u8(entry, 4) == _FABRICS_CONNECT:
        flow.admin_queue = le16(entry, 42) == 0
    # The admin queue gives the same opcodes other meanings.
    admin = flow.admin_queue or namespace in (0, _ALL_NAMESPACES)
    if admin and opcode == _ASYNC_EVENT:
        return exchange_at(engine.exchanges, NONE)  # it stays open until something happens
    finish(engine, flow, find_exchange(engine, flow, id), LOST)
    reader = flow.sides[CLIENT].reader
    exchange = open_exchange(engine, flow, reader.unit_time, reader.unit_position, id)
    if not admin and opcode in (_READ, _WRITE):
        exchange.operation = READ if opcode == _READ else WRITE
    exchange.moved = le32(entry, 32)
    return exchange


@kernel
def _end_pdu(engine: Engine, flow: Flow, direction: int) -> None:
    reader = flow.sides[direction].reader
    reader.phase = AT_START
    exchange = exchange_at(engine.exchanges, reader.exchange)
    if exchange.index == NONE:
        return
    add_bytes(engine, flow, direction, exchange, reader.unit_size)
    kind, flags = reader.word & 0xFF, reader.word >> 8
    if kind == _CONTROLLER_DATA and flags & _SUCCESS:
        exchange.failed = False
    elif kind != _RESPONSE:
        return
    finish(engine, flow, exchange, COMPLETE)
