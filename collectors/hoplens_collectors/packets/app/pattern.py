"""Counts a response's chunks. Where its text cannot be read, its pieces give those, its kind and its end."""

from hoplens_collectors.packets.app.habits import habits_of, opens_no_stream, opens_streams
from hoplens_collectors.packets.app.opening import first_output, learn_from_opening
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
from hoplens_collectors.packets.app.probes import is_multiplexed_probe, is_probe, note_request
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
from hoplens_collectors.packets.state.flow import Flow
from hoplens_schemas.clock import SECOND
from hoplens_schemas.jit import inlined, kernel

_TAIL_PIECES = 5
# A sender that has more to say fills its records or segments to one size, and does not pause between them.
_LEAST_FULL_BYTES = 1000
_MOST_ROLE_BYTES = 512
_ENOUGH_CHUNKS = 3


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
        _fold(engine, flow, exchange, PIECES - _TAIL_PIECES)
    if exchange.logged > 0:
        previous = exchange.log[exchange.logged - 1]
        gap = engine.stamp - previous.time
        if size <= KEEP_ALIVE_BYTES and gap >= SECOND and exchange.with_headers and exchange.pieces <= 3:
            return
        exchange.spaced_pieces += gap >= SPACED_NS
        if size >= _LEAST_FULL_BYTES and size == previous.size and gap < TOGETHER_NS:
            exchange.full_pieces += 1
    exchange.pieces += 1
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
def _fold(engine: Engine, flow: Flow, exchange: Exchange, stop: int) -> None:
    """Count the pieces before `stop` as chunks, from first content on, and drop them from the log."""
    start = 0
    if exchange.chunks == 0 or exchange.cadence == 0:
        measure(exchange)
    if exchange.chunks == 0:
        habits = habits_of(engine, flow)
        start = first_output(habits, flow, exchange)
        if exchange.with_headers and exchange.spaced_pieces >= _ENOUGH_CHUNKS and not flow.multiplexed:
            learn_from_opening(habits, flow, exchange, start)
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
def may_be_headers_only(engine: Engine, flow: Flow, exchange: Exchange) -> bool:
    """Whether all that has come may be what servers send before there is output."""
    if not exchange.with_headers or exchange.chunks > 0 or exchange.terminated:
        return False
    if exchange.logged == 0 or has_opened_stream(engine, flow, exchange):
        return True
    if is_probe(flow, exchange) or opens_no_stream(habits_of(engine, flow), exchange.log[0].size):
        return False
    size, small_answer = burst_size(exchange, 0, exchange.logged), flow.requests.small_answer
    early = exchange.spaced_pieces <= 1 and delay(flow, exchange, exchange.logged - 1) <= AT_ONCE_NS
    like_small_answer = 4 * abs(exchange.response_bytes - small_answer) <= small_answer
    return not like_small_answer and size <= (MOST_HEADER_BYTES if early else USUAL_HEADER_BYTES)


@kernel
def has_opened_stream(engine: Engine, flow: Flow, exchange: Exchange) -> bool:
    """Whether the pieces are a stream's headers and at most its preamble. A whole answer comes in one go."""
    last = exchange.logged - 1
    if last < 0 or exchange.chunks > 0 or exchange.spaced_pieces > 1 or not exchange.with_headers:
        return False
    if last == 1 and gap_before(exchange, 1) > max(delay(flow, exchange, 0), TOGETHER_NS):
        return exchange.log[0].size <= MOST_HEADER_BYTES and exchange.log[1].size <= _MOST_ROLE_BYTES
    at_once = exchange.log[last].time - exchange.log[0].time <= 2 * TOGETHER_NS
    return at_once and opens_streams(habits_of(engine, flow), exchange.log[0].size)


@kernel
def is_small_late_answer(engine: Engine, flow: Flow, exchange: Exchange) -> bool:
    """Headers come at once or with output, so a small late piece that stays alone is a whole answer."""
    lone = exchange.logged > 0 and may_be_headers_only(engine, flow, exchange)
    return (
        lone and delay(flow, exchange, 0) > 2 * AT_ONCE_NS and not has_opened_stream(engine, flow, exchange)
    )


@kernel
def looks_whole(engine: Engine, flow: Flow, exchange: Exchange) -> bool:
    """Whether a response that has stopped seems to have ended, rather than paused."""
    if exchange.terminated:
        return True
    if exchange.logged == 0 or may_be_headers_only(engine, flow, exchange):
        return False
    if exchange.spaced_pieces < 2 or is_bulk(exchange):
        return True
    measure(exchange)
    last = exchange.logged - 1
    if last > 0 and gap_before(exchange, last) <= together(exchange):
        # Closing events follow the last token at once.
        return gap_before(exchange, last) < SPACED_NS or not (
            is_token_sized(exchange, exchange.log[last].size)
            and is_token_sized(exchange, exchange.log[last - 1].size)
        )
    return not is_token_sized(exchange, exchange.log[last].size)


@kernel
def provisional_output(engine: Engine, flow: Flow, exchange: Exchange) -> int:
    """The time of first content, as far as the pieces so far show it, or 0."""
    if may_be_headers_only(engine, flow, exchange):
        return 0
    measure(exchange)
    return exchange.log[first_output(habits_of(engine, flow), flow, exchange)].time


@kernel
def conclude_pattern(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    lone = exchange.ending == QUIET and exchange.pieces == 1 and not flow.multiplexed
    flow.requests.lone_answer = exchange.log[0].size if lone else 0
    if exchange.logged > 0 and not exchange.began_shared:
        _conclude_pieces(engine, flow, exchange)
    if flow.multiplexed:
        # What it showed before the next request came is its own.
        if exchange.began_shared or exchange.kind != STREAM or exchange.chunks < _ENOUGH_CHUNKS:
            exchange.kind = PROBE if is_multiplexed_probe(engine, flow, exchange) else UNKNOWN_KIND
            exchange.first_content = 0
        exchange.last_content = exchange.chunks = 0
        exchange.multiplexed = exchange.inferred = True
        exchange.terminated = False
    elif exchange.by_turns:
        note_request(flow, exchange)


@kernel
def _conclude_pieces(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    ended = exchange.ending in (COMPLETE, QUIET)
    if not ended and may_be_headers_only(engine, flow, exchange):
        exchange.kind = UNKNOWN_KIND
        return
    probe = is_probe(flow, exchange)
    known_stream = exchange.kind == STREAM
    if exchange.chunks == 0:
        measure(exchange)
    _fold(engine, flow, exchange, _output_end(exchange))
    if known_stream or _is_stream(exchange):
        exchange.kind, exchange.inferred = STREAM, True
        return
    # One burst and then an interruption may as well have been the start of a stream.
    exchange.kind = PROBE if probe else UNARY if ended or is_bulk(exchange) else UNKNOWN_KIND
    exchange.chunks, exchange.last_content = 1, exchange.end
