"""Counts the requests of an HTTP/2 connection inside TLS, and knows when they overlap.

A client writes a request's HEADERS and DATA in one record, or in one each. HPACK makes HEADERS small, and of
nearly one size from each request to the next. A long body fills all its records but the last.
"""

from hoplens_collectors.packets.app import turns
from hoplens_collectors.packets.app.pattern import is_small_late_answer, looks_whole
from hoplens_collectors.packets.app.pieces import AT_ONCE_NS, delay
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_collectors.packets.state.flow import CLIENT, SERVER, Flow, Requests
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.jit import kernel

_FULL_RECORD = 16_360
# Libraries that size their records to the path, or flush a buffer, write no less at a time.
_LEAST_SLICE = 1000
# An upload this long may have had to wait for the server's flow control.
_FIRST_WINDOW = 65_535
# HEADERS are large only where they spell out new fields, or a credential that may not be indexed.
_SMALL_HEADERS, _MOST_HEADERS, _HEADERS_SPREAD = 160, 2048, 8
# No frame with a JSON body is as small as the first, and no WINDOW_UPDATE as large as the second.
_LEAST_BODY, _LEAST_HEADERS = 48, 14
_BODY_PAUSE_NS, _UPLOAD_PAUSE_NS = 2 * MILLISECOND, 50 * MILLISECOND
_MOST_PREAMBLE = 4096
_DRAINED_NS = 5 * SECOND


@kernel
def begins_request(engine: Engine, flow: Flow, exchange: Exchange, size: int) -> bool:
    """Whether a client's record begins a request. If the last is still open, the connection multiplexes."""
    requests = flow.requests
    anew = exchange.index == NONE or not _continues(engine, flow, exchange, size)
    if anew:
        alone = exchange.request_pieces == 1 and exchange.last_request_piece > _SMALL_HEADERS
        if alone or size > _MOST_HEADERS:
            requests.header_size = 0  # this client writes HEADERS and DATA together
        waiting = requests.bodies_due if engine.stamp - requests.sent_at < _BODY_PAUSE_NS else 0
        requests.bodies_due = waiting + 1 if _may_be_headers(requests, size) else 0
        requests.size_before, requests.last_size = requests.last_size, size
        _note_overlap(engine, flow, exchange)
    elif requests.bodies_due > 0:
        requests.bodies_due -= 1
        # A small record after a larger one may as well be a second GET, whose fields HPACK now knows.
        is_data = size > min(requests.last_size, _SMALL_HEADERS)
        if is_data and (requests.last_size <= _SMALL_HEADERS or not _sends_small_headers(requests)):
            requests.header_size = requests.last_size
    requests.sent_at = engine.stamp
    return anew


@kernel
def _alike(size: int, other: int) -> bool:
    return abs(size - other) <= _HEADERS_SPREAD


@kernel
def _sends_small_headers(requests: Requests) -> bool:
    return 0 < requests.header_size <= _SMALL_HEADERS


@kernel
def _may_be_headers(requests: Requests, size: int) -> bool:
    usual = _alike(size, requests.last_size) or _alike(size, requests.size_before)
    may_be_large = usual or requests.size_before == 0 or _sends_small_headers(requests)
    return size <= (_MOST_HEADERS if may_be_large else _SMALL_HEADERS)


@kernel
def _continues(engine: Engine, flow: Flow, exchange: Exchange, size: int) -> bool:
    """Whether a client's record is more of the latest request."""
    requests, is_full = flow.requests, exchange.last_request_piece >= _FULL_RECORD
    if not flow.multiplexed and turns.was_answered(flow, exchange):
        return is_full and exchange.logged == 1  # headers may come in the middle of an upload
    if _sends_small_headers(requests) and (size < _LEAST_BODY or _alike(size, requests.header_size)):
        return False
    pause = engine.stamp - requests.sent_at
    held_up = exchange.resent == 1 and (engine.packet.resent or exchange.last_request_piece >= _LEAST_SLICE)
    if not flow.multiplexed and (is_full or held_up):
        return True
    round_trips = 2 * (flow.sides[CLIENT].round_trip.least + flow.sides[SERVER].round_trip.least)
    if is_full:
        return pause < SECOND
    if exchange.request_payload_bytes >= _FIRST_WINDOW and pause <= round_trips + _BODY_PAUSE_NS:
        return True
    return pause <= max(_UPLOAD_PAUSE_NS, round_trips) and _is_body(flow, exchange, size, pause)


@kernel
def _is_body(flow: Flow, exchange: Exchange, size: int, pause: int) -> bool:
    """Whether a record that soon follows a short one is DATA, and not the next request."""
    requests = flow.requests
    small_headers = _sends_small_headers(requests)
    sends_apart = small_headers or _alike(requests.last_size, requests.header_size)
    alike = _alike(size, requests.last_size) and requests.size_before != 0
    if size < _LEAST_BODY or (alike and (size <= _SMALL_HEADERS or not sends_apart)):
        return False
    if requests.bodies_due > 0:
        return sends_apart or pause <= _BODY_PAUSE_NS
    # HEADERS that repeat the last request's are so small that they pass for a control frame.
    after_headers = flow.tls.ignored_time > requests.sent_at and flow.tls.ignored_size >= _LEAST_HEADERS
    if not sends_apart or alike or after_headers:
        return False
    return size > _SMALL_HEADERS if small_headers else exchange.last_request_piece >= _LEAST_SLICE


@kernel
def _note_overlap(engine: Engine, flow: Flow, latest: Exchange) -> None:
    requests = flow.requests
    if flow.multiplexed:
        drained = requests.ended_at > 0 and engine.stamp - requests.ended_at > _DRAINED_NS
        if drained or (requests.in_flight <= 0 and requests.ended_at > 0):
            turns.end_turn(engine, flow)
            flow.multiplexed = False
    elif latest.index != NONE and not _is_over(engine, flow, latest):
        flow.multiplexed, requests.in_flight = True, 1
    requests.in_flight, requests.ended_at = requests.in_flight + 1 if flow.multiplexed else 0, -1


@kernel
def _is_over(engine: Engine, flow: Flow, exchange: Exchange) -> bool:
    if exchange.terminated or not turns.was_answered(flow, exchange):
        return exchange.terminated
    if exchange.request_payload_bytes <= _SMALL_HEADERS and exchange.pieces <= 2:
        return True
    prompt = exchange.logged > 0 and delay(flow, exchange, exchange.logged - 1) <= AT_ONCE_NS
    if prompt and _LEAST_SLICE < exchange.response_bytes < _MOST_PREAMBLE:
        return False  # too large for an error and too soon for an answer, as the Responses API's preamble is
    paused = exchange.spaced_pieces >= 2 and engine.stamp - exchange.end > SECOND
    return paused or is_small_late_answer(engine, flow, exchange) or looks_whole(engine, flow, exchange)


@kernel
def count_ending(engine: Engine, flow: Flow, is_empty: bool) -> None:
    """An empty frame that follows data ends one of the streams. Any other acknowledges SETTINGS."""
    requests = flow.requests
    if not is_empty:
        requests.ended_at = 0
    elif requests.ended_at == 0:
        requests.in_flight, requests.ended_at = requests.in_flight - 1, engine.stamp
