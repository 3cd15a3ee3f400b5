"""`hoplens schema`."""

from typing import Annotated

import typer


def schema(
    cluster: Annotated[
        str | None,
        typer.Option("--cluster", metavar="NAME", help="Replicate every table over this ClickHouse cluster."),
    ] = None,
) -> None:
    """Print the SQL that makes the database. Workers and `analyze` run it themselves on one server."""
    from hoplens_sql import ddl, migrate, replicated

    statements = [
        migrate.CREATE_HISTORY,
        *(statement for step in migrate.sql_files("migrations").values() for statement in step),
        *migrate.view_statements(),
    ]
    if cluster is None:
        statements.insert(0, f"CREATE DATABASE IF NOT EXISTS {ddl.DATABASE}")
    else:
        statements = [replicated.create_database(cluster), *map(replicated.replicated, statements)]
    print(*(f"{statement};\n" for statement in statements), sep="\n", end="")


def register(app: typer.Typer) -> None:
    app.command()(schema)
