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
from hoplens_streams.columns import NO_TIME, equals, flags, floats, integers, joined, rows_where
from hoplens_streams.detect import saved
from hoplens_streams.detect.held import split
from hoplens_streams.detect.signals import MAX_SAMPLES, MINUTE, STEP_S, Floats, Ints, Mask, step_of, time_of
from hoplens_streams.detect.windows.lists import has_label
from hoplens_streams.detect.windows.memory import Memory
from hoplens_streams.detect.windows.overlaps import KEPT, NEVER, REPORT, Overlaps, Reports
from hoplens_streams.detect.windows.peers import NAMES, identities
from hoplens_streams.detect.windows.silence import LONGEST_MS, is_overdue, output_as_of, silences
from hoplens_streams.discovery import Discovery
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.runs import distinct, heads, latest, order_by, ranks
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
_NAMES = ["group", "model", "version", "node", "replica", "gpu", "at"]
_TIMES = ("arrival", "first", "last", "bytes")
_NO_SAMPLES = pa.table({"arrival": pa.array([], pa.float64())})


class Attempts:
    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._reports: Reports = np.zeros(0, REPORT)
        self._samples = _NO_SAMPLES
        """Those that wait until all their neighbours have been reported."""

    def advance(
        self, ended: pa.Table, opened: pa.Table, step: int, memory: Memory, discovery: Discovery
    ) -> list[Batch]:
        """Take the rows of the steps up to this one."""
        ended = rows_where(ended, ~flags(ended, "amends") & pc.is_valid(ended["replica"]).to_numpy())
        opened = rows_where(opened, pc.is_valid(opened["replica"]).to_numpy())
        if not len(ended) and not len(opened) and not len(self._samples):
            return []
        parts = (read(own) for own, read in ((ended, _ended_reports), (opened, _open_reports)) if len(own))
        arrived, answered, current = self._add(new := joined(self._reports[:0], *parts))
        overlaps = Overlaps(self._reports, np.append(new["arrival"], floats(self._samples, "arrival")).min())
        results = []
        if len(new):
            names = pa.concat_tables(t.select(["time", "start", *NAMES]) for t in (ended, opened) if len(t))
            names = identities(names.combine_chunks(), memory, discovery)
            windows, still_open = distinct(mix(new["replica"], new["step"]))[1], np.zeros(len(opened), bool)
            counts = {"arrivals": arrived, "answered": answered, "prompt_bytes": arrived * new["bytes"]}
            for name, own in _outcomes(ended, new[: len(ended)], self._reports).items():
                counts[name] = np.append(own, still_open)
            by_hash, sample_names = order_by(windows, mix(new["id"])), names.select(_NAMES)
            good = np.append(_is_good(ended, new[: len(ended)]), still_open)
            self._choose(ended, new, sample_names, _sample(by_hash, windows, good))
            given_up = np.append(equals(ended, "outcome", "timeout"), still_open)
            # As soon as an attempt has output, since under overload its end can be minutes away.
            rows = _sample(by_hash, windows, (answered & ~new["whole"]) | given_up)
            results.append(
                Batch(REPLICA_WINDOWS, _windows(new, names, windows, counts, current, self._reports))
            )
            results.append(Batch(WORK_WINDOWS, _queues(new.take(rows), sample_names.take(rows), overlaps)))
        if len(self._samples):
            due, self._samples = split(self._samples, integers(self._samples, "due") > step)
            results += [Batch(WORK_WINDOWS, _work(due, overlaps))] if len(due) else []
        self._reports = self._reports.compress(self._reports["until"] > step)
        if (excess := len(self._reports) - MAX_REPORTS) > 0:
            self._counters["attempts_forgotten"] += excess
            self._reports = self._reports.take(order_by(self._reports["step"], self._reports["id"])[excess:])
        return results

    def save(self) -> State:
        samples = {"work_samples": self._samples} if len(self._samples) else {}
        return {"reports": saved.rows_table(self._reports), **samples}

    def restore(self, state: State) -> None:
        self._reports = saved.from_rows_table(REPORT, state["reports"])
        self._samples = state.get("work_samples", _NO_SAMPLES)

    def _add(self, new: Reports) -> tuple[Mask, ...]:
        """Say which reports are their attempt's first, its first with output, and its last of their step."""
        again = pc.is_in(pa.array(self._reports["id"]), pa.array(new["id"])).to_numpy(zero_copy_only=False)
        reports = joined(self._reports.compress(again), new)
        # Two taps may report an attempt, so an open report can come after the last.
        order = order_by(*(reports[name] for name in ("id", "step", "reported", "arrival")))
        reports = reports.take(order)
        steps, until, is_end = reports["step"], reports["until"], reports["end"] < NEVER
        first = heads(reports["id"])
        # What is no longer kept must not count, whether or not it has been removed yet.
        first[1:] |= steps[1:] > until[:-1]
        over, shown = _earlier(is_end, first), _earlier(reports["shown"], first)
        np.minimum(until[:-1], steps[1:], out=until[:-1], where=~(first[1:] | is_end[:-1]))
        until[over] = steps[over]
        marks = np.empty((3, len(reports)), bool)
        marks[:, order] = first, reports["shown"] & ~shown, until > steps
        reports["shown"] |= shown
        # An attempt that goes on waiting is one neighbour, however often it is reported.
        waits = (reports["first"] == NEVER) & ~is_end & ~over
        if (same := waits & ~(first | heads(waits, reports["arrival"], reports["bytes"]))).any():
            reports["step"] = steps[latest(~same)]
            reports = reports.compress(~np.roll(same, -1))
        self._reports = joined(self._reports.compress(~again), reports)
        return tuple(marks[:, len(order) - len(new) :])

    def _choose(self, ended: pa.Table, reports: Reports, names: pa.Table, rows: Ints) -> None:
        if not len(rows):
            return
        own, gaps = reports.take(rows), floats(ended, "inter_chunk_mean_ms")[rows]
        paced = (floats(ended, "chunks")[rows] >= _LEAST_CHUNKS) & (gaps > LEAST_GAP_MS)
        columns = {name: own[name].copy() for name in ("id", "whole", *_TIMES)} | {
            # A neighbour is reported within a step of its arrival at the latest.
            "due": np.maximum(own["step"], _step_at(own["first"]) + 1).clip(max=own["step"] + 2),
            "gap_ms": np.where(paced, gaps, np.nan),
            "whole_bytes": floats(ended, "response_bytes")[rows] + PROMPT_WEIGHT * own["bytes"],
        }
        table = pa.table(_by_name(names.take(rows)) | columns)
        earlier = [self._samples.select(table.schema.names)] if len(self._samples) else []
        self._samples = pa.concat_tables([*earlier, table])


