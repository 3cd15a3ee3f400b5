"""Recent rows of each node and tap, in order of their start."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams.hashing import hash_text, mix

MAX_ROWS = 4_000_000

Place = tuple[str, str]
"""A node and a tap."""


def by_place(nodes: pa.ChunkedArray, taps: pa.ChunkedArray) -> Iterator[tuple[Place, NDArray[np.intp]]]:
    """The rows of each node and tap."""
    keys = mix(hash_text(nodes), hash_text(taps))
    order = np.argsort(keys, kind="stable")
    _, firsts = np.unique(keys[order], return_index=True)
    places = zip(nodes.take(order[firsts]).to_pylist(), taps.take(order[firsts]).to_pylist(), strict=True)
    return zip(places, np.split(order, firsts[1:]), strict=False)


class History:
    """Integer columns, `start` and `time` among them."""

    def __init__(self, names: tuple[str, ...], counters: Counter[str]) -> None:
        self._dtype = np.dtype([(name, np.int64) for name in names])
        self._names = names
        self._counters = counters
        self._nodes: dict[str, dict[str, NDArray[np.void]]] = {}

    def add(
        self, nodes: pa.ChunkedArray, taps: pa.ChunkedArray, columns: Mapping[str, NDArray[np.integer]]
    ) -> None:
        rows = np.zeros(len(nodes), self._dtype)
        for name in self._names:
            rows[name] = columns[name]
        for (node, tap), chosen in by_place(nodes, taps):
            merged = np.concatenate([self.at(node, tap), rows[chosen]])
            self._nodes.setdefault(node, {})[tap] = merged[np.argsort(merged["start"], kind="stable")]

    def at(self, node: str, tap: str) -> NDArray[np.void]:
        return self._nodes.get(node, {}).get(tap, np.zeros(0, self._dtype))

    def taps(self, node: str) -> list[str]:
        return sorted(self._nodes.get(node, ()))

    def forget(self, before_ns: int) -> None:
        """Drop the rows reported before this time, and the older half of all if there are too many."""
        times = [rows["time"] for taps in self._nodes.values() for rows in taps.values()]
        if sum(map(len, times)) > MAX_ROWS:
            every = np.concatenate(times)
            cut = max(before_ns, int(np.median(every)) + 1)
            self._counters["history_dropped"] += int(((every >= before_ns) & (every < cut)).sum())
            before_ns = cut
        kept = {
            node: {
                tap: recent for tap, rows in taps.items() if len(recent := rows[rows["time"] >= before_ns])
            }
            for node, taps in self._nodes.items()
        }
        self._nodes = {node: taps for node, taps in kept.items() if taps}

    def save(self) -> pa.Table:
        places = [(node, tap, rows) for node, taps in self._nodes.items() for tap, rows in taps.items()]
        rows = np.concatenate([np.zeros(0, self._dtype), *(rows for _, _, rows in places)])
        owner = np.repeat(np.arange(len(places)), [len(rows) for _, _, rows in places])
        nodes, taps = (pa.array([place[i] for place in places], pa.string()).take(owner) for i in (0, 1))
        return pa.table({"node": nodes, "tap": taps, **{name: rows[name].copy() for name in self._names}})

    def restore(self, table: pa.Table) -> None:
        self._nodes = {}
        self.add(table["node"], table["tap"], {name: table[name].to_numpy() for name in self._names})
