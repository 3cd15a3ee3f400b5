"""TLS without keys: finds the records, and tells requests and answers from handshake and control traffic."""

from hoplens_collectors.packets.app import tls_http2, tls_streams, turns
from hoplens_collectors.packets.app.exchanges import add_response_bytes
from hoplens_collectors.packets.app.habits import habits_of, learn_headers
from hoplens_collectors.packets.app.pieces import KEEP_ALIVE_BYTES, MOST_HEADER_BYTES
from hoplens_collectors.packets.app.reading import begin_unit, contains, lose_place, resume
from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, part, u8, word
from hoplens_collectors.packets.jit.pools import NONE
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_collectors.packets.state.flow import ADRIFT, AT_START, CLIENT, SERVER, TLS_HTTP2, Flow, Reader
from hoplens_collectors.packets.wire.headers import seq_diff
from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.jit import inlined, kernel

CHANGE_CIPHER, ALERT, HANDSHAKE, DATA, HEARTBEAT = range(20, 25)
HEADER_BYTES = 5
_MAX_RECORD = 16384 + 2048
_IN_RECORD = 1

# The phases of a connection. One that was joined mid-stream starts in the first.
_ESTABLISHED, _HELLO, _AWAITING_FINISHED, _AUTHENTICATING = range(4)

_TLS13_OVERHEAD = 17
TLS12_GCM_OVERHEAD = 24
_TLS12_FINISHED, _MAX_TLS12_FINISHED_RECORD = 16, 112
_TLS13_FINISHED = (36, 52)
_END_OF_EARLY_DATA = 4
_CLIENT_HELLO = 1
# An alert or a key update. No HTTP/1.1 request is this short.
_MAX_CONTROL = 5
_ALERT_BYTES = 2
_LAST_CHUNK = len(b"0\r\n\r\n")
_CONTINUE = len(b"HTTP/1.1 100 Continue\r\n\r\n")
_ALPN_HTTP2, _ALPN_HTTP2_BYTES = word(b"\x02h2"), 3
_ALPN_PROBE = word(b"hoplens-probe"[-8:])
_LEAST_TICKET = 48
_TICKET_PAIR_NS = 5 * MILLISECOND


@kernel
def is_record_header(data: Bytes) -> bool:
    if data.size < HEADER_BYTES:
        return False
    return (
        CHANGE_CIPHER <= u8(data, 0) <= HEARTBEAT
        and 0x0300 <= be16(data, 1) <= 0x0304
        and be16(data, 3) <= _MAX_RECORD
    )


@inlined
def whole_record(engine: Engine, flow: Flow, data: Bytes, span: int) -> bool:
    """Take a server's segment if it is exactly one record of application data."""
    side, length = flow.sides[SERVER], span - HEADER_BYTES
    reader = side.reader
    if reader.phase != AT_START or reader.have != 0 or data.size < HEADER_BYTES or length > _MAX_RECORD:
        return False
    if be16(data, 0) != DATA << 8 | 3 or be16(data, 3) != length:
        return False
    begin_unit(engine, side)
    reader.word = DATA
    _record(engine, flow, SERVER, DATA, length)
    return True


@kernel
def step(engine: Engine, flow: Flow, direction: int, data: Bytes, span: int) -> int:
    side = flow.sides[direction]
    reader = side.reader
    if reader.phase == ADRIFT:
        resume(engine, reader, is_record_header(data))
    used = 0
    if reader.phase == AT_START:
        begin_unit(engine, side)
        used = _read_header(engine, reader, data, span)
    if reader.phase == ADRIFT:
        begin_unit(engine, side)
        _unframed(engine, flow, direction, span)
        return span
    if reader.phase == _IN_RECORD:
        count = min(reader.remaining, span - used)
        if direction == CLIENT and reader.word == HANDSHAKE:
            _read_handshake(flow, reader, data, used, count)
        reader.remaining -= count
        used += count
        if reader.remaining == 0:
            reader.phase = AT_START
            _record(engine, flow, direction, reader.word, reader.unit_size)
    return used


