"""Weighs replicas' own work, the cache's savings and replicas' silence against their peers' profiles."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Final

import numpy as np

from hoplens_streams.detect import saved
from hoplens_streams.detect.expect import delay
from hoplens_streams.detect.expect.baselines import Baselines, baseline_keys
from hoplens_streams.detect.expect.block import Block, by_rank
from hoplens_streams.detect.expect.history import open_baselines
from hoplens_streams.detect.expect.peers import POOLED, Facts, Profile, Trouble
from hoplens_streams.detect.expect.shape import Shape
from hoplens_streams.detect.runs import heads, ranks
from hoplens_streams.detect.signals import FULL_BATCH, MINUTE, Floats, Ints, Keys, Mask
from hoplens_streams.detect.slots import NONE
from hoplens_streams.hashing import mix
from hoplens_streams.stage import State

MAX_PROFILES: Final = 4096
"""In one partition. A group of peers has up to three for each kind of GPU."""

_POOLED_PER_STEP = 16
_SETTLED = 2 * MINUTE
"""A replica that appears this long after its peers is new. Before that, none is judged without a history."""
_COLD = 10 * MINUTE
"""For this long, a new replica's cache may be cold."""
_LEAST_DEEP_SHARE = 0.06
_INDEPENDENT = 12
_CACHE_LOSS = 0.4
"""The share of the cache's hits that is left in the fault that is tested for."""
_PATIENCE_MS, _MOST_PATIENCE_MS = 6000, 50_000
_WORK_ALLOWED = 2.5
_IN_TIME = 1.2
_CACHE_MAY_EXPLAIN = 0.75
_ONE_WAITING = 4
"""In nats. It takes two attempts that wait in vain before anything speaks for a hang."""

_FINE, _GROWTH = by_rank(lambda s: s.rise < 1), by_rank(lambda s: s.growth)


class Profiles:
    def __init__(self, counters: Counter[str]) -> None:
        self.all: dict[int, Profile] = {}
        self.counters = counters

    def refresh(self, baselines: Baselines, steps: dict[int, int], trouble: Trouble) -> None:
        """`steps` has the groups that begin a block."""
        due = {key: own for key, own in self.all.items() if own.facts.group in steps}
        slots: defaultdict[int, list[int]] = defaultdict(list)
        for slot in np.flatnonzero(baselines["profile"]).tolist() if due else ():
            slots[int(baselines["profile"][slot])].append(slot)
        for key, own in due.items():
            own.refresh(baselines, np.array(slots[key], np.int64), steps[own.facts.group], trouble)

    def save(self) -> State:
        profiles = self.all.values()
        facts = [
            {"key": key, "pooled": len(p.pooled), "basis": len(p.basis)} | asdict(p.facts)
            for key, p in self.all.items()
        ]
        samples = [np.zeros(0, POOLED), *(own for p in profiles for own in (p.pooled, p.basis))]
        return {"profiles": saved.json_table(facts), "pooled": saved.rows_table(np.concatenate(samples))}

    def restore(self, state: State) -> None:
        samples, self.all = saved.from_rows_table(POOLED, state["pooled"]), {}
        for facts in saved.from_json_table(list, state["profiles"]):
            pooled, basis, samples = np.split(samples, np.cumsum([facts["pooled"], facts["basis"]]))
            profile = self.all[int(facts["key"])] = Profile(
                saved.codec(Facts).validate_python(facts), pooled, basis
            )
            profile.fit()


