"""The offset between two taps that share no traffic: one sees requests, the other the reads they cause.

Every read is set against every arrival near it. At the true offset, plus the short time that a server takes
to start its fetch, those differences pile up.
"""

from bisect import bisect_left

import numpy as np

from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_streams.enrich.history import START, TIME, History, Ints, Keys, Spans
from hoplens_streams.hashing import mix
from hoplens_streams.runs import distinct

_LOOK_BACK_NS = 60 * SECOND
_MOST_ARRIVALS = 32
_MOST_READS = 512
_PILE_NS = 10 * MILLISECOND
_LEAST_PILE = 4
# A lag of up to this is the network's and the server's own, and is left as it is.
_PLAUSIBLE_LAG_NS = 100 * MILLISECOND
_SHARED_NS = (30 * SECOND, 4 * SECOND)
"""Requests in one such stretch share a judgement, if the node was busy enough to give it all its arrivals."""
_REMEMBERED = 16_384


class Alignment:
    def __init__(self, reads: History, arrivals: History, skew_ns: int) -> None:
        self._reads, self._arrivals, self._skew_ns = reads, arrivals, skew_ns
        self._judged: dict[int, int] = {}
        """It only saves time, and is not part of the state."""
        self._judged_until = 0

    def note(self, times: Ints) -> None:
        """Take the times of rows that were added. A late one may change what was judged."""
        if times.min(initial=END) <= self._judged_until:
            self._judged = {}

    def offsets(self, sources: Keys, places: Keys, arrived: Ints, due: Ints) -> Ints:
        """How far the clock of each source's reads is ahead of its place's, or 0 without clear evidence."""
        around, until, alone = arrived.copy(), due.copy(), np.arange(len(due))
        for width in _SHARED_NS:
            begin = arrived[alone] // width * width
            known = np.minimum(begin + self._skew_ns + SECOND, due[alone])
            last = np.minimum(begin + width, known)
            busy = self._arrivals.count(places[alone], begin - width, last, _MOST_ARRIVALS) == _MOST_ARRIVALS
            around[alone[busy]], until[alone[busy]], alone = begin[busy], known[busy], alone[~busy]
        keys = mix(sources, places, around, until)
        firsts, inverse = distinct(keys)
        asked = keys[firsts].tolist()
        if len(self._judged) > _REMEMBERED:
            self._judged = {}
        self._judged_until = int(until.max(initial=self._judged_until))
        new = firsts[[key not in self._judged for key in asked]]
        found = self._judge(sources[new], places[new], around[new], until[new]) if len(new) else []
        self._judged.update(zip(keys[new].tolist(), found, strict=True))
        offsets: Ints = np.array([self._judged[key] for key in asked], np.int64)[inverse]
        return offsets

    def _judge(self, sources: Keys, places: Keys, around: Ints, until: Ints) -> list[int]:
        among, of = self._arrivals.spans(places), self._reads.spans(sources)
        low, here, high = (self._arrivals.search(among, at) for at in (around - _LOOK_BACK_NS, around, until))
        among = Spans(
            np.maximum(low, here - _MOST_ARRIVALS // 2), np.minimum(high, here + _MOST_ARRIVALS // 2)
        )
        offsets = []
        for first, end, reads_first, reads_end, due in np.column_stack([*among, *of, until]).tolist():
            near = self._arrivals.rows[first:end]
            starts = near[near[:, TIME] <= due, START]
            offsets.append(_offset(self._reads.rows[reads_first:reads_end], starts, due, self._skew_ns))
        return offsets


def _offset(reads: Ints, near: Ints, due: int, skew_ns: int) -> int:
    if len(near) < _LEAST_PILE:
        return 0
    low, high = (bisect_left(reads[:, START], at) for at in (near[0] - skew_ns, near[-1] + skew_ns))
    starts = reads[low:high, START][reads[low:high, TIME] <= due]
    if not _LEAST_PILE <= len(starts) <= _MOST_READS:
        return 0
    lags = np.sort((starts[:, None] - near[None, :]).ravel())
    lags = lags[np.abs(lags) <= skew_ns]
    if not len(lags):
        return 0
    piles = np.searchsorted(lags, lags + _PILE_NS) - np.arange(len(lags))
    best = int(np.argmax(piles))
    rivals = piles[np.abs(lags - lags[best]) > _PLAUSIBLE_LAG_NS]
    clear = piles[best] >= max(_LEAST_PILE, len(near) // 2, 1.5 * rivals.max(initial=0))
    if not clear or 0 <= lags[best] <= _PLAUSIBLE_LAG_NS:
        return 0
    return int(lags[best]) - MILLISECOND
