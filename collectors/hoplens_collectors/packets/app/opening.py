"""Which piece is first content. Headers, role-only and progress events depart from the tokens' pattern.

docs/requests.md gives the rules in words.
"""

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
)
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_collectors.packets.state.flow import Flow
from hoplens_schemas.jit import kernel

_HEADERS_AND_ONE_EVENT = 2.3
_PROGRESS_SPREAD = 0.03


@kernel
def first_output(flow: Flow, exchange: Exchange) -> int:
    if not exchange.inferred:
        return 0
    start, stop = 0, burst_end(exchange, 0)
    while stop < exchange.logged and _precedes_output(flow, exchange, start, stop):
        start, stop = stop, burst_end(exchange, stop)
    if stop < exchange.logged and stop - start <= 4 and not is_bulk(exchange):
        # Headers and a role-only event may share the burst, so its last piece is the surest.
        return stop - 1
    bare_headers = start == 0 and exchange.with_headers and exchange.log[0].size <= USUAL_HEADER_BYTES
    return 1 if bare_headers and exchange.logged > 1 and exchange.log[1].size > KEEP_ALIVE_BYTES else start


@kernel
def _precedes_output(flow: Flow, exchange: Exchange, start: int, stop: int) -> bool:
    """Whether a burst of pieces, which another follows, carries no output."""
    size, cadence = burst_size(exchange, start, stop), exchange.cadence
    took, pause = delay(flow, exchange, start), gap_before(exchange, stop)
    has_headers, token_sized = start == 0 and exchange.with_headers, is_token_sized(exchange, size)
    if is_bulk(exchange) or exchange.spaced_pieces < 2:
        return has_headers and _are_bare_headers(size, stop, 2 * took < pause)
    if 2 * took < min(cadence, 2 * AT_ONCE_NS):
        return True  # no prefill is so much shorter than a decode step
    if size < exchange.token_size and not token_sized:
        return has_headers or pause > 3 * cadence
    if has_headers:
        one_event = size < _HEADERS_AND_ONE_EVENT * exchange.token_size
        if one_event and pause > 2 * cadence and (pause > 3 * took or not token_sized):
            return True  # headers, perhaps with a role-only event, and then the real wait
    elif token_sized:
        return False
    elif start >= 2 and abs(size - exchange.log[start - 1].size) <= _PROGRESS_SPREAD * size:
        return True  # another progress event like the last
    waited = pause > 3 * cadence or (2 * pause > 3 * cadence and pause > took)
    return waited and _opens_output(exchange, stop, has_headers)


@kernel
def _are_bare_headers(size: int, pieces: int, prompt: bool) -> bool:
    """With no pattern to go by, only size or promptness can show them."""
    return size <= MOST_HEADER_BYTES if prompt else size <= USUAL_HEADER_BYTES and pieces == 1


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
