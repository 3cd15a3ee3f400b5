"""The copies that pairing has already had."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END
from hoplens_streams.runs import order_by

COLUMNS = {"copy": np.uint64, "tap": np.uint64, "start": np.int64, "until": np.int64}
_LEAST_MERGED = 4096

_Run = dict[str, NDArray[np.integer]]


class Seen:
    """Two runs sorted by `copy`. Rows go to the short one, so that a step does not move them all."""

    def __init__(self) -> None:
        self._old: _Run = {name: np.zeros(0, kind) for name, kind in COLUMNS.items()}
        self._new = self._none = self._old
        self.first_until = END

    def __len__(self) -> int:
        return len(self._old["copy"]) + len(self._new["copy"])

    def add(self, **columns: NDArray[np.integer]) -> None:
        self._new = _merged(self._new, columns)
        self.first_until = min(self.first_until, int(columns["until"].min(initial=END)))
        if len(self._new["copy"]) > max(len(self._old["copy"]) // 8, _LEAST_MERGED):
            self._settle()

    def latest(self, copies: NDArray[np.uint64]) -> tuple[NDArray[np.bool_], dict[str, NDArray[Any]]]:
        """Whether each was seen, and the columns with which it last was. Sorted ones are fastest."""
        known = np.zeros(len(copies), bool)
        found = {name: np.zeros(len(copies), kind) for name, kind in COLUMNS.items()}
        for run in (self._old, self._new):
            if len(run["copy"]):
                at = np.searchsorted(run["copy"], copies, side="right") - 1
                hit = run["copy"][at] == copies
                known |= hit
                for name, values in found.items():
                    values[hit] = run[name][at[hit]]
        return known, found

    def untils(self) -> NDArray[np.integer]:
        self._settle()
        return self._old["until"]

    def forget(self, before_ns: int) -> None:
        if self.first_until < before_ns:
            keep = self.untils() >= before_ns
            self._old = {name: values[keep] for name, values in self._old.items()}
            self.first_until = int(self._old["until"].min(initial=END))

    def save(self) -> pa.Table:
        self._settle()
        return pa.table(self._old)

    def _settle(self) -> None:
        if len(self._new["copy"]):
            self._old, self._new = _merged(self._old, self._new), self._none


def _merged(run: _Run, more: _Run) -> _Run:
    """Of rows with one `copy`, the later stands last."""
    order = order_by(more["copy"])
    at = np.searchsorted(run["copy"], more["copy"][order], side="right") + np.arange(len(order))
    old = np.ones(len(run["copy"]) + len(at), bool)
    old[at] = False
    result: _Run = {name: np.empty(len(old), kind) for name, kind in COLUMNS.items()}
    for name, values in result.items():
        values[at], values[old] = more[name][order], run[name]
    return result
