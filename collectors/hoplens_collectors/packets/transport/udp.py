"""Counts UDP flows."""

from hoplens_collectors.packets.app.quic import datagram
from hoplens_collectors.packets.fabric.bursts import weigh
from hoplens_collectors.packets.jit.octets import Bytes, part
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.flow import flow_at
from hoplens_collectors.packets.transport.flows import count_packet, find_flow, open_flow
from hoplens_collectors.packets.transport.timers import wake_soon
from hoplens_schemas.jit import kernel


@kernel
def handle_udp(engine: Engine, frame: Bytes, may_be_quic: bool) -> None:
    packet = engine.packet
    index = find_flow(engine)
    flow = flow_at(engine.flows, open_flow(engine) if index == NONE else index)
    side = flow.sides[packet.direction]
    count_packet(flow, side, packet)
    flow.ecn_marked += packet.congested
    side.egress = weigh(engine, side.egress)
    if may_be_quic:
        datagram(engine, flow, packet.direction, part(frame, packet.at, packet.at + packet.size))
    if flow.first_open != NONE:
        wake_soon(engine, flow)
