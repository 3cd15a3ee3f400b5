"""Finding a packet's flow, and opening one for it."""

from hoplens_collectors.packets.app.purpose import assign_purpose
from hoplens_collectors.packets.jit.octets import rarely
from hoplens_collectors.packets.jit.pools import NONE, first_with, insert, take
from hoplens_collectors.packets.state.engine import Engine, look_up, same_address, set_address
from hoplens_collectors.packets.state.flow import CLIENT, FORGOTTEN, OPEN, OTHER, SERVER, Flow, Side, flow_at
from hoplens_collectors.packets.state.packet import ACK, SYN, TCP, Address, Packet
from hoplens_collectors.packets.transport.lifecycle import retire
from hoplens_collectors.packets.transport.timers import schedule
from hoplens_schemas.jit import inlined, kernel

_EVICTION_SAMPLE = 16
# So many VLANs or tunnels may use one pair of endpoints. Further ones count as the last of them.
MAX_NETWORKS = 256
_FIRST_EPHEMERAL_PORT = 32768
_FIRST_UNUSUAL_SERVICE_PORT = 10_000
_FIRST_UNPRIVILEGED_PORT = 1024


@kernel
def _is_at(side: Side, address: Address, port: int) -> bool:
    return side.port == port and same_address(side.address, address)


@kernel
def direction_of(flow: Flow, packet: Packet) -> int:
    return CLIENT if _is_at(flow.sides[CLIENT], packet.source, packet.source_port) else SERVER


@inlined
def flow_for(engine: Engine) -> Flow:
    """The packet's flow, which is opened if need be. It is nearly always the first that has its hash."""
    packet = engine.packet
    flow = flow_at(engine.flows, first_with(engine.flow_buckets, packet.flow_hash))
    while rarely(flow.hash != packet.flow_hash) and flow.index != NONE:
        flow = flow_at(engine.flows, flow.chain)
    direction = packet.direction = CLIENT if packet.source_port == flow.sides[CLIENT].port else SERVER
    side, peer = flow.sides[direction], flow.sides[1 - direction]
    if rarely(
        not _is_at(side, packet.source, packet.source_port)
        or not _is_at(peer, packet.destination, packet.destination_port)
        or not (side.seen and side.network == packet.network and flow.transport == packet.transport)
    ):
        index = find_flow(engine)
        return flow_at(engine.flows, open_flow(engine) if index == NONE else index)
    return flow


@kernel
def find_flow(engine: Engine) -> int:
    """Each direction keeps to one network, but the two may differ, as when a mirror tags only one."""
    packet, hash = engine.packet, engine.packet.flow_hash
    index, adoptive, networks = first_with(engine.flow_buckets, hash), NONE, 0
    while index != NONE:
        flow = flow_at(engine.flows, index)
        if flow.hash == hash and flow.transport == packet.transport:
            direction = packet.direction = direction_of(flow, packet)
            side, peer = flow.sides[direction], flow.sides[1 - direction]
            from_side = direction == CLIENT or _is_at(side, packet.source, packet.source_port)
            if from_side and _is_at(peer, packet.destination, packet.destination_port):
                networks += 1
                if (
                    side.network if side.seen else peer.network
                ) == packet.network or networks == MAX_NETWORKS:
                    return index
                if not side.seen:
                    adoptive = index
        index = flow.chain
    packet.direction = direction_of(flow_at(engine.flows, adoptive), packet)
    return adoptive


@kernel
def open_flow(engine: Engine) -> int:
    packet = engine.packet
    index = take(engine.flows)
    if index == NONE:
        _evict(engine)
        index = take(engine.flows)
    flow = flow_at(engine.flows, index)
    insert(engine.flow_buckets, engine.flows, index, packet.flow_hash)
    schedule(engine, flow, 0)
    flow.transport, flow.vlan = packet.transport, packet.vlan
    flow.start = packet.time
    flow.reported = engine.now

    sends_to = look_up(engine.endpoint_rules, packet.destination, packet.destination_port)
    sends_from = look_up(engine.endpoint_rules, packet.source, packet.source_port)
    if packet.transport == TCP and packet.flags & SYN:
        from_client, flow.oriented = not packet.flags & ACK, True
    elif (sends_to != OTHER) != (sends_from != OTHER) and not _is_outgoing(packet, sends_to != OTHER):
        from_client, flow.oriented = sends_to != OTHER, True
    else:
        from_client = _looks_like_client(packet)
    source, destination = (
        flow.sides[CLIENT if from_client else SERVER],
        flow.sides[SERVER if from_client else CLIENT],
    )
    set_address(source.address, packet.source)
    set_address(destination.address, packet.destination)
    source.port, destination.port = packet.source_port, packet.destination_port
    packet.direction = direction_of(flow, packet)
    flow.unsure = not packet.flags & SYN
    assign_purpose(engine, flow)
    return index


@kernel
def _is_outgoing(packet: Packet, to_named: bool) -> bool:
    """Whether a machine that the site names without a port seems to be the client here."""
    named, other = packet.destination_port, packet.source_port
    if not to_named:
        named, other = other, named
    return other < _FIRST_UNUSUAL_SERVICE_PORT and named >= _FIRST_EPHEMERAL_PORT


@kernel
def _looks_like_client(packet: Packet) -> bool:
    if packet.transport == TCP:
        return packet.source_port >= packet.destination_port
    # The first datagram is the client's, unless it comes from a service's port.
    return (
        packet.source_port >= _FIRST_UNPRIVILEGED_PORT or packet.destination_port < _FIRST_UNPRIVILEGED_PORT
    )


@kernel
def _evict(engine: Engine) -> None:
    """Make room: of a few flows, retire one that has closed, or else the one silent for longest."""
    victim = flow_at(engine.flows, 1 + engine.hand % (engine.flows.capacity - 1))
    for _ in range(_EVICTION_SAMPLE):
        engine.hand += 1
        flow = flow_at(engine.flows, 1 + engine.hand % (engine.flows.capacity - 1))
        if victim.state == OPEN and (flow.state != OPEN or flow.last < victim.last):
            victim = flow
    engine.counts.evicted += victim.state == OPEN
    retire(engine, victim, FORGOTTEN)


@kernel
def count_packet(flow: Flow, side: Side, packet: Packet) -> None:
    if not side.seen:
        side.seen, side.network = True, packet.network
    side.bytes += packet.size
    flow.packets += 1
    flow.last, flow.changed = max(flow.last, packet.time), True
