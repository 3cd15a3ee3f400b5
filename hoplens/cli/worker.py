"""`hoplens worker`."""

import os
from typing import Annotated

import typer

from hoplens.cli import live_options, options
from hoplens_schemas.errors import InputError

Otlp = Annotated[
    str | None,
    typer.Option(
        "--otlp",
        envvar="OTEL_EXPORTER_OTLP_ENDPOINT",
        metavar="URL",
        help="Send spans of requests with a sampled traceparent to this OTLP/HTTP receiver.",
    ),
]
OtlpShare = Annotated[
    float,
    typer.Option("--otlp-share", metavar="RATIO", help="The share of those traces to send, from 0 to 1."),
]


def worker(
    kafka: live_options.Kafka = None,
    db: options.Db = options.DEFAULT_DB,
    config: options.Config = None,
    servers: options.Servers = None,
    storage: options.StorageServers = None,
    link_rate: options.LinkRate = None,
    listen: live_options.Listen = None,
    otlp: Otlp = None,
    otlp_share: OtlpShare = 1.0,
) -> None:
    """Run the stages over Kafka, and store their results. Several workers share the work."""
    from hoplens_streams.worker.heap import keep_freed_memory

    keep_freed_memory()
    from hoplens_collectors.service import run_service
    from hoplens_schemas.kafka import Kafka
    from hoplens_schemas.site import load_site

    if not kafka:
        raise InputError("give --kafka ADDR, or set HOPLENS_KAFKA")
    if not 0 <= otlp_share <= 1:
        raise InputError(f"--otlp-share: expected a share from 0 to 1, got {otlp_share:g}")
    site = load_site(config, servers or (), storage or (), link_rate)
    cluster = Kafka.at(kafka)
    with run_service("worker", listen) as service:
        service.checks = [lambda: "starting"]
        from hoplens_streams.export.running import incident_gauges, request_exporters
        from hoplens_streams.worker.main import Process, open_store

        with request_exporters(traces_url(otlp), otlp_share) as exporters, open_store(db, site) as store:
            running = Process(site, cluster, store, exporters)
            service.checks = [running.problem]
            with incident_gauges(store, running.leads):
                running.run(service.stop)


def traces_url(base: str | None) -> str | None:
    """As in OpenTelemetry's exporters, the variable for traces is a whole URL, and wins over the other."""
    whole = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not base or (whole and base == os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")):
        return whole
    return base.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"


def register(app: typer.Typer) -> None:
    app.command()(worker)
