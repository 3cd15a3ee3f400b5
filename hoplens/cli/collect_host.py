"""`hoplens collect host`."""

import math
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from hoplens.cli import live_options, options
from hoplens_schemas.errors import InputError

if TYPE_CHECKING:
    from hoplens_schemas.site.telemetry import Telemetry

_LEAST_INTERVAL_S = 0.01


def host(
    node: Annotated[
        str | None,
        typer.Option(
            "--node",
            envvar="HOPLENS_NODE",
            metavar="NAME",
            help="This machine's name in the site file, or else the address that it serves on. "
            "Default: its host name.",
        ),
    ] = None,
    root: Annotated[
        Path, typer.Option("--root", metavar="DIR", help="Stands in for / when reading sys/ and proc/.")
    ] = Path("/"),
    interval: Annotated[
        float, typer.Option("--interval", metavar="SECONDS", help="Time between samples.")
    ] = 1,
    count: Annotated[
        int | None,
        typer.Option("--count", metavar="N", help="Stop after N samples. Increases and rates need two."),
    ] = None,
    scrape: Annotated[
        list[str] | None,
        typer.Option(
            "--scrape",
            metavar="[NAME=]URL",
            help="A Prometheus endpoint: an engine, a GPU exporter, node_exporter, or one with a name map.",
        ),
    ] = None,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Ask squeue and sacct for this node's jobs.")
    ] = False,
    kubernetes: Annotated[
        str | None,
        typer.Option(
            "--kubernetes",
            metavar="URL",
            help="Ask this API server for the node's pods. In a pod: https://kubernetes.default.svc.",
        ),
    ] = None,
    prometheus: Annotated[
        str | None,
        typer.Option(
            "--prometheus",
            metavar="URL",
            help="Sample nothing here, and follow this Prometheus for all nodes. Run one such collector.",
        ),
    ] = None,
    config: options.Config = None,
    kafka: live_options.Kafka = None,
    out: live_options.Out = None,
    listen: live_options.Listen = None,
) -> None:
    """Sample this machine's GPUs, RDMA NICs, storage, CPUs, engines and jobs."""
    if not (math.isfinite(interval) and _LEAST_INTERVAL_S <= interval <= 86_400):
        raise InputError(f"--interval: expected seconds from {_LEAST_INTERVAL_S} to 86400, got {interval}")
    if count is not None and count < 1:
        raise InputError(f"--count: expected 1 or more, got {count}")
    if not root.is_dir():
        raise InputError(f"--root {root}: no such directory")
    if node is not None and not (node.strip() and node.isprintable()):
        raise InputError(f"--node: expected a name, got {node!r}")
    if prometheus is not None and (scrape or slurm or kubernetes):
        raise InputError("--prometheus samples nothing here: run another collector for the other flags")
    _load_arrow_alone()
    from hoplens.host_names import host_names
    from hoplens_collectors.publish import open_publisher
    from hoplens_collectors.service import run_service
    from hoplens_collectors.telemetry.daemon import HostCollector
    from hoplens_collectors.telemetry.follower import Follower
    from hoplens_collectors.telemetry.sources import host_runners
    from hoplens_schemas.site import load_site

    site = load_site(config)
    settings = _with_flags(site.telemetry, scrape or [], slurm, kubernetes)
    name, scheduler_name = host_names(site, node)
    url = None if prometheus is None else _checked("--prometheus", prometheus)
    with (
        run_service("host", listen) as service,
        open_publisher(
            f"{'prometheus' if url else 'host'}/{name}",
            kafka=kafka,
            out=out,
            settings=site.worker,
            stop=service.stop,
        ) as publisher,
    ):
        service.checks.append(publisher.problem)
        if url:
            reports = Follower(url, name, site, interval).reports(service.stop, count)
        else:
            runners = host_runners(str(root.absolute()).rstrip("/"), name, scheduler_name, settings)
            reports = HostCollector(name, runners, interval, settings.timeout_s).reports(service.stop, count)
        for report in reports:
            if report.watermark_ns < publisher.watermark_ns:
                publisher.start_over()
            publisher.publish(report)


def _checked(flag: str, url: str) -> str:
    from hoplens_schemas.site.telemetry import check_url

    try:
        return check_url(url)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None


def _with_flags(
    settings: "Telemetry", scrapes: list[str], slurm: bool, kubernetes: str | None
) -> "Telemetry":
    from hoplens_schemas.site.telemetry import Scrape, Server

    endpoints = dict(settings.scrape)
    for spec in scrapes:
        parts = re.fullmatch(r"([\w.-]+)=(.*)", spec)
        url = _checked("--scrape", parts[2] if parts else spec)
        name = parts[1] if parts else urlsplit(url).netloc
        if name in endpoints:
            raise InputError(f"--scrape: two endpoints are called {name}; give each its own NAME=")
        endpoints[name] = Scrape(url=url)
    server = Server(url=_checked("--kubernetes", kubernetes)) if kubernetes else settings.kubernetes
    return settings.model_copy(
        update={"scrape": endpoints, "slurm": slurm or settings.slurm, "kubernetes": server}
    )


class _WithoutHeavyPackages:
    """An import hook under which NumPy and pandas seem not to be installed."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in ("numpy", "pandas"):
            raise ModuleNotFoundError(name=name)


def _load_arrow_alone() -> None:
    """Arrow loads NumPy and pandas wherever they are installed, which takes 50 MB."""
    if "pyarrow" in sys.modules:
        return
    # Its own allocator would keep another 4 MB.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    hook = _WithoutHeavyPackages()
    sys.meta_path.insert(0, hook)
    try:
        import pyarrow as pa

        # It looks for pandas once, at its first conversion.
        pa.array([0])
    finally:
        sys.meta_path.remove(hook)


def register(app: typer.Typer) -> None:
    app.command()(host)
