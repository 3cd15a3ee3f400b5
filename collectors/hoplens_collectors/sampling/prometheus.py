"""Prometheus text, of which only the wanted metrics are parsed: most of a scrape is histogram buckets."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from prometheus_client.parser import parse_labels

from hoplens_collectors.sampling.rows import Rows
from hoplens_schemas.site.telemetry import Metric

Labels = Mapping[str, str]
Series = tuple[Labels, float | None]

MAX_LABEL_CHARACTERS = 8192
"""Of all the labels of one series."""

_POD_LABELS = (
    ("exported_pod", "exported_namespace"),
    ("pod_name", "pod_namespace"),
    ("pod", "namespace"),
    ("kubernetes_pod_name", "kubernetes_namespace"),
    ("k8s_pod_name", "k8s_namespace_name"),
)
_NAME = re.compile(r"\s*([A-Za-z_:][A-Za-z0-9_:]*)")
_REST = re.compile(
    r'\s*+(?:\{((?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+)\})?\s*+([^\s{]+)(?:\s++([0-9][0-9.e+]*))?\s*+(?:#.*)?'
)


@dataclass
class Scrape:
    """The series of one endpoint at one time."""

    clock: float | None
    """In seconds; None where the time is only assumed, so that no rate follows from it."""
    metrics: dict[str, list[Series]] = field(default_factory=dict)

    def add(self, name: str, labels: Labels, value: float | None) -> None:
        self.metrics.setdefault(name, []).append((labels, value))

    def series(self, name: str) -> list[Series]:
        return self.metrics.get(name, [])

    def value(self, name: str) -> float | None:
        return next((value for _, value in self.series(name)), None)

    def select(self, metric: Metric) -> Iterator[Series]:
        if not (wanted := metric.labels.items()):
            return iter(self.series(metric.metric))
        # To Prometheus, a label that is empty and one that is missing are the same.
        return (one for one in self.series(metric.metric) if all(one[0].get(k, "") == v for k, v in wanted))


class Exporter(ABC):
    """Turns one endpoint's successive scrapes into rows. It is called only if a metric of its is there."""

    names: frozenset[str]
    extras: frozenset[str] = frozenset()
    """Metrics that it reads too, but that other exporters also have."""

    @abstractmethod
    def rows(self, scrape: Scrape) -> Rows: ...


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Each name by the ways it arrives: some pipelines put it in lower case, or replace its colon."""
    own = {name: name for name in sorted(names)}
    return {other: name for name in own for other in (name.lower(), name.replace(":", "_"))} | own


def first_of(labels: Labels, *names: str) -> str:
    return next(filter(None, map(labels.get, names)), "")


def pod_of(labels: Labels) -> str:
    """As namespace/name. Where Prometheus adds a label that a series has, it renames the series' own."""
    for pod, namespace in _POD_LABELS:
        if labels.get(pod):
            return f"{labels[namespace]}/{labels[pod]}" if labels.get(namespace) else labels[pod]
    return ""


def parse_value(text: str) -> float | None:
    """None for what is no measurement."""
    try:
        value = math.nan if text == "N/A" or text.startswith("<<<") else float(text)
    except ValueError:
        raise ValueError(f"expected a number, got {text!r:.40}") from None
    return value if 0 <= value < 2**64 else None


def parse_line(line: str, wanted: Mapping[str, str]) -> tuple[str, Labels, float | None, str | None] | None:
    """Name, labels, value and timestamp of a wanted metric's line. Raises ValueError if it is malformed."""
    name = _NAME.match(line)
    if name is None or name[1] not in wanted:
        return None
    rest = _REST.fullmatch(line, name.end())
    if rest is None:
        raise ValueError(f'expected {name[1]}{{label="value"}} NUMBER [TIMESTAMP]')
    return wanted[name[1]], _labels(rest[1] or ""), parse_value(rest[2]), rest[3]


def is_sample(line: str) -> bool:
    """Whether the line is a sample of any metric."""
    name = _NAME.match(line)
    try:
        return (
            name is not None
            and ("_" in name[1] or "{" in line)
            and parse_line(line, {name[1]: name[1]}) is not None
        )
    except ValueError:
        return False


@lru_cache(maxsize=8192)
def _labels(text: str) -> Labels:
    if len(text) > MAX_LABEL_CHARACTERS:
        raise ValueError(f"a series has over {MAX_LABEL_CHARACTERS:,} characters of labels: {text!r:.60}")
    try:
        return parse_labels(text)
    except (ValueError, IndexError):
        raise ValueError(f'expected labels such as {{name="value"}}, got {text!r:.80}') from None
