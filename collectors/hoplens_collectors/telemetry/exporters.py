"""The kinds of Prometheus endpoint, and scraping one."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from urllib.parse import urlsplit

from hoplens_collectors.engine.dialects import dialects
from hoplens_collectors.engine.metrics import Engines
from hoplens_collectors.gpu.amd import Amd
from hoplens_collectors.gpu.dcgm import Dcgm
from hoplens_collectors.host.node_exporter import NodeExporter
from hoplens_collectors.http_client import request
from hoplens_collectors.sampling.prometheus import Exporter, Scrape, parse_line, spellings
from hoplens_collectors.sampling.rows import Rows
from hoplens_collectors.switch.metrics import switch_exporters
from hoplens_schemas.site import telemetry

MAX_SERIES = 100_000
_NOT_COMMENT = re.compile(r"^[^#\n].*", re.MULTILINE)
_SAMPLE_NAME = re.compile(r"^([A-Za-z_:][\w:]{0,200})(?:\{| +[-+\d.N])", re.MULTILINE | re.ASCII)


class Exporters:
    """Every kind of exporter, for one endpoint. Those whose metrics it has give rows."""

    def __init__(
        self,
        settings: telemetry.Telemetry,
        name: str,
        instance: str = "",
        *,
        port: int | None = None,
        metrics_port: int | None = None,
    ) -> None:
        engines = Engines(dialects(settings.applications), instance, port, metrics_port)
        self.each: list[Exporter] = [Dcgm(), Amd(), NodeExporter(), engines]
        self.each += switch_exporters(settings.switches, name)

    @cached_property
    def wanted(self) -> dict[str, str]:
        return spellings(name for exporter in self.each for name in exporter.names | exporter.extras)

    def rows(self, scrape: Scrape) -> Rows:
        present = (exporter for exporter in self.each if not exporter.names.isdisjoint(scrape.metrics))
        return [row for exporter in present for row in exporter.rows(scrape)]


class Endpoint:
    """A source that scrapes one URL."""

    def __init__(self, name: str, server: telemetry.Scrape, settings: telemetry.Telemetry) -> None:
        self._server = server
        self._path = "" if urlsplit(server.url).path else "/metrics"
        self._timeout_s = settings.timeout_s
        self._exporters = Exporters(
            settings, name, name, port=server.port, metrics_port=urlsplit(server.url).port
        )

    def __call__(self) -> Rows:
        text = request(self._server, self._timeout_s, path=self._path).decode(errors="replace")
        scrape = Scrape(time.monotonic())
        samples = (parse_line(line[0], self._exporters.wanted) for line in _NOT_COMMENT.finditer(text))
        for count, sample in enumerate(filter(None, samples), 1):
            if count > MAX_SERIES:
                raise OSError(f"it has over {MAX_SERIES:,} series of the metrics that are read")
            scrape.add(*sample[:3])
        if not (rows := self._exporters.rows(scrape)):
            raise OSError(nothing_known_in(text))
        return rows


def nothing_known_in(text: str) -> str:
    if names := _SAMPLE_NAME.findall(text[: 1 << 20]):
        return nothing_known(names)
    start = next(filter(str.strip, _NOT_COMMENT.findall(text[:10_000])), None)
    return f"it holds no metrics, but {start!r:.60}" if start else "it holds no metrics"


def nothing_known(names: Iterable[str]) -> str:
    """Names the largest families, since their prefix tells what was scraped."""
    names = sorted(set(names))
    families = Counter(re.split("[_:]", name)[0] for name in names)
    examples = (
        next(name for name in names if name.startswith(first)) for first, _ in families.most_common(3)
    )
    count = "1 metric" if len(names) == 1 else f"{len(names):,} metrics"
    return (
        f"no metric in it is known or mapped in the site file; it has {count}, such as {', '.join(examples)}"
    )
