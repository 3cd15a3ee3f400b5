"""A stage's watermark, and the rows that come behind it."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import BEGINNING, END, MILLISECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.late import LATE_RECORDS
from hoplens_streams.columns import integers, with_columns
from hoplens_streams.hashing import hash_text
from hoplens_streams.stage import State


class Watermark:
    """Tracks a stage's watermark. Late rows are counted and copied to `late_records`."""

    def __init__(self, stage: str, counters: Counter[str]) -> None:
        self.ns = BEGINNING
        self._stage = stage
        self._counters = counters
        self._late = LATE_RECORDS.empty()

    def note_late(self, batch: Batch) -> None:
        behind = integers(batch.table, "time") < self.ns
        if not behind.any():
            return
        late = batch.table.filter(behind)
        self._counters["late"] += len(late)
        plain = late.cast(
            pa.schema(f.with_type(pa.int64()) if pa.types.is_timestamp(f.type) else f for f in late.schema)
        )
        rows = pa.array([json.dumps(row) for row in plain.to_pylist()])
        columns = {
            "time": late["time"],
            "id": hash_text(rows),
            "stage": [self._stage] * len(late),
            "record": [batch.record.name] * len(late),
            "late_ms": (self.ns - integers(late, "time")) / MILLISECOND,
            "row": rows,
        }
        self._late = pa.concat_tables([self._late, LATE_RECORDS.from_columns(columns)])

    def caught_up(self, table: pa.Table) -> pa.Table:
        """The rows, with the `time` of late ones moved up to the watermark, so that they get a window."""
        time = integers(table, "time")
        return with_columns(table, time=np.maximum(time, self.ns)) if (time < self.ns).any() else table

    def advance(self, watermark_ns: int) -> int:
        """Return the watermark now in force. After `END` the next one starts from the beginning."""
        current = max(self.ns, watermark_ns)
        self.ns = BEGINNING if current == END else current
        return current

    def take_late(self) -> list[Batch]:
        late, self._late = self._late, LATE_RECORDS.empty()
        return [Batch(LATE_RECORDS, late)] if len(late) else []

    def save(self) -> dict[str, pa.Table]:
        return {"watermark": pa.table({"ns": pa.array([self.ns], pa.int64())}), "late": self._late}

    def restore(self, state: State) -> None:
        self.ns = state["watermark"]["ns"][0].as_py()
        self._late = LATE_RECORDS.conform(state["late"])
