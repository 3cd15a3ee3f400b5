"""Who had an address at a given time, from discovery's `endpoints` rows."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.records.discovery import ENDPOINTS
from hoplens_streams.columns import NO_TIME, equals, integers, with_columns
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.stage import State

MAX_ROWS = 500_000
"""Beyond it, replaced rows are dropped first, then those of pods that serve no inference."""
HISTORY_NS = 3600 * SECOND
"""How far behind the watermark a look-up is still answered."""
LINGER_NS = 300 * SECOND
"""A pod that has ended still names its address for this long, unless another takes it. Gateways go on
calling it for a while."""

_HOLDER = tuple(name for name in ENDPOINTS.arrow.names if name not in ("time", "expires"))
_ANSWER = tuple(name for name in _HOLDER if name not in ("start", "end", "address", "port"))
_TIDY_EVERY_NS = 60 * SECOND

Keys = NDArray[np.uint64]
Ints = NDArray[np.int64]


class _Index(NamedTuple):
    """Row numbers, by key and then by time."""

    keys: Keys
    rows: Ints


class Discovery:
    """A part of a stage that lists ENDPOINTS under `broadcast`.

    An answer uses only rows up to the time that is asked for. So it does not depend on the batches, as long
    as that time is not after the watermark: ask for `min(start, time)` of a row that is complete.

    Answers are tables with a row for each question, and these columns of ENDPOINTS: name, role, state, node,
    namespace, workload, service, version, model, gpu_kind, gpus. `state` is `gone` for a pod that has ended.
    All are NULL where nobody is known.
    """

    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._fed: list[pa.Table] = []
        self._tidied_ns = 0
        self._index(ENDPOINTS.empty())

    def __bool__(self) -> bool:
        """Whether it knows of anyone. Callers can skip the look-ups otherwise."""
        return bool(self._fed or len(self._rows))

    def feed(self, endpoints: pa.Table) -> None:
        self._fed.append(endpoints)

    def at(self, addresses: pa.Array | pa.ChunkedArray, ports: Ints, times: Ints) -> pa.Table:
        """Who had each endpoint. For a client, pass port 0."""
        self._absorb()
        hashes = hash_text(addresses)
        on_port = self._find(self._by_endpoint, mix(hashes, ports), times)
        whole = self._find(self._by_endpoint, mix(hashes, np.zeros_like(ports)), times)
        # A port's row outlives its pod, and must not hide a later owner of the whole address.
        superseded = (self._end[on_port] <= times) & (self._start[whole] > self._start[on_port])
        return self._answer(np.where((on_port < 0) | superseded, whole, on_port), times)

    def named(self, names: pa.Array | pa.ChunkedArray, times: Ints) -> pa.Table:
        """The same for pods by `namespace/name`, and for nodes by their names."""
        self._absorb()
        return self._answer(self._find(self._by_name, hash_text(names), times), times)

    def advance(self, watermark_ns: int) -> None:
        if watermark_ns == END:
            self.restore({})
        elif self and abs(watermark_ns - self._tidied_ns) >= _TIDY_EVERY_NS:
            self._tidied_ns = watermark_ns
            self._absorb()
            self._tidy(watermark_ns)

    def save(self) -> State:
        self._absorb()
        return {"discovery": self._rows} if len(self._rows) else {}

    def restore(self, state: State) -> None:
        self._fed, self._tidied_ns = [], 0
        self._index(ENDPOINTS.conform(state.get("discovery", ENDPOINTS.empty())))

    def _find(self, index: _Index, keys: Keys, times: Ints) -> Ints:
        """The row of each key that was in force, or -1."""
        first, at = np.searchsorted(index.keys, keys), np.searchsorted(index.keys, keys, "right") - 1
        rows = np.append(index.rows, -1)
        while (ahead := (at >= first) & (self._time[rows[at]] > times)).any():
            at -= ahead
        found = rows[at]
        return np.where((at >= first) & (times < self._until[found]), found, -1)

    def _answer(self, rows: Ints, times: Ints) -> pa.Table:
        answer = self._rows.select(_ANSWER).take(pa.array(rows, mask=rows < 0))
        gone = self._end[rows] <= times
        return with_columns(answer, state=pc.if_else(gone, "gone", answer["state"])) if gone.any() else answer

    def _absorb(self) -> None:
        if self._fed:
            fed, self._fed = self._fed, []
            self._index(pa.concat_tables([self._rows, *fed]))
            if len(self._rows) > MAX_ROWS:
                self._evict()

    def _index(self, rows: pa.Table) -> None:
        """The arrays of times have one more entry, which row -1 finds."""
        self._rows = rows = rows.combine_chunks()
        time, start, end, expires = (
            np.append(integers(rows, name), NO_TIME) for name in ("time", "start", "end", "expires")
        )
        self._time, self._start, self._end = time, start, np.where(end == NO_TIME, END, end)
        lingers = np.minimum(self._end, END - LINGER_NS) + LINGER_NS
        self._until = np.minimum(lingers, np.where(expires == NO_TIME, END, expires))
        names, ports = hash_text(rows["name"]), integers(rows, "port")
        self._by_endpoint = self._sorted(mix(hash_text(rows["address"]), ports), np.arange(len(rows)), names)
        # A Service may share its name with a pod.
        self._by_name = self._sorted(names, np.flatnonzero(~equals(rows, "role", "service")), -ports)

    def _sorted(self, keys: Keys, rows: Ints, ties: Keys | Ints) -> _Index:
        """Of rows of one moment, one that goes on wins over one that ends."""
        columns = (ties, self._start, self._end, self._time, keys)
        order = rows[np.lexsort([column[rows] for column in columns])]
        return _Index(keys[order], order)

    def _replaced(self) -> Ints:
        """When the next row of its endpoint takes over, for each row in the order of `_by_endpoint`."""
        keys, rows = self._by_endpoint
        return np.append(np.where(keys[1:] == keys[:-1], self._time[rows[1:]], END), END)[: len(rows)]

    def _tidy(self, watermark_ns: int) -> None:
        """Merge each repeat into the row that it repeats, and drop what nobody can ask for."""
        order = self._by_endpoint.rows
        if not len(order):
            return
        rows, time, until = self._rows.take(order), self._time[order], self._until[order]
        holder = mix(*(hash_text(rows[name]) if _is_text(name) else integers(rows, name) for name in _HOLDER))
        repeats = np.zeros(len(rows), bool)
        repeats[1:] = (holder[1:] == holder[:-1]) & (time[1:] <= until[:-1]) & (time[1:] < watermark_ns)
        firsts = np.flatnonzero(~repeats)
        lasts = np.append(firsts[1:], len(rows)) - 1
        needed = np.minimum(self._replaced(), until)[lasts] > watermark_ns - HISTORY_NS
        merged = rows.take(lasts[needed])
        self._index(with_columns(merged, time=rows["time"].take(firsts[needed])))

    def _evict(self) -> None:
        order = self._by_endpoint.rows
        matters = ~equals(self._rows, "role", "other")[order]
        worth = np.lexsort((self._time[order], matters, self._replaced() == END))
        self._counters["endpoints_evicted"] += len(order) - MAX_ROWS
        self._index(self._rows.take(order[worth[-MAX_ROWS:]]))


def _is_text(name: str) -> bool:
    return bool(ENDPOINTS.arrow.field(name).type == pa.string())
