"""Tells a delay of every request from a cold cache, where most prompts are cached.

After either, no answer is quick any more. But a cold cache spreads the times out by the prompts' sizes, while
a delay leaves the cache's hits as close together as they were, only later.
"""

from typing import Final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hoplens_streams.detect.expect.baselines import RECENT, Baselines
from hoplens_streams.detect.expect.shape import QUICK, Shape
from hoplens_streams.detect.signals import Floats, Ints, Mask
from hoplens_streams.runs import heads

MOST_MISSES: Final = 0.5
"""Where more prompts than this are computed in full, their own times show a delay."""

_LEAST_MS = 150
_BY_CHANCE, _DENSITY = 0.01, 0.6
"""Under a cold cache, two times agree with this chance, and this times the window's share of the time."""
_UNLIKE_SIZES = 1.25
_WHEN_QUICK = -2.0
"""In nats."""


def weigh(
    shape: Shape, baselines: Baselines, slots: Ints, values: Floats, sizes: Floats
) -> tuple[Mask, Floats]:
    """For prompts that were alone: whether their replica's latest ones were all late, and their evidence."""
    before = _before(baselines["recent_values"], slots, values)
    quickest = np.arange(len(slots)), before.argmin(axis=1)
    least, its_size = before[quickest], _before(baselines["recent_sizes"], slots, sizes)[quickest]
    low, high = shape.quick_ms
    width = high - low
    lifted = np.minimum(least, values) > low + max(_LEAST_MS, 3 * width)
    chance = np.minimum(_BY_CHANCE + _DENSITY * width / np.maximum(least, 1), QUICK)
    nats = np.log(np.where(np.abs(values - least) <= width, QUICK / chance, (1 - QUICK) / (1 - chance)))
    # Prompts of one size take one time for other reasons.
    unlike = np.maximum(sizes, its_size) > _UNLIKE_SIZES * np.minimum(sizes, its_size)
    return lifted, np.where(lifted, nats * unlike, _WHEN_QUICK * (values <= high))


def _before(recent: Floats, slots: Ints, values: Floats) -> Floats:
    """For each value, its slot's `RECENT` values before it. `recent` has each slot's last, and is updated."""
    order = np.argsort(slots, kind="stable")
    first = heads(slots[order])
    own, starts = slots[order][first], np.flatnonzero(first)
    series = np.insert(values[order].astype(np.float32), np.repeat(starts, RECENT), recent[own].ravel())
    windows = sliding_window_view(series, RECENT)
    places = np.arange(len(slots)) + RECENT * (first.cumsum() - 1)
    recent[own] = windows[places[np.roll(first, -1)] + 1]
    earlier: Floats = windows[places[np.argsort(order)]].astype(np.float64)
    return earlier
