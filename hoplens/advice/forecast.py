"""What one model's tail TTFT would be with other traffic or another number of replicas."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from hoplens.advice.engine_fit import Fit, fit
from hoplens.advice.replay import Engine, replay, scaled
from hoplens.advice.statistics import Z_95

MOST_REPLAYED = 3000
"""Requests in a replay: the stretch of the range with the most prompt bytes a second."""
MOST_TRAFFIC = 4.0
"""Headroom is not looked for beyond this many times the present traffic."""
MOST_MISFIT = 1.3
"""If the replay of the present is further than this factor from what was seen, nothing is predicted."""
_MOST_REPLICAS = 8
"""Of a larger fleet, only this many replicas' requests are replayed, and stand for the rest."""
_SLICES = 6
_CLEARLY_BETTER = 0.8


class _Assumptions(NamedTuple):
    slowness: float
    doubt: int
    """Which end of the quantile's own 95% interval is taken."""
    room: float
    """Unless a limit on the batch or KV cache shows, it is this factor times the most that a replica held."""


_LIKELY = _Assumptions(1, 0, math.inf)
_BEST = _Assumptions(1 / 1.05, -1, math.inf)
_WORST = _Assumptions(1.05, 1, 1)
_PRUDENT = _Assumptions(1.05, 0, 2)
"""For the figures that people plan with, since a replica too few costs more than one too many."""


class Range(NamedTuple):
    value: float
    low: float
    high: float


