"""`hoplens collect kubernetes`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from hoplens.cli import live_options, options
from hoplens_schemas.errors import InputError


def kubernetes(
    kubeconfig: Annotated[
        Path | None,
        typer.Option("--kubeconfig", metavar="FILE", help="Default: kubectl's, else the pod's own account."),
    ] = None,
    context: Annotated[
        str | None, typer.Option("--context", metavar="NAME", help="Default: the kubeconfig's current one.")
    ] = None,
    scrape_interval: Annotated[
        float,
        typer.Option(
            "--scrape-interval", metavar="SECONDS", help="Time between scrapes of an engine; 0 for none."
        ),
    ] = 5,
    config: options.Config = None,
    kafka: live_options.Kafka = None,
    out: live_options.Out = None,
    listen: live_options.Listen = None,
) -> None:
    """Publish which pod has which address, what happens to pods, and engines' metrics. Run one a cluster."""
    if not (math.isfinite(scrape_interval) and scrape_interval >= 0):
        raise InputError(f"--scrape-interval: expected seconds, or 0, got {scrape_interval}")
    from hoplens_collectors.discovery.api import log_in
    from hoplens_collectors.discovery.collector import DiscoveryCollector
    from hoplens_collectors.discovery.engines import Engines
    from hoplens_collectors.publish import open_publisher
    from hoplens_collectors.service import run_service
    from hoplens_schemas.site import load_site

    site, api = load_site(config), log_in(kubeconfig, context)
    engines = Engines(site.telemetry, scrape_interval) if scrape_interval else None
    with (
        run_service("kubernetes", listen) as service,
        open_publisher(
            "kubernetes/cluster", kafka=kafka, out=out, settings=site.worker, stop=service.stop
        ) as publisher,
    ):
        collector = DiscoveryCollector(api, engines, service.stop)
        service.checks += [collector.problem, publisher.problem]
        for report in collector.reports():
            if report.watermark_ns < publisher.watermark_ns:
                publisher.start_over()
            publisher.publish(report)


def register(app: typer.Typer) -> None:
    app.command()(kubernetes)
