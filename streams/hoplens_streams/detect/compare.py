"""Sets all latencies and levels of a step against their baselines at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hoplens_streams.columns import ranks_in
from hoplens_streams.detect.baseline import NONE, SIGMAS_PER_JITTER, WELL_KNOWN, Baselines
from hoplens_streams.detect.readings import SEPARATOR, Floats, Ints, Mask, Readings, Texts
from hoplens_streams.detect.signals import HOUR, IN_ORDER, Signal

_LEAST_HEADROOM = 0.1
_LEARNED_PER_STEP = 6
"""So that a busy series, too, remembers minutes and not seconds."""
_LEVEL_EVERY = 3
_NEAR = 0.6
"""The share of the way from the usual to the limit, beyond which a sample is near it."""


def _table(of: Callable[[Signal], Any], kind: type | None = None) -> Any:
    """Something of each signal, by rank."""
    return np.array([of(signal) for signal in IN_ORDER], kind)


_RISE, _SPREAD = _table(lambda signal: signal.rise), _table(lambda signal: signal.spread)
_LEVEL, _RATIO = _table(lambda signal: signal.mode == "level"), _table(lambda signal: signal.unit == "ratio")
_POOLED = _table(lambda signal: signal.pooled)
_PREFIX = _table(lambda signal: signal.name + SEPARATOR * 2, object)


class Tally(NamedTuple):
    """A step's samples of one series. One far larger than those learned may be in no count."""

    abnormal: int
    normal: int
    near: int
    """The normal ones that are near the limit."""
    latest: int
    """The abnormal ones since the last normal one."""


class Verdicts(NamedTuple):
    abnormal: Mask
    """For each sample."""
    tallies: Ints
    """For each series, a row with the counts of a `Tally`."""


class Keys:
    """The baselines that samples belong to: their node's, all nodes' together, and their workload's."""

    def __init__(self, readings: Readings) -> None:
        series, workloads = readings.series, readings.samples.workload
        self.series_of: Ints = np.repeat(np.arange(len(readings)), series.samples)
        pooled = np.flatnonzero(_POOLED[series.signal])
        typed = np.flatnonzero(workloads != "")
        coded = pa.array(workloads[typed], pa.string()).dictionary_encode()
        pairs = self.series_of[typed] << 32 | coded.indices.to_numpy()
        _, firsts, inverse = np.unique(pairs, return_index=True, return_inverse=True)
        heads = typed[firsts]
        self.texts: Texts = np.concatenate(
            [
                [""],
                series.key + SEPARATOR + series.kind,
                _PREFIX[series.signal[pooled]] + series.subject[pooled] + SEPARATOR + series.kind[pooled],
                series.key[self.series_of[heads]] + SEPARATOR + workloads[heads],
            ]
        )
        of_pool = np.zeros(len(readings), np.int64)
        of_pool[pooled] = 1 + len(readings) + np.arange(len(pooled))
        self.places: Ints = np.stack([1 + self.series_of, of_pool[self.series_of], 0 * self.series_of])
        """For each of the three and each sample, a place in `texts`. The first stands for none."""
        self.places[2, typed] = 1 + len(readings) + len(pooled) + inverse


class Comparison:
    """For each sample, what is usual and whether it is beyond that."""

    def __init__(self, readings: Readings, baselines: Baselines, floors_ms: Floats, tick: int) -> None:
        """`floors_ms` is what each series must add to matter. It is NaN while that is not known."""
        self.readings, self._baselines, self._tick = readings, baselines, tick
        self.keys = keys = Keys(readings)
        self.slots = baselines.find(keys.texts.tolist())
        self._own, pool, typed = self.slots[keys.places]
        # Nodes differ inside, but until a node has its own, it shares the others' network and storage.
        general = np.where(baselines.ready(self._own), self._own, np.where(baselines.ready(pool), pool, NONE))
        self._used = used = np.where(baselines["count"][typed] >= WELL_KNOWN, typed, general)
        self._has_general = general != NONE
        signal, samples = readings.series.signal[keys.series_of], readings.samples
        self.floor_ms, self._level = floors_ms[keys.series_of], _LEVEL[signal]
        self.known: Mask = (used != NONE) & ~np.isnan(self.floor_ms)
        self.usual = usual = baselines.expected(used, samples.size, tick // HOUR)
        rise, sigmas = _RISE[signal], _SPREAD[signal] * SIGMAS_PER_JITTER
        share = 1 + np.maximum(rise, sigmas * baselines["relative_jitter"][used])
        latency = usual * np.maximum(share, baselines["relative_tail"][used]) + self.floor_ms
        ratio = usual + rise * np.maximum(1 - usual, _LEAST_HEADROOM)
        level = usual + np.maximum(np.maximum(rise, sigmas * baselines["jitter"][used]), usual)
        self.limit: Floats = np.where(self._level, np.where(_RATIO[signal], ratio, level), latency)
        self.to_learn: Floats = samples.value.copy()
        """What baselines learn from each sample, or NaN for nothing."""

    def hold_to_own(self, span: slice, usuals: Floats, known: Mask) -> None:
        """Judge these samples against usuals of their own. Their baselines learn how far they stray."""
        used, baselines = self._used[span], self._baselines
        signal = self.readings.series.signal[self.keys.series_of[span]]
        # The tail alone would let a few bad lines hide a fault of all.
        bulk = baselines["median"][used] + _SPREAD[signal] * SIGMAS_PER_JITTER * baselines["jitter"][used]
        stray = np.minimum(baselines["tail"][used], bulk)
        self.usual[span] = usuals + baselines["median"][used]
        self.limit[span] = usuals * (1 + _RISE[signal]) + stray + self.floor_ms[span]
        self.known[span] = known & ~np.isnan(self.floor_ms[span])
        self.to_learn[span] = np.abs(self.to_learn[span] - usuals)

    def verdicts(self) -> "Verdicts":
        samples, large = self.readings.samples, self._baselines["large"][self._used]
        oversize = np.divide(samples.size, large, out=np.ones(len(large)), where=large > 0)
        abnormal = self.known & (samples.value > self.limit * np.maximum(oversize, 1))
        normal = self.known & (samples.value <= self.limit)
        near = normal & (samples.value - self.usual > _NEAR * (self.limit - self.usual))
        series_of, count = self.keys.series_of, len(self.readings)
        last_normal = np.full(count, -1)
        np.maximum.at(last_normal, series_of[normal], np.flatnonzero(normal))
        latest = abnormal & (np.arange(len(normal)) > last_normal[series_of])
        tallies = [np.bincount(series_of[own], minlength=count) for own in (abnormal, normal, near, latest)]
        return Verdicts(abnormal, np.column_stack(tallies))

    def lessons(self) -> Mask:
        """The samples that are learned, unless something is wrong with their series."""
        counts, baselines, own = self.readings.series.samples, self._baselines, self._own
        spread = ranks_in(counts) % np.repeat(-(-counts // _LEARNED_PER_STEP), counts) == 0
        due = (baselines["count"][own] < WELL_KNOWN) | (self._tick - baselines["taken"][own] >= _LEVEL_EVERY)
        baselines["taken"][own[due]] = self._tick
        chosen: Mask = np.where(self._level, due, spread | ~self._has_general) & ~np.isnan(self.to_learn)
        return chosen
