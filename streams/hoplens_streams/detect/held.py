"""Rows that wait until their step is complete."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch, Record
from hoplens_streams.columns import integers, none_of, with_columns
from hoplens_streams.detect.signals import STEP_NS, Mask
from hoplens_streams.stage import State

_LATEST_NS = END - 10**6 * STEP_NS
_SLICED_UP_TO = 4096
"""A slice is far cheaper than a copy, but keeps all its table's rows alive."""


class Held:
    def __init__(self, counters: Counter[str], kept: Mapping[Record, Record]) -> None:
        """`kept` gives, for each record that is fed, itself or the part of it that is worth holding."""
        self.until_ns = BEGINNING
        """All steps before this time have been taken."""
        self._counters, self._kept = counters, kept
        self._tables: dict[Record, list[pa.Table]] = {}

    def feed(self, batch: Batch) -> None:
        table, time, kept = batch.table, integers(batch.table, "time"), self._kept[batch.record]
        if not len(table):
            return
        if kept is not batch.record:
            table = table.select(kept.types)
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
        for record in list(self._tables):
            table = pa.concat_tables(self._tables.pop(record))
            due, later = split(table, integers(table, "time") >= until_ns)
            if len(due):
                taken[record] = due
            if len(later):
                self._tables[record] = [later]
        return taken

    def save(self) -> dict[str, pa.Table]:
        state = {f"waiting.{record.name}": pa.concat_tables(own) for record, own in self._tables.items()}
        return state | {"held": pa.table({"until_ns": pa.array([self.until_ns], pa.int64())})}

    def restore(self, state: State) -> None:
        self.until_ns = int(state["held"]["until_ns"][0].as_py())
        saved = {record: state[key] for record in self._kept if (key := f"waiting.{record.name}") in state}
        self._tables = {record: [self._kept[record].conform(own)] for record, own in saved.items()}


def split(table: pa.Table, later: Mask) -> tuple[pa.Table, pa.Table]:
    """The rows that are due, in one chunk, and the later ones."""
    due = len(table) - np.count_nonzero(later)
    table = table.take(later.argsort(kind="stable")) if later[:due].any() else table.combine_chunks()
    if due == len(table):
        return table, none_of(table)
    return table[:due], table[due:] if due <= _SLICED_UP_TO else table.take(np.arange(due, len(table)))
