"""The bounded table of clients and their open sessions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END
from hoplens_schemas.records.sessions import TAGS, UNKNOWN
from hoplens_streams.columns import has_column
from hoplens_streams.sessions.tally import TALLY, Settings, add_turns

_TAG_SCHEMA = pa.schema([field.arrow for field in TAGS])
_FIRST_CAPACITY = 256
_NO_ROW = -1


@dataclass(frozen=True)
class Snapshot:
    """Copies of some sessions. `tags` holds Python objects, a column for each of TAGS."""

    tallies: NDArray[Any]
    tags: NDArray[np.object_]

    def tag_table(self) -> pa.Table:
        columns = [pa.array(self.tags[:, i].tolist(), field.type.arrow) for i, field in enumerate(TAGS)]
        return pa.Table.from_arrays(columns, schema=_TAG_SCHEMA)


class Clients:
    """A slot for each client of each service. It outlives a session, to remember the client's rhythm."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}
        self._free: list[int] = []
        self._keys = np.zeros(0, np.uint64)
        self._tallies: NDArray[Any] = np.zeros(0, TALLY)
        self._tags = np.empty((0, len(TAGS)), object)
        self._workloads = np.empty(0, object)
        """As of each session's last milestone."""
        # Copies of two fields, since they are scanned at every step and a tally spans many cache lines.
        self._deadlines = np.zeros(0, np.int64)
        self._dues = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self._slots)

    def add(
        self,
        keys: NDArray[np.uint64],
        turns: NDArray[Any],
        tags: pa.Table,
        settings: Settings,
        judge: Callable[[Snapshot], pa.Array],
    ) -> tuple[Snapshot, pa.Array]:
        """Add requests in order. Returns the sessions that ended because one came after a long pause, and
        each request's workload: what `judge` made of its session at the last milestone.
        """
        distinct, inverse = np.unique(keys, return_inverse=True)
        slots = self._find(distinct)
        turns["slot"] = slots[inverse]
        self._tallies["source"][slots] = self._tallies["milestone"][slots] = _NO_ROW
        copies, owners = np.empty((2, len(turns)), TALLY), np.empty((2, len(turns)), np.int64)
        count = add_turns(
            self._tallies, turns, settings, np.zeros(1, TALLY), copies[0], owners[0], copies[1], owners[1]
        )
        counts = count, int(turns["milestone"].max()) + 1
        ended, reached = (
            Snapshot(copies[i].take(np.arange(n)), self._tags[owners[i, :n]]) for i, n in enumerate(counts)
        )
        for result in (ended, reached):
            _retag(result.tags, np.arange(len(result.tags)), result.tallies["source"], tags)
        _retag(self._tags, slots, self._tallies["source"][slots], tags)
        self._deadlines[slots], self._dues[slots] = (
            self._tallies["deadline"][slots],
            self._tallies["due"][slots],
        )
        workloads = self._workloads[turns["slot"]]
        if len(reached.tallies):
            judged, latest = _objects(judge(reached)), self._tallies["milestone"][slots]
            workloads = np.where(turns["milestone"] == _NO_ROW, workloads, judged[turns["milestone"]])
            self._workloads[slots] = np.where(latest == _NO_ROW, self._workloads[slots], judged[latest])
        # It points into this call's copies, and must not make the saved state depend on the batches.
        self._tallies["milestone"][slots] = _NO_ROW
        return ended, pa.array(workloads, pa.string())

    def expire(self, now_ns: int) -> Snapshot:
        """Close the sessions whose time ran out before now."""
        slots = np.flatnonzero(self._deadlines < now_ns)
        result = self._copy(slots)
        self._rest(slots)
        return result

    def refresh(self, now_ns: int) -> Snapshot:
        """The open sessions that are due for a provisional row."""
        slots = np.flatnonzero(self._dues < now_ns)
        self._tallies["due"][slots] = self._dues[slots] = END
        return self._copy(slots)

    def evict(self, keep: int, now_ns: int) -> Snapshot:
        """Forget the longest silent clients beyond `keep`, and return their open sessions."""
        used = self._used()
        order = np.lexsort((self._keys[used], self._tallies["last_time"][used]))
        slots = used[order[: max(len(used) - keep, 0)]]
        result = self._copy(slots[self._deadlines[slots] != END])
        result.tallies["deadline"], result.tallies["evicted"] = now_ns, True
        for key in self._keys[slots].tolist():
            del self._slots[key]
        self._blank(slots)
        return result

    def save(self) -> pa.Table:
        used = self._used()
        table = (
            Snapshot(self._tallies[:0], self._tags[used]).tag_table().append_column("key", [self._keys[used]])
        )
        table = table.append_column("workload", pa.array(self._workloads[used], pa.string()))
        for name in TALLY.names or ():
            values = self._tallies[name][used]
            column = pa.array(values.ravel())
            if values.ndim > 1:
                column = pa.FixedSizeListArray.from_arrays(column, values.shape[1])
            table = table.append_column(f"tally.{name}", column)
        return table

    @classmethod
    def restore(cls, table: pa.Table) -> "Clients":
        """A total that the saved table lacks starts from zero."""
        clients = cls()
        slots = clients._find(table["key"].to_numpy())
        for name in TALLY.names or ():
            if has_column(table, f"tally.{name}"):
                column, target = table[f"tally.{name}"].combine_chunks(), clients._tallies[name]
                values = column.flatten() if target.ndim > 1 else column
                target[slots] = values.to_numpy().reshape(len(slots), *target.shape[1:])
        _retag(clients._tags, slots, np.arange(len(slots)), table)
        if has_column(table, "workload"):
            clients._workloads[slots] = _objects(table["workload"])
        clients._deadlines, clients._dues = (
            clients._tallies["deadline"].copy(),
            clients._tallies["due"].copy(),
        )
        return clients

    def _used(self) -> NDArray[np.int64]:
        return np.fromiter(self._slots.values(), np.int64, len(self._slots))

    def _copy(self, slots: NDArray[np.int64]) -> Snapshot:
        return Snapshot(self._tallies.take(slots), self._tags[slots])

    def _rest(self, slots: NDArray[np.int64]) -> None:
        self._tallies["deadline"][slots] = self._tallies["due"][slots] = END
        self._deadlines[slots] = self._dues[slots] = END

    def _blank(self, slots: NDArray[np.int64]) -> None:
        self._tallies.view(np.uint8).reshape(-1, TALLY.itemsize)[slots] = 0
        self._tags[slots], self._workloads[slots] = None, UNKNOWN
        self._rest(slots)
        self._free += slots.tolist()

    def _find(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        slots = np.array([self._slots.get(key, _NO_ROW) for key in keys.tolist()], np.int64)
        new = np.flatnonzero(slots == _NO_ROW)
        if len(new) > len(self._free):
            self._grow(max(len(new) - len(self._free), len(self._keys) // 4, _FIRST_CAPACITY))
        if len(new):
            slots[new] = self._free[-len(new) :]
            del self._free[-len(new) :]
            self._keys[slots[new]] = keys[new]
            self._slots.update(zip(keys[new].tolist(), slots[new].tolist(), strict=True))
        return slots

    def _grow(self, more: int) -> None:
        size = len(self._keys)
        for array in (self._keys, self._tallies, self._tags, self._workloads, self._deadlines, self._dues):
            # In place, since a copy would double the memory for a moment. No view outlives a call.
            array.resize((size + more, *array.shape[1:]), refcheck=False)
        self._blank(np.arange(size, size + more))


def _objects(column: pa.Array | pa.ChunkedArray) -> NDArray[np.object_]:
    """Texts, with one Python object for each distinct one."""
    encoded = (column if isinstance(column, pa.Array) else column.combine_chunks()).dictionary_encode(
        "encode"
    )
    texts: NDArray[np.object_] = encoded.dictionary.to_numpy(zero_copy_only=False)[encoded.indices.to_numpy()]
    return texts


def _retag(
    target: NDArray[np.object_], places: NDArray[np.int64], rows: NDArray[np.int64], tags: pa.Table
) -> None:
    changed = rows != _NO_ROW
    if not changed.any():
        return
    taken = tags.select(_TAG_SCHEMA.names).take(rows[changed])
    for index, column in enumerate(taken.columns):
        if not pa.types.is_list(column.type):
            target[places[changed], index] = _objects(column)
            continue
        # A node may run hundreds of pods, so its clients share one list.
        seen: dict[tuple[str, ...], tuple[str, ...]] = {}
        lists = (seen.setdefault(names, names) for names in map(tuple, column.to_pylist()))
        target[places[changed], index] = np.fromiter(lists, object, len(column))
