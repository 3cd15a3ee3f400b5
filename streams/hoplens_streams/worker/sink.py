"""The worker's side of ClickHouse: results and checkpoints, each tried until it is stored."""

import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import pyarrow as pa
from clickhouse_connect.driver.exceptions import ClickHouseError
from urllib3.exceptions import HTTPError

from hoplens_schemas.record import Batch, Record
from hoplens_sql.connect import cause_of
from hoplens_sql.rollup import Rollup
from hoplens_sql.store import Store
from hoplens_streams.worker import metrics
from hoplens_streams.worker.effects import Parcel, dead_rows

T = TypeVar("T")

_MAX_PAUSE_S = 2
# ARGUMENT_OUT_OF_BOUND, VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE, CANNOT_INSERT_NULL_IN_ORDINARY_COLUMN and
# DECIMAL_OVERFLOW: the values are at fault, and no retry would help.
_BAD_VALUES = (69, 321, 349, 407)
_LOAD = """SELECT state FROM hoplens.checkpoints WHERE pipeline = {pipeline:String} AND name = {name:String}
AND version = (
    SELECT max(version) FROM hoplens.checkpoints WHERE pipeline = {pipeline:String} AND name = {name:String}
) LIMIT 1"""

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    name: str
    version: int
    """The highest wins, so a worker that wakes up after losing its partition cannot undo anything."""
    state: bytes


def _as_array(value: bytes) -> pa.Array:
    """Without a copy."""
    offsets = pa.array([0, len(value)], pa.int64()).buffers()[1]
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(value)])


class Sink:
    """Its methods block. Rows with the same key replace each other, so a replay may batch them anew."""

    def __init__(self, store: Store, pipeline_id: str) -> None:
        self._store = store
        self._pipeline_id = pipeline_id
        self._rollup = Rollup(store.client)
        self.problem: str | None = None

    def insert(self, batches: Sequence[Batch]) -> list[Parcel]:
        """One insert for each record. Returns dead letters for the rows that ClickHouse refuses."""
        tables: dict[Record, list[pa.Table]] = defaultdict(list)
        for batch in batches:
            tables[batch.record].append(batch.table)
        merged = (Batch(record, pa.concat_tables(parts).combine_chunks()) for record, parts in tables.items())
        return [letter for batch in merged for letter in self._insert(batch)]

    def save(self, checkpoints: Sequence[Checkpoint]) -> None:
        self._persist(self._rollup.refresh)
        if not checkpoints:
            return
        table = pa.table(
            {
                "pipeline": [self._pipeline_id] * len(checkpoints),
                "name": [checkpoint.name for checkpoint in checkpoints],
                "version": pa.array([checkpoint.version for checkpoint in checkpoints], pa.uint64()),
                "state": pa.chunked_array([_as_array(checkpoint.state) for checkpoint in checkpoints]),
            }
        )
        settings = {"async_insert": 0}
        self._persist(
            lambda: self._store.client.insert_arrow("hoplens.checkpoints", table, settings=settings)
        )

    def load(self, name: str) -> bytes | None:
        parameters = {"pipeline": self._pipeline_id, "name": name}
        found = self._persist(lambda: self._store.client.query_arrow(_LOAD, parameters, use_strings=False))
        return bytes(found["state"][0].as_py()) if len(found) else None

    def _insert(self, batch: Batch) -> list[Parcel]:
        # A token from the content could drop a row's newer version when a replay had just stored its older.
        token = uuid.uuid4().hex
        try:
            self._persist(lambda: self._store.insert(batch, token), unless=_BAD_VALUES)
        except ClickHouseError as error:
            if (half := len(batch.table) // 2) == 0:
                return list(dead_rows("store", batch, error))
            halves = batch.table.slice(0, half), batch.table.slice(half)
            return [letter for table in halves for letter in self._insert(Batch(batch.record, table))]
        self._rollup.note(batch)
        metrics.ROWS_STORED.labels(batch.record.name).inc(len(batch.table))
        return []

    def _persist(self, request: Callable[[], T], unless: tuple[int, ...] = ()) -> T:
        pause_s = 0.1
        while True:
            try:
                result = request()
            except (ClickHouseError, HTTPError, OSError) as error:
                if getattr(error, "code", None) in unless:
                    raise
                metrics.RETRIES.inc()
                problem = f"ClickHouse is not taking requests: {cause_of(error)}"
                if self.problem is None:
                    log.warning("%s. Retrying; nothing is lost while Kafka keeps the messages", problem)
                self.problem = problem
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, _MAX_PAUSE_S)
            else:
                if self.problem is not None:
                    log.info("ClickHouse is taking requests again")
                self.problem = None
                return result
