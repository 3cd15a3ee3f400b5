"""Hands a connection's bytes to the decoder of its protocol."""

from hoplens_collectors.packets.app import dynamo, http1, http2, tls, tls_cut, turns, websocket
from hoplens_collectors.packets.app.addresses import proxy_header
from hoplens_collectors.packets.app.sniff import recognise
from hoplens_collectors.packets.jit.octets import Bytes, part
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.flow import (
    ADRIFT,
    CLIENT,
    DYNAMO_ANSWER,
    DYNAMO_REQUESTS,
    HTTP1,
    HTTP2,
    NATS,
    NFS,
    NVME,
    OTHER,
    PLAIN,
    POSTGRES,
    REDIS,
    RESET,
    SERVER,
    STORAGE,
    TLS,
    TLS_HTTP2,
    UNSEEN,
    WEBSOCKET,
    ZEROMQ,
    Flow,
)
from hoplens_collectors.packets.storage import nfs, nvme, redis
from hoplens_schemas.jit import inlined, kernel


@inlined
def deliver_token(engine: Engine, flow: Flow, data: Bytes, span: int) -> bool:
    """A short cut for `deliver`: most of a server's segments are one TLS record or one chunk of a body.

    False for any other, of which nothing is then taken.
    """
    if flow.purpose == OTHER or flow.state == RESET:
        return False
    engine.stamp, engine.at_boundary = engine.packet.time, True
    if flow.protocol in (TLS, TLS_HTTP2):
        taken = tls.whole_record(engine, flow, data, span)
    else:
        taken = flow.protocol == HTTP1 and http1.whole_chunk(engine, flow, data, span)
    if taken:
        flow.sides[SERVER].delivered += span
    engine.at_boundary = False
    return taken


@kernel
def deliver(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> None:
    """Take the next `span` bytes of one direction, of which `data` were captured."""
    side = flow.sides[direction]
    end = side.delivered + span
    while side.delivered < end and flow.state != RESET:
        left = end - side.delivered
        # A decoder that takes nothing would never end. Losing a byte costs it only its place.
        side.delivered += min(
            max(_step(engine, flow, direction, part(data, span - left, span), left), 1), left
        )
        engine.at_boundary = False
    side.delivered = end


@inlined
def _step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    side = flow.sides[direction]
    if direction == CLIENT and side.sent_syn and (side.delivered - 1) & 0xFFFFFFFF == side.initial_seq:
        header = proxy_header(data, flow.forwarded)
        if header > 0:
            return header
    if flow.protocol == UNSEEN and engine.in_gap:
        return span  # it may have been a handshake as well as a request
    if flow.protocol == UNSEEN or (flow.protocol == PLAIN and flow.unsure and engine.at_boundary):
        _identify(engine, flow, direction, data, span)
    protocol = flow.protocol
    if protocol == DYNAMO_ANSWER:
        return dynamo.answer_step(engine, flow, direction, data, span)  # on a port that no site can name
    if flow.purpose == OTHER:
        return span
    if protocol in (TLS, TLS_HTTP2):
        return tls.step(engine, flow, direction, data, span)
    if protocol == HTTP1:
        return http1.step(engine, flow, direction, data, span)
    if protocol == HTTP2:
        return http2.step(engine, flow, direction, data, span)
    if protocol == WEBSOCKET:
        return websocket.step(engine, flow, direction, data, span)
    if protocol == DYNAMO_REQUESTS:
        return dynamo.request_step(engine, flow, direction, data, span)
    if protocol == NVME:
        return nvme.step(engine, flow, direction, data, span)
    if protocol == NFS:
        return nfs.step(engine, flow, direction, data, span)
    if protocol == REDIS:
        return redis.step(engine, flow, direction, data, span)
    if flow.tls.suspected and direction == CLIENT:
        used = tls_cut.second_flight(engine, flow, data, span)
        if used > 0:
            return used
    return turns.step(engine, flow, direction, span)


@kernel
def _identify(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> None:
    protocol = recognise(direction, data, span)
    if protocol == PLAIN:
        # A first segment that is too short to tell by, leaves the question open.
        flow.unsure |= flow.protocol == UNSEEN and data.size < 16
        if flow.protocol == UNSEEN and direction == CLIENT:
            flow.tls.suspected = tls_cut.may_be_hello(flow, data, span)
    elif direction == CLIENT and turns.was_answered(flow, turns.current(engine, flow)):
        turns.end_turn(engine, flow)
    if protocol in (NVME, NFS, REDIS) and engine.finds_storage and not flow.named:
        turns.end_turn(engine, flow)
        flow.purpose = STORAGE
    if protocol in (DYNAMO_REQUESTS, DYNAMO_ANSWER, ZEROMQ, NATS, POSTGRES) and flow.purpose != STORAGE:
        turns.end_turn(engine, flow)
        flow.purpose = flow.purpose if protocol == DYNAMO_REQUESTS else OTHER
    if protocol != PLAIN and flow.protocol == PLAIN:
        flow.sides[1 - direction].reader.phase = ADRIFT
        turns.current(engine, flow).protocol = protocol
    flow.protocol = protocol if flow.purpose == STORAGE or protocol not in (NVME, NFS, REDIS) else PLAIN
