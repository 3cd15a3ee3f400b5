"""The offset between two taps that share no traffic: one sees requests, the other the reads they cause.

Every read is set against every arrival near it. At the true offset, plus the short time that a server takes
to start its fetch, those differences pile up.
"""

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND, SECOND

_LOOK_BACK_NS = 60 * SECOND
_MOST_ARRIVALS = 32
_MOST_READS = 512
_PILE_NS = 10 * MILLISECOND
_LEAST_PILE = 4
# A lag of up to this is the network's and the server's own, and is left as it is.
_PLAUSIBLE_LAG_NS = 100 * MILLISECOND


def align(
    operations: NDArray[np.void], arrivals: NDArray[np.void], arrived: int, due: int, skew_ns: int
) -> int:
    """How far the operations' clock is ahead of the arrivals', or 0 without clear evidence that it is."""
    low, here, high = np.searchsorted(arrivals["start"], (arrived - _LOOK_BACK_NS, arrived, due))
    near = arrivals[max(low, here - _MOST_ARRIVALS // 2) : min(high, here + _MOST_ARRIVALS // 2)]
    near = near["start"][near["time"] <= due]
    if len(near) < _LEAST_PILE:
        return 0
    low, high = np.searchsorted(operations["start"], (near[0] - skew_ns, near[-1] + skew_ns))
    reads = operations[low:high]
    starts = reads["start"][(reads["read"] != 0) & (reads["time"] <= due)]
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
