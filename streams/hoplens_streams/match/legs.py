"""A leg as the compiled code of the gateway stage sees it."""

from typing import Annotated, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.records.flow_fields import UNSEEN_ENDINGS
from hoplens_schemas.site import Site
from hoplens_schemas.structs import Int8, Int32, Struct
from hoplens_streams.columns import NO_TIME, equals, flags, integers, ranks_in, span_ms
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.match.memory import Flags, Ints, Names, Records, is_known
from hoplens_streams.match.outcome import (
    BROKEN_ENDINGS,
    CLIENT_LEFT,
    OK,
    UNKNOWN,
    is_failure,
    is_multiplexed,
    payload_bytes,
)

NO_LEG: Final = -1
WRITES: Final = 16
WAITING, REQUEST, LAST_ATTEMPT, RETRIED, LONE_ATTEMPT, RELAYED, INTERNAL = range(7)
"""What a leg proved to be. RELAYED is a leg between two gateways, or one that never was."""
MERGED, FIRST_HALF, SECOND_HALF = 1, 2, 3

_INFERENCE_ROUTE = (
    r"/(completions|responses|messages|embeddings|generate(_stream)?|infer|Model(Stream)?Infer)$"
)


class Sighting(Struct):
    """What open legs have too. Hashes are 0 where unknown, and keys differ between address maps."""

    time: int
    server: int
    """The key of its endpoint's record."""
    at_server: int
    """The place of that record."""
    service: int
    """An output too: the service that its row shows."""
    service_rank: Int8
    cluster: bool
    replica: bool
    other: bool
    """These two by the site file or discovery, as are `gateway`, `virtual` and `named`."""
    output: bool
    opaque: bool
    """Of no known protocol."""
    shown: bool
    """An output: it is an attempt at a replica, to be reported now."""


class Leg(Sighting):
    group: int
    tap: int
    order: int
    """Breaks ties."""
    start: int
    request_end: int
    end: int
    closed: int
    stream_ms: float
    """From first to last content."""
    finish: int
    """`closed` if it is broken, else `end`."""
    client: int
    host: int
    """The server's address."""
    door: int
    """The gateway that is known to have received or sent it."""
    at_client: int
    at_host: int
    at_door: int
    at_group: int
    seq: int
    client_port: Int32
    port: Int32
    request_bytes: int
    response_bytes: int
    status: Int32
    prompt_tokens: int
    output_tokens: int
    request_id: int
    trace_id: int
    response_id: int
    model: int
    """An output too: for a gateway's leg without a partner, the only model behind it."""
    writes: Annotated[list[int], WRITES]
    written: Int32

    gateway: bool
    virtual: bool
    named: bool
    no_gateway: bool
    """The site rules one out, so only another tap's copy can be its partner."""
    unready: bool
    sent_by_gateway: bool
    direct: bool
    probe: bool
    inference: bool
    """It shows by itself that it is an inference request."""
    ok: bool
    failed: bool
    retriable: bool
    """It ended so that a gateway may have tried again."""
    left: bool
    broken: bool
    brief: bool
    """It is encrypted, and looks like an error beside its endpoint's other answers."""
    unmarked: bool
    """The next request on its HTTP/2 connection ended it, so it may have been multiplexed after all."""
    multiplexed: bool
    loose: bool
    """Its end says little of when its partner ends."""

    part: Int8
    """Not 0 while it is in doubt whether a leg is one request or two."""
    voted: bool
    doubted: bool
    reported: bool
    """It has been reported as an attempt."""
    # What the fields below hold leaves the stage in the step in which it is set.
    fate: Int8
    left_at: int
    shown_at: int
    early_at: int
    """When it was reported as an attempt before its request was known, and with which service."""
    early_service: int
    partner: int
    """For a request its last attempt, and for an attempt its request."""
    attempts: Int32
    retry_ns: int
    """The time spent in earlier attempts."""
    lag_ms: float
    """From a write at the inner tap to the same at the outer one, across their clocks. NaN if in doubt."""
    twin: bool
    """Its partner is a copy of the same connection."""
    at_gateway: bool
    """Its server is no replica."""
    verdict: Int8
    """The outcome that the requests around a brief answer suggest, or UNKNOWN."""


KEPT: Final = ("part", "voted", "doubted", "reported")


def is_one_sided(site: Site) -> bool:
    roles = {site.role_of(tap) for tap in site.taps}
    return bool(roles) and not {"edge", "cluster"} <= roles


def is_inference(table: pa.Table) -> Flags:
    by_route = pc.match_substring_regex(table["route"], _INFERENCE_ROUTE).fill_null(False).to_numpy()
    stream = equals(table, "kind", "stream") & ~equals(table, "protocol", "tcp", "grpc", "websocket")
    told = is_known(table["model"]) | (integers(table, "output_tokens") >= 0)
    inference: Flags = by_route | stream | told | equals(table, "protocol", "dynamo")
    return inference


