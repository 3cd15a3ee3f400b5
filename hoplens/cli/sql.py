"""`hoplens sql`."""

import sys
from typing import Annotated

import typer

from hoplens.cli import options
from hoplens_schemas.errors import InputError


def sql(
    query: Annotated[
        str, typer.Argument(help="One ClickHouse statement, or - to read it from standard input.")
    ],
    db: options.Db = options.DEFAULT_DB,
    output_format: Annotated[
        str,
        typer.Option("--format", metavar="CLICKHOUSE_FORMAT", help="Such as CSVWithNames or JSONEachRow."),
    ] = "PrettyCompact",
) -> None:
    """Run a query on the database."""
    from hoplens_sql.store import Store

    text = sys.stdin.read() if query == "-" else query
    if not text.strip():
        raise InputError("the query is empty")
    with Store(db, create=False) as store:
        for block in store.formatted(text, output_format):
            sys.stdout.buffer.write(block)
    sys.stdout.flush()


def register(app: typer.Typer) -> None:
    app.command()(sql)
