"""Attempts, open and ended, become a window for each replica and a few samples of its own work."""

from collections import Counter
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.windows import REPLICA_WINDOWS, WORK_WINDOWS
from hoplens_streams.columns import NO_TIME, equals, flags, floats, has_column, integers, rows_where
from hoplens_streams.detect import saved
from hoplens_streams.detect.runs import heads, latest, ranks
from hoplens_streams.detect.signals import MAX_SAMPLES, MINUTE, STEP_S, Floats, Ints, Mask, step_of, time_of
from hoplens_streams.detect.windows.lists import has_label
from hoplens_streams.detect.windows.memory import Memory
from hoplens_streams.detect.windows.overlaps import KEPT, NEVER, REPORT, Overlaps, Reports
from hoplens_streams.detect.windows.peers import NAMES, identities
from hoplens_streams.detect.windows.silence import LONGEST_MS, Output, is_overdue
from hoplens_streams.discovery import Discovery
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.stage import State

MAX_REPORTS: Final = 2_000_000
"""Of recent attempts, in one partition."""

_FLOWS_FOR = 10 * MINUTE
_WAITS_FOR = 4
"""Steps for which a report is believed without a later one: of a stream, and of an attempt that waits."""
_LEAST_PATIENCE_MS = 2000
_LEAST_CHUNKS = 6
LEAST_GAP_MS = 0.5
"""Chunks closer together than this came in one write, and say nothing of the pace of decoding."""
PROMPT_WEIGHT = 0.01
"""A byte of a prompt takes about this share of the time of a byte of the answer."""
_TIMES = ("arrival", "first", "last", "bytes")


