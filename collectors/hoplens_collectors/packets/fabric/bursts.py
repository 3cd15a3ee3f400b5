"""Models the queue in front of each port from packet times, and reports where it passes a threshold."""

from hoplens_collectors.packets.jit.octets import bytes_of, copy, quotient, rarely
from hoplens_collectors.packets.jit.pools import NONE, first_with, give_back, insert, remove, take
from hoplens_collectors.packets.state.engine import (
    Engine,
    digest,
    emit,
    keyed_hash,
    look_up,
    same_address,
    set_address,
)
from hoplens_collectors.packets.state.fabric import (
    RATE_BIN_NS,
    SENDER_SLOTS,
    TOP_FLOWS,
    Burst,
    Port,
    Senders,
    Share,
    burst_at,
    port_at,
    senders_at,
)
from hoplens_collectors.packets.state.flow import Side
from hoplens_schemas.clock import SECOND
from hoplens_schemas.jit import inlined, kernel

MAX_SENDERS = SENDER_SLOTS * 3 // 4
BUSY_BIN_BYTES = 4096
# An offloaded frame leaves as many, so it does not make a burst by itself.
_WIRE_FRAME_BYTES, _JUMBO_BYTES = 1514, 9216
# A dropped segment has been sent again within this, unless that was dropped too.
_AFTERMATH_NS = SECOND
# A queue that never empties is reported in parts.
_LONGEST_NS = 5 * SECOND
_IDLE_NS = 2 * SECOND


@inlined
def weigh(engine: Engine, likely_row: int) -> int:
    """Add the current packet to its port. Sets `engine.burst` if a burst holds it up.

    Returns the row of its destination, which saves a flow's next packet the search.
    """
    packet, port = engine.packet, port_at(engine.ports, likely_row)
    if rarely(port.index == NONE or not same_address(port.address, packet.destination)):
        port = _find_port(engine)
    row = port.index
    if port.named != NONE:
        port.last = packet.time
        port = port_at(engine.ports, port.named)
    if row != NONE:
        _pass_through(engine, port)
    return row


@inlined
def _pass_through(engine: Engine, port: Port) -> None:
    packet = engine.packet
    if port.bytes == 0:
        port.start = packet.time
    port.bytes += packet.length
    bin = quotient(packet.time, RATE_BIN_NS)
    port.bin_bytes = (port.bin_bytes if bin == port.bin else 0) + packet.length
    port.bin, port.peak_bin_bytes = bin, max(port.peak_bin_bytes, port.bin_bytes)
    if port.bytes_per_ns > 0:
        _enqueue(engine, port)
    port.last = packet.time


@kernel
def _find_port(engine: Engine) -> Port:
    address = engine.packet.destination
    hash = keyed_hash(engine, address, 0)
    port = port_at(engine.ports, first_with(engine.port_buckets, hash))
    while port.index != NONE and not same_address(port.address, address):
        port = port_at(engine.ports, port.chain)
    if port.index == NONE:
        port = port_at(engine.ports, take(engine.ports))
        if port.index == NONE:
            engine.counts.overflows += 1
            return port
        insert(engine.port_buckets, engine.ports, port.index, hash)
        set_address(port.address, address)
        set_address(port.opener.ends.server, address)
        port.named = look_up(engine.port_rules, address, 0)
        port.bytes_per_ns, port.threshold = engine.link_bytes_per_ns, engine.link_threshold
    return port


@inlined
def _enqueue(engine: Engine, port: Port) -> None:
    packet = engine.packet
    backlog = port.queue - max(packet.time - port.last, 0) * port.bytes_per_ns
    if (
        port.opener.bytes > _JUMBO_BYTES
        and port.burst == NONE
        and same_address(port.opener.ends.client, packet.source)
    ):
        # A host's capture shows an offloaded frame at once. On the wire, its next frame waits for all of it.
        backlog = 0
    if backlog <= 0:
        if port.burst != NONE:
            _drain(engine, port)
        port.queue = packet.length
        _describe(engine, port)
    else:
        _join_queue(engine, port, backlog)


@kernel
def _join_queue(engine: Engine, port: Port, backlog: float) -> None:
    packet = engine.packet
    port.queue = backlog + packet.length
    if port.burst == NONE:
        _begin(engine, port)
    burst = burst_at(engine.bursts, port.burst)
    if burst.index == NONE:
        return
    _describe(engine, port)
    _add(engine, burst, port.opener, packet.time)
    burst.peak_queue = max(burst.peak_queue, int(port.queue))
    if backlog + min(packet.length, _WIRE_FRAME_BYTES) > port.threshold:
        burst.over = True
        engine.burst = burst.index


@kernel
def _describe(engine: Engine, port: Port) -> None:
    packet, share = engine.packet, port.opener
    set_address(share.ends.client, packet.source)
    if port.named != NONE:
        # Any other port has one destination.
        set_address(share.ends.server, packet.destination)
    share.ends.client_port, share.ends.server_port = packet.source_port, packet.destination_port
    share.bytes = packet.length


