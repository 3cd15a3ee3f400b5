"""`--telemetry URL`: the captures' span of time, from Prometheus."""

from datetime import UTC, datetime
from urllib.parse import parse_qsl, urlsplit

from hoplens_collectors.sampling.times import epoch_ns
from hoplens_collectors.telemetry.local_time import CaptureSpan, Span, span_text
from hoplens_collectors.telemetry.nodes import NodeNames
from hoplens_collectors.telemetry.prometheus_api import LEAD_NS, PrometheusReader
from hoplens_collectors.telemetry.targets import Found
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Site
from hoplens_schemas.site.telemetry import check_url

MAX_DAYS = 31


def read(url: str, site: Site, nodes: NodeNames, capture_span: CaptureSpan) -> tuple[str, Found]:
    """The server's name for messages, and its rows. `?start=...&end=...` gives another span."""
    try:
        parts = urlsplit(check_url(url))
        span = _span(parts.query, capture_span)
    except ValueError as error:
        raise InputError(f"--telemetry: {error}") from None
    return parts.netloc, _rows(PrometheusReader(url.partition("?")[0], site, nodes), parts.netloc, span)


def _span(query: str, capture_span: CaptureSpan) -> Span:
    # In a time, + is the sign of its zone and no space.
    given = dict(parse_qsl(query.replace("+", "%2B")))
    if given.keys() == {"start", "end"}:
        span = _time(given["start"]), _time(given["end"])
    elif not given and (captures := capture_span()):
        span = captures[0] - LEAD_NS, captures[1] + 15 * SECOND
    else:
        raise ValueError(
            "a URL needs a capture file beside it, or a span of its own and no other parameters, as in "
            "http://prometheus:9090?start=2025-03-15T13:00Z&end=2025-03-15T14:00Z"
        )
    if not 0 < span[1] - span[0] <= MAX_DAYS * 86_400 * SECOND:
        raise ValueError(f"expected a span of up to {MAX_DAYS} days, got {span_text(span)} UTC")
    return span


def _time(text: str) -> int:
    if text.replace(".", "").isdigit():
        return epoch_ns(text)
    moment = datetime.fromisoformat(text)
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) * SECOND


def _rows(reader: PrometheusReader, name: str, span: Span) -> Found:
    found = False
    try:
        names = reader.known_names(*span)
        for row in reader.rows(names, *span):
            found = True
            yield row
        if not found:
            raise OSError(f"it knows {', '.join(names[:3])}, but no sample of that time fits the settings")
    except OSError as error:
        raise InputError(f"{name}, for {span_text(span)} UTC: {error}") from None
