"""A request and its response, or a storage operation, while it is open. A time of 0 means not yet."""

from typing import Annotated, Final

from hoplens_collectors.packets.jit.pools import Entry
from hoplens_collectors.packets.jit.structs import Int8, Int32, Struct, accessor
from hoplens_collectors.packets.state.packet import Address

KINDS: Final = ("unknown", "stream", "unary", "probe")
UNKNOWN_KIND, STREAM, UNARY, PROBE = range(len(KINDS))

ENDINGS: Final = (
    "complete", "quiet", "client_left", "server_closed", "stalled", "unanswered",
    "multiplexed", "capture_end", "evicted", "lost", "truncated", "refused", "unreachable",
)  # fmt: skip
(
    COMPLETE, QUIET, CLIENT_LEFT, SERVER_CLOSED, STALLED, UNANSWERED,
    MULTIPLEXED, CAPTURE_END, EVICTED, LOST, TRUNCATED, REFUSED, UNREACHABLE,
) = range(len(ENDINGS))  # fmt: skip

OPERATIONS: Final = ("other", "read", "write")
OTHER_OPERATION, READ, WRITE = range(len(OPERATIONS))

# How a response's body is framed.
UNTYPED, JSON, EVENTS, LINES, MESSAGES, SOCKET, OPAQUE = range(7)

UNKNOWN: Final = -1
PIECES: Final = 24
ROUTE_BYTES: Final = 96
AGENT_BYTES: Final = 32
MODEL_BYTES: Final = 96
TENANT_BYTES: Final = 64
WRITES: Final = 16
# What traceparent says, as bytes: the trace's id, its parent span's id, and flags.
TRACE_SPAN_AT: Final = 16
TRACE_FLAGS_AT: Final = 24


class Piece(Struct):
    """A TLS record, or another part of a response whose text cannot be read."""

    time: int
    size: Int32
    offset: Int32


class Outline(Struct):
    """Where the search for a JSON body's model stands."""

    key: int
    depth: Int32
    state: Int8
    value: Int8
    """The state in which the next string is to be read."""
    wrapped: bool
    at_error: bool
    has_error: bool
    """The outermost object has a string or an object under "error"."""


class Scan(Struct):
    """Where the reading of a response's body stands."""

    recent: int
    older: int
    """The last sixteen bytes."""
    number: int
    expecting: Int8
    in_data: bool
    has_text: bool
    has_output: bool
    has_known_key: bool
    counted: bool
    deltas: bool
    """Output comes under the key "delta", so other text is a repeat."""
    will_close: bool
    closed: bool
    """Its format has a closing event or a finish reason, and that has come."""
    erred: bool
    succeeded: bool
    closing: bool
    """What the current event says."""
    cache_apart: bool
    """The prompt's count leaves out cached tokens."""


class Template(Struct):
    """The text of the latest event, but for its token."""

    hash: int
    prefix: Int32
    suffix: Int32
    """How many bytes stand before the token, and after it. 0 if there is no template."""
    misses: Int32
    """How many events in a row have not matched."""


class Ends(Struct):
    """Who talks to whom."""

    client: Address
    client_port: Int32
    server_port: Int32
    server: Address


class Progress(Entry):
    """One cache line, which is all that most TLS records need besides their place in the log."""

    end: int
    response_bytes: int
    response_payload_bytes: int
    first_byte: int
    pieces: Int32
    spaced_pieces: Int32
    logged: Int8
    written: Int8
    """How many of `writes` are known."""
    kind: Int8
    framing: Int8
    by_turns: bool
    """Its bounds come from who spoke last, not from framing."""
    with_headers: bool
    """Its pieces include the response's headers."""
    first_byte_missed: bool
    terminated: bool
    """The response's end was seen."""


class Summary(Progress):
    """The part of an exchange that is reported. An event in clear text needs the fields up to `ending`."""

    start: int
    request_end: int
    first_content: int
    last_content: int
    gap_squares: float
    gap_max: int
    moved: int
    """The data of a storage operation."""
    chunks: Int32
    error_in_body: bool
    compressed: bool
    told_content: bool
    protocol: Int8
    ending: Int8
    operation: Int8
    failed: Int8
    inferred: bool
    disturbed: bool
    blind: bool
    """The tap missed bytes that the wait depends on."""
    client_rtt_carried: bool
    body_read: bool
    model_confirmed: bool
    multiplexed: bool
    status: Int32
    error_status: Int32
    grpc_status: Int32
    prompt_tokens: Int32
    output_tokens: Int32
    retransmits: Int32
    outstanding: Int32
    request_pieces: Int32
    first_request_piece: Int32
    ends: Ends
    seq: int
    reported: int
    content_offset: int
    request_bytes: int
    request_payload_bytes: int
    client_rtt: int
    server_rtt: int
    request_id: int
    response_id: int
    trace: Annotated[list[Int8], TRACE_FLAGS_AT + 1]
    microburst: int
    forwarded: Address
    method: int
    route: Annotated[list[Int8], ROUTE_BYTES]
    agent: Annotated[list[Int8], AGENT_BYTES]
    model: Annotated[list[Int8], MODEL_BYTES]
    tenant: Annotated[list[Int8], TENANT_BYTES]
    writes: Annotated[list[Int32], WRITES]
    """When the response's first writes began, in microseconds after `start`."""


class Exchange(Summary, whole_lines=True):
    log: Annotated[list[Piece], PIECES]
    scan: Scan
    template: Template
    told: int
    """When its progress was last reported."""
    full_pieces: Int32
    outline: Outline
    flow: Int32
    previous: Int32
    following: Int32
    id: int
    """The stream, command or call number that the response names."""
    to_http2: bool
    ends_at_close: bool
    handed_over: bool
    """Its answer is due on another connection."""
    began_shared: bool
    """It began while others were under way inside the same encryption."""
    cache_written: Int32
    cache_read: Int32
    content_length: int
    response_position: int
    lost_offset: Int32
    """Where the first piece that the tap missed ends."""
    last_request_piece: Int32
    token_size: Int32
    cadence: int
    resent: int
    """The lowest position in the response's stream that was sent again; 1 for the request."""


class Start(Struct):
    ends: Ends
    start: int
    reported: int


exchange_at = accessor(Exchange)
summary_at = accessor(Summary)
start_at = accessor(Start)
