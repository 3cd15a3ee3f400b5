"""Reads signals from a table's rows, and reduces each series to a few samples for each step."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.record import Record
from hoplens_schemas.records.windows import ALARMS
from hoplens_schemas.site import Site
from hoplens_streams.columns import integers
from hoplens_streams.detect.runs import heads, ranks
from hoplens_streams.detect.signals import MAX_SAMPLES, Floats, Ints, Keys, Mask, Signal, step_of, time_of
from hoplens_streams.detect.windows.memory import Memory
from hoplens_streams.hashing import hash_text, mix

TEXTS: Final = ("signal", "group", "node", "subject", "kind", "workload", "note")
SAMPLE: Final = np.dtype(
    [
        *((name, np.int64) for name in ("step", "at")),
        *((name, np.float64) for name in ("value", "size", "count", "weight", "part")),
        *((name, np.int32) for name in (*TEXTS, "row")),
    ],
    align=True,
)
"""Texts are codes of `Labels`, and `row` is the row that the sample was read from. `weight` is the requests
that it stands for, and what `count` holds depends on the signal's mode. Of a prefill, `part` is the time
after room came free in the batch, or 0."""

Samples = NDArray[Any]
Column: TypeAlias = pa.Array | pa.ChunkedArray


class Labels:
    """Codes for the texts of one step's tables. A signal's code is its rank, and `blank` is empty text."""

    def __init__(self, signals: Mapping[str, Signal]) -> None:
        self.ranks = {name: rank for rank, name in enumerate(signals)}
        self.blank = len(signals)
        self._texts = [pa.array([*signals, ""], pa.string())]
        self._hashes = hash_text(self._texts[0])

    def add(self, column: Column) -> Ints:
        flat = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        encoded, first = (
            (flat.fill_null("") if flat.null_count else flat).dictionary_encode(),
            len(self._hashes),
        )
        self._texts.append(encoded.dictionary)
        self._hashes = np.concatenate([self._hashes, hash_text(encoded.dictionary)])
        codes: Ints = encoded.indices.to_numpy().astype(np.int64) + first
        return codes

    def hashes(self, codes: NDArray[np.integer]) -> Keys:
        hashes: Keys = self._hashes[codes]
        return hashes

    def is_blank(self, codes: NDArray[np.integer]) -> Mask:
        blank: Mask = self._hashes[codes] == self._hashes[self.blank]
        return blank

    def texts(self, codes: NDArray[np.integer]) -> pa.Array:
        if len(self._texts) > 1:
            self._texts = [pa.concat_arrays(self._texts)]
        return self._texts[0].take(np.ascontiguousarray(codes))

    def table(self, record: Record, samples: Samples, **more: Any) -> pa.Table:
        """Samples as rows of a record. `more` has the columns that samples lack."""
        columns = {"time": time_of(samples["step"])} | more
        for name in {*record.arrow.names} - columns.keys():
            own = samples[name]
            columns[name] = self.texts(own) if name in TEXTS else np.ascontiguousarray(own)
        return record.from_columns(columns)

    def facts(self, samples: Samples) -> pa.Table:
        """Samples that need no judging, as rows of alarms."""
        blank = dict.fromkeys(
            ("usual", "total", "trials", "score", "start"), np.zeros(len(samples), np.int64)
        )
        no = np.zeros(len(samples), bool)
        return self.table(ALARMS, samples, abnormal=no, firing=no, **blank)


@dataclass
class Context:
    """What readers have beside their rows."""

    site: Site
    signals: Mapping[str, Signal]
    labels: Labels
    counters: Counter[str]
    memory: Memory = field(default_factory=Memory)


class SignalTable:
    """One table, from which signals are read."""

    def __init__(self, table: pa.Table, context: Context) -> None:
        self.table, self.context = table, context
        self.site, self.memory = context.site, context.memory
        self._times = {"time": integers(table, "time")}
        self.steps = step_of(self._times["time"])
        self._codes = {"": np.full(len(table), context.labels.blank)}
        self._windows: dict[tuple[str, ...], Keys] = {}
        self._orders: dict[tuple[str, ...], Ints] = {}

    def name(self, name: str, column: Column) -> None:
        """Add a column of text that `read` can refer to."""
        self._codes[name] = self.context.labels.add(column)

    def sum_by(self, counts: Floats, *columns: str) -> Floats:
        """For each row, the sum over the rows of its step that agree with it in these columns."""
        window = pa.array(self._window(*columns)).dictionary_encode().indices.to_numpy()
        sums: Floats = np.bincount(window, counts).astype(np.float64)[window]
        return sums

    def read(
        self,
        name: str,
        values: NDArray[Any],
        where: Mask | bool = True,
        *,
        node: str = "node",
        subject: str = "",
        group: str | None = None,
        note: str = "",
        at: str = "time",
        size: NDArray[Any] | None = None,
        count: NDArray[Any] | None = None,
        weight: NDArray[Any] | None = None,
        kind: str = "",
        workload: str = "",
        sampled: bool = False,
    ) -> Samples:
        """Keywords that take text name columns, and `group` defaults to the node. Unknowns are left out.

        A level keeps a step's highest value, counts are summed, and a latency keeps a few samples unless
        its rows are `sampled` already.
        """
        mode, values = self.context.signals[name].mode, values.astype(np.float64, copy=False)
        wanted, place = np.isfinite(values) & where, (node if group is None else group, node, subject)
        rows, sums = np.flatnonzero(wanted), dict[str, Floats]()
        if len(rows) and not sampled and mode != "fact":
            order = self._order(place, at, note)
            rows = order[wanted[order]]
            rows, sums = _reduce(mode, rows, heads(self._window(*place)[rows]), values, size)
        samples = np.zeros(len(rows), SAMPLE)
        if not len(rows):
            return samples
        samples["step"], samples["at"], samples["row"] = self.steps[rows], self._time(at)[rows], rows
        samples["weight"], samples["signal"] = 1, self.context.labels.ranks[name]
        for text, column in zip(TEXTS[1:], (*place, kind, workload, note), strict=True):
            samples[text] = self._code(column)[rows]
        for number, numbers in (("value", values), ("size", size), ("count", count), ("weight", weight)):
            if numbers is not None:
                samples[number] = sums[number] if number in sums else np.fmax(numbers[rows], -np.inf)
        samples["size"] = samples["size"].clip(0, 1e18)
        return samples

    def _code(self, name: str) -> Ints:
        if name not in self._codes:
            self.name(name, self.table[name])
        return self._codes[name]

    def _time(self, name: str) -> Ints:
        if name not in self._times:
            self._times[name] = integers(self.table, name)
        return self._times[name]

    def _window(self, *columns: str) -> Keys:
        named = tuple(dict.fromkeys(filter(None, columns)))
        if named not in self._windows:
            self._windows[named] = mix(self.steps, *map(self._code, named))
        return self._windows[named]

    def _order(self, place: tuple[str, ...], at: str, note: str) -> Ints:
        """The rows by window, and within a window by time, whichever way they came."""
        if (key := (at, note, *place)) not in self._orders:
            ties = [self.context.labels.hashes(self._code(note))] if note else []
            self._orders[key] = np.lexsort((*ties, self._time(at), self._window(*place)))
        return self._orders[key]


def _reduce(
    mode: str, rows: Ints, first: Mask, values: Floats, size: NDArray[Any] | None
) -> tuple[Ints, dict[str, Floats]]:
    """The rows that stand for each window, and the window's sums if it has any."""
    firsts, own = np.flatnonzero(first), values[rows]
    window = first.cumsum() - 1
    if mode == "latency":
        lengths, rank = np.diff(firsts, append=len(rows))[window], ranks(first)
        return rows[rank * MAX_SAMPLES % lengths < MAX_SAMPLES], {}
    notable = own if mode == "level" else own > 0
    best = np.flatnonzero(notable == np.maximum.reduceat(notable, firsts)[window])
    chosen = rows[best[np.searchsorted(best, firsts)]]
    if mode == "level":
        return chosen, {}
    sums = {"value": np.add.reduceat(own, firsts)}
    if size is not None:
        sums["size"] = np.add.reduceat(np.fmax(size[rows], 0), firsts)
    return chosen, sums


def joined(parts: list[Samples]) -> Samples:
    """As bytes, since NumPy compares the fields of every part otherwise."""
    raw = [np.ascontiguousarray(part).view(np.uint8) for part in parts if len(part)]
    return np.concatenate(raw).view(SAMPLE) if raw else np.zeros(0, SAMPLE)
