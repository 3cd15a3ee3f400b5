"""How long rows are kept. The TTL of `requests_data` is the database's, which new tables follow."""

import re
from pathlib import Path

from clickhouse_connect.driver.client import Client

from hoplens_sql.ddl import DATABASE, DEFAULT_RETENTION_DAYS

_TTL = re.compile(r"\sTTL `?ingested`? \+ toIntervalDay\((\d+)\)")
_LEADER = "requests_data"
# The migration that made this table ended the default of 30 days for folders.
_SINCE_NO_DEFAULT = "analyzed_files_data"


def retention_of(client: Client, default: int | None) -> int | None:
    """The days that the database keeps its rows, None for no limit, or `default` if it is new."""
    return _tables(client).get(_LEADER, default)


def with_retention(statement: str, days: int | None) -> str:
    """A migration's statement, whose new table gets this retention."""
    return _TTL.sub("" if days is None else f" {_ttl(days)}", statement)


def set_retention(client: Client, days: int) -> None:
    for name, current in _tables(client).items():
        if current != days:
            client.command(f"ALTER TABLE {DATABASE}.`{name}` MODIFY {_ttl(days)}")


def lift_old_default(folder: Path) -> None:
    """Take an earlier release's default of 30 days off a folder, unless it is a worker's.

    The engine drops expired parts as soon as it starts, so the tables' definitions are changed on disk first.
    """
    definitions = folder / "metadata" / DATABASE
    leader = definitions / f"{_LEADER}.sql"
    if not leader.is_file() or (definitions / f"{_SINCE_NO_DEFAULT}.sql").exists():
        return
    ttl = _TTL.search(leader.read_text())
    if (
        not ttl
        or int(ttl[1]) != DEFAULT_RETENTION_DAYS
        or any(folder.glob(f"data/{DATABASE}/checkpoints/all_*"))
    ):
        return
    # The leader comes last, so that a run which is cut off is taken up again.
    for file in sorted(definitions.glob("*.sql"), key=leader.__eq__):
        draft = folder / "definition.draft"
        draft.write_text(_TTL.sub("", file.read_text()))
        draft.replace(file)


def _ttl(days: int) -> str:
    return f"TTL ingested + toIntervalDay({days:d})"


def _tables(client: Client) -> dict[str, int | None]:
    tables = client.query(
        f"SELECT name, engine_full FROM system.tables WHERE database = '{DATABASE}' "
        "AND engine LIKE '%MergeTree' "
        f"AND name IN (SELECT table FROM system.columns WHERE database = '{DATABASE}' AND name = 'ingested')"
    )
    return {
        name: int(ttl[1]) if (ttl := _TTL.search(engine)) else None for name, engine in tables.result_rows
    }
