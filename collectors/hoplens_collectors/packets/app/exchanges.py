"""A connection's open exchanges: a list in order of their start, and an index by id.

Where there is no exchange, decoders get row 0, which is never reported. So they need not check.
"""

from hoplens_collectors.packets.app.pattern import conclude_pattern
from hoplens_collectors.packets.app.signals import lacks_closing
from hoplens_collectors.packets.jit.octets import Bytes, bytes_of, fold, zero
from hoplens_collectors.packets.jit.pools import NONE, first_with, insert, remove, take, unindex
from hoplens_collectors.packets.state.engine import Engine, emit, set_address
from hoplens_collectors.packets.state.exchange import (
    CLIENT_LEFT,
    COMPLETE,
    LOST,
    MULTIPLEXED,
    PROBE,
    QUIET,
    READ,
    SERVER_CLOSED,
    TRUNCATED,
    UNKNOWN,
    WRITE,
    WRITES,
    Ends,
    Exchange,
    exchange_at,
    start_at,
)
from hoplens_collectors.packets.state.fabric import burst_at
from hoplens_collectors.packets.state.flow import CLIENT, DYNAMO_ANSWER, PLAIN, SERVER, STORAGE, Flow, flow_at
from hoplens_collectors.packets.transport.round_trips import estimate, restart
from hoplens_schemas.clock import MICROSECOND, MILLISECOND, SECOND
from hoplens_schemas.jit import inlined, kernel

MAX_OPEN = 4096
# Round-trip samples this fresh still count as being from around the time of a request.
_FRESH_NS = 2 * SECOND
_RESENT_MARKS = 64
_MAX_INT32 = (1 << 31) - 1


@kernel
def _id_hash(engine: Engine, flow_index: int, id: int) -> int:
    return fold(flow_index ^ engine.key[0], id ^ engine.key[1])


@kernel
def _set_ends(ends: Ends, flow: Flow) -> None:
    set_address(ends.client, flow.sides[CLIENT].address)
    set_address(ends.server, flow.sides[SERVER].address)
    ends.client_port, ends.server_port = flow.sides[CLIENT].port, flow.sides[SERVER].port


@kernel
def open_exchange(engine: Engine, flow: Flow, start: int, position: int, id: int) -> Exchange:
    """`position` is that of the request's first byte. It serves as the id where responses name none."""
    if flow.open_count >= MAX_OPEN:
        engine.counts.overflows += 1
        finish(engine, flow, exchange_at(engine.exchanges, flow.first_open), LOST)
    index = take(engine.exchanges)
    exchange = exchange_at(engine.exchanges, index)
    if index == NONE:
        engine.counts.overflows += 1
        return exchange
    insert(engine.exchange_buckets, engine.exchanges, index, _id_hash(engine, flow.index, id))
    _restart_round_trips(flow, start)
    exchange.id = id
    _link(engine, flow, exchange)
    _set_ends(exchange.ends, flow)
    set_address(exchange.forwarded, flow.forwarded)
    exchange.protocol, exchange.outstanding, exchange.seq = (
        flow.protocol,
        flow.open_count,
        position & 0xFFFFFFFF,
    )
    exchange.start, exchange.request_end = start, max(start, engine.stamp)
    exchange.retransmits, exchange.blind = flow.retransmits, engine.in_gap
    exchange.status = exchange.grpc_status = exchange.prompt_tokens = exchange.output_tokens = UNKNOWN
    exchange.failed = exchange.content_length = UNKNOWN
    note_burst(engine, flow)
    if not flow.tls.suspected:
        announce(engine, flow, exchange)
    return exchange


