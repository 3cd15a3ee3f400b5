"""An engine's /metrics as rows of `engine_samples`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hoplens_collectors.engine.formulas import Dialect, Formula
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.prometheus import Exporter, Labels, Scrape, first_of, pod_of
from hoplens_collectors.sampling.rows import Row, Rows, share, total, whole
from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.site.telemetry import ENGINE_COUNTS

_STARTED = "process_start_time_seconds"
_RATIOS = ("kv_cache_usage", "prefix_hit_ratio")

_Readings = dict[int, float | None]
"""By the id of the formula's Metric."""


class _Scheduler(NamedTuple):
    model: str
    rank: str
    replica: str


class Engines(Exporter):
    """Every dialect, for one endpoint."""

    extras = frozenset({_STARTED})

    def __init__(
        self, dialects: Sequence[Dialect], instance: str, port: int | None, metrics_port: int | None
    ) -> None:
        self._each = [
            _Engine(dialect, instance, port or (metrics_port if dialect.serves_on_metrics_port else None))
            for dialect in dialects
        ]
        self.names = frozenset(name for engine in self._each for name in engine.names)

    def rows(self, scrape: Scrape) -> Rows:
        rows: Rows = []
        models: dict[int, set[str]] = defaultdict(set)
        for engine in self._each:
            if engine.names.isdisjoint(scrape.metrics):
                continue
            taken = {model for other in engine.dialect.behind for model in models[id(other)]}
            for row in engine.rows(scrape):
                if not (row["model"] in taken or (taken and not row["model"])):
                    models[id(engine.dialect)].add(row["model"])
                    rows.append((ENGINE_SAMPLES, row))
        return rows


class _Engine:
    def __init__(self, dialect: Dialect, instance: str, port: int | None) -> None:
        self.dialect = dialect
        self._instance = instance
        self._port = port
        # Ratios cannot be added up, so of several series the greatest counts.
        self._metrics = [
            (metric, max if column in _RATIOS and not (formula.over or formula.counts) else sum)
            for column, formulas in dialect.columns.items()
            for formula in formulas
            for metric in (*formula.terms, *formula.over)
        ]
        self.names = frozenset(metric.metric for metric, _ in self._metrics)
        self._counters = Counters(wrap=False)

    def rows(self, scrape: Scrape) -> Iterator[Row]:
        self._counters.start_round(scrape.clock)
        for scheduler, readings in self._gather(scrape).items():
            present = [metric.metric for metric, _ in self._metrics if id(metric) in readings]
            if not all(any(re.search(need, name) for name in present) for need in self.dialect.needs):
                continue
            # After a restart the counters may have passed their old values already, so they do not fall.
            change = self._counters.change((scheduler, scrape.value(_STARTED)), readings)
            row: Row = {
                "engine": self.dialect.engine,
                "instance": "/".join(filter(None, (self._instance or scheduler.replica, scheduler.rank))),
                "model": scheduler.model,
                "port": self._port,
                "replica": scheduler.replica or None,
                "interval_s": change.seconds,
            }
            for column, formulas in self.dialect.columns.items():
                value = _evaluate(formulas, readings, change.gained)
                row[column] = (
                    share(value) if column in _RATIOS else whole(value) if column in ENGINE_COUNTS else value
                )
            yield row

    def _gather(self, scrape: Scrape) -> dict[_Scheduler, _Readings]:
        schedulers: dict[_Scheduler, _Readings] = defaultdict(dict)
        places: dict[int, tuple[_Scheduler, tuple[str | None, ...]]] = {}
        for metric, combine in self._metrics:
            if metric.metric not in scrape.metrics:
                continue
            found: dict[_Scheduler, dict[object, list[Any]]] = defaultdict(dict)
            for labels, value in scrape.select(metric):
                scheduler, shard = places.get(id(labels)) or places.setdefault(
                    id(labels), self._place(labels)
                )
                found[scheduler].setdefault(shard, []).append(value)
            for scheduler, shards in found.items():
                known = [combine(values) for values in shards.values() if None not in values]
                schedulers[scheduler][id(metric)] = max(known, default=None)
        return schedulers

    def _place(self, labels: Labels) -> tuple[_Scheduler, tuple[str | None, ...]]:
        rank = "/".join(filter(None, map(labels.get, self.dialect.ranks)))
        scheduler = _Scheduler(first_of(labels, *self.dialect.model_labels), rank, pod_of(labels))
        return scheduler, tuple(map(labels.get, self.dialect.shards))


def _evaluate(formulas: Sequence[Formula], readings: _Readings, gained: Mapping[int, float]) -> float | None:
    for formula in formulas:
        if terms := [id(term) for term in formula.terms if id(term) in readings]:
            values = gained if formula.counts else readings
            value = total(map(values.get, terms))
            over = (
                total(values.get(id(term)) for term in formula.over if id(term) in readings)
                if formula.over
                else 1
            )
            return None if value is None or not over else value * formula.scale / over
    return None
