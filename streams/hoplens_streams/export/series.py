"""Counters by label values. A batch is added in a few array operations, whatever its size."""

import threading
import time
from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.runs import distinct

MAX_LABEL_SETS: Final = 2000
"""Of requests, and of attempts, in one worker. Past it, rows count under `OTHER`, so totals stay right."""
OTHER: Final = "_OTHER"
EXPIRES_S: Final = 1800
"""A label set without a row for this long is dropped."""

Labels = tuple[str, ...]
Numbers = NDArray[np.float64]
Increase = tuple[NDArray[np.intp], NDArray[np.intp] | int, Numbers | None]
"""Rows of a batch, the counter that each adds to, and by how much if not by 1."""


class Series:
    """`width` counters for each label set. One thread adds, and others read."""

    def __init__(self, width: int) -> None:
        self.overflowed = 0
        self._width = width
        self._lock = threading.Lock()
        self._sets: dict[Labels, tuple[Numbers, float]] = {}
        """The counters, and when they last grew. The stalest come first."""

    def add(self, labels: Sequence[pa.Array | pa.ChunkedArray], increases: Iterable[Increase]) -> None:
        examples, group = distinct(mix(*map(hash_text, labels)))
        sizes = np.bincount(group)
        sums = np.zeros(len(examples) * self._width)
        for rows, counter, amount in increases:
            sums += np.bincount(group[rows] * self._width + counter, amount, len(sums))
        names = zip(*(column.take(examples).fill_null("").to_pylist() for column in labels), strict=True)
        with self._lock:
            now = self._expire()
            for key, size, more in zip(names, sizes.tolist(), sums.reshape(-1, self._width), strict=True):
                if key not in self._sets and len(self._sets) >= MAX_LABEL_SETS:
                    key = (OTHER,) * len(key)
                    self.overflowed += size
                before, _ = self._sets.pop(key, (0, 0))
                self._sets[key] = before + more, now

    def read(self) -> dict[Labels, Numbers]:
        with self._lock:
            self._expire()
            return {key: numbers for key, (numbers, _) in self._sets.items()}

    def _expire(self) -> float:
        now = time.monotonic()
        while self._sets and now - self._sets[stalest := next(iter(self._sets))][1] > EXPIRES_S:
            del self._sets[stalest]
        return now
