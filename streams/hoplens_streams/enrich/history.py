"""Recent rows of each place, a node as one tap sees it, in order of their start.

NumPy cannot merge or search many ranges at once, so that is compiled: 0.3 µs a request, against 47 in Python.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.jit import entry, kernel
from hoplens_streams.columns import ranges
from hoplens_streams.runs import distinct, order_by

MAX_ROWS = 4_000_000
"""Beyond it the older half is dropped."""

Keys = NDArray[np.uint64]
Ints = NDArray[np.int64]

START, TIME = 0, 1
"""The columns that every history has."""


class Spans(NamedTuple):
    """Ranges of a history's rows."""

    low: Ints
    high: Ints


@kernel
def first_from(rows: Any, low: Any, high: Any, start: Any) -> Any:
    """The first row in the range that does not start before this, or `high`."""
    first, end = np.int64(low), np.int64(high)
    while first < end:
        middle = (first + end) >> 1
        if rows[middle, START] < start:
            first = middle + 1
        else:
            end = middle
    return first


@kernel
def _is_after(rows: Any, row: Any, others: Any, other: Any) -> Any:
    """By all columns, `time` last, so that the order does not depend on the batches."""
    for column in range(rows.shape[1]):
        if column != TIME and rows[row, column] != others[other, column]:
            return rows[row, column] > others[other, column]
    return rows[row, TIME] > others[other, TIME]


@entry
def _merge(rows: Any, lows: Any, highs: Any, new: Any, counts: Any) -> int:
    """Merge each run of `new` into its range of `rows`, which has room after it."""
    first = 0
    for run in range(len(counts)):
        old, added = highs[run] - 1, first + counts[run] - 1
        while added >= first:
            target, keep = old + added - first + 1, old >= lows[run] and _is_after(rows, old, new, added)
            for column in range(rows.shape[1]):
                rows[target, column] = rows[old, column] if keep else new[added, column]
            old, added = old - keep, added - (not keep)
        first += counts[run]
    return 0


@entry
def _search(rows: Any, lows: Any, highs: Any, starts: Any, found: Any) -> int:
    for query in range(len(found)):
        found[query] = first_from(rows, lows[query], highs[query], starts[query])
    return 0


@entry
def _count(rows: Any, lows: Any, highs: Any, afters: Any, untils: Any, most: int, found: Any) -> int:
    for query in range(len(found)):
        row = first_from(rows, lows[query], highs[query], untils[query] + 1) - 1
        while row >= lows[query] and found[query] < most and rows[row, TIME] > afters[query]:
            found[query] += rows[row, TIME] <= untils[query]
            row -= 1
    return 0


class History:
    """Integer columns, the first two being `start` and `time`.

    All places share one array, so that no step loops over them in Python. Each has room to grow, and moves
    to the array's end when that is used up.
    """

    def __init__(self, names: tuple[str, ...], counters: Counter[str]) -> None:
        self._names = names
        self._counters = counters
        self._fill(np.zeros(0, np.uint64), np.zeros((0, len(names)), np.int64))

    def __len__(self) -> int:
        return int(self._counts.sum())

    def add(self, places: Keys, columns: Mapping[str, NDArray[np.integer]]) -> None:
        if not len(places):
            return
        new = np.column_stack([columns[name] for name in self._names]).astype(np.int64, copy=False)
        examples, numbers = distinct(places)
        order = order_by(numbers, new[:, START], *new.T[TIME + 1 :], new[:, TIME])
        at = self._make_room(places[examples], counts := np.bincount(numbers))
        _merge(self.rows, self._lows[at], self._lows[at] + self._counts[at], new.take(order, axis=0), counts)
        self._counts[at] += counts

    def spans(self, places: Keys) -> Spans:
        """The rows of each place. They hold until the history is changed."""
        if not len(self._places):
            return Spans(*np.zeros((2, len(places)), np.int64))
        at = np.minimum(np.searchsorted(self._places, places), len(self._places) - 1)
        return Spans(self._lows[at], self._lows[at] + self._counts[at] * (self._places[at] == places))

    def search(self, spans: Spans, starts: Ints) -> Ints:
        """In each span, the first row that does not start before this."""
        found = np.empty(len(starts), np.int64)
        _search(self.rows, *spans, starts.copy(), found)
        return found

    def count(self, places: Keys, after: Ints, until: Ints, most: int) -> Ints:
        """How many of its latest rows each place reported between two times, up to `most`."""
        found = np.zeros(len(places), np.int64)
        if len(self._places) and len(places):
            _count(self.rows, *self.spans(places), after.copy(), until.copy(), most, found)
        return found

    def forget(self, before_ns: int) -> None:
        """Drop the rows reported before this time, and the older half of all if there are too many."""
        used = ranges(self._lows, self._counts)
        times = self.rows[used, TIME]
        keep = times >= before_ns
        if (needed := int(keep.sum())) > MAX_ROWS:
            cut = -min(needed // 2, MAX_ROWS) - 1
            keep &= times > np.partition(times, cut)[cut]
            self._counters["history_dropped"] += needed - int(keep.sum())
        if not keep.all():
            self._fill(self._places.repeat(self._counts)[keep], self.rows.take(used[keep], axis=0))

    def save(self) -> pa.Table:
        columns = self.rows.take(ranges(self._lows, self._counts), axis=0).T.copy()
        return pa.table(
            {"place": self._places.repeat(self._counts), **dict(zip(self._names, columns, strict=True))}
        )

    def _fill(self, places: Keys, rows: Ints) -> None:
        """Start over with these sorted rows."""
        firsts = np.flatnonzero(np.diff(places, prepend=~places[:1]))
        self._places, self._counts = places[firsts], np.diff(firsts, append=len(places))
        self._room = self._counts + self._counts // 4
        self._lows, self._end = self._room.cumsum() - self._room, int(self._room.sum())
        self.rows = np.empty((self._end, len(self._names)), np.int64)
        self.rows[ranges(self._lows, self._counts)] = rows

    def _make_room(self, places: Keys, counts: Ints) -> Ints:
        """Returns where these sorted places are listed."""
        if len(new := np.setdiff1d(places, self._places, assume_unique=True)):
            at = np.searchsorted(self._places, new)
            self._places = np.insert(self._places, at, new)
            self._lows, self._counts, self._room = (
                np.insert(a, at, 0) for a in (self._lows, self._counts, self._room)
            )
        at = np.searchsorted(self._places, places)
        needed = self._counts[at] + counts
        if len(full := at[short := needed > self._room[at]]):
            self._room[full] = needed[short] * 3 // 2
            rows = self.rows
            if self._end + self._room[full].sum() > len(rows):
                # All places move, which frees the room that earlier moves have left behind.
                self.rows = np.empty((int(self._room.sum()) * 5 // 4, len(self._names)), np.int64)
                full, self._end = np.arange(len(self._places)), 0
            room, held = self._room[full], self._counts[full]
            lows = self._end + room.cumsum() - room
            self.rows[ranges(lows, held)] = rows.take(ranges(self._lows[full], held), axis=0)
            self._lows[full], self._end = lows, self._end + int(room.sum())
        return at
