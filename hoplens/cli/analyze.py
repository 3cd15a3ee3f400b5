"""`hoplens analyze`."""

from typing import Annotated

import typer

from hoplens.cli import options


def analyze(
    capture: Annotated[
        list[str] | None,
        typer.Argument(help="The edge tap's capture: one or more files, a folder, or - for standard input."),
    ] = None,
    tap: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=FILE",
            help="A tap's file, folder or pattern. "
            "NAME is edge, cluster, storage, node.NODE or in the site file.",
        ),
    ] = None,
    telemetry: Annotated[
        list[str] | None, typer.Option(metavar="[NODE=]PATH", help="A telemetry file, or a folder of them.")
    ] = None,
    config: options.Config = None,
    server: options.Servers = None,
    storage: options.StorageServers = None,
    link_rate: options.LinkRate = None,
    db: options.Db = options.DEFAULT_DB,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write an HTML report on these inputs.")
    ] = None,
) -> None:
    """Find where each request in these captures spent its time, and store the results."""
    from hoplens_collectors.packets.taps import parse_taps
    from hoplens_schemas.site import load_site

    site = load_site(config, server or (), storage or (), link_rate)
    taps: dict[str, str | tuple[str, ...]] = {
        **parse_taps([f"edge={first}" for first in (capture or [])[:1]] + (tap or []))
    }
    if capture and len(capture) > 1:
        taps["edge"] = tuple(capture)
    if report is not None:
        from hoplens.report.output import check_output

        check_output(report, stdout=False)

    from hoplens.analysis.terminal import analyze_and_print, print_next_step

    if analyze_and_print(site, taps, telemetry or (), db, report).rows["requests"]:
        print_next_step(db)


def register(app: typer.Typer) -> None:
    app.command()(analyze)