def sightings_of(table: pa.Table, names: Names, kind: type[Sighting] = Sighting) -> Records:
    rows = np.zeros(len(table), kind.dtype)
    rows["time"], rows["service_rank"] = integers(table, "time"), integers(table, "service_rank")
    rows["server"] = _key(
        hash_text(table["address_map"]), hash_text(table["server_ip"]), integers(table, "server_port")
    )
    rows["service"] = names.hashes(table["service"])
    rows["cluster"] = equals(table, "role", "cluster")
    rows["replica"] = equals(table, "standing", "replica")
    rows["other"] = equals(table, "standing", "other")
    rows["opaque"] = equals(table, "protocol", "tcp") & (integers(table, "request_bytes") > 0)
    rows["output"] = integers(table, "first_content") != NO_TIME
    return rows


def legs_of(table: pa.Table, names: Names) -> Records:
    legs, group = sightings_of(table, names, Leg), hash_text(table["address_map"])
    for name in (
        "start",
        "request_end",
        "end",
        "closed",
        "seq",
        "client_port",
        "status",
        "prompt_tokens",
        "output_tokens",
    ):
        legs[name] = integers(table, name)
    legs["group"], legs["tap"], legs["port"] = (
        _key(group),
        _hashes(table["tap"]),
        integers(table, "server_port"),
    )
    legs["client"], legs["host"] = (
        _key(group, hash_text(table[name])) for name in ("client_ip", "server_ip")
    )
    legs["order"] = _key(*(legs[name] for name in ("server", "client", "client_port", "seq", "start", "tap")))
    door = pc.coalesce(table["front"], table["via"])
    legs["door"] = np.where(is_known(door), _key(group, hash_text(door)), 0)
    legs["request_bytes"], legs["response_bytes"] = (
        payload_bytes(table, "request"),
        payload_bytes(table, "response"),
    )
    for name in ("request_id", "response_id"):
        legs[name] = table[name].fill_null(0).to_numpy().view(np.int64)
    legs["trace_id"] = _hashes(table["trace_id"])
    legs["model"] = names.hashes(pc.coalesce(table["model"], table["usual_model"]))
    legs["stream_ms"] = np.nan_to_num(span_ms(table, "first_content", "last_content"))
    _add_writes(legs, table)
    _add_flags(legs, table)
    legs["finish"] = np.where(legs["broken"], legs["closed"], legs["end"])
    legs["partner"], legs["verdict"] = NO_LEG, UNKNOWN
    return legs


def _add_flags(legs: Records, table: pa.Table) -> None:
    outcome = integers(table, "outcome")
    for standing in ("gateway", "virtual"):
        legs[standing] = equals(table, "standing", standing)
    legs["named"], legs["unready"] = equals(table, "standing", "server"), flags(table, "unready")
    legs["sent_by_gateway"] = is_known(table["via"])
    legs["direct"], legs["probe"] = flags(table, "direct"), equals(table, "kind", "probe")
    legs["inference"] = is_inference(table)
    legs["ok"], legs["failed"], legs["left"] = outcome == OK, is_failure(outcome), outcome == CLIENT_LEFT
    legs["broken"], legs["multiplexed"] = equals(table, "ending", *BROKEN_ENDINGS), is_multiplexed(table)
    legs["loose"] = legs["multiplexed"] | equals(
        table, "ending", "client_left", "unreachable", *UNSEEN_ENDINGS
    )
    by_next = equals(table, "protocol", "tls-http2") & equals(table, "ending", "complete")
    legs["unmarked"], legs["brief"] = by_next & ~flags(table, "end_marked"), flags(table, "brief")
    no_output = ~legs["output"] | ~equals(table, "kind", "stream")
    legs["retriable"] = ((legs["failed"] | legs["left"]) & no_output | legs["brief"]) & ~legs["probe"]


def _add_writes(legs: Records, table: pa.Table) -> None:
    lists = table["chunk_times_us"].combine_chunks()
    counts = pc.list_value_length(lists).to_numpy()
    rows, places = np.repeat(np.arange(len(legs)), counts), ranks_in(counts)
    times = legs["start"][rows] + lists.flatten().to_numpy().astype(np.int64) * 1000
    legs["writes"][rows[places < WRITES], places[places < WRITES]] = times[places < WRITES]
    legs["written"] = np.minimum(counts, WRITES)


def _key(*parts: np.ndarray) -> Ints:
    return mix(*parts).view(np.int64)


def _hashes(column: pa.ChunkedArray) -> Ints:
    if column.null_count == len(column):
        return np.zeros(len(column), np.int64)
    hashes: Ints = hash_text(column).view(np.int64) * is_known(column)
    return hashes
