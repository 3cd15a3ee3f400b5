"""`hoplens explain`."""

from typing import Annotated

import typer

from hoplens.cli import options


def explain(
    wanted: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]", help="The id of an incident or a request. Default: the newest incident."
        ),
    ] = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Tell the story of one incident or request."""
    from hoplens.explain import explain as story
    from hoplens_sql.store import Store, query_errors

    with query_errors(), Store(db, create=False) as store:
        print(story(store, wanted))


def register(app: typer.Typer) -> None:
    app.command()(explain)
