"""`hoplens demo`."""

from typing import Annotated

import typer


def demo(
    db: Annotated[str, typer.Option(metavar="DIR", help="Where to keep the results.")] = "hoplens-demo",
) -> None:
    """Analyze a real recording that ships with hoplens."""
    from hoplens import demo as recording
    from hoplens.analysis.terminal import analyze_and_print, print_next_step
    from hoplens_schemas.site import load_site

    print(recording.DESCRIPTION, flush=True)
    analyze_and_print(load_site(recording.SITE_FILE), recording.TAPS, (), db)
    print_next_step(db)


def register(app: typer.Typer) -> None:
    app.command()(demo)
