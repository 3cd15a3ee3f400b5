"""RoCEv2: operations, retransmissions, NAKs and round trips per queue pair."""

from hoplens_collectors.packets.fabric.queue_pairs import (
    await_answer,
    is_foreign,
    pair_of_packet,
    requester_of,
)
from hoplens_collectors.packets.jit.octets import Bytes, be32, bytes_of, copy, part, u8, zero
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine, emit, set_address
from hoplens_collectors.packets.state.exchange import READ, WRITE, summary_at
from hoplens_collectors.packets.state.fabric import PENDING_MESSAGES, Message, QueuePair
from hoplens_collectors.packets.state.flow import RDMA
from hoplens_schemas.jit import kernel

ROCE_PORT = 4791
_BTH_BYTES, _ICRC_BYTES = 12, 4
_PSN_MASK = 0xFFFFFF
_ACK_REQUESTED = 0x80

_RELIABLE, _DATAGRAM, _NOTIFICATION = 0, 3, 4
_SEND_ENDS = (0x02, 0x03, 0x04, 0x05, 0x16, 0x17)
_WRITE_STARTS, _WRITE_ENDS = (0x06, 0x0A, 0x0B), (0x08, 0x09, 0x0A, 0x0B)
_READ_REQUEST, _READ_FIRST, _READ_MIDDLE, _READ_LAST, _READ_ONLY, _ACK, _ATOMIC_ACK = range(0x0C, 0x13)
_ATOMICS = (0x13, 0x14)
# What follows the BTH for each operation: RETH 16, immediate 4, AETH 4, AtomicETH 28, AtomicAckETH 8, IETH 4.
_EXTRA_BYTES = (0, 0, 0, 4, 0, 4, 16, 0, 0, 4, 16, 20, 16, 4, 0, 4, 4, 4, 12, 28, 28, 0, 4, 4) + (0,) * 8
_DETH_BYTES = 8

_POSITIVE, _RNR, _NAK = 0x00, 0x20, 0x60
_SEQUENCE_ERROR, _ACCESS_ERROR = 0x60, 0x62


@kernel
def psn_diff(a: int, b: int) -> int:
    return ((a - b + 0x800000) & _PSN_MASK) - 0x800000


@kernel
def handle_roce(engine: Engine, frame: Bytes) -> bool:
    """False if the packet is too short to be RoCE."""
    packet = engine.packet
    data = part(frame, packet.at, packet.at + packet.size)
    if data.size < _BTH_BYTES:
        return False
    service, operation = u8(data, 0) >> 5, u8(data, 0) & 0x1F
    pair = pair_of_packet(engine, be32(data, 4) & _PSN_MASK)
    if pair.index == NONE:
        return True
    pair.ecn_marked += packet.congested
    if service == _NOTIFICATION:
        pair.cnps += 1
        return True
    headers = _BTH_BYTES + _EXTRA_BYTES[operation] + (_DETH_BYTES if service == _DATAGRAM else 0)
    size = max(packet.size - headers - (u8(data, 1) >> 4 & 3) - _ICRC_BYTES, 0)
    pair.bytes += size
    if service == _DATAGRAM:
        # Anyone may send to it, each with sequence numbers of its own.
        pair.sends += 1
        return True
    pair.foreign_packets += is_foreign(engine, pair)
    if _READ_FIRST <= operation <= _ATOMIC_ACK:
        _response(engine, pair, data, operation)
    else:
        _request(engine, pair, data, operation, service == _RELIABLE)
    return True


@kernel
def _request(engine: Engine, pair: QueuePair, data: Bytes, operation: int, reliable: bool) -> None:
    psn, time = be32(data, 8) & _PSN_MASK, engine.packet.time
    if reliable and not pair.traced:
        await_answer(engine, pair, psn)
    if pair.requests_seen and psn_diff(psn, pair.next_psn) < 0:
        pair.retransmits += 1
        # An acknowledgement can no longer be told to belong to one copy.
        for index in range(pair.count):
            _pending(pair, index).repeated |= psn_diff(_pending(pair, index).psn, psn) >= 0
        return
    pair.requests_seen, pair.next_psn = True, (psn + 1) & _PSN_MASK
    pair.sends += operation in _SEND_ENDS
    pair.writes += operation in _WRITE_ENDS
    pair.reads += operation == _READ_REQUEST
    pair.atomics += operation in _ATOMICS
    message = pair.message
    if operation in _WRITE_STARTS or operation == _READ_REQUEST:
        message.start, message.first_psn, message.outstanding = time, psn, pair.count + 1
        message.operation = READ if operation == _READ_REQUEST else WRITE
        message.bytes = be32(data, _BTH_BYTES + 12) if data.size >= _BTH_BYTES + 16 else 0
    ends = (
        operation in _SEND_ENDS
        or operation in _WRITE_ENDS
        or operation in _ATOMICS
        or operation == _READ_REQUEST
    )
    if reliable and (ends or u8(data, 8) & _ACK_REQUESTED):
        _await_ack(engine, pair, psn, ends)


