"""Runs samples through `expect` and `alarm`, a block of steps at a time."""

from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np
import pyarrow as pa

from hoplens_schemas.record import Batch
from hoplens_schemas.records.incidents import BASELINES
from hoplens_schemas.records.windows import ALARMS
from hoplens_schemas.site.detect import Detect
from hoplens_streams.detect import alarm, series
from hoplens_streams.detect.expect import counts
from hoplens_streams.detect.expect.baselines import LEAST_SAMPLES, Baselines
from hoplens_streams.detect.expect.block import Block, series_keys
from hoplens_streams.detect.expect.clients import Clients
from hoplens_streams.detect.expect.history import YARDSTICK, History
from hoplens_streams.detect.expect.peers import Trouble
from hoplens_streams.detect.expect.profiles import Profiles
from hoplens_streams.detect.expect.work import Work
from hoplens_streams.detect.signals import HOUR, MINUTE, Floats, Ints, Keys, Mask
from hoplens_streams.detect.slots import NONE, Columns, Slots
from hoplens_streams.detect.windows.rows import Labels, Samples
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.runs import distinct, heads, latest, order_by, ranks
from hoplens_streams.stage import State

_LONGEST_BLOCK = 30 * MINUTE
_BUSY, _BUSY_AGES = 32, 3
"""A step with so many samples counts as three, since a block's fixed cost matters only in a quiet group."""
_FORGET = 14 * 24 * HOUR
_GROUPS: Final[Columns] = {
    # `steps` counts those in which it had samples.
    **dict.fromkeys(("steps", "seen", "series"), (np.int64, ())),
    "usual_wait": (np.float64, ()),
}


