"""Sending the spans of sampled requests over OTLP/HTTP, from a thread of their own."""

import logging
import os
import queue
import threading
import time
from typing import Final
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased
from prometheus_client import Counter

from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_streams.columns import equals, flags, integers
from hoplens_streams.export.spans import COLUMNS, spans

MAX_WAITING: Final = 10_000
"""Requests whose spans wait to be sent. Further ones are dropped."""
MAX_PER_S: Final = 200
"""Requests whose spans one worker sends in a second. Encoding them takes time from its stages."""
_LAST_SEND_S = 3

_SAMPLED = Counter("hoplens_export_traced_requests", "Sampled requests, by their spans' fate", ["result"])
_SENT, _FAILED, _DROPPED = (_SAMPLED.labels(result) for result in ("sent", "failed", "dropped"))

log = logging.getLogger(__name__)


class Traces:
    """Headers, certificates, compression and the timeout come from OpenTelemetry's own variables."""

    def __init__(self, url: str, share: float) -> None:
        _check(url)
        self._bound = TraceIdRatioBased.get_bound_for_rate(share)
        self._resource = Resource({"service.name": "hoplens"}).merge(OTELResourceDetector().detect())
        self._waiting: queue.Queue[dict[str, object]] = queue.Queue(MAX_WAITING)
        self._closing, self._failing = threading.Event(), False
        # Its warnings quote a header that it cannot parse, token and all. Its errors say why a send failed.
        logging.getLogger("opentelemetry").setLevel(logging.ERROR)
        logging.getLogger(OTLPSpanExporter.__module__).filters = [lambda _: not self._failing]
        try:
            self._exporter = OTLPSpanExporter(url)
        except (ValueError, OSError) as error:
            raise InputError(f"a variable OTEL_EXPORTER_OTLP_* cannot be used: {error}") from error
        self._sender = threading.Thread(target=self._send, name="otlp", daemon=True)
        self._sender.start()

    def add(self, batch: Batch) -> None:
        if batch.record is not REQUESTS:
            return
        table = batch.table
        wanted = flags(table, "trace_sampled") & ~equals(table, "kind", "probe")
        rows = np.flatnonzero(wanted & table["trace_id"].is_valid() & table["parent_span_id"].is_valid())
        # By the trace's id, as OpenTelemetry's sampler does, so that all workers keep the same traces whole.
        rows = rows[[int(trace[16:], 16) < self._bound for trace in table["trace_id"].take(rows).to_pylist()]]
        room = MAX_WAITING - self._waiting.qsize()
        _DROPPED.inc(len(rows[room:]))
        kept = table.select(COLUMNS).take(rows[:room])
        kept = kept.set_column(COLUMNS.index("start"), "start", pa.array(integers(kept, "start")))
        for row in kept.to_pylist():
            self._waiting.put(row)

    def close(self) -> None:
        self._closing.set()
        self._sender.join(_LAST_SEND_S)

    def _send(self) -> None:
        due_at = 0.0
        while not self._closing.wait(due_at - time.monotonic()) or not self._waiting.empty():
            due_at = time.monotonic() + 1
            rows = [self._waiting.get() for _ in range(min(self._waiting.qsize(), MAX_PER_S))]
            if not rows:
                continue
            result = self._exporter.export([span for row in rows for span in spans(row, self._resource)])
            failed = result is not SpanExportResult.SUCCESS
            (_FAILED if failed else _SENT).inc(len(rows))
            if failed != self._failing:
                log.warning(
                    "spans are dropped until the OTLP endpoint takes them"
                    if failed
                    else "spans are sent again"
                )
            self._failing = failed


def _check(url: str) -> None:
    """The URL is not quoted, since it may hold a secret."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError("--otlp: expected the URL of an OTLP/HTTP receiver, such as http://host:4318")
    if "@" in parts.netloc or parts.query:
        raise InputError("--otlp: the URL may hold no login or query. Put it in OTEL_EXPORTER_OTLP_HEADERS")
    variable = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
    if os.environ.get(variable, os.environ.get(variable.replace("TRACES_", ""))) == "grpc":
        raise InputError(
            f"--otlp: spans go by HTTP, not gRPC. Set {variable}=http/protobuf, and use the HTTP port"
        )
