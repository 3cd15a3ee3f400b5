"""The bounded table of clients and their open sessions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import END
from hoplens_schemas.records.sessions import TAGS, UNKNOWN
from hoplens_streams.columns import has_column
from hoplens_streams.detect.signals import Ints, Keys
from hoplens_streams.hashing import hash_text
from hoplens_streams.runs import distinct, order_by
from hoplens_streams.sessions.tally import LATEST, NO_ROW, TALLY, Settings, add_turns

_TEXTS = [field.name for field in TAGS if field.name != "jobs"]
_NO_TAGS = pa.schema([field.arrow for field in TAGS]).empty_table()


class Snapshot(NamedTuple):
    """Copies of some sessions. `tags` has a column for each of TAGS."""

    tallies: NDArray[Any]
    tags: pa.Table


class Clients:
    """A slot for each client of each service. It outlives a session, to remember the client's rhythm."""

    def __init__(self) -> None:
        self._keys: Keys = np.zeros(0, np.uint64)
        # These two have room for more.
        self._tallies: NDArray[Any] = np.zeros(0, TALLY)
        self._latest: NDArray[Any] = np.zeros(0, LATEST)
        self._workloads = pa.array([], pa.string())
        """As of each session's last milestone."""
        self._texts = _NO_TAGS.select(_TEXTS)
        # A node may run hundreds of pods, so its clients share one list.
        self._job_lists, self._jobs = _NO_TAGS["jobs"].combine_chunks(), np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self._keys)

    def add(
        self,
        keys: Keys,
        turns: NDArray[Any],
        tags: pa.Table,
        settings: Settings,
        judge: Callable[[Snapshot], pa.Array],
    ) -> tuple[list[Snapshot], pa.Array]:
        """Add requests in order. Returns the sessions that ended because one came after a long pause, and
        each request's workload: what `judge` made of its session at the last milestone.
        """
        known, (examples, inverse) = len(self), distinct(keys)
        touched = self._find(keys[examples])
        turns["slot"] = touched[inverse]
        self._append_tags(tags)
        copies, owners = np.empty((2, len(turns)), TALLY), np.empty((2, len(turns)), np.int64)
        blank = np.zeros(1, TALLY)
        ended = add_turns(
            self._tallies, self._latest, turns, settings, blank, copies[0], owners[0], copies[1], owners[1]
        )
        reached = int(turns["milestone"].max()) + 1

        def rows(newer: Ints, slots: Ints) -> Ints:
            """This call's tags and workloads come after those of the known slots."""
            return np.where(newer == NO_ROW, slots, known + newer)

        def snapshot(tallies: NDArray[Any], slots: Ints) -> Snapshot:
            return Snapshot(tallies, self._tags(rows(tallies["source"], slots[: len(tallies)])))

        paused = [snapshot(copies[0].take(np.arange(ended)), owners[0])] if ended else []
        judged = [judge(snapshot(copies[1, :reached], owners[1]))] if reached else []
        workloads = pa.concat_arrays([self._workloads, *judged])
        sources, milestones = np.tile(np.arange(len(self)), (2, 1))
        for name, own in (("source", sources), ("milestone", milestones)):
            own[touched] = rows(self._tallies[name][touched], touched)
            self._tallies[name][touched] = NO_ROW
        self._workloads = workloads.take(milestones)
        self._keep_tags(sources)
        return paused, workloads.take(rows(turns["milestone"], turns["slot"]))

    def expire(self, now_ns: int) -> list[Snapshot]:
        """Close the sessions whose time ran out before now."""
        result = self._copy(slots := np.flatnonzero(self._tallies["deadline"][: len(self)] < now_ns))
        self._tallies["deadline"][slots] = self._tallies["due"][slots] = END
        return result

    def refresh(self, now_ns: int) -> list[Snapshot]:
        """The open sessions that are due for a provisional row."""
        slots = np.flatnonzero(self._tallies["due"][: len(self)] < now_ns)
        self._tallies["due"][slots] = END
        return self._copy(slots)

    def evict(self, keep: int, now_ns: int) -> list[Snapshot]:
        """Forget the longest silent clients beyond `keep`, and return their open sessions."""
        gone, kept = np.split(order_by(self._tallies["last_time"][: len(self)], self._keys), [-keep])
        slots = gone[self._tallies["deadline"][gone] != END]
        self._tallies["deadline"][slots], self._tallies["evicted"][slots] = now_ns, True
        result, rows = self._copy(slots), np.arange(keep)
        rows[holes := gone[gone < keep]] = moved = kept[kept >= keep]
        for array in (self._tallies, self._latest):
            array.put(holes, array.take(moved))
        self._keys, self._workloads = self._keys[rows], self._workloads.take(rows)
        self._keep_tags(rows)
        return result

    def save(self) -> pa.Table:
        tags = self._tags(np.arange(len(self)))
        columns = dict(zip(tags.column_names, tags.columns, strict=True))
        for name, values in self._totals().items():
            column = pa.array(values.flatten())
            columns[name] = (
                pa.FixedSizeListArray.from_arrays(column, values.shape[1]) if values.ndim > 1 else column
            )
        return pa.table(columns | {"key": self._keys, "workload": self._workloads})

    def restore(self, table: pa.Table) -> None:
        """A total that the saved table lacks starts from zero."""
        self._find(table["key"].to_numpy())
        for name, target in self._totals().items():
            if has_column(table, name):
                column = table[name].combine_chunks()
                target[:] = (column.flatten() if target.ndim > 1 else column).to_numpy().reshape(target.shape)
        self._tallies["source"] = self._tallies["milestone"] = NO_ROW
        self._append_tags(table)
        self._keep_tags(np.arange(len(table)))
        known = has_column(table, "workload")
        self._workloads = table["workload"].combine_chunks() if known else pa.repeat(UNKNOWN, len(table))

    def _totals(self) -> dict[str, NDArray[Any]]:
        arrays = self._tallies[: len(self)], self._latest[: len(self)]
        return {f"tally.{name}": array[name] for array in arrays for name in array.dtype.names or ()}

    def _find(self, keys: Keys) -> Ints:
        """The slot of each distinct key. New ones get the next, in which no session is open."""
        known, slots = len(self), np.full(len(keys), NO_ROW)
        places = pc.index_in(pa.array(self._keys), pa.array(keys))
        slots[places.drop_null().to_numpy()] = pc.indices_nonzero(places.is_valid())
        self._keys = np.concatenate([self._keys, keys[new := slots == NO_ROW]])
        slots[new] = np.arange(known, len(self))
        for array in (self._tallies, self._latest):
            if len(array) < len(self):
                # In place, since a copy would double the memory for a moment. No view outlives a call.
                array.resize(len(self) * 9 // 8, refcheck=False)
            array[known : len(self)].view(np.uint8).fill(0)
        self._tallies["deadline"][known : len(self)] = END
        return slots

    def _copy(self, slots: Ints) -> list[Snapshot]:
        return [Snapshot(self._tallies.take(slots), self._tags(slots))] if len(slots) else []

    def _tags(self, rows: Ints) -> pa.Table:
        return self._texts.take(rows).append_column("jobs", self._job_lists.take(self._jobs[rows]))

    def _append_tags(self, table: pa.Table) -> None:
        columns = [pa.concat_arrays(self._texts[name].chunks + table[name].chunks) for name in _TEXTS]
        self._texts = pa.table(columns, _TEXTS)
        self._jobs = np.concatenate([self._jobs, len(self._job_lists) + np.arange(len(table))])
        self._job_lists = pa.concat_arrays([self._job_lists, *table["jobs"].chunks])

    def _keep_tags(self, rows: Ints) -> None:
        self._texts = self._texts.take(rows)
        examples, numbers = distinct(hash_text(pc.binary_join(self._job_lists, "\0")))
        used = np.bincount(jobs := numbers[self._jobs[rows]], minlength=len(examples)) > 0
        self._jobs, self._job_lists = (used.cumsum() - 1)[jobs], self._job_lists.take(examples[used])
