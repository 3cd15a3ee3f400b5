"""Measures of the logged pieces of a response whose text cannot be read.

Tokens come as pieces of about one size at about one cadence. Both are taken from the response itself.
"""

from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_collectors.packets.state.flow import CLIENT, Flow
from hoplens_collectors.packets.transport.round_trips import estimate
from hoplens_schemas.clock import END, MILLISECOND
from hoplens_schemas.jit import inlined, kernel

# Pieces closer than this were written together. No engine makes a token in less.
SPACED_NS = MILLISECOND
TOGETHER_NS = 5 * MILLISECOND
AT_ONCE_NS = 50 * MILLISECOND
KEEP_ALIVE_BYTES = 64
USUAL_HEADER_BYTES = 400
MOST_HEADER_BYTES = 1500
_TOKEN_SIZE_SPREAD = 0.2
_MOST_CHUNK_BYTES = 12_288


@kernel
def gap_before(exchange: Exchange, index: int) -> int:
    return exchange.log[index].time - exchange.log[index - 1].time


@inlined
def _median(exchange: Exchange, of_gaps: bool) -> int:
    """The lower median of the sizes of the pieces after the first, or of the spaced gaps before them."""
    least = SPACED_NS if of_gaps else 1
    too_low, too_high = least - 1, END
    for candidate in range(1, exchange.logged):
        value = gap_before(exchange, candidate) if of_gaps else exchange.log[candidate].size
        if not too_low < value < too_high:
            continue
        below = same = count = 0
        for index in range(1, exchange.logged):
            other = gap_before(exchange, index) if of_gaps else exchange.log[index].size
            # Sizes count for pieces that came alone, which leaves out the closing events.
            if other >= least and (
                of_gaps or exchange.spaced_pieces == 0 or gap_before(exchange, index) >= SPACED_NS
            ):
                count += 1
                below += other < value
                same += other == value
        if below > (count - 1) // 2:
            too_high = value
        elif below + same <= (count - 1) // 2:
            too_low = value
        else:
            return value
    return 0


@kernel
def measure(exchange: Exchange) -> None:
    cadence = _median(exchange, True)
    if cadence != 0 or exchange.chunks == 0:
        exchange.cadence, exchange.token_size = cadence, _median(exchange, False)


@kernel
def is_token_sized(exchange: Exchange, size: int) -> bool:
    return abs(size - exchange.token_size) <= _TOKEN_SIZE_SPREAD * exchange.token_size + 8


@kernel
def together(exchange: Exchange) -> int:
    return max(min(TOGETHER_NS, exchange.cadence // 3), SPACED_NS - 1)


@kernel
def burst_end(exchange: Exchange, index: int) -> int:
    """The piece after those that were written together with this one."""
    stop, latest = index + 1, exchange.log[index].time + together(exchange)
    while stop < exchange.logged and exchange.log[stop].time <= latest:
        stop += 1
    return stop


@kernel
def burst_size(exchange: Exchange, start: int, stop: int) -> int:
    total = 0
    for index in range(start, stop):
        total += exchange.log[index].size
    return total


@kernel
def is_bulk(exchange: Exchange) -> bool:
    mean_burst = exchange.response_bytes // (exchange.spaced_pieces + 1)
    mostly_full = exchange.full_pieces > 0 and 3 * exchange.full_pieces >= exchange.pieces - 2
    return mostly_full or mean_burst > _MOST_CHUNK_BYTES


@kernel
def delay(flow: Flow, exchange: Exchange, index: int) -> int:
    """How long the server took to send a piece."""
    return exchange.log[index].time - exchange.request_end - estimate(flow.sides[CLIENT].round_trip)
