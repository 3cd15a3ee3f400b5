"""The profiles of one partition, and which samples belong to each."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Final

import numpy as np

from hoplens_streams.detect import saved
from hoplens_streams.detect.expect.baselines import Baselines
from hoplens_streams.detect.expect.block import Block
from hoplens_streams.detect.expect.peers import POOLED, Facts, Profile, Trouble
from hoplens_streams.detect.signals import Ints, Keys
from hoplens_streams.hashing import mix
from hoplens_streams.runs import heads
from hoplens_streams.stage import State

MAX_PROFILES: Final = 4096
"""In one partition. A group of peers has up to three for each kind of GPU."""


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


def by_profile(block: Block, rows: Ints, signals: Keys) -> Iterator[tuple[int, Ints]]:
    keys = mix(signals, block.hashes("group", rows), block.hashes("workload", rows))
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(heads(keys[order]))
    return zip(keys[order[firsts]].tolist(), np.split(rows[order], firsts[1:]), strict=False)
