"""Rows of many records as readings: for each step and series, a bounded number of samples.

All work that grows with the number of rows is done here and in `extract`, a column at a time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams.columns import integers
from hoplens_streams.detect.signals import SIGNALS, TICK_NS, Signal
from hoplens_streams.hashing import hash_text, mix

MAX_SAMPLES = 32
"""Of one series in one step. They are chosen by hash, and each then stands for several."""


class Sample(NamedTuple):
    at: int
    value: float
    size: float
    note: str
    """A request's client, or a detail for the evidence."""


class Reading(NamedTuple):
    tick: int
    signal: Signal
    node: str
    subject: str
    workload: str
    samples: list[Sample]
    rows: int
    total: float
    """The sum of all values, those not in `samples` too."""


@dataclass(frozen=True)
class Texts:
    """A column of text, with its hashes."""

    values: pa.Array
    hashes: NDArray[np.uint64]

    @classmethod
    def of(cls, column: pa.Array | pa.ChunkedArray) -> "Texts":
        flat = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        return cls(flat.cast(pa.string()).fill_null(""), hash_text(flat.cast(pa.string())))


class Rows:
    """One table, from which signals are read."""

    STEP_S = TICK_NS / 1e9

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self._ticks = integers(table, "time") // TICK_NS + 1
        self._texts: dict[str, Texts] = {}

    def name(self, name: str, column: pa.Array | pa.ChunkedArray | str) -> None:
        """Add a column of text that `read` can refer to."""
        self._texts[name] = Texts.of(
            pa.repeat(column, len(self.table)) if isinstance(column, str) else column
        )

    def _text(self, name: str) -> Texts:
        if name not in self._texts:
            self.name(name, self.table[name] if name else "")
        return self._texts[name]

    def sum_by(self, counts: NDArray[np.float64], *columns: str) -> NDArray[np.float64]:
        """For each row, the sum over the rows of its step that agree with it in these columns."""
        _, group = np.unique(mix(self._ticks, *(self._text(c).hashes for c in columns)), return_inverse=True)
        sums: NDArray[np.float64] = np.bincount(group, counts).astype(np.float64)[group]
        return sums

    def read(
        self,
        name: str,
        values: NDArray[Any],
        where: NDArray[np.bool_] | bool = True,
        *,
        node: str = "node",
        subject: str = "",
        workload: str = "",
        note: str = "",
        size: NDArray[Any] | None = None,
        at: str = "time",
    ) -> Iterator[Reading]:
        """`node`, `subject`, `workload`, `note` and `at` name columns. Unknown values are left out."""
        signal, values = SIGNALS[name], values.astype(np.float64)
        rows = np.flatnonzero(np.isfinite(values) & where)
        if not len(rows):
            return
        places, notes = [self._text(column) for column in (node, subject, workload)], self._text(note)
        series = mix(self._ticks[rows], *(place.hashes[rows] for place in places))
        times, sizes = integers(self.table, at), np.nan_to_num(values * 0 if size is None else size)
        shuffled = mix(
            times[rows], values[rows].view(np.int64), notes.hashes[rows], sizes[rows].astype(np.int64)
        )
        highest_first = (-values[rows],) if signal.mode in ("level", "event") else ()
        order = np.lexsort((shuffled, *highest_first, series))
        rows, series = rows[order], series[order]
        firsts = np.flatnonzero(np.concatenate([[True], series[1:] != series[:-1]]))
        counts, totals = np.diff(firsts, append=len(rows)), np.add.reduceat(values[rows], firsts)
        most = {"level": 1, "event": 1, "beat": 1, "fact": 1024}.get(signal.mode, MAX_SAMPLES)
        most = 1 if name == "demand" else most
        kept = rows[np.arange(len(rows)) - np.repeat(firsts, counts) < most]
        kept_sizes = np.add.reduceat(sizes[rows], firsts) if signal.mode == "event" else sizes[kept]
        columns = times[kept].tolist(), values[kept].tolist(), kept_sizes.astype(float).tolist()
        samples = list(map(Sample, *columns, notes.values.take(kept).to_pylist()))
        heads, begin = rows[firsts], 0
        nodes, subjects, workloads = (place.values.take(heads).to_pylist() for place in places)
        for n, (tick, count) in enumerate(zip(self._ticks[heads].tolist(), counts.tolist(), strict=True)):
            own = sorted(samples[begin : (begin := begin + min(count, most))])
            yield Reading(tick, signal, nodes[n], subjects[n], workloads[n], own, count, float(totals[n]))


def by_tick(readings: Iterable[Reading]) -> Iterator[tuple[int, list[Reading]]]:
    """In an order that does not depend on the order of the rows."""
    rank = {name: number for number, name in enumerate(SIGNALS)}
    ordered = sorted(readings, key=lambda r: (r.tick, rank[r.signal.name], *r[2:6]))
    return ((tick, list(own)) for tick, own in groupby(ordered, key=lambda reading: reading.tick))
