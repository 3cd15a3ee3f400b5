"""Brings the state of packets to come into the CPU's cache. It changes no result.

With thousands of connections, waiting for their memory would be most of a packet's cost. Each piece of state
names the next, so a packet takes five steps as its turn nears, and each reads what the one before fetched.
"""

from hoplens_collectors.packets.jit.octets import LINE_BYTES, Bytes, bytes_of, prefetch
from hoplens_collectors.packets.jit.pools import NONE, bucket_for, first_with
from hoplens_collectors.packets.jit.structs import offset_of
from hoplens_collectors.packets.state.engine import LOOK_AHEAD, Engine, packet_of, recent_slot
from hoplens_collectors.packets.state.exchange import PIECES, Exchange, exchange_at
from hoplens_collectors.packets.state.fabric import port_at
from hoplens_collectors.packets.state.flow import CLIENT, SERVER, Flow, RoundTrip, Side, flow_at
from hoplens_collectors.packets.state.packet import Packet
from hoplens_schemas.jit import inlined

# So few flows stay in the cache by themselves.
_LEAST_FLOWS = 64
_STEP_FRAMES = LOOK_AHEAD // 5

_FLOW_HEAD = offset_of(Flow, "sides")
_RECEIVER_HEAD = offset_of(Side, "round_trip") + offset_of(RoundTrip, "timed")
_SENDER_HEAD = offset_of(Side, "repeats")
_EXCHANGE_HEAD = offset_of(Exchange, "status")
_PIECE_COUNTS = offset_of(Exchange, "logged")
_LINKS = offset_of(Exchange, "following")


@inlined
def warm_upcoming(engine: Engine, newest: int) -> None:
    """Take each of five packets one step further, back from the one that has just been decoded."""
    if engine.flows.live >= _LEAST_FLOWS:
        _fetch_bucket(engine, packet_of(engine, newest))
        _fetch_flow(engine, packet_of(engine, newest - _STEP_FRAMES))
        _fetch_second_flow(engine, packet_of(engine, newest - 2 * _STEP_FRAMES))
        _fetch_port_and_exchange(engine, packet_of(engine, newest - 3 * _STEP_FRAMES))
        _fetch_log(engine, packet_of(engine, newest - 4 * _STEP_FRAMES))


@inlined
def warm_sleepers(engine: Engine, flow: Flow) -> None:
    """The flows that are to wake after this one."""
    following = flow_at(engine.flows, flow.later)
    _warm_flow(flow_at(engine.flows, following.later))
    exchange = bytes_of(exchange_at(engine.exchanges, following.first_open))
    for at in (0, _PIECE_COUNTS, _LINKS):
        prefetch(exchange, at)


@inlined
def _warm(memory: Bytes, size: int) -> None:
    for at in range(0, size, LINE_BYTES):
        prefetch(memory, at)


@inlined
def _fetch_bucket(engine: Engine, packet: Packet) -> None:
    prefetch(bytes_of(recent_slot(engine, packet)), 0)
    prefetch(bytes_of(bucket_for(engine.flow_buckets, packet.flow_hash)), 0)


@inlined
def _warm_flow(flow: Flow) -> None:
    """Most payload is the server's."""
    _warm(bytes_of(flow), _FLOW_HEAD)
    _warm(bytes_of(flow.sides[CLIENT]), _RECEIVER_HEAD)
    _warm(bytes_of(flow.sides[SERVER]), _SENDER_HEAD)


@inlined
def _fetch_flow(engine: Engine, packet: Packet) -> None:
    packet.flow = first_with(engine.flow_buckets, packet.flow_hash)
    _warm_flow(flow_at(engine.flows, packet.flow))


@inlined
def _fetch_second_flow(engine: Engine, packet: Packet) -> None:
    """Few buckets hold more than two."""
    flow = flow_at(engine.flows, packet.flow)
    if flow.hash != packet.flow_hash:
        packet.flow = flow.chain
        _warm_flow(flow_at(engine.flows, flow.chain))


@inlined
def _fetch_port_and_exchange(engine: Engine, packet: Packet) -> None:
    flow = flow_at(engine.flows, packet.flow)
    sender = flow.sides[CLIENT if packet.source_port == flow.sides[CLIENT].port else SERVER]
    port = bytes_of(port_at(engine.ports, sender.egress))
    _warm(port, port.size)
    if packet.size > 0:
        packet.exchange = flow.first_open
        exchange = bytes_of(exchange_at(engine.exchanges, flow.first_open))
        _warm(exchange, _EXCHANGE_HEAD)
        prefetch(exchange, _PIECE_COUNTS)


@inlined
def _fetch_log(engine: Engine, packet: Packet) -> None:
    """The last piece and the place for the next, or all of a log that is about to be folded."""
    if packet.exchange == NONE:
        return
    exchange = exchange_at(engine.exchanges, packet.exchange)
    log = bytes_of(exchange.log)
    if exchange.logged == PIECES:
        _warm(log, log.size)
    else:
        prefetch(log, (exchange.logged - 1) * (log.size // PIECES))
        prefetch(log, exchange.logged * (log.size // PIECES))
