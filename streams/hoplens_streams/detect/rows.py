"""Reduces a table's rows to readings. All work that grows with the rows is done here and in `extract`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_streams.columns import integers, ranges
from hoplens_streams.detect.readings import SEPARATOR, Floats, Ints, Mask, Readings, Samples, Series, Texts
from hoplens_streams.detect.signals import RANKS, SIGNALS, TICK_NS
from hoplens_streams.hashing import hash_text, mix


@dataclass(frozen=True)
class _Coded:
    """A column of text, as its distinct values and a number for each row."""

    names: pa.Array
    codes: Ints

    @classmethod
    def of(cls, column: pa.Array | pa.ChunkedArray) -> "_Coded":
        flat = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        encoded = (flat.fill_null("") if flat.null_count else flat).dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.to_numpy())

    @cached_property
    def _objects(self) -> Texts:
        return _as_objects(self.names)

    def at(self, rows: Ints) -> Texts:
        codes = self.codes[rows]
        # Python's strings cost much, so they are made for the rows alone where the names are far more.
        if len(self.names) > 16 * len(codes):
            return _as_objects(self.names.take(codes))
        return self._objects[codes]


def _as_objects(texts: pa.Array) -> Texts:
    objects: Texts = pc.replace_substring(texts, SEPARATOR, "?").to_numpy(zero_copy_only=False)
    return objects


class Rows:
    """One table, from which signals are read."""

    STEP_S = TICK_NS / 1e9

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self._times = {"time": integers(table, "time")}
        self._ticks = self._times["time"] // TICK_NS + 1
        self._texts = {"": _Coded(pa.array([""]), np.zeros(len(table), np.int64))}
        self._groups: dict[tuple[str, ...], Ints] = {}
        self._shuffles: dict[tuple[str, str], Ints] = {}
        self._orders: dict[tuple[str, ...], Ints] = {}

    def name(self, name: str, column: pa.Array | pa.ChunkedArray | str) -> None:
        """Add a column of text that `read` can refer to."""
        if isinstance(column, str):
            self._texts[name] = _Coded(pa.array([column]), self._texts[""].codes)
        else:
            self._texts[name] = _Coded.of(column)

    def sum_by(self, counts: Floats, *columns: str) -> Floats:
        """For each row, the sum over the rows of its step that agree with it in these columns."""
        group = self._group(*columns)
        sums: Floats = np.bincount(group, counts).astype(np.float64)[group]
        return sums

    def read(
        self,
        name: str,
        values: NDArray[Any],
        where: Mask | bool = True,
        *,
        node: str = "node",
        subject: str = "",
        kind: str = "",
        workload: str = "",
        note: str = "",
        size: NDArray[Any] | None = None,
        at: str = "time",
    ) -> Iterator[Readings]:
        """The keywords but `size` name columns. Unknown values are left out."""
        signal, values = SIGNALS[name], values.astype(np.float64, copy=False)
        wanted = np.isfinite(values) & where
        if not wanted.any():
            return
        order = self._order((node, subject, kind), at, note)
        rows = order[wanted[order]]
        group, own = self._group(node, subject, kind)[rows], values[rows]
        firsts = np.flatnonzero(np.concatenate([[True], group[1:] != group[:-1]]))
        counts, heads = np.diff(firsts, append=len(rows)), rows[firsts]
        taken, times = np.minimum(counts, signal.samples), self._time(at)
        if signal.samples == 1:
            highest = np.flatnonzero(own == np.repeat(np.maximum.reduceat(own, firsts), counts))
            kept = rows[highest[np.searchsorted(highest, firsts)]]
        else:
            kept = rows[ranges(firsts, taken)]
            kept = kept[np.lexsort((times[kept], np.repeat(firsts, taken)))]
        if size is None:
            sizes = np.zeros(len(kept))
        elif signal.mode == "event":
            sizes = np.add.reduceat(np.nan_to_num(size[rows]), firsts)
        else:
            sizes = np.nan_to_num(size[kept])
        nodes, subjects, kinds = (self._text(column).at(heads) for column in (node, subject, kind))
        keys = (name + SEPARATOR) + nodes + SEPARATOR + subjects
        ranks, totals = np.full(len(heads), RANKS[name]), np.add.reduceat(own, firsts)
        notes, workloads = (self._text(column).at(kept) for column in (note, workload))
        yield Readings(
            Series(self._ticks[heads], ranks, keys, nodes, subjects, kinds, counts, totals, taken),
            Samples(times[kept], values[kept], sizes, notes, workloads),
        )

    def _text(self, name: str) -> _Coded:
        if name not in self._texts:
            self.name(name, self.table[name])
        return self._texts[name]

    def _time(self, name: str) -> Ints:
        if name not in self._times:
            self._times[name] = integers(self.table, name)
        return self._times[name]

    def _group(self, *columns: str) -> Ints:
        """A small number for each row, the same for the rows of a step that agree in these columns."""
        named = tuple(filter(None, columns))
        if named not in self._groups:
            hashes = mix(self._ticks, *(self._text(column).codes for column in named))
            self._groups[named] = pa.array(hashes).dictionary_encode().indices.to_numpy().astype(np.int64)
        return self._groups[named]

    def _order(self, columns: tuple[str, ...], at: str, note: str) -> Ints:
        """The rows by group, and within a group by a hash of what they are, whichever way they came."""
        has_ids = "id" in self.table.column_names and pa.types.is_integer(self.table["id"].type)
        told_by = at, "" if has_ids else note
        if told_by not in self._shuffles:
            text = self._text(told_by[1])
            identity = integers(self.table, "id") if has_ids else hash_text(text.names)[text.codes]
            self._shuffles[told_by] = np.argsort(mix(self._time("time"), self._time(at), identity))
        if (key := (*filter(None, columns), *told_by)) not in self._orders:
            shuffle = self._shuffles[told_by]
            places = np.sort(self._group(*columns)[shuffle] << 32 | np.arange(len(shuffle)))
            self._orders[key] = shuffle[places & 0xFFFF_FFFF]
        return self._orders[key]
