"""Requests as one tap saw them: when they begin, while they last, and whole."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.flow_fields import (
    ADDRESSES,
    DESCRIPTION,
    MODEL,
    PACKETS_TOPIC,
    PROGRESS,
    REPORTED,
    ROLE,
    TAP,
    TENANT,
    TRACE_ID,
    TRACE_PARENT,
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
        optional(
            "request_id", f.HASH, "`request_id_hash` of the request's X-Request-Id, else the response's"
        ),
        optional("response_id", f.HASH, 'Hash of the "id" that the answer gave itself, in clear text only'),
        TRACE_ID,
        *TRACE_PARENT,
        MODEL,
        TENANT,
        optional("error_in_body", f.BOOL, "An answer that began well reported an error, in clear text only"),
        optional("error_status", f.UINT16, "The HTTP status that this error names or stands for"),
        optional("end_marked", f.BOOL, "The response's framing marked its end. TLS shows a last chunk"),
        optional(
            "multiplexed",
            f.BOOL,
            "It overlapped another on one encrypted connection, so which response "
            "bytes were its own is a guess",
        ),
        optional("request_payload_bytes", f.UINT64, "`request_bytes` less what TLS adds", "bytes"),
        optional(
            "lead_bytes",
            f.UINT32,
            "For HTTP/2 under TLS, the first of its two records, if that may be a request itself",
            "bytes",
        ),
        optional("response_payload_bytes", f.UINT64, "`response_bytes` less what TLS adds", "bytes"),
        Field(
            "chunk_times_us",
            f.UINT32S,
            "When each of the response's first 16 writes began, after `start`. Headers count, "
            "and writes within 1 ms count as one",
            "µs",
        ),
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

REQUEST_PROGRESS = Record(
    "request_progress",
    "A request that is still open: once at its first content, and after every 5 s without output.",
    (
        REPORTED,
        TAP,
        ROLE,
        *ADDRESSES,
        Field("seq", f.UINT32, "TCP sequence number of the request's first byte"),
        *PROGRESS,
        optional("kind", f.LABEL, "stream or probe where that shows already, else unknown"),
        optional("protocol", f.LABEL, "As in `exchanges`"),
        MODEL,
    ),
    topic=PACKETS_TOPIC,
)

RECORDS = (EXCHANGES, REQUEST_STARTS, REQUEST_PROGRESS)