def _block_starts() -> Ints:
    """A young group learns after every step, and an old one seldom."""
    starts = [0]
    while starts[-1] < HOUR:
        starts.append(starts[-1] + max(starts[-1] // 6, 1))
    return np.array(starts)


_STARTS: Final = _block_starts()


def _block_of(ages: Ints) -> Ints:
    blocks: Ints = np.searchsorted(_STARTS, ages) + np.maximum(ages - _STARTS[-1], 0) // _LONGEST_BLOCK
    return blocks


class Judged(NamedTuple):
    """For each sample, in the order in which they were given."""

    usual: Floats
    abnormal: Mask


class Judge:
    """A group's results depend on its own samples alone, so groups can be in any partition."""

    def __init__(self, settings: Detect, counters: Counter[str]) -> None:
        self._settings, self._counters = settings, counters
        self.baselines, self._profiles, self._clients = Baselines(), Profiles(counters), Clients(counters)
        self._groups, self._series, self._rates = Slots(_GROUPS), Slots(series.COLUMNS), Slots(counts.COLUMNS)
        self._tables = {"baselines": self.baselines, "groups": self._groups, "series": self._series}
        self._tables["rates"] = self._rates
        self._results: list[Batch] = []

    def judge(self, samples: Samples, labels: Labels) -> Judged:
        judged = Judged(np.full(len(samples), np.nan), np.zeros(len(samples), bool))
        keys = series_keys(samples, labels)
        for rows, groups, begun in self._blocks(samples, labels, keys):
            self._begin(*begun)
            slots, new = self._series.add(keys[rows], self._settings.max_series)
            self._series["group"][slots[new]] = labels.hashes(samples["group"][rows[new]])
            if (dropped := slots == NONE).any():
                self._counters["readings_dropped"] += int(dropped.sum())
                rows, groups, slots = rows[~dropped], groups[~dropped], slots[~dropped]
            if len(rows):
                block = Block(samples.take(rows), labels, keys[rows], slots)
                self._judge_block(block, groups)
                judged.usual[rows], judged.abnormal[rows] = block.usual, block.abnormal
        return judged

    def accept(self, table: pa.Table) -> None:
        """Forget what was usual for these series, and learn their groups as quickly as new ones."""
        names = [hash_text(table[name]) for name in ("signal", "group", "node", "subject")]
        series.clear(self._series, self._series.find(mix(*names)))
        self._rates.clear(self._rates.find(mix(*names)), "hits", "trials", "earlier_hits", "earlier_trials")
        self._groups.clear(self._groups.find(names[1]), "steps")
        baselines = self.baselines
        for row, group in zip(table.to_pylist(), names[1].tolist(), strict=True):
            slots = np.flatnonzero(baselines["group"] == group)
            signal, node, subject = (baselines[name][slots] for name in ("signal", "node", "subject"))
            here = ((node == row["node"]) | (node == "")) & (subject == row["subject"])
            own = slots[here & ((signal == row["signal"]) | (signal == YARDSTICK))]
            baselines.forget(own)
            baselines["accepted"][own] = True
            if row["signal"] == "client_rtt":
                self._clients.forget(group)
            if baselines["profile"][own].any() or not row["node"]:
                baselines.clear(slots, "placed", "offset")
                self._profiles.all = {k: p for k, p in self._profiles.all.items() if p.facts.group != group}

    def tidy(self, step: int) -> None:
        for table in self._tables.values():
            table.keep(table["seen"] > step - _FORGET)
        self._profiles.all = {k: p for k, p in self._profiles.all.items() if p.facts.seen > step - _FORGET}

    def finish(self) -> None:
        """The input has ended. Write the baselines that have learned since they were last written."""
        own = self.baselines
        slots = np.flatnonzero((own["learned"] >= LEAST_SAMPLES) & (own["seen"] >= own["written"]))
        own.fit(slots)
        self._write(slots, own["seen"][slots] + 1)

    def take(self) -> list[Batch]:
        results, self._results = self._results, []
        tables = {r: [batch.table for batch in results if batch.record is r] for r in (ALARMS, BASELINES)}
        return [
            Batch(record, pa.concat_tables(own).combine_chunks()) for record, own in tables.items() if own
        ]

    def save(self) -> State:
        tables = {name: table.save() for name, table in self._tables.items()}
        return {**tables, **self._profiles.save(), "clients": self._clients.save()}

    def restore(self, state: State) -> None:
        for name, table in self._tables.items():
            table.restore(state[name])
        self._profiles.restore(state)
        self._clients.restore(state["clients"])

    def _blocks(
        self, samples: Samples, labels: Labels, keys: Keys
    ) -> Iterator[tuple[Ints, Ints, tuple[Ints, Ints]]]:
        """All groups' next blocks at once: the samples, their groups, and the groups that begin one."""
        groups = self._groups.add(labels.hashes(samples["group"]), self._settings.max_series)[0]
        steps = samples["step"]
        pairs, pair_of = distinct(groups << 40 | steps.clip(0))
        group, step, sizes = groups[pairs], steps[pairs].clip(0), np.bincount(pair_of)
        first = heads(group)
        age = self._groups["steps"][group]
        aged = np.where((age + ranks(first) >= _STARTS[-1]) & (sizes >= _BUSY), _BUSY_AGES, 1)
        before = age + (so_far := aged.cumsum() - aged) - so_far[latest(first)]
        block = _block_of(before + aged)
        begins, turn = (block != _block_of(before)) & (group != NONE), block - block[latest(first)]
        self._groups["steps"][group], self._groups["seen"][group] = before + aged, step
        turns = turn[pair_of]
        order = order_by(turns, distinct(keys)[1], steps, samples["at"], samples["value"])
        for own, rows in enumerate(np.split(order, np.flatnonzero(heads(turns[order]))[1:])):
            begun = begins & (turn == own)
            yield rows, groups[rows], (group[begun], step[begun])

    def _begin(self, groups: Ints, steps: Ints) -> None:
        """Fix the expectations of these groups for their next block."""
        if not len(groups):
            return
        step_of = np.zeros(len(self._groups) + 1, np.int64)
        step_of[groups] = steps

        def members(table: Slots) -> tuple[Ints, Ints]:
            own = self._groups.find(table["group"])
            slots = np.flatnonzero(step_of[own])
            return slots, own[slots]

        slots, own = members(self._series)
        active = self._series["seen"][slots] > step_of[own] - HOUR
        self._groups["series"][groups] = np.bincount(own[active], minlength=len(step_of))[groups]
        troubled = (self._groups["key"][own[its & active]] for its in series.begin(self._series, slots))
        trouble = Trouble(*(set(its.tolist()) for its in troubled))
        keys = self._groups["key"][groups].tolist()
        counts.refresh(self._rates, members(self._rates)[0])
        self._profiles.refresh(self.baselines, dict(zip(keys, steps.tolist(), strict=True)), trouble)
        slots, own = members(self.baselines)
        written = self.baselines.refresh(slots, step_of[own])
        self._write(written, self.baselines["written"][written])
        waits = self.baselines["yardstick"][slots] & (self.baselines["fitted"][slots] >= LEAST_SAMPLES)
        self._groups["usual_wait"][groups] = np.nan
        np.fmin.at(self._groups["usual_wait"], own[waits], self.baselines["median"][slots[waits]])

    def _judge_block(self, block: Block, groups: Ints) -> None:
        settings, state = self._settings, self._series
        thresholds = alarm.threshold(self._groups["series"][groups], settings.false_alarms_per_day)
        steps = series.Steps(block, state)
        history = History(block, self.baselines, settings, self._counters)
        work = Work(block, self.baselines, self._profiles, settings.max_series)
        rates = counts.Counts(block, self._rates, steps.gaps(), settings.max_series)
        history.weigh(self._groups["usual_wait"][groups], self._clients, state["suspect_since"][block.series])
        work.weigh(state["was_firing"][block.series])
        rates.weigh(thresholds)
        if alarms := steps.test(thresholds, settings.no_data_minutes):
            self._results.append(alarms)
        for expectation in (history, work, rates):
            expectation.learn()

    def _write(self, slots: Ints, steps: Ints) -> None:
        if len(slots):
            self._results.append(Batch(BASELINES, self.baselines.rows(slots, steps)))
