"""`hoplens explain`."""

from typing import Annotated

import typer

from hoplens.cli import options


def explain(
    wanted: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]",
            help="An incident or request id, X-Request-Id or trace id. Default: the newest incident.",
        ),
    ] = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Tell the story of one incident or request."""
    from hoplens.explain import explain as story
    from hoplens_sql.connect import shown
    from hoplens_sql.store import Store, query_errors

    with query_errors(), Store(db, create=False) as store:
        print(story(store, wanted, shown(db)))


def register(app: typer.Typer) -> None:
    app.command()(explain)
