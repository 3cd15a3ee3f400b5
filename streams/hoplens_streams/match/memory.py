"""What the stages learn of endpoints and addresses, as records that compiled code updates."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.jit import kernel
from hoplens_schemas.structs import Struct
from hoplens_streams.columns import has_column, joined
from hoplens_streams.hashing import hash_text
from hoplens_streams.stage import State

MAX_RECORDS = 500_000
MEMORY_NS: Final = 6 * 3600 * SECOND
"""A record that was not used for this long starts afresh."""
_TIDY_EVERY_NS = 60 * SECOND
_SETTLED: Final = 64

Records = NDArray[np.void]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Learned(Struct):
    key: int
    seen: int
    """When it was last used."""


class Only(Struct):
    """Tells whether a name is always the same. Names are hashes, and 0 is none."""

    name: int
    streak: int
    changed: bool


@kernel
def note_name(only: Only, name: int) -> None:
    if name != 0 and name != only.name:
        only.name, only.streak, only.changed = name, 0, only.name != 0
    only.streak += name != 0


@kernel
def only_name(only: Only) -> int:
    return 0 if only.changed and only.streak < _SETTLED else only.name


@kernel
def use_record(records: Any, place: int, now: int) -> None:
    """So that it makes no difference whether `forget` has come to a stale record yet."""
    if now - records[place].seen > MEMORY_NS:
        key = records[place].key
        records[place] = records[len(records) - 1]
        records[place].key = key
    records[place].seen = now


class Memory:
    """Records in the order of their keys. The last one stays blank."""

    records: Records
    _tidy_ns: int

    def __init__(self, name: str, kind: type[Learned], counters: Counter[str]) -> None:
        self._name, self._counters = name, counters
        self._blank = np.zeros(1, kind.dtype)
        self._blank["key"] = self._blank["seen"] = END
        self.restore({})

    def places(self, *keys: Ints) -> list[Ints]:
        """Where the records with these keys are, until the next call. New ones are blank."""
        wanted, known = np.concatenate(keys), np.ascontiguousarray(self.records["key"])
        new = np.unique(wanted[known[np.searchsorted(known, wanted)] != wanted])
        if len(new):
            fresh: Records = np.zeros(len(new), self.records.dtype)
            fresh["key"] = new
            known = np.concatenate([known, new])
            order = np.argsort(known, kind="stable")
            self.records, known = joined(self.records, fresh).take(order), known[order]
        return [np.searchsorted(known, some) for some in keys]

    def forget(self, watermark_ns: int) -> bool:
        """Drop what is stale, now and then. Returns whether it looked."""
        if watermark_ns < self._tidy_ns and len(self.records) <= MAX_RECORDS:
            return False
        self._tidy_ns = 0 if watermark_ns == END else watermark_ns + _TIDY_EVERY_NS
        seen = self.records["seen"]
        keep = np.flatnonzero(seen >= (END if watermark_ns == END else watermark_ns - MEMORY_NS))
        if len(keep) > MAX_RECORDS:
            newer = np.sort(keep[np.argsort(seen[keep], kind="stable")[-MAX_RECORDS // 2 :]])
            self._counters["endpoints_forgotten"] += len(keep) - len(newer)
            keep = newer
        self.records = self.records.take(keep)
        return True

    def save(self) -> dict[str, pa.Table]:
        return {self._name: as_table(self.records[:-1])}

    def restore(self, state: State) -> None:
        self._tidy_ns = 0
        self.records = joined(from_table(state.get(self._name), self._blank.dtype), self._blank)


class Names:
    """The texts behind the hashes that records hold."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}

    def hashes(self, column: pa.ChunkedArray) -> Ints:
        """0 for NULL."""
        coded = column.combine_chunks().dictionary_encode()
        hashes = hash_text(coded.dictionary).view(np.int64)
        self._texts.update(zip(hashes.tolist(), coded.dictionary.to_pylist(), strict=True))
        found: Ints = np.append(hashes, 0)[coded.indices.fill_null(-1).to_numpy()]
        return found

    def texts(self, hashes: Ints) -> pa.Array:
        distinct, places = np.unique(hashes, return_inverse=True)
        return pa.array(map(self._texts.get, distinct.tolist()), pa.string()).take(places)

    def keep(self, *hashes: Ints) -> None:
        used = set(np.unique(np.concatenate(hashes)).tolist())
        self._texts = {key: text for key, text in self._texts.items() if key in used}

    def save(self) -> dict[str, pa.Table]:
        return {"names": pa.table({"text": pa.array(sorted(self._texts.values()), pa.string())})}

    def restore(self, state: State) -> None:
        self._texts = {}
        if "names" in state:
            self.hashes(state["names"]["text"])


def is_known(column: pa.ChunkedArray) -> Flags:
    known: Flags = column.is_valid().to_numpy(zero_copy_only=False)
    return known


def as_table(records: Records) -> pa.Table:
    """A column for each number in a record, so that a later release can add fields."""
    return pa.table({name: values.copy() for name, values in _columns(records, "")})


def from_table(table: pa.Table | None, kind: np.dtype[Any]) -> Records:
    records = np.zeros(0 if table is None else len(table), kind)
    for name, values in _columns(records, ""):
        if table is not None and has_column(table, name):
            values[:] = table[name].to_numpy()
    return records


def _columns(values: NDArray[Any], name: str) -> Iterator[tuple[str, NDArray[Any]]]:
    if values.ndim > 1:
        for place in range(values.shape[1]):
            yield from _columns(values[:, place], f"{name}.{place}")
    elif values.dtype.names:
        for field in values.dtype.names:
            yield from _columns(values[field], f"{name}.{field}" if name else field)
    else:
        yield name, values
