"""Reads signals from a table's rows, and reduces each series to a few samples for each step."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any, Final, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.record import Record
from hoplens_schemas.records.windows import ALARMS
from hoplens_schemas.site import Site
from hoplens_streams.columns import floats, integers, joined
from hoplens_streams.detect.signals import MAX_SAMPLES, Floats, Ints, Keys, Mask, Signal, step_of, time_of
from hoplens_streams.detect.windows.memory import Memory
from hoplens_streams.directory import Directory
from hoplens_streams.hashing import hash_text
from hoplens_streams.runs import heads, order_by, ranks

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
NO_SAMPLES: Final = np.zeros(0, SAMPLE)
Column: TypeAlias = pa.Array | pa.ChunkedArray


class Labels:
    """Codes for the texts of one step's tables. A signal's code is its rank, and `blank` is empty text."""

    def __init__(self, signals: Mapping[str, Signal]) -> None:
        self.ranks = {name: rank for rank, name in enumerate(signals)}
        self.blank, self._texts = len(signals), pa.array([*signals, ""], pa.string())
        self._hashes = hash_text(self._texts)

    def clear(self) -> None:
        self._texts, self._hashes = self._texts[: self.blank + 1], self._hashes[: self.blank + 1]

    def add(self, column: Column) -> Ints:
        """A code for each row, or just one if they are all the same."""
        if column.null_count == len(column):
            return np.array([self.blank])
        if isinstance(flat := column, pa.ChunkedArray):
            flat = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        coded, first = (flat.fill_null("") if flat.null_count else flat).dictionary_encode(), len(self._texts)
        self._texts = pa.concat_arrays([self._texts, coded.dictionary])
        codes: Ints = coded.indices[: None if len(coded.dictionary) > 1 else 1].to_numpy() + np.int64(first)
        return codes

    def hashes(self, codes: NDArray[np.integer]) -> Keys:
        if (known := len(self._hashes)) < len(self._texts):
            self._hashes = np.concatenate([self._hashes, hash_text(self._texts[known:])])
        return self._hashes.take(codes)

    def is_blank(self, codes: NDArray[np.integer]) -> Mask:
        blank: Mask = self.hashes(codes) == self._hashes[self.blank]
        return blank

    def texts(self, codes: NDArray[np.integer]) -> pa.Array:
        return self._texts.take(np.ascontiguousarray(codes))

    def table(self, record: Record, samples: Samples, **more: Any) -> pa.Table:
        """Samples as rows of a record. `more` has the columns that samples lack."""
        columns = {"time": time_of(samples["step"])} | more
        for name in record.types.keys() - columns.keys():
            columns[name] = self.texts(samples[name]) if name in TEXTS else samples[name].copy()
        return record.from_columns(columns)

    def facts(self, samples: Samples) -> pa.Table:
        """Samples that need no judging, as rows of alarms."""
        zeros, no = np.zeros(len(samples), np.int64), np.zeros(len(samples), bool)
        blank = dict.fromkeys(("usual", "total", "trials", "score", "start"), zeros)
        return self.table(ALARMS, samples, abnormal=no, firing=no, **blank)


class Context:
    """What readers have beside their rows."""

    def __init__(self, site: Site, signals: Mapping[str, Signal], counters: Counter[str]) -> None:
        self.site, self.signals, self.counters = site, signals, counters
        self.directory, self.memory, self.labels = Directory(site), Memory(), Labels(signals)


class SignalTable:
    """One table, from which signals are read."""

    def __init__(self, table: pa.Table, context: Context) -> None:
        self.table, self.context = table, context
        self.site, self.memory = context.site, context.memory
        self._times = {"time": integers(table, "time")}
        self.steps = step_of(self._times["time"])
        self._codes: dict[str, Ints] = {}
        self._windows: dict[tuple[str, ...], tuple[Ints, Ints]] = {}

    def name(self, name: str, column: Column | str) -> None:
        """Add a column of text, or one text for all rows, that `read` can refer to."""
        self._codes[name] = self.context.labels.add(pa.array([column]) if isinstance(column, str) else column)

    def sum_by(self, counts: Floats, *columns: str) -> Floats:
        """For each row, the sum over the rows of its step that agree with it in these columns."""
        order = order_by(*(keys := (self.steps, *map(self._code, self._varied(*columns)))))
        window = np.empty_like(order)
        window[order] = heads(*(key[order] for key in keys)).cumsum()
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
        wanted = np.isfinite(values) if where is True else np.isfinite(values) & where
        if not wanted.any():
            return np.zeros(0, SAMPLE)
        texts = {"group": node if group is None else group, "node": node, "subject": subject}
        numbers = {"value": values, "size": size, "count": count, "weight": weight}
        if sampled or mode == "fact":
            rows, sums = wanted.nonzero()[0], dict[str, Floats]()
        else:
            rows, sums = _reduce(mode, *self._by_window(wanted, at, note, *texts.values()), values, size)
        samples = self._samples(rows, at, **texts, kind=kind, workload=workload, note=note)
        samples["signal"] = self.context.labels.ranks[name]
        for number, own in numbers.items():
            if own is not None:
                least, most = (0, 1e18) if number == "size" else (-np.inf, np.inf)
                samples[number] = np.fmin(np.fmax(sums[number] if number in sums else own[rows], least), most)
        return samples

    def merge(self) -> Samples:
        """The samples of `signal_windows` from several partitions, as one would have made them."""
        signals, labels = self.context.signals, self.context.labels
        coded = self.table["signal"].combine_chunks().dictionary_encode()
        names, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
        modes = [signals[name].mode if name in signals else "" for name in names]
        values, sizes, parts = floats(self.table, "value"), floats(self.table, "size"), []
        for mode in sorted({*modes} - {""}):
            wanted = (np.array(modes) == mode)[codes] & np.isfinite(values)
            windows = self._by_window(wanted, "at", "note", "signal", "group", "node", "subject")
            rows, sums = _reduce(mode, *windows, values, sizes)
            samples = self._samples(rows, "at", group="group", node="node", subject="subject", note="note")
            samples["signal"] = np.array([labels.ranks.get(name, 0) for name in names])[codes[rows]]
            samples["value"], samples["size"] = sums.get("value", values[rows]), sums.get("size", sizes[rows])
            parts.append(samples)
        return joined(NO_SAMPLES, *parts)

    def _samples(self, rows: Ints, at: str, **texts: str) -> Samples:
        samples = _blank_sample(self.context.labels.blank).repeat(len(rows))
        samples["step"], samples["at"], samples["row"] = self.steps[rows], self._time(at)[rows], rows
        for text, column in texts.items():
            if column:
                samples[text] = self.codes(column, rows)
        return samples

    def codes(self, name: str, rows: Ints) -> Ints:
        """Clipped, since a column of one text has one code."""
        return self._code(name).take(rows, mode="clip")

    def _code(self, name: str) -> Ints:
        if name not in self._codes:
            self.name(name, self.table[name])
        return self._codes[name]

    def _varied(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in dict.fromkeys(names) if name and len(self._code(name)) > 1)

    def _time(self, name: str) -> Ints:
        if name not in self._times:
            self._times[name] = integers(self.table, name)
        return self._times[name]

    def _by_window(self, wanted: Mask, at: str, note: str, *place: str) -> tuple[Ints, Mask]:
        """The wanted rows by window, and within it by time, whichever way they came; and its first."""
        place, note = self._varied(*place), "".join(self._varied(note))
        if (key := (at, note, *place)) not in self._windows:
            keys, times = (self.steps, *map(self._code, place)), self._time(at)
            order = order_by(*keys, times)
            window = heads(*(own[order] for own in keys)).cumsum()
            if note and not heads(window, times[order]).all():
                order = order_by(*keys, times, self.context.labels.hashes(self._code(note)))
            self._windows[key] = order, window
        order, window = self._windows[key]
        return order[wanted := wanted[order]], heads(window[wanted])


@cache
def _blank_sample(blank: int) -> Samples:
    sample = np.zeros(1, SAMPLE)
    sample[list(TEXTS)], sample["weight"] = blank, 1
    return sample


def _reduce(
    mode: str, rows: Ints, first: Mask, values: Floats, size: NDArray[Any] | None
) -> tuple[Ints, dict[str, Floats]]:
    """The rows that stand for each window, and the window's sums if it has any."""
    firsts, own = first.nonzero()[0], values[rows]
    lengths = np.concatenate([firsts[1:], [len(rows)]]) - firsts
    if mode == "latency":
        return rows[ranks(first) * MAX_SAMPLES % lengths.repeat(lengths) < MAX_SAMPLES], {}
    notable = own if mode == "level" else own > 0
    (best,) = (notable == np.maximum.reduceat(notable, firsts).repeat(lengths)).nonzero()
    chosen = rows[best[best.searchsorted(firsts)]]
    if mode == "level":
        return chosen, {}
    sums = {"value": np.add.reduceat(own, firsts)}
    if size is not None:
        sums["size"] = np.add.reduceat(np.fmax(size[rows], 0), firsts)
    return chosen, sums
