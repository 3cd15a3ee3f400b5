"""How much of a request's wait went to storage reads.

A request that is alone on its node gets every read that overlaps its wait. Where requests overlap, the
packets do not say whose a read is, so reads are shared out by this rule:

1. Requests that arrive within PROMPT_NS of each other get their first reads in order of arrival.
2. Any other read that begins before the next request arrives is the latest arrival's.
3. A read that follows one of a request's own on the same connection within CHAIN_NS is its own too.
4. A read already under way is another request's if one arrived in the EARLIER_NS before it began.

The rules follow each request's reads in order, so they are compiled: 0.6 µs a request, against 88 in Python.
"""

from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.jit import entry, kernel
from hoplens_streams.enrich.history import START, TIME, History, Spans, first_from

PROMPT_NS: Final = 100 * MILLISECOND
CHAIN_NS: Final = 2 * MILLISECOND
EARLIER_NS: Final = SECOND
READ_BACK_NS: Final = 60 * SECOND
"""With the count below, it bounds the search for reads that began before the request."""
_READS_BACK: Final = 64

READ_COLUMNS: Final = ("start", "time", "end", "bytes", "connection")
_END, _BYTES, _CONNECTION = 2, 3, 4

_QUESTION: Final = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("arrived", "wait_start", "wait_end", "due", "offset"),
            *("reads", "reads_end", "arrivals", "arrivals_end"),
            *("covered_until", "owned", "overlap_ns", "bytes", "shared"),
        )
    ]
)
"""A request, and its answer. Its times are on the reads' clock, which is `offset` ahead of the arrivals'."""


class Waits(NamedTuple):
    arrived: NDArray[np.int64]
    wait_start: NDArray[np.int64]
    wait_end: NDArray[np.int64]
    due: NDArray[np.int64]
    """Reads that were reported later do not count."""


class Shares(NamedTuple):
    overlap_ns: NDArray[np.int64]
    bytes: NDArray[np.int64]
    shared: NDArray[np.bool_]
    """Other requests were near enough for the rule to matter."""


def storage_shares(
    waits: Waits, offsets: NDArray[np.int64], reads: History, of: Spans, arrivals: History, among: Spans
) -> Shares:
    """Each request's share of its span of `reads`. Its span of `arrivals` may include its own."""
    asked = np.zeros(len(offsets), _QUESTION)
    for name in ("arrived", "wait_start", "wait_end"):
        asked[name] = getattr(waits, name) + offsets
    asked["due"], asked["offset"] = waits.due, offsets
    (asked["reads"], asked["reads_end"]), (asked["arrivals"], asked["arrivals_end"]) = of, among
    chains = np.empty((int((of.high - of.low).max(initial=0)), 2), np.int64)
    _answer_each(asked, reads.rows, arrivals.rows, chains)
    return Shares(asked["overlap_ns"], asked["bytes"], asked["shared"] != 0)


@kernel
def _arrival_from(ask: Any, arrivals: Any, time: Any) -> Any:
    return first_from(arrivals, ask.arrivals, ask.arrivals_end, time - ask.offset)


@kernel
def _any_arrival(ask: Any, arrivals: Any, low: Any, high: Any) -> Any:
    at = _arrival_from(ask, arrivals, low)
    return at < ask.arrivals_end and arrivals[at, START] + ask.offset <= high


@kernel
def _own(ask: Any, reads: Any, read: Any) -> Any:
    """Reads must be given in order."""
    begin, end = max(reads[read, START], ask.covered_until), min(reads[read, _END], ask.wait_end)
    if end > begin:
        ask.overlap_ns += end - begin
        ask.covered_until = end
    ask.bytes += reads[read, _BYTES] if reads[read, _END] > ask.wait_start else 0
    ask.owned += 1


@kernel
def _take_under_way(ask: Any, reads: Any, first: Any, arrivals: Any) -> Any:
    """Rule 4. Returns how many reads were under way."""
    oldest, known, under_way = first, 0, 0
    while (
        oldest > ask.reads and known < _READS_BACK and reads[oldest - 1, START] >= ask.arrived - READ_BACK_NS
    ):
        oldest -= 1
        known += reads[oldest, TIME] <= ask.due
    for read in range(oldest, first):
        if reads[read, _END] > ask.wait_start and reads[read, TIME] <= ask.due:
            under_way += 1
            if not _any_arrival(ask, arrivals, reads[read, START] - EARLIER_NS, reads[read, START]):
                _own(ask, reads, read)
    return under_way


@kernel
def _still_unserved(ask: Any, reads: Any, first: Any, arrivals: Any) -> Any:
    """How many of the requests just before this one have had no read yet."""
    ahead, end = (
        _arrival_from(ask, arrivals, ask.arrived - PROMPT_NS),
        _arrival_from(ask, arrivals, ask.arrived),
    )
    if ahead < end:
        for read in range(first_from(reads, ask.reads, first, arrivals[ahead, START] + ask.offset), first):
            if ahead < end and reads[read, TIME] <= ask.due:
                ahead += arrivals[ahead, START] + ask.offset <= reads[read, START]
    return end - ahead


@kernel
def _take_later(ask: Any, reads: Any, first: Any, arrivals: Any, chains: Any) -> Any:
    """Rules 1 to 3. Returns whether a read that began during the wait was left to another request."""
    last = first_from(reads, first, ask.reads_end, ask.wait_end)
    later = _arrival_from(ask, arrivals, ask.arrived + 1)
    next_arrival = arrivals[later, START] + ask.offset if later < ask.arrivals_end else ask.wait_end
    # Some of those ahead may need no read at all, so the last prompt read is never passed over.
    mine, passes, prompt, left = first, _still_unserved(ask, reads, first, arrivals), False, False
    for read in range(first, last):
        if passes < 0 or reads[read, START] >= ask.arrived + PROMPT_NS:
            break
        if reads[read, TIME] <= ask.due:
            mine, passes, left, prompt = read, passes - 1, prompt, True
    open_chains = 0
    for read in range(mine, last):
        if reads[read, TIME] > ask.due:
            continue
        start, kept, chain = reads[read, START], 0, -1
        for at in range(open_chains):
            if start <= chains[at, 1] + CHAIN_NS:
                chains[kept, 0], chains[kept, 1] = chains[at, 0], chains[at, 1]
                chain = kept if chains[at, 0] == reads[read, _CONNECTION] else chain
                kept += 1
        open_chains = kept
        if start < next_arrival or (read == mine and prompt) or (chain >= 0 and start >= chains[chain, 1]):
            _own(ask, reads, read)
            if chain < 0:
                chain, open_chains = kept, kept + 1
            chains[chain, 0], chains[chain, 1] = reads[read, _CONNECTION], reads[read, _END]
        elif open_chains:
            left = True
        else:
            return True
    return left


@entry
def _answer_each(asked: Any, reads: Any, arrivals: Any, chains: Any) -> int:
    for row in range(len(asked)):
        ask = asked[row]
        ask.covered_until = ask.wait_start
        first = first_from(reads, ask.reads, ask.reads_end, ask.arrived)
        under_way = _take_under_way(ask, reads, first, arrivals)
        left = ask.owned < under_way
        left |= _take_later(ask, reads, first, arrivals, chains)
        crowded = _any_arrival(ask, arrivals, ask.arrived - PROMPT_NS, ask.arrived - 1)
        crowded |= _any_arrival(ask, arrivals, ask.arrived + 1, ask.wait_end)
        ask.shared = left or (crowded and ask.owned > 0)
    return 0
