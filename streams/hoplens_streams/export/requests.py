"""Prometheus metrics of the requests and attempts that this worker stored. The workers' add up."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from hoplens_schemas.outcomes import FAILED
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import ATTEMPTS, REQUESTS
from hoplens_sql import terms
from hoplens_streams.columns import equals, flags, floats
from hoplens_streams.export.operations import operations
from hoplens_streams.export.series import Increase, Labels, Numbers, Series

_SERVED_BY = {"service": "service", "gen_ai_request_model": "model", "replica": "replica"}
"""Labels, and their columns."""
_LABELS = (*_SERVED_BY, "gen_ai_operation_name")
_OUTCOMES = tuple(FAILED)
_ERROR_TYPES = ("", *(outcome for outcome in _OUTCOMES if FAILED[outcome]))
_HOPS = (*terms.PARTS, "queue")

# The conventions' own bounds, continued for long prompts and answers.
_FIRST_TOKEN_S = (
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
)
_TOKEN_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 10)
_DURATION_S = tuple(2**power / 100 for power in range(17))


class _Histogram(NamedTuple):
    name: str
    help: str
    column: str
    bounds: tuple[float, ...]
    error_type: str = ""

    @property
    def width(self) -> int:
        """A count for each bucket, one for what lies beyond them, and the sum."""
        return len(self.bounds) + 2


_DURATION = _Histogram(
    "gen_ai_server_request_duration_seconds",
    "First request byte to last response byte",
    "duration_ms",
    _DURATION_S,
)
_HISTOGRAMS = (
    _Histogram(
        "gen_ai_server_time_to_first_token_seconds",
        "A stream's wait for first content",
        "ttft_ms",
        _FIRST_TOKEN_S,
    ),
    _Histogram(
        "gen_ai_server_time_per_output_token_seconds",
        "Time for each token after the first",
        "tpot_ms",
        _TOKEN_S,
    ),
    _Histogram(
        "hoplens_chunk_gap_mean_seconds",
        "A stream's mean gap between chunks",
        "inter_chunk_mean_ms",
        _TOKEN_S,
    ),
    _Histogram(
        "hoplens_chunk_gap_max_seconds",
        "A stream's longest gap between chunks",
        "inter_chunk_max_ms",
        _TOKEN_S,
    ),
    *(_DURATION._replace(error_type=error_type) for error_type in _ERROR_TYPES),
)
# A label set's counters: one for each outcome, each hop's count and sum, and then the histograms'.
_STARTS = np.cumsum([len(_OUTCOMES) + 2 * len(_HOPS), *(h.width for h in _HISTOGRAMS)]).tolist()


class RequestMetrics(Collector):
    def __init__(self) -> None:
        self._requests, self._attempts = Series(_STARTS[-1]), Series(len(_OUTCOMES))

    def add(self, batch: Batch) -> None:
        if batch.record not in (REQUESTS, ATTEMPTS):
            return
        table, counted = batch.table, ~equals(batch.table, "kind", "probe")
        labels = [table[column] for column in _SERVED_BY.values()]
        if batch.record is REQUESTS:
            series, increases = self._requests, _of_requests
            labels.append(operations(table["route"]))
        else:
            series, increases = self._attempts, _of_outcomes
            counted &= ~flags(table, "amends")
        if len(rows := np.flatnonzero(counted)):
            series.add([column.take(rows) for column in labels], increases(table, rows))

    def collect(self) -> Iterator[Metric]:
        requests = self._requests.read()
        yield _outcomes("hoplens_requests", "Requests, by what the client got", _LABELS, requests)
        yield _outcomes("hoplens_attempts", "Tries at replicas", tuple(_SERVED_BY), self._attempts.read())
        yield from _histograms(requests)
        hops = SummaryMetricFamily("hoplens_hop_seconds", "Parts of the wait", labels=[*_LABELS, "hop"])
        for key, numbers in requests.items():
            pairs = numbers[len(_OUTCOMES) : _STARTS[0]].reshape(-1, 2).tolist()
            for hop, (count, total) in zip(_HOPS, pairs, strict=True):
                if count:
                    hops.add_metric([*key, hop], int(count), total)
        yield hops
        other = CounterMetricFamily(
            "hoplens_export_overflow_rows", "Rows counted as _OTHER", labels=["record"]
        )
        other.add_metric([REQUESTS.name], self._requests.overflowed)
        other.add_metric([ATTEMPTS.name], self._attempts.overflowed)
        yield other


def _outcome_numbers(table: pa.Table) -> NDArray[np.intp]:
    found = pc.index_in(table["outcome"], pa.array(_OUTCOMES)).fill_null(_OUTCOMES.index("unknown"))
    return np.asarray(found, np.intp)


def _of_outcomes(table: pa.Table, rows: NDArray[np.intp]) -> Iterator[Increase]:
    yield np.arange(len(rows)), _outcome_numbers(table)[rows], None


def _of_requests(table: pa.Table, rows: NDArray[np.intp]) -> Iterator[Increase]:
    yield from _of_outcomes(table, rows)
    outcome = _outcome_numbers(table)[rows]
    answered = terms.answered(table)[rows]

    def seconds(column: str, where: NDArray[np.bool_]) -> tuple[NDArray[np.intp], Numbers]:
        ms = floats(table, column)[rows]
        known = np.flatnonzero(where & np.isfinite(ms))
        return known, np.maximum(ms[known], 0) / 1000

    for number, hop in enumerate(_HOPS):
        known, values = seconds(f"{hop}_ms", answered)
        yield known, len(_OUTCOMES) + 2 * number, None
        yield known, len(_OUTCOMES) + 2 * number + 1, values
    for histogram, start in zip(_HISTOGRAMS, _STARTS, strict=False):
        # To the conventions a duration without error.type is a success, which only `ok` is known to be.
        ended_so = outcome == _OUTCOMES.index(histogram.error_type or "ok")
        known, values = seconds(histogram.column, ended_so if histogram.name == _DURATION.name else answered)
        yield known, start + np.searchsorted(histogram.bounds, values), None
        yield known, start + histogram.width - 1, values


def _outcomes(name: str, help: str, labels: Labels, counters: dict[Labels, Numbers]) -> Metric:
    """Every outcome starts at 0, since `rate` would miss the failures with which a series began."""
    family = CounterMetricFamily(name, help, labels=[*labels, "outcome", "failed"])
    for key, numbers in counters.items():
        for (outcome, failed), count in zip(FAILED.items(), numbers[: len(FAILED)].tolist(), strict=True):
            family.add_metric([*key, outcome, "unknown" if failed is None else str(failed).lower()], count)
    return family


def _histograms(counters: dict[Labels, Numbers]) -> Iterator[Metric]:
    families = {
        h.name: HistogramMetricFamily(h.name, h.help, labels=[*_LABELS, "error_type"]) for h in _HISTOGRAMS
    }
    for histogram, start in zip(_HISTOGRAMS, _STARTS, strict=False):
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        for key, numbers in counters.items():
            own = numbers[start : start + histogram.width]
            if own.any():
                labels = [*key, histogram.error_type] if histogram.error_type else key
                buckets = list(zip(bounds, own[:-1].cumsum().tolist(), strict=True))
                families[histogram.name].add_metric(labels, buckets, float(own[-1]))
    yield from families.values()
