"""What is usual for each series: its latest normal samples, and its level at each hour of the day."""

from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams.columns import ranks_in
from hoplens_streams.detect.readings import Floats, Ints, Mask

LEAST_SAMPLES: Final = 12
WELL_KNOWN: Final = 36
"""Among fewer samples, a fault that began while they were learned would pass for the tail."""
MAX_SAMPLES: Final = 240
SIGMAS_PER_JITTER: Final = 1.4826
"""A normal distribution's standard deviation, over its median absolute deviation."""
NONE: Final = 0
"""The slot of a series that has no baseline. It never has a sample."""

_LEAST_FOR_AN_HOUR = 60
_MOST_AT_ONCE = 60
_FITTED_AT_ONCE = 1024
_HUGE = 1e18
"""Sums and ratios of values below this stay finite in 32 bits."""

_COLUMNS: Final[dict[str, tuple[type, tuple[int, ...]]]] = {
    # Rings. They hold `count` samples, and the next goes to `learned` modulo their length.
    "values": (np.float32, (MAX_SAMPLES,)),
    "sizes": (np.float32, (MAX_SAMPLES,)),
    # The median at the end of each hour of the day (UTC), as a running mean over days; else NaN.
    "hours": (np.float32, (24,)),
    # `hour` is that of the latest sample, since the epoch, and `taken` the step of the latest level.
    **dict.fromkeys(("count", "learned", "unfitted", "hour", "taken"), (np.int64, ())),
    # `large` is the 90th percentile of size. Little is known of larger requests.
    **dict.fromkeys(("median", "tail", "jitter", "intercept", "slope", "large"), (np.float64, ())),
    **dict.fromkeys(("relative_jitter", "relative_tail"), (np.float64, ())),
}


