"""Fields that several packet-derived records share."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional

PACKETS_TOPIC = "hoplens.packets"

REPORTED = Field("time", f.TIME, "When the row was complete, on its tap's clock. Watermarks refer to this")
TAP = Field("tap", f.LABEL, "The tap that saw it")
ROLE = Field("role", f.LABEL, "The tap's role: edge, cluster or storage")
NODE = Field("node", f.LABEL, "The site's name for the inference server, else its address")

ADDRESSES = (
    Field("client_ip", f.TEXT, "Address of the side that opened the connection"),
    Field("client_port", f.UINT16, "Its port"),
    Field("server_ip", f.LABEL, "Address of the side that accepted it"),
    Field("server_port", f.UINT16, "Its port"),
)

MODEL = optional("model", f.LABEL, "The model that the server confirmed")
TENANT = optional("tenant", f.LABEL, "Who pays for it")
TRACE_ID = optional("trace_id", f.TEXT, "The trace id in traceparent, as 32 hex digits")
TRACE_PARENT = (
    optional("parent_span_id", f.HASH, "The caller's span in that trace"),
    optional("trace_sampled", f.BOOL, "Whether the caller records that trace"),
)

PROGRESS = (
    Field("start", f.TIME, "First request byte"),
    Field("request_end", f.TIME, "Last request byte so far"),
    Field("request_bytes", f.UINT64, "TCP payload of the request so far", "bytes"),
    optional("first_content", f.TIME, "First chunk that carried output, as far as can be told yet"),
    optional("last_content", f.TIME, "The latest such chunk"),
    Field("inferred", f.BOOL, "Those two come from sizes and times, not from text"),
)
"""How far an open request has come."""

UNSEEN_ENDINGS = ("multiplexed", "capture_end", "evicted", "lost")

DESCRIPTION = (
    Field(
        "protocol",
        f.LABEL,
        "http1, http2, grpc, websocket or dynamo in clear text; tls, tls-http2 or quic; else tcp",
    ),
    Field("kind", f.LABEL, "stream, unary or probe; unknown where the wire does not show which"),
    Field(
        "ending",
        f.LABEL,
        "complete; quiet (inferred from silence); client_left; server_closed; stalled; unanswered; "
        "truncated (a stream without its closing event); refused or unreachable (no connection); "
        "or, where the end could not be seen, multiplexed, capture_end, evicted or lost",
    ),
    optional("method", f.LABEL, "HTTP method, in clear text only"),
    optional(
        "route",
        f.LABEL,
        "Path without its query string, with * for each segment of no known route; in clear text only",
    ),
    optional(
        "user_agent",
        f.LABEL,
        "First product name in User-Agent if it is a known one, else *; in clear text only",
    ),
    optional("status", f.UINT16, "HTTP status, in clear text only"),
    optional("grpc_status", f.UINT8, "gRPC status, in clear text only"),
    Field("request_bytes", f.UINT64, "TCP payload of the request, each byte once", "bytes"),
    Field("response_bytes", f.UINT64, "TCP payload of the response, each byte once", "bytes"),
    optional("prompt_tokens", f.UINT32, "The server's own count, in clear text only", "tokens"),
    optional("output_tokens", f.UINT32, "The server's own count, in clear text only", "tokens"),
    optional("chunks", f.UINT32, "Chunks that carried output; 1 for a whole answer"),
    optional("inter_chunk_mean_ms", f.FLOAT32, "Mean gap between content chunks", "ms"),
    optional("inter_chunk_stddev_ms", f.FLOAT32, "Standard deviation of those gaps", "ms"),
    optional("inter_chunk_max_ms", f.FLOAT32, "Longest of those gaps", "ms"),
    optional("tpot_ms", f.FLOAT32, "First to last content, over output tokens less one", "ms"),
    Field("retransmits", f.UINT32, "Segments sent again on the connection during the request"),
    optional("microburst", f.TIME, "`start` of a microburst that held up one of its packets"),
)
"""What one tap can say of a request by itself."""
