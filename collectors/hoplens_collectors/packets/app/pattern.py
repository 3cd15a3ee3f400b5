"""Counts a response's chunks. Where its text cannot be read, its pieces give those, its kind and its end."""

from hoplens_collectors.packets.app.opening import first_output
from hoplens_collectors.packets.app.pieces import (
    AT_ONCE_NS,
    KEEP_ALIVE_BYTES,
    MOST_HEADER_BYTES,
    SPACED_NS,
    TOGETHER_NS,
    USUAL_HEADER_BYTES,
    burst_size,
    delay,
    gap_before,
    is_bulk,
    is_token_sized,
    measure,
    together,
)
from hoplens_collectors.packets.jit.octets import bytes_of, copy
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import (
    COMPLETE,
    PIECES,
    PROBE,
    QUIET,
    STREAM,
    UNARY,
    UNKNOWN_KIND,
    Exchange,
)
from hoplens_collectors.packets.state.flow import TLS_HTTP2, Flow
from hoplens_schemas.clock import SECOND
from hoplens_schemas.jit import inlined, kernel

_TAIL_PIECES = 5
# A sender that has more to say fills its records or segments to one size, and does not pause between them.
_LEAST_FULL_BYTES = 1000
_PROBE_BYTES = 512
# No POST with its headers and a JSON body is this small, unless HPACK has shrunk it.
_BODILESS_BYTES = 160


@kernel
def note_chunk(exchange: Exchange, time: int, offset: int) -> None:
    if exchange.chunks == 0:
        exchange.first_content, exchange.content_offset = time, offset
    else:
        gap = max(time - exchange.last_content, 0)
        exchange.gap_squares += float(gap) * gap
        exchange.gap_max = max(exchange.gap_max, gap)
    exchange.last_content = max(time, exchange.last_content)
    exchange.chunks += 1


@inlined
def note_piece(engine: Engine, flow: Flow, exchange: Exchange, size: int) -> None:
    """Log a piece, which `response_bytes` already includes."""
    if exchange.logged == PIECES:
        _fold(flow, exchange, PIECES - _TAIL_PIECES)
    gap, previous_size = engine.stamp - exchange.request_end, 0
    if exchange.logged > 0:
        previous = exchange.log[exchange.logged - 1]
        gap, previous_size = engine.stamp - previous.time, previous.size
        if size <= KEEP_ALIVE_BYTES and gap >= SECOND and exchange.with_headers and exchange.pieces <= 3:
            return
        exchange.spaced_pieces += gap >= SPACED_NS
    exchange.pieces += 1
    exchange.full_pieces += size >= _LEAST_FULL_BYTES and size == previous_size and gap < TOGETHER_NS
    piece = exchange.log[exchange.logged]
    piece.time, piece.size, piece.offset = (
        engine.stamp,
        min(size, 1 << 30),
        min(exchange.response_bytes, 1 << 30),
    )
    exchange.logged += 1
    if engine.in_gap and exchange.lost_offset == 0:
        exchange.lost_offset = piece.offset


@kernel
def _fold(flow: Flow, exchange: Exchange, stop: int) -> None:
    """Count the pieces before `stop` as chunks, from first content on, and drop them from the log."""
    start = 0
    if exchange.chunks == 0 or exchange.cadence == 0:
        measure(exchange)
    if exchange.chunks == 0:
        start = first_output(flow, exchange)
        stop = max(stop, start + 1)
    for index in range(start, stop):
        note_chunk(exchange, exchange.log[index].time, exchange.log[index].offset)
    exchange.logged -= stop
    for index in range(exchange.logged):
        copy(bytes_of(exchange.log[index]), bytes_of(exchange.log[index + stop]))


@kernel
def _output_end(exchange: Exchange) -> int:
    """The piece after the last that carries output. Closing events follow the last token at once."""
    stop = exchange.logged
    while exchange.inferred and stop > 1 and stop > exchange.logged - _TAIL_PIECES + 1:
        small = 2 * exchange.log[stop - 1].size < exchange.token_size
        if not small and gap_before(exchange, stop - 1) > together(exchange):
            break
        stop -= 1
    return stop


