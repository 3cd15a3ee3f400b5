"""HTTP/2 inside TLS, known by the sizes that its control frames must have."""

from hoplens_collectors.packets.app import turns
from hoplens_collectors.packets.app.exchanges import add_response_bytes
from hoplens_collectors.packets.app.tls_streams import count_ending
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_collectors.packets.state.flow import CLIENT, SERVER, TLS, TLS_HTTP2, Flow
from hoplens_schemas.clock import SECOND
from hoplens_schemas.jit import inlined, kernel

_PREFACE, _SETTING = 24, 6
_EMPTY, _WINDOW_UPDATE, _PING = 9, 13, 17
# One control frame, or two or three in one record. RST_STREAM and GOAWAY have the sizes of the last two.
_CONTROL = (9, 13, 17, 18, 22, 26, 30, 34, 39, 43)
_MOST_SETTINGS = 10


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


@inlined
def server_control(engine: Engine, flow: Flow, wire_size: int, size: int) -> bool:
    """Whether a server's record is HTTP/2's own talk, and no part of an answer."""
    if flow.tls.greeted and (flow.tls.no_http2 or (flow.protocol == TLS and flow.first_open != NONE)):
        return False
    return _server_control(engine, flow, wire_size, size)


@kernel
def _server_control(engine: Engine, flow: Flow, wire_size: int, size: int) -> bool:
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
    if flow.multiplexed and (size == _EMPTY or size > _PING):
        count_ending(engine, flow, size == _EMPTY)
    answering = exchange.index != NONE and exchange.logged > 0
    if size == _EMPTY and answering and flow.sides[SERVER].reader.unit_position > exchange.response_position:
        # An empty DATA frame ends the stream. A second one ends another that ran beside it.
        _note_hidden_stream(flow, exchange)
        exchange.terminated = True
        add_response_bytes(engine, flow, exchange, wire_size, size)
        return True
    # Once an answer is under way, a short record is more likely a short token.
    if size in _CONTROL and (not answering or size <= _PING or size == _WINDOW_UPDATE + _PING):
        return True
    if size > _PING:
        _note_hidden_stream(flow, exchange)
    _take_back(engine, flow, size)
    return False


@kernel
def _note_hidden_stream(flow: Flow, exchange: Exchange) -> None:
    """What follows the end of the only known stream belongs to one that ran beside it all along."""
    if exchange.index != NONE and exchange.terminated and not flow.multiplexed:
        flow.multiplexed = exchange.began_shared = True
        flow.requests.in_flight, flow.requests.ended_at = 2, 0


@kernel
def _take_back(engine: Engine, flow: Flow, size: int) -> None:
    """An answer to nothing shows that the client's last "control frame" was a very small request."""
    tls = flow.tls
    if flow.first_open != NONE or size <= _PING:
        return
    if tls.orphaned:
        tls.ignored_size = 0  # in an answer that began before the capture, it was a control frame after all
        return
    asked = tls.ignored_size > _EMPTY and tls.ignored_time > flow.asked
    tls.orphaned = flow.asked == 0
    if asked and not flow.multiplexed and engine.stamp - tls.ignored_time < SECOND:
        exchange = turns.begin_turn(engine, flow, tls.ignored_time, tls.ignored_position)
        exchange.request_end, exchange.request_pieces = tls.ignored_time, 1
        exchange.request_bytes = exchange.request_payload_bytes = tls.ignored_size
        exchange.first_request_piece = exchange.last_request_piece = tls.ignored_size
        tls.orphaned = False
    tls.ignored_size = 0
