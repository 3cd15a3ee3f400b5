"""Prometheus text, of which only the wanted metrics are parsed: most of a scrape is histogram buckets."""

import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from prometheus_client.parser import parse_labels

from hoplens_collectors.sampling.rows import Rows
from hoplens_schemas.site.telemetry import Metric

Labels = Mapping[str, str]
Series = tuple[Labels, float | None]

MAX_LABEL_CHARACTERS = 8192
"""Of all the labels of one series."""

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
        wanted = metric.labels.items()
        return (series for series in self.series(metric.metric) if wanted <= series[0].items())


class Exporter(ABC):
    """Turns one endpoint's successive scrapes into rows. It is called only if a metric of its is there."""

    names: frozenset[str]
    extras: frozenset[str] = frozenset()
    """Metrics that it reads too, but that other exporters also have."""

    @abstractmethod
    def rows(self, scrape: Scrape) -> Rows: ...


def parse_line(line: str, wanted: Container[str]) -> tuple[str, Labels, float | None, str | None] | None:
    """Name, labels, value and timestamp of a wanted metric's line. Raises ValueError if it is malformed."""
    name = _NAME.match(line)
    if name is None or name[1] not in wanted:
        return None
    rest = _REST.fullmatch(line, name.end())
    if rest is None:
        raise ValueError(f'expected {name[1]}{{label="value"}} NUMBER [TIMESTAMP]')
    try:
        value = math.nan if rest[2] == "N/A" or rest[2].startswith("<<<") else float(rest[2])
    except ValueError:
        raise ValueError(f"expected a number for {name[1]}, got {rest[2]!r:.40}") from None
    return sys.intern(name[1]), _labels(rest[1] or ""), value if 0 <= value < 2**64 else None, rest[3]


def is_sample(line: str) -> bool:
    """Whether the line is a sample of any metric."""
    name = _NAME.match(line)
    try:
        return (
            name is not None and ("_" in name[1] or "{" in line) and parse_line(line, (name[1],)) is not None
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