@kernel
def _pending(pair: QueuePair, index: int) -> Message:
    return pair.pending[(pair.oldest + index) % PENDING_MESSAGES]


@kernel
def _await_ack(engine: Engine, pair: QueuePair, psn: int, ends_message: bool) -> None:
    if pair.count == PENDING_MESSAGES:
        engine.counts.overflows += _pending(pair, 0).operation != 0 and pair.to_storage != pair.from_storage
        pair.oldest += 1
        pair.count -= 1
    message = _pending(pair, pair.count)
    pair.count += 1
    zero(bytes_of(message))
    if ends_message:
        copy(bytes_of(message), bytes_of(pair.message))
        pair.message.operation = 0
    message.psn, message.sent = psn, engine.packet.time


@kernel
def _response(engine: Engine, pair: QueuePair, data: Bytes, operation: int) -> None:
    psn = be32(data, 8) & _PSN_MASK
    syndrome = u8(data, _BTH_BYTES) if operation != _READ_MIDDLE and data.size > _BTH_BYTES else _POSITIVE
    requester = requester_of(engine, pair, psn)
    if syndrome & 0xE0 != _POSITIVE:
        pair.rnr_naks += syndrome & 0xE0 == _RNR
        pair.naks += syndrome & 0xE0 == _NAK
        pair.access_errors += syndrome == _ACCESS_ERROR
        # Any other NAK than these two breaks the connection.
        if syndrome & 0xE0 == _NAK and syndrome != _SEQUENCE_ERROR:
            while requester.index != NONE and requester.count > 0:
                _complete(engine, requester, psn_diff(_pending(requester, 0).psn, psn) >= 0)
        return
    pair.acks += operation >= _ACK
    if requester.index == NONE:
        return
    requester.answered = True
    # A READ takes one sequence number for each packet of its response.
    if operation < _ACK and psn_diff(psn + 1, requester.next_psn) > 0:
        requester.next_psn = (psn + 1) & _PSN_MASK
    _acknowledge(engine, requester, psn, operation)


@kernel
def _acknowledge(engine: Engine, pair: QueuePair, psn: int, operation: int) -> None:
    while pair.count > 0:
        message = _pending(pair, 0)
        after = psn_diff(psn, message.psn)
        if after < 0:
            return
        if after == 0 and not message.repeated:
            sample = max(engine.packet.time - message.sent, 0)
            pair.rtt_sum += sample
            pair.rtt_count += 1
            pair.rtt_max = max(pair.rtt_max, sample)
            pair.start = pair.start if pair.packets else engine.packet.time
            message.repeated = True
        overtaken = pair.count > 1 and psn_diff(psn, _pending(pair, 1).psn) >= 0
        if message.operation == READ and not overtaken and operation not in (_READ_LAST, _READ_ONLY):
            return
        _complete(engine, pair, False)


@kernel
def _complete(engine: Engine, pair: QueuePair, failed: bool) -> None:
    """Drop the oldest pending message. A READ or WRITE between a node and storage is a storage operation."""
    message = _pending(pair, 0)
    pair.oldest += 1
    pair.count -= 1
    if message.operation == 0 or pair.to_storage == pair.from_storage:
        return
    row = summary_at(engine.operation_rows, emit(engine, engine.operation_rows, Bytes(0, 0)))
    zero(bytes_of(row))
    set_address(row.ends.client, pair.source if pair.to_storage else pair.destination)
    set_address(row.ends.server, pair.destination if pair.to_storage else pair.source)
    row.ends.client_port, row.ends.server_port = pair.number & 0xFFFF, ROCE_PORT
    # An NVMe-oF or NFS target serves a read by writing to the node, and a write by reading from it.
    row.operation = READ if (message.operation == READ) == pair.to_storage else WRITE
    row.protocol, row.seq, row.moved = RDMA, message.first_psn, message.bytes
    row.outstanding, row.failed = message.outstanding, failed
    row.start, row.end, row.reported = message.start, engine.packet.time, engine.now
