"""Follows each TCP connection: its handshake, acknowledgements, retransmissions and end."""

from hoplens_collectors.packets.app.dispatch import deliver_token
from hoplens_collectors.packets.app.exchanges import note_burst, note_resent
from hoplens_collectors.packets.app.sniff import orient
from hoplens_collectors.packets.fabric.bursts import note_retransmission, note_segment, weigh
from hoplens_collectors.packets.jit.octets import Bytes, part, quotient, rarely
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine, recent_slot
from hoplens_collectors.packets.state.flow import (
    CLIENT,
    CLOSED,
    OPEN,
    RESET,
    SERVER,
    Block,
    Flow,
    Side,
    block_at,
    flow_at,
)
from hoplens_collectors.packets.state.packet import ACK, ECE, FIN, RST, SYN, Packet
from hoplens_collectors.packets.transport.flows import (
    count_packet,
    direction_of,
    find_flow,
    flow_for,
    open_flow,
)
from hoplens_collectors.packets.transport.lifecycle import hang_up, retire
from hoplens_collectors.packets.transport.reassembly import accept, held_at, skip_missed
from hoplens_collectors.packets.transport.round_trips import take_sample, time_segment
from hoplens_collectors.packets.transport.timers import wake_soon
from hoplens_collectors.packets.wire.headers import seq_diff
from hoplens_schemas.clock import MICROSECOND, MILLISECOND
from hoplens_schemas.jit import inlined, kernel

# Positions start here, so that 0 can mean "none".
_FIRST_LAP = 1 << 32
_MAX_WINDOW = 1 << 30
# A retransmission gets a new IP id, so with ids a copy can be told from one for much longer.
_COPY_WINDOW_US = 1_000
_COPY_WINDOW_WITH_ID_US = 50_000
_REORDER_NS = 3 * MILLISECOND
_PACKETS_BEFORE_AN_ACK = 2


@inlined
def handle_tcp(engine: Engine, frame: Bytes) -> None:
    """Most packets have no flag that matters but ACK. As a constant, it leaves few of the tests to make."""
    if rarely(engine.packet.flags & (ACK | SYN | FIN | RST | ECE) != ACK):
        _handle_flagged(engine, frame)
    else:
        _follow(engine, flow_for(engine), ACK, frame)


@kernel
def _handle_flagged(engine: Engine, frame: Bytes) -> None:
    packet, flow = engine.packet, flow_at(engine.flows, find_flow(engine))
    if flow.index != NONE and packet.flags & SYN and _is_new_use(flow, packet):
        hang_up(engine, flow)
        retire(engine, flow, CLOSED)
    if flow.index == NONE:
        flow = flow_at(engine.flows, open_flow(engine))
    _follow(engine, flow, packet.flags, frame)


@inlined
def _follow(engine: Engine, flow: Flow, flags: int, frame: Bytes) -> None:
    packet = engine.packet
    if rarely(not flow.oriented and packet.size > 0):
        orient(engine, flow, packet.direction, part(frame, packet.at, packet.end))
        packet.direction = direction_of(flow, packet)
    direction = packet.direction & 1
    side, peer = flow.sides[direction], flow.sides[1 - direction]
    count_packet(flow, side, packet)
    if rarely(_is_copy(engine)):
        flow.duplicates += 1
        engine.counts.duplicates += 1
        packet.mirrored = True
        return
    side.egress = weigh(engine, side.egress)
    if packet.congested:
        flow.ecn_marked += 1
    if flags & (ECE | SYN) == ECE:
        flow.ecn_echoes += 1
    if packet.window == 0 and not flags & (SYN | FIN | RST):
        flow.zero_windows += 1
    if flags & ACK and peer.synced:
        _acknowledge(engine, flow, 1 - direction)
    if flags & RST:
        _reset(engine, flow, direction)
        return
    if flags & SYN:
        _open_side(engine, flow, side)
    elif not side.synced:
        _synchronise(side, packet.seq)
    if packet.size > 0 or flags & FIN:
        _segment(engine, flow, direction, flags & FIN, part(frame, packet.at, packet.end))
    if not peer.seen and flow.packets > _PACKETS_BEFORE_AN_ACK and flags & ACK and not packet.resent:
        engine.counts.one_way_frames += 1
    if rarely(side.sent_fin and flow.state == OPEN):
        _close(engine, flow, direction)


@kernel
def _is_new_use(flow: Flow, packet: Packet) -> bool:
    """Whether a SYN begins another connection on the same ports."""
    side = flow.sides[packet.direction]
    carried_data = flow.sides[CLIENT].bytes + flow.sides[SERVER].bytes > 0
    if side.sent_syn and side.initial_seq == packet.seq:
        return flow.state != OPEN and carried_data and not packet.flags & ACK
    if packet.flags & ACK:
        return side.synced and carried_data and seq_diff(packet.seq + 1, side.initial_seq) != 0
    return side.synced or flow.state != OPEN


@inlined
def _is_copy(engine: Engine) -> bool:
    """Whether a mirror port has shown this very packet a moment ago."""
    packet = engine.packet
    recent = recent_slot(engine, packet)
    now = quotient(packet.time, MICROSECOND)
    window = _COPY_WINDOW_WITH_ID_US if packet.ip_id > 1 else _COPY_WINDOW_US
    if seq_diff(recent.digest, packet.digest) == 0 and abs(seq_diff(now, recent.microseconds)) < window:
        return True
    recent.digest, recent.microseconds = packet.digest, now
    return False


