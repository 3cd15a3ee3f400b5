"""Fits the model of `replay.py` to one model's observed requests.

While a replica has a stream without a first token it is prefilling. So the length of such a busy period is
the work of the prompts in it, whatever their order, chunks or cache hits. What is left of a stream's time
after its first token, once other requests' prefill is taken out, is decoding.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hoplens.advice.data import LEAST_REQUESTS
from hoplens.advice.replay import Engine, Load, Routing
from hoplens.advice.statistics import Floats, median_fit

_LEAST_CHUNKS = 4
_ROUNDS = 3
_SHORT_PERIOD = 3
_MOST_OVER_LINE = 1.5
"""A long busy period, or a full replica's, that is this much slower than usual was a wait for room."""
_REGULAR = 0.9


@dataclass(frozen=True)
class Fit:
    engine: Engine
    """Without limits on room."""
    load: Load
    order: NDArray[np.intp]
    """The observed request behind each one of `load`."""
    went_to: NDArray[np.intp]
    """Its replica. Those whose replica is unknown are spread evenly."""
    routing: Routing
    most_running: int
    most_size: float
    """These two are the most that one replica was seen to hold."""


class _Observed:
    """Times in milliseconds. Each replica's are shifted to a span of its own, so that one axis serves all."""

    def __init__(self, requests: pd.DataFrame) -> None:
        def column(name: str) -> Floats:
            return requests[name].to_numpy(float, na_value=np.nan)

        start_ms = 1000 * (column("start_s") - requests["start_s"].min())
        self.arrival_ms = start_ms + np.nan_to_num(column("upload_ms"))
        end_ms = start_ms + 1000 * (column("end_s") - column("start_s"))
        self.replica = pd.factorize(requests["replica"])[0]
        shift_ms = self.replica * (end_ms.max() + 1000)
        self.wait_ms = column("cluster_ms") + np.nan_to_num(column("storage_ms"))
        self.arrived, self.first = self.arrival_ms + shift_ms, self.arrival_ms + shift_ms + self.wait_ms
        self.end = np.fmax(end_ms + shift_ms, self.first)
        # Tokens are the better measure, but the two cannot be mixed.
        tokens, self.size = column("prompt_tokens"), column("size")
        if (known := tokens > 0).mean() > 0.5:
            self.size = np.where(known, tokens, self.size * np.median(tokens[known] / self.size[known]))
        self.chunks, self.gap_ms, self.longest_gap_ms = map(
            column, ("chunks", "inter_chunk_mean_ms", "inter_chunk_max_ms")
        )
        self.stream, self.ttft_ms = (requests["kind"] == "stream").to_numpy(), column("ttft_ms")
        self.served = (self.replica >= 0) & ~np.isnan(self.wait_ms)
        self.timed = self.served & self.stream & ~requests["faulty"].to_numpy(bool)
        self.decoded = self.timed & (self.chunks >= _LEAST_CHUNKS) & (self.gap_ms > 0)


def fit(requests: pd.DataFrame) -> Fit | None:
    """None if there are too few streams with a known replica. `requests` are in order of their start."""
    seen = _Observed(requests)
    if seen.decoded.sum() < 2 * LEAST_REQUESTS:
        return None
    running = _Count(seen.first[seen.served], seen.end[seen.served])
    held = _Count(seen.first[seen.served], seen.end[seen.served], seen.size[seen.served])
    periods = _Periods(seen, running, held)
    engine = Engine(float(np.quantile(seen.gap_ms[seen.decoded], 0.1)), 0, math.inf)
    for _ in range(_ROUNDS):
        engine = _with_chunk(engine, seen, running)
        prefill_ms, fixed_ms = periods.work(engine, running)
        engine = _with_decoding(engine, seen, running, periods.done_by(prefill_ms))

    typical_gap_ms = np.median(seen.gap_ms[seen.decoded])
    steps = np.where(seen.stream, seen.chunks, (seen.wait_ms - prefill_ms) / typical_gap_ms)
    # A request that was turned away is demand too, and would have been answered like the others.
    steps = np.where(np.isnan(steps) | ~seen.served, np.mean(seen.chunks[seen.decoded]), steps)
    outside_ms = fixed_ms + np.where(
        seen.timed,
        np.fmax(seen.ttft_ms - seen.wait_ms, 0),
        np.nanmedian((seen.ttft_ms - seen.wait_ms)[seen.timed]),
    )
    outside_ms[seen.served & ~seen.stream] = np.nan
    columns = seen.arrival_ms, seen.size, prefill_ms, np.maximum(np.round(steps), 1), outside_ms
    order = np.argsort(seen.arrival_ms, kind="stable")
    load = Load(*(column[order] for column in columns))
    went_to = np.where(seen.replica < 0, np.arange(len(order)) % (seen.replica.max() + 1), seen.replica)
    return Fit(engine, load, order, went_to[order], _routing(seen), round(running.most), held.most)


class _Count:
    """How many intervals are open over time."""

    def __init__(self, starts: Floats, ends: Floats, weights: Floats | None = None) -> None:
        weights = np.ones(len(starts)) if weights is None else weights
        times = np.concatenate([ends, starts])
        order = np.argsort(times, kind="stable")
        self._times, self._levels = times[order], np.concatenate([-weights, weights])[order].cumsum()
        self._areas = np.concatenate([[0], (self._levels[:-1] * np.diff(self._times)).cumsum()])
        self.most = float(self._levels.max())

    def at(self, times: Floats) -> Floats:
        return self._levels[np.searchsorted(self._times, times, side="right") - 1]

    def mean(self, starts: Floats, ends: Floats) -> Floats:
        first, last = (np.interp(times, self._times, self._areas) for times in (starts, ends))
        mean: Floats = (last - first) / np.maximum(ends - starts, 1e-3)
        return mean


