"""Reporting flows, and ending them when they close or fall silent."""

from hoplens_collectors.packets.app.endings import end_all, end_overdue, who_closed
from hoplens_collectors.packets.app.exchanges import report_no_connection
from hoplens_collectors.packets.app.reading import release_readers
from hoplens_collectors.packets.jit.octets import bytes_of
from hoplens_collectors.packets.jit.pools import NONE, remove
from hoplens_collectors.packets.state.engine import Engine, emit
from hoplens_collectors.packets.state.exchange import (
    CAPTURE_END,
    EVICTED,
    LOST,
    REFUSED,
    UNREACHABLE,
)
from hoplens_collectors.packets.state.flow import (
    CLIENT,
    FORGOTTEN,
    IDLE,
    INFERENCE,
    OPEN,
    RESET,
    SERVER,
    Flow,
    flow_at,
)
from hoplens_collectors.packets.state.packet import TCP
from hoplens_collectors.packets.transport.prefetch import warm_sleepers
from hoplens_collectors.packets.transport.reassembly import drop_held, skip_missed
from hoplens_collectors.packets.transport.timers import reschedule, unschedule
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.jit import kernel

REPORT_EVERY_NS = 60 * SECOND
# Longer than the two hours after which TCP sends a keep-alive.
TCP_IDLE_NS = 7500 * SECOND
# A closed connection is kept this long, so that its stragglers do not count as a new one.
SHORT_IDLE_NS = 120 * SECOND
_SETTLED_NS = SECOND
# A SYN is sent again after 1 s and after 3 s.
CONNECT_NS = 4 * SECOND


@kernel
def report(engine: Engine, flow: Flow) -> None:
    if flow.changed:
        flow.changed, flow.reported = False, engine.now
        emit(engine, engine.connection_rows, bytes_of(flow))


@kernel
def end_exchanges(engine: Engine, flow: Flow, ending: int) -> None:
    for direction in (CLIENT, SERVER):
        skip_missed(engine, flow, direction, END)
    end_all(engine, flow, ending)


@kernel
def _is_connecting(flow: Flow) -> bool:
    """Whether a client waits for an inference server to answer its SYN, or its TLS hello."""
    client, server = flow.sides[CLIENT], flow.sides[SERVER]
    if server.bytes > 0 or not client.sent_syn or flow.purpose != INFERENCE or flow.asked != 0:
        return False
    if server.synced:
        # The kernel accepts connections for a process that hangs. What the tap missed is acknowledged.
        return flow.tls.hello_seen and server.acked <= server.next + 1 and flow.missed_bytes == 0
    # A tap that sees one direction has the client's ACK as well.
    return flow.packets - flow.duplicates - server.seen == 1 + client.repeats


@kernel
def hang_up(engine: Engine, flow: Flow) -> None:
    """No more of an answer can come."""
    closed_by_server = (flow.state == RESET or flow.sides[SERVER].fin != 0) and not flow.client_closed
    if closed_by_server and _is_connecting(flow):
        report_no_connection(engine, flow, REFUSED)
    end_exchanges(engine, flow, who_closed(flow))


@kernel
def retire(engine: Engine, flow: Flow, state: int) -> None:
    """Report a flow and free it. `state` replaces OPEN; it stays OPEN at the end of a capture."""
    end_exchanges(engine, flow, CAPTURE_END if state == OPEN else EVICTED if state == FORGOTTEN else LOST)
    if flow.state == OPEN and state != OPEN:
        flow.state, flow.changed = state, True
    report(engine, flow)
    for direction in (CLIENT, SERVER):
        drop_held(engine, flow.sides[direction])
    release_readers(engine, flow)
    unschedule(engine, flow)
    remove(engine.flow_buckets, engine.flows, flow.index)


@kernel
def wake(engine: Engine, index: int) -> None:
    """Do what is due for a flow, and schedule it for whatever is due next."""
    flow, now = flow_at(engine.flows, index), engine.now
    warm_sleepers(engine, flow)
    established = (
        flow.transport == TCP
        and flow.state == OPEN
        and flow.sides[CLIENT].bytes + flow.sides[SERVER].bytes > 0
    )
    due = END
    for direction in (CLIENT, SERVER):
        side = flow.sides[direction]
        # With no acknowledgements to go by, a hole that stays open is taken for the tap's loss.
        blind = not flow.sides[1 - direction].seen
        skip_missed(engine, flow, direction, END if blind and now >= flow.last + _SETTLED_NS else side.acked)
        if side.held != NONE:
            due = now + _SETTLED_NS
    due = min(due, end_overdue(engine, flow))
    if flow.sides[SERVER].bytes == 0 and flow.transport == TCP and flow.state == OPEN:
        if now < flow.start + CONNECT_NS:
            due = min(due, flow.start + CONNECT_NS)
        elif _is_connecting(flow):
            report_no_connection(engine, flow, UNREACHABLE)
    if flow.first_open == NONE:
        idle_at = flow.last + (TCP_IDLE_NS if established else SHORT_IDLE_NS)
        if now >= idle_at:
            retire(engine, flow, IDLE)
            return
        due = min(due, idle_at)
    report_at = flow.reported + REPORT_EVERY_NS if flow.state == OPEN else flow.last + _SETTLED_NS
    if now >= report_at:
        report(engine, flow)
    reschedule(engine, flow, min(due, report_at if flow.changed else now + REPORT_EVERY_NS))
