"""Sessions, and the workload types that they are sorted into."""

from typing import Final

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record

UNKNOWN: Final = "unknown"

WORKLOADS: Final = {
    "U1": "prompt and response",
    "U2": "streaming chat",
    "U3": "media generation",
    "A1": "tool loop",
    "A2": "context analysis",
    "A3": "batch fan-out",
    "A4": "scheduled",
}
"""The built-in types. U is a user and A an agent."""

MEASURES = (
    Field("requests", f.UINT64, "Turns: its requests, probes aside"),
    Field("duration_s", f.FLOAT64, "First request byte to last response byte", "s"),
    Field("ingress_bytes", f.UINT64, "Size of its requests", "bytes"),
    Field("egress_bytes", f.UINT64, "Size of their responses", "bytes"),
    optional("ingress_ratio", f.FLOAT32, "ingress_bytes over egress_bytes", "ratio"),
    Field("mean_request_bytes", f.FLOAT32, "ingress_bytes per request", "bytes"),
    Field("mean_response_bytes", f.FLOAT32, "egress_bytes per request", "bytes"),
    optional("size_spread", f.FLOAT32, "Standard deviation of the logarithm of request size"),
    optional("growing_share", f.FLOAT32, "Requests larger than the one before them", "ratio"),
    optional("streamed_share", f.FLOAT32, "Streams among the answers whose kind is known", "ratio"),
    optional("think_mean_s", f.FLOAT32, "Mean pause from an answer's end to the next request", "s"),
    optional("think_median_s", f.FLOAT32, "Median of those pauses, from a histogram of half octaves", "s"),
    optional("think_p90_s", f.FLOAT32, "Their 90th percentile, from the same", "s"),
    Field("concurrency", f.FLOAT32, "Mean number of requests in flight while any was"),
    optional("period_s", f.FLOAT32, "The period that the client keeps, across its sessions", "s"),
    optional("period_jitter", f.FLOAT32, "Mean departure from period_s, as a share of it", "ratio"),
    Field("start_hour", f.UINT8, "Hour of the day of its start, in the site's time zone"),
    Field("active_hours", f.UINT8, "Different hours of the day in which it sent a request"),
    optional("off_hours_share", f.FLOAT32, "Requests outside the site's working hours", "ratio"),
    optional("mean_wait_ms", f.FLOAT32, "Mean wait for first content", "ms"),
    optional("storage_bytes", f.UINT64, "What storage reads fetched for its requests", "bytes"),
    optional("storage_ms", f.FLOAT64, "What its requests waited for those reads, in all", "ms"),
)
"""The numbers that a site's workload rules can test."""

TAGS = (
    Field("client_id", f.TEXT, "The client's address, or what a trusted gateway says it is"),
    Field("service", f.LABEL, "The service that it called"),
    Field("client_ip", f.TEXT, "The address that its largest request came from"),
    optional("route", f.LABEL, "Route of its largest request, in clear text only"),
    optional("user_agent", f.LABEL, "User agent of its largest request, in clear text only"),
    Field("jobs", f.LABELS, "The jobs on the node that served its largest request"),
)

SESSIONS = Record(
    "sessions",
    "One client's run of requests to one service. While it is open, each row replaces the last.",
    (
        Field("id", f.HASH, "The same on every replay"),
        Field("start", f.TIME, "Its earliest request byte"),
        Field("end", f.TIME, "Its latest response byte"),
        Field("opened", f.TIME, "Start of the request that was reported first. Unlike start, it never moves"),
        Field("time", f.TIME, "When this row was written or the session timed out. Watermarks refer to this"),
        Field("revision", f.UINT64, "Of two rows of one session, the higher counts"),
        Field(
            "state", f.LABEL, "open (the label is provisional), closed, or evicted (closed to save memory)"
        ),
        *TAGS,
        Field("actor", f.LABEL, "user, agent or unknown"),
        Field("workload", f.LABEL, "U1 to U3, A1 to A4, one of the site's own types, or unknown"),
        Field("shared", f.BOOL, "Many people are behind this one client"),
        Field("confidence", f.FLOAT32, "Weight of the evidence for the label; 0 without a label", "ratio"),
        Field("reasons", f.TEXTS, "That evidence, in words"),
        *MEASURES,
    ),
    key=("opened", "id"),
    revision="revision",
)

RECORDS = (SESSIONS,)
