"""A table of state with a row for each key, held a column at a time."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams.columns import ranges
from hoplens_streams.detect.signals import Ints, Keys, Mask

NONE: Final = 0
"""The slot of a key that has none. Nothing is kept there."""

Columns = Mapping[str, tuple[type, tuple[int, ...]]]
"""The type of each column, and the shape of its values."""


class Slots:
    def __init__(self, columns: Columns) -> None:
        self._kinds: Columns = {"key": (np.uint64, ()), **columns}
        self._columns: dict[str, NDArray[Any]] = {
            name: np.zeros((1, *shape), kind) for name, (kind, shape) in self._kinds.items()
        }
        self._count = 1
        self._index()

    def __len__(self) -> int:
        return self._count - 1

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name][: self._count]

    def find(self, keys: Keys) -> Ints:
        slots = self._slots[np.searchsorted(self._sorted[:-1], keys)]
        return np.where(self._columns["key"][slots] == keys, slots, NONE)

    def add(self, keys: Keys, most: int) -> tuple[Ints, Ints]:
        """The slot of each key, and one place in `keys` for each new one. Beyond `most`, keys get none."""
        slots = self.find(keys)
        if not len(missing := np.flatnonzero(slots == NONE)):
            return slots, missing
        new = missing[np.unique(keys[missing], return_index=True)[1]][: max(most - len(self), 0)]
        before, self._count = self._count, self._count + len(new)
        if self._count > len(self._columns["key"]):
            for name, column in self._columns.items():
                self._columns[name] = np.zeros((self._count * 5 // 4 + 16, *column.shape[1:]), column.dtype)
                self._columns[name][:before] = column[:before]
        self["key"][before:] = keys[new]
        self._index()
        return self.find(keys), new

    def keep(self, kept: Mask) -> None:
        """Forget all others. Slots are numbered anew."""
        kept[NONE] = True
        if not kept.all():
            self._columns = {name: self[name][kept] for name in self._columns}
            self._count = int(kept.sum())
            self._index()

    def clear(self, slots: Ints, *names: str) -> None:
        for name in names:
            self[name][slots] = 0

    def save(self) -> pa.Table:
        """A row of values is saved up to its last one that is not zero."""
        columns: dict[str, Any] = {}
        for name, (kind, shape) in self._kinds.items():
            own = self[name][1:]
            if shape:
                filled = own != 0
                lengths = (shape[0] - filled[:, ::-1].argmax(axis=1)) * filled.any(axis=1)
                values = own.take(ranges(np.arange(len(own)) * shape[0], lengths))
                columns[name] = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values)
            else:
                columns[name] = pa.array(own, pa.string() if kind is object else None)
        return pa.table(columns)

    def restore(self, table: pa.Table) -> None:
        """A column that is newer than the checkpoint starts at zero."""
        self._count = len(table) + 1
        for name, (kind, shape) in self._kinds.items():
            own = self._columns[name] = np.zeros((self._count, *shape), kind)
            if name not in table.column_names:
                continue
            column = table[name].combine_chunks()
            if shape:
                lengths = column.value_lengths().to_numpy().astype(np.int64)
                own.put(ranges(np.arange(1, self._count) * shape[0], lengths), column.flatten().to_numpy())
            else:
                own[1:] = column.to_numpy(zero_copy_only=False)
        self._index()

    def _index(self) -> None:
        self._slots: Ints = np.append(np.argsort(self["key"][1:], kind="stable") + 1, NONE)
        self._sorted = self["key"][self._slots]
