"""How far two taps' clocks are apart, by the requests at the beginning of each."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.record import Report
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.records.storage_ops import STORAGE_EXCHANGES
from hoplens_streams.columns import integers
from hoplens_streams.directory import flow_hash
from hoplens_streams.hashing import mix

# A proxy passes each chunk on at once, so a stream lasts as long on both sides of it.
_LEAST_STREAM_NS, _SAME_LENGTH_NS = 50 * MILLISECOND, 5 * MILLISECOND
_SAME_LAG_NS = 10 * MILLISECOND
_LEAST_VOTES, _MOST_STREAMS = 5, 500

Times = NDArray[np.int64]


class Opening(NamedTuple):
    """The requests and storage operations that a tap shows first."""

    keys: NDArray[np.uint64]
    starts: Times
    stream_lengths: Times
    stream_ends: Times
    servers: set[tuple[str, int]]

    @classmethod
    def of(cls, first: Report, still_open: pa.Table) -> Self:
        ended = [batch.table for batch in first.batches if batch.record in (EXCHANGES, STORAGE_EXCHANGES)]
        tables = [*ended, still_open]
        requests = pa.concat_tables(
            [EXCHANGES.empty(), *(b.table for b in first.batches if b.record is EXCHANGES)]
        )
        ends = integers(requests, "last_content")
        lengths = ends - integers(requests, "first_content")
        streams = np.flatnonzero(lengths > _LEAST_STREAM_NS)[:_MOST_STREAMS]
        return cls(
            np.concatenate([mix(flow_hash(table), integers(table, "seq")) for table in tables]),
            np.concatenate([integers(table, "start") for table in tables]),
            lengths[streams],
            ends[streams],
            {server for table in tables for server in servers_of(table)},
        )

    def lags_behind(self, other: "Opening") -> Times:
        """For each request that both taps show, this tap's time less the other's."""
        _, here, there = np.intersect1d(self.keys, other.keys, return_indices=True)
        return self.starts[here] - other.starts[there] if len(here) else self._lags_across_proxy(other)

    def _lags_across_proxy(self, other: "Opening") -> Times:
        """Two streams of equal length vote for the lag between them. Chance matches scatter their votes."""
        alike = abs(self.stream_lengths[:, None] - other.stream_lengths) < _SAME_LENGTH_NS
        lags = np.sort((self.stream_ends[:, None] - other.stream_ends)[alike])
        votes = np.searchsorted(lags, lags + _SAME_LAG_NS) - np.arange(len(lags))
        if votes.max(initial=0) < max(_LEAST_VOTES, min(alike.shape) / 2):
            return lags[:0]
        best = votes.argmax()
        rival = votes[abs(lags - lags[best]) > SECOND].max(initial=0)
        return lags[best : best + votes[best]] if 2 * votes[best] > 3 * rival else lags[:0]


def servers_of(table: pa.Table) -> set[tuple[str, int]]:
    distinct = table.group_by(["server_ip", "server_port"]).aggregate([])
    return set(zip(distinct["server_ip"].to_pylist(), distinct["server_port"].to_pylist(), strict=True))
