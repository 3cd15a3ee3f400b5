"""The engine's main loop: frames in, and the capture's clock moved along with them."""

from typing import Final

from hoplens_collectors.packets.ahead import decode_ahead
from hoplens_collectors.packets.fabric.bursts import sweep_ports, weigh
from hoplens_collectors.packets.fabric.pfc import handle_pause, sweep_pauses
from hoplens_collectors.packets.fabric.queue_pairs import sweep_pairs
from hoplens_collectors.packets.fabric.roce import ROCE_PORT, handle_roce
from hoplens_collectors.packets.jit.octets import Bytes, bytes_of, copy, rarely, zero
from hoplens_collectors.packets.jit.pools import NONE, bucket_at
from hoplens_collectors.packets.slices.keep import keep_headers
from hoplens_collectors.packets.state.engine import (
    CAPTURE_STAMPS,
    LOOK_AHEAD,
    Counts,
    Engine,
    emit,
    packet_of,
)
from hoplens_collectors.packets.state.exchange import exchange_at
from hoplens_collectors.packets.state.fabric import port_at
from hoplens_collectors.packets.state.flow import OPEN, flow_at
from hoplens_collectors.packets.state.packet import TCP, Packet, frame_at
from hoplens_collectors.packets.transport.lifecycle import TCP_IDLE_NS, retire, wake
from hoplens_collectors.packets.transport.tcp import handle_tcp
from hoplens_collectors.packets.transport.timers import SLOTS, TICK_NS, TICKS_PER_SECOND
from hoplens_collectors.packets.transport.udp import handle_udp
from hoplens_collectors.packets.wire.layers import DONE, MAC_CONTROL, MALFORMED
from hoplens_collectors.packets.wire.stamps import apply_hardware_time
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.jit import entry, inlined, kernel

LATEST_TIME: Final = (1 << 32) * SECOND
# Interfaces that share a file are out of order by less than this.
_DISORDER_NS = 5 * SECOND
_LAP_NS = SLOTS * TICK_NS


@entry
def run(engine: Engine, data: Bytes, until: int) -> bool:
    """Take `engine.frames` from the cursor on, then move the clock to `until`; END also ends every flow.

    Returns False if it stopped for its rows to be taken. Calling it again goes on from there.
    """
    engine.crowded, engine.burst = False, NONE
    _check_tables(engine)
    count = engine.frames.count
    for number in range(engine.decoded, count + LOOK_AHEAD):
        if engine.cursor + LOOK_AHEAD == number and rarely(not _take_packet(engine) or engine.crowded):
            return False
        if number < count:
            decode_ahead(engine, data, number)
    return _end(engine) if until == END else _advance(engine, until)


@inlined
def _check_tables(engine: Engine) -> None:
    """Each access checks the size of its table's rows. After these, LLVM drops that check from the loop."""
    bucket_at(engine.flow_buckets, NONE)
    flow_at(engine.flows, NONE)
    port_at(engine.ports, NONE)
    exchange_at(engine.exchanges, NONE)


@inlined
def _take_packet(engine: Engine) -> bool:
    packet = engine.packet
    copy(bytes_of(packet), bytes_of(packet_of(engine, engine.cursor)))
    content = Bytes(packet.content_address, packet.content_size)
    # It moves on first, so that a frame that raises an error is not taken again.
    engine.cursor += 1
    if rarely(engine.stamps != CAPTURE_STAMPS):
        apply_hardware_time(engine, content)
    packet.time = min(max(packet.time - engine.clock_offset, 1), LATEST_TIME)
    if rarely(not engine.now - _DISORDER_NS <= packet.time < engine.next_tick_time or engine.stepping):
        if abs(packet.time - engine.now) > _DISORDER_NS:
            _judge_jump(engine)
        if (packet.time >= engine.next_tick_time or engine.stepping) and not _advance(engine, packet.time):
            engine.cursor -= 1
            return False
    engine.now = max(engine.now, packet.time)
    _count(engine.counts, packet)
    if rarely(packet.layer != DONE or packet.transport != TCP):
        _handle_other(engine, content)
    else:
        handle_tcp(engine, content)
    if engine.ring.pages.capacity:
        keep_headers(engine.ring, packet, content, frame_at(engine.frames, engine.cursor - 1).link_type)
    engine.burst = NONE
    return True


