"""Learns from a server's streams which sizes are headers or a role-only event.

Both have one size in all of a model's answers, so an answer that shows what they are explains the next,
whose own pattern may not.
"""

from hoplens_collectors.packets.jit.octets import bytes_of, zero
from hoplens_collectors.packets.state.engine import Engine, digest
from hoplens_collectors.packets.state.flow import SERVER, Flow
from hoplens_collectors.packets.state.habits import HEADER_SIZES, PREAMBLES, Habits, habits_at
from hoplens_schemas.jit import kernel

_ENOUGH_STREAMS, _ENOUGH_OPENINGS = 8, 3
# Counts are halved here, so that a new version of the server is soon learnt.
_MEMORY = 64
# A header may hold a number with more or fewer digits.
_HEADER_SPREAD = 4


@kernel
def habits_of(engine: Engine, flow: Flow) -> Habits:
    side = flow.sides[SERVER]
    server = digest(side.address.low ^ side.address.high, side.port)
    habits = habits_at(engine.habits, server & (engine.habits.capacity - 1))
    if habits.server != server:
        zero(bytes_of(habits))
        habits.server = server
    return habits


@kernel
def _has_sent_headers(habits: Habits, size: int, spread: int) -> bool:
    found = False
    for index in range(HEADER_SIZES):
        found |= abs(habits.headers[index] - size) <= spread
    return found


@kernel
def opens_streams(habits: Habits, size: int) -> bool:
    return _has_sent_headers(habits, size, 0)


@kernel
def opens_no_stream(habits: Habits, size: int) -> bool:
    return habits.streams >= _ENOUGH_STREAMS and not _has_sent_headers(habits, size, _HEADER_SPREAD)


@kernel
def count_stream(habits: Habits) -> None:
    habits.streams = min(habits.streams + 1, _ENOUGH_STREAMS)


@kernel
def learn_headers(habits: Habits, size: int, surely_bare: bool) -> None:
    """Take a stream's first piece, which seemed to come before its output."""
    known = opens_streams(habits, size)
    if surely_bare and not known:
        habits.headers[habits.next_header] = size
        habits.next_header = (habits.next_header + 1) % HEADER_SIZES
    habits.streams = habits.streams if known or surely_bare else 0


@kernel
def is_preamble(habits: Habits, size: int) -> bool:
    """Two tokens also come together now and then, so it must have been so often."""
    for index in range(PREAMBLES):
        known = habits.preambles[index]
        if known.size == size:
            return known.with_token >= _ENOUGH_OPENINGS and 3 * known.with_token >= known.alone
    return False


@kernel
def learn_opening(habits: Habits, size: int, with_token: bool) -> None:
    known = habits.preambles[0]
    for index in range(1, PREAMBLES):
        other = habits.preambles[index]
        if known.size != size and (other.size == size or other.with_token < known.with_token):
            known = other
    if known.size != size:
        if not with_token:
            return
        known.size, known.with_token, known.alone = size, 0, 0
    known.with_token += with_token
    known.alone += not with_token
    if known.with_token + known.alone >= _MEMORY:
        known.with_token //= 2
        known.alone //= 2
