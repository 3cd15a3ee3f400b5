"""Brings the state of packets to come into the CPU's cache. It changes no result.

With thousands of connections, waiting for their memory would be most of a packet's cost. Each piece of state
names the next, so a packet takes five steps as its turn nears, and each reads what the one before fetched.
"""

from hoplens_collectors.packets.jit.octets import LINE_BYTES, Bytes, bytes_of, prefetch
from hoplens_collectors.packets.jit.pools import NONE, bucket_for, first_with
from hoplens_collectors.packets.jit.structs import offset_of
from hoplens_collectors.packets.state.engine import LOOK_AHEAD, Engine, packet_of, recent_slot
from hoplens_collectors.packets.state.exchange import PIECES, WRITES, Ends, Exchange, exchange_at
from hoplens_collectors.packets.state.fabric import Port, Share, port_at
from hoplens_collectors.packets.state.flow import CLIENT, SERVER, Flow, flow_at
from hoplens_collectors.packets.state.packet import Packet
from hoplens_schemas.jit import inlined

# So few flows stay in the cache by themselves.
_LEAST_FLOWS = 64
_STEP_FRAMES = LOOK_AHEAD // 5

_PORT_HEAD = offset_of(Port, "opener") + offset_of(Share, "ends") + offset_of(Ends, "server")
_EVENT_HEAD = offset_of(Exchange, "ending")
_TOLD, _LINKS, _CADENCE = (offset_of(Exchange, name) for name in ("told", "following", "cadence"))
# The processor fetches the rest of a longer segment by itself.
_TEXT_BYTES = 512


@inlined
def warm_upcoming(engine: Engine, newest: int) -> None:
    """Take each of five packets one step further, back from the one that has just been decoded."""
    if engine.flows.live >= _LEAST_FLOWS:
        _fetch_bucket(engine, packet_of(engine, newest))
        _fetch_flow(engine, packet_of(engine, newest - _STEP_FRAMES))
        _fetch_second_flow(engine, packet_of(engine, newest - 2 * _STEP_FRAMES))
        _fetch_port_and_exchange(engine, packet_of(engine, newest - 3 * _STEP_FRAMES))
        _fetch_rest(engine, packet_of(engine, newest - 4 * _STEP_FRAMES))


@inlined
def warm_sleepers(engine: Engine, flow: Flow) -> None:
    """The flows that are to wake after this one."""
    following = flow_at(engine.flows, flow.later)
    next_but_one = flow_at(engine.flows, following.later)
    _warm_flow(next_but_one)
    prefetch(bytes_of(next_but_one), LINE_BYTES)
    prefetch(bytes_of(next_but_one.sides[CLIENT]), LINE_BYTES)
    exchange = bytes_of(exchange_at(engine.exchanges, following.first_open))
    _warm(exchange, _EVENT_HEAD)
    prefetch(exchange, _TOLD)
    prefetch(exchange, _LINKS)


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
    prefetch(bytes_of(flow), 0)
    prefetch(bytes_of(flow.sides[CLIENT]), 0)
    _warm(bytes_of(flow.sides[SERVER]), 2 * LINE_BYTES)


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
    _warm(bytes_of(port_at(engine.ports, sender.egress)), _PORT_HEAD)
    if packet.size > 0:
        packet.exchange = flow.first_open
        prefetch(bytes_of(sender.reader), 0)
        prefetch(bytes_of(exchange_at(engine.exchanges, flow.first_open)), 0)


@inlined
def _fetch_rest(engine: Engine, packet: Packet) -> None:
    """What else this piece of the response will need of its exchange, and of its text."""
    if packet.exchange == NONE:
        return
    exchange = exchange_at(engine.exchanges, packet.exchange)
    log = bytes_of(exchange.log)
    if exchange.written < WRITES:
        prefetch(bytes_of(exchange), LINE_BYTES)
        prefetch(bytes_of(exchange.writes), 4 * exchange.written)
    if not exchange.by_turns:
        prefetch(bytes_of(exchange), LINE_BYTES)
        prefetch(bytes_of(exchange.scan), 0)
        for at in range(2 * LINE_BYTES, min(packet.content_size, _TEXT_BYTES), LINE_BYTES):
            prefetch(Bytes(packet.content_address, packet.content_size), at)
    elif exchange.logged == PIECES:
        prefetch(bytes_of(exchange), LINE_BYTES)
        prefetch(bytes_of(exchange), _CADENCE)
        _warm(log, log.size)
    else:
        prefetch(log, (exchange.logged - 1) * (log.size // PIECES))
        prefetch(log, exchange.logged * (log.size // PIECES))