def _work(table: pa.Table, overlaps: Overlaps) -> pa.Table:
    own, steps, whole = np.zeros(len(table), REPORT), integers(table, "due"), flags(table, "whole")
    own["id"], own["replica"] = table["id"].to_numpy(), hash_text(table["replica"])
    for name in _TIMES:
        own[name] = floats(table, name)
    columns = overlaps.prefill(own, steps) | overlaps.decode(own, steps, floats(table, "gap_ms"))
    columns["prefill_ms"][whole], columns["whole_ms"] = np.nan, np.full(len(own), np.nan)
    if len(own := own.compress(whole)):
        columns["whole_ms"][whole] = own["first"] - own["arrival"] - overlaps.queue(own, steps[whole])
    columns |= {name: table[name] for name in (*_NAMES, "whole_bytes")} | {"time": time_of(steps)}
    return WORK_WINDOWS.from_columns(columns)


def _sample(by_hash: Ints, windows: Ints, wanted: Mask) -> Ints:
    rows = by_hash[wanted[by_hash]]
    return rows[ranks(heads(windows[rows])) < MAX_SAMPLES]


def _queues(own: Reports, names: pa.Table, overlaps: Overlaps) -> pa.Table:
    own["first"] = np.minimum(own["first"], own["end"])
    columns = {"time": time_of(own["step"]), "queue_ms": overlaps.queue(own, own["step"])}
    return WORK_WINDOWS.from_columns(_by_name(names) | columns)


def _by_name(table: pa.Table) -> dict[str, Any]:
    return dict(zip(table.schema.names, table.columns, strict=True))


def _earlier(marked: Mask, first: Mask) -> Mask:
    """Whether an earlier row of the same group is marked."""
    before = marked.cumsum() - marked
    earlier: Mask = before > np.maximum.accumulate(before * first)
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


def _is_good(table: pa.Table, reports: Reports) -> Mask:
    """What cannot be told apart from an error is no whole answer."""
    partial = equals(table, "outcome", "client_left", "unknown") & ~reports["whole"]
    good: Mask = (equals(table, "outcome", "ok") | partial) & reports["shown"]
    return good


def _outcomes(table: pa.Table, reports: Reports, known: Reports) -> dict[str, NDArray[Any]]:
    refused, waited = equals(table, "outcome", "refused"), reports["end"] - reports["arrival"]
    unanswered = equals(table, "outcome", "timeout", "client_left") & ~reports["shown"]
    if len(rows := np.flatnonzero(unanswered := unanswered & (waited >= _LEAST_PATIENCE_MS))):
        last, flowing = output_as_of(known, own := reports.take(rows))
        unanswered[rows] = (flowing == 0) & (last < np.maximum(own["arrival"], own["end"] - LONGEST_MS))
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
    new: Reports,
    names: pa.Table,
    windows: Ints,
    counts: dict[str, NDArray[Any]],
    current: Mask,
    known: Reports,
) -> pa.Table:
    overdue, starts = is_overdue(new) & current, integers(names, "at")
    wrong = counts["failed"] | counts["refused"] | counts["unanswered"] | overdue
    order = order_by(windows, ~wrong, starts, new["id"])
    firsts = np.flatnonzero(heads(windows[order]))
    rows = order[firsts]
    columns = {name: np.add.reduceat(own[order].astype(np.int64), firsts) for name, own in counts.items()}
    columns |= silences(known, new.take(order), overdue[order], firsts)
    columns["last_wrong"] = np.maximum.reduceat((starts * wrong)[order], firsts)
    columns["time"] = time_of(new["step"][rows])
    return REPLICA_WINDOWS.from_columns(_by_name(names.take(rows)) | columns)