@kernel
def _unframed(engine: Engine, flow: Flow, direction: int, span: int) -> None:
    """Without its header, the rest of a segment stands for one record."""
    tls, last_kind = flow.tls, flow.sides[direction].reader.word
    if tls.phase in (_ESTABLISHED, _AUTHENTICATING):
        in_handshake = last_kind in (CHANGE_CIPHER, HANDSHAKE) or tls.phase == _AUTHENTICATING
        if engine.at_boundary or not in_handshake:
            _record(engine, flow, direction, DATA, max(span - HEADER_BYTES, 0))
    elif engine.in_gap and direction == SERVER:
        tls.phase = _AWAITING_FINISHED
    elif engine.in_gap and tls.phase == _AWAITING_FINISHED:
        # The tap missed the client's last flight.
        tls.phase, tls.tickets_due = _ESTABLISHED, True


@kernel
def _read_header(engine: Engine, reader: Reader, data: Bytes, span: int) -> int:
    count = min(HEADER_BYTES - reader.have, span)
    if data.size < count:
        lose_place(engine, reader)
        return 0
    header = reader.word if reader.have else 0
    if count == HEADER_BYTES:
        header = u8(data, 0) << 32 | be32(data, 1)
    else:
        for at in range(count):
            header = header << 8 | u8(data, at)
    reader.have += count
    reader.word = header
    if reader.have == HEADER_BYTES:
        reader.have, reader.phase = 0, _IN_RECORD
        reader.word, reader.unit_size = header >> 32, header & 0xFFFF
        reader.remaining = reader.unit_size
        if (
            not CHANGE_CIPHER <= reader.word <= HEARTBEAT
            or header >> 24 & 0xFF != 3
            or reader.unit_size > _MAX_RECORD
        ):
            lose_place(engine, reader)
    return count


@kernel
def _read_handshake(flow: Flow, reader: Reader, data: Bytes, at: int, count: int) -> None:
    """Follow the client's clear handshake messages: what its hello offers, and whether it does TLS 1.2."""
    tls = flow.tls
    encrypted = tls.changed_cipher and reader.unit_size <= _MAX_TLS12_FINISHED_RECORD
    if reader.remaining == reader.unit_size and count > 0 and at < data.size and not encrypted:
        if u8(data, at) == _CLIENT_HELLO and not tls.spoke:
            tls.phase, tls.no_http2, tls.hello_seen = _HELLO, True, True
        elif tls.phase != _ESTABLISHED:
            # Only TLS 1.2 sends more in clear. Its Finished may be beyond the snap length.
            tls.phase, tls.overhead = _ESTABLISHED, TLS12_GCM_OVERHEAD
    if tls.phase == _HELLO and not encrypted:
        tls.no_http2 &= data.size >= at + count
        hello = part(data, at, at + count)
        tls.no_http2 &= not contains(hello, _ALPN_HTTP2, _ALPN_HTTP2_BYTES)
        tls.prober |= contains(hello, _ALPN_PROBE, 8)


@inlined
def _record(engine: Engine, flow: Flow, direction: int, kind: int, length: int) -> None:
    tls = flow.tls
    if kind == DATA:
        size = length - (tls.overhead if tls.overhead else _TLS13_OVERHEAD)
        if tls.closer == direction + 1:
            tls.closer = 0
        if size == _ALERT_BYTES and tls.closer == 0:
            tls.closer = direction + 1
        if direction == CLIENT:
            _client_data(engine, flow, length + HEADER_BYTES, size)
        elif tls.phase in (_ESTABLISHED, _AUTHENTICATING):
            _server_data(engine, flow, length + HEADER_BYTES, size)
    elif kind == ALERT and tls.closer == 0:
        tls.closer = direction + 1
    elif direction == CLIENT and kind == CHANGE_CIPHER:
        tls.changed_cipher = True
    elif (
        direction == CLIENT
        and kind == HANDSHAKE
        and tls.changed_cipher
        and length <= _MAX_TLS12_FINISHED_RECORD
    ):
        # TLS 1.2's Finished has a known size, so it shows what the cipher adds. A block cipher also pads.
        tls.phase, tls.overhead = _ESTABLISHED, length - _TLS12_FINISHED if length <= 40 else length - 24
    elif direction == SERVER and kind == HANDSHAKE and (tls.phase == _HELLO or _missed_hello(flow)):
        tls.phase, tls.hello_seen = _AWAITING_FINISHED, True


@kernel
def _missed_hello(flow: Flow) -> bool:
    """Whether a handshake record from the server is the first sign of a handshake."""
    return not (flow.tls.hello_seen or flow.tls.changed_cipher or flow.tls.spoke)


