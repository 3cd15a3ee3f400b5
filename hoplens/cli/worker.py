"""`hoplens worker`."""

import typer

from hoplens.cli import live_options, options
from hoplens_schemas.errors import InputError


def worker(
    kafka: live_options.Kafka = None,
    db: options.Db = options.DEFAULT_DB,
    config: options.Config = None,
    servers: options.Servers = None,
    storage: options.StorageServers = None,
    link_rate: options.LinkRate = None,
    listen: live_options.Listen = None,
) -> None:
    """Run the stages over Kafka, and store their results. Several workers share the work."""
    from hoplens_streams.worker.heap import keep_freed_memory

    keep_freed_memory()
    from hoplens_collectors.service import run_service
    from hoplens_schemas.kafka import Kafka
    from hoplens_schemas.site import load_site

    if not kafka:
        raise InputError("give --kafka ADDR, or set HOPLENS_KAFKA")
    site = load_site(config, servers or (), storage or (), link_rate)
    cluster = Kafka.at(kafka)
    with run_service("worker", listen) as service:
        service.checks = [lambda: "starting"]
        from hoplens_streams.worker.main import Process, open_store

        with open_store(db, site) as store:
            running = Process(site, cluster, store)
            service.checks = [running.problem]
            running.run(service.stop)


def register(app: typer.Typer) -> None:
    app.command()(worker)