class Attempts:
    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._reports: Reports = np.zeros(0, REPORT)
        self._samples: pa.Table | None = None
        """Those that wait until all their neighbours have been reported."""

    def advance(
        self, ended: pa.Table, opened: pa.Table, step: int, memory: Memory, discovery: Discovery
    ) -> list[Batch]:
        """Take the rows of the steps up to this one."""
        ended = rows_where(ended, ~flags(ended, "amends"))
        ended, opened = (rows_where(t, pc.is_valid(t["replica"]).to_numpy()) for t in (ended, opened))
        if not len(ended) and not len(opened) and self._samples is None:
            return []
        new = np.concatenate([_ended_reports(ended), _open_reports(opened)])
        arrived, answered, current = self._add(new)
        overlaps, results = Overlaps(self._reports), []
        if len(new):
            names = pa.concat_tables(t.select(["time", "start", *NAMES]) for t in (ended, opened))
            names = identities(names.combine_chunks(), memory, discovery)
            output = Output(self._reports)
            self._choose(ended, new[: len(ended)], names[: len(ended)])
            counts = {"arrivals": arrived, "prompt_bytes": arrived * new["bytes"], "answered": answered}
            for name, own in _outcomes(ended, new[: len(ended)], output).items():
                counts[name] = np.concatenate([own, np.zeros(len(opened), bool)])
            results.append(Batch(REPLICA_WINDOWS, _windows(new, names, counts, current, output)))
            given_up = np.append(equals(ended, "outcome", "timeout"), np.zeros(len(opened), bool))
            results.append(
                Batch(WORK_WINDOWS, _queues(new, names, (answered & ~new["whole"]) | given_up, overlaps))
            )
        results += self._measure(overlaps, step)
        self._reports = self._reports[self._reports["until"] > step]
        if (excess := len(self._reports) - MAX_REPORTS) > 0:
            self._counters["attempts_forgotten"] += excess
            self._reports = self._reports[np.argsort(self._reports["step"], kind="stable")[excess:]]
        return results

    def save(self) -> State:
        samples = {} if self._samples is None else {"work_samples": self._samples}
        return {"reports": saved.rows_table(self._reports), **samples}

    def restore(self, state: State) -> None:
        self._reports = saved.from_rows_table(REPORT, state["reports"])
        self._samples = state.get("work_samples")

    def _add(self, new: Reports) -> tuple[Mask, ...]:
        """Say which reports are their attempt's first, its first with output, and its last of their step."""
        reports = np.concatenate([self._reports, new])
        is_end = reports["end"] < NEVER
        # Two taps may report an attempt, so an open report can come after the last.
        order = np.lexsort((reports["arrival"], reports["reported"], reports["step"], reports["id"]))
        ids, steps, until = (reports[name][order] for name in ("id", "step", "until"))
        first = heads(ids)
        # What is no longer kept must not count, whether or not it has been removed yet.
        first[1:] |= steps[1:] > until[:-1]
        over, shown = (_earlier(own[order], first) for own in (is_end, reports["shown"]))
        until[:-1] = np.where(first[1:] | is_end[order][:-1], until[:-1], np.minimum(until[:-1], steps[1:]))
        reports["until"][order] = np.where(over, steps, until)
        arrived, answered = np.zeros((2, len(reports)), bool)
        current = reports["until"] > reports["step"]
        arrived[order], answered[order] = first, reports["shown"][order] & ~shown
        reports["shown"][order] |= shown
        # An attempt that goes on waiting is one neighbour, however often it is reported.
        waits = ((reports["first"] == NEVER) & ~is_end)[order] & ~over
        same = ~(first | heads(waits, reports["arrival"][order], reports["bytes"][order])) & waits
        reports["step"][order] = steps[latest(~same)]
        self._reports = reports[order[~np.roll(same, -1)]]
        return tuple(own[len(reports) - len(new) :] for own in (arrived, answered, current))

    def _choose(self, ended: pa.Table, reports: Reports, names: pa.Table) -> None:
        good = equals(ended, "outcome", "ok", "client_left", "unknown") & (reports["first"] < NEVER)
        # What cannot be told apart from an error is no whole answer.
        good &= ~reports["whole"] | equals(ended, "outcome", "ok")
        if not len(rows := _sample(reports, good)):
            return
        own, gaps = reports[rows], floats(ended, "inter_chunk_mean_ms")[rows]
        paced = (floats(ended, "chunks")[rows] >= _LEAST_CHUNKS) & (gaps > LEAST_GAP_MS)
        columns = {name: own[name].copy() for name in ("id", "whole", *_TIMES)} | {
            # A neighbour is reported within a step of its arrival at the latest.
            "due": np.maximum(own["step"], _step_at(own["first"]) + 1).clip(max=own["step"] + 2),
            "gap_ms": np.where(paced, gaps, np.nan),
            "whole_bytes": floats(ended, "response_bytes")[rows] + PROMPT_WEIGHT * own["bytes"],
        }
        table = names.take(rows)
        table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)
        self._samples = table if self._samples is None else pa.concat_tables([self._samples, table])

    def _measure(self, overlaps: Overlaps, step: int) -> list[Batch]:
        if self._samples is None:
            return []
        due = integers(self._samples, "due") <= step
        table = rows_where(self._samples, due).combine_chunks()
        self._samples = None if due.all() else rows_where(self._samples, ~due)
        if not len(table):
            return []
        own, steps, whole = np.zeros(len(table), REPORT), integers(table, "due"), flags(table, "whole")
        own["id"], own["replica"] = table["id"].to_numpy(), hash_text(table["replica"])
        for name in _TIMES:
            own[name] = floats(table, name)
        columns = overlaps.prefill(own, steps) | overlaps.decode(own, steps, floats(table, "gap_ms"))
        columns["prefill_ms"][whole], columns["whole_ms"] = np.nan, np.full(len(own), np.nan)
        waited = (own["first"] - own["arrival"])[whole]
        columns["whole_ms"][whole] = waited - overlaps.queue(own[whole], steps[whole])
        columns |= {name: table[name] for name in WORK_WINDOWS.arrow.names if has_column(table, name)}
        return [Batch(WORK_WINDOWS, WORK_WINDOWS.from_columns(columns | {"time": time_of(steps)}))]


def _sample(reports: Reports, wanted: Mask) -> Ints:
    rows = np.flatnonzero(wanted)
    window = mix(reports["replica"][rows], reports["step"][rows])
    order = np.lexsort((mix(reports["id"][rows]), window))
    return rows[order[ranks(heads(window[order])) < MAX_SAMPLES]]


def _queues(reports: Reports, names: pa.Table, wanted: Mask, overlaps: Overlaps) -> pa.Table:
    """As soon as an attempt has output, since under overload its end can be minutes away."""
    own, table = reports[rows := _sample(reports, wanted)], names.take(rows)
    own["first"] = np.minimum(own["first"], own["end"])
    columns = {name: table[name] for name in WORK_WINDOWS.arrow.names if has_column(table, name)}
    return WORK_WINDOWS.from_columns(
        columns | {"time": time_of(own["step"]), "queue_ms": overlaps.queue(own, own["step"])}
    )


def _earlier(marked: Mask, first: Mask) -> Mask:
    """Whether an earlier row of the same group is marked."""
    before = marked.cumsum() - marked
    earlier: Mask = before > before[first][first.cumsum() - 1]
    return earlier


