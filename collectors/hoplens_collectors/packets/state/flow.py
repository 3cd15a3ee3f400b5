"""A TCP connection or UDP flow."""

from typing import Annotated, Final

from hoplens_collectors.packets.jit.pools import Entry
from hoplens_collectors.packets.jit.structs import Int8, Int32, Struct, accessor
from hoplens_collectors.packets.state.packet import Address

CLIENT: Final = 0
SERVER: Final = 1

PURPOSES: Final = ("other", "inference", "storage")
OTHER, INFERENCE, STORAGE = range(len(PURPOSES))

STATES: Final = ("open", "closed", "reset", "idle", "evicted")
OPEN, CLOSED, RESET, IDLE, FORGOTTEN = range(len(STATES))

PROTOCOLS: Final = (
    None,
    "tcp",
    "http1",
    "http2",
    "grpc",
    "tls",
    "tls-http2",
    "websocket",
    "quic",
    "nvme-tcp",
    "nfs",
    "redis",
    "rdma",
    "dynamo",
    "dynamo",
    "zeromq",
    "nats",
    "postgres",
)
(
    UNSEEN, PLAIN, HTTP1, HTTP2, GRPC, TLS, TLS_HTTP2, WEBSOCKET, QUIC, NVME, NFS, REDIS, RDMA,
    DYNAMO_REQUESTS, DYNAMO_ANSWER, ZEROMQ, NATS, POSTGRES,
) = range(len(PROTOCOLS))  # fmt: skip

AT_START: Final = 0
"""The phase of a reader that expects a message, frame or record to begin."""
ADRIFT: Final = -1
"""The phase of a reader that has lost its place."""

TIMED_SEGMENTS: Final = 4
BLOCK_BYTES: Final = 2048


class Reader(Struct):
    """Where one direction's decoder stands in its byte stream."""

    remaining: int
    """Bytes left in the current body, frame or record."""
    word: int
    """What the decoder remembers of the current unit's header."""
    unit_time: int
    unit_position: int
    """When and where the current unit began."""
    unit_size: int
    exchange: Int32
    block: Int32
    have: Int32
    """Bytes gathered so far of a header that spans segments."""
    used: Int32
    table: Int32
    """Its HPACK table."""
    phase: Int8
    whole: bool


class Timed(Struct):
    end: int
    time: int


class RoundTrip(Struct):
    """From a sender's segments passing the tap to their acknowledgements passing it. 0 means unknown."""

    waiting: Int32
    samples: Int32
    recent: int
    """The least of the `samples` since the current request began."""
    least: int
    timed: Annotated[list[Timed], TIMED_SEGMENTS]
    before: int
    """The estimate for the request before."""


class Side(Struct, whole_lines=True):
    """One sender. Positions are sequence numbers that do not wrap.

    Every packet needs the first cache line. Its payload, and an ACK of that, also need the second.
    """

    address: Address
    port: Int32
    network: Int32
    seen: bool
    synced: bool
    """Its positions are known."""
    sent_syn: bool
    sent_fin: bool
    egress: Int32
    """The row in `ports` that its last packet went to."""
    next: int
    """The position after the furthest byte seen."""
    acked: int
    delivered: int
    """The position after the last byte given to the decoder."""
    bytes: int
    held: Int32
    """The first block of its segments that wait for a hole to be filled."""
    largest: Int32
    acked_time: int
    """When `acked` first went beyond `delivered`."""
    fin: int
    round_trip: RoundTrip
    initial_seq: int
    reader: Reader
    repeats: Int32
    refills: Int32
    needless: Int32
    held_last: Int32
    held_count: Int32
    burst: Int32
    burst_start: int
    burst_from: int
    burst_to: int
    """The positions that it sent into a microburst."""


class Tls(Struct):
    """Each record needs the first eight fields, which end its flow's first cache line."""

    phase: Int8
    overhead: Int8
    """What protection adds to a record."""
    closer: Int8
    """1 more than the side whose last record was the first alert, or 0. It says who hung up first."""
    no_http2: bool
    """The client's ALPN does not offer it."""
    tickets_due: bool
    orphaned: bool
    """The server has sent data before any request was seen."""
    greeted: bool
    spoke: bool
    """The server, and the client, have sent application data."""
    changed_cipher: bool
    prober: bool
    """It offers the name by which `hoplens probe` makes itself known."""
    tentative: bool
    """The client's first record had the size of an HTTP/2 preface, and the server has not confirmed it."""
    hello_seen: bool
    suspected: bool
    """The open request may be a handshake that was not captured, so its start is not yet reported."""
    ticket_size: Int32
    ignored_size: Int32
    """The last client record that was taken for a control frame, in case it was a request after all."""
    ignored_time: int
    ignored_position: int


class Requests(Struct):
    """What a connection's earlier requests showed, where they cannot be read."""

    last_start: int
    last_size: Int32
    size_before: Int32
    """Of the first record of the latest two."""
    header_size: Int32
    """Of the latest record that held only headers, with the body in the next."""
    small_answer: Int32
    """The size of an answer that looked like bare headers and proved to be whole."""
    lone_answer: Int32
    """The size of the latest answer, if it was one record that silence alone showed to be whole."""
    sent_at: int
    """The time of the client's last record that was part of a request."""
    bodies_due: Int32
    in_flight: Int32
    ended_at: int
    """When the server last ended an HTTP/2 stream. 0 if it has sent more since, and -1 if the client has."""


class Flow(Entry, whole_lines=True):
    """Most packets need only the first cache line, and `sides`."""

    last: int
    packets: int
    wake_tick: int
    transport: Int8
    purpose: Int8
    protocol: Int8
    state: Int8
    oriented: bool
    """Which side is the client is known, and no guess."""
    changed: bool
    """It has had packets since it was last reported."""
    unsure: bool
    """It was joined mid-stream, so its protocol may still be recognised."""
    multiplexed: bool
    """Its requests overlap inside encryption, so no answer can be given to one of them."""
    first_open: Int32
    last_open: Int32
    tls: Tls
    open_count: Int32
    retransmits: Int32
    earlier: Int32
    later: Int32
    """Its neighbours in its timer slot."""
    client_closed: bool
    admin_queue: bool
    named: bool
    """The site lists its server."""
    reported: int
    sides: Annotated[list[Side], 2]
    start: int
    asked: int
    """When the round trips' `recent` were last restarted."""
    requests: Requests
    forwarded: Address
    vlan: Int32
    reordered: Int32
    duplicates: Int32
    zero_windows: Int32
    ecn_marked: Int32
    ecn_echoes: Int32
    missed_bytes: int


class Block(Entry):
    """Up to BLOCK_BYTES of a stream, followed by `size - captured` bytes that were not kept."""

    begins_segment: bool
    following: Int32
    captured: Int32
    position: int
    size: int
    time: int
    timestamp: int
    ip_id: int
    data: Annotated[list[Int8], BLOCK_BYTES]


flow_at = accessor(Flow)
block_at = accessor(Block)