@kernel
def _count(counts: Counts, packet: Packet) -> None:
    if counts.frames == 0:
        counts.start = packet.time
    counts.frames += 1
    counts.wire_bytes += packet.length
    counts.captured_bytes += packet.content_size
    counts.bad_times += packet.bad_time


@kernel
def _handle_other(engine: Engine, frame: Bytes) -> None:
    packet, layer = engine.packet, engine.packet.layer
    if layer == DONE:
        roce = packet.destination_port == ROCE_PORT
        if roce and not handle_roce(engine, frame):
            engine.counts.undecoded += 1
        handle_udp(engine, frame, not roce)
    elif layer == MAC_CONTROL:
        handle_pause(engine, frame)
    else:
        engine.counts.undecoded += layer == MALFORMED
        engine.counts.duplicates += packet.mirrored
        if packet.addressed:
            weigh(engine, NONE)


@kernel
def _judge_jump(engine: Engine) -> None:
    """One frame far from its neighbours has a wrong time. If the next agrees with it, the clock has moved."""
    packet = engine.packet
    if engine.cursor < engine.frames.count:
        step = frame_at(engine.frames, engine.cursor).time - frame_at(engine.frames, engine.cursor - 1).time
        following = packet.time + step
        alone = following < packet.time - _DISORDER_NS
        if engine.now > packet.time:
            alone = following >= engine.now - _DISORDER_NS
        if alone:
            packet.time, packet.bad_time = (
                engine.now if engine.now else min(max(following, 1), LATEST_TIME),
                True,
            )
            return
    if packet.time < engine.now:
        packet.bad_time = True
        _end_second(engine, False)
        _set_clock(engine, packet.time // TICK_NS)


@kernel
def _set_clock(engine: Engine, tick: int) -> None:
    engine.tick, engine.now, engine.next_tick_time = tick, tick * TICK_NS, (tick + 1) * TICK_NS


@kernel
def _advance(engine: Engine, time: int) -> bool:
    """Run every tick up to this time. Ticks fall at fixed times, so results do not depend on block sizes."""
    while not engine.crowded:
        if engine.stepping:
            slot = bucket_at(engine.timers, engine.tick % SLOTS)
            if slot.first != NONE:
                wake(engine, slot.first)
                continue
            engine.stepping = False
            if engine.tick % TICKS_PER_SECOND == 0:
                _end_second(engine, False)
        elif time < engine.next_tick_time:
            return True
        elif engine.tick % TICKS_PER_SECOND == 0 and _is_empty(engine):
            _set_clock(engine, time // TICK_NS)
        elif time - engine.now > 2 * _LAP_NS and _is_spent(engine):
            # Whole laps leave each flow in its slot, and the last lap wakes them all.
            _set_clock(engine, engine.tick + ((time - engine.now) // _LAP_NS - 1) * SLOTS)
        else:
            _set_clock(engine, engine.tick + 1)
            engine.stepping = True
    return False


@kernel
def _is_empty(engine: Engine) -> bool:
    pools = (
        engine.flows.live + engine.ports.live + engine.bursts.live + engine.pairs.live + engine.pauses.live
    )
    return pools + engine.counts.frames == 0


@kernel
def _is_spent(engine: Engine) -> bool:
    """Whether all has expired that can. What is left dates from before a step back of the clock."""
    patience = max(engine.stall_ns, engine.answer_ns) + TCP_IDLE_NS
    return engine.counts.frames == 0 and engine.now - engine.heard > patience


@kernel
def _end_second(engine: Engine, last: bool) -> None:
    sweep_ports(engine, last)
    sweep_pairs(engine)
    sweep_pauses(engine)
    counts = engine.counts
    if counts.frames > 0:
        engine.heard = engine.now
    if counts.frames + counts.reported_drops + counts.missed_bytes + counts.overflows + counts.undecoded > 0:
        counts.reported = engine.now
        counts.start = counts.start if counts.frames else engine.now
        emit(engine, engine.capture_rows, bytes_of(counts))
        zero(bytes_of(counts))


@kernel
def _end(engine: Engine) -> bool:
    while engine.flows.live > 0:
        if engine.crowded:
            return False
        flow = flow_at(engine.flows, 1 + engine.hand % (engine.flows.count - 1))
        engine.hand += 1
        if flow.index != NONE:
            retire(engine, flow, OPEN)
    _set_clock(engine, (engine.tick // TICKS_PER_SECOND + 1) * TICKS_PER_SECOND)
    _end_second(engine, True)
    return True