class _Periods:
    """The spans in which a replica had a stream that waited for its first token."""

    def __init__(self, seen: _Observed, running: _Count, held: _Count) -> None:
        self._sizes = seen.size
        rows = np.flatnonzero(seen.timed)
        self._rows = rows = rows[np.argsort(seen.arrived[rows], kind="stable")]
        busy_until = np.maximum.accumulate(seen.first[rows])
        opens = np.concatenate([[True], seen.arrived[rows][1:] >= busy_until[:-1]])
        self._of_row = opens.cumsum() - 1
        self._start, self._end = seen.arrived[rows][opens], busy_until[np.append(opens[1:], True)]
        self._size, self._members = np.bincount(self._of_row, seen.size[rows]), np.bincount(self._of_row)
        self._full = (running.at(self._start) >= running.most) | (
            held.at(self._start) + self._size > held.most
        )
        """They began when the replica held as much as it ever did."""

    def work(self, engine: Engine, running: _Count) -> tuple[Floats, float]:
        """Each request's prefill, and the delay that all have besides."""
        step_ms = engine.step_ms + engine.sequence_ms * running.mean(self._start, self._end)
        # A prompt waits for the end of the step that is under way, which is half a step on average.
        spent_ms = self._end - self._start - (running.at(self._start) > 0) * step_ms / 2
        short = self._members <= max(_SHORT_PERIOD, np.quantile(self._members, 0.1))
        line = np.column_stack([np.ones(short.sum()), self._size[short]])
        fixed_ms = float(median_fit(line, self._prefill_in(spent_ms, step_ms, engine)[short])[0])
        fixed_ms = float(np.clip(fixed_ms, 0, max(np.quantile((spent_ms - step_ms)[short], 0.1), 0)))
        work_ms = np.maximum(self._prefill_in(spent_ms - fixed_ms, step_ms, engine), 0.1)
        ms_per_size = float(work_ms[short].sum() / self._size[short].sum())
        rates = work_ms / self._size
        rates = np.where((short & ~self._full) | (rates < _MOST_OVER_LINE * ms_per_size), rates, ms_per_size)
        prefill_ms = self._sizes * ms_per_size
        prefill_ms[self._rows] = self._sizes[self._rows] * rates[self._of_row]
        return prefill_ms, fixed_ms

    def done_by(self, prefill_ms: Floats) -> tuple[Floats, Floats]:
        """Times, and all the prefill that was done by each."""
        total = np.concatenate([[0], np.bincount(self._of_row, prefill_ms[self._rows]).cumsum()])
        return np.column_stack([self._start, self._end]).ravel(), total.repeat(2)[1:-1]

    @staticmethod
    def _prefill_in(spent_ms: Floats, step_ms: Floats, engine: Engine) -> Floats:
        steps = np.maximum(np.round(spent_ms / (engine.chunk_ms + step_ms) + 0.45), 1)
        return spent_ms - steps * step_ms


def _with_chunk(engine: Engine, seen: _Observed, running: _Count) -> Engine:
    """The longest gaps of streams are steps with a full chunk of someone's prompt."""
    rows = seen.decoded & ~np.isnan(seen.longest_gap_ms)
    step_ms = engine.step_ms + engine.sequence_ms * running.mean(seen.first[rows], seen.end[rows])
    longest_ms = np.quantile(seen.longest_gap_ms[rows] - step_ms, 0.97) if rows.any() else 0
    return Engine(engine.step_ms, engine.sequence_ms, max(float(longest_ms), engine.step_ms))


def _with_decoding(
    engine: Engine, seen: _Observed, running: _Count, done_by: tuple[Floats, Floats]
) -> Engine:
    first, gaps = seen.first[seen.decoded], seen.chunks[seen.decoded] - 1
    last = first + gaps * seen.gap_ms[seen.decoded]
    step_ms = (last - first - np.interp(last, *done_by) + np.interp(first, *done_by)) / gaps
    others = running.mean(first, last)
    sequence_ms = max(float(median_fit(np.column_stack([np.ones(len(first)), others]), step_ms)[1]), 0)
    return Engine(max(float(np.median(step_ms - sequence_ms * others)), 0.1), sequence_ms, engine.chunk_ms)


def _routing(seen: _Observed) -> Routing:
    """The rule that the gateway's choices fit."""
    replica, arrival_ms = seen.replica[seen.served], seen.arrival_ms[seen.served]
    count = replica.max() + 1
    if count == 1 or (replica[count:] == replica[:-count]).mean() >= _REGULAR:
        return "round_robin"
    end_ms = arrival_ms + (seen.end - seen.arrived)[seen.served]
    open_at = np.array(
        [
            np.searchsorted(np.sort(arrival_ms[own]), arrival_ms)
            - np.searchsorted(np.sort(end_ms[own]), arrival_ms)
            for own in (replica == number for number in range(count))
        ]
    )
    if (open_at[replica, np.arange(len(replica))] == open_at.min(axis=0)).mean() >= 0.8:
        return "least_requests"
    # Several gateways, or several workers of one, each take turns. One replica seldom comes twice in a row.
    return "round_robin" if (replica[1:] == replica[:-1]).mean() < 0.5 / count else "random"
