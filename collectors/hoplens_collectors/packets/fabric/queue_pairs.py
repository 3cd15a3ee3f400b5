"""The table of RoCE queue pairs, and which one an answer is for."""

from hoplens_collectors.packets.jit.octets import bytes_of, part, zero
from hoplens_collectors.packets.jit.pools import NONE, first_with, insert, remove, take
from hoplens_collectors.packets.jit.structs import offset_of
from hoplens_collectors.packets.state.engine import (
    ANY_PORT,
    Engine,
    digest,
    emit,
    keyed_hash,
    look_up,
    same_address,
    set_address,
)
from hoplens_collectors.packets.state.fabric import (
    PairSecond,
    QueuePair,
    Remembered,
    pair_at,
    remembered_at,
)
from hoplens_collectors.packets.state.flow import STORAGE
from hoplens_collectors.packets.state.packet import Address
from hoplens_schemas.clock import SECOND
from hoplens_schemas.jit import kernel

_IDLE_NS = 120 * SECOND
# A queue pair whose peer has been silent for longer may have been connected to another since.
_CONNECTED_NS = 10 * SECOND
_COUNTERS_AT = offset_of(PairSecond, "start")
_COUNTERS_END = PairSecond.dtype.itemsize


@kernel
def find_pair(engine: Engine, source: Address, destination: Address, number: int) -> QueuePair:
    pair = pair_at(engine.pairs, first_with(engine.pair_buckets, _hash(engine, source, destination, number)))
    while pair.index != NONE:
        if (
            pair.number == number
            and same_address(pair.source, source)
            and same_address(pair.destination, destination)
        ):
            break
        pair = pair_at(engine.pairs, pair.chain)
    return pair


@kernel
def _hash(engine: Engine, source: Address, destination: Address, number: int) -> int:
    return keyed_hash(engine, destination, keyed_hash(engine, source, number))


@kernel
def pair_of_packet(engine: Engine, number: int) -> QueuePair:
    packet = engine.packet
    pair = find_pair(engine, packet.source, packet.destination, number)
    if pair.index == NONE:
        pair = pair_at(engine.pairs, take(engine.pairs))
        if pair.index == NONE:
            engine.counts.overflows += 1
            return pair
        insert(
            engine.pair_buckets,
            engine.pairs,
            pair.index,
            _hash(engine, packet.source, packet.destination, number),
        )
        set_address(pair.source, packet.source)
        set_address(pair.destination, packet.destination)
        pair.number = number
        pair.to_storage = look_up(engine.endpoint_rules, packet.destination, ANY_PORT) == STORAGE
        pair.from_storage = look_up(engine.endpoint_rules, packet.source, ANY_PORT) == STORAGE
    if pair.packets == 0:
        pair.start = packet.time
    pair.packets += 1
    pair.last = packet.time
    return pair


@kernel
def _remembered(engine: Engine, name: int) -> Remembered:
    return remembered_at(engine.remembered, name & (engine.remembered.capacity - 1))


@kernel
def _request_name(source: Address, destination: Address, psn: int) -> int:
    return digest(digest(source.low, destination.low), psn)


@kernel
def await_answer(engine: Engine, pair: QueuePair, psn: int) -> None:
    name = _request_name(pair.source, pair.destination, psn)
    remembered = _remembered(engine, name)
    remembered.digest, remembered.number = name, pair.number


@kernel
def requester_of(engine: Engine, answers: QueuePair, psn: int) -> QueuePair:
    """A packet names only its destination's queue pair, so a sequence number ties the two directions."""
    if answers.requester == 0:
        name = _request_name(answers.destination, answers.source, psn)
        remembered = _remembered(engine, name)
        if remembered.digest != name:
            return pair_at(engine.pairs, NONE)
        answers.requester, remembered.digest = remembered.number + 1, 0
    requester = find_pair(engine, answers.destination, answers.source, answers.requester - 1)
    requester.traced = True
    if requester.index == NONE:
        answers.requester = 0
    return requester


@kernel
def is_foreign(engine: Engine, pair: QueuePair) -> bool:
    """Whether another source is connected to the queue pair that this one sends to."""
    name = digest(digest(pair.destination.high, pair.destination.low), ~pair.number)
    remembered = _remembered(engine, name)
    owner = pair_at(engine.pairs, remembered.number if remembered.digest == name else NONE)
    owns = (
        owner.index != NONE
        and owner.number == pair.number
        and same_address(owner.destination, pair.destination)
    )
    if owns and owner.index != pair.index and pair.last - owner.last < _CONNECTED_NS:
        return True
    remembered.digest, remembered.number = name, pair.index
    return False


@kernel
def sweep_pairs(engine: Engine) -> None:
    """Once a second: report each queue pair's counters, and forget idle ones."""
    for index in range(1, engine.pairs.count if engine.pairs.live else 0):
        pair = pair_at(engine.pairs, index)
        if pair.index == NONE:
            continue
        if pair.packets + pair.rtt_count > 0:
            pair.reported = engine.now
            emit(engine, engine.pair_rows, bytes_of(pair))
            zero(part(bytes_of(pair), _COUNTERS_AT, _COUNTERS_END))
        elif abs(engine.now - pair.last) > _IDLE_NS:
            remove(engine.pair_buckets, engine.pairs, index)
