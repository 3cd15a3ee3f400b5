"""What one layer of each place looked like at any recent time.

Devices are sampled apart, and a request needs one figure for them all. So samples are folded, as the
watermark passes them, into one state per place and time at which that changes: when a device is sampled,
and when its last sample goes stale. Only the states are kept.
"""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END
from hoplens_schemas.jit import entry, kernel
from hoplens_streams.columns import NO_TIME, joined, ranges
from hoplens_streams.runs import distinct, heads, order_by
from hoplens_streams.stage import State

Reducer = Literal["mean", "sum", "max"]
Keys = NDArray[np.uint64]
Times = NDArray[np.int64]

MAX_WAITING = 2_000_000
"""Samples ahead of the watermark. Beyond it the furthest ahead are dropped."""
MAX_STATES = 4_000_000
"""Beyond it the oldest are dropped."""
MAX_DEVICES = 1_000_000
"""Beyond it those that were sampled longest ago are forgotten."""
_MAX_PAIRS = 1 << 20
_FREE = -1


class Found(NamedTuple):
    values: NDArray[np.float32]
    """A row per query and a column per measure; NaN where nothing fresh is known."""
    sampled: Times
    """The time of the oldest sample behind them, or NO_TIME."""
    changed: Times
    """When the place's state last changed, or NO_TIME."""


def latest(keys: Keys, times: Times, wanted: Keys, at: Times) -> NDArray[np.intp]:
    """For each query, the last row with its key and a time up to its own, or -1. `times` is sorted."""
    found, slots = np.empty(len(wanted), np.int64), np.full(2 << len(wanted).bit_length(), _FREE)
    order = order_by(at)
    _sweep(keys.copy(), times.copy(), wanted.copy(), at.copy(), order, slots, np.full(len(slots), -1), found)
    return found


@kernel
def _slot_of(key: Any, wanted: Any, slots: Any) -> Any:
    """In a table of queries, by open addressing. Keys are hashes already."""
    slot = np.int64(key) & (len(slots) - 1)
    while slots[slot] != _FREE and wanted[slots[slot]] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@entry
def _sweep(keys: Any, times: Any, wanted: Any, at: Any, order: Any, slots: Any, last: Any, found: Any) -> int:
    """Go through rows and queries together in order of time, noting the last row of each wanted key.

    It is compiled since it takes 0.4 µs a request so, and 45 in Python.
    """
    for query in range(len(wanted)):
        slots[_slot_of(wanted[query], wanted, slots)] = query
    row = 0
    for step in range(len(order)):
        query = order[step]
        while row < len(times) and times[row] <= at[query]:
            last[_slot_of(keys[row], wanted, slots)] = row
            row += 1
        found[query] = last[_slot_of(wanted[query], wanted, slots)]
    return 0


