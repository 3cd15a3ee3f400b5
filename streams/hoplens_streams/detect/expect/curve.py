"""The time that work of each size takes, and which prompts a prefix cache did not shorten."""

from typing import Final

import numpy as np

from hoplens_streams.detect.signals import Floats, Ints, Mask

TOP: Final = 0.8
"""The quantile that a curve follows."""
SAVED: Final = 0.5
"""A prompt that took this much less than the curve, as a logarithm, came at least in part from the cache."""

_FAR_BELOW = 1.2
_LEAST_HITS = 0.08
"""Without this share of prompts far below the curve, what lies below it is scatter and no cache's doing."""
_BAND = (-0.3, 0.1)
_LEAST_IN_BAND = 0.25
_LEAST_MISSES = 8
_LEAST_FOR_SQUARE = 60
_LARGE_BYTES = 20_000
"""No engine computes a prompt of this size in the time of a much smaller one."""


class Curve:
    """A parabola without negative terms, by quantile regression on relative errors.

    Prefill takes a fixed time, a time for each token, and attention's time for each pair of tokens.
    """

    def __init__(self, values: Floats, sizes: Floats, from_above: bool = False) -> None:
        """`from_above` fits the slowest work for its size, and ignores what lies far below that."""
        self._smallest, self.largest = quantiles(sizes, 0.005, 0.995)
        design, fixed = self._powers(sizes), quantiles(values, 0.1)[0]
        slope = quantiles((values - fixed) / design[:, 1] if from_above else values, 0.95)[0]
        self._terms = np.array([fixed, slope, 0])
        for _ in range(8):
            curve = np.maximum(design @ self._terms, 1e-3)
            errors = values / curve - 1
            weights = np.where(errors > 0, TOP, 1 - TOP) / np.maximum(np.abs(errors), 0.05) / curve**2
            if not (kept := (errors > np.expm1(-SAVED)) | (not from_above)).any():
                break
            weighted = design.T * (weights * kept)
            used = np.array([True, True, kept.sum() >= _LEAST_FOR_SQUARE])
            self._terms = _solve(weighted @ design, weighted @ values, used)

    def at(self, sizes: Floats) -> Floats:
        times: Floats = np.maximum(self._powers(sizes) @ self._terms, 1e-3)
        return times

    def residuals(self, values: Floats, sizes: Floats) -> Floats:
        residuals: Floats = np.log(values / self.at(sizes))
        return residuals

    def _powers(self, sizes: Floats) -> Floats:
        scaled = np.maximum(sizes, max(self._smallest, 1e-3)) / max(self.largest, 1)
        return np.stack([np.ones_like(scaled), scaled, scaled * scaled], axis=-1)


def cache_misses(values: Floats, sizes: Floats) -> Mask:
    """Which prompts were computed in full. They lie in a narrow band, and the cache's hits anywhere below.

    Where most prompts miss, the band is where most lie. Under coding agents nine in ten hit, and the band is
    the upper edge.
    """
    curve = Curve(values, sizes)
    residuals = curve.residuals(values, sizes)
    small, large = quantiles(sizes, 0.1, 0.9)
    rise = np.divide(*curve.at(np.array([large, small])))
    flat = large >= max(_LARGE_BYTES, 3 * small) and rise < 1.5
    if flat or ((residuals > _BAND[0]) & (residuals < _BAND[1])).mean() < _LEAST_IN_BAND:
        upper = Curve(values, sizes, from_above=True).residuals(values, sizes)
        hits = upper[upper <= -SAVED]
        if len(upper) - len(hits) >= _LEAST_MISSES and (hits < -_FAR_BELOW).sum() > len(hits) / 2:
            residuals = upper
    misses: Mask = (residuals > -SAVED) | ((residuals < -_FAR_BELOW).mean() < _LEAST_HITS)
    return misses


def quantiles(values: Floats, *shares: float) -> Floats:
    places: Ints = (np.array(shares, float) * (len(values) - 1)).round().astype(np.int64)
    ordered: Floats = np.sort(values)[places]
    return ordered


def _solve(normal: Floats, right: Floats, used: Mask) -> Floats:
    terms = np.zeros(len(right))
    own = normal[used][:, used]
    terms[used] = np.linalg.solve(own + np.diag(1e-6 * own.diagonal() + 1e-30), right[used])
    if terms.min() >= 0:
        return terms
    used[terms.argmin()] = False
    return _solve(normal, right, used)
