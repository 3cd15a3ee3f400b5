"""How long a piece of work takes for its size: a curve, and the distribution around it.

The distribution is learned, since no formula fits it. Under a prefix cache, prompts that are computed in full
lie in a narrow band along the curve, and the others anywhere below. A slow replica moves that band, and that
shows within a few requests, long before any median has moved out of its noise.
"""

from functools import cache
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens_streams.detect.signals import Floats, Ints, Mask

TOP: Final = 0.8
"""The quantile that the curve follows. It lies in the band unless nearly every prompt is cached."""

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
_SAVED = 0.5
"""A prompt that took this much less than the curve, as a logarithm, came at least in part from the cache."""


class Shape:
    def __init__(self, values: Floats, sizes: Floats, shared: Mask) -> None:
        self.smallest, self.small, self.largest = _quantiles(sizes, 0.005, 0.35, 0.995)
        self.tail_ms = _quantiles(values, 0.95)[0]
        plain = ~shared if (~shared).sum() >= min(len(shared) / 2, _PER_CLASS) else np.ones_like(shared)
        self._terms = _fit_curve(self._powers(sizes[plain]), values[plain])
        count = min(max(int(plain.sum()) // _PER_CLASS, 1), _MOST_CLASSES)
        self._edges = np.unique(_quantiles(sizes[plain], *(np.arange(1, count) / count)))
        residuals, classes = np.log(values / self._curve(sizes)), self._class(sizes)
        self._tops, self._ceilings = np.zeros((2, len(self._edges) + 1))
        for number in range(len(self._tops)):
            own = residuals[plain & (classes == number)]
            top, ceiling = _quantiles(own if len(own) >= _BORROWED else residuals[plain], TOP, 0.97)
            self._tops[number], self._ceilings[number] = top, ceiling - top + _WIDTHS[0]
        residuals -= self._tops[classes]
        self._ratios = np.stack([self._log_ratios(residuals[own], classes[own]) for own in (~shared, shared)])
        self._ratios[1] *= shared.sum() >= min(_LEAST_SHARED, len(shared) / 2)
        # In some engines a prompt's time grows with the others', and then tells more of load than of speed.
        if shared.any() and self.beyond_ceiling(residuals[shared], sizes[shared]).mean() > _CROWDING:
            self._ratios[1] *= 0.4
        self.hits = np.array([_hits(residuals[own]) for own in (~shared, shared)])
        """Of prompts alone and of shared ones: the residual below which the better part of the cache's hits
        lies, and the share of prompts that lie there."""

    def usual(self, sizes: Floats) -> Floats:
        """In ms. Most take no longer."""
        usual: Floats = self._curve(sizes) * np.exp(self._tops[self._class(sizes)])
        return usual

    def beyond_ceiling(self, residuals: Floats, sizes: Floats) -> Mask:
        """Which took longer than a cold cache explains. A residual is log(time / `usual`)."""
        beyond: Mask = residuals > self._ceilings[self._class(sizes)]
        return beyond

    def evidence(self, residuals: Floats, sizes: Floats, shared: Mask) -> Floats:
        ratios: Floats = self._ratios[shared.astype(np.int64), self._class(sizes), _bin(residuals)]
        return ratios

    def _powers(self, sizes: Floats) -> list[Floats]:
        scaled = np.maximum(sizes, self.smallest) / max(self.largest, 1)
        return [np.ones_like(scaled), scaled, scaled * scaled]

    def _curve(self, sizes: Floats) -> Floats:
        one, linear, square = self._powers(sizes)
        curve: Floats = self._terms[0] * one + self._terms[1] * linear + self._terms[2] * square
        return np.maximum(curve, 1e-3)

    def _class(self, sizes: Floats) -> Ints:
        return np.searchsorted(self._edges, sizes)

    def _log_ratios(self, residuals: Floats, classes: Ints) -> Floats:
        """By class, bin and alternative."""
        count = len(self._tops)
        if not len(residuals):
            return np.zeros((count, len(_GRID), len(_SLOWDOWNS)))
        cells = classes * len(_GRID) + _bin(residuals)
        counts = np.bincount(cells, minlength=count * len(_GRID)).reshape(count, -1).astype(np.float64)
        healthy = _smoothed(counts + _BORROWED * (count > 1) * counts.sum(axis=0) / len(residuals))
        slow = np.stack([healthy @ _blur(*slowdown) for slowdown in _SLOWDOWNS], axis=2)
        slow[..., -1] = _PARTLY * slow[..., -1] + (1 - _PARTLY) * healthy
        stray = (_STRAY + 1 / len(residuals)) * _strays()
        # Beyond all alternatives, slower is still no better.
        ratios: Floats = np.log((slow + stray[:, None]) / (healthy + stray)[..., None])
        far = _quantiles(residuals, np.clip(1 - 2 / len(residuals), 0.5, 0.99))[0] + _SLOWDOWNS[1][0] < _GRID
        ratios[:, far, 1:] = np.maximum.accumulate(ratios[:, :, 1:] * (_GRID > 0)[:, None], axis=1)[:, far]
        # Healthy outliers come in clumps, and evidence near 0 should fade and not wander.
        faded: Floats = ratios.clip(-_MOST_AGAINST, _MOST_FOR) * (1, 1, 0.5) - _LEAK
        return faded


def _quantiles(values: Floats, *shares: float) -> Floats:
    ordered: Floats = np.sort(values)[(np.array(shares, float) * (len(values) - 1)).round().astype(np.int64)]
    return ordered


def _hits(residuals: Floats) -> tuple[float, float]:
    if len(residuals) < _LEAST_FOR_HITS or not len(hits := residuals[residuals < -_SAVED]):
        return -np.inf, 0
    deep = _quantiles(hits, 0.45)[0]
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


def _fit_curve(powers: list[Floats], values: Floats) -> NDArray[Any]:
    """A parabola without negative terms, by quantile regression on relative errors.

    Prefill takes a fixed time, a time for each token, and attention's time for each pair of tokens.
    """
    design = np.column_stack(powers)
    used = np.array([True, True, len(values) >= 2 * _PER_CLASS])
    terms = np.array([_quantiles(values, 0.1)[0], _quantiles(values, 0.95)[0], 0])
    for _ in range(8):
        curve = np.maximum(design @ terms, 1e-3)
        errors = values / curve - 1
        weights = np.where(errors > 0, TOP, 1 - TOP) / np.maximum(np.abs(errors), 0.05) / curve**2
        normal, right = (design.T * weights) @ design, (design.T * weights) @ values
        terms = _solve(normal, right, used.copy())
    return terms


def _solve(normal: Floats, right: Floats, used: Mask) -> Floats:
    terms = np.zeros(len(right))
    own = normal[used][:, used]
    terms[used] = np.linalg.solve(own + np.diag(1e-6 * own.diagonal() + 1e-30), right[used])
    if terms.min() >= 0:
        return terms
    used[terms.argmin()] = False
    return _solve(normal, right, used)
