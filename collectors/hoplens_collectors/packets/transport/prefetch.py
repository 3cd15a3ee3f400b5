"""Brings the state of frames to come into the CPU's cache. It changes no result.

With thousands of connections, waiting for their memory is most of a packet's cost. Each piece of state names
the next, so a frame passes four steps as it comes nearer, and each step reads what the one before fetched.
"""

from hoplens_collectors.packets.jit.octets import (
    LINE_BYTES,
    Bytes,
    be16,
    be32,
    be64,
    bytes_of,
    part,
    prefetch,
    u8,
)
from hoplens_collectors.packets.jit.pools import NONE, bucket_at, first_with
from hoplens_collectors.packets.jit.structs import Table, offset_of
from hoplens_collectors.packets.state.engine import (
    LOOK_AHEAD,
    Engine,
    Upcoming,
    either_way,
    keyed_hash,
    recent_name,
    recent_slot,
)
from hoplens_collectors.packets.state.exchange import PIECES, Exchange, exchange_at
from hoplens_collectors.packets.state.fabric import port_at
from hoplens_collectors.packets.state.flow import CLIENT, SERVER, Flow, RoundTrip, Side, flow_at
from hoplens_collectors.packets.state.packet import IPV4_MAPPED, frame_at
from hoplens_collectors.packets.wire.headers import USUAL_TIMESTAMP, header_digest
from hoplens_collectors.packets.wire.layers import IPV4, IPV6
from hoplens_collectors.packets.wire.link import VLAN_TAGS, network_within
from hoplens_schemas.jit import inlined

# So few flows stay in the cache by themselves.
_LEAST_FLOWS = 64
# How many frames ahead each step is.
_HEADERS, _BUCKETS, _FLOW, _EXCHANGE, _LOG = 24, 14, 10, 5, 2
_TCP_BYTES = 20

_FLOW_HEAD = offset_of(Flow, "sides")
_RECEIVER_HEAD = offset_of(Side, "round_trip") + offset_of(RoundTrip, "timed")
_SENDER_HEAD = offset_of(Side, "repeats")
_EXCHANGE_HEAD = offset_of(Exchange, "status")
_PIECE_COUNTS = offset_of(Exchange, "logged")


@inlined
def look_ahead(engine: Engine, data: Bytes) -> None:
    if engine.flows.live < _LEAST_FLOWS or engine.cursor + _HEADERS >= engine.frames.count:
        return
    offset = frame_at(engine.frames, engine.cursor + _HEADERS).offset
    prefetch(data, offset)
    prefetch(data, offset + LINE_BYTES)
    frame = frame_at(engine.frames, engine.cursor + _BUCKETS)
    _fetch_buckets(engine, part(data, frame.offset, frame.offset + frame.captured), frame.vlan)
    _fetch_flow(engine, _upcoming(engine, _FLOW))
    _fetch_exchange(engine, _upcoming(engine, _EXCHANGE))
    _fetch_log(engine, _upcoming(engine, _LOG))


@inlined
def _upcoming(engine: Engine, ahead: int) -> Upcoming:
    return engine.upcoming[(engine.cursor + ahead) & (LOOK_AHEAD - 1)]


@inlined
def _warm(memory: Bytes, size: int) -> None:
    for at in range(0, size, LINE_BYTES):
        prefetch(memory, at)


@inlined
def _warm_bucket(buckets: Table, hash: int) -> None:
    prefetch(bytes_of(bucket_at(buckets, hash & (buckets.count - 1))), 0)


@inlined
def _fetch_buckets(engine: Engine, frame: Bytes, vlan: int) -> None:
    """It knows Ethernet with one tag at most, and IP without options. Other frames go without."""
    upcoming, address = _upcoming(engine, _BUCKETS), engine.spare_address
    upcoming.flow_hash = upcoming.port_hash = 0
    if frame.size < 42:
        return
    at = 14
    if be16(frame, 12) in VLAN_TAGS:
        at, vlan = 18, be16(frame, 14) & 0xFFF
    if be16(frame, at - 2) == IPV4:
        ports, length, ip_id = at + 20, be16(frame, at + 2) - 20, be16(frame, at + 4)
        sender = IPV4_MAPPED | be32(frame, at + 12)
        address.high, address.low = 0, sender
        source = keyed_hash(engine, address, be16(frame, ports))
        address.low = IPV4_MAPPED | be32(frame, at + 16)
    elif be16(frame, at - 2) == IPV6 and at + 44 <= frame.size:
        ports, length, ip_id = at + 40, be16(frame, at + 4), 0
        sender = be64(frame, at + 16)
        address.high, address.low = be64(frame, at + 8), sender
        source = keyed_hash(engine, address, be16(frame, ports))
        address.high, address.low = be64(frame, at + 24), be64(frame, at + 32)
    else:
        return
    upcoming.has_payload = True
    if ports + _TCP_BYTES <= frame.size:
        size = length - (u8(frame, ports + 12) >> 4) * 4
        upcoming.has_payload = size != 0
        header = header_digest(frame, ports, ip_id, size) ^ _timestamp(frame, ports + _TCP_BYTES) << 32
        name = recent_name(header, network_within(0, vlan) if vlan > 0 else 0, sender, address.low)
        prefetch(bytes_of(recent_slot(engine, name)), 0)
    upcoming.flow_hash = either_way(source, keyed_hash(engine, address, be16(frame, ports + 2)))
    upcoming.port_hash = keyed_hash(engine, address, 0)
    _warm_bucket(engine.flow_buckets, upcoming.flow_hash)
    _warm_bucket(engine.port_buckets, upcoming.port_hash)


@inlined
def _timestamp(frame: Bytes, at: int) -> int:
    return be32(frame, at + 4) if at + 12 <= frame.size and be32(frame, at) == USUAL_TIMESTAMP else 0


@inlined
def warm_flow(flow: Flow) -> None:
    """Most payload is the server's."""
    _warm(bytes_of(flow), _FLOW_HEAD)
    _warm(bytes_of(flow.sides[CLIENT]), _RECEIVER_HEAD)
    _warm(bytes_of(flow.sides[SERVER]), _SENDER_HEAD)


@inlined
def _fetch_flow(engine: Engine, upcoming: Upcoming) -> None:
    upcoming.flow = first_with(engine.flow_buckets, upcoming.flow_hash)
    warm_flow(flow_at(engine.flows, upcoming.flow))
    port = bytes_of(port_at(engine.ports, first_with(engine.port_buckets, upcoming.port_hash)))
    _warm(port, port.size)


@inlined
def _fetch_exchange(engine: Engine, upcoming: Upcoming) -> None:
    flow = flow_at(engine.flows, upcoming.flow)
    upcoming.exchange = NONE
    if flow.hash != upcoming.flow_hash:
        warm_flow(flow_at(engine.flows, flow.chain))
    elif upcoming.has_payload:
        upcoming.exchange = flow.first_open
        exchange = bytes_of(exchange_at(engine.exchanges, flow.first_open))
        _warm(exchange, _EXCHANGE_HEAD)
        prefetch(exchange, _PIECE_COUNTS)


@inlined
def _fetch_log(engine: Engine, upcoming: Upcoming) -> None:
    """The last piece and the place for the next, or all of a log that is about to be folded."""
    exchange = exchange_at(engine.exchanges, upcoming.exchange)
    log = bytes_of(exchange.log)
    if exchange.logged == PIECES:
        _warm(log, log.size)
    else:
        prefetch(log, (exchange.logged - 1) * (log.size // PIECES))
        prefetch(log, exchange.logged * (log.size // PIECES))
