"""The site file's settings for host telemetry."""

import difflib
import re
from collections.abc import Mapping
from datetime import timedelta, timezone, tzinfo
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field

from hoplens_schemas.site.values import Section

ENGINE_LEVELS = ("running", "waiting", "kv_cache_usage", "prefix_hit_ratio")
ENGINE_COUNTS = ("preemptions", "prompt_tokens", "output_tokens", "requests", "failures")
ENGINE_MEANS = (
    "queue_ms",
    "prefill_ms",
    "decode_ms",
    "compute_ms",
    "ttft_ms",
    "tpot_ms",
    "request_ms",
    "rdma_completion_ms",
)
SWITCH_LEVELS = ("queue_bytes", "peak_queue_bytes")
SWITCH_COUNTS = ("rx_bytes", "tx_bytes", "drops", "ecn_marked", "rx_pause_frames", "tx_pause_frames")


def check_url(url: str) -> str:
    """The messages leave the URL out, since it may hold a secret."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[^!-~]", url):
        raise ValueError("expected an http or https URL, such as http://127.0.0.1:9400/metrics")
    if "@" in parts.netloc:
        raise ValueError("a URL may not hold credentials: name a token_file in the site file")
    return url


def zone_of(name: str) -> tzinfo:
    """By its name, or by its offset from UTC."""
    try:
        if parts := re.fullmatch(r"(?:UTC)?([+-])(\d\d?)(?::?(\d\d))?", name):
            offset = timedelta(hours=int(parts[2]), minutes=int(parts[3] or 0))
            return timezone(-offset if parts[1] == "-" else offset)
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"expected a time zone such as UTC, Europe/Berlin or +02:00, got {name!r}") from None


def _check_zone(name: str) -> str:
    zone_of(name)
    return name


def _check_selector(text: str) -> str:
    matcher = r'\s*\w+\s*(?:=|!=|=~|!~)\s*"(?:[^"\\]|\\.)*"\s*'
    if not re.fullmatch(f"{matcher}(?:,{matcher})*|", text := text.strip().strip("{}")):
        raise ValueError(f'expected label matchers such as cluster="a",namespace=~"llm.*", got {text!r}')
    return text


def _check_metric(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_:][A-Za-z0-9_:]*", name):
        raise ValueError(f"expected a metric's name alone, with any labels under `labels`, got {name!r}")
    return name


class Metric(Section):
    """A Prometheus metric. A bare string stands for its name."""

    metric: Annotated[str, AfterValidator(_check_metric)]
    """Its name. For a column in ms, that of a histogram or summary, without _sum or _count."""
    labels: dict[str, str] = {}
    """Take only the series with these labels."""
    scale: float | None = Field(default=None, gt=0)
    """What to multiply by to get the column's unit. Defaults to 1000 for a column in ms, else 1."""


def _columns(*known: str) -> AfterValidator:
    def check(names: Mapping[str, Metric]) -> Mapping[str, Metric]:
        for name in names.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(known)}"
            raise ValueError(f"{name!r} is no column; {hint}")
        return names

    return AfterValidator(check)


_Metric = Annotated[Metric, BeforeValidator(lambda m: {"metric": m} if isinstance(m, str) else m)]


class Server(Section):
    """An HTTP server that `collect host` asks."""

    url: Annotated[str, AfterValidator(check_url)]
    """Its address. Redirects and proxies are not followed."""
    token_file: Path | None = None
    """A file that holds a bearer token. It is read for each request."""
    ca_file: Path | None = None
    """The certificates to trust. Defaults to the system's."""


class Scrape(Server):
    """A Prometheus endpoint: dcgm-exporter, node_exporter, an engine or a switch's exporter."""

    node: str | None = None
    """The one node whose collector scrapes it. Defaults to every node."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """The port on which this engine serves requests. Defaults to the URL's for vLLM."""
    interval_s: float | None = Field(default=None, gt=0)
    """How often to scrape it. Defaults to `--interval`."""


class Prometheus(Section):
    """How to ask the Prometheus that `--telemetry URL` or `collect host --prometheus` names."""

    token_file: Path | None = None
    """A file that holds a bearer token. It is read for each request."""
    ca_file: Path | None = None
    """The certificates to trust. Defaults to the system's."""
    select: Annotated[str, AfterValidator(_check_selector)] = ""
    """Label matchers that every series must meet, such as `cluster="a"`."""
    delay_s: float = Field(default=10, ge=0, le=300)
    """How long Prometheus may take to store a scrape. Workers wait this much longer for each request."""


class Application(Section):
    """The metrics of an engine or other program that hoplens does not know."""

    names: Annotated[dict[str, _Metric], _columns(*ENGINE_LEVELS, *ENGINE_COUNTS, *ENGINE_MEANS)]
    """A metric for each column of `engine_samples` that it can fill."""
    model_label: str = "model"
    """The label that names the model."""


class Switch(Section):
    """The metrics of a switch, or of all switches behind one exporter."""

    names: Annotated[dict[str, _Metric], _columns(*SWITCH_LEVELS, *SWITCH_COUNTS)]
    """A metric for each column of `switch_samples` that it can fill."""
    switch_label: str | None = None
    """The label that names the switch. Without it the switch is named as this table is."""
    port_label: str = "interface"
    """The label that names the port."""
    queue_label: str = "queue"
    """The label that names the queue or priority."""
    nodes: dict[str, str] = {}
    """The node on each port, by `port` or by `switch/port`."""


class Telemetry(Section):
    """Where telemetry comes from and how it is joined."""

    max_age_s: float = Field(default=30, gt=0, le=3600)
    """A sample older than this at a request's start is stale, and the request gets NULL."""
    history_s: float = Field(default=900, gt=0, le=86_400)
    """How far back the join remembers. A request reported longer than this after its start gets NULL."""
    timeout_s: float = Field(default=5, gt=0, le=600)
    """How long a source of `collect host` may take before it counts as hung."""
    scrape: dict[str, Scrape] = {}
    """Prometheus endpoints. Their kind is told from their content."""
    prometheus: Prometheus = Prometheus()
    applications: dict[str, Application] = {}
    """Name maps for `engine_samples`."""
    switches: dict[str, Switch] = {}
    """Name maps for `switch_samples`."""
    slurm: bool = False
    """Whether `collect host` asks squeue and sacct for the node's jobs."""
    kubernetes: Server | None = None
    """The API server that `collect host` asks for the node's pods."""
    timezone: Annotated[str, AfterValidator(_check_zone)] | None = None
    """The zone of times in files that give none, such as Europe/Berlin or +02:00. Defaults to UTC."""
    date_order: Literal["day-first", "month-first"] | None = None
    """How to read a date such as 03/04/2025, in a file that does not settle it."""
    untimed_interval_s: float = Field(default=1, ge=0.001, le=86_400)
    """The spacing of a file's samples where they have no times. The last one takes the file's time."""
