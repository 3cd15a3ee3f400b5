"""Requests: as one tap saw them, joined across taps, and complete."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records import request_telemetry
from hoplens_schemas.records.flow_fields import (
    ADDRESSES,
    DESCRIPTION,
    NODE,
    PACKETS_TOPIC,
    REPORTED,
    ROLE,
    TAP,
)

EXCHANGES = Record(
    "exchanges",
    "One request and its response, as one tap saw them.",
    (
        REPORTED,
        TAP,
        ROLE,
        *ADDRESSES,
        Field("seq", f.UINT32, "TCP sequence number of the request's first byte"),
        Field("start", f.TIME, "First request byte"),
        Field("request_end", f.TIME, "Last request byte"),
        optional("first_byte", f.TIME, "First byte of the response"),
        optional("first_content", f.TIME, "First chunk that carried output"),
        optional("content_offset", f.UINT64, "Response bytes up to the end of that chunk", "bytes"),
        optional("last_content", f.TIME, "Last chunk that carried output"),
        Field("end", f.TIME, "Last byte of the response, or of the request if there was none"),
        *DESCRIPTION,
        optional("client_rtt_ms", f.FLOAT32, "Round trip from the tap to the client", "ms"),
        Field("client_rtt_carried", f.BOOL, "That round trip was measured before this request"),
        optional("server_rtt_ms", f.FLOAT32, "Round trip from the tap to the server", "ms"),
        optional("request_id", f.HASH, "Hash of X-Request-Id, or of the trace id in traceparent"),
        optional("forwarded_for", f.TEXT, "Client address in the PROXY protocol or X-Forwarded-For"),
        Field("inferred", f.BOOL, "First content and chunks come from sizes and times, not from text"),
        Field("disturbed", f.BOOL, "A segment was lost or repeated before first content"),
    ),
    topic=PACKETS_TOPIC,
)

REQUEST_STARTS = Record(
    "request_starts",
    "The first byte of a request, reported at once, so that overlapping requests know of each other.",
    (REPORTED, TAP, *ADDRESSES, Field("start", f.TIME, "First request byte")),
    topic=PACKETS_TOPIC,
)

ARRIVALS = Record(
    "arrivals",
    "The start of a request, with the node that it went to.",
    (REPORTED, TAP, NODE, Field("start", f.TIME, "First request byte")),
)

_REQUEST = (
    Field("id", f.HASH, "The same on every replay"),
    Field("start", f.TIME, "First request byte, on the outermost tap's clock"),
    Field("end", f.TIME, "Last response byte, on the same clock"),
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
    optional("wait_ms", f.FLOAT32, "The sum of the known hops: the client's wait for first content", "ms"),
    optional("ttft_ms", f.FLOAT32, "wait_ms for a stream", "ms"),
    Field("duration_ms", f.FLOAT32, "First request byte to last response byte at the outermost tap", "ms"),
    optional("one_way_in_ms", f.FLOAT32, "Edge tap to cluster tap. Needs synchronised clocks", "ms"),
    optional("one_way_out_ms", f.FLOAT32, "Cluster tap to edge tap. Needs synchronised clocks", "ms"),
    optional("clock_offset_ms", f.FLOAT32, "How far the inner tap's clock is ahead of the outer's", "ms"),
    Field("estimated", f.LABELS, "The columns whose values were inferred"),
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
        *request_telemetry.FIELDS,
    ),
    key=("start", "id"),
)

RECORDS = (EXCHANGES, REQUEST_STARTS, ARRIVALS, MATCHED_REQUESTS, REQUESTS)
