"""Tells a connection's protocol, and which side is its client, from its bytes."""

from hoplens_collectors.packets.app import dynamo, http1, http2, tls
from hoplens_collectors.packets.app.purpose import assign_purpose
from hoplens_collectors.packets.app.reading import leading_word
from hoplens_collectors.packets.jit.octets import Bytes, be32, be64, bytes_of, copy, part, u8, word
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.flow import (
    CLIENT,
    DYNAMO_ANSWER,
    DYNAMO_REQUESTS,
    HTTP1,
    HTTP2,
    NATS,
    NFS,
    NVME,
    PLAIN,
    POSTGRES,
    REDIS,
    SERVER,
    TLS,
    ZEROMQ,
    Flow,
    flow_at,
)
from hoplens_collectors.packets.storage import nfs, nvme, redis
from hoplens_schemas.jit import kernel

_CLIENT_HELLO, _SERVER_HELLO = 1, 2
_NATS_GREETING = word(b"INFO {")
_ZEROMQ_FIRST, _ZEROMQ_TENTH = 0xFF, 0x7F
# What follows the length of PostgreSQL's first message: version 3.0, or the wish for TLS or GSSAPI.
_POSTGRES_STARTS = (0x30000, 80877103, 80877104)


@kernel
def _client_protocol(data: Bytes) -> int:
    """The protocol whose clients alone say this."""
    if http1.is_request(data):
        return HTTP1
    if data.size >= 8 and be64(data, 0) == http2.PREFACE:
        return HTTP2
    if nvme.is_pdu(data, CLIENT):
        return NVME
    if dynamo.is_request(data):
        return DYNAMO_REQUESTS
    return NFS if nfs.is_call(data) else PLAIN


@kernel
def _internal_protocol(data: Bytes, span: int) -> int:
    """What engines and gateways speak among themselves, and no client of a model does."""
    if dynamo.is_message(data, span):
        return DYNAMO_ANSWER
    if data.size >= 10 and be32(data, 0) == _ZEROMQ_FIRST << 24 and u8(data, 9) == _ZEROMQ_TENTH:
        return ZEROMQ
    if data.size >= 8 and be32(data, 0) == span and be32(data, 4) in _POSTGRES_STARTS:
        return POSTGRES
    return NATS if leading_word(part(data, 0, 6)) == _NATS_GREETING else PLAIN


@kernel
def recognise(direction: int, data: Bytes, span: int) -> int:
    if tls.is_record_header(data):
        return TLS
    internal = _internal_protocol(data, span)
    if internal != PLAIN:
        return internal
    if http2.is_frames(data, span) or (direction == SERVER and http2.is_greeting(data)):
        return HTTP2
    if direction == SERVER:
        return HTTP1 if http1.is_response(data) else PLAIN
    return REDIS if redis.is_command(data) else _client_protocol(data)


@kernel
def orient(engine: Engine, flow: Flow, direction: int, data: Bytes) -> None:
    """Correct the guess at a connection's client, if its first payload shows better."""
    flow.oriented = True
    hello = (
        u8(data, 5) if tls.is_record_header(data) and u8(data, 0) == tls.HANDSHAKE and data.size > 5 else 0
    )
    from_client = hello == _CLIENT_HELLO or _client_protocol(data) != PLAIN
    from_server = hello == _SERVER_HELLO or http1.is_response(data)
    if from_client if direction == SERVER else from_server:
        spare = bytes_of(flow_at(engine.flows, 0).sides[CLIENT])
        copy(spare, bytes_of(flow.sides[CLIENT]))
        copy(bytes_of(flow.sides[CLIENT]), bytes_of(flow.sides[SERVER]))
        copy(bytes_of(flow.sides[SERVER]), spare)
        assign_purpose(engine, flow)
