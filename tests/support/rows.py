"""Collector rows for tests of the stages."""

from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.exchanges import EXCHANGES, REQUEST_STARTS
from hoplens_schemas.records.storage_ops import STORAGE_EXCHANGES

T0 = 1_800_000_000 * SECOND
NODE, STORE = "10.0.2.5", "10.0.3.7"


def at(ms):
    return T0 + round(ms * MILLISECOND)


def exchange(tap, start, wait=300, *, upload=1, stream=500, port=40000, seq=1000, **changes):
    """A streamed answer as one tap saw it. Times are milliseconds after T0."""
    first = start + upload + wait
    return {
        "time": at(first + stream),
        "tap": tap,
        "role": tap,
        "client_ip": "10.0.1.9",
        "client_port": port,
        "server_ip": NODE,
        "server_port": 8000,
        "seq": seq,
        "start": at(start),
        "request_end": at(start + upload),
        "first_byte": at(first),
        "first_content": at(first),
        "content_offset": 400,
        "last_content": at(first + stream),
        "end": at(first + stream),
        "protocol": "http1",
        "kind": "stream",
        "ending": "complete",
        "request_bytes": 500,
        "response_bytes": 5000,
        "chunks": 20,
        "chunk_times_us": [],
        "retransmits": 0,
        "client_rtt_ms": 10.0,
        "client_rtt_carried": False,
        "inferred": False,
        "disturbed": False,
    } | changes


def read(tap, start, latency, *, port=50000, seq=7, **changes):
    return {
        "start": at(start),
        "end": at(start + latency),
        "time": at(start + latency),
        "tap": tap,
        "role": tap,
        "client_ip": NODE,
        "client_port": port,
        "server_ip": STORE,
        "server_port": 9000,
        "seq": seq,
        "protocol": "http",
        "operation": "read",
        "bytes": 100_000,
        "latency_ms": latency,
        "outstanding": 1,
        "inferred": False,
    } | changes


def batches(exchanges=(), reads=()):
    """What a collector sends for these, the start of each request included."""
    starts = [
        {name: e[name] for name in REQUEST_STARTS.arrow.names} | {"time": e["start"]} for e in exchanges
    ]
    rows = {EXCHANGES: exchanges, REQUEST_STARTS: starts, STORAGE_EXCHANGES: reads}
    return [Batch(record, record.from_rows(some)) for record, some in rows.items() if some]
