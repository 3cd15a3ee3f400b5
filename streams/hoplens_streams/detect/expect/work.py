"""Weighs replicas' own work against their peers' profiles, and learns from it."""

import numpy as np

from hoplens_streams.detect.expect import delay, savings, silences
from hoplens_streams.detect.expect.baselines import Baselines, baseline_keys
from hoplens_streams.detect.expect.block import Block, by_rank
from hoplens_streams.detect.expect.history import open_baselines
from hoplens_streams.detect.expect.peers import POOLED, Facts, Profile
from hoplens_streams.detect.expect.profiles import MAX_PROFILES, Profiles, by_profile
from hoplens_streams.detect.expect.shape import Shape
from hoplens_streams.detect.signals import FULL_BATCH, MINUTE, Floats, Ints, Mask
from hoplens_streams.detect.slots import NONE
from hoplens_streams.hashing import mix
from hoplens_streams.runs import heads, order_by, ranks

_POOLED_PER_STEP = 16
_SETTLED = 2 * MINUTE
"""A replica that appears this long after its peers is new. Before that, none is judged without a history."""
_COLD = 10 * MINUTE
"""For this long, a new replica's cache may be cold."""
_IN_TIME = 1.2
_CACHE_MAY_EXPLAIN = 0.75

_FINE, _GROWTH = by_rank(lambda s: s.rise < 1), by_rank(lambda s: s.growth)