@kernel
def _begin(engine: Engine, port: Port) -> None:
    port.burst = take(engine.bursts)
    if port.burst == NONE:
        engine.counts.overflows += 1
        return
    burst = burst_at(engine.bursts, port.burst)
    set_address(burst.address, port.address)
    burst.named, burst.bytes_per_ns, burst.start = port.named, port.bytes_per_ns, port.last
    _add(engine, burst, port.opener, port.last)


@kernel
def _add(engine: Engine, burst: Burst, packet: Share, time: int) -> None:
    burst.packets += 1
    burst.bytes += packet.bytes
    bin = (time - burst.start) // RATE_BIN_NS
    burst.bin_bytes = (burst.bin_bytes if bin == burst.bin else 0) + packet.bytes
    burst.bin, burst.peak_bin_bytes = bin, max(burst.peak_bin_bytes, burst.bin_bytes)
    _add_sender(burst, senders_at(engine.senders, burst.index), packet)
    _add_flow(burst, packet)


@kernel
def _in_use(burst: Burst, place: int) -> bool:
    return burst.in_use[place // 64] >> place % 64 & 1 != 0


@kernel
def _add_sender(burst: Burst, senders: Senders, packet: Share) -> None:
    name = digest(packet.ends.client.high, packet.ends.client.low)
    tag, place = name >> 33 | 1, name % SENDER_SLOTS
    sender = burst.first
    if burst.senders == 0:
        sender.tag, burst.senders = tag, 1
    elif sender.tag != tag:
        while _in_use(burst, place) and senders.slots[place].tag != tag:
            place = (place + 1) % SENDER_SLOTS
        sender = senders.slots[place]
        if not _in_use(burst, place):
            if burst.senders == MAX_SENDERS:
                return
            burst.in_use[place // 64] |= 1 << place % 64
            sender.tag, sender.bytes = tag, 0
            burst.senders += 1
    sender.bytes = min(sender.bytes + (packet.bytes + 15) // 16, 0x7FFFFFFF)
    burst.largest_sender = max(burst.largest_sender, sender.bytes * 16)


@kernel
def _add_flow(burst: Burst, packet: Share) -> None:
    """Keep the largest flows. A newcomer wears the smallest down, so counts are lower bounds."""
    smallest = burst.top[0]
    for index in range(TOP_FLOWS):
        share = burst.top[index]
        ends, other = share.ends, packet.ends
        same_ports = ends.client_port == other.client_port and ends.server_port == other.server_port
        if same_ports and same_address(ends.client, other.client) and same_address(ends.server, other.server):
            share.bytes += packet.bytes
            return
        if share.bytes < smallest.bytes:
            smallest = share
    if smallest.bytes > packet.bytes:
        smallest.bytes -= packet.bytes
    else:
        copy(bytes_of(smallest), bytes_of(packet))


@kernel
def _drain(engine: Engine, port: Port) -> None:
    burst = burst_at(engine.bursts, port.burst)
    port.burst = NONE
    burst.drained, burst.end = True, port.last + int(port.queue / port.bytes_per_ns)
    if not burst.over:
        give_back(engine.bursts, burst.index)


@kernel
def note_segment(engine: Engine, side: Side, position: int, end: int) -> None:
    """Remember which of a sender's bytes the current burst holds up, to know their retransmissions by."""
    start = burst_at(engine.bursts, engine.burst).start
    if side.burst_to <= side.acked:
        side.burst_from = position
    side.burst, side.burst_start = engine.burst, start
    side.burst_from, side.burst_to = min(side.burst_from, position), max(side.burst_to, end)


@kernel
def note_retransmission(engine: Engine, side: Side, position: int) -> None:
    burst = burst_at(engine.bursts, side.burst)
    if (
        burst.index != NONE
        and burst.start == side.burst_start
        and side.burst_from <= position < side.burst_to
    ):
        burst.retransmits += 1


@kernel
def sweep_ports(engine: Engine, last: bool) -> None:
    """Once a second: report each port's rates and the bursts that are over, and forget idle ports."""
    now = engine.now
    for index in range(1, engine.ports.count):
        port = port_at(engine.ports, index)
        if port.index == NONE:
            continue
        if port.burst != NONE:
            emptied = port.last + port.queue / port.bytes_per_ns <= now
            if last or emptied or abs(now - burst_at(engine.bursts, port.burst).start) > _LONGEST_NS:
                _drain(engine, port)
                port.queue = 0
        if port.bytes > 0 and (port.named != NONE or port.peak_bin_bytes > BUSY_BIN_BYTES):
            port.reported = now
            emit(engine, engine.port_rows, bytes_of(port))
        port.bytes = port.peak_bin_bytes = 0
        if port.named != index and port.burst == NONE and abs(now - port.last) > _IDLE_NS:
            remove(engine.port_buckets, engine.ports, index)
    for index in range(1, engine.bursts.count if engine.bursts.live else 0):
        burst = burst_at(engine.bursts, index)
        if (
            burst.index != NONE
            and burst.drained
            and (
                last
                or not 0 <= now - burst.start <= min(burst.end - burst.start, _LONGEST_NS) + _AFTERMATH_NS
            )
        ):
            burst.reported = now
            emit(engine, engine.burst_rows, bytes_of(burst))
            give_back(engine.bursts, index)
