"""How long a piece of work takes for its size: a curve, and the distribution around it.

The distribution is learned, since no formula fits it. Under a prefix cache, prompts that are computed in full
lie in a narrow band along the curve, and the others anywhere below. A slow replica moves that band, and that
shows within a few requests, long before any median has moved out of its noise. What lies below the band says
nothing of speed, since how much the cache saves depends on the conversation.
"""

from functools import cache
from typing import Final

import numpy as np

from hoplens_streams.detect.expect.curve import SAVED, TOP, Curve, cache_misses, quantiles
from hoplens_streams.detect.signals import Floats, Ints, Mask

QUICK: Final = 0.4

_BIN = 0.04
_GRID = np.arange(-6, 4, _BIN)
"""Logarithms of a time over the curve's."""
_PER_CLASS = 150
_MOST_CLASSES = 6
_LEAST_SHARED = 30
_LEAST_FOR_HITS = 100
_CROWDING = 0.08
_BORROWED = 20
"""The weight, in samples, that a class of sizes gives to the distribution of all sizes."""
_WIDTHS = (0.06, 0.12, 0.24, 0.45)
_NEIGHBOURS = 12
_STRAY = 0.01
"""The share of healthy samples that may lie anywhere."""
_MOST_FOR, _MOST_AGAINST = 3.5, 2.0
"""In nats, from one sample."""
_LEAK = 0.04
_SLOWDOWNS = ((0.44, 0.07), (0.9, 0.2), (2.0, 0.6))
"""The alternatives, as the mean and spread of a logarithm: 1.5 times, 2 to 3 times, and far slower."""
_PARTLY = 0.35
"""The share of samples that the last alternative slows. The others slow all."""


