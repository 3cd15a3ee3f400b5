"""A timer wheel. Every flow is in one slot, and is looked at when the capture's clock reaches it."""

from typing import Final

from hoplens_collectors.packets.jit.pools import NONE, bucket_at
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.flow import Flow, flow_at
from hoplens_schemas.clock import SECOND
from hoplens_schemas.jit import kernel

TICKS_PER_SECOND: Final = 8
TICK_NS: Final = SECOND // TICKS_PER_SECOND
SLOTS: Final = 8192
_SOON_TICKS = 2


@kernel
def unschedule(engine: Engine, flow: Flow) -> None:
    if flow.earlier != NONE:
        flow_at(engine.flows, flow.earlier).later = flow.later
    else:
        bucket_at(engine.timers, flow.wake_tick % SLOTS).first = flow.later
    flow_at(engine.flows, flow.later).earlier = flow.earlier


@kernel
def schedule(engine: Engine, flow: Flow, time: int) -> None:
    """Add a flow that is in no slot. It wakes at that time, or earlier if the wheel does not reach so far."""
    flow.wake_tick = min(max((time + TICK_NS - 1) // TICK_NS, engine.tick + 1), engine.tick + SLOTS - 1)
    slot = bucket_at(engine.timers, flow.wake_tick % SLOTS)
    flow.earlier, flow.later = NONE, slot.first
    flow_at(engine.flows, slot.first).earlier = flow.index
    slot.first = flow.index


@kernel
def reschedule(engine: Engine, flow: Flow, time: int) -> None:
    unschedule(engine, flow)
    schedule(engine, flow, time)


@kernel
def wake_soon(engine: Engine, flow: Flow) -> None:
    """Cheaper than working out on each packet when the flow's next deadline is."""
    if flow.wake_tick > engine.tick + _SOON_TICKS:
        reschedule(engine, flow, (engine.tick + _SOON_TICKS) * TICK_NS)
