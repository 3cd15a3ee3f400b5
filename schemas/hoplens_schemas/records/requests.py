"""Requests joined across taps, and their attempts at replicas."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records import request_telemetry
from hoplens_schemas.records.flow_fields import (
    ADDRESSES,
    DESCRIPTION,
    MODEL,
    NODE,
    PROGRESS,
    REPORTED,
    TAP,
    TENANT,
    TRACE_ID,
    TRACE_PARENT,
)

ARRIVALS = Record(
    "arrivals",
    "The start of a request, with the node that it went to.",
    (REPORTED, TAP, NODE, Field("start", f.TIME, "First request byte")),
)

_OUTCOME = (
    optional(
        "outcome",
        f.LABEL,
        "ok, client_error, client_left, rejected, server_error, cut_off, refused, timeout or unknown",
    ),
    optional("failed", f.BOOL, "Whether that outcome is a failure. NULL where it is unknown"),
)
_REPLICA = (
    optional("replica", f.LABEL, "The engine endpoint: namespace/pod, the site's name for it, or ip:port"),
    MODEL,
    optional("version", f.LABEL, "The replica's revision, from discovery"),
)
_QUEUE = optional("queue_ms", f.FLOAT32, "The part of the wait in the replica spent behind others", "ms")

_REQUEST = (
    Field("id", f.HASH, "The same on every replay"),
    Field("start", f.TIME, "First request byte, on the outermost tap's clock"),
    Field("end", f.TIME, "Last response byte, or when it was given up, on the same clock"),
    Field("time", f.TIME, "When every tap had reported it. Watermarks refer to this"),
    Field("client_id", f.TEXT, "The client's address, or what a trusted gateway says it is"),
    Field("service", f.LABEL, "The site's name for the endpoint, else the endpoint"),
    NODE,
    *ADDRESSES,
    Field("taps", f.LABELS, "The taps that saw it, outermost first"),
    *DESCRIPTION,
    optional("client_network_ms", f.FLOAT32, "Round trip from the outermost tap to the client", "ms"),
    Field("upload_ms", f.FLOAT32, "First to last request byte at the outermost tap", "ms"),
    optional("switch_ms", f.FLOAT32, "The wait at the edge tap, less the wait at the cluster tap", "ms"),
    optional("gateway_ms", f.FLOAT32, "The same where a proxy ends the connection between them", "ms"),
    optional("storage_ms", f.FLOAT32, "The part of the innermost wait spent on storage reads", "ms"),
    optional("cluster_ms", f.FLOAT32, "The rest of the wait at the innermost tap", "ms"),
    optional(
        "wait_ms", f.FLOAT32, "The sum of the known hops: the wait for first content. NULL for an error", "ms"
    ),
    optional("ttft_ms", f.FLOAT32, "wait_ms for a stream", "ms"),
    Field("duration_ms", f.FLOAT32, "From `start` to `end`", "ms"),
    optional("one_way_in_ms", f.FLOAT32, "Edge tap to cluster tap. Needs synchronised clocks", "ms"),
    optional("one_way_out_ms", f.FLOAT32, "Cluster tap to edge tap. Needs synchronised clocks", "ms"),
    optional("clock_offset_ms", f.FLOAT32, "How far the inner tap's clock is ahead of the outer's", "ms"),
    Field("estimated", f.LABELS, "The columns whose values were inferred"),
    *_OUTCOME,
    optional("attempts", f.UINT8, "Tries at replicas, retries included. NULL where they were not seen"),
    *_REPLICA,
    TENANT,
    TRACE_ID,
    *TRACE_PARENT,
    optional("x_request_id_hash", f.HASH, "Hash of X-Request-Id, by which `hoplens explain` finds it"),
)

MATCHED_REQUESTS = Record(
    "matched_requests",
    "A request joined across taps, before storage time is split from cluster_ms.",
    (
        *_REQUEST,
        Field("inner_tap", f.LABEL, "The innermost tap that saw it"),
        Field("inner_start", f.TIME, "First request byte at that tap"),
        Field("wait_start", f.TIME, "Last request byte at that tap"),
        optional("wait_end", f.TIME, "First content at that tap"),
    ),
)

REQUESTS = Record(
    "requests",
    "One request and its response, with its latency split by hop.",
    (
        *_REQUEST,
        optional("storage_bytes", f.UINT64, "What the reads behind storage_ms fetched", "bytes"),
        _QUEUE,
        *request_telemetry.FIELDS,
    ),
    key=("start", "id"),
)

_SERVED_BY = (Field("service", f.LABEL, "The service that the client called"), NODE, *_REPLICA)
_AS_AT_THE_TAP = {"kind", "status", "request_bytes", "response_bytes", "prompt_tokens", "output_tokens"}
_AS_AT_THE_TAP |= {"chunks", "inter_chunk_mean_ms", "inter_chunk_max_ms"}

_ATTEMPT = (
    Field("start", f.TIME, "First request byte, or the SYN that got no connection, at the innermost tap"),
    Field("id", f.HASH, "The same on every replay"),
    Field("time", f.TIME, "When it was complete. Watermarks refer to this"),
    optional("request_id", f.HASH, "The `id` in `requests`. NULL where the pairing is doubtful"),
    *_SERVED_BY,
    TENANT,
    *_OUTCOME,
    optional("upload_ms", f.FLOAT32, "First to last request byte", "ms"),
    optional("wait_ms", f.FLOAT32, "Last request byte to first content", "ms"),
    Field("duration_ms", f.FLOAT32, "From `start` to its end", "ms"),
    *(field for field in DESCRIPTION if field.name in _AS_AT_THE_TAP),
    Field("estimated", f.LABELS, "The columns whose values were inferred"),
    optional("amends", f.BOOL, "It failed, was reported at once, and got its `request_id` later"),
)

MATCHED_ATTEMPTS = Record("matched_attempts", "An attempt, before its time in the queue is known.", _ATTEMPT)

ATTEMPTS = Record(
    "attempts",
    "One try at a replica, as the innermost tap saw it. Without a gateway, a request is its own one attempt.",
    (*_ATTEMPT, _QUEUE),
    key=("start", "id"),
)

OPEN_ATTEMPTS = Record(
    "open_attempts",
    "An attempt that is still open: once at its first content, and after every 5 s without output.",
    (REPORTED, Field("id", f.HASH, "The `id` that it will have in `attempts`"), *_SERVED_BY, *PROGRESS),
)

RECORDS = (ARRIVALS, MATCHED_REQUESTS, REQUESTS, MATCHED_ATTEMPTS, ATTEMPTS, OPEN_ATTEMPTS)
