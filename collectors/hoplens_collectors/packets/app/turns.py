"""Requests and responses told apart only by who spoke last. It serves wherever framing cannot be read."""

from hoplens_collectors.packets.app.exchanges import (
    add_request_bytes,
    add_response_bytes,
    finish,
    open_exchange,
)
from hoplens_collectors.packets.app.pattern import may_be_headers_only, note_piece
from hoplens_collectors.packets.app.reading import begin_unit
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import COMPLETE, LOST, Exchange, exchange_at
from hoplens_collectors.packets.state.flow import CLIENT, HTTP1, SERVER, TLS, TLS_HTTP2, Flow
from hoplens_schemas.jit import inlined, kernel


@kernel
def current(engine: Engine, flow: Flow) -> Exchange:
    return exchange_at(engine.exchanges, flow.last_open)


@kernel
def was_answered(flow: Flow, exchange: Exchange) -> bool:
    """Whether the client, speaking now, had received any of the response."""
    server = flow.sides[SERVER]
    return exchange.first_byte != 0 and (not server.synced or server.acked > exchange.response_position)


@kernel
def end_turn(engine: Engine, flow: Flow) -> None:
    """The client has moved on, so what it had asked for is over."""
    while flow.first_open != NONE:
        end_unframed(engine, flow, exchange_at(engine.exchanges, flow.first_open))


@kernel
def end_unframed(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    flow.tls.tickets_due = False
    if exchange.request_pieces > 1 and exchange.logged > 0 and may_be_headers_only(engine, flow, exchange):
        flow.requests.small_answer = exchange.response_bytes
    seen = exchange.by_turns and exchange.response_bytes > exchange.lost_offset
    finish(engine, flow, exchange, COMPLETE if seen or exchange.terminated or flow.multiplexed else LOST)


@kernel
def forget_response(exchange: Exchange) -> None:
    """What seemed to be its response was something else."""
    exchange.logged = exchange.pieces = exchange.response_bytes = exchange.first_byte = exchange.end = 0
    exchange.lost_offset = exchange.written = exchange.response_payload_bytes = 0
    exchange.first_byte_missed = False


@kernel
def fall_back(exchange: Exchange) -> None:
    exchange.by_turns = exchange.inferred = True
    exchange.with_headers = (
        exchange.protocol in (HTTP1, TLS, TLS_HTTP2) and exchange.logged + exchange.chunks == 0
    )


@kernel
def begin_turn(engine: Engine, flow: Flow, start: int, position: int) -> Exchange:
    end_turn(engine, flow)
    exchange = open_exchange(engine, flow, start, position, position)
    fall_back(exchange)
    exchange.began_shared = flow.multiplexed
    return exchange


@kernel
def request_piece(engine: Engine, flow: Flow, wire_size: int, size: int, anew: bool) -> None:
    """The client's current unit has ended. It begins a request if `anew`, or if none is open."""
    exchange, reader = current(engine, flow), flow.sides[CLIENT].reader
    if anew or exchange.index == NONE:
        exchange = begin_turn(engine, flow, reader.unit_time, reader.unit_position)
    add_request_bytes(engine, exchange, wire_size, size)
    exchange.request_pieces += 1
    exchange.last_request_piece = min(size, 1 << 30)
    if exchange.request_pieces == 1:
        exchange.first_request_piece = exchange.last_request_piece


@inlined
def response_piece(engine: Engine, flow: Flow, wire_size: int, size: int) -> None:
    exchange = exchange_at(engine.exchanges, flow.first_open)
    add_response_bytes(engine, flow, exchange, wire_size, size)
    if exchange.index != NONE:
        if not exchange.by_turns:
            fall_back(exchange)
        exchange.terminated = False
        note_piece(engine, flow, exchange, size)


@kernel
def step(engine: Engine, flow: Flow, direction: int, span: int) -> int:
    """Take the rest of a segment as one piece."""
    begin_unit(engine, flow.sides[direction])
    if direction == CLIENT:
        request_piece(engine, flow, span, span, was_answered(flow, current(engine, flow)))
    else:
        response_piece(engine, flow, span, span)
    return span
