"""Marking rows with the run of `analyze` that made them, and deleting a run's rows."""

import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.captures import ANALYZED_FILES
from hoplens_sql.ddl import DATABASE, table_of
from hoplens_sql.rollup import Rollup
from hoplens_sql.store import Store

_WAIT = {"mutations_sync": 2}


class Span(NamedTuple):
    """One run's rows, by their `start`, or else by the time in their first key."""

    analysis: int
    since_ns: int = BEGINNING
    until_ns: int = END


def from_to(column: str, since_ns: int, until_ns: int) -> str:
    """SQL for a time in this span, with both of its ends."""
    since, until = (f"fromUnixTimestamp64Nano(toInt64({time:d}))" for time in (since_ns, until_ns))
    return f"`{column}` BETWEEN {since} AND {until}"


class Analyses:
    """A table gets its column `analysis` when `analyze` first writes to it. Other writers leave it 0."""

    def __init__(self, store: Store) -> None:
        self._store = store
        marked = store.rows(
            f"SELECT table FROM system.columns WHERE database = '{DATABASE}' AND name = 'analysis'"
        )
        self._marked = {f"{DATABASE}.{row['table']}" for row in marked}

    def prepare(self, record: Record) -> None:
        if table_of(record) not in self._marked:
            self._store.client.command(
                f"ALTER TABLE {table_of(record)} ADD COLUMN IF NOT EXISTS `analysis` UInt64 CODEC(ZSTD(1))"
            )
            self._marked.add(table_of(record))

    def insert(self, batch: Batch, analysis: int) -> None:
        self.prepare(batch.record)
        # Under the hash of their content, rows that were deleted would be dropped as repeats.
        self._store.insert(batch, secrets.token_hex(16), analysis=analysis)

    def condition(self, record: Record, runs: Iterable[Span]) -> str:
        mark = "analysis" if table_of(record) in self._marked else "0"
        time = "start" if "start" in record.key else record.key[0]
        each = (f"({mark} = {run.analysis:d} AND {from_to(time, *run[1:])})" for run in runs)
        return f"({' OR '.join(each) or '0'})"

    def count(self, records: Iterable[Record], runs: Sequence[Span]) -> Counter[Record]:
        return +Counter({record: self._extent(record, runs)[0] for record in records})

    def delete(self, runs: Mapping[Record, Sequence[Span]]) -> Counter[Record]:
        """The rollups of that time are made again, from the rows that are left."""
        extents = {record: self._extent(record, own) for record, own in runs.items()}
        extents = {record: extent for record, extent in extents.items() if extent[0]}
        for record in extents:
            self._delete(table_of(record), self.condition(record, runs[record]))
        spans = [extent for record, extent in extents.items() if "outcome" in record.arrow.names]
        if spans:
            self._delete_rollups(min(first for _, first, _ in spans), max(last for _, _, last in spans))
            Rollup(self._store.client).fill()
        return Counter({record: extent[0] for record, extent in extents.items()})

    def forget(self, files: Collection[tuple[int, int]]) -> None:
        """Take these pairs of analysis and fingerprint out of `analyzed_files`."""
        if files:
            self._delete(table_of(ANALYZED_FILES), f"(analysis, fingerprint) IN {sorted(files)}")

    def _extent(self, record: Record, runs: Sequence[Span]) -> tuple[int, int, int]:
        """How many rows there are, and their first and last time."""
        if not runs or (table_of(record) not in self._marked and all(run.analysis for run in runs)):
            return 0, 0, 0
        time = f"toUnixTimestamp64Nano(`{record.key[0]}`)"
        keys = ", ".join(f"`{name}`" for name in record.key)
        ((count, first, last),) = self._store.client.query(
            f"SELECT uniqExact(cityHash64({keys})), min({time}), max({time}) FROM {table_of(record)} "
            f"WHERE {self.condition(record, runs)}"
        ).result_rows
        return count, first, last

    def _delete_rollups(self, first_ns: int, last_ns: int) -> None:
        for table in self._store.rows(
            f"SELECT name, trim(BOTH '`' FROM splitByChar(',', sorting_key)[1]) AS step FROM system.tables "
            f"WHERE database = '{DATABASE}' AND step IN ('minute', 'hour')"
        ):
            step_ns = (60 if table["step"] == "minute" else 3600) * 10**9
            self._delete(
                f"{DATABASE}.`{table['name']}`",
                from_to(table["step"], first_ns - first_ns % step_ns, last_ns),
            )

    def _delete(self, table: str, condition: str) -> None:
        self._store.client.command(f"ALTER TABLE {table} DELETE WHERE {condition}", settings=_WAIT)
