"""The kinds of Prometheus endpoint, and scraping one."""

import re
import time
from urllib.parse import urlsplit

from hoplens_collectors.engine.dialects import dialects
from hoplens_collectors.engine.metrics import Engine
from hoplens_collectors.gpu.dcgm import Dcgm
from hoplens_collectors.host.node_exporter import NodeExporter
from hoplens_collectors.sampling.fetch import fetch
from hoplens_collectors.sampling.prometheus import Exporter, Scrape, parse_line
from hoplens_collectors.sampling.rows import Rows
from hoplens_collectors.switch.metrics import switch_exporters
from hoplens_schemas.site import telemetry

MAX_SERIES = 100_000
_NOT_COMMENT = re.compile(r"^[^#\n].*", re.MULTILINE)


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
        engines = (
            Engine(dialect, instance, port or (metrics_port if dialect.serves_on_metrics_port else None))
            for dialect in dialects(settings.applications)
        )
        self.each: list[Exporter] = [Dcgm(), NodeExporter(), *engines]
        self.each += switch_exporters(settings.switches, name)
        self.wanted = frozenset(name for exporter in self.each for name in exporter.names | exporter.extras)


class Endpoint:
    """A source that scrapes one URL."""

    def __init__(self, name: str, server: telemetry.Scrape, settings: telemetry.Telemetry) -> None:
        self._server = server
        self._timeout_s = settings.timeout_s
        self._exporters = Exporters(
            settings, name, name, port=server.port, metrics_port=urlsplit(server.url).port
        )

    def __call__(self) -> Rows:
        text = fetch(self._server, self._timeout_s)
        scrape = Scrape(time.monotonic())
        samples = (parse_line(line[0], self._exporters.wanted) for line in _NOT_COMMENT.finditer(text))
        for count, sample in enumerate(filter(None, samples), 1):
            if count > MAX_SERIES:
                raise OSError(f"it has over {MAX_SERIES:,} series of the metrics that are read")
            scrape.add(*sample[:3])
        present = [e for e in self._exporters.each if not e.names.isdisjoint(scrape.metrics)]
        if not present:
            raise OSError("it has no metric that is known or that the site file maps")
        return [row for exporter in present for row in exporter.rows(scrape)]
