"""Running a named query, and saying why its answer is empty or partial."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from hoplens_schemas.errors import InputError
from hoplens_schemas.records import all_records
from hoplens_sql import ddl
from hoplens_sql.library import NAMES, Query, named
from hoplens_sql.store import Store, query_errors

_PACKETS = "`hoplens collect packets` or `hoplens analyze`"
_HOST = "`hoplens collect host` or `analyze --telemetry`"
_ORIGINS = {
    "requests": f"{_PACKETS}, on a tap that sees the inference servers",
    "attempts": f"{_PACKETS}, on a tap that sees the replicas",
    "burn_rates": "the worker or `hoplens analyze`, with objectives in the site file",
    "pod_events": "discovery on Kubernetes, or `analyze --telemetry pods.json`",
    "storage_ops": f"{_PACKETS}, with the storage servers named (--storage)",
    "sessions": "the worker or `hoplens analyze`, once there are requests other than probes",
    "incidents": "the worker or `hoplens analyze`",
    "engine_samples": f"{_HOST}, which must be given the engine's metrics",
    "gpu_samples": f"{_HOST}, on a node with GPUs",
    "rnic_samples": f"{_HOST}, on a node with RDMA NICs",
    "jobs": f"{_HOST}, with Slurm or Kubernetes",
}
_NAMES_SHOWN = 10
_IN_LINES = re.compile(
    r"(?:Pretty\w*|Vertical|CSV|TSV|TabSeparated|JSON(?:Compact)?EachRow)(WithNames)?(AndTypes)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Answer:
    rows: list[dict[str, Any]]
    truncated: bool
    """Whether rows were left off at the caller's bound."""
    since: datetime
    until: datetime
    note: str | None
    """Why there are no rows, or which input was missing."""


def ask(store: Store, name: str, values: Mapping[str, object] | None = None, max_rows: int = 1000) -> Answer:
    """Run a named query. A bad name or value, or a failure in ClickHouse, raises InputError."""
    query = named(name)
    since, until = time_range(store, query, values)
    with query_errors():
        rows = store.rows(f"SELECT * FROM (\n{query.sql(values)}\n) AS answer LIMIT {max_rows + 1:d}")
    note = note_on(store, query, values, empty=not rows)
    return Answer(rows[:max_rows], len(rows) > max_rows, since, until, note)


def rows_of(
    store: Store, name: str, start_ns: int, end_ns: int, *, columns: str = "*", **values: object
) -> list[dict[str, Any]]:
    """A named query's rows alone, for a range up to but not including its end.

    ClickHouse computes only the `columns` that are asked for.
    """
    since, until = (f"fromUnixTimestamp64Nano(toInt64({time:d}), 'UTC')" for time in (start_ns, end_ns - 1))
    query = named(name).sql(values, since=since, until=until)
    return store.rows(f"SELECT {columns} FROM (\n{query}\n) AS answer")


def has_rows(store: Store, statement: str, output_format: str, output: bytes) -> bool:
    """Whether a statement's output holds a row. It is run again only for a format that is not in lines."""
    if headers := _IN_LINES.fullmatch(output_format):
        return output.count(b"\n") > sum(map(bool, headers.groups()))
    with query_errors():
        return bool(store.rows(f"SELECT 1 FROM (\n{statement}\n) AS answer LIMIT 1"))


def time_range(store: Store, query: Query, values: Mapping[str, object] | None) -> tuple[datetime, datetime]:
    with query_errors():
        (row,) = store.rows(
            f"{query.range_clause(values)} "
            "SELECT toDateTime64(_since, 6, 'UTC') AS since, toDateTime64(_until, 6, 'UTC') AS until"
        )
    if row["since"] > row["until"] and (values or {}).get("until"):
        raise InputError(f"the range ends before it begins: {span(row['since'], row['until'])}")
    return row["since"], row["until"]


def span(since: datetime, until: datetime) -> str:
    return f"{since:%Y-%m-%d %H:%M:%S} to {until:%Y-%m-%d %H:%M:%S} UTC"


def note_on(store: Store, query: Query, values: Mapping[str, object] | None, *, empty: bool) -> str | None:
    """No rows may mean "all is well" or "nothing was measured". This tells which."""
    with query_errors():
        for views in query.needs:
            lacks = []
            for view in views:
                if not (lack := _lack(store, query, values or {}, view)):
                    break
                lacks.append(lack)
            else:
                if stored := [text for text, ever in lacks if ever]:
                    return stored[0]
                return f"{lacks[0][0]} They come from {_ORIGINS[views[0]]}."
    return query.empty if empty else None


def _lack(store: Store, query: Query, values: Mapping[str, object], view: str) -> tuple[str, bool] | None:
    """What `view` lacks for this question, and whether it has any rows at all."""
    record = all_records()[view]
    table, time = ddl.table_of(record), record.key[0]
    (whole,) = store.rows(f"SELECT count() AS n, min({time}) AS first, max({time}) AS last FROM {table}")
    if not whole["n"]:
        return f"No {view} have ever been stored.", False
    # These span time, so one that began before the range may be in it.
    inside = (
        f"{time} <= _until AND ifNull(end, _until) >= _since"
        if view in ("sessions", "jobs", "incidents")
        else f"{time} BETWEEN _since AND _until"
    )
    select = f"{query.range_clause(values)} SELECT {{}} FROM {table} WHERE {inside}".format
    if not store.rows(f"{select('1')} LIMIT 1"):
        return f"The range holds no {view}. There are some from {span(whole['first'], whole['last'])}.", True
    for column in NAMES:
        wanted = values.get(column)
        if not wanted or column not in record.arrow.names:
            continue
        if not store.rows(f"{select('1')} AND {column} = {ddl.quote(str(wanted))} LIMIT 1"):
            names = store.rows(f"{select(f'DISTINCT {column} AS name')} ORDER BY name LIMIT {_NAMES_SHOWN}")
            known = ", ".join(repr(row["name"]) for row in names if row["name"])
            others = f"It has some of {known}." if known else f"None of them has a {column}."
            return f"The range holds no {view} of the {column} {wanted!r}. {others}", True
    return None
