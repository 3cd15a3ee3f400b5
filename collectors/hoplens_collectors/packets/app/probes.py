"""Health checks and scrapes under TLS: requests without a body, which are answered at once.

A quick error to a small POST looks much the same, and must stay a request. So a size alone makes a probe only
where no POST could be so small.
"""

from hoplens_collectors.packets.app.pieces import AT_ONCE_NS, delay
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_collectors.packets.state.flow import TLS, TLS_HTTP2, Flow
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.jit import kernel

# No POST with its headers and a JSON body is as small as the first, and only one that is typed by hand is as
# small as the second. The third is the same where HPACK has shrunk the headers.
_BODILESS_BYTES, _LIKELY_BODILESS_BYTES, _BODILESS_HTTP2_BYTES = 160, 200, 100
_SMALL_BYTES = 576
# An answer with room for its headers and no more.
_BARE_ANSWER_BYTES = 200
# A larger first record may be a slice of a long request, and not its headers.
_MOST_HEADERS = 1000
_LEAST_PERIOD_NS, _PERIOD_SPREAD_NS = 5 * SECOND, 20 * MILLISECOND
_BODY_PAUSE_NS = 10 * MILLISECOND


@kernel
def is_probe(flow: Flow, exchange: Exchange) -> bool:
    if exchange.method != 0 or exchange.request_pieces != 1 or not exchange.with_headers:
        return False
    if exchange.logged == 0 or exchange.chunks > 0:
        return False
    size, took = exchange.last_request_piece, delay(flow, exchange, exchange.logged - 1)
    is_http2, small_answer = exchange.protocol == TLS_HTTP2, exchange.response_bytes <= _SMALL_BYTES
    bodiless = _LIKELY_BODILESS_BYTES if exchange.response_bytes <= _BARE_ANSWER_BYTES else _BODILESS_BYTES
    if size <= bodiless and not is_http2 and small_answer and exchange.logged <= 2:
        return True
    if not small_answer and took <= 4 * AT_ONCE_NS and _keeps_a_schedule(flow, exchange):
        return True
    most = _BODILESS_HTTP2_BYTES if is_http2 else _LIKELY_BODILESS_BYTES
    return took <= AT_ONCE_NS and size <= max(most, flow.requests.header_size)


@kernel
def _keeps_a_schedule(flow: Flow, exchange: Exchange) -> bool:
    """A scraper sends the same bytes every so many whole seconds."""
    requests, size = flow.requests, exchange.last_request_piece
    period = exchange.start - requests.last_start + _PERIOD_SPREAD_NS
    on_time = period >= _LEAST_PERIOD_NS and period % SECOND <= 2 * _PERIOD_SPREAD_NS
    return on_time and size == requests.last_size and size <= _SMALL_BYTES and exchange.protocol == TLS


@kernel
def is_multiplexed_probe(engine: Engine, flow: Flow, exchange: Exchange) -> bool:
    """Its answer is not known. If another request followed it at once, its body may have come after that."""
    bodiless = exchange.request_pieces == 1 and exchange.last_request_piece <= _BODILESS_HTTP2_BYTES
    followed = flow.requests.header_size != 0 and engine.now - exchange.request_end < _BODY_PAUSE_NS
    return exchange.protocol == TLS_HTTP2 and bodiless and not followed


@kernel
def note_request(flow: Flow, exchange: Exchange) -> None:
    """Remember an HTTP/1 request that has ended, to know the next by."""
    requests = flow.requests
    if exchange.protocol == TLS:
        requests.last_start, requests.last_size = exchange.start, exchange.first_request_piece
        sent_apart = exchange.request_pieces == 2 and exchange.first_request_piece < _MOST_HEADERS
        if sent_apart:
            requests.header_size = exchange.first_request_piece