class Work:
    """Of one block. A sample's `kind` is its replica's version, its `workload` the GPU and its `note` the
    model. Its `count` says whether it shared the engine.
    """

    def __init__(self, block: Block, baselines: Baselines, profiles: Profiles, most: int) -> None:
        self._block, self._baselines, self._profiles = block, baselines, profiles
        rows = block.of_mode("work")
        self._rows = rows = rows[block["value"][rows] > 0]
        keys = baseline_keys(block.keys[rows], block.hashes("kind", rows))
        self._slots = np.zeros(len(block.keys), np.int64)
        self._slots[rows] = open_baselines(
            baselines, block, rows, keys, {"workload": block["kind"][rows]}, most
        )
        self._groups = [
            own for own in by_profile(block, rows, block.hashes("signal", rows)) if self._open(*own)
        ]

    def weigh(self, was_firing: Mask) -> None:
        if not len((block := self._block).of_mode("work", "savings", "silence")):
            return
        cache = np.zeros((block["row"].max() + 1, 2))
        for key, rows in self._groups:
            profile = self._profiles.all[key]
            if profile.shape:
                residuals, cold = self._weigh_work(profile, rows, was_firing[rows])
                if profile.facts.cacheable:
                    admitted = block["part"][rows]
                    block.annotate(
                        rows[(admitted > 0) & (admitted <= _IN_TIME * block.usual[rows])], FULL_BATCH
                    )
                    residuals[self._weigh_delay(profile.shape, rows)] = -np.inf
                    shared, steps = block["count"][rows] > 0, block["step"][rows]
                    cache[block["row"][rows]] = savings.weigh(profile, residuals, shared, steps, cold)
        rows = block.of_mode("savings")
        block.evidence[rows, 0], block.usual[rows] = cache[block["row"][rows]].T
        block.abnormal[rows] = block.evidence[rows, 0] > 0
        silences.weigh(block, self._profiles.all)

    def learn(self) -> None:
        block, rows = self._block, self._rows
        if not len(rows):
            return
        own = rows[block.learnable[rows] & (block["count"][rows] == 0)]
        self._baselines.learn(
            self._slots[own], *(block[name][own] for name in ("step", "at", "value", "size"))
        )
        for key, rows in self._groups:
            profile, own = self._profiles.all[key], rows[block.learnable[rows]]
            profile.facts.offered += len(rows)
            profile.facts.seen = max(profile.facts.seen, int(block["step"][rows].max()))
            own = own[order_by(block["step"][own], mix(block["at"][own], block.keys[own]))]
            own = own[ranks(heads(block["step"][own])) < _POOLED_PER_STEP]
            samples = np.zeros(len(own), POOLED)
            samples["owner"] = self._baselines["key"][self._slots[own]]
            samples["shared"] = block["count"][own]
            for name in ("value", "size"):
                samples[name] = block[name][own].clip(1e-3, 1e12)
            profile.learn(samples)

    def _open(self, key: int, rows: Ints) -> bool:
        block, profiles, first = self._block, self._profiles.all, rows[:1]
        if key not in profiles:
            if len(profiles) >= MAX_PROFILES:
                self._profiles.counters["readings_dropped"] += len(rows)
                return False
            gpu, model = (not block.labels.is_blank(block[name][first])[0] for name in ("workload", "note"))
            born, group = int(block["step"][rows].min()), int(block.hashes("group", first)[0])
            profiles[key] = Profile(Facts(group, born, gpu, model, refreshed=born))
        profiles[key].facts.cacheable = bool(block["signal"][rows[0]] == block.labels.ranks["prefill"])
        baselines, slots = self._baselines, self._slots[rows]
        # A replica whose kind of GPU has become known is placed anew, among the peers that have the same.
        baselines["placed"][slots[baselines["profile"][slots] != key]] = False
        baselines["profile"][slots[slots != NONE]] = key
        return True

    def _weigh_work(self, profile: Profile, rows: Ints, was_firing: Mask) -> tuple[Floats, Mask]:
        """Returns the residuals, and which are of replicas that are new."""
        block, baselines, shape, slots = self._block, self._baselines, profile.shape, self._slots[rows]
        assert shape is not None
        steps, sizes, shared = block["step"][rows], block["size"][rows], block["count"][rows] > 0
        signal = block["signal"][rows[0]]
        placed, born = baselines["placed"][slots], baselines["born"][slots]
        offsets = np.where(
            placed, baselines["expected"][slots], profile.allowed(baselines["workload"][slots])
        )
        own, usual = np.where(placed, baselines["offset"][slots], np.inf), shape.usual(sizes)
        block.usual[rows] = usual * np.exp(np.minimum(offsets, own.clip(max=profile.facts.slowest)))
        residuals = np.log(block["value"][rows] / usual) - offsets
        block.usual[rows[residuals <= shape.hit_below]] = np.nan
        evidence = shape.evidence(residuals - _GROWTH[signal] * shape.oversize(sizes), sizes, shared)
        if not _FINE[signal]:
            # Answers that are decoded together share their luck, so they say less than their number.
            evidence = evidence * (0, 0.6, 1) * ~shared[:, None]
        beyond = shape.beyond_ceiling(residuals, sizes)
        # How much the cache saves depends on the conversation, and a conversation stays on one replica.
        evidence = np.where((evidence > 0) & ~beyond[:, None], _CACHE_MAY_EXPLAIN * evidence, evidence)
        new = (born >= profile.facts.born + _SETTLED) & (steps < born + _COLD)
        # What the peers show at the same time is no fault of one, unless nothing but a fault can explain it.
        peers_too = _peers_too(evidence, steps, block.series[rows])
        excused = (peers_too & ~was_firing & ~new)[:, None].repeat(3, axis=1)
        excused[:, 1:] &= (shared | ~beyond)[:, None]
        # Neither load nor the cache slows small prompts that are alone.
        step = steps - steps.min()
        excused &= (np.bincount(step, beyond & ~shared & (sizes <= shape.small))[step] < 2)[:, None]
        excused |= (new & ~beyond)[:, None]
        evidence = np.where(excused, np.minimum(evidence, 0), evidence)
        judged = placed | ((steps >= profile.facts.born + _SETTLED) & ~baselines["accepted"][slots])
        block.evidence[rows] = evidence * (judged & (slots != NONE))[:, None]
        block.abnormal[rows] = block.evidence[rows].max(axis=1) > 0
        unknown = (sizes > shape.largest) | ~placed
        return np.where(unknown, np.nan, residuals + offsets - baselines["offset"][slots]), new

    def _weigh_delay(self, shape: Shape, rows: Ints) -> Ints:
        """Returns those of the rows that seem to be the cache's hits, though they came late."""
        block, slots = self._block, self._slots[rows]
        alone = np.flatnonzero(
            (block["count"][rows] == 0) & self._baselines["placed"][slots] & (slots != NONE)
        )
        if shape.miss_share >= delay.MOST_MISSES or not len(alone):
            return alone[:0]
        rows, factors = rows[alone], np.exp(self._baselines["expected"][slots[alone]])
        values, sizes = block["value"][rows] / factors, block["size"][rows]
        lifted, nats = delay.weigh(shape, self._baselines, slots[alone], values, sizes)
        # It counts toward the last alternative, far slower, whose test takes every hit for healthy.
        before = block.evidence[rows, -1]
        block.evidence[rows, -1] = np.where(lifted, before.clip(0), before) + nats
        block.abnormal[rows] |= (late := nats > 0)
        block.usual[rows[late]] = shape.quick_ms[1] * factors[late]
        return alone[late]


def _peers_too(evidence: Floats, steps: Ints, series: Ints) -> Mask:
    """For each sample, whether the other replicas' samples of its step together speak for a fault."""
    whole = (evidence * 1000).astype(np.int64)
    step = np.unique(steps, return_inverse=True)[1]
    cell = heads(series, steps).cumsum() - 1
    others = [np.bincount(step, own)[step] - np.bincount(cell, own)[cell] for own in whole.T]
    too: Mask = np.max(others, axis=0) > 0
    return too