class Baselines:
    """A latency is a straight line in the size of the request, and its scatter is a share of that line."""

    def __init__(self) -> None:
        self.slots: dict[str, int] = {}
        self._columns: dict[str, NDArray[Any]] = {
            name: np.zeros((1, *shape), kind) for name, (kind, shape) in _COLUMNS.items()
        }

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name]

    def find(self, keys: Iterable[str]) -> Ints:
        return np.fromiter(map(self.slots.get, keys, repeat(NONE)), np.int64)

    def add(self, keys: Iterable[str], most: int) -> Ints:
        """As `find`, but new keys get a slot while there are fewer than `most`."""
        slots, before = self.slots, len(self.slots) + 1
        found = [
            slots.setdefault(k, len(slots) + 1) if len(slots) < most else slots.get(k, NONE) for k in keys
        ]
        if len(slots) >= (capacity := len(self["count"])):
            capacity = max(min(capacity + capacity // 4 + 64, most), len(slots)) + 1
            for name, column in self._columns.items():
                self._columns[name] = np.zeros((capacity, *column.shape[1:]), column.dtype)
                self[name][:before] = column[:before]
        self["hours"][before : len(slots) + 1] = np.nan
        return np.array(found, np.int64)

    def keep(self, keys: Iterable[str]) -> None:
        """Forget all others."""
        kept = list(keys)
        if len(kept) < len(self.slots):
            rows = np.concatenate([[NONE], self.find(kept)])
            self._columns = {name: column[rows] for name, column in self._columns.items()}
            self.slots = {key: slot for slot, key in enumerate(kept, 1)}

    def ready(self, slots: Ints) -> Mask:
        result: Mask = self["count"][slots] >= LEAST_SAMPLES
        return result

    def expected(self, slots: Ints, sizes: Floats, hour: int) -> Floats:
        """The line, raised by as much as the series was above its median at this hour on earlier days."""
        daily_rise = np.fmax(self["hours"][slots, hour % 24] - self["median"][slots], 0)
        result: Floats = self["intercept"][slots] + self["slope"][slots] * sizes + daily_rise
        return result

    def learn(self, slots: Ints, values: Floats, sizes: Floats, hour: int) -> None:
        """Of many samples for one slot, an even spread is taken."""
        order = np.sort(slots << 32 | np.arange(len(slots))) & 0xFFFF_FFFF
        order = order[slots[order] != NONE]
        if not len(order):
            return
        firsts = np.flatnonzero(np.diff(slots[order], prepend=NONE))
        given, own = np.diff(firsts, append=len(order)), slots[order[firsts]]
        counts = np.minimum(given, _MOST_AT_ONCE)
        ranks = ranks_in(counts)
        taken = order[
            np.repeat(firsts, counts) + ranks * np.repeat(given, counts) // np.repeat(counts, counts)
        ]
        self._close_hour(own, hour)
        places = slots[taken], (np.repeat(self["learned"][own], counts) + ranks) % MAX_SAMPLES
        self["values"][places] = values[taken].clip(-_HUGE, _HUGE)
        self["sizes"][places] = sizes[taken].clip(0, _HUGE)
        self["learned"][own] += counts
        self["unfitted"][own] += counts
        self["count"][own] = count = np.minimum(self["learned"][own], MAX_SAMPLES)
        due = own[self.ready(own) & (self["unfitted"][own] * np.where(count < MAX_SAMPLES, 8, 4) >= count)]
        for begin in range(0, len(due), _FITTED_AT_ONCE):
            self._fit(due[begin : begin + _FITTED_AT_ONCE])

    def save(self) -> pa.Table:
        """A ring is saved as far as it is filled, and sizes only where there are any."""
        own = {name: column[1 : len(self.slots) + 1] for name, column in self._columns.items()}
        lengths = {"values": own["count"], "sizes": own["count"] * own["sizes"].any(axis=1)}
        lengths["hours"] = 24 * ~np.isnan(own["hours"]).all(axis=1)
        for name, length in lengths.items():
            filled = own[name][np.arange(own[name].shape[1]) < length[:, None]]
            own[name] = pa.LargeListArray.from_arrays(np.concatenate([[0], length.cumsum()]), filled)
        return pa.table({"key": pa.array(list(self.slots), pa.string()), **own})

    @classmethod
    def restore(cls, table: pa.Table) -> "Baselines":
        baselines = cls()
        slots = baselines.add(table["key"].to_pylist(), len(table))
        for name, (_, shape) in _COLUMNS.items():
            column = table[name].combine_chunks()
            if shape:
                lengths = column.value_lengths().to_numpy().astype(np.int64)
                baselines[name][np.repeat(slots, lengths), ranks_in(lengths)] = column.flatten().to_numpy()
            else:
                baselines[name][slots] = column.to_numpy()
        if not 0 <= baselines["count"].min() <= baselines["count"].max() <= MAX_SAMPLES:
            raise ValueError(f"a baseline does not have 0 to {MAX_SAMPLES} samples")
        return baselines

    @classmethod
    def from_objects(cls, saved: Mapping[str, dict[str, Any]]) -> "Baselines":
        """From the first format of checkpoints, which held each baseline as JSON."""
        rows = []
        for key, old in saved.items():
            rings = {name: old[name][-MAX_SAMPLES:] for name in ("values", "sizes")}
            hours, count = [old["hours"].get(str(hour), np.nan) for hour in range(24)], len(rings["values"])
            rows.append(
                old | rings | {"key": key, "hours": hours, "count": count, "learned": count, "taken": 0}
            )
        return cls.restore(pa.Table.from_pylist(rows)) if rows else cls()

    def _close_hour(self, slots: Ints, hour: int) -> None:
        ended = slots[(self["hour"][slots] != hour) & (self["count"][slots] >= _LEAST_FOR_AN_HOUR)]
        if len(ended):
            places, now = (ended, self["hour"][ended] % 24), self["median"][ended]
            before = self["hours"][places]
            self["hours"][places] = np.where(np.isnan(before), now, (before + now) / 2)
        self["hour"][slots] = hour

    def _fit(self, slots: Ints) -> None:
        count = self["count"][slots]
        values, sizes = (self[name][slots, : count.max()] for name in ("values", "sizes"))
        filled = np.arange(values.shape[1]) < count[:, None]
        by_value, by_size = _Sorted(values, filled), _Sorted(sizes, filled)
        # A line through the medians of the smaller half and of the largest few, which outliers do not move.
        low = filled & (sizes <= by_size.at(count // 2 - 1))
        high = filled & (sizes >= by_size.at(count - np.maximum(count // 8, 3)))
        run, climb = (_Sorted(x, high).median() - _Sorted(x, low).median() for x in (sizes, values))
        slope = np.divide(climb, run, out=np.zeros_like(run), where=(run >= 1) & (climb > 0))
        intercept = np.maximum(_Sorted(values - slope * sizes, filled).median(), 0)
        line = intercept + slope * sizes
        ratios = np.divide(values, line, out=np.ones_like(line), where=line > 1 / _HUGE)
        figures = {
            "median": by_value.median(),
            "tail": by_value.quantile(0.95),
            "jitter": _Sorted(abs(values - by_value.median()), filled).median(),
            "intercept": intercept,
            "slope": slope,
            "large": by_size.quantile(0.9),
            "relative_jitter": _Sorted(abs(ratios - 1), filled).median(),
            "relative_tail": np.where(
                count[:, None] >= WELL_KNOWN, _Sorted(ratios, filled).quantile(0.75), 1
            ),
        }
        self["unfitted"][slots] = 0
        for name, figure in figures.items():
            self[name][slots] = figure[:, 0]


class _Sorted:
    """The chosen values of each row, in order. Each figure is a column with a value for each row."""

    def __init__(self, values: NDArray[Any], chosen: Mask) -> None:
        self._values, self._count = np.where(chosen, values, np.inf), chosen.sum(axis=1)
        self._values.sort(axis=1)

    def at(self, ranks: Ints) -> NDArray[Any]:
        found: NDArray[Any] = self._values[np.arange(len(ranks)), ranks, None]
        return found

    def median(self) -> NDArray[Any]:
        middle: NDArray[Any] = (self.at((self._count - 1) // 2) + self.at(self._count // 2)) / 2
        return middle

    def quantile(self, share: float) -> NDArray[Any]:
        return self.at((share * (self._count - 1)).astype(np.int64))
