"""Latencies and levels against limits from their history."""

from collections import Counter
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.site.detect import Detect
from hoplens_streams.detect.expect.baselines import LEAST_SAMPLES, NAMES, WELL_KNOWN, Baselines, baseline_keys
from hoplens_streams.detect.expect.block import Block, by_rank
from hoplens_streams.detect.expect.clients import Clients
from hoplens_streams.detect.signals import Floats, Ints, Keys
from hoplens_streams.detect.slots import NONE
from hoplens_streams.hashing import mix

YARDSTICK: Final = "wait"

_SIGMAS_PER_JITTER = 1.4826
"""A normal distribution's standard deviation, over its median absolute deviation."""
_LEAST_HEADROOM = 0.1
_LEAST_FLOOR_MS = 1
_NEAR = 0.6
"""The share of the way from the usual to the limit, beyond which a sample says less against a fault."""
_MOST_FOR_TAIL_MS = 15_000

_RISE, _SPREAD = by_rank(lambda s: s.rise), by_rank(lambda s: s.spread * _SIGMAS_PER_JITTER)
_LEVEL, _RATIO = by_rank(lambda s: s.mode == "level"), by_rank(lambda s: s.unit == "ratio")
_POOLED, _FLOOR = by_rank(lambda s: s.pooled), by_rank(lambda s: s.floor_ms, float)
_TAILS = by_rank(lambda s: s.tails)
_WEIGHT = by_rank(lambda s: np.log((1 - s.chance) / s.chance) if s.mode in ("latency", "level") else 0)
"""A fault is taken to put as many samples beyond the limit as health puts within it."""


def open_baselines(
    baselines: Baselines, block: Block, rows: Ints, keys: Keys, names: dict[str, NDArray[Any]], most: int
) -> Ints:
    """The slots of these samples' baselines. `names` has the codes that differ from the samples' own."""
    slots, new = baselines.add(keys, most)
    if len(new):
        for name in NAMES:
            codes = names[name][new] if name in names else block[name][rows[new]]
            baselines[name][slots[new]] = block.labels.texts(codes).to_numpy(zero_copy_only=False)
        own = slots[new]
        baselines["group"][own] = block.hashes("group", rows[new])
        baselines["yardstick"][own] = (baselines["signal"][own] == YARDSTICK) & (baselines["node"][own] == "")
        baselines["born"][own] = np.iinfo(np.int64).max
        np.minimum.at(baselines["born"], slots, block["step"][rows])
        baselines["seen"][own] = baselines["born"][own]
    return slots