@kernel
def _client_data(engine: Engine, flow: Flow, wire_size: int, size: int) -> None:
    tls, exchange = flow.tls, turns.current(engine, flow)
    # Before the server's hello, it is early data: a request like any other.
    if tls.phase == _AWAITING_FINISHED or (tls.phase == _HELLO and not flow.sides[SERVER].seen):
        if size != _END_OF_EARLY_DATA and not (exchange.index != NONE and size not in _TLS13_FINISHED):
            tls.phase, tls.tickets_due = _ESTABLISHED if size in _TLS13_FINISHED else _AUTHENTICATING, True
            tls.ignored_time, tls.ignored_size = engine.stamp, 0
        return
    if tls.phase == _AUTHENTICATING:
        # A certificate is followed by its proof and then Finished, unless one record held them all.
        if size in _TLS13_FINISHED or _proof_follows(engine, flow, size):
            tls.phase = _ESTABLISHED if size in _TLS13_FINISHED else _AUTHENTICATING
            return
        tls.phase = _ESTABLISHED
    if tls_http2.client_control(engine, flow, size):
        return
    if size <= _MAX_CONTROL and (exchange.index == NONE or exchange.first_byte != 0 or size < _LAST_CHUNK):
        return
    anew = turns.was_answered(flow, exchange) and not _may_be_ticket(engine, flow, exchange)
    if flow.protocol == TLS_HTTP2:
        anew = tls_streams.begins_request(engine, flow, exchange, size)
    tls.orphaned = False
    turns.request_piece(engine, flow, wire_size, size, anew)


@kernel
def _proof_follows(engine: Engine, flow: Flow, size: int) -> bool:
    """Whether this is a CertificateVerify: the size of an ECDSA, Ed25519 or RSA signature, sent at once."""
    signature = size - 8
    usual = 64 <= signature <= 72 or 101 <= signature <= 104 or signature in (256, 384, 512)
    return usual and not engine.at_boundary


@kernel
def _may_be_ticket(engine: Engine, flow: Flow, exchange: Exchange) -> bool:
    """Whether the one record that seems to answer a first request came while it was still being written."""
    return (
        flow.tls.tickets_due
        and exchange.logged == 1
        and engine.stamp - exchange.request_end < _TICKET_PAIR_NS
    )


@kernel
def _is_ticket(engine: Engine, flow: Flow, exchange: Exchange, size: int) -> bool:
    """Servers send session tickets right after the handshake, mostly two of one size."""
    tls = flow.tls
    if size < _LEAST_TICKET:
        return False
    # A segment that does not acknowledge the request cannot answer it.
    unasked = exchange.index == NONE or seq_diff(flow.sides[CLIENT].acked, exchange.seq) <= 0
    habits = habits_of(engine, flow)
    if size == tls.ticket_size or (tls.ticket_size == 0 and (unasked or size == habits.ticket_size)):
        tls.tickets_due, tls.ticket_size, habits.ticket_size = size != tls.ticket_size, size, size
        return True
    if (
        exchange.logged == 1
        and exchange.log[0].size == size
        and engine.stamp - exchange.end < _TICKET_PAIR_NS
    ):
        turns.forget_response(exchange)
        tls.tickets_due = False
        return True
    first_records = exchange.logged == 0 or (exchange.logged == 1 and flow.protocol == TLS_HTTP2)
    tls.tickets_due = first_records and tls.ticket_size == 0
    return False


@kernel
def _answer_went_on(engine: Engine, flow: Flow) -> None:
    """What was taken for a whole answer was only its headers. Without this, it would be so every time."""
    requests = flow.requests
    if 0 < requests.lone_answer <= MOST_HEADER_BYTES:
        learn_headers(habits_of(engine, flow), requests.lone_answer, True)
    requests.lone_answer = 0


@inlined
def _server_data(engine: Engine, flow: Flow, wire_size: int, size: int) -> None:
    if flow.tls.tickets_due and _is_ticket(engine, flow, turns.current(engine, flow), size):
        return
    if tls_http2.server_control(engine, flow, wire_size, size):
        return
    exchange = turns.current(engine, flow)
    if exchange.index == NONE and size > KEEP_ALIVE_BYTES and not flow.tls.orphaned:
        _answer_went_on(engine, flow)
    if size == _LAST_CHUNK and exchange.logged > 0:
        add_response_bytes(engine, flow, exchange, wire_size, size)
        exchange.terminated = True
    elif size > _MAX_CONTROL and not (size == _CONTINUE and exchange.first_byte == 0):
        turns.response_piece(engine, flow, wire_size, size)
