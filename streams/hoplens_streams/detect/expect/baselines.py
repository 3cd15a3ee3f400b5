"""Each series' own history: its latest normal samples, and its level at each hour of the day."""

from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.records.incidents import BASELINES
from hoplens_streams.detect.causes import SIGNALS
from hoplens_streams.detect.signals import HOUR, MINUTE, STEP_NS, Floats, Ints, Keys
from hoplens_streams.detect.slots import NONE, Columns, Slots
from hoplens_streams.hashing import mix
from hoplens_streams.runs import heads, order_by, ranks

LEAST_SAMPLES: Final = 12
WELL_KNOWN: Final = 36
"""Among fewer samples, a fault that began while they were learned would pass for the tail."""
MAX_SAMPLES: Final = 240
RECENT: Final = 5
NAMES: Final = ("signal", "node", "subject", "workload")

_LEARNED_PER_STEP = 4
"""So that a busy series, too, remembers minutes and not seconds."""
_LEAST_FOR_AN_HOUR = 60
_WRITTEN_EVERY = 15 * MINUTE
_FITTED_AT_ONCE = 1024
_HUGE = 1e18
"""Sums and ratios of values below this stay finite in 32 bits."""

_COLUMNS: Final[Columns] = {
    **dict.fromkeys(NAMES, (object, ())),
    "group": (np.uint64, ()),
    # Rings. The next sample goes to `learned` modulo their length.
    **dict.fromkeys(("values", "sizes"), (np.float32, (MAX_SAMPLES,))),
    # The median at the end of each hour of the day (UTC), as a running mean over days; 0 where unknown.
    "hours": (np.float32, (24,)),
    # `fitted` is what `learned` was when the figures were made, and the others are steps.
    **dict.fromkeys(("learned", "fitted", "born", "seen", "fitted_at", "written"), (np.int64, ())),
    # `large` is the 90th percentile of size. Little is known of larger requests.
    **dict.fromkeys(("median", "tail", "jitter", "intercept", "slope", "large"), (np.float64, ())),
    **dict.fromkeys(("relative_jitter", "relative_tail"), (np.float64, ())),
    # Whether it is a service's whole wait on all nodes, by which a hop's delay matters or not.
    "yardstick": (np.bool_, ()),
    # Of a replica's own work; see `peers`.
    "profile": (np.uint64, ()),
    **dict.fromkeys(("offset", "expected"), (np.float64, ())),
    **dict.fromkeys(("placed", "accepted"), (np.bool_, ())),
    # Its latest prompts that were alone, learned or not; see `delay`.
    **dict.fromkeys(("recent_values", "recent_sizes"), (np.float32, (RECENT,))),
}


