"""Pairs the copies that two taps made of one thing, within an event-time window."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Record
from hoplens_streams.columns import integers, rows_at, rows_where, with_columns
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.runs import order_by
from hoplens_streams.seen import COLUMNS, Seen
from hoplens_streams.stage import State

MAX_WAITING = 1_000_000
MAX_REMEMBERED = 1_000_000
_REMEMBER_NS = 900 * SECOND
# One tap shows a thing twice when it mirrors two VLANs. Later than this it is a new use of the same key.
_SAME_TAP_REPEAT_NS = SECOND
_ANY_TAP = np.uint64(0)
_FORGET_EVERY_NS = 60 * SECOND

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Paired:
    """Row i of `outer` and of `inner` are one thing. A lone copy stands on both sides."""

    outer: pa.Table
    inner: pa.Table
    both: NDArray[np.bool_]
    time: NDArray[np.int64]
    """When the pair was complete, or the lone copy's window closed."""

    def where(self, chosen: NDArray[np.bool_]) -> "Paired":
        outer, inner = rows_where(self.outer, chosen), rows_where(self.inner, chosen)
        return Paired(outer, inner, self.both[chosen], self.time[chosen])


class Pairing:
    """Holds each copy until the other side's comes or its window closes.

    Rows need `time`, `start` and `tap`. They are judged in order of `time`, once the watermark has passed.
    A copy that comes after its partner's window has closed is dropped as a repeat, unless it comes within
    `grace_ns`. It then goes on alone too, for a later stage to pair.
    """

    def __init__(
        self, record: Record, skew_ns: int, wait_ns: int, counters: Counter[str], grace_ns: int = 0
    ) -> None:
        self._record, self._counters = record, counters
        self._skew_ns, self._wait_ns, self._grace_ns = skew_ns, wait_ns, grace_ns
        self._seen = Seen()
        self._waiting = self._fresh = self._tagged(record.empty(), np.zeros(0, np.uint64), np.zeros(0, bool))

    def add(self, rows: pa.Table, key: NDArray[np.uint64], inner: NDArray[np.bool_]) -> None:
        """Copies pair if they have the same key and differ in `inner`."""
        self._fresh = pa.concat_tables([self._fresh, self._tagged(rows, key, inner)])

    def take(self, watermark_ns: int) -> Paired:
        """The pairs that are complete, and the lone copies whose window has closed."""
        # Only row numbers move until the end, since each copy of a wide table costs as much as all the rest.
        rows = self._waiting
        if len(self._fresh):
            rows = pa.concat_tables([rows, self._fresh]).combine_chunks()
        fresh = np.arange(len(self._waiting), len(rows))
        due = integers(rows, "time")[fresh] < watermark_ns
        waiting = np.concatenate([np.arange(len(self._waiting)), self._admitted(rows, fresh[due])])
        outer, inner, time, waiting = self._pairs(rows, waiting)
        lone, closed, waiting = self._expired(rows, waiting, watermark_ns)
        self._forget(watermark_ns)
        if due.any() or len(waiting) < len(self._waiting):
            held = rows_at(rows, np.concatenate([waiting, fresh[~due]]))
            self._waiting, self._fresh = held[: len(waiting)], held[len(waiting) :]
        outer, inner = np.concatenate([outer, lone]), np.concatenate([inner, lone])
        both, outside = outer != inner, rows_at(rows, outer)
        return Paired(
            outside, rows_at(rows, inner) if both.any() else outside, both, np.concatenate([time, closed])
        )

    def _pairs(self, rows: pa.Table, waiting: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Each pair's outer row, inner row and time, and the rows that still wait."""
        key, inner = rows["_key"].to_numpy(), rows["_inner"].to_numpy()
        time, start, until = (integers(rows, name) for name in ("time", "start", "_until"))
        order = waiting[order_by(key[waiting], time[waiting], inner[waiting])]
        first, second = order[:-1], order[1:]
        fits = (key[first] == key[second]) & (inner[first] != inner[second])
        fits &= np.abs(start[first] - start[second]) <= self._skew_ns
        overdue = time[second] - until[first]
        fits &= (overdue <= 0) | (overdue > self._grace_ns)
        # In a run of copies that each fit the next, every other one starts a pair.
        steps = np.arange(len(fits))
        fits &= (steps - np.maximum.accumulate(np.where(fits, -1, steps))) % 2 == 1
        first, second = first[fits], second[fits]
        # With smaller steps of the watermark, a copy that missed the window finds its partner gone.
        missed = time[second] > until[first]
        self._counters["repeated_copies"] += int(missed.sum())
        partner, swap = np.where(missed, first, second), inner[first]
        left = np.ones(len(rows), bool)
        left[first] = left[second] = False
        sides = np.where(swap, partner, first), np.where(swap, first, partner)
        return *sides, np.minimum(time[second], until[first]), waiting[left[waiting]]

    def _expired(self, rows: pa.Table, waiting: Ints, watermark_ns: int) -> tuple[Ints, Ints, Ints]:
        """The rows whose window has closed, when it did, and the rows that still wait."""
        until = integers(rows, "_until")[waiting]
        expired = until < watermark_ns
        if (excess := int((~expired).sum()) - MAX_WAITING) > 0:
            self._counters["unpaired_for_room"] += excess
            expired[np.argsort(until, kind="stable")[: len(until) - MAX_WAITING]] = True
            until = np.minimum(until, watermark_ns)
        lone, closed = waiting[expired], until[expired]
        # The other side's copy, should it still come, must not become a second row.
        if len(lone):
            missing = mix(rows["_key"].to_numpy()[lone], ~rows["_inner"].to_numpy()[lone])
            start, tap = integers(rows, "start")[lone], np.full(len(lone), _ANY_TAP)
            self._seen.add(copy=missing, tap=tap, start=start, until=closed + _REMEMBER_NS)
        return lone, closed, waiting[~expired]

    def save(self) -> dict[str, pa.Table]:
        return {"unpaired": self._waiting, "unadmitted": self._fresh, "seen": self._seen.save()}

    def restore(self, state: State) -> None:
        self._waiting, self._fresh = (
            with_columns(self._record.conform(t), _key=t["_key"], _inner=t["_inner"], _until=t["_until"])
            for t in (state["unpaired"], state["unadmitted"])
        )
        self._seen = Seen()
        self._seen.add(**{name: state["seen"][name].to_numpy() for name in COLUMNS})

    def retag(
        self,
        tags: Callable[[pa.Table], tuple[NDArray[np.uint64], NDArray[np.bool_]]],
        watermark_ns: int,
    ) -> None:
        """Give the copies that are held their keys, sides and windows anew."""
        self._waiting, self._fresh = (
            self._tagged(rows, *tags(rows), watermark_ns) for rows in (self._waiting, self._fresh)
        )

    def _tagged(
        self, rows: pa.Table, key: NDArray[np.uint64], inner: NDArray[np.bool_], earliest_ns: int = 0
    ) -> pa.Table:
        until = np.maximum(integers(rows, "time") + self._wait_ns, earliest_ns)
        return with_columns(rows, _key=key, _inner=inner, _until=until)

    def _admitted(self, rows: pa.Table, due: Ints) -> Ints:
        """These rows, less those that repeat an earlier one."""
        if not len(due):
            return due
        copy, tap = mix(rows["_key"].to_numpy(), rows["_inner"].to_numpy()), hash_text(rows["tap"])
        time, start = integers(rows, "time"), integers(rows, "start")
        order = due[order_by(copy[due], time[due], start[due], tap[due])]
        copy, tap, time, start = copy[order], tap[order], time[order], start[order]
        known, last = self._seen.latest(copy)
        in_grace = (last["tap"] == _ANY_TAP) & (time - last["until"] + _REMEMBER_NS <= self._grace_ns)
        repeat = known & ~in_grace & self._close(last["tap"], last["start"], tap, start)
        repeat[1:] |= (copy[:-1] == copy[1:]) & self._close(tap[:-1], start[:-1], tap[1:], start[1:])
        self._counters["repeated_copies"] += int(repeat.sum())
        new = ~repeat
        self._seen.add(copy=copy[new], tap=tap[new], start=start[new], until=time[new] + _REMEMBER_NS)
        admitted: Ints = order[new]
        return admitted

    def _close(
        self,
        tap: NDArray[np.uint64],
        start: NDArray[np.int64],
        other_tap: NDArray[np.uint64],
        other_start: NDArray[np.int64],
    ) -> NDArray[np.bool_]:
        limit = np.where(tap == other_tap, _SAME_TAP_REPEAT_NS, self._skew_ns)
        close: NDArray[np.bool_] = np.abs(start - other_start) <= limit
        return close

    def _forget(self, watermark_ns: int) -> None:
        before_ns = END if watermark_ns == END else watermark_ns // _FORGET_EVERY_NS * _FORGET_EVERY_NS
        self._seen.forget(before_ns)
        if (count := len(self._seen)) > MAX_REMEMBERED:
            self._seen.forget(int(np.partition(self._seen.untils(), count // 2)[count // 2]) + 1)
            self._counters["forgotten_early"] += count - len(self._seen)
