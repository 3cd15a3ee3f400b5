"""Knows a TLS handshake where the snap length leaves less than a record's header of each segment.

A connection's first turn is held as suspect until the client speaks again. It was a handshake if the client's
second flight begins as one does or, where nothing of it was captured, has the size of one.
"""

from hoplens_collectors.packets.app import tls, turns
from hoplens_collectors.packets.app.exchanges import announce, discard
from hoplens_collectors.packets.jit.octets import Bytes, u8
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.flow import ADRIFT, CLIENT, INFERENCE, SERVER, TLS, Flow
from hoplens_schemas.jit import kernel

_LEAST_HELLO = 100
# Finished for SHA-256 and SHA-384, each with and without the ChangeCipherSpec before it.
_TLS13_FLIGHTS = (64, 80, 58, 74)
# ChangeCipherSpec and Finished under AES-GCM: alone, and after a key exchange on X25519, P-256, P-384 or RSA.
_TLS12_GCM_FLIGHTS = (51, 93, 126, 158, 318)
_TLS12_CHACHA_FLIGHTS = (43, 85, 118, 150)
_CHACHA_OVERHEAD = 16
# A HelloRetryRequest, with and without a ChangeCipherSpec after it.
_RETRIES = (99, 93)


@kernel
def may_be_hello(flow: Flow, data: Bytes, span: int) -> bool:
    """Whether a client's first segment may hold one."""
    if data.size >= tls.HEADER_BYTES or span < _LEAST_HELLO or not flow.sides[CLIENT].sent_syn:
        return False
    # A store's commands are small, so sizes alone say too little there.
    return u8(data, 0) == tls.HANDSHAKE if data.size else flow.purpose == INFERENCE


@kernel
def second_flight(engine: Engine, flow: Flow, data: Bytes, span: int) -> int:
    """How many of the client's bytes end a handshake. With 0 they are a request's, or more of the hello."""
    exchange = turns.current(engine, flow)
    if exchange.index == NONE or not turns.was_answered(flow, exchange):
        return 0
    if exchange.response_bytes in _RETRIES and span >= _LEAST_HELLO:
        turns.forget_response(exchange)
        return 0
    first = u8(data, 0) if data.size else 0
    if data.size:
        is_flight = first in (tls.CHANGE_CIPHER, tls.HANDSHAKE, tls.DATA)
    else:
        is_flight = span in _TLS13_FLIGHTS or span in _TLS12_GCM_FLIGHTS or span in _TLS12_CHACHA_FLIGHTS
    if not is_flight:
        announce(engine, flow, exchange)
        return 0
    discard(engine, flow, exchange)
    flow.protocol, flow.tls.hello_seen = TLS, True
    flow.sides[CLIENT].reader.phase = flow.sides[SERVER].reader.phase = ADRIFT
    if span in _TLS12_CHACHA_FLIGHTS:
        flow.tls.overhead = _CHACHA_OVERHEAD
    elif span in _TLS12_GCM_FLIGHTS or first == tls.HANDSHAKE:
        flow.tls.overhead = tls.TLS12_GCM_OVERHEAD
    else:
        flow.tls.tickets_due = True
        # Some clients write their first request together with Finished.
        return span if span in _TLS13_FLIGHTS else min(span, _TLS13_FLIGHTS[0])
    return span
