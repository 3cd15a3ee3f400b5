"""How a dialect says which metrics give a column of `engine_samples`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hoplens_schemas.site.telemetry import ENGINE_LEVELS, ENGINE_MEANS, Metric

Columns = Mapping[str, Sequence["Formula"]]


@dataclass(frozen=True)
class Formula:
    """The sum of those terms that are there, perhaps over another sum."""

    terms: Sequence[Metric]
    over: Sequence[Metric]
    scale: float
    counts: bool
    """Whether the metrics are counters, and stand for their increase."""


@dataclass(frozen=True)
class Dialect:
    engine: str
    columns: Columns
    """The first formula whose metrics are there is used, so current names come before old ones."""
    model_labels: tuple[str, ...] = ("model_name", "model")
    ranks: tuple[str, ...] = ()
    """Labels that tell apart schedulers with their own queue and cache. Each gets a row."""
    shards: tuple[str, ...] = ("pid",)
    """Labels of processes that repeat one scheduler's values, which are therefore not added up."""
    needs: tuple[str, ...] = ()
    """Regular expressions. It applies to a model only if each finds one of that model's metrics."""
    behind: tuple["Dialect", ...] = ()
    """It leaves out the models that these have described."""
    serves_on_metrics_port: bool = False


def formula(column: str, terms: Sequence[Metric], over: Sequence[Metric], scale: float | None) -> Formula:
    """For a mean, one metric alone is a histogram or summary, in seconds unless it is scaled."""
    if column in ENGINE_MEANS and not over:
        sums, numbers = (
            [Metric(metric=term.metric + end, labels=term.labels) for term in terms]
            for end in ("_sum", "_count")
        )
        return Formula(sums, numbers, scale or 1000, counts=True)
    counts = column not in ENGINE_LEVELS or bool(over and terms[0].metric.endswith(("_total", "_sum")))
    return Formula(terms, over, scale or 1, counts)


def columns(prefix: str, **texts: str) -> Columns:
    """Each text is `a + b{label=value} / c + d * scale`, or several of those with `|` between them."""

    def metrics(text: str) -> list[Metric]:
        found = re.findall(r"([\w:]+)(?:\{(\w+)=(\w*)\})?", text)
        return [Metric(metric=prefix + name, labels={k: v} if k else {}) for name, k, v in found]

    def parse(column: str, text: str) -> Formula:
        text, _, scale = text.partition("*")
        terms, _, over = text.partition("/")
        return formula(column, metrics(terms), metrics(over), float(scale) if scale else None)

    return {column: [parse(column, one) for one in text.split("|")] for column, text in texts.items()}