def pairs(keys: Keys, among: Keys) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The indexes of every two equal keys, in the order of `keys`. `among` is sorted."""
    first = np.searchsorted(among, keys)
    counts = np.searchsorted(among, keys, "right") - first
    return np.repeat(np.arange(len(keys)), counts), ranges(first, counts)


def pieces(keys: Keys, among: Keys) -> list[slice]:
    """Runs of `keys` whose pairs fit in memory."""
    most = int(np.unique(among, return_counts=True)[1].max(initial=1))
    step = max(_MAX_PAIRS // most, 1)
    return [slice(start, start + step) for start in range(0, len(keys), step)]


class Timeline:
    _waiting: NDArray[Any]

    def __init__(self, reducers: Sequence[Reducer], max_age_ns: int, counters: Counter[str]) -> None:
        self._reducers = reducers
        self._max_age_ns = max_age_ns
        self._counters = counters
        common = [("place", "u8"), ("time", "i8"), ("values", "f4", (len(reducers),))]
        self._sample = np.dtype([*common, ("device", "u8")], align=True)
        self._state = np.dtype([*common, ("sampled", "i8")], align=True)
        self._clear()

    @property
    def is_empty(self) -> bool:
        return self._start == self._end and not len(self._waiting) and not len(self._current)

    def add(self, places: Keys, devices: Keys, times: Times, values: NDArray[np.float64]) -> None:
        """`devices` are unique across places."""
        new = np.empty(len(times), self._sample)
        new["place"], new["device"], new["time"], new["values"] = places, devices, times, values
        waiting = joined(self._waiting, new)
        self._waiting = waiting.take(order_by(waiting["time"])[:MAX_WAITING])
        if len(waiting) > MAX_WAITING:
            self._counters["samples_evicted"] += len(waiting) - MAX_WAITING

    def at(self, places: Keys, times: Times, look_back_ns: int = 0) -> Found:
        """Every sample up to these times must have been added."""
        self._fold(int(times.max()) + 1)
        states = self._states[self._since(int(times.min()) - max(look_back_ns, self._max_age_ns)) : self._end]
        nothing = np.array([(0, NO_TIME, np.nan, NO_TIME)], self._state)
        rows = latest(states["place"], states["time"], places, times)
        found = states.take(rows) if len(states) else nothing.repeat(len(times))
        found[rows < 0] = nothing
        return Found(found["values"], found["sampled"], found["time"])

    def advance(self, watermark_ns: int, keep_ns: int) -> None:
        if watermark_ns == END:
            self._clear()
            return
        self._fold(watermark_ns)
        self._start = self._since(watermark_ns - keep_ns - self._max_age_ns)

    def save(self) -> dict[str, pa.Table]:
        arrays = {"waiting": self._waiting, "current": self._current, "states": self._live()}
        return {name: _to_table(array) for name, array in arrays.items()}

    def restore(self, state: State) -> None:
        self._waiting = _from_table(state["waiting"], self._sample)
        self._current = _from_table(state["current"], self._sample)
        self._states = _from_table(state["states"], self._state)
        self._start, self._end = 0, len(self._states)

    def _clear(self) -> None:
        self._waiting = np.empty(0, self._sample)
        self._current = np.empty(0, self._sample)
        """The last folded sample of each device, while it is fresh, by time."""
        self._states = np.empty(0, self._state)
        """By time, from `_start` to `_end`. There is room after them, so that adding copies nothing."""
        self._start = self._end = 0

    def _live(self) -> NDArray[Any]:
        return self._states[self._start : self._end]

    def _since(self, time_ns: int) -> int:
        return bisect.bisect_left(self._states["time"], time_ns, self._start, self._end)

    def _fold(self, until_ns: int) -> None:
        due = bisect.bisect_left(self._waiting["time"], until_ns)
        stale_before = until_ns - self._max_age_ns - 1
        if not due and not (len(self._current) and self._current["time"][0] < stale_before):
            return
        new, self._waiting = self._waiting[:due], self._waiting[due:]
        samples = joined(self._current, new)
        samples = samples.take(order_by(samples["time"]))
        stale_at = samples["time"] + self._max_age_ns + 1
        unreplaced = latest(samples["device"], samples["time"], samples["device"], stale_at)
        unreplaced = unreplaced == np.arange(len(samples))
        expired = unreplaced & (stale_at < until_ns)
        current = samples.compress(unreplaced & ~expired)
        self._current = current[-MAX_DEVICES:]
        if len(current) > MAX_DEVICES:
            self._counters["samples_evicted"] += len(current) - MAX_DEVICES
        places = np.concatenate([new["place"], samples["place"][expired]])
        times = np.concatenate([new["time"], stale_at[expired]])
        order = order_by(times, places)
        order = order.compress(heads(times[order], places[order]))
        self._append(self._reduce(samples, places[order], times[order]))

    def _reduce(self, samples: NDArray[Any], places: Keys, times: Times) -> NDArray[Any]:
        """The state of each place at each time, from the last fresh sample of each of its devices."""
        devices = samples.take(distinct(samples["device"])[0])
        devices = devices.take(order_by(devices["place"]))
        states = np.empty(len(times), self._state)
        states["place"], states["time"] = places, times
        for piece in pieces(places, devices["place"]):
            point, device = pairs(places[piece], devices["place"])
            at = times[piece][point]
            rows = latest(samples["device"], samples["time"], devices["device"][device], at)
            sampled = samples["time"][rows]
            fresh = (rows >= 0) & (at - sampled <= self._max_age_ns)
            values = np.where(fresh[:, None], samples["values"][rows], np.nan)
            known = ~np.isnan(values)
            starts = np.flatnonzero(heads(point))
            oldest = np.minimum.reduceat(np.where(known.any(axis=1), sampled, END), starts)
            states["sampled"][piece] = np.where(oldest == END, NO_TIME, oldest)
            for column, reducer in enumerate(self._reducers):
                if reducer == "max":
                    result = np.fmax.reduceat(values[:, column], starts)
                else:
                    count = np.bincount(point, known[:, column])
                    result = np.bincount(point, np.where(known[:, column], values[:, column], 0))
                    result = result / np.where(count > 0, count if reducer == "mean" else 1, np.nan)
                states["values"][piece, column] = result
        return states

    def _append(self, states: NDArray[Any]) -> None:
        late = self._end > self._start and states["time"][0] < self._states["time"][self._end - 1]
        if self._end + len(states) > len(self._states):
            live = self._live()
            self._states = np.empty((len(live) + len(states)) * 5 // 4, self._state)
            self._start, self._end = 0, len(live)
            self._states[: self._end] = live
        first = self._since(int(states["time"][0])) if late else self._end
        self._states[self._end : self._end + len(states)] = states
        self._end += len(states)
        if late:
            tail = self._states[first : self._end]
            tail[:] = tail.take(order_by(tail["time"]))
        if self._end - self._start > MAX_STATES:
            self._counters["samples_evicted"] += self._end - self._start - MAX_STATES
            self._start = self._end - MAX_STATES


def _to_table(array: NDArray[Any]) -> pa.Table:
    columns = {name: array[name].copy() for name in array.dtype.names or () if name != "values"}
    return pa.table(columns | {f"value_{at}": column.copy() for at, column in enumerate(array["values"].T)})


def _from_table(table: pa.Table, kind: np.dtype[Any]) -> NDArray[Any]:
    """A measure that an older release did not keep is unknown."""
    array = np.zeros(len(table), kind)
    array["values"] = np.nan
    for name in table.column_names:
        target = array["values"][:, int(name[6:])] if name.startswith("value_") else array[name]
        target[:] = table[name].to_numpy()
    return array
