"""Estimates how long each request waited behind others in its replica.

An engine works through prompts in order of arrival, and a prompt is done when its first token appears. So a
request was in the queue from its last byte until the first token of the last request ahead of it.
"""

from collections import Counter
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.jit import entry, kernel
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import ATTEMPTS, MATCHED_ATTEMPTS, OPEN_ATTEMPTS
from hoplens_streams.columns import NO_TIME, equals, floats, integers, rows_where, with_columns, with_label
from hoplens_streams.enrich import history
from hoplens_streams.enrich.history import START, TIME, History, first_from
from hoplens_streams.hashing import hash_text
from hoplens_streams.runs import order_by
from hoplens_streams.stage import State

HISTORY_NS = 900 * SECOND
"""A request whose wait began longer than this before its end gets no queue time."""
_MINUTE_NS = 60 * SECOND
_MOST_SCANNED: Final = 1024
# Tokens of one engine step leave within this time of each other, or within half a step if that is longer.
_SAME_STEP_MS = 3

_COLUMNS = ("start", "time", "arrived", "whole")
"""`start` is the first content. `whole` marks an answer that came in one piece, long after its prefill."""
_ARRIVED: Final = 2
_WHOLE: Final = 3

Ints = NDArray[np.int64]


@kernel
def _last_ahead(rows: Any, low: Any, high: Any, arrived: Any, before: Any, known_at: Any) -> Any:
    """The latest first token between two times, of the requests that arrived before the first of them."""
    last = first_from(rows, low, high, before) - 1
    whole_answer = NO_TIME
    for row in range(last, max(low - 1, last - _MOST_SCANNED), -1):
        if rows[row, START] <= arrived:
            break
        if rows[row, TIME] <= known_at and rows[row, _ARRIVED] < arrived:
            # A whole answer's row sorts after the one from while it was open, so it is met first.
            if rows[row, _WHOLE]:
                whole_answer = rows[row, START]
            elif rows[row, START] != whole_answer:
                return rows[row, START]
    return arrived


@entry
def _queue_ends(rows: Any, lows: Any, highs: Any, arrived: Any, before: Any, known_at: Any, ends: Any) -> int:
    """It takes 0.2 µs a request compiled, and 10 µs as plain Python."""
    for i in range(len(ends)):
        ends[i] = _last_ahead(rows, lows[i], highs[i], arrived[i], before[i], known_at[i])
    return 0


