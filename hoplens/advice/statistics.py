"""Intervals and fits that hold up under the heavy tails of latency."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]

Z_95 = 1.96


class Share(NamedTuple):
    """A share with its 95% Wilson interval."""

    value: float
    low: float
    high: float
    total: int

    @classmethod
    def of(cls, flags: "pd.Series[Any]") -> "Share":
        n, value = len(flags), float(flags.mean())
        middle = value + Z_95**2 / (2 * n)
        half = Z_95 * math.sqrt(value * (1 - value) / n + Z_95**2 / (4 * n * n))
        scale = 1 + Z_95**2 / n
        return cls(value, max((middle - half) / scale, 0), min((middle + half) / scale, 1), n)

    def __str__(self) -> str:
        return f"{self.value:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"


def median_fit(predictors: Floats, values: Floats) -> Floats:
    """The coefficients that make the absolute errors least, by reweighted least squares."""
    scale = np.maximum(np.abs(predictors).max(axis=0), 1e-9)
    predictors, weights = predictors / scale, np.ones(len(values))
    for _ in range(20):
        weighted = predictors * weights[:, None]
        coefficients = np.linalg.lstsq(weighted.T @ predictors, weighted.T @ values, rcond=None)[0]
        weights = 1 / np.maximum(np.abs(values - predictors @ coefficients), 0.05)
    result: Floats = coefficients / scale
    return result


def rank_z(values: Floats, group: NDArray[np.bool_]) -> float:
    """By how many standard errors the group's values rank above the others (Mann and Whitney)."""
    inside, outside = int(group.sum()), int((~group).sum())
    wins = pd.Series(values).rank().to_numpy()[group].sum() - inside * (inside + 1) / 2
    return float((wins - inside * outside / 2) / math.sqrt(inside * outside * (len(values) + 1) / 12))