class History:
    """Of one block. Each sample belongs to its node's baseline, all nodes' together, and its workload's."""

    def __init__(self, block: Block, baselines: Baselines, settings: Detect, counters: Counter[str]) -> None:
        self._block, self._baselines, self._settings = block, baselines, settings
        self.rows = rows = block.of_mode("latency", "level")
        self._lessons: Floats = block["value"][rows]
        pooled = np.flatnonzero(_POOLED[block["signal"][rows]])
        typed = np.flatnonzero(~block.labels.is_blank(block["workload"][rows]))
        self._owners = owners = np.concatenate([np.arange(len(rows)), pooled, typed])
        kinds, nodes, series = (own[rows[owners]] for own in (block["kind"], block["node"], block.keys))
        pools, types = slice(len(rows), len(rows) + len(pooled)), slice(len(rows) + len(pooled), None)
        kinds[types], nodes[pools] = block["workload"][rows[typed]], block.labels.blank
        signal, group, subject = (block.hashes(name, rows[pooled]) for name in ("signal", "group", "subject"))
        series[pools] = mix(signal, group, block.labels.hashes(nodes[pools]), subject)
        keys, names = baseline_keys(series, block.labels.hashes(kinds)), {"workload": kinds, "node": nodes}
        self._slots = slots = open_baselines(baselines, block, rows[owners], keys, names, settings.max_series)
        if dropped := int((slots == NONE).sum()):
            counters["readings_dropped"] += dropped
        fitted = baselines["fitted"][slots]
        # Nodes differ inside, but until a node has its own, it shares the others' network and storage.
        self._used = used = np.where(fitted[: len(rows)] >= LEAST_SAMPLES, slots[: len(rows)], NONE)
        used[pooled] = np.where(
            (used[pooled] == NONE) & (fitted[pools] >= LEAST_SAMPLES), slots[pools], used[pooled]
        )
        used[typed] = np.where(fitted[types] >= WELL_KNOWN, slots[types], used[typed])

    def weigh(self, usual_waits: Floats, clients: Clients, runs: Ints) -> None:
        """`usual_waits` is that of each sample's service, and `runs` when its series began to be suspect."""
        block, baselines, rows, used = self._block, self._baselines, self.rows, self._used
        signal, value, size = (block[name][rows] for name in ("signal", "value", "size"))
        floor = np.maximum(self._settings.least_wait_share * usual_waits[rows], _LEAST_FLOOR_MS)
        floor = np.where(_LEVEL[signal], 0, np.where(np.isnan(_FLOOR[signal]), floor, _FLOOR[signal]))
        usual, known = baselines.line(used, size, block["step"][rows]), (used != NONE) & ~np.isnan(floor)
        limit = self._limits(signal, usual, floor)
        if len(own := np.flatnonzero(signal == block.labels.ranks["client_rtt"])):
            theirs, settled = clients.usual(block, rows[own], runs[rows[own]])
            self._lessons[own], known[own] = np.abs(value[own] - theirs), settled & ~np.isnan(floor[own])
            # The tail alone would let a few bad lines hide a fault of all.
            median, jitter, tail = (baselines[name][used[own]] for name in ("median", "jitter", "tail"))
            stray = np.minimum(tail, median + _SPREAD[signal[own]] * jitter) * (used[own] != NONE)
            usual[own], limit[own] = theirs + median, theirs * (1 + _RISE[signal[own]]) + stray + floor[own]
        large = baselines["large"][used]
        oversize = np.maximum(np.divide(size, large, out=np.ones(len(large)), where=large > 0), 1)
        abnormal, normal = known & (value > limit * oversize), known & (value <= limit)
        near = normal & (value - usual > _NEAR * (limit - usual)) & ~_LEVEL[signal]
        block.evidence[rows, 0] = _WEIGHT[signal] * (abnormal.astype(float) - normal + near / 2)
        block.abnormal[rows], block.usual[rows] = abnormal, np.where(known, usual, np.nan)

    def learn(self) -> None:
        block, rows = self._block, self.rows[self._owners]
        lessons = self._lessons[self._owners]
        own = np.flatnonzero(block.learnable[rows] & ~np.isnan(lessons))
        steps, ats, sizes = (block[name][rows[own]] for name in ("step", "at", "size"))
        self._baselines.learn(self._slots[own], steps, ats, lessons[own], sizes)

    def _limits(self, signal: Ints, usual: Floats, floor: Floats) -> Floats:
        baselines, used, rise, sigmas = self._baselines, self._used, _RISE[signal], _SPREAD[signal]
        share = 1 + np.maximum(rise, sigmas * baselines["relative_jitter"][used])
        latency = usual * np.maximum(share, baselines["relative_tail"][used]) + floor
        ratio = usual + rise * np.maximum(1 - usual, _LEAST_HEADROOM)
        level = usual + np.maximum(np.maximum(rise, sigmas * baselines["jitter"][used]), usual)
        limits = np.where(_LEVEL[signal], np.where(_RATIO[signal], ratio, level), latency)
        tail = np.minimum(_TAILS[signal] * baselines["tail"][used], _MOST_FOR_TAIL_MS)
        highest: Floats = np.where(_TAILS[signal] > 0, np.maximum(limits, tail), limits)
        return highest
