"""The worker's side of ClickHouse: results and checkpoints. Every call blocks."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from clickhouse_connect.driver.exceptions import ClickHouseError
from urllib3.exceptions import HTTPError

from hoplens_schemas.record import Batch, Record
from hoplens_sql.connect import cause_of
from hoplens_sql.rollup import Rollup
from hoplens_sql.store import Store
from hoplens_streams.worker import metrics
from hoplens_streams.worker.cluster import Outage
from hoplens_streams.worker.messages import Output
from hoplens_streams.worker.repeats import Repeats

MAX_BUFFERED_BYTES = 32 << 20
"""With so much waiting for ClickHouse the worker stops reading, and Kafka holds the rest."""
_LINGER_S = 0.4
"""About what a step takes through all stages, so that each table gets one insert a step."""
_SAVED_AT_ONCE_BYTES = 8 << 20
_RETRY_S = 1
# ARGUMENT_OUT_OF_BOUND, VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE, CANNOT_INSERT_NULL_IN_ORDINARY_COLUMN and
# DECIMAL_OVERFLOW: the values are at fault, and no retry would help.
_BAD_VALUES = (69, 321, 349, 407)
_LOAD = """SELECT state FROM hoplens.checkpoints WHERE pipeline = {pipeline:String} AND name = {name:String}
AND version = (
    SELECT max(version) FROM hoplens.checkpoints WHERE pipeline = {pipeline:String} AND name = {name:String}
) LIMIT 1"""
_UNSYNCED = """SELECT name FROM system.tables WHERE database = 'hoplens' AND engine LIKE '%MergeTree'
AND engine NOT LIKE 'Shared%' AND engine_full NOT LIKE '%fsync_after_insert%' AND name NOT LIKE '.%'"""
_SYNC = "MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1"

Exporter = Callable[[Batch], None]
"""Gets each batch once ClickHouse has it, less repeated requests. It must neither block nor raise."""


class Checkpoint(NamedTuple):
    name: str
    version: int
    """The highest wins, so a worker that wakes up after losing its partition cannot undo anything."""
    state: bytes


def sync_to_disk(store: Store) -> None:
    """ClickHouse would confirm an insert that a power cut can still undo, behind a committed offset."""
    for row in store.rows(_UNSYNCED):
        store.client.command(f"ALTER TABLE hoplens.`{row['name']}` {_SYNC}")


class Sink:
    """Rows with the same key replace each other, so a retry or a replay may batch them anew."""

    def __init__(
        self,
        store: Store,
        pipeline_id: str,
        refuse: Callable[[Output], None],
        exporters: Sequence[Exporter] = (),
    ) -> None:
        """`refuse` gets the dead letters for rows that ClickHouse does not take."""
        self._refuse = refuse
        self._store, self._pipeline_id, self._exporters = store, pipeline_id, exporters
        self._rollup, self._repeats = Rollup(store.client), Repeats(store)
        self._buffered: dict[Record, list[pa.Table]] = defaultdict(list)
        self._bytes = 0
        self._due_at = 0.0
        self.outage = Outage("ClickHouse")

    def write(self, batches: Iterable[Batch], *, now: bool) -> bool:
        """Whether all rows so far are stored."""
        if not self._buffered:
            self._due_at = time.monotonic() + _LINGER_S
        for batch in batches:
            self._buffered[batch.record].append(batch.table)
            self._bytes += batch.table.get_total_buffer_size() + 4096
        metrics.BUFFERED.set(self._bytes)
        if time.monotonic() >= self._due_at or (now and not self.outage.problem):
            self._try(self._flush)
        while self._bytes > MAX_BUFFERED_BYTES and not self._try(self._flush):
            time.sleep(_RETRY_S)
        return not self._buffered

    def save(self, checkpoints: Iterable[Checkpoint]) -> bool:
        """Whether they are stored, and the rollups of all rows before them. Few are in memory at once."""
        if not self._try(self._rollup.refresh):
            return False
        some: list[Checkpoint] = []
        for checkpoint in checkpoints:
            some.append(checkpoint)
            if sum(len(one.state) for one in some) > _SAVED_AT_ONCE_BYTES:
                if not self._try(lambda: self._save(some)):
                    return False
                some.clear()
        return not some or self._try(lambda: self._save(some))

    def load(self, name: str) -> bytes | None:
        self._repeats.expect()
        parameters, found = {"pipeline": self._pipeline_id, "name": name}, []
        query = self._store.client.query_arrow
        while not self._try(lambda: found.append(query(_LOAD, parameters, use_strings=False))):
            time.sleep(_RETRY_S)
        return bytes(found[0]["state"][0].as_py()) if len(found[0]) else None

    def _flush(self) -> None:
        for record, tables in list(self._buffered.items()):
            self._insert(Batch(record, pa.concat_tables(tables).combine_chunks()))
            del self._buffered[record]
        self._bytes = 0

    def _insert(self, batch: Batch) -> None:
        new = self._repeats.without(batch) if self._exporters else batch
        try:
            # A token from the content could drop a row's newer version after a replay has stored its older.
            self._store.insert(batch, uuid.uuid4().hex)
        except ClickHouseError as error:
            if getattr(error, "code", None) not in _BAD_VALUES:
                raise
            if half := len(batch.table) // 2:
                self._insert(Batch(batch.record, batch.table.slice(0, half)))
                self._insert(Batch(batch.record, batch.table.slice(half)))
            else:
                letters = Output()
                letters.dead_rows("store", batch, error)
                self._refuse(letters)
            return
        self._rollup.note(batch)
        metrics.ROWS_STORED.labels(batch.record.name).inc(len(batch.table))
        for export in self._exporters:
            export(new)
        self.outage.note(None)

    def _save(self, checkpoints: Sequence[Checkpoint]) -> None:
        names, versions, states = zip(*checkpoints, strict=True)
        # Arrow's builder would copy them each time that its buffer grows.
        buffers = map(pa.py_buffer, (np.cumsum([0, *map(len, states)]), b"".join(states)))
        columns = {
            "pipeline": [self._pipeline_id] * len(names),
            "name": names,
            "version": pa.array(versions, pa.uint64()),
            "state": pa.Array.from_buffers(pa.large_binary(), len(states), [None, *buffers]),
        }
        self._store.insert_table("hoplens.checkpoints", pa.table(columns))
        self.outage.note(None)

    def _try(self, request: Callable[[], object]) -> bool:
        try:
            request()
        except (ClickHouseError, HTTPError, OSError) as error:
            metrics.RETRIES.inc()
            self.outage.note(cause_of(error))
            self._due_at = time.monotonic() + _RETRY_S
            return False
        return True