class Forecast:
    def __init__(
        self, requests: pd.DataFrame, fitted: Fit, replicas: int, share: float, target: float
    ) -> None:
        self.requests, self.fit, self.replicas = requests, fitted, replicas
        self._share, self._target = share, target
        observed = requests.loc[~requests["faulty"], "ttft_ms"].dropna()
        self.observed_ms = float(observed.quantile(target))
        self._doubt = Z_95 * math.sqrt(target * (1 - target) / len(observed))
        self._tails: dict[tuple[object, ...], float] = {}
        # Where requests waited for room, the most that a replica was seen to hold is its limit.
        limited = (
            replace(fitted.engine, most_running=fitted.most_running),
            replace(fitted.engine, most_size=fitted.most_size),
        )
        plain_error, *errors = map(self._error_ms, (fitted.engine, *limited))
        self.limit_seen = min(errors) < _CLEARLY_BETTER * plain_error
        self._engine = limited[int(np.argmin(errors))] if self.limit_seen else fitted.engine
        self.replayed_ms = self._tail(replicas)
        self.misfit = math.exp(abs(math.log(self.replayed_ms / self.observed_ms)))

    @classmethod
    def of(cls, requests: pd.DataFrame, target: float) -> "Forecast | None":
        """`requests` are one model's, in order of their start. None if they are too few."""
        names = requests["replica"].dropna().unique()
        if not len(names):
            return None
        sample = requests
        if (serving := _serving(requests)) > _MOST_REPLICAS:
            chosen = np.random.default_rng(0).permutation(np.sort(names))[
                : len(names) * _MOST_REPLICAS // serving
            ]
            sample = requests[requests["replica"].isin(chosen)]
        sample = _busiest(sample)
        meanwhile = requests[requests["start_s"].between(sample["start_s"].min(), sample["start_s"].max())]
        fitted = fit(sample)
        if fitted is None:
            return None
        return cls(sample, fitted, _serving(meanwhile), len(sample) / len(meanwhile), target)

    def tail_ms(self, replicas: int, traffic: float = 1, doubled: "pd.Series[bool] | None" = None) -> Range:
        return Range(
            *(self._tail(replicas, traffic, doubled, assumed) for assumed in (_LIKELY, _BEST, _WORST))
        )

    def replicas_for(self, limit_ms: float) -> Range:
        """The fewest that keep the tail within the limit. Infinite if no number does."""

        def fewest(assumed: _Assumptions) -> float:
            most = math.ceil(MOST_TRAFFIC * max(self.replicas, 2))
            found = _first(
                lambda count: self._tail(count, assumed=assumed) <= limit_ms, 1, most, self.replicas
            )
            return found if found <= most else math.inf

        return _ordered(*map(fewest, (_PRUDENT, _BEST, _WORST)))

    def traffic_for(self, limit_ms: float) -> Range:
        """How many times the present traffic the present replicas take within the limit, in steps of 5%."""

        def most(assumed: _Assumptions) -> float:
            def too_much(steps: int) -> bool:
                return self._tail(self.replicas, steps / 20, assumed=assumed) > limit_ms

            return (_first(too_much, 1, round(20 * MOST_TRAFFIC), 20) - 1) / 20

        return _ordered(*map(most, (_PRUDENT, _WORST, _BEST)))

    def _engine_if(self, assumed: _Assumptions) -> Engine:
        engine, room = self._engine, assumed.room
        if not self.limit_seen:
            engine = replace(
                engine, most_running=room * self.fit.most_running, most_size=room * self.fit.most_size
            )
        return replace(engine, slowness=assumed.slowness)

    def _error_ms(self, engine: Engine) -> float:
        """How far off each TTFT is on average, with every request sent where it really went."""
        replayed = replay(engine, self.fit.load, self.fit.went_to.max() + 1, self.fit.went_to)
        return float(np.nanmean(np.abs(replayed - self.requests["ttft_ms"].to_numpy(float)[self.fit.order])))

    def _tail(
        self,
        replicas: int,
        traffic: float = 1,
        doubled: "pd.Series[bool] | None" = None,
        assumed: _Assumptions = _LIKELY,
    ) -> float:
        key = replicas, traffic, None if doubled is None else doubled.to_numpy().tobytes(), assumed
        if key not in self._tails:
            count = max(round(replicas * self._share), 1)
            factors = np.full(len(self.requests), traffic * count / (replicas * self._share))
            if doubled is not None:
                factors[doubled.to_numpy()[self.fit.order]] *= 2
            ttft_ms = replay(
                self._engine_if(assumed), scaled(self.fit.load, factors), count, self.fit.routing
            )
            ttft_ms = ttft_ms[~np.isnan(ttft_ms)]
            quantile = min(self._target + assumed.doubt * self._doubt, 1)
            self._tails[key] = float(np.quantile(ttft_ms, quantile)) if len(ttft_ms) else 0
        return self._tails[key]


def _ordered(value: float, low: float, high: float) -> Range:
    return Range(value, min(low, value), max(high, value))


def _first(holds: Callable[[int], bool], low: int, high: int, guess: int) -> int:
    """The least number from `low` to `high` from which on it holds, or one more than `high`."""
    high += 1
    while low < high:
        low, high = (low, guess) if holds(guess) else (guess + 1, high)
        guess = (low + high) // 2
    return low


def _serving(requests: pd.DataFrame) -> int:
    """The replicas at one time. A rollout replaces them, so there are more names in all."""
    slices = min(_SLICES, max(len(requests) // (10 * max(requests["replica"].nunique(), 1)), 1))
    counts = requests.groupby(np.arange(len(requests)) * slices // len(requests))["replica"].nunique()
    return max(int(counts.quantile(0.5, interpolation="higher")), 1)


def _busiest(requests: pd.DataFrame) -> pd.DataFrame:
    if len(requests) <= MOST_REPLAYED:
        return requests
    starts, sizes = requests["start_s"].to_numpy(), requests["size"].cumsum().to_numpy()
    seconds = np.maximum(starts[MOST_REPLAYED:] - starts[:-MOST_REPLAYED], 1e-3)
    first = int(np.argmax((sizes[MOST_REPLAYED:] - sizes[:-MOST_REPLAYED]) / seconds))
    return requests.iloc[first : first + MOST_REPLAYED]