@kernel
def _link(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    exchange.flow, exchange.previous, exchange.following = flow.index, flow.last_open, NONE
    if flow.last_open == NONE:
        flow.first_open = exchange.index
    else:
        exchange_at(engine.exchanges, flow.last_open).following = exchange.index
    flow.last_open = exchange.index
    flow.open_count += 1


@kernel
def report_no_connection(engine: Engine, flow: Flow, ending: int) -> None:
    """Report a connection that was refused or never answered, as a request without bytes."""
    row = exchange_at(engine.exchanges, NONE)
    zero(bytes_of(row))
    _set_ends(row.ends, flow)
    row.protocol, row.ending, row.seq = PLAIN, ending, (flow.sides[CLIENT].initial_seq + 1) & 0xFFFFFFFF
    row.start = row.request_end = flow.asked = flow.start
    row.end, row.reported, row.retransmits = flow.last, engine.now, flow.retransmits
    row.status = row.grpc_status = row.prompt_tokens = row.output_tokens = UNKNOWN
    emit(engine, engine.request_rows, bytes_of(row))


@kernel
def announce(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    """Report a request's start."""
    flow.tls.suspected = False
    if flow.purpose != STORAGE:
        row = start_at(engine.start_rows, emit(engine, engine.start_rows, Bytes(0, 0)))
        _set_ends(row.ends, flow)
        row.start, row.reported = exchange.start, engine.now


@kernel
def discard(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    """Free a connection's first exchange, which was not announced and has proved to be no request."""
    flow.tls.suspected, flow.asked = False, 0
    _free(engine, flow, exchange)


@kernel
def _restart_round_trips(flow: Flow, start: int) -> None:
    """A first request keeps the handshake's samples, and overlapping requests share theirs."""
    alone = flow.open_count == 0 and flow.asked != 0
    if alone or start - max(flow.asked, flow.start) > _FRESH_NS:
        restart(flow.sides[CLIENT].round_trip)
        restart(flow.sides[SERVER].round_trip)
        flow.asked = start
    elif flow.asked == 0:
        flow.asked = start


@kernel
def find_exchange(engine: Engine, flow: Flow, id: int) -> Exchange:
    exchange = exchange_at(
        engine.exchanges, first_with(engine.exchange_buckets, _id_hash(engine, flow.index, id))
    )
    while exchange.index != NONE and (exchange.flow != flow.index or exchange.id != id):
        exchange = exchange_at(engine.exchanges, exchange.chain)
    return exchange


@kernel
def rename(engine: Engine, flow_index: int, exchange: Exchange, id: int) -> None:
    """With NONE for its flow, `take_over` can find it from any other."""
    if exchange.index != NONE:
        unindex(engine.exchange_buckets, engine.exchanges, exchange.index)
        insert(engine.exchange_buckets, engine.exchanges, exchange.index, _id_hash(engine, flow_index, id))
        exchange.id = id


@kernel
def take_over(engine: Engine, flow: Flow, id: int) -> Exchange:
    """Move an exchange to the connection on which its answer comes."""
    exchange = exchange_at(engine.exchanges, first_with(engine.exchange_buckets, _id_hash(engine, NONE, id)))
    while exchange.index != NONE and exchange.id != id:
        exchange = exchange_at(engine.exchanges, exchange.chain)
    if exchange.index != NONE:
        _unlink(engine, flow_at(engine.flows, exchange.flow), exchange)
        _link(engine, flow, exchange)
        rename(engine, flow.index, exchange, id)
        exchange.handed_over, exchange.retransmits, exchange.resent = False, flow.retransmits, 0
    return exchange


@kernel
def add_request_bytes(engine: Engine, exchange: Exchange, count: int, payload: int) -> None:
    """`payload` is what is left of them without TLS."""
    exchange.request_bytes += count
    exchange.request_payload_bytes += payload
    # A server may answer before the upload has ended. The wait is then counted from where it stood.
    if exchange.first_content == 0:
        exchange.request_end = max(exchange.request_end, engine.stamp)


@inlined
def add_response_bytes(engine: Engine, flow: Flow, exchange: Exchange, count: int, payload: int) -> None:
    if exchange.index == NONE:
        engine.counts.unpaired_bytes += count
    if exchange.first_byte == 0:
        exchange.first_byte, exchange.response_position = (
            engine.stamp,
            flow.sides[SERVER].reader.unit_position,
        )
    if engine.in_gap and exchange.response_bytes == 0:
        exchange.first_byte_missed = True
    if exchange.written < WRITES and (exchange.written == 0 or engine.stamp - exchange.end >= MILLISECOND):
        exchange.writes[exchange.written] = min(
            max(engine.stamp - exchange.start, 0) // MICROSECOND, _MAX_INT32
        )
        exchange.written += 1
    exchange.response_bytes += count
    exchange.response_payload_bytes += payload
    exchange.end = max(exchange.end, engine.stamp)


@kernel
def add_bytes(engine: Engine, flow: Flow, direction: int, exchange: Exchange, count: int) -> None:
    if direction == CLIENT:
        add_request_bytes(engine, exchange, count, count)
    else:
        add_response_bytes(engine, flow, exchange, count, count)


@kernel
def note_burst(engine: Engine, flow: Flow) -> None:
    exchange = exchange_at(engine.exchanges, flow.last_open)
    if (
        engine.burst != NONE
        and exchange.index != NONE
        and exchange.microburst == 0
        and flow.purpose != STORAGE
    ):
        burst = burst_at(engine.bursts, engine.burst)
        exchange.microburst = burst.start
        burst.requests += 1


@kernel
def note_resent(engine: Engine, flow: Flow, direction: int, position: int) -> None:
    exchange = exchange_at(engine.exchanges, flow.last_open)
    for _ in range(min(flow.open_count, _RESENT_MARKS)):
        if direction == SERVER:
            exchange.resent = min(exchange.resent, position) if exchange.resent else position
        elif exchange.first_content == 0 and exchange.logged <= 1:
            exchange.resent = 1
        exchange = exchange_at(engine.exchanges, exchange.previous)


@kernel
def finish(engine: Engine, flow: Flow, exchange: Exchange, ending: int) -> None:
    """Report an exchange and free it."""
    if exchange.index == NONE:
        return
    if flow.tls.suspected:
        announce(engine, flow, exchange)
    exchange.ending, exchange.reported = _true_ending(flow, exchange, ending), engine.now
    exchange.end = max(exchange.end, exchange.request_end)
    exchange.retransmits = flow.retransmits - exchange.retransmits
    if flow.purpose == STORAGE:
        _conclude_operation(exchange)
        emit(engine, engine.operation_rows, bytes_of(exchange))
    else:
        _conclude_request(engine, flow, exchange)
        emit(engine, engine.request_rows, bytes_of(exchange))
    _free(engine, flow, exchange)


@kernel
def _true_ending(flow: Flow, exchange: Exchange, ending: int) -> int:
    if not flow.sides[SERVER].seen:
        return LOST  # the tap sees one direction
    if flow.protocol == DYNAMO_ANSWER and ending in (CLIENT_LEFT, SERVER_CLOSED):
        return CLIENT_LEFT if ending == SERVER_CLOSED else SERVER_CLOSED  # the worker opened it
    return TRUNCATED if ending == COMPLETE and lacks_closing(exchange) else ending


@kernel
def _conclude_operation(exchange: Exchange) -> None:
    exchange.inferred |= exchange.by_turns
    if exchange.by_turns:
        exchange.moved = max(exchange.request_bytes, exchange.response_bytes)
        if exchange.method == 0 and exchange.operation == 0:
            exchange.operation = READ if exchange.response_bytes > exchange.request_bytes else WRITE


@kernel
def _conclude_request(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    # Segments from the server time the way to the client, and the other way round.
    server = CLIENT if flow.protocol == DYNAMO_ANSWER else SERVER
    to_client = flow.sides[server].round_trip
    exchange.client_rtt, exchange.server_rtt = (
        estimate(to_client),
        estimate(flow.sides[1 - server].round_trip),
    )
    exchange.client_rtt_carried = exchange.client_rtt != 0 and (
        to_client.samples == 0 or exchange.client_rtt < to_client.recent
    )
    conclude_pattern(engine, flow, exchange)
    exchange.kind = PROBE if flow.tls.prober else exchange.kind
    if exchange.scan.cache_apart and exchange.prompt_tokens >= 0:
        exchange.prompt_tokens += exchange.cache_written + exchange.cache_read
    exchange.disturbed = 0 < exchange.resent < exchange.response_position + exchange.content_offset
    if exchange.blind or 0 < exchange.lost_offset <= exchange.content_offset:
        exchange.first_byte = exchange.first_content = exchange.last_content = 0
    if exchange.first_byte_missed:
        exchange.first_byte = 0
    if flow.multiplexed and exchange.ending in (COMPLETE, QUIET):
        exchange.ending = MULTIPLEXED


@kernel
def _free(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    _unlink(engine, flow, exchange)
    remove(engine.exchange_buckets, engine.exchanges, exchange.index)


@kernel
def _unlink(engine: Engine, flow: Flow, exchange: Exchange) -> None:
    if exchange.previous == NONE:
        flow.first_open = exchange.following
    else:
        exchange_at(engine.exchanges, exchange.previous).following = exchange.following
    if exchange.following == NONE:
        flow.last_open = exchange.previous
    else:
        exchange_at(engine.exchanges, exchange.following).previous = exchange.previous
    flow.open_count -= 1
    for direction in (CLIENT, SERVER):
        if flow.sides[direction].reader.exchange == exchange.index:
            flow.sides[direction].reader.exchange = NONE