class Shape:
    def __init__(self, values: Floats, sizes: Floats, shared: Mask, cacheable: bool) -> None:
        self.small, self.largest = quantiles(sizes, 0.35, 0.995)
        self.tail_ms = quantiles(values, 0.95)[0]
        plain = ~shared if (~shared).sum() >= min(len(shared) / 2, _PER_CLASS) else np.ones_like(shared)
        full = plain.copy()
        if cacheable:
            full[plain] = cache_misses(values[plain], sizes[plain])
        self.miss_share = float(full.sum() / plain.sum())
        self.hit_below = -SAVED if self.miss_share < 1 else -np.inf
        """The residual below which a prompt came from the cache."""
        self.quick_ms = quantiles(values[plain], 0.02, QUICK)
        """The times between which the quickest prompts lie."""
        self._curve = Curve(values[full], sizes[full])
        count = min(max(int(full.sum()) // _PER_CLASS, 1), _MOST_CLASSES)
        self._edges = np.unique(quantiles(sizes[full], *(np.arange(1, count) / count)))
        residuals, classes = self._curve.residuals(values, sizes), self._class(sizes)
        self._tops, self._ceilings = np.zeros((2, len(self._edges) + 1))
        for number in range(len(self._tops)):
            own = residuals[full & (classes == number)]
            top, ceiling = quantiles(own if len(own) >= _BORROWED else residuals[full], TOP, 0.97)
            self._tops[number], self._ceilings[number] = top, ceiling - top + _WIDTHS[0]
        residuals -= self._tops[classes]
        self._ratios = np.stack([self._log_ratios(residuals[own], classes[own]) for own in (~shared, shared)])
        crowded = shared & (residuals > self.hit_below)
        self._ratios[1] *= crowded.sum() >= min(_LEAST_SHARED, self.miss_share * len(shared) / 2)
        # In some engines a prompt's time grows with the others', and then tells more of load than of speed.
        if crowded.any() and self.beyond_ceiling(residuals[crowded], sizes[crowded]).mean() > _CROWDING:
            self._ratios[1] *= 0.4
        self.hits = np.array([_hits(residuals[own]) for own in (~shared, shared)])
        """Of prompts alone and of shared ones: the residual below which the better part of the cache's hits
        lies, and the share of prompts that lie there."""

    def usual(self, sizes: Floats) -> Floats:
        """In ms. Most take no longer."""
        usual: Floats = self._curve.at(sizes) * np.exp(self._tops[self._class(sizes)])
        return usual

    def oversize(self, sizes: Floats) -> Floats:
        """As a logarithm. Little is known of what is larger than all before it, so it gets more time."""
        oversize: Floats = np.log(np.maximum(sizes / max(self._curve.largest, 1), 1))
        return oversize

    def beyond_ceiling(self, residuals: Floats, sizes: Floats) -> Mask:
        """Which took longer than a cold cache explains. A residual is log(time / `usual`)."""
        beyond: Mask = residuals > self._ceilings[self._class(sizes)]
        return beyond

    def evidence(self, residuals: Floats, sizes: Floats, shared: Mask) -> Floats:
        ratios: Floats = self._ratios[shared.astype(np.int64), self._class(sizes), _bin(residuals)]
        return ratios

    def _class(self, sizes: Floats) -> Ints:
        return np.searchsorted(self._edges, sizes)

    def _log_ratios(self, residuals: Floats, classes: Ints) -> Floats:
        """By class, bin and alternative."""
        count, told = len(self._tops), self.hit_below < _GRID
        if not (known := int((residuals > self.hit_below).sum())):
            return np.zeros((count, len(_GRID), len(_SLOWDOWNS)))
        cells = classes * len(_GRID) + _bin(residuals)
        counts = np.bincount(cells, minlength=count * len(_GRID)).reshape(count, -1).astype(np.float64)
        healthy = _smoothed(counts + _BORROWED * (count > 1) * counts.sum(axis=0) / len(residuals))
        slow = np.stack([healthy @ _blur(*slowdown) for slowdown in _SLOWDOWNS], axis=2)
        slow[..., -1] = _PARTLY * slow[..., -1] + (1 - _PARTLY) * healthy
        healthy, slow = (own / (own[:, told].sum(axis=1, keepdims=True) + 1e-12) for own in (healthy, slow))
        stray = (_STRAY + 1 / known) * _strays()
        # Beyond all alternatives, slower is still no better.
        ratios: Floats = np.log((slow + stray[:, None]) / (healthy + stray)[..., None])
        tail = quantiles(residuals[residuals > self.hit_below], np.clip(1 - 2 / known, 0.5, 0.99))[0]
        far = tail + _SLOWDOWNS[1][0] < _GRID
        ratios[:, far, 1:] = np.maximum.accumulate(ratios[:, :, 1:] * (_GRID > 0)[:, None], axis=1)[:, far]
        # Healthy outliers come in clumps, and evidence near 0 should fade and not wander.
        faded: Floats = (ratios.clip(-_MOST_AGAINST, _MOST_FOR) * (1, 1, 0.5) - _LEAK) * told[:, None]
        return faded


def _hits(residuals: Floats) -> tuple[float, float]:
    if len(residuals) < _LEAST_FOR_HITS or not len(hits := residuals[residuals < -SAVED]):
        return -np.inf, 0
    deep = quantiles(hits, 0.45)[0]
    return deep, float((residuals <= deep).mean())


def _bin(residuals: Floats) -> Ints:
    bins: Ints = ((residuals - _GRID[0]) / _BIN).round().clip(0, len(_GRID) - 1).astype(np.int64)
    return bins


def _smoothed(counts: Floats) -> Floats:
    """Each row's distribution. A sample is spread more widely where it has few neighbours."""
    smooth, left, totals = np.zeros_like(counts), counts.copy(), counts.sum(axis=1, keepdims=True)
    for width in _WIDTHS[:-1]:
        dense = left * (
            counts @ _blur(0, width) * (2.5 * width / _BIN) >= np.minimum(_NEIGHBOURS, totals / 3)
        )
        smooth, left = smooth + dense @ _blur(0, width), left - dense
    shares: Floats = (smooth + left @ _blur(0, _WIDTHS[-1])) / totals
    return shares


@cache
def _blur(shift: float, width: float) -> Floats:
    """The matrix that moves and widens a distribution over the grid."""
    weights: Floats = np.exp(-0.5 * ((_GRID[None, :] - _GRID[:, None] - shift) / width) ** 2)
    return weights * float(_BIN / (width * np.sqrt(2 * np.pi)))


@cache
def _strays() -> Floats:
    weights: Floats = np.exp(-np.abs(_GRID) / 1.5)
    return weights / float(weights.sum())
