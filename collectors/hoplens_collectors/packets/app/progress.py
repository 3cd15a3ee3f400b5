"""Reports a request that is still open, so that a hang shows while its client waits."""

from hoplens_collectors.packets.app.pattern import provisional_output
from hoplens_collectors.packets.jit.octets import bytes_of
from hoplens_collectors.packets.state.engine import Engine, emit
from hoplens_collectors.packets.state.exchange import PROBE, STREAM, UNKNOWN_KIND, Exchange, summary_at
from hoplens_collectors.packets.state.flow import INFERENCE, SERVER, Flow
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.jit import kernel

SILENCE_NS = 5 * SECOND
# So many spaced pieces show a pattern, from which first content can be told.
_ENOUGH_PIECES = 4


@kernel
def report_progress(engine: Engine, flow: Flow, exchange: Exchange) -> int:
    """Report it at its first content, or if it has long been silent. Returns when it will have been."""
    begun = not exchange.told_content and (exchange.chunks > 0 or exchange.spaced_pieces >= _ENOUGH_PIECES)
    due = max(_last_output(exchange), exchange.request_end, exchange.told) + SILENCE_NS
    if engine.now < due and not begun:
        return due
    if not _is_watched(flow, exchange):
        return END
    exchange.told, exchange.told_content = engine.now, exchange.told_content or begun
    row = summary_at(engine.progress_rows, emit(engine, engine.progress_rows, bytes_of(exchange)))
    row.reported = engine.now
    if exchange.logged > 0:
        first = exchange.first_content if exchange.chunks > 0 else provisional_output(engine, flow, exchange)
        row.first_content, row.last_content = first, _last_output(exchange) if first else 0
        row.kind = STREAM if exchange.told_content or exchange.kind == STREAM else UNKNOWN_KIND
    row.kind = PROBE if flow.tls.prober else row.kind
    return engine.now + SILENCE_NS


@kernel
def _last_output(exchange: Exchange) -> int:
    """Keep-alives do not count."""
    if exchange.logged == 0:
        return exchange.last_content
    return exchange.end if exchange.told_content else exchange.log[exchange.logged - 1].time


@kernel
def _is_watched(flow: Flow, exchange: Exchange) -> bool:
    """Whether it is a request whose output, if there were any, would have been seen and known for its own."""
    missed = exchange.blind or exchange.lost_offset != 0 or not flow.sides[SERVER].seen
    shared = flow.multiplexed and exchange.first_byte != 0
    return flow.purpose == INFERENCE and not (missed or shared or exchange.terminated or flow.tls.suspected)
