"""First content, chunks and kind of a response whose text cannot be read, from its pieces' sizes and times.

Tokens come as pieces of about one size at about one cadence. Both are taken from the response itself.
What comes before them (headers, role-only and progress events) and after them (usage, [DONE]) is told by
how it departs from that pattern. docs/requests.md gives the rules in words.
"""

from hoplens_collectors.packets.jit.compiler import kernel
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
from hoplens_collectors.packets.state.flow import CLIENT, TLS_HTTP2, Flow
from hoplens_collectors.packets.transport.round_trips import estimate
from hoplens_schemas.clock import MILLISECOND, SECOND

# Pieces closer than this were written together. No engine makes a token in less.
_SPACED_NS = MILLISECOND
_TOGETHER_NS = 5 * MILLISECOND
_TOKEN_SIZE_SPREAD = 0.2
_HEADERS_AND_ONE_EVENT = 2.3
_PROGRESS_SPREAD = 0.03
_TAIL_PIECES = 5
# A sender that has more to say fills its records or segments to one size.
_LEAST_FULL_BYTES = 1000
_MOST_CHUNK_BYTES = 12_288
_KEEP_ALIVE_BYTES = 64
_USUAL_HEADER_BYTES = 400
_MOST_HEADER_BYTES = 1500
_AT_ONCE_NS = 50 * MILLISECOND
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


@kernel
def note_piece(engine: Engine, flow: Flow, exchange: Exchange, size: int) -> None:
    """Log a piece, which `response_bytes` already includes."""
    if exchange.logged == PIECES:
        _fold(flow, exchange, PIECES - _TAIL_PIECES)
    gap, previous_size = engine.stamp - exchange.request_end, 0
    if exchange.logged > 0:
        previous = exchange.log[exchange.logged - 1]
        gap, previous_size = engine.stamp - previous.time, previous.size
        if size <= _KEEP_ALIVE_BYTES and gap >= SECOND and exchange.with_headers and exchange.pieces <= 3:
            return
        exchange.spaced_pieces += gap >= _SPACED_NS
    exchange.pieces += 1
    exchange.full_pieces += size >= _LEAST_FULL_BYTES and size == previous_size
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
def _gap_before(exchange: Exchange, index: int) -> int:
    return exchange.log[index].time - exchange.log[index - 1].time


@kernel
def _median(exchange: Exchange, of_gaps: bool) -> int:
    """The lower median of the sizes of the pieces after the first, or of the spaced gaps before them."""
    least = _SPACED_NS if of_gaps else 1
    for candidate in range(1, exchange.logged):
        value = _gap_before(exchange, candidate) if of_gaps else exchange.log[candidate].size
        below = same = count = 0
        for index in range(1, exchange.logged):
            other = _gap_before(exchange, index) if of_gaps else exchange.log[index].size
            # Sizes count for pieces that came alone, which leaves out the closing events.
            if other >= least and (
                of_gaps or exchange.spaced_pieces == 0 or _gap_before(exchange, index) >= _SPACED_NS
            ):
                count += 1
                below += other < value
                same += other == value
        if below <= (count - 1) // 2 < below + same:
            return value
    return 0


@kernel
def _measure(exchange: Exchange) -> None:
    cadence = _median(exchange, True)
    if cadence != 0 or exchange.chunks == 0:
        exchange.cadence, exchange.token_size = cadence, _median(exchange, False)


@kernel
def _is_token_sized(exchange: Exchange, size: int) -> bool:
    return abs(size - exchange.token_size) <= _TOKEN_SIZE_SPREAD * exchange.token_size + 8


