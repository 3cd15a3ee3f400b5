"""Merges windows and judges them. Its key is the group: a service, peers, a node, a store or a tap."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.records.incidents import BURN_RATES, HOPS
from hoplens_schemas.records.windows import (
    ACCEPTANCES,
    ALARMS,
    JUDGED_REQUESTS,
    MOVED_BASELINES,
    OBJECTIVE_WINDOWS,
    REPLICA_WINDOWS,
    REQUEST_WINDOWS,
    SIGNAL_WINDOWS,
    WORK_WINDOWS,
)
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, joined, with_columns
from hoplens_streams.detect import saved, upgrade
from hoplens_streams.detect.causes import SIGNALS, read
from hoplens_streams.detect.causes.engine import busy_with_prompts
from hoplens_streams.detect.expect.block import by_rank
from hoplens_streams.detect.expect.history import YARDSTICK
from hoplens_streams.detect.held import Held
from hoplens_streams.detect.judge import Judge, Judged
from hoplens_streams.detect.objectives import Budgets
from hoplens_streams.detect.signals import HOUR, STEP_NS, Floats
from hoplens_streams.detect.windows import requests
from hoplens_streams.detect.windows.lists import has_label
from hoplens_streams.detect.windows.rows import Context, Labels, Samples, SignalTable
from hoplens_streams.hashing import hash_text
from hoplens_streams.stage import Stage, State

_WINDOWS = {r: r for r in (SIGNAL_WINDOWS, REQUEST_WINDOWS, REPLICA_WINDOWS, WORK_WINDOWS, OBJECTIVE_WINDOWS)}
_KEYS = {REQUEST_WINDOWS: "service", OBJECTIVE_WINDOWS: "name"}
_HOP_BITS = by_rank(lambda s: 1 << HOPS.index(s.hop) if s.hop else 0)


class DetectStage(Stage):
    name = "detect"
    inputs = (*_WINDOWS, ACCEPTANCES, MOVED_BASELINES, *upgrade.FORMER_INPUTS)
    broadcast = (GAPS,)
    _judge: Judge
    _former: upgrade.Former

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._context = Context(site, SIGNALS, self.counters)
        self._start()

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        if batch.record in upgrade.FORMER_INPUTS:
            return np.zeros(len(batch.table), np.uint64)
        return hash_text(batch.table[_KEYS.get(batch.record, "group")])

    def feed(self, batch: Batch) -> None:
        if batch.record in _WINDOWS:
            self._held.feed(batch)
        elif batch.record is GAPS:
            self._budgets.note_gaps(batch.table)
        elif batch.record is ACCEPTANCES:
            self._judge.accept(batch.table)
        elif batch.record is MOVED_BASELINES:
            upgrade.take_over(batch.table, self._judge.baselines, self._budgets, self.site)
        else:
            self._former.feed(batch)

    def advance(self, watermark_ns: int) -> list[Batch]:
        results, hour = [], self._held.until_ns // (HOUR * STEP_NS)
        for batch in self._former.advance(watermark_ns):
            if batch.record in _WINDOWS:
                self._held.feed(batch)
            else:
                results.append(batch)
        if (tables := self._held.take(watermark_ns)) is not None:
            results += self._objectives(tables.pop(OBJECTIVE_WINDOWS, None))
            results += self._judge_windows(tables) if tables else []
        if watermark_ns == END:
            self._judge.finish()
        elif self._held.until_ns // (HOUR * STEP_NS) != hour:
            self._judge.tidy(self._held.until_ns // STEP_NS)
        results += self._judge.take()
        if watermark_ns == END:
            self._start()
        return results

    def save(self) -> State:
        budgets = {"budgets": saved.json_table(self._budgets)}
        return {**self._held.save(), **self._judge.save(), **budgets, **self._former.save()}

    def restore(self, state: State) -> None:
        self._start()
        if upgrade.is_former(state):
            self._held.until_ns, moved = self._former.restore_former(state)
            self.feed(moved)
            return
        self._held.restore(state)
        self._judge.restore(state)
        self._budgets = saved.from_json_table(Budgets, state["budgets"])
        self._former.restore(state)

    def _start(self) -> None:
        self._held, self._budgets = Held(self.counters, _WINDOWS), Budgets()
        self._judge, self._former = Judge(self.site.detect, self.counters), upgrade.Former(self.site)

    def _objectives(self, windows: pa.Table | None) -> list[Batch]:
        if windows is None and not self._budgets.all:
            return []
        rates, alarms = self._budgets.advance(windows, self._held.until_ns, self.site)
        return [Batch(r, r.from_rows(rows)) for r, rows in ((BURN_RATES, rates), (ALARMS, alarms)) if rows]

    def _judge_windows(self, tables: dict[Record, pa.Table]) -> list[Batch]:
        context, results = self._context, []
        context.labels.clear()
        if REPLICA_WINDOWS in tables:
            results.append(Batch(REPLICA_WINDOWS, tables[REPLICA_WINDOWS]))
        sampled, weights = None, np.zeros(0)
        if REQUEST_WINDOWS in tables:
            sampled, weights = requests.sample(tables.pop(REQUEST_WINDOWS))
        parts = [read({} if sampled is None else {REQUEST_WINDOWS: sampled}, context), read(tables, context)]
        if SIGNAL_WINDOWS in tables:
            parts.append(SignalTable(tables[SIGNAL_WINDOWS], context).merge())
        if len(samples := joined(*parts)):
            judged = self._judge.judge(samples, context.labels)
            if len(busy := busy_with_prompts(samples, judged.usual, context.labels)):
                results.append(Batch(ALARMS, context.labels.facts(busy)))
            if sampled is not None:
                requests_judged = _judged(sampled, weights, parts[0], judged, context.labels)
                results.append(Batch(JUDGED_REQUESTS, requests_judged))
        return results


def _judged(table: pa.Table, weights: Floats, samples: Samples, judged: Judged, labels: Labels) -> pa.Table:
    """`samples` were read from `table`, and are the first of those that were judged."""
    rows, signal = samples["row"], samples["signal"]
    waits = np.flatnonzero(signal == labels.ranks[YARDSTICK])
    slow = np.flatnonzero(judged.abnormal[: len(rows)])
    (wait_ms, usual_ms), hops = np.full((2, len(table)), np.nan), np.zeros(len(table), np.int64)
    wait_ms[rows[waits]], usual_ms[rows[waits]] = samples["value"][waits], judged.usual[waits]
    np.bitwise_or.at(hops, rows[slow], _HOP_BITS[signal[slow]])
    columns = {"wait_ms": wait_ms, "usual_ms": usual_ms, "slow_hops": hops, "weight": weights}
    for name, column in (("wait_inferred", "wait_ms"), ("outcome_inferred", "outcome")):
        columns[name] = has_label(table, "estimated", column)
    for name, own in columns.items():
        columns[name] = pa.array(own, from_pandas=True).cast(JUDGED_REQUESTS.types[name], safe=False)
    return JUDGED_REQUESTS.conform(with_columns(table, stream=equals(table, "kind", "stream"), **columns))
