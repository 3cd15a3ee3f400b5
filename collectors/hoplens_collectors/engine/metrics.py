"""An engine's /metrics as rows of `engine_samples`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hoplens_collectors.engine.dialects import Dialect, Formula
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.prometheus import Exporter, Scrape
from hoplens_collectors.sampling.rows import Row, Rows, share, total, whole
from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.site.telemetry import ENGINE_COUNTS

_STARTED = "process_start_time_seconds"
_RATIOS = ("kv_cache_usage", "prefix_hit_ratio")


class Engine(Exporter):
    extras = frozenset({_STARTED})

    def __init__(self, dialect: Dialect, instance: str = "", port: int | None = None) -> None:
        self._dialect = dialect
        self._instance = instance
        self._port = port
        formulas = [formula for column in dialect.columns.values() for formula in column]
        self._metrics = {id(m): m for formula in formulas for m in (*formula.terms, formula.over) if m}
        self.names = frozenset(metric.metric for metric in self._metrics.values())
        self._counters = Counters(wrap=False)

    def rows(self, scrape: Scrape) -> Rows:
        self._counters.start_round(scrape.clock)
        rows: Rows = []
        for (model, rank), readings in self._gather(scrape).items():
            # After a restart the counters may have passed their old values already, so they do not fall.
            change = self._counters.change((model, rank, scrape.value(_STARTED)), readings)
            row: Row = {
                "engine": self._dialect.engine,
                "instance": "/".join(filter(None, (self._instance, rank))),
                "model": model,
                "port": self._port,
                "interval_s": change.seconds,
            }
            for column, formulas in self._dialect.columns.items():
                value = _evaluate(formulas, readings, change.gained)
                row[column] = share(value) if column in _RATIOS else value
                if column in ENGINE_COUNTS:
                    row[column] = whole(value)
            rows.append((ENGINE_SAMPLES, row))
        return rows

    def _gather(self, scrape: Scrape) -> dict[tuple[str, str], dict[int, float | None]]:
        """Each model's metrics, summed over their other labels."""
        models: dict[tuple[str, str], dict[int, float | None]] = defaultdict(dict)
        for key, metric in self._metrics.items():
            for labels, value in scrape.select(metric):
                place = labels.get(self._dialect.model_label, ""), labels.get(self._dialect.rank_label, "")
                models[place][key] = total((models[place].get(key, 0.0), value))
        return models


def _evaluate(
    formulas: Sequence[Formula], readings: Mapping[int, float | None], gained: Mapping[int, float]
) -> float | None:
    for formula in formulas:
        if present := [id(term) for term in formula.terms if id(term) in readings]:
            values = gained if formula.counts else readings
            value = total(map(values.get, present))
            over = values.get(id(formula.over)) if formula.over else 1
            return None if value is None or not over else value * formula.scale / over
    return None
