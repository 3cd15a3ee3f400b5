"""`hoplens demo`."""

from typing import Annotated

import typer


def demo(
    db: Annotated[str, typer.Option(metavar="DIR", help="Where to keep the results.")] = "hoplens-demo",
) -> None:
    """Find the slow replica in a real recording of vLLM behind HAProxy, and analyze a simulated cluster."""
    from hoplens.demo.run import run_demo

    run_demo(db)


def register(app: typer.Typer) -> None:
    app.command()(demo)
