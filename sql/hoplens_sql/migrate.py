"""Bringing a database up to this release: migrations once each, views when they change, retention."""

import hashlib
import re
from collections.abc import Callable
from importlib import resources

from clickhouse_connect.driver.client import Client

from hoplens_schemas.errors import InputError
from hoplens_schemas.records import all_records
from hoplens_schemas.records.requests import REQUESTS
from hoplens_sql import ddl, replicated, retention, sketches
from hoplens_sql.rollup import Rollup

_HISTORY = f"{ddl.DATABASE}.schema_history"
CREATE_HISTORY = (
    f"CREATE TABLE IF NOT EXISTS {_HISTORY} (`step` String, `checksum` String, "
    "`applied` DateTime64(6, 'UTC') DEFAULT now64(6)) ENGINE = ReplacingMergeTree(applied) ORDER BY step"
)
_VIEWS_STEP = "views"
_REQUEST_COLUMNS = "/* the columns of requests */"


def sql_files(folder: str) -> dict[str, list[str]]:
    """The statements of each file in one of this package's folders, in the order of their names."""
    directory = resources.files("hoplens_sql") / folder
    files = sorted(directory.iterdir(), key=lambda file: file.name) if directory.is_dir() else []
    return {
        file.name.removesuffix(".sql"): _statements(file.read_text(encoding="utf-8"))
        for file in files
        if file.name.endswith(".sql")
    }


def view_statements() -> list[str]:
    """One view per stored record, the rollups, then the views in `views/`, which may read those."""
    plain = [ddl.create_view(record) for record in all_records().values() if record.stored]
    derived = [
        statement.replace(_REQUEST_COLUMNS, ddl.view_columns(REQUESTS))
        for statements in sql_files("views").values()
        for statement in statements
    ]
    return plain + sketches.create_views() + derived


def migrate(client: Client, retention_days: int | None = None, live: bool = True) -> list[str]:
    """Apply what is missing and return the names of those steps.

    ClickHouse has no transactions over DDL, so every statement must be safe to run twice. Without
    `retention_days` a database keeps its own; a new one gets the default if it is `live`, and else no limit.
    """
    client.command(f"CREATE DATABASE IF NOT EXISTS {ddl.DATABASE}", use_database=False)
    engine = client.command(
        f"SELECT engine FROM system.databases WHERE name = '{ddl.DATABASE}'", use_database=False
    )
    adapt: Callable[[str], str] = replicated.replicated if engine == "Replicated" else str
    client.command(adapt(CREATE_HISTORY), use_database=False)
    done = {
        row[0]: row[1] for row in client.query(f"SELECT step, checksum FROM {_HISTORY} FINAL").result_rows
    }
    migrations = sql_files("migrations")
    if newer := sorted(done.keys() - migrations.keys() - {_VIEWS_STEP}):
        raise InputError(
            f"the database was written by a newer hoplens (migration {newer[-1]}); upgrade hoplens"
        )
    steps = {name: statements for name, statements in migrations.items() if name not in done}
    views = view_statements()
    if steps or done.get(_VIEWS_STEP) != _checksum(views):
        steps[_VIEWS_STEP] = views
    days = retention_days or retention.retention_of(client, ddl.DEFAULT_RETENTION_DAYS if live else None)
    for name, statements in steps.items():
        for statement in statements:
            client.command(adapt(retention.with_retention(statement, days)))
        if name == _VIEWS_STEP and done:
            Rollup(client).fill()
        client.command(
            f"INSERT INTO {_HISTORY} (step, checksum) SELECT {ddl.quote(name)}, '{_checksum(statements)}'"
        )
    if retention_days is not None:
        retention.set_retention(client, retention_days)
    return list(steps)


def _statements(text: str) -> list[str]:
    code = re.sub(r"(?m)^\s*--.*$", "", text)
    return [statement.strip() for statement in re.split(r"(?m);\s*$", code) if statement.strip()]


def _checksum(statements: list[str]) -> str:
    return hashlib.sha256("\n".join(statements).encode()).hexdigest()[:16]