class Queueing:
    """Keeps each replica's first tokens, and gives attempts and requests their `queue_ms`."""

    inputs = (MATCHED_ATTEMPTS, OPEN_ATTEMPTS)
    _waiting: pa.Table
    _open: pa.Table
    _minute: int

    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._clear()

    def feed(self, batch: Batch) -> None:
        table = batch.table
        if batch.record is MATCHED_ATTEMPTS:
            self._waiting = pa.concat_tables([self._waiting, table])
            (arrived, first), whole = _wait_of(table), ~equals(table, "kind", "stream")
        else:
            self._open = pa.concat_tables([self._open, table])
            arrived, first = integers(table, "request_end"), integers(table, "first_content")
            whole = np.zeros(len(table), bool)
        # An attempt's times come from milliseconds in 32 bits. Rounded, its two rows agree.
        first = np.where(first == NO_TIME, NO_TIME, first // MILLISECOND * MILLISECOND)
        kept = (first != NO_TIME) & _has_replica(table)
        columns = zip(_COLUMNS, (first, integers(table, "time"), arrived, whole), strict=True)
        self._firsts.add(hash_text(table["replica"])[kept], {name: values[kept] for name, values in columns})

    def join(self, requests: pa.Table) -> pa.Table:
        """`requests` are `matched_requests` whose `cluster_ms` is final."""
        queue_ms = self._queue_ms(requests, integers(requests, "wait_start"), integers(requests, "wait_end"))
        return _with_queue(requests, np.minimum(queue_ms, floats(requests, "cluster_ms")))

    def take_attempts(self, watermark_ns: int) -> list[Batch]:
        ready = integers(self._waiting, "time") < watermark_ns
        if not ready.any():
            return []
        order = order_by(integers(self._waiting, "time"), self._waiting["id"].to_numpy())
        attempts, self._waiting = self._waiting.take(order[: ready.sum()]), rows_where(self._waiting, ~ready)
        attempts = _with_queue(attempts, self._queue_ms(attempts, *_wait_of(attempts)))
        return [Batch(ATTEMPTS, ATTEMPTS.conform(attempts))]

    def take_open(self, watermark_ns: int) -> list[Batch]:
        """They go on to detection as they are."""
        ready = integers(self._open, "time") < watermark_ns
        taken, self._open = rows_where(self._open, ready), rows_where(self._open, ~ready)
        return [Batch(OPEN_ATTEMPTS, taken.sort_by("id").sort_by("time"))] if len(taken) else []

    def advance(self, watermark_ns: int) -> None:
        if watermark_ns == END:
            self._clear()
        elif (minute := watermark_ns // _MINUTE_NS) > self._minute or len(self._firsts) > history.MAX_ROWS:
            self._firsts.forget(minute * _MINUTE_NS - HISTORY_NS - _MINUTE_NS)
            self._minute = minute

    def save(self) -> dict[str, pa.Table]:
        return {"attempts": self._waiting, "open": self._open, "first_tokens": self._firsts.save()}

    def restore(self, state: State) -> None:
        self._clear()
        if (firsts := state.get("first_tokens")) is not None:
            self._waiting = MATCHED_ATTEMPTS.conform(state["attempts"])
            self._open = OPEN_ATTEMPTS.conform(state["open"])
            places = integers(firsts, "place").view(np.uint64)
            self._firsts.add(places, {name: integers(firsts, name) for name in _COLUMNS})

    def _clear(self) -> None:
        self._firsts = History(_COLUMNS, self._counters)
        self._waiting, self._open = MATCHED_ATTEMPTS.empty(), OPEN_ATTEMPTS.empty()
        self._minute = 0

    def _queue_ms(self, table: pa.Table, arrived: Ints, first: Ints) -> NDArray[np.float64]:
        known_at, ends = integers(table, "time").copy(), np.empty(len(table), np.int64)
        same_step_ms = np.fmax(floats(table, "inter_chunk_mean_ms") / 2, _SAME_STEP_MS)
        before = first - (same_step_ms * MILLISECOND).astype(np.int64)
        spans = self._firsts.spans(hash_text(table["replica"]))
        _queue_ends(self._firsts.rows, *spans, arrived.copy(), before, known_at, ends)
        usable = (first != NO_TIME) & (arrived > known_at - HISTORY_NS) & _has_replica(table)
        return np.where(usable & ~equals(table, "kind", "probe"), (ends - arrived) / MILLISECOND, np.nan)


def _wait_of(attempts: pa.Table) -> tuple[Ints, Ints]:
    """The last request byte and the first content."""
    upload_ms, wait_ms = np.nan_to_num(floats(attempts, "upload_ms")), floats(attempts, "wait_ms")
    arrived = integers(attempts, "start") + np.rint(upload_ms * MILLISECOND).astype(np.int64)
    first = arrived + np.rint(np.nan_to_num(wait_ms) * MILLISECOND).astype(np.int64)
    return arrived, np.where(np.isnan(wait_ms), NO_TIME, first)


def _has_replica(table: pa.Table) -> NDArray[np.bool_]:
    named: NDArray[np.bool_] = pc.is_valid(table["replica"]).to_numpy()
    return named


def _with_queue(table: pa.Table, queue_ms: NDArray[np.float64]) -> pa.Table:
    estimated = with_label(table["estimated"], "queue_ms", ~np.isnan(queue_ms))
    return with_columns(table, queue_ms=queue_ms, estimated=estimated)
