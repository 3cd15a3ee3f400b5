"""Ending exchanges whose own framing has not: by silence, or because the connection is gone."""

from hoplens_collectors.packets.app.exchanges import announce, finish
from hoplens_collectors.packets.app.pattern import (
    has_opened_stream,
    is_small_late_answer,
    looks_whole,
    may_be_headers_only,
)
from hoplens_collectors.packets.app.progress import report_progress
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import (
    CAPTURE_END,
    CLIENT_LEFT,
    COMPLETE,
    LOST,
    QUIET,
    SERVER_CLOSED,
    STALLED,
    UNANSWERED,
    Exchange,
    exchange_at,
)
from hoplens_collectors.packets.state.flow import ADRIFT, CLIENT, SERVER, STORAGE, Flow
from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.jit import kernel

QUIET_NS = 2 * SECOND
STORAGE_QUIET_NS = SECOND
# What looked like the end of an answer is believed once nothing has followed it for this long.
_LINGER_NS = 200 * MILLISECOND
_LONGEST_HANDSHAKE_NS = SECOND
_PROMPT_CLOSE_NS = 250 * MILLISECOND


@kernel
def _last_heard(exchange: Exchange) -> int:
    return max(exchange.end, exchange.request_end)


@kernel
def _seems_over(engine: Engine, flow: Flow, exchange: Exchange) -> bool:
    if not exchange.by_turns or exchange.first_byte == 0 or exchange.response_bytes == exchange.lost_offset:
        return exchange.terminated
    if flow.purpose == STORAGE:
        # A slow store may send its headers long before the data.
        return exchange.request_bytes > exchange.response_bytes or not may_be_headers_only(
            engine, flow, exchange
        )
    return flow.multiplexed or looks_whole(engine, flow, exchange)


@kernel
def who_closed(flow: Flow) -> int:
    """The side that is told of a close in TLS is often the first to send FIN."""
    by_client = flow.tls.closer == CLIENT + 1 if flow.tls.closer else flow.client_closed
    return CLIENT_LEFT if by_client else SERVER_CLOSED


@kernel
def end_all(engine: Engine, flow: Flow, cause: int) -> None:
    while flow.first_open != NONE:
        exchange = exchange_at(engine.exchanges, flow.first_open)
        ending = cause
        if exchange.handed_over and cause != SERVER_CLOSED:
            ending = LOST
        elif exchange.terminated or (exchange.ends_at_close and cause == SERVER_CLOSED):
            ending = COMPLETE
        elif _seems_over(engine, flow, exchange) or is_small_late_answer(engine, flow, exchange):
            ending = COMPLETE if cause in (CLIENT_LEFT, SERVER_CLOSED) else QUIET
        elif (
            exchange.by_turns
            and exchange.first_byte != 0
            and _closed_on_answer(engine, flow, exchange, cause)
        ):
            ending = COMPLETE
        finish(engine, flow, exchange, ending)


@kernel
def _closed_on_answer(engine: Engine, flow: Flow, exchange: Exchange, cause: int) -> bool:
    """Nobody gives up on bare headers at once, so a close that soon shows that they were the whole answer."""
    small = flow.purpose == STORAGE or (
        may_be_headers_only(engine, flow, exchange) and not has_opened_stream(engine, flow, exchange)
    )
    return small and cause != CAPTURE_END and engine.now - exchange.end < _PROMPT_CLOSE_NS


@kernel
def end_overdue(engine: Engine, flow: Flow) -> int:
    """Finish the exchanges that have been silent too long. Returns when the next one will have been."""
    due = END
    if flow.client_closed and flow.first_open != NONE:
        # A client may close its half and still read, so the server gets a moment.
        due = max(flow.last, _last_heard(exchange_at(engine.exchanges, flow.last_open))) + QUIET_NS
        if engine.now >= due:
            end_all(engine, flow, who_closed(flow))
            return END
    index = flow.first_open
    if flow.tls.suspected and index != NONE:
        first = exchange_at(engine.exchanges, index)
        if engine.now >= first.start + _LONGEST_HANDSHAKE_NS:
            announce(engine, flow, first)
        else:
            due = min(due, first.start + _LONGEST_HANDSHAKE_NS)
    while index != NONE:
        exchange = exchange_at(engine.exchanges, index)
        index = exchange.following
        due = min(due, _end_if_overdue(engine, flow, exchange))
    return due


@kernel
def _end_if_overdue(engine: Engine, flow: Flow, exchange: Exchange) -> int:
    silent = engine.now - _last_heard(exchange)
    patience, ending = STORAGE_QUIET_NS if flow.purpose == STORAGE else QUIET_NS, QUIET
    if exchange.terminated:
        patience, ending = _LINGER_NS if exchange.by_turns else QUIET_NS, COMPLETE
    elif exchange.handed_over:
        ending = LOST
    elif silent >= patience and not _seems_over(engine, flow, exchange):
        began = exchange.chunks > 0 or (
            exchange.logged > 0 and not may_be_headers_only(engine, flow, exchange)
        )
        patience, ending = engine.answer_ns, UNANSWERED
        if began or (flow.purpose == STORAGE and exchange.first_byte != 0):
            patience, ending = (
                engine.stall_ns,
                QUIET if flow.purpose == STORAGE and exchange.by_turns else STALLED,
            )
        elif is_small_late_answer(engine, flow, exchange):
            patience, ending = engine.stall_ns, QUIET
        if exchange.blind or (flow.sides[SERVER].reader.phase == ADRIFT and not exchange.by_turns):
            ending = LOST
    if silent < patience:
        return min(_last_heard(exchange) + patience, report_progress(engine, flow, exchange))
    finish(engine, flow, exchange, ending)
    return END
