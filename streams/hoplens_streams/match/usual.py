"""Sets each answer beside the earlier answers of its endpoint.

Each answer changes what the next is set beside, so it is compiled: 0.1 µs a request, against 6 in Python.
"""

import math
from typing import Annotated, Any, Final

from hoplens_schemas.jit import entry, kernel
from hoplens_schemas.structs import Struct
from hoplens_streams.match.memory import Learned, Only, note_name, only_name, use_record

TINY_BYTES: Final = 512
"""Headers and the shortest completion take more than this. An error page or message takes less."""
SAME_BYTES: Final = 2
_SMALL_BYTES: Final = 1500
_NO_FORWARD_PASS_MS: Final = 20.0
# An overload must not soon make its own waits the usual ones.
_SLOWEST_STEP: Final = 1 / 256

_LEAST_PATIENCE_MS: Final = 1_000.0
_MOST_PATIENCE_MS: Final = 60_000.0
_FIRST_PATIENCE_MS: Final = 10_000.0

# A cumulative sum of log likelihood ratios: one error makes up 30% of the answers, against 5% that are the
# clients' own mistakes.
_HIT: Final = math.log(0.3 / 0.05)
_MISS: Final = math.log(0.7 / 0.95)
_SURGE: Final = 4.2
_SIZES: Final = 4
_LATELY: Final = 64


class Level(Struct):
    """A geometric mean that follows slowly."""

    value: float
    count: int


class ErrorSize(Struct):
    """Small answers of one size."""

    size: int
    surge: float
    last: int
    """The number of the latest such answer."""
    client: int
    shared: bool
    """More than one client got it."""


class Usual(Learned):
    stream_wait: Level
    unary_wait: Level
    size: Level
    prompt: Level
    deadline_ms: float
    """After how long the last client gave up that got no output."""
    answers: int
    errors: Annotated[list[ErrorSize], _SIZES]
    model: Only
    direct: bool


class Answer(Struct):
    time: int
    place: int
    """Of its endpoint's record."""
    client: int
    size: int
    prompt: int
    """The size of the request."""
    wait_ms: float
    """Until first content, or until it was given up."""
    body_ms: float
    """From the first byte of the answer to the last."""
    model: int
    """Comes back as the only model that the endpoint has confirmed, or 0."""
    direct: bool
    """Both taps saw it. Comes back as whether they have seen any request to the endpoint."""
    stream: bool
    whole: bool
    """It ended in good order, and no text says that it failed."""
    by_shape: bool
    """Nor does any text say that it succeeded."""
    abandoned: bool
    """It was closed before any output."""
    patience_ms: float
    """Comes back as the wait that is far longer than such requests take."""
    brief: bool
    """Comes back set if it looks like an error beside the others."""
    erred: bool
    """And is no mistake of the client's: its size comes far too often, or it began as a good answer."""


@kernel
def _follow(level: Level, value: float) -> None:
    level.count += 1
    value = max(value, 0.1)
    if level.count == 1:
        level.value = value
    step = min(max(math.log(value / level.value), -2.0), 1.0)
    level.value *= math.exp(step * max(1 / level.count, _SLOWEST_STEP))


@kernel
def _patience(usual: Usual, answer: Answer) -> float:
    """A wait for first content scatters more than the time of a whole answer."""
    streams = usual.stream_wait.count > 0
    typical = usual.stream_wait.value if streams else 0.0
    patience = 4 * typical
    if not (answer.stream and streams):
        typical, patience = max(typical, usual.unary_wait.value), max(patience, 3 * usual.unary_wait.value)
    if typical == 0:
        return _FIRST_PATIENCE_MS
    # People leave at any moment. Only a timer gives up twice after the same time.
    if answer.abandoned and abs(answer.wait_ms - usual.deadline_ms) < 0.02 * usual.deadline_ms:
        return min(max(1.5 * typical, _LEAST_PATIENCE_MS / 4), _MOST_PATIENCE_MS)
    return min(max(patience, _LEAST_PATIENCE_MS), _MOST_PATIENCE_MS)


@kernel
def _typical_wait(usual: Usual) -> float:
    return usual.stream_wait.value if usual.stream_wait.count else usual.unary_wait.value


@kernel
def _is_brief(usual: Usual, answer: Answer) -> bool:
    if usual.size.count < 2 or 2 * answer.size > usual.size.value or answer.size > _SMALL_BYTES:
        return False
    # A service that does not stream may well have a model with tiny answers, such as a classifier.
    if answer.size <= TINY_BYTES and 4 * usual.stream_wait.count > usual.unary_wait.count:
        return True
    return answer.wait_ms < min(_typical_wait(usual) / 4, _NO_FORWARD_PASS_MS)


@kernel
def _count_error(usual: Usual, answer: Answer) -> None:
    slot = 0
    for other in range(_SIZES):
        if abs(usual.errors[other].size - answer.size) <= SAME_BYTES:
            slot = other
            break
        if usual.errors[other].last < usual.errors[slot].last:
            slot = other
    error = usual.errors[slot]
    between = usual.answers - error.last - 1
    if abs(error.size - answer.size) > SAME_BYTES or between > _LATELY:
        error.size, error.surge, error.client, error.shared = answer.size, 0.0, answer.client, False
    error.surge = min(max(error.surge + between * _MISS, 0.0) + _HIT, 2 * _SURGE)
    error.last, error.shared = usual.answers, error.shared or error.client != answer.client
    # One client alone may just have a wrong key. But behind a gateway there is only one.
    answer.erred = error.surge >= (_SURGE if error.shared else 1.5 * _SURGE)


@entry
def compare(answers: Any, endpoints: Any) -> bool:
    """`answers` are in order of time. Each is judged by those before it, and then learned from."""
    for answer in answers:
        use_record(endpoints, answer.place, answer.time)
        usual = endpoints[answer.place]
        note_name(usual.model, answer.model)
        answer.model = only_name(usual.model)
        usual.direct = answer.direct = usual.direct or answer.direct
        answer.patience_ms = _patience(usual, answer)
        usual.deadline_ms = answer.wait_ms if answer.abandoned else usual.deadline_ms
        usual.answers += answer.whole
        answer.brief = answer.by_shape and _is_brief(usual, answer)
        if answer.brief:
            # One that took as long as its prompt needs may be a model's one word.
            needed = max(answer.prompt / usual.prompt.value, 1.0) if usual.prompt.count else 1.0
            answer.patience_ms = min(answer.patience_ms * needed, _MOST_PATIENCE_MS)
            if answer.wait_ms < max(_typical_wait(usual), _NO_FORWARD_PASS_MS):
                _count_error(usual, answer)
            # A request is turned away in one go. Headers, a wait and then next to nothing is an error event.
            waited = answer.body_ms > max(usual.stream_wait.value / 3, _NO_FORWARD_PASS_MS)
            answer.erred |= waited and answer.size <= TINY_BYTES and usual.stream_wait.count > 0
        elif answer.whole and not (answer.by_shape and answer.size <= TINY_BYTES):
            _follow(usual.stream_wait if answer.stream else usual.unary_wait, answer.wait_ms)
            _follow(usual.size, answer.size)
            _follow(usual.prompt, answer.prompt)
    return True