def _step_at(times_ms: Floats) -> Ints:
    return (times_ms // (1000 * STEP_S)).astype(np.int64) + 1


def _ms(table: pa.Table, name: str) -> Floats:
    times = integers(table, name)
    return np.where(times == NO_TIME, NEVER, (times / MILLISECOND).clip(0, NEVER - 1))


def _reports(table: pa.Table) -> Reports:
    reports = np.zeros(len(table), REPORT)
    reports["id"], reports["replica"] = table["id"].to_numpy(), hash_text(table["replica"])
    reports["step"], reports["reported"] = step_of(integers(table, "time")), _ms(table, "time")
    reports["bytes"] = floats(table, "request_bytes")
    return reports


def _ended_reports(table: pa.Table) -> Reports:
    reports, start = _reports(table), _ms(table, "start")

    def after(begin: Floats, length: Floats) -> Floats:
        return np.fmin(begin + np.fmax(length, 0), NEVER - 1)

    wait, failed = floats(table, "wait_ms"), flags(table, "failed")
    # An error's text is no output, but an answer that was cut off had some.
    reports["shown"] = shown = ~np.isnan(wait) & (~failed | equals(table, "outcome", "cut_off"))
    reports["arrival"] = arrival = after(start, floats(table, "upload_ms"))
    reports["first"] = first = np.where(shown, after(arrival, wait), NEVER)
    last = after(first, floats(table, "inter_chunk_mean_ms") * (floats(table, "chunks") - 1))
    reports["last"] = np.where(shown, last, NEVER)
    reports["end"] = np.maximum(after(start, floats(table, "duration_ms")), np.where(shown, last, arrival))
    reports["whole"], reports["until"] = shown & ~equals(table, "kind", "stream"), reports["step"] + KEPT
    return reports


def _open_reports(table: pa.Table) -> Reports:
    reports = _reports(table)
    reports["arrival"], reports["first"] = _ms(table, "request_end"), _ms(table, "first_content")
    reports["shown"] = shown = reports["first"] < NEVER
    last = _ms(table, "last_content")
    reports["last"], reports["end"] = np.where(last < NEVER, last, reports["first"]), NEVER
    reports["until"] = reports["step"] + np.where(shown, _FLOWS_FOR, _WAITS_FOR)
    return reports


def _outcomes(table: pa.Table, reports: Reports, output: Output) -> dict[str, NDArray[Any]]:
    refused, waited = equals(table, "outcome", "refused"), reports["end"] - reports["arrival"]
    unanswered = equals(table, "outcome", "timeout", "client_left") & ~reports["shown"]
    last, flowing = output.as_of(reports)
    unanswered &= (
        (waited >= _LEAST_PATIENCE_MS)
        & (flowing == 0)
        & (last < np.maximum(reports["arrival"], reports["end"] - LONGEST_MS))
    )
    stream = reports["shown"] & ~reports["whole"]
    work = np.fmax(floats(table, "wait_ms") - np.fmax(floats(table, "queue_ms"), 0), 0).clip(max=1e9).round()
    return {
        "streams": stream,
        "stream_ms": work * stream,
        "whole_ms": work * reports["whole"],
        "ended": pc.is_valid(table["failed"]).to_numpy() & ~refused,
        "failed": equals(table, "outcome", "server_error", "cut_off"),
        "refused": refused,
        "unanswered": unanswered,
        "inferred": has_label(table, "estimated", "outcome") & flags(table, "failed"),
    }


def _windows(
    new: Reports, names: pa.Table, counts: dict[str, NDArray[Any]], current: Mask, output: Output
) -> pa.Table:
    overdue, starts = is_overdue(new) & current, integers(names, "at")
    wrong = counts["failed"] | counts["refused"] | counts["unanswered"] | overdue
    order = np.lexsort((new["id"], starts, ~wrong, mix(new["replica"], new["step"])))
    firsts = np.flatnonzero(heads(new["replica"][order], new["step"][order]))
    rows = order[firsts]
    columns = {name: np.add.reduceat(own[order].astype(np.int64), firsts) for name, own in counts.items()}
    columns |= output.silences(new[order], overdue[order], firsts)
    columns["last_wrong"] = np.maximum.reduceat((starts * wrong)[order], firsts)
    table = names.take(rows)
    named = dict(zip(table.column_names, table.columns, strict=True))
    return REPLICA_WINDOWS.from_columns(named | columns | {"time": time_of(new["step"][rows])})
