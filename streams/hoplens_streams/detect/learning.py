"""Which samples go into baselines: none from a run while it lasts, and none from an incident."""

from collections import Counter
from typing import Any

import numpy as np

from hoplens_streams.detect.baseline import NONE, Baselines
from hoplens_streams.detect.compare import Comparison
from hoplens_streams.detect.readings import key_of
from hoplens_streams.detect.signals import IN_ORDER
from hoplens_streams.detect.watch import Watch

Frozen = set[tuple[str | None, str]]
"""The hops and nodes of open incidents."""

_MAX_PENDING = 120


class Lessons:
    """Of one step."""

    def __init__(self, comparison: Comparison, frozen: Frozen) -> None:
        self._comparison, self._frozen = comparison, frozen
        self._chosen = comparison.lessons()
        self._released: list[tuple[str, float, float]] = []
        """The baseline, value and size of held samples whose run has come to nothing."""

    def hold(self, watch: Watch, span: slice) -> None:
        """Keep a watched series' samples back until it is known whether they were normal."""
        signal, readings = watch.signal, self._comparison.readings
        own = span.start + np.flatnonzero(self._chosen[span])
        self._chosen[span] = False
        if (signal.hop, watch.node) in self._frozen or (watch.firing and signal.power == "opens"):
            watch.pending = []
            return
        kinds, samples = readings.series.kind[self._comparison.keys.series_of[own]], readings.samples
        values = self._comparison.to_learn
        columns = (column[own].tolist() for column in (values, samples.size, samples.workload))
        watch.pending += zip(kinds.tolist(), *columns, strict=True)
        # A level that only explains may stay high with load, and is then learned in the end.
        if watch.score and (signal.power == "opens" or len(watch.pending) < _MAX_PENDING):
            del watch.pending[:-_MAX_PENDING]
            return
        for kind, value, size, workload in watch.pending:
            keys = [key_of(watch.key, own) for own in (kind, workload)[: 1 + bool(workload)]]
            keys += [key_of(watch.name, "", watch.subject, kind)] * signal.pooled
            self._released += [(key, value, size) for key in keys]
        watch.pending = []

    def teach(self, baselines: Baselines, hour: int, most: int, counters: Counter[str]) -> None:
        keys, slots, samples = (
            self._comparison.keys,
            self._comparison.slots,
            self._comparison.readings.samples,
        )
        if self._frozen:
            self._chosen &= ~np.array(self._frozen_series(), bool)[keys.series_of]
        which, taken = np.nonzero((keys.places != 0) & self._chosen)
        wanted = keys.places[which, taken]
        if len(new := np.unique(wanted[slots[wanted] == NONE])):
            slots[new] = baselines.add(keys.texts[new].tolist(), most)
        columns: list[Any] = [slots[wanted], self._comparison.to_learn[taken], samples.size[taken]]
        if self._released:
            names, values, sizes = zip(*self._released, strict=True)
            released: Any = baselines.add(names, most), values, sizes
            columns = [np.concatenate(pair) for pair in zip(released, columns, strict=True)]
        if dropped := int((columns[0] == NONE).sum()):
            counters["readings_dropped"] += dropped
        baselines.learn(columns[0], columns[1], columns[2], hour)

    def _frozen_series(self) -> list[bool]:
        """The whole wait moves with a fault at any hop, but it must be known before any hop is judged."""
        readings, nodes = self._comparison.readings, {node for _, node in self._frozen}
        known = self._comparison.known[readings.bounds[:-1]].tolist()
        signals = map(IN_ORDER.__getitem__, readings.series.signal.tolist())
        return [
            node in nodes and (ready if signal.name == "wait" else (signal.hop, node) in self._frozen)
            for signal, node, ready in zip(signals, readings.series.node.tolist(), known, strict=True)
        ]
