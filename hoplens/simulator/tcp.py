"""TCP: writes become segments, acknowledgements and retransmissions, each with its time at two taps.

Each segment depends on those before, so the loop is compiled: 0.07 µs a packet, against 4 µs on plain Python
objects. Ten minutes of the default scenario have about 500,000 packets.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens.simulator.calls import RETRANSMIT_S
from hoplens.simulator.framing import DOWN, FIN, SYN, UP, WRITE
from hoplens_schemas.jit import entry, kernel

PSH: Final = 0x08
ACK: Final = 0x10
_ACK_AFTER_S: Final = 0.00002
_LEAST_GAP_S: Final = 1e-7

FLOW: Final = np.dtype(
    [
        *((name, np.int64) for name in ("near", "far", "segment_bytes", "request_lost", "writes", "seed")),
        *((name, np.float64) for name in ("client_s", "between_s", "server_s", "bytes_per_s", "loss")),
        *((name, np.float64) for name in ("far_tap_loss", "sent_s")),
        *((name, np.int64, (2,)) for name in ("address", "port", "sequence")),
    ]
)
"""One call on its connection. Pairs are the client's and the server's."""

PACKET: Final = np.dtype(
    [
        ("time", np.float64),
        *((name, np.int64) for name in ("source", "destination", "sequence", "acknowledged")),
        *((name, np.int32) for name in ("source_port", "destination_port", "flags", "identification")),
        *((name, np.int32) for name in ("tap", "size", "offset", *(WRITE.names or ())[3:])),
    ]
)
"""One packet at one tap: `size` bytes from `offset` of the write that the last fields describe."""

_SEGMENT: Final = np.dtype(
    [
        *((name, np.float64) for name in ("sent_s", "arrived_s", "delivered_s")),
        *((name, np.int64) for name in ("write", "offset", "size", "flags", "sequence", "next", "lost")),
    ]
)


@kernel
def _chance(flow: Any, share: float) -> bool:
    flow.seed = (flow.seed * 48_271 + 1) % 2_147_483_647
    return bool(flow.seed < share * 2_147_483_647)


@kernel
def _cut(flow: Any, side: int, writes: NDArray[Any], segments: NDArray[Any]) -> int:
    """Cut one side's writes into segments, paced at the path's rate, and return their number."""
    count, free_s, sequence = 0, -np.inf, flow.sequence[side]
    for index in range(len(writes)):
        write = writes[index]
        for offset in range(0, max(write.length, 1) * (write.side == side), flow.segment_bytes):
            segment = segments[count]
            segment.write, segment.offset, segment.sequence = index, offset, sequence
            segment.size = min(write.length - offset, flow.segment_bytes)
            segment.flags = write.flags or PSH * (offset + segment.size == write.length)
            segment.sent_s = max(write.time, free_s)
            segment.lost = side != UP and segment.sent_s > flow.sent_s and not write.flags
            segment.lost = segment.lost and _chance(flow, flow.loss)
            segment.next = sequence = sequence + segment.size + (write.flags != 0)
            free_s = segment.sent_s + max(segment.size / flow.bytes_per_s, _LEAST_GAP_S)
            count += 1
    if side == UP and flow.request_lost:
        segments[count - 1 - (segments[count - 1].flags == FIN)].lost = True
    one_way_s, delivered_s = flow.client_s + flow.between_s + flow.server_s, -np.inf
    for index in range(count):
        segment = segments[index]
        segment.arrived_s = segment.sent_s + one_way_s
        if segment.lost:
            # Three later segments bring a fast retransmission; without them the timer runs out.
            wait_s = RETRANSMIT_S
            if index + 3 < count:
                wait_s = min(
                    wait_s, segments[index + 3].sent_s - segment.sent_s + 2 * one_way_s + 2 * _ACK_AFTER_S
                )
            segment.arrived_s += wait_s
        segment.delivered_s = delivered_s = max(delivered_s, segment.arrived_s)
    return count


@kernel
def _passed(segments: NDArray[Any], time_s: float, delivered: bool, initial: int) -> int:
    """The sequence number after what had been sent by then, or had been delivered in order."""
    low, high = 0, len(segments)
    while low < high:
        middle = (low + high) // 2
        if (segments[middle].delivered_s if delivered else segments[middle].sent_s) <= time_s:
            low = middle + 1
        else:
            high = middle
    return int(segments[low - 1].next) if low else initial


@kernel
def _show(flow: Any, side: int, sent_s: float, lost: bool, packets: NDArray[Any], count: int) -> int:
    """Put the packet that was begun at `count` at each tap that sees it, and return the new count."""
    packet = packets[count]
    packet.source, packet.destination = flow.address[side], flow.address[1 - side]
    packet.source_port, packet.destination_port = flow.port[side], flow.port[1 - side]
    packet.identification = int(sent_s * 1e7) & 0xFFFF
    packets[count + 1] = packet
    for step in range(1 if lost else 2):
        is_near = (side == UP) == (step == 0)
        tap = flow.near if is_near else flow.far
        if tap >= 0 and (is_near or not _chance(flow, flow.far_tap_loss)):
            packets[count].tap = tap
            packets[count].time = (
                sent_s + (flow.client_s if side == UP else flow.server_s) + step * flow.between_s
            )
            count += 1
    return count


@kernel
def _send(
    flow: Any,
    side: int,
    own: NDArray[Any],
    other: NDArray[Any],
    writes: NDArray[Any],
    packets: NDArray[Any],
    count: int,
) -> int:
    """One side's segments, and the other side's acknowledgements of them."""
    one_way_s = flow.client_s + flow.between_s + flow.server_s
    for index in range(len(own)):
        segment = own[index]
        write, opening = writes[segment.write], segment.flags == SYN and side == UP
        for attempt in range(1 + segment.lost):
            sent_s = segment.arrived_s - one_way_s if attempt else segment.sent_s
            packet = packets[count]
            packet.sequence, packet.flags = segment.sequence, segment.flags | (0 if opening else ACK)
            packet.acknowledged = 0 if opening else _passed(other, sent_s, True, flow.sequence[1 - side])
            packet.size, packet.offset, packet.length = segment.size, segment.offset, write.length
            packet.head, packet.head_bytes, packet.filler = write.head, write.head_bytes, write.filler
            packet.tail, packet.tail_bytes = write.tail, write.tail_bytes
            count = _show(flow, side, sent_s, attempt < segment.lost, packets, count)
        in_order = segment.delivered_s == segment.arrived_s and not segment.lost
        if not opening and (segment.flags or index % 2 or not in_order):
            packet, sent_s = packets[count], segment.arrived_s + _ACK_AFTER_S
            packet.sequence = _passed(other, sent_s, False, flow.sequence[1 - side])
            packet.acknowledged = _passed(own, segment.arrived_s, True, flow.sequence[side])
            packet.flags, packet.size = ACK, 0
            count = _show(flow, 1 - side, sent_s, False, packets, count)
    return count


@entry
def _transmit(
    flows: NDArray[Any], writes: NDArray[Any], segments: NDArray[Any], packets: NDArray[Any]
) -> int:
    count = begin = 0
    for index in range(len(flows)):
        flow = flows[index]
        own = writes[begin : begin + flow.writes]
        begin += flow.writes
        ups = segments[: _cut(flow, UP, own, segments)]
        rest = segments[len(ups) :]
        downs = rest[: _cut(flow, DOWN, own, rest)]
        count = _send(flow, UP, ups, downs, own, packets, count)
        count = _send(flow, DOWN, downs, ups, own, packets, count)
    return int(count)


def transmit(flows: NDArray[Any], writes: NDArray[Any]) -> NDArray[Any]:
    """The packets of these flows, in no order. Each flow takes the next `writes` of the writes."""
    most = int((writes["length"] // np.repeat(flows["segment_bytes"], flows["writes"]) + 1).sum())
    # At two taps: the segment, its acknowledgement and perhaps its repeat.
    packets = np.empty(6 * most + 2, PACKET)
    return packets[: _transmit(flows, writes, np.empty(most, _SEGMENT), packets)]