class Baselines(Slots):
    """A latency is a straight line in the size of the request, and its scatter is a share of that line."""

    def __init__(self) -> None:
        super().__init__(_COLUMNS)

    def line(self, slots: Ints, sizes: Floats, steps: Ints) -> Floats:
        """The line, raised by as much as the series was above its median at this hour on earlier days."""
        hourly = self["hours"][slots, steps // HOUR % 24]
        daily_rise = np.maximum(hourly - self["median"][slots], 0) * (hourly != 0)
        result: Floats = self["intercept"][slots] + self["slope"][slots] * sizes + daily_rise
        return result

    def learn(self, slots: Ints, steps: Ints, ats: Ints, values: Floats, sizes: Floats) -> None:
        """Of a step's samples for one slot, a few are chosen by hash, or all while it is hardly known."""
        order = order_by(slots, steps, mix(ats), values)
        order = order[slots[order] != NONE]
        eager = self["fitted"][slots[order]] < WELL_KNOWN
        order = order[ranks(heads(slots[order], steps[order])) < _LEARNED_PER_STEP * np.where(eager, 8, 1)]
        own = slots[order]
        places = own, (self["learned"][own] + ranks(heads(own))) % MAX_SAMPLES
        self["values"][places] = values[order].clip(-_HUGE, _HUGE)
        self["sizes"][places] = sizes[order].clip(0, _HUGE)
        np.add.at(self["learned"], own, 1)
        np.maximum.at(self["seen"], own, steps[order])

    def refresh(self, slots: Ints, steps: Ints) -> Ints:
        """Fit those that have learned enough since their last fit. Returns those to be written."""
        learned, new = self["learned"][slots], self["learned"][slots] - self["fitted"][slots]
        due = (learned >= LEAST_SAMPLES) & (8 * new >= np.minimum(learned, MAX_SAMPLES))
        slots, steps = slots[due], steps[due]
        self._close_hours(slots, steps)
        self.fit(slots)
        first = slots[self["written"][slots] == 0]
        self["written"][first] = self["seen"][first]
        written = steps - self["written"][slots] >= _WRITTEN_EVERY
        self["written"][slots[written]] = steps[written]
        return np.compress(written, slots)

    def forget(self, slots: Ints) -> None:
        self.clear(slots, "values", "sizes", "hours", "learned", "fitted", "placed", "offset")

    def rows(self, slots: Ints, steps: Ints) -> pa.Table:
        signals = [SIGNALS[name] for name in self["signal"][slots]]
        columns: dict[str, Any] = {name: self[name][slots] for name in NAMES}
        columns |= {name: abs(self[name][slots]) for name in ("median", "tail", "jitter")} | {
            "time": steps * STEP_NS,
            # Each client has its own usual round trip, so this is how far round trips stray from theirs.
            "signal": [own.name + "_scatter" * (own.name == "client_rtt") for own in signals],
            "hop": [own.hop for own in signals],
            "unit": [own.unit for own in signals],
            "ms_per_kb": 1000 * self["slope"][slots],
            "samples": np.minimum(self["fitted"][slots], MAX_SAMPLES),
            "hours_known": (self["hours"][slots] != 0).sum(axis=1),
        }
        return BASELINES.from_columns(columns)

    def restore(self, table: pa.Table) -> None:
        super().restore(table)
        if (self["learned"] < self["fitted"]).any() or self["fitted"].min() < 0:
            raise ValueError("a baseline was fitted to samples that it never learned")
        self.keep(np.array([name in SIGNALS for name in self["signal"]]))

    def fit(self, slots: Ints) -> None:
        for begin in range(0, len(slots), _FITTED_AT_ONCE):
            own = slots[begin : begin + _FITTED_AT_ONCE]
            self["fitted"][own] = self["learned"][own]
            count = np.minimum(self["learned"][own], MAX_SAMPLES)
            values, sizes = (self[name][own, : count.max()] for name in ("values", "sizes"))
            for name, figure in _figures(values, sizes, count).items():
                self[name][own] = figure[:, 0]

    def _close_hours(self, slots: Ints, steps: Ints) -> None:
        hour = self["fitted_at"][slots] // HOUR
        over = (hour != steps // HOUR) & (self["fitted"][slots] >= _LEAST_FOR_AN_HOUR)
        places, now = (slots[over], hour[over] % 24), self["median"][slots[over]]
        before = self["hours"][places]
        self["hours"][places] = np.where(before == 0, now, (before + now) / 2)
        self["fitted_at"][slots] = steps


def baseline_keys(series: Keys, kinds: Keys) -> Keys:
    """`kinds` hashes a kind of request, a workload or a version."""
    return mix(series, kinds)


def _figures(values: NDArray[Any], sizes: NDArray[Any], count: Ints) -> dict[str, NDArray[Any]]:
    filled = np.arange(values.shape[1]) < count[:, None]
    values, sizes = np.where(filled, values, np.nan), np.where(filled, sizes, np.nan)
    by_value, by_size = Sorted(values, count), Sorted(sizes, count)
    # A line through the medians of the smaller half and of the largest few, which outliers do not move.
    low, high = sizes <= by_size.at(count // 2 - 1), sizes >= by_size.at(count - np.maximum(count // 8, 3))
    lows, highs = low.sum(axis=1), high.sum(axis=1)
    run = by_size.median(count - highs, count) - by_size.median(0, lows)
    # Without sizes, as for any level, there is no line.
    climb = np.zeros_like(run)
    if len(own := np.flatnonzero(run >= 1)):
        top = Sorted(np.where(high[own], values[own], np.nan), highs[own]).median()
        climb[own] = top - Sorted(np.where(low[own], values[own], np.nan), lows[own]).median()
    slope = np.divide(climb, run, out=np.zeros_like(run), where=(run >= 1) & (climb > 0))
    intercept = Sorted(values - slope * sizes, count).median()
    intercept = np.where(slope > 0, np.maximum(intercept, 0), intercept)
    line = intercept + slope * sizes
    ratios = np.divide(values, line, out=np.ones_like(line), where=~(line <= 1 / _HUGE))
    return {
        "median": by_value.median(),
        "tail": by_value.quantile(0.95),
        "jitter": Sorted(abs(values - by_value.median()), count).median(),
        "intercept": intercept,
        "slope": slope,
        "large": by_size.quantile(0.9),
        "relative_jitter": Sorted(abs(ratios - 1), count).median(),
        "relative_tail": np.where(count[:, None] >= WELL_KNOWN, Sorted(ratios, count).quantile(0.75), 1),
    }


class Sorted:
    """Each row has `count` values and else NaN. Each figure is a column with a value for each row."""

    def __init__(self, values: NDArray[Any], count: Ints) -> None:
        self._values, self._count = np.sort(values, axis=1), count
        self._rows = np.arange(len(count))

    def at(self, places: Ints) -> NDArray[Any]:
        found: NDArray[Any] = self._values[self._rows, places, None]
        return found

    def median(self, begin: Ints | int = 0, end: Ints | None = None) -> NDArray[Any]:
        ends = begin + (self._count if end is None else end)
        middle: NDArray[Any] = (self.at((ends - 1) // 2) + self.at(ends // 2)) / 2
        return middle

    def quantile(self, share: float | Floats) -> NDArray[Any]:
        return self.at((share * (self._count - 1)).astype(np.int64))
