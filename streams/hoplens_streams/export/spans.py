"""A request as spans in its caller's trace."""

from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from hoplens_schemas.clock import MILLISECOND
from hoplens_sql.terms import PARTS
from hoplens_streams.export.operations import operation_of

_ATTRIBUTES = {
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "server_ip": "server.address",
    "server_port": "server.port",
} | {
    name: f"hoplens.{name}"
    for name in ("service", "replica", "node", "version", "tenant", "outcome", "attempts", "estimated")
}
COLUMNS = (
    *("id", "start", "trace_id", "parent_span_id", "failed"),
    *(f"{name}_ms" for name in (*PARTS, "queue", "wait", "ttft", "duration")),
    *_ATTRIBUTES,
)
_SCOPE = InstrumentationScope("hoplens")


def spans(row: Mapping[str, Any], resource: Resource) -> Iterator[ReadableSpan]:
    """The request as its client felt it, so half a round trip wider at each end than at the tap.

    Hops are durations on unrelated clocks. They are laid end to end, and first content is where they end.
    `row` has `start` in nanoseconds.
    """

    def context(span_id: int, remote: bool = False) -> SpanContext:
        return SpanContext(int(row["trace_id"], 16), span_id, remote, TraceFlags(TraceFlags.SAMPLED))

    def span(name: str, parent: SpanContext, start_ns: int, end_ns: int, **more: Any) -> ReadableSpan:
        # The same on every replay, as the request's id is.
        own = int.from_bytes(blake2b(f"{row['id']} {name}".encode(), digest_size=8).digest())
        times: dict[str, Any] = {"start_time": start_ns, "end_time": end_ns}
        return ReadableSpan(
            name, context(own), parent, resource, instrumentation_scope=_SCOPE, **times, **more
        )

    hops = {hop: _ns(row[f"{hop}_ms"]) for hop in PARTS if row[f"{hop}_ms"] is not None}
    round_trip_ns, operation = hops.get("client_network", 0), operation_of(row["route"])
    at_ns = max(row["start"] - round_trip_ns // 2, 0)
    end_ns = at_ns + max(_ns(row["duration_ms"]) + round_trip_ns, sum(hops.values()))
    request = span(
        f"{operation or 'inference'} {row['model'] or ''}".strip(),
        context(row["parent_span_id"], remote=True),
        at_ns,
        end_ns,
        kind=SpanKind.SERVER,
        attributes=_attributes(row, operation),
        status=Status(StatusCode.ERROR, row["outcome"]) if row["failed"] else Status(),
    )
    yield request
    assert request.context is not None
    for hop, length_ns in hops.items():
        queued = (
            {"hoplens.queue_ms": row["queue_ms"]} if hop == "cluster" and row["queue_ms"] is not None else {}
        )
        estimated = {"hoplens.estimated": [f"{hop}_ms"]} if f"{hop}_ms" in row["estimated"] else {}
        yield span(hop, request.context, at_ns, at_ns + length_ns, attributes=queued | estimated)
        at_ns += length_ns
    if row["wait_ms"] is not None:
        yield span("response", request.context, at_ns, end_ns)


def _ns(ms: float) -> int:
    return max(round(ms * MILLISECOND), 0)


def _attributes(row: Mapping[str, Any], operation: str) -> dict[str, Any]:
    ttft_ms = None if row["failed"] else row["ttft_ms"]
    values = {name: row[column] for column, name in _ATTRIBUTES.items()} | {
        "gen_ai.operation.name": operation or None,
        "gen_ai.response.time_to_first_chunk": ttft_ms and ttft_ms / 1000,
        "error.type": row["outcome"] if row["failed"] else None,
        # As text, since it does not fit OTLP's signed integers.
        "hoplens.request_id": str(row["id"]),
    }
    return {name: value for name, value in values.items() if value not in (None, [])}