@kernel
def _synchronise(side: Side, seq: int) -> None:
    side.synced, side.initial_seq = True, seq
    side.next = side.acked = side.delivered = _FIRST_LAP + seq


@kernel
def _open_side(engine: Engine, flow: Flow, side: Side) -> None:
    packet = engine.packet
    if side.sent_syn and side.initial_seq == packet.seq:
        side.repeats += 1
        flow.retransmits += 1
        side.round_trip.waiting = 0
        packet.resent = True
    elif side.bytes == packet.size:
        _synchronise(side, packet.seq)
        side.next = side.delivered = side.next + 1
        side.sent_syn = True
        side.round_trip.waiting = 0
        time_segment(side.round_trip, side.next, packet.time)
    # Data on a SYN follows it.
    packet.seq += 1


@inlined
def _acknowledge(engine: Engine, flow: Flow, sender: int) -> None:
    packet, side = engine.packet, flow.sides[sender]
    acked = side.next + seq_diff(packet.ack, side.next)
    if packet.already_received:
        side.needless += 1
    if side.acked < acked < side.next + _MAX_WINDOW:
        if side.acked <= side.delivered:
            side.acked_time = packet.time
        side.acked = acked
        take_sample(side.round_trip, acked, packet.time)
    if rarely(side.acked > side.delivered and side.fin != side.delivered):
        # A tap that merges two directions may show an ACK just before its data, so a bare one waits.
        if packet.size > 0 or side.held != NONE:
            skip_missed(engine, flow, sender, side.acked)
        wake_soon(engine, flow)


@inlined
def _segment(engine: Engine, flow: Flow, direction: int, fin: int, data: Bytes) -> None:
    packet, side = engine.packet, flow.sides[direction]
    position = side.next + seq_diff(packet.seq, side.next)
    end = position + packet.size + fin
    resent = False
    if not rarely(position < side.next):
        time_segment(side.round_trip, end, packet.time)
        side.largest = max(side.largest, packet.size)
        if position > side.delivered:
            skip_missed(engine, flow, direction, min(side.acked, position))
    elif packet.size == 1 and end == side.next and not fin and side.acked >= end:
        return  # a keep-alive
    else:
        resent = packet.resent = _count_old_segment(engine, flow, side, position)
    if resent:
        # An acknowledgement can no longer be told to belong to one copy.
        side.round_trip.waiting = 0
        note_retransmission(engine, side, position)
        note_resent(engine, flow, direction, position)
    if engine.burst != NONE:
        note_segment(engine, side, position, end)
        note_burst(engine, flow)
    side.next = max(side.next, end)
    if fin:
        side.sent_fin, side.fin = True, end - 1
    in_order = position == side.delivered and side.held == NONE
    if not (in_order and direction == SERVER and deliver_token(engine, flow, data, packet.size)):
        accept(engine, flow, direction, position, data, packet.size)
    if resent and direction == CLIENT:
        note_resent(engine, flow, direction, position)
    if flow.first_open != NONE or side.held != NONE:
        wake_soon(engine, flow)


@kernel
def _count_old_segment(engine: Engine, flow: Flow, side: Side, position: int) -> bool:
    """Count a segment that begins before the furthest byte seen. True if it was sent again."""
    index = held_at(engine, side, position)
    later = block_at(engine.blocks, index)
    if position < side.delivered or index == NONE or later.position <= position:
        side.repeats += 1
    elif _was_sent_after(engine.packet, later, flow):
        side.refills += 1
    else:
        flow.reordered += 1
        return False
    flow.retransmits += 1
    return True


@kernel
def _was_sent_after(packet: Packet, later: Block, flow: Flow) -> bool:
    """Whether a segment that fills a hole left its sender after the one that showed the hole."""
    if packet.timestamp != later.timestamp and packet.timestamp != 0 and later.timestamp != 0:
        return seq_diff(packet.timestamp, later.timestamp) > 0
    id_step = seq_diff(packet.ip_id << 16, later.ip_id << 16) >> 16
    if packet.ip_id > 1 and later.ip_id > 1 and 0 < abs(id_step) < 4096:
        return id_step > 0
    round_trip = flow.sides[CLIENT].round_trip.least + flow.sides[SERVER].round_trip.least
    return packet.time - later.time >= (min(round_trip, _REORDER_NS) if round_trip else _REORDER_NS)


@kernel
def _reset(engine: Engine, flow: Flow, direction: int) -> None:
    if flow.state == OPEN:
        flow.state = RESET
        flow.client_closed |= direction == CLIENT and flow.sides[SERVER].fin == 0
        hang_up(engine, flow)
        wake_soon(engine, flow)


@kernel
def _close(engine: Engine, flow: Flow, direction: int) -> None:
    server = flow.sides[SERVER]
    flow.client_closed |= direction == CLIENT and server.fin == 0
    if server.fin != 0 and server.delivered >= server.fin:
        hang_up(engine, flow)
        if flow.sides[CLIENT].fin != 0:
            flow.state = CLOSED
    wake_soon(engine, flow)