@kernel
def _is_stream(exchange: Exchange) -> bool:
    lasted = exchange.last_content - exchange.first_content >= 2 * SPACED_NS
    if not lasted or is_bulk(exchange):
        return False
    # Two pieces alone may be a body that Nagle's algorithm held back. A stream has a marked end.
    return exchange.spaced_pieces >= 2 or (exchange.terminated and exchange.with_headers)


@kernel
def may_be_headers_only(flow: Flow, exchange: Exchange) -> bool:
    """Whether all that has come may be what servers send before the model has run."""
    if not exchange.with_headers or exchange.chunks > 0 or exchange.terminated or _is_probe(flow, exchange):
        return False
    if exchange.logged == 0:
        return True
    size = burst_size(exchange, 0, exchange.logged)
    early = exchange.spaced_pieces <= 1 and delay(flow, exchange, exchange.logged - 1) <= AT_ONCE_NS
    return not flow.small_answers and size <= (MOST_HEADER_BYTES if early else USUAL_HEADER_BYTES)


@kernel
def is_small_late_answer(flow: Flow, exchange: Exchange) -> bool:
    """Headers come at once or with output, so a small late piece that stays alone is a whole answer."""
    lone = exchange.logged > 0 and may_be_headers_only(flow, exchange)
    return lone and delay(flow, exchange, 0) > 2 * AT_ONCE_NS


@kernel
def looks_whole(flow: Flow, exchange: Exchange) -> bool:
    """Whether a response that has stopped seems to have ended, rather than paused."""
    if exchange.terminated:
        return True
    if exchange.logged == 0 or may_be_headers_only(flow, exchange):
        return False
    if exchange.spaced_pieces < 2 or is_bulk(exchange):
        return True
    measure(exchange)
    last = exchange.logged - 1
    closing_event = last > 0 and gap_before(exchange, last) < SPACED_NS
    return closing_event or not is_token_sized(exchange, exchange.log[last].size)


@kernel
def _is_probe(flow: Flow, exchange: Exchange) -> bool:
    """A request without a body, and a small answer."""
    if exchange.method != 0 or exchange.request_pieces != 1 or not 0 < exchange.logged <= 2:
        return False
    if not exchange.with_headers or exchange.response_bytes > _PROBE_BYTES + KEEP_ALIVE_BYTES:
        return False
    if exchange.last_request_piece <= _BODILESS_BYTES and exchange.protocol != TLS_HTTP2:
        return True
    prompt = delay(flow, exchange, exchange.logged - 1) <= AT_ONCE_NS
    # Early headers look the same, so the answer must be known to have ended.
    ended = exchange.terminated or (exchange.reported != 0 and exchange.ending == COMPLETE)
    return ended and prompt and exchange.last_request_piece <= _PROBE_BYTES


@kernel
def conclude_pattern(flow: Flow, exchange: Exchange) -> None:
    if exchange.logged == 0:
        return
    if may_be_headers_only(flow, exchange) and exchange.ending not in (COMPLETE, QUIET):
        exchange.kind = UNKNOWN_KIND
        return
    probe = _is_probe(flow, exchange)
    known_stream = exchange.kind == STREAM
    if exchange.chunks == 0:
        measure(exchange)
    _fold(flow, exchange, _output_end(exchange))
    if known_stream or _is_stream(exchange):
        exchange.kind, exchange.inferred = STREAM, True
        return
    # One burst and then an interruption may as well have been the start of a stream.
    cut_off = exchange.ending not in (COMPLETE, QUIET) and not is_bulk(exchange)
    exchange.kind = PROBE if probe else UNKNOWN_KIND if cut_off else UNARY
    exchange.chunks, exchange.last_content = 1, exchange.end
