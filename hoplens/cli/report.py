"""`hoplens report`."""

from typing import Annotated

import typer

from hoplens.arguments import parse_range
from hoplens.cli import options


def report(
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="FILE", help="Where to write it; - is standard output.")
    ] = "hoplens-report.html",
    during: Annotated[
        str | None,
        typer.Option(
            "--range",
            metavar="FROM..TO",
            help="The time to cover. Default: all. ISO 8601 times, UTC unless they name a zone.",
        ),
    ] = None,
    service: Annotated[str | None, typer.Option(metavar="NAME", help="Only this service.")] = None,
    request: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Draw this request first: its id, X-Request-Id or trace id."),
    ] = None,
    config: options.Config = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Write one HTML file that works offline: the verdict, the charts behind it, and advice."""
    start, end = (None, None) if during is None else parse_range("--range", during)

    from hoplens.report import write_report
    from hoplens.report.output import STDOUT

    write_report(out, db=db, config=config, start=start, end=end, service=service, request=request)
    if out != STDOUT:
        print(out)


def register(app: typer.Typer) -> None:
    app.command()(report)
