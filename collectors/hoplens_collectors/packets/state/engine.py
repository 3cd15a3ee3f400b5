"""All of one tap's state, and its output tables."""

from typing import Annotated, Final

from hoplens_collectors.packets.jit.octets import Bytes, copy, fold
from hoplens_collectors.packets.jit.structs import Int32, Struct, Table, accessor, row_bytes
from hoplens_collectors.packets.state.packet import Address, Packet
from hoplens_collectors.packets.state.ring import Ring
from hoplens_schemas.jit import kernel
from hoplens_schemas.request_ids import SEEDS

STAMPS: Final = ("capture", "arista", "cpacket", "metamako")
CAPTURE_STAMPS, ARISTA, CPACKET, METAMAKO = range(len(STAMPS))

ANY_PORT: Final = -1
LOOK_AHEAD: Final = 16
"""Frames are decoded so many ahead of their turn."""

CACHE_ROWS: Final = 16_384
OUTPUT_ROWS: Final = 8192
"""The engine hands over its rows once a table has this many. Each has room for one more step's beyond."""


class Counts(Struct):
    """The current second's row of `captures`."""

    start: int
    reported: int
    frames: int
    wire_bytes: int
    captured_bytes: int
    reported_drops: int
    missed_segments: int
    missed_bytes: int
    undecoded: int
    duplicates: int
    bad_times: int
    evicted: int
    overflows: int
    desyncs: int
    unpaired_bytes: int
    one_way_frames: int


class Rule(Struct):
    """A network and a port from the site file, and what it stands for. Port 0 means any."""

    network: Address
    mask: Address
    port: int
    value: int


class Recent(Struct):
    """A TCP packet seen lately."""

    digest: Int32
    microseconds: Int32


class Engine(Struct):
    packet: Packet
    """The one whose turn it is."""
    upcoming: Annotated[list[Packet], LOOK_AHEAD]
    """Frame n is decoded into place n % LOOK_AHEAD."""
    counts: Counts
    now: int
    """The latest time seen. Rows are reported at it."""
    heard: int
    """The end of the last second that had a frame."""
    stamp: int
    """When the bytes being decoded passed the tap."""
    at_boundary: bool
    """They begin a segment."""
    in_gap: bool
    """The tap never saw them."""
    crowded: bool
    """An output table is nearly full."""
    stepping: bool
    """The current tick's work is not done."""
    burst: int
    """The microburst that holds up the current packet."""
    frames: Table
    cursor: int
    decoded: int
    """How many of `frames` have had their turn, and how many are decoded."""
    tick: int
    next_tick_time: int
    hand: int
    """Where the search for a flow to evict goes on."""
    stamp_offset: int
    """The last hardware time less its capture time."""
    key: Annotated[list[int], 3]
    ring: Ring

    # Settings.
    stamps: int
    clock_offset: int
    default_purpose: int
    finds_storage: bool
    reports_requests: bool
    stall_ns: int
    answer_ns: int
    link_bytes_per_ns: float
    link_threshold: int
    tenant_field: int
    """The `name_code` of the header that names the tenant, or -1."""
    endpoint_rules: Table
    port_rules: Table

    # Pools, each with its hash buckets if it has any.
    flows: Table
    flow_buckets: Table
    timers: Table
    exchanges: Table
    exchange_buckets: Table
    blocks: Table
    header_tables: Table
    ports: Table
    port_buckets: Table
    bursts: Table
    senders: Table
    pairs: Table
    pair_buckets: Table
    pauses: Table
    pause_buckets: Table

    # Caches, in which a new entry replaces an old one.
    fragmented: Table
    remembered: Table
    habits: Table

    # Output.
    request_rows: Table
    start_rows: Table
    progress_rows: Table
    operation_rows: Table
    connection_rows: Table
    capture_rows: Table
    burst_rows: Table
    port_rows: Table
    pair_rows: Table
    pause_rows: Table

    # Every packet looks here, and an array of a known size needs no check.
    recent: Annotated[list[Recent], CACHE_ROWS]


rule_at = accessor(Rule)


@kernel
def emit(engine: Engine, rows: Table, struct: Bytes) -> int:
    """Copy as much of a struct as a row holds, and return the row. Row 0 takes what does not fit."""
    index = rows.count
    if index >= OUTPUT_ROWS:
        engine.crowded = True
    if index < rows.capacity:
        rows.count += 1
    else:
        engine.counts.overflows += 1
        index = 0
    copy(row_bytes(rows, index), struct)
    return index


@kernel
def packet_of(engine: Engine, frame_number: int) -> Packet:
    return engine.upcoming[frame_number & (LOOK_AHEAD - 1)]


@kernel
def disguised(engine: Engine, address: Address) -> int:
    """A number for an address, which nobody who lacks the key can guess."""
    return fold(address.high ^ engine.key[0], address.low ^ engine.key[1])


@kernel
def keyed_hash(engine: Engine, address: Address, number: int) -> int:
    """Nobody who lacks the key can make traffic that collides in it."""
    return fold(disguised(engine, address), number ^ engine.key[2])


@kernel
def digest(a: int, b: int) -> int:
    """A hash that is the same in every run, for caches whose collisions could show in the results."""
    return fold(a ^ SEEDS[0], b ^ SEEDS[1])


@kernel
def recent_slot(engine: Engine, packet: Packet) -> Recent:
    return engine.recent[packet.digest >> 32 & (CACHE_ROWS - 1)]


@kernel
def same_address(a: Address, b: Address) -> bool:
    return a.low == b.low and a.high == b.high


@kernel
def set_address(target: Address, source: Address) -> None:
    target.high = source.high
    target.low = source.low


@kernel
def look_up(rules: Table, address: Address, port: int) -> int:
    """The value of the first rule that holds, or 0."""
    for index in range(rules.count):
        rule = rule_at(rules, index)
        low, high = address.low & rule.mask.low, address.high & rule.mask.high
        if (
            low == rule.network.low
            and high == rule.network.high
            and (rule.port in (0, port) or port == ANY_PORT)
        ):
            return rule.value
    return 0