@kernel
def _together(exchange: Exchange) -> int:
    return max(min(_TOGETHER_NS, exchange.cadence // 3), _SPACED_NS - 1)


@kernel
def _burst_end(exchange: Exchange, index: int) -> int:
    """The piece after those that were written together with this one."""
    stop = index + 1
    while stop < exchange.logged and exchange.log[stop].time - exchange.log[index].time <= _together(
        exchange
    ):
        stop += 1
    return stop


@kernel
def _burst_size(exchange: Exchange, start: int, stop: int) -> int:
    total = 0
    for index in range(start, stop):
        total += exchange.log[index].size
    return total


@kernel
def _is_bulk(exchange: Exchange) -> bool:
    mean_burst = exchange.response_bytes // (exchange.spaced_pieces + 1)
    mostly_full = exchange.full_pieces > 0 and 2 * exchange.full_pieces >= exchange.pieces - 2
    return mostly_full or mean_burst > _MOST_CHUNK_BYTES


@kernel
def _delay(flow: Flow, exchange: Exchange, index: int) -> int:
    """How long the server took to send a piece."""
    return exchange.log[index].time - exchange.request_end - estimate(flow.sides[CLIENT].round_trip)


@kernel
def _precedes_output(flow: Flow, exchange: Exchange, start: int, stop: int) -> bool:
    """Whether a burst of pieces, which another follows, carries no output."""
    size, token, cadence = _burst_size(exchange, start, stop), exchange.token_size, exchange.cadence
    has_headers = start == 0 and exchange.with_headers
    if _is_bulk(exchange) or exchange.spaced_pieces < 2:
        # There is no pattern to go by, so only size or promptness can show headers.
        prompt = 2 * _delay(flow, exchange, start) < _gap_before(exchange, stop)
        return (
            has_headers
            and size <= (_MOST_HEADER_BYTES if prompt else _USUAL_HEADER_BYTES)
            and (prompt or stop == 1)
        )
    delay, pause = _delay(flow, exchange, start), _gap_before(exchange, stop)
    if 2 * delay < min(cadence, 2 * _AT_ONCE_NS):
        return True  # no prefill is so much shorter than a decode step
    if size < token and not _is_token_sized(exchange, size):
        return has_headers or pause > 3 * cadence
    one_event = size < _HEADERS_AND_ONE_EVENT * token and (
        pause > 3 * delay or not _is_token_sized(exchange, size)
    )
    if has_headers and one_event and pause > 2 * cadence:
        return True  # headers, perhaps with a role-only event, and then the real wait
    if _is_token_sized(exchange, size) and not has_headers:
        return False
    if (
        start >= 2
        and stop == start + 1
        and abs(size - exchange.log[start - 1].size) <= _PROGRESS_SPREAD * size
    ):
        return True  # another progress event like the last
    # Output opens with more than one plain token (a role, or a last progress event). A pause in it does not.
    after = _burst_end(exchange, stop)
    opens = (
        after < exchange.logged and _burst_size(exchange, stop, after) > (1 + _TOKEN_SIZE_SPREAD) * token + 8
    )
    if opens and after - stop > 1 and _is_token_sized(exchange, exchange.log[stop].size) and not has_headers:
        opens = not _is_token_sized(exchange, exchange.log[stop + 1].size)
    return opens and (pause > 3 * cadence or (2 * pause > 3 * cadence and pause > delay))


@kernel
def _first_output(flow: Flow, exchange: Exchange) -> int:
    if not exchange.inferred:
        return 0
    start, stop = 0, _burst_end(exchange, 0)
    while stop < exchange.logged and _precedes_output(flow, exchange, start, stop):
        start, stop = stop, _burst_end(exchange, stop)
    if stop < exchange.logged and stop - start <= 4 and not _is_bulk(exchange):
        # Headers and a role-only event may share the burst, so its last piece is the surest.
        return stop - 1
    bare_headers = start == 0 and exchange.with_headers and exchange.log[0].size <= _USUAL_HEADER_BYTES
    return 1 if bare_headers and exchange.logged > 1 and exchange.log[1].size > _KEEP_ALIVE_BYTES else start


@kernel
def _fold(flow: Flow, exchange: Exchange, stop: int) -> None:
    """Count the pieces before `stop` as chunks, from first content on, and drop them from the log."""
    start = 0
    if exchange.chunks == 0 or exchange.cadence == 0:
        _measure(exchange)
    if exchange.chunks == 0:
        start = _first_output(flow, exchange)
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
        if not small and _gap_before(exchange, stop - 1) > _together(exchange):
            break
        stop -= 1
    return stop


@kernel
def _is_stream(exchange: Exchange) -> bool:
    if (
        exchange.chunks < 2
        or exchange.last_content - exchange.first_content < 2 * _SPACED_NS
        or _is_bulk(exchange)
    ):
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
    size = _burst_size(exchange, 0, exchange.logged)
    early = exchange.spaced_pieces <= 1 and _delay(flow, exchange, exchange.logged - 1) <= _AT_ONCE_NS
    return not flow.small_answers and size <= (_MOST_HEADER_BYTES if early else _USUAL_HEADER_BYTES)


@kernel
def is_small_late_answer(flow: Flow, exchange: Exchange) -> bool:
    """Headers come at once or with output, so a small late piece that stays alone is a whole answer."""
    lone = exchange.logged > 0 and may_be_headers_only(flow, exchange)
    return lone and _delay(flow, exchange, 0) > 2 * _AT_ONCE_NS


@kernel
def looks_whole(flow: Flow, exchange: Exchange) -> bool:
    """Whether a response that has stopped seems to have ended, rather than paused."""
    if exchange.terminated:
        return True
    if exchange.logged == 0 or may_be_headers_only(flow, exchange):
        return False
    if exchange.spaced_pieces < 2 or _is_bulk(exchange):
        return True
    _measure(exchange)
    last = exchange.logged - 1
    return not _is_token_sized(exchange, exchange.log[last].size) or (
        last > 0 and _gap_before(exchange, last) < _SPACED_NS
    )


@kernel
def _is_probe(flow: Flow, exchange: Exchange) -> bool:
    """A request without a body, and a small answer."""
    if exchange.method != 0 or exchange.request_pieces != 1 or not 0 < exchange.logged <= 2:
        return False
    if not exchange.with_headers or exchange.response_bytes > _PROBE_BYTES + _KEEP_ALIVE_BYTES:
        return False
    if exchange.last_request_piece <= _BODILESS_BYTES and exchange.protocol != TLS_HTTP2:
        return True
    prompt = _delay(flow, exchange, exchange.logged - 1) <= _AT_ONCE_NS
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
        _measure(exchange)
    _fold(flow, exchange, _output_end(exchange))
    if known_stream or _is_stream(exchange):
        exchange.kind, exchange.inferred = STREAM, True
        return
    # One burst and then an interruption may as well have been the start of a stream.
    cut_off = exchange.ending not in (COMPLETE, QUIET) and not _is_bulk(exchange)
    exchange.kind = PROBE if probe else UNKNOWN_KIND if cut_off else UNARY
    exchange.chunks, exchange.last_content = 1, exchange.end
