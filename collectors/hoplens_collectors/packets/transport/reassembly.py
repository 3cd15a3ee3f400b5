"""Gives each direction's bytes to the decoders in order, holding segments that wait for a hole."""

from hoplens_collectors.packets.app.dispatch import deliver
from hoplens_collectors.packets.jit.octets import Bytes, bytes_of, copy, part
from hoplens_collectors.packets.jit.pools import NONE, give_back, take
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.flow import BLOCK_BYTES, OTHER, Flow, Side, block_at
from hoplens_schemas.jit import inlined, kernel

MAX_HELD_BLOCKS = 4096
# The rest of the pool is kept for headers that span segments.
_POOL_SHARE = 0.75
_LEAST_SEGMENT = 536


@kernel
def held_at(engine: Engine, side: Side, position: int) -> int:
    """The first held block that ends after this position."""
    index = side.held
    while index != NONE:
        block = block_at(engine.blocks, index)
        if block.position + max(block.size, 1) > position:
            break
        index = block.following
    return index


@kernel
def accept(engine: Engine, flow: Flow, direction: int, position: int, data: Bytes, size: int) -> None:
    """Take a segment, of which `data` is the captured part."""
    side = flow.sides[direction]
    if position > side.delivered:
        if _hold(engine, side, position, part(data, 0, 0 if flow.purpose == OTHER else size), size):
            return
        engine.counts.overflows += 1
        _skip(engine, flow, direction, position, False)
    _pass(engine, flow, direction, position, data, size, engine.packet.time, True)
    if side.held != NONE:
        _drain(engine, flow, direction, engine.packet.time)


@kernel
def skip_missed(engine: Engine, flow: Flow, direction: int, limit: int) -> None:
    """Give up on the bytes before `limit` that have not come. The tap lost those acknowledged."""
    side = flow.sides[direction]
    if side.held == NONE:
        # An acknowledgement of one byte more than was seen is that of a FIN.
        known = side.acked if side.acked > side.next + 1 else side.delivered
    else:
        last = block_at(engine.blocks, side.held_last)
        known = max(side.acked, last.position)
    target = min(limit, known, side.fin if side.fin else known)
    if target > side.delivered:
        _skip(engine, flow, direction, target, True)


@kernel
def drop_held(engine: Engine, side: Side) -> None:
    while side.held != NONE:
        _release_first(engine, side)


@kernel
def _skip(engine: Engine, flow: Flow, direction: int, target: int, blame_tap: bool) -> None:
    side = flow.sides[direction]
    while side.delivered < target:
        stop, time = target, side.acked_time if side.acked > side.delivered else engine.packet.time
        if side.held != NONE:
            block = block_at(engine.blocks, side.held)
            stop, time = min(stop, block.position), min(time, block.time)
        missed = min(stop, side.acked) - side.delivered
        if blame_tap and missed > 0:
            flow.missed_bytes += missed
            engine.counts.missed_bytes += missed
            engine.counts.missed_segments += 1 + (missed - 1) // max(side.largest, _LEAST_SEGMENT)
        engine.in_gap = True
        _pass(engine, flow, direction, side.delivered, Bytes(0, 0), stop - side.delivered, time, True)
        engine.in_gap = False
        _drain(engine, flow, direction, 0)
    side.next = max(side.next, side.delivered)


@inlined
def _pass(
    engine: Engine, flow: Flow, direction: int, position: int, data: Bytes, size: int, time: int, whole: bool
) -> None:
    """Deliver what is new in a run of bytes that begins at or before the stream's place."""
    seen = flow.sides[direction].delivered - position
    if seen < size:
        engine.stamp, engine.at_boundary = time, whole and seen == 0
        deliver(engine, flow, direction, part(data, seen, size), size - seen)


@kernel
def _drain(engine: Engine, flow: Flow, direction: int, filled_at: int) -> None:
    """The receiver could not use held bytes before their hole was filled, so that is their time."""
    side = flow.sides[direction]
    while side.held != NONE:
        block = block_at(engine.blocks, side.held)
        if block.position > side.delivered:
            break
        data = part(bytes_of(block.data), 0, block.captured)
        _pass(
            engine,
            flow,
            direction,
            block.position,
            data,
            block.size,
            max(block.time, filled_at),
            block.begins_segment,
        )
        _release_first(engine, side)


@kernel
def _release_first(engine: Engine, side: Side) -> None:
    index = side.held
    side.held = block_at(engine.blocks, index).following
    side.held_count -= 1
    give_back(engine.blocks, index)


@kernel
def _hold(engine: Engine, side: Side, position: int, data: Bytes, size: int) -> bool:
    needed = max((data.size + BLOCK_BYTES - 1) // BLOCK_BYTES, 1)
    if (
        side.held_count + needed > MAX_HELD_BLOCKS
        or engine.blocks.live + needed > _POOL_SHARE * engine.blocks.capacity
    ):
        return False
    for number in range(needed):
        at = number * BLOCK_BYTES
        index = take(engine.blocks)
        if index == NONE:
            return False
        block = block_at(engine.blocks, index)
        block.captured = copy(bytes_of(block.data), part(data, at, size))
        block.position, block.size = position + at, size - at if number == needed - 1 else BLOCK_BYTES
        block.time, block.timestamp, block.ip_id = (
            engine.packet.time,
            engine.packet.timestamp,
            engine.packet.ip_id,
        )
        block.begins_segment = number == 0
        _link(engine, side, index)
    return True


@kernel
def _link(engine: Engine, side: Side, index: int) -> None:
    block = block_at(engine.blocks, index)
    side.held_count += 1
    before, after = NONE, side.held
    if after != NONE and block_at(engine.blocks, side.held_last).position <= block.position:
        before, after = side.held_last, NONE
    while after != NONE and block_at(engine.blocks, after).position <= block.position:
        before, after = after, block_at(engine.blocks, after).following
    block.following = after
    if before == NONE:
        side.held = index
    else:
        block_at(engine.blocks, before).following = index
    if after == NONE:
        side.held_last = index