class Work:
    """Of one block. A sample's `kind` is its replica's version, its `workload` the GPU and its `note` the
    model. Its `count` says whether it shared the engine; for a silence, how many attempts wait.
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
            own for own in self._by_profile(rows, block.hashes("signal", rows)) if self._open(*own)
        ]

    def weigh(self, was_firing: Mask) -> None:
        block = self._block
        savings = np.zeros((block["row"].max() + 1, 2))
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
                    savings[block["row"][rows]] = _savings(profile, residuals, shared, steps, cold)
        rows = block.of_mode("savings")
        block.evidence[rows, 0], block.usual[rows] = savings[block["row"][rows]].T
        block.abnormal[rows] = block.evidence[rows, 0] > 0
        self._weigh_silences(block.of_mode("silence"))

    def learn(self) -> None:
        block, rows = self._block, self._rows
        own = rows[block.learnable[rows] & (block["count"][rows] == 0)]
        self._baselines.learn(
            self._slots[own], *(block[name][own] for name in ("step", "at", "value", "size"))
        )
        for key, rows in self._groups:
            profile, own = self._profiles.all[key], rows[block.learnable[rows]]
            profile.facts.offered += len(rows)
            profile.facts.seen = max(profile.facts.seen, int(block["step"][rows].max()))
            own = own[np.lexsort((mix(block["at"][own], block.keys[own]), block["step"][own]))]
            own = own[ranks(heads(block["step"][own])) < _POOLED_PER_STEP]
            samples = np.zeros(len(own), POOLED)
            samples["owner"], samples["shared"] = (
                self._baselines["key"][self._slots[own]],
                block["count"][own],
            )
            samples["value"], samples["size"] = (
                block[name][own].clip(1e-3, 1e12) for name in ("value", "size")
            )
            profile.learn(samples)

    def _by_profile(self, rows: Ints, signals: Keys) -> Iterator[tuple[int, Ints]]:
        keys = mix(signals, self._block.hashes("group", rows), self._block.hashes("workload", rows))
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(heads(keys[order]))
        return zip(keys[order[firsts]].tolist(), np.split(rows[order], firsts[1:]), strict=False)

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
        steps, sizes, shared, signal = (
            block["step"][rows],
            block["size"][rows],
            block["count"][rows] > 0,
            block["signal"][rows[0]],
        )
        placed, born = baselines["placed"][slots], baselines["born"][slots]
        offsets = np.where(
            placed, baselines["expected"][slots], profile.allowed(baselines["workload"][slots])
        )
        block.usual[rows] = shape.usual(sizes) * np.exp(
            np.minimum(
                offsets, np.where(placed, baselines["offset"][slots], np.inf).clip(max=profile.facts.slowest)
            )
        )
        residuals = np.log(block["value"][rows] / shape.usual(sizes)) - offsets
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
        excused = np.repeat(_peers_too(evidence, steps, block.series[rows]) & ~was_firing & ~new, 3).reshape(
            -1, 3
        )
        excused[:, 1:] &= (shared | ~beyond)[:, None]
        # Neither load nor the cache slows small prompts that are alone.
        step = steps - steps.min()
        excused &= (np.bincount(step, beyond & ~shared & (sizes <= shape.small))[step] < 2)[:, None]
        excused |= (new & ~beyond)[:, None]
        evidence = np.where(excused, np.minimum(evidence, 0), evidence)
        judged = placed | ((steps >= profile.facts.born + _SETTLED) & ~baselines["accepted"][slots])
        block.evidence[rows] = evidence * (judged & (slots != NONE))[:, None]
        block.abnormal[rows] = block.evidence[rows].max(axis=1) > 0
        return np.where(
            (sizes > shape.largest) | ~placed, np.nan, residuals + offsets - baselines["offset"][slots]
        ), new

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

    def _weigh_silences(self, rows: Ints) -> None:
        """A whole answer is silent until it is done, and a long prompt holds up all others."""
        block, profiles = self._block, self._profiles.all
        block.evidence[rows, 0] = -2 * _ONE_WAITING * (block["value"][rows] == 0)
        rows = rows[block["value"][rows] > 0]
        streams, wholes = (
            self._by_profile(rows, block.labels.hashes(np.full(len(rows), block.labels.ranks[name])))
            for name in ("prefill", "whole")
        )
        limits, chances, counts = (
            np.full(len(block.keys), np.inf),
            np.zeros(len(block.keys)),
            np.zeros(len(block.keys)),
        )
        for key, own in streams:
            if (profile := profiles.get(key)) and profile.shape:
                sizes = block["size"][own]
                longest = profile.shape.usual(sizes) * np.exp(profile.shape.oversize(sizes))
                limits[own] = _PATIENCE_MS + _WORK_ALLOWED * longest
                limits[own] = limits[own].clip(max=_MOST_PATIENCE_MS)
                counts[own] = profile.facts.recent
        for key, own in wholes:
            if profile := profiles.get(key):
                tail_ms, share = profile.shape.tail_ms if profile.shape else np.inf, profile.facts.recent
                chances[own] = (
                    share / np.maximum(share + counts[own], 1) * (block["value"][own] < 2 * tail_ms)
                )
                limits[own] = np.where(counts[own] > 0, limits[own], _PATIENCE_MS + 2 * tail_ms)
        evidence = -np.log(np.maximum(chances[rows], 0.02)) * block["count"][rows] - _ONE_WAITING
        block.evidence[rows, 0] = evidence.clip(0) * (block["value"][rows] > limits[rows])
        block.abnormal[rows], block.usual[rows] = block.evidence[rows, 0] > 0, limits[rows].clip(max=1e9)


def _peers_too(evidence: Floats, steps: Ints, series: Ints) -> Mask:
    """For each sample, whether the other replicas' samples of its step together speak for a fault."""
    whole = (evidence * 1000).astype(np.int64)
    step = np.unique(steps, return_inverse=True)[1]
    cell = heads(series, steps).cumsum() - 1
    others = [np.bincount(step, own)[step] - np.bincount(cell, own)[cell] for own in whole.T]
    too: Mask = np.max(others, axis=0) > 0
    return too


def _savings(profile: Profile, residuals: Floats, shared: Mask, steps: Ints, excluded: Mask) -> Floats:
    """Each prompt's evidence that the cache is hit less often than usual, and the usual share of hits."""
    assert profile.shape is not None
    limit, usual = profile.shape.hits[shared.astype(np.int64)].T
    deep = residuals <= limit
    evidence = np.where(deep, np.log(_CACHE_LOSS), np.log((1 - _CACHE_LOSS * usual) / (1 - usual)))
    evidence *= ~excluded & ~np.isnan(residuals) & (usual >= _LEAST_DEEP_SHARE) & (len(profile.basis) >= 300)
    # Few prompts at a time are of few conversations, and a conversation's prompts hit or miss together.
    at_once = np.bincount(steps - steps.min())[steps - steps.min()]
    evidence *= np.sqrt(np.minimum(at_once / _INDEPENDENT, 1)) * (profile.shape.miss_share < 1)
    return np.column_stack([evidence, usual])
