"""Which piece is first content. Headers, role-only and progress events depart from the tokens' pattern.

docs/requests.md gives the rules in words.
"""

from hoplens_collectors.packets.app.habits import (
    count_stream,
    is_preamble,
    learn_headers,
    learn_opening,
    opens_streams,
)
from hoplens_collectors.packets.app.pieces import (
    AT_ONCE_NS,
    KEEP_ALIVE_BYTES,
    MOST_HEADER_BYTES,
    USUAL_HEADER_BYTES,
    burst_end,
    burst_size,
    delay,
    gap_before,
    is_bulk,
    is_token_sized,
    together,
)
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_collectors.packets.state.flow import Flow
from hoplens_collectors.packets.state.habits import Habits
from hoplens_schemas.jit import kernel

_HEADERS_AND_ONE_EVENT, _MANY_EVENTS = 2.3, 4
_PROGRESS_SPREAD = 0.03
# The text `"role":"assistant",` has 19 bytes and a token about 4. So an event with a role and no token is a
# little larger than a token's, one with both is about 19 larger, and empty fields add to either. A tool
# call's first event has its id and name too, and is larger than the last of these.
_LEAST_ROLE, _ROLE_AND_TOKEN, _MOST_ROLE_AND_TOKEN, _MOST_ROLE = 10, 16, 24, 40
_ALIKE_BYTES = 6
_GZIP_HEADER_BYTES = 24


@kernel
def first_output(habits: Habits, flow: Flow, exchange: Exchange) -> int:
    if not exchange.inferred:
        return 0
    start, stop = 0, burst_end(exchange, 0)
    while stop < exchange.logged and _precedes_output(habits, flow, exchange, start, stop):
        start, stop = stop, burst_end(exchange, stop)
    if stop < exchange.logged and _is_held_back(habits, exchange, start, stop):
        start, stop = stop, burst_end(exchange, stop)
    if stop < exchange.logged and stop - start <= 4 and not is_bulk(exchange):
        # Headers and a role-only event may share the burst, so its last piece is the surest.
        return stop - 1
    bare_headers = start == 0 and exchange.with_headers and exchange.log[0].size <= USUAL_HEADER_BYTES
    return 1 if bare_headers and exchange.logged > 1 and exchange.log[1].size > KEEP_ALIVE_BYTES else start


@kernel
def _is_held_back(habits: Habits, exchange: Exchange, start: int, stop: int) -> bool:
    """Whether a burst is only an opening event, after which a parser holds reasoning or a tool call back."""
    if is_bulk(exchange) or exchange.spaced_pieces < 2:
        return False
    size, pause = burst_size(exchange, start, stop), gap_before(exchange, stop)
    if is_preamble(habits, size):
        return True
    if stop > start + 1 or (start == 0 and exchange.with_headers) or _has_likes(exchange, start):
        return False
    extra = size - exchange.token_size
    if extra > _MOST_ROLE:
        return 2 * pause < exchange.cadence  # the token came late, but sooner than a decode step
    if pause > 2 * exchange.cadence and not _ROLE_AND_TOKEN <= extra <= _MOST_ROLE_AND_TOKEN:
        return abs(extra) >= _LEAST_ROLE
    return _LEAST_ROLE <= extra < _ROLE_AND_TOKEN


@kernel
def _has_likes(exchange: Exchange, index: int) -> bool:
    """Whether later pieces have about this one's size. Closing events may, so it takes several."""
    likes = 0
    for later in range(index + 1, exchange.logged):
        likes += abs(exchange.log[later].size - exchange.log[index].size) <= _ALIKE_BYTES
    return likes > 2 and 4 * likes > exchange.logged


@kernel
def learn_from_opening(habits: Habits, flow: Flow, exchange: Exchange, first: int) -> None:
    """Note the sizes of what came before first content in a stream."""
    if is_bulk(exchange) or exchange.lost_offset != 0 or exchange.resent != 0:
        return  # loss makes pieces seem to have come together
    start = first
    while start > 0 and exchange.log[first].time - exchange.log[start - 1].time <= together(exchange):
        start -= 1
    count_stream(habits)
    if start > 0:
        size = exchange.log[0].size
        learn_headers(habits, size, _is_too_soon(flow, exchange, 0) or size < exchange.token_size)
    if start == first or is_token_sized(exchange, exchange.log[first].size):
        learn_opening(habits, burst_size(exchange, start, max(first, start + 1)), start < first)


@kernel
def _precedes_output(habits: Habits, flow: Flow, exchange: Exchange, start: int, stop: int) -> bool:
    """Whether a burst of pieces, which another follows, carries no output."""
    size, cadence = burst_size(exchange, start, stop), exchange.cadence
    took, pause = delay(flow, exchange, start), gap_before(exchange, stop)
    has_headers, token_sized = start == 0 and exchange.with_headers, is_token_sized(exchange, size)
    if has_headers and stop == 1 and opens_streams(habits, size):
        return True
    if is_bulk(exchange) or exchange.spaced_pieces < 2:
        return has_headers and _are_bare_headers(exchange, size, 2 * took < pause)
    if _is_too_soon(flow, exchange, start):
        return True
    if has_headers and size < exchange.token_size - _LEAST_ROLE and not _has_likes(exchange, start):
        return True  # it has no room for headers and a token
    if size < exchange.token_size and not token_sized:
        return has_headers or pause > 3 * cadence or 2 * size + _LEAST_ROLE < exchange.token_size
    if has_headers:
        one_event = size < _HEADERS_AND_ONE_EVENT * exchange.token_size
        if one_event and pause > 2 * cadence and (pause > 3 * took or not token_sized):
            return True  # headers, perhaps with a role-only event, and then the real wait
    elif token_sized:
        return False
    elif start >= 2 and abs(size - exchange.log[start - 1].size) <= _PROGRESS_SPREAD * size:
        return True  # another progress event like the last
    waited = pause > 3 * cadence or (2 * pause > 3 * cadence and pause > took)
    waited |= has_headers and pause > took and size > _MANY_EVENTS * exchange.token_size
    return waited and _opens_output(exchange, stop, has_headers)


@kernel
def _is_too_soon(flow: Flow, exchange: Exchange, index: int) -> bool:
    """No prefill is so much shorter than a decode step."""
    return 2 * delay(flow, exchange, index) < min(exchange.cadence, 2 * AT_ONCE_NS)


@kernel
def _are_bare_headers(exchange: Exchange, size: int, prompt: bool) -> bool:
    """With no pattern to go by, only size or promptness can show them."""
    alone = size - exchange.log[0].size <= _GZIP_HEADER_BYTES
    return size <= MOST_HEADER_BYTES if prompt else size <= USUAL_HEADER_BYTES and alone


@kernel
def _opens_output(exchange: Exchange, start: int, after_headers: bool) -> bool:
    """Output opens with more than a plain token: a role, or a last progress event."""
    stop = burst_end(exchange, start)
    size = burst_size(exchange, start, stop)
    if stop == exchange.logged or size < exchange.token_size or is_token_sized(exchange, size):
        return False
    if after_headers or stop == start + 1:
        return True
    # Tokens that were held up come together, each in a piece of its own.
    first, second = exchange.log[start].size, exchange.log[start + 1].size
    return not (is_token_sized(exchange, first) and is_token_sized(exchange, second))
