"""How much of a request's wait went to storage reads.

A request that is alone on its node gets every read that overlaps its wait. Where requests overlap, the
packets do not say whose a read is, so reads are shared out by this rule:

1. Requests that arrive within PROMPT_NS of each other get their first reads in order of arrival.
2. Any other read that begins before the next request arrives is the latest arrival's.
3. A read that follows one of a request's own on the same connection within CHAIN_NS is its own too.
4. A read already under way is another request's if one arrived in the EARLIER_NS before it began.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from hoplens_schemas.clock import MILLISECOND, SECOND

PROMPT_NS = 100 * MILLISECOND
CHAIN_NS = 2 * MILLISECOND
EARLIER_NS = SECOND
# Bounds the search for reads that began before the request.
_READS_BACK = 64


class Read(NamedTuple):
    start: int
    end: int
    bytes: int
    connection: int


class Share(NamedTuple):
    overlap_ns: int
    bytes: int
    shared: bool
    """Other requests were near enough for the rule to matter."""


def storage_share(
    arrived: int, wait: tuple[int, int], reads: Sequence[Read], arrivals: Sequence[int]
) -> Share:
    """`reads` and `arrivals` are sorted, on one clock. `arrivals` may include this request's."""
    first, last = bisect_left(reads, (arrived,)), bisect_left(reads, (wait[1],))
    under_way = [read for read in reads[max(first - _READS_BACK, 0) : first] if read.end > wait[0]]
    own = [read for read in under_way if not _count(arrivals, read.start - EARLIER_NS, read.start)]
    later = bisect_right(arrivals, arrived)
    next_arrival = arrivals[later] if later < len(arrivals) else wait[1]

    mine = first + _still_unserved(arrived, reads, first, arrivals)
    prompt = bisect_left(reads, (arrived + PROMPT_NS,), first, max(first, last))
    # Some of those ahead may need no read at all.
    mine = min(mine, max(prompt - 1, first))
    chains: dict[int, int] = {}
    for index in range(mine, last):
        read = reads[index]
        chained = 0 <= read.start - chains.get(read.connection, -CHAIN_NS * 2) <= CHAIN_NS
        if read.start < next_arrival or (index == mine and index < prompt) or chained:
            own.append(read)
            chains[read.connection] = read.end
        elif not chains or read.start > max(chains.values()) + CHAIN_NS:
            break

    crowded = _count(arrivals, arrived - PROMPT_NS, arrived - 1) or _count(arrivals, arrived + 1, wait[1])
    candidates = len(under_way) + max(last - first, 0)
    shared = len(own) < candidates or bool(crowded and own)
    return Share(_covered(own, *wait), sum(read.bytes for read in own if read.end > wait[0]), shared)


def _count(times: Sequence[int], low: int, high: int) -> int:
    return bisect_right(times, high) - bisect_left(times, low)


def _still_unserved(arrived: int, reads: Sequence[Read], first: int, arrivals: Sequence[int]) -> int:
    """How many of the requests just before this one have had no read yet."""
    ahead = arrivals[bisect_left(arrivals, arrived - PROMPT_NS) : bisect_left(arrivals, arrived)]
    served = 0
    if ahead:
        for read in reads[bisect_left(reads, (ahead[0],), 0, first) : first]:
            if served < len(ahead) and ahead[served] <= read.start:
                served += 1
    return len(ahead) - served


def _covered(reads: Sequence[Read], low: int, high: int) -> int:
    covered = 0
    for read in reads:
        if (end := min(read.end, high)) > max(read.start, low):
            covered += end - max(read.start, low)
            low = end
    return covered
