"""Readings: for each step and series, a bounded number of samples. They are held a column at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_streams.columns import ranges
from hoplens_streams.detect.signals import IN_ORDER, RANKS, TICK_NS, Signal

SEPARATOR = "\x1f"
"""Between the parts of a key. It is taken out of names, since they come from the wire."""

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Texts = NDArray[Any]


def key_of(*parts: str) -> str:
    return SEPARATOR.join(parts)


class Sample(NamedTuple):
    at: int
    value: float
    size: float
    note: str


class Reading(NamedTuple):
    """One series, for what is judged one by one."""

    signal: Signal
    node: str
    subject: str
    samples: list[Sample]
    rows: int
    total: float


@dataclass(frozen=True)
class Series:
    tick: Ints
    signal: Ints
    """Its rank."""
    key: Texts
    """Of the signal, node and subject."""
    node: Texts
    subject: Texts
    kind: Texts
    """Of the requests, where streams and whole answers have baselines of their own."""
    rows: Ints
    total: Floats
    """The sum of all values, those that are no sample too."""
    samples: Ints


@dataclass(frozen=True)
class Samples:
    at: Ints
    value: Floats
    size: Floats
    note: Texts
    """A request's client, or a detail for the evidence."""
    workload: Texts
    """Of a request's session, or empty."""


Columns = TypeVar("Columns", Series, Samples)


def _take(columns: Columns, rows: Ints | slice) -> Columns:
    return type(columns)(*(column[rows] for column in vars(columns).values()))


def _join(parts: Sequence[Columns]) -> Columns:
    names = (field.name for field in fields(parts[0]))
    return type(parts[0])(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


@cache
def _chosen(names: tuple[str, ...]) -> Mask:
    return np.array([signal.name in names for signal in IN_ORDER])


class Readings:
    """The samples of each series follow those of the last, in the order of their times."""

    def __init__(self, series: Series, samples: Samples) -> None:
        self.series, self.samples = series, samples
        self.bounds: Ints = np.concatenate([[0], series.samples.cumsum()])

    def __len__(self) -> int:
        return len(self.series.tick)

    @classmethod
    def of_nodes(cls, name: str, tick: int, values: dict[str, float]) -> "Readings":
        """A level that follows from a step's other readings."""
        ones, blank = np.ones(len(values), np.int64), np.full(len(values), "", object)
        keys = np.array([key_of(name, node, "") for node in values], object)
        nodes, levels = np.array(list(values), object), np.array(list(values.values()), float)
        series = Series(ones * tick, ones * RANKS[name], keys, nodes, blank, blank, ones, levels, ones)
        return cls(series, Samples(ones * tick * TICK_NS, levels, levels * 0, blank, blank))

    @classmethod
    def joined(cls, parts: Sequence["Readings"]) -> "Readings":
        return cls(_join([part.series for part in parts]), _join([part.samples for part in parts]))

    def take(self, rows: Ints) -> "Readings":
        series = _take(self.series, rows)
        samples = ranges(self.bounds[rows], series.samples)
        return Readings(series, _take(self.samples, samples))

    def between(self, begin: int, end: int) -> "Readings":
        samples = slice(self.bounds[begin], self.bounds[end])
        return Readings(_take(self.series, slice(begin, end)), _take(self.samples, samples))

    def where(self, *names: str) -> Ints:
        """The series of these signals."""
        return _chosen(names)[self.series.signal].nonzero()[0]

    def one(self, row: int) -> Reading:
        series, samples, own = self.series, self.samples, slice(self.bounds[row], self.bounds[row + 1])
        columns = (column[own].tolist() for column in (samples.at, samples.value, samples.size, samples.note))
        place = IN_ORDER[series.signal[row]], series.node[row], series.subject[row]
        return Reading(*place, list(map(Sample, *columns)), int(series.rows[row]), float(series.total[row]))

    def each(self, *names: str) -> Iterator[Reading]:
        return map(self.one, self.where(*names).tolist())


def by_tick(parts: Sequence[Readings]) -> Iterator[tuple[int, Readings]]:
    """In an order that does not depend on the order of the rows."""
    if not parts:
        return
    whole = Readings.joined(parts)
    names = ("tick", "signal", "key", "kind")
    table = pa.table({name: getattr(whole.series, name) for name in names})
    whole = whole.take(pc.sort_indices(table, [(name, "ascending") for name in names]).to_numpy().astype(int))
    ticks, firsts = np.unique(whole.series.tick, return_index=True)
    for tick, (begin, end) in zip(ticks.tolist(), pairwise([*firsts.tolist(), len(whole)]), strict=True):
        yield tick, whole.between(begin, end)
