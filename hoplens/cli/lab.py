"""`hoplens lab`."""

from pathlib import Path
from typing import Annotated

import typer

from hoplens.cli import live_options, options
from hoplens.cli.collect_packets import packets
from hoplens_schemas.errors import InputError


def up(
    folder: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Where the lab keeps its data, logs and lab.env.")
    ] = Path("hoplens-lab"),
    services_only: Annotated[
        bool, typer.Option("--services-only", help="Start only Kafka and ClickHouse.")
    ] = False,
    config: options.Config = None,
    listen: live_options.Listen = None,
) -> None:
    """Run Kafka, ClickHouse, a worker and replaying collectors on loopback. Needs Java 17 and Maven."""
    from hoplens.lab.up import run_lab
    from hoplens_collectors.service import run_service

    with run_service("lab", listen) as service:
        run_lab(folder, config, service, services_only=services_only)


def replay(kafka: live_options.Kafka = None) -> None:
    """Publish the recording that ships with hoplens."""
    from hoplens import demo

    packets(taps=[f"{tap}={path}" for tap, path in demo.TAPS.items()], config=demo.SITE_FILE, kafka=kafka)


def simulate(kafka: live_options.Kafka = None, listen: live_options.Listen = None) -> None:
    """Publish the demo's simulated cluster as if it were live, until stopped. Its names start with sim-."""
    from hoplens.lab.simulation import LABELS, live_reports
    from hoplens_collectors.publish import open_publisher
    from hoplens_collectors.service import run_service

    if not kafka:
        raise InputError("give --kafka ADDR, or set HOPLENS_KAFKA")
    with (
        run_service("simulate", listen) as service,
        open_publisher("simulated", kafka=kafka, out=None, stop=service.stop, labels=LABELS) as publisher,
    ):
        service.checks = [publisher.problem]
        for report in live_reports(service.stop):
            publisher.publish(report)


def register(app: typer.Typer) -> None:
    lab = typer.Typer(help="The whole stack on this machine.", no_args_is_help=True, rich_markup_mode=None)
    lab.command()(up)
    lab.command()(replay)
    lab.command()(simulate)
    app.add_typer(lab, name="lab")
