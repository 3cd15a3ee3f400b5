"""Counts UDP flows."""

from hoplens_collectors.packets.app.quic import datagram
from hoplens_collectors.packets.fabric.bursts import weigh
from hoplens_collectors.packets.jit.octets import Bytes, part
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.transport.flows import count_packet, flow_for
from hoplens_collectors.packets.transport.timers import wake_soon
from hoplens_schemas.jit import kernel


@kernel
def handle_udp(engine: Engine, frame: Bytes, may_be_quic: bool) -> None:
    packet = engine.packet
    flow = flow_for(engine)
    side = flow.sides[packet.direction]
    count_packet(flow, side, packet)
    flow.ecn_marked += packet.congested
    side.egress = weigh(engine, side.egress)
    if may_be_quic:
        datagram(engine, flow, packet.direction, part(frame, packet.at, packet.at + packet.size))
    if flow.first_open != NONE:
        wake_soon(engine, flow)
