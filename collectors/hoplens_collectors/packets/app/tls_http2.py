"""HTTP/2 inside TLS, known by the sizes that its control frames must have."""

from hoplens_collectors.packets.app import turns
from hoplens_collectors.packets.app.exchanges import add_response_bytes
from hoplens_collectors.packets.app.pattern import is_small_late_answer, looks_whole
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_collectors.packets.state.flow import CLIENT, SERVER, TLS, TLS_HTTP2, Flow
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.jit import kernel

_PREFACE, _SETTING = 24, 6
_EMPTY, _WINDOW_UPDATE, _PING = 9, 13, 17
# One control frame, or two or three in one record. RST_STREAM and GOAWAY have the sizes of the last two.
_CONTROL = (9, 13, 17, 18, 22, 26, 30, 34, 39, 43)
_MOST_SETTINGS = 10
_FULL_RECORD = 16_000
_MOST_HEADERS = 600
_MOST_BARE_GET = 160
_UPLOAD_PAUSE_NS = 50 * MILLISECOND


@kernel
def _is_settings(size: int) -> bool:
    """SETTINGS, perhaps with a WINDOW_UPDATE or two and an acknowledgement."""
    for extra in (0, _EMPTY, _WINDOW_UPDATE, _EMPTY + _WINDOW_UPDATE, _EMPTY + 2 * _WINDOW_UPDATE):
        body = size - _EMPTY - extra
        if 0 <= body <= _MOST_SETTINGS * _SETTING and body % _SETTING == 0:
            return True
    return False


@kernel
def _set_protocol(engine: Engine, flow: Flow, protocol: int) -> None:
    flow.protocol = turns.current(engine, flow).protocol = protocol


@kernel
def _is_client_control(flow: Flow, size: int) -> bool:
    """The larger sizes are left out, since HPACK makes requests that small."""
    follows_preface = flow.tls.ignored_size == _PREFACE and _is_settings(size)
    return follows_preface or (size in _CONTROL and size <= _WINDOW_UPDATE + _PING)


@kernel
def client_control(engine: Engine, flow: Flow, size: int) -> bool:
    """Whether a client's record is HTTP/2's own talk, and no request."""
    tls, reader = flow.tls, flow.sides[CLIENT].reader
    first, tls.spoke = not tls.spoke, True
    if tls.no_http2:
        return False
    if first and tls.hello_seen and (size == _PREFACE or _is_settings(size - _PREFACE)):
        tls.tentative = flow.protocol == TLS
        _set_protocol(engine, flow, TLS_HTTP2)
    elif size in (_EMPTY, _WINDOW_UPDATE):
        tls.tentative = False
        _set_protocol(engine, flow, TLS_HTTP2)
    elif flow.protocol != TLS_HTTP2 or not _is_client_control(flow, size):
        return False
    tls.ignored_size, tls.ignored_time, tls.ignored_position = size, reader.unit_time, reader.unit_position
    return True


@kernel
def server_control(engine: Engine, flow: Flow, wire_size: int, size: int) -> bool:
    """Whether a server's record is HTTP/2's own talk, and no part of an answer."""
    tls = flow.tls
    greeting, tls.greeted = not tls.greeted, True
    if tls.no_http2:
        return False
    exchange = turns.current(engine, flow)
    if flow.protocol == TLS_HTTP2 and tls.tickets_due and exchange.logged == 1 and _is_settings(size):
        # SETTINGS come first, so the record before them held session tickets.
        turns.forget_response(exchange)
        tls.tickets_due, greeting = False, True
    if greeting and tls.hello_seen:
        # An HTTP/2 server speaks first with its SETTINGS.
        if _is_settings(size):
            tls.tentative = False
            _set_protocol(engine, flow, TLS_HTTP2)
            return True
        if tls.tentative and exchange.index == NONE:
            _set_protocol(engine, flow, TLS)
    if flow.protocol != TLS_HTTP2:
        _take_back(engine, flow, size)
        return False
    answering = exchange.index != NONE and exchange.logged > 0
    if size == _EMPTY and answering and flow.sides[SERVER].reader.unit_position > exchange.response_position:
        # An empty DATA frame ends the stream. A second one ends another that ran beside it.
        flow.multiplexed |= exchange.terminated
        exchange.terminated = True
        add_response_bytes(engine, flow, exchange, wire_size)
        return True
    # Once an answer is under way, a short record is more likely a short token.
    if size in _CONTROL and (not answering or size <= _PING or size == _WINDOW_UPDATE + _PING):
        return True
    flow.multiplexed |= exchange.index != NONE and exchange.terminated and size > _PING
    _take_back(engine, flow, size)
    return False


@kernel
def _take_back(engine: Engine, flow: Flow, size: int) -> None:
    """An answer to nothing shows that the client's last "control frame" was a very small request."""
    tls = flow.tls
    if flow.first_open != NONE or size <= _PING:
        return
    # In an answer that began before the capture, it was a control frame after all.
    asked = tls.ignored_size > _EMPTY and tls.ignored_time > flow.asked and not tls.orphaned
    tls.orphaned = flow.asked == 0
    if asked and not flow.multiplexed and engine.stamp - tls.ignored_time < SECOND:
        exchange = turns.begin_turn(engine, flow, tls.ignored_time, tls.ignored_position)
        exchange.request_end, exchange.request_pieces = tls.ignored_time, 1
        exchange.request_bytes = exchange.last_request_piece = tls.ignored_size
        tls.orphaned = False
    tls.ignored_size = 0


@kernel
def begins_request(engine: Engine, flow: Flow, exchange: Exchange, size: int) -> bool:
    """Whether a client's record begins a request. If the last is still open, the connection multiplexes."""
    if exchange.index == NONE or exchange.terminated:
        return True
    if flow.multiplexed or not turns.was_answered(flow, exchange):
        anew = not _continues_upload(engine, flow, exchange, size)
        flow.multiplexed |= anew
        return anew
    if (
        exchange.request_bytes >= _FULL_RECORD
        and exchange.logged == 1
        and exchange.last_request_piece >= _FULL_RECORD
    ):
        return False  # early headers, in the middle of an upload
    paused = exchange.spaced_pieces >= 2 and engine.stamp - exchange.end > SECOND
    probe = (
        exchange.request_pieces == 1
        and exchange.pieces <= 2
        and exchange.last_request_piece <= _MOST_BARE_GET
    )
    flow.multiplexed |= not (
        paused or probe or is_small_late_answer(flow, exchange) or looks_whole(flow, exchange)
    )
    return True


@kernel
def _continues_upload(engine: Engine, flow: Flow, exchange: Exchange, size: int) -> bool:
    if exchange.request_bytes >= _FULL_RECORD or exchange.resent == 1:
        return True
    round_trip = flow.sides[CLIENT].round_trip.least + flow.sides[SERVER].round_trip.least
    if engine.stamp - exchange.request_end > max(_UPLOAD_PAUSE_NS, 2 * round_trip):
        return False
    # A request is its HEADERS and then its DATA. A smaller record after those is the next HEADERS.
    return exchange.request_pieces < 2 or size > min(exchange.last_request_piece, _MOST_HEADERS)
