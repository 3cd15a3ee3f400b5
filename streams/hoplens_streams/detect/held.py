"""Rows that wait until their step is complete."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch, Record
from hoplens_streams.columns import integers, with_columns
from hoplens_streams.detect.signals import STEP_NS
from hoplens_streams.stage import State

_LATEST_NS = END - 10**6 * STEP_NS


class Held:
    def __init__(self, counters: Counter[str]) -> None:
        self.until_ns = BEGINNING
        """All steps before this time have been taken."""
        self._counters = counters
        self._tables: dict[Record, list[pa.Table]] = {}

    def feed(self, batch: Batch) -> None:
        table, time = batch.table, integers(batch.table, "time")
        if not len(table):
            return
        if time.min() < self.until_ns or time.max() > _LATEST_NS:
            # They are stored as they are, and judged with the next step.
            self._counters["judged_late"] += int((time < self.until_ns).sum())
            table = with_columns(table, time=np.clip(time, self.until_ns, _LATEST_NS))
        self._tables.setdefault(batch.record, []).append(table)

    def take(self, watermark_ns: int) -> dict[Record, pa.Table] | None:
        """The rows of the steps that the watermark completes, or None if it completes none."""
        if (until_ns := watermark_ns // STEP_NS * STEP_NS) <= self.until_ns:
            return None
        self.until_ns, taken = until_ns, {}
        for record, tables in list(self._tables.items()):
            table = pa.concat_tables(tables)
            ready = integers(table, "time") < until_ns
            if ready[: (count := int(ready.sum()))].all():
                due, later = table[:count], table[count:]
            else:
                table = table.combine_chunks()
                due, later = table.filter(ready), table.filter(~ready)
            if len(due):
                taken[record] = due.combine_chunks()
            self._tables[record] = [later]
            if not len(later):
                del self._tables[record]
        return taken

    def save(self) -> dict[str, pa.Table]:
        state = {f"waiting.{record.name}": pa.concat_tables(own) for record, own in self._tables.items()}
        return state | {"held": pa.table({"until_ns": pa.array([self.until_ns], pa.int64())})}

    def restore(self, state: State, records: Iterable[Record]) -> None:
        self.until_ns = int(state["held"]["until_ns"][0].as_py())
        self._tables = {r: [r.conform(state[key])] for r in records if (key := f"waiting.{r.name}") in state}
