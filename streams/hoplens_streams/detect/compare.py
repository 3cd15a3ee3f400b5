"""Sets all latencies and levels of a step against their baselines at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from hoplens_streams.detect.baseline import NONE, SIGMAS_PER_JITTER, WELL_KNOWN, Baselines
from hoplens_streams.detect.readings import SEPARATOR, Floats, Ints, Mask, Readings, Texts, ranks_in
from hoplens_streams.detect.signals import HOUR, IN_ORDER, Signal

_LEAST_HEADROOM = 0.1
_LEARNED_PER_STEP = 6
"""So that a busy series, too, remembers minutes and not seconds."""
_LEVEL_EVERY = 3


def _table(of: Callable[[Signal], Any], kind: type | None = None) -> Any:
    """Something of each signal, by rank."""
    return np.array([of(signal) for signal in IN_ORDER], kind)


_RISE, _SPREAD = _table(lambda signal: signal.rise), _table(lambda signal: signal.spread)
_LEVEL, _RATIO = _table(lambda signal: signal.mode == "level"), _table(lambda signal: signal.unit == "ratio")
_POOLED = _table(lambda signal: signal.pooled)
_PREFIX = _table(lambda signal: signal.name + SEPARATOR * 2, object)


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

    def verdicts(self) -> tuple[Mask, Mask]:
        """The abnormal and the normal samples. One far larger than those learned may be neither."""
        samples, large = self.readings.samples, self._baselines["large"][self._used]
        oversize = np.divide(samples.size, large, out=np.ones(len(large)), where=large > 0)
        abnormal = samples.value > self.limit * np.maximum(oversize, 1)
        return self.known & abnormal, self.known & (samples.value <= self.limit)

    def lessons(self) -> Mask:
        """The samples that are learned, unless something is wrong with their series."""
        counts, baselines, own = self.readings.series.samples, self._baselines, self._own
        spread = ranks_in(counts) % np.repeat(-(-counts // _LEARNED_PER_STEP), counts) == 0
        due = (baselines["count"][own] < WELL_KNOWN) | (self._tick - baselines["taken"][own] >= _LEVEL_EVERY)
        baselines["taken"][own[due]] = self._tick
        chosen: Mask = np.where(self._level, due, spread | ~self._has_general)
        return chosen
