"""The running totals of a session, of a fixed size however long it lasts.

Requests are added one by one in the order in which they were reported, so no total depends on how they were
cut into batches. That is the order of their ends: each is compared with a ring of the latest ones to find
what came before it.

So this loop cannot be done by column, and it is compiled: a request takes 0.2 µs, against 46 µs for the same
functions on plain Python objects and 4 µs for the rest of the stage.
"""

import math
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.jit import entry, kernel

RING: Final = 32
THINK_BINS: Final = 40
SHORTEST_THINK_S: Final = 2.0**-7
"""Think times are counted in half octaves from here."""

RUN_PAUSES_S: Final = (0.0, 15.0, 600.0)
"""A schedule may start single requests, bursts or long jobs, so runs are cut at three lengths of pause."""
MAX_BEATS: Final = 8
GRACE_NS: Final = 600 * SECOND
"""How long past the idle time a session waits for a request that began in time but has not ended."""

OPENING_NS: Final = SECOND // 4

MILESTONE_EVERY: Final = 64
NO_ROW: Final = -1
"""Between calls, a tally's `source` and `milestone` are this."""

_SETTLED_REQUESTS: Final = 8
_REFRESH_NS: Final = 10 * SECOND
_ALIKE: Final = math.log(1.6)

_PAUSES: Final = tuple(math.log(share) for share in (0.1, 0.27, 0.5, 1.0, 2.0, 4.0))
"""Shares of `human_pause_s`. A turn counts toward the two around its pause."""
_LEAST_HUMAN_PAUSE: Final = 0.15
_INSTANT_PAUSE: Final = 0.025
_LIGHT_BYTES_PER_S: Final = 10.0

_RHYTHM = [
    ("run_start", np.int64),
    ("run_log_size", np.float64),
    ("period_s", np.float64),
    ("jitter", np.float64),
    ("runs", np.int64),
    ("beats", np.int64),  # recent runs that came on time with a like size
    ("rises", np.int64),  # runs in a row that began with a larger request than the last
]
_COUNTS = (
    *("id", "opened", "start", "end", "last_time", "deadline", "due", "evicted"),
    *("requests", "ingress", "egress", "largest", "source", "streams", "wholes", "whole_bytes", "chunks"),
    *("followers", "grown", "thinks", "overlapping", "together", "handoff_trials", "handoffs", "even_starts"),
    *("start_hour", "hours", "off_hours", "waits", "stored", "storage_bytes", "latest_end", "last_step"),
    *("last_answer", "opening", "steady", "erratic", "light", "instant", "new_topics", "milestone"),
)
_SUMS = (
    *("log_size", "log_size_squares", "think_s", "flight_s", "busy_s", "together_by_chance"),
    *("wait_ms", "storage_ms", "last_growth", "log_step", "log_step_squares"),
)
TALLY: Final = np.dtype(
    [
        *((name, np.int64) for name in _COUNTS),
        *((name, np.float64) for name in _SUMS),
        *((name, kind, (len(RUN_PAUSES_S),)) for name, kind in _RHYTHM),
        ("pauses", np.float64, (len(_PAUSES),)),
        ("think_bins", np.uint32, (THINK_BINS,)),
    ],
    align=True,
)
"""One client of one service. `deadline` is END between its sessions, and `due` while its row is current."""

LATEST: Final = np.dtype(
    [("ring_start", np.int64, (RING,)), ("ring_end", np.int64, (RING,)), ("ring_size", np.uint32, (RING,))]
)
"""Its session's latest requests. They are apart from the tally, since that is copied to be judged."""

TURN: Final = np.dtype(
    [
        *((name, np.int64) for name in ("slot", "id", "time", "start", "end", "ingress", "egress", "chunks")),
        *(
            (name, np.int64)
            for name in ("stream", "whole", "hour", "off_hours", "storage_bytes", "milestone")
        ),
        ("wait_ms", np.float64),
        ("storage_ms", np.float64),
    ]
)
"""One request. Unknown is -1 or NaN."""


class Settings(NamedTuple):
    idle_ns: int
    human_pause_s: float
    max_jitter: float
    min_requests: int


@kernel
def _note_pause(tally: Any, think_s: float, answer_s: float, added_bytes: int, settings: Settings) -> None:
    """People read while an answer streams, and may type on before it ends, so most of it counts as pause.
    That does not hold for a request that follows the end closely.
    """
    pause_s = think_s + min(0.75 * answer_s, 3 * think_s) if think_s >= 0 else 0.75 * (answer_s + think_s)
    relative = max(pause_s, SHORTEST_THINK_S) / settings.human_pause_s
    place, upper = math.log(relative), 1
    while upper < len(_PAUSES) - 1 and place > _PAUSES[upper]:
        upper += 1
    along = min(max((place - _PAUSES[upper - 1]) / (_PAUSES[upper] - _PAUSES[upper - 1]), 0.0), 1.0)
    tally.pauses[upper - 1] += 1 - along
    tally.pauses[upper] += along
    tally.instant += 0 <= think_s < _INSTANT_PAUSE * settings.human_pause_s
    if think_s >= 0 and _LEAST_HUMAN_PAUSE <= relative < 1:
        tally.light += 0 <= added_bytes < _LIGHT_BYTES_PER_S * pause_s
        tally.new_topics += added_bytes < 0


@kernel
def _note_growth(tally: Any, added_bytes: int) -> None:
    """Growth is taken in proportion to the last answer, so that bytes per token do not matter."""
    tally.grown += added_bytes > 0
    last = tally.last_growth
    tally.last_growth = growth = added_bytes / tally.last_answer if tally.last_answer > 0 else 0.0
    if last > 0 and growth > 0:
        change = max(growth / last, last / growth)
        tally.steady += change < 1.2
        tally.erratic += change > 1.6


@kernel
def _note_run(tally: Any, scale: int, turn: Any, settings: Settings) -> None:
    """Compare the start of a run with the schedule so far. An established one survives a miss."""
    log_size = math.log(turn.ingress + 1.0)
    if tally.runs[scale]:
        interval = (turn.start - tally.run_start[scale]) / SECOND
        period, beats = tally.period_s[scale], tally.beats[scale]
        periods = min(max(round(interval / period), 1), 3) if beats else 1
        off = abs(interval / period - periods) if period > 0 else 1.0
        change = log_size - tally.run_log_size[scale]
        tally.rises[scale] = tally.rises[scale] + 1 if change > 0 else 0
        if off <= settings.max_jitter and (abs(change) <= _ALIKE or off <= settings.max_jitter / 10):
            tally.beats[scale] = min(beats + 1, MAX_BEATS)
            tally.period_s[scale] += (interval / periods - period) / (beats + 2)
            tally.jitter[scale] += (off - tally.jitter[scale]) / (beats + 1)
        elif beats >= 3:
            tally.beats[scale] = beats - 2
        else:
            tally.beats[scale], tally.period_s[scale] = 0, interval
    tally.runs[scale] += 1
    tally.run_start[scale], tally.run_log_size[scale] = turn.start, log_size


@kernel
def _note_sequence(tally: Any, latest: Any, turn: Any, settings: Settings) -> None:
    """Think time and growth, against the requests that began before this one."""
    before, answered = -1, 0
    for i in range(min(tally.requests, RING)):
        if latest.ring_start[i] <= turn.start:
            answered = max(answered, latest.ring_end[i])
            if before < 0 or latest.ring_start[i] >= latest.ring_start[before]:
                before = i
    if before < 0:
        return
    added = turn.ingress - np.int64(latest.ring_size[before])
    tally.followers += 1
    _note_growth(tally, added)
    step = turn.start - latest.ring_start[before]
    tally.even_starts += abs(step - tally.last_step) * 20 < step
    tally.last_step = step
    log_step = math.log1p(step / SECOND)
    tally.log_step += log_step
    tally.log_step_squares += log_step * log_step

    think_s = (turn.start - answered) / SECOND
    _note_pause(tally, think_s, (answered - latest.ring_start[before]) / SECOND, added, settings)
    if think_s < 0:
        return
    tally.thinks += 1
    tally.think_s += think_s
    tally.think_bins[min(int(2 * math.log2(max(think_s / SHORTEST_THINK_S, 1.0))), THINK_BINS - 1)] += 1


@kernel
def _note_parallel(tally: Any, latest: Any, turn: Any) -> None:
    """Whether its start was set off by another request. Among independent people that is only chance."""
    duration = turn.end - turn.start
    overlaps, nearest_start, end_before, end_after, covered = 0, END, 0, END, 0
    for i in range(min(tally.requests, RING)):
        start, end = latest.ring_start[i], latest.ring_end[i]
        if end <= turn.start:
            end_before = max(end_before, end)
        elif start < turn.end:
            overlaps += 1
            nearest_start = min(nearest_start, abs(start - turn.start))
            end_after = min(end_after, end)
            covered = max(covered, min(end, turn.end) - max(start, turn.start))
    tally.flight_s += duration / SECOND
    if not overlaps:
        tally.busy_s += duration / SECOND
        return
    new = max(turn.end - tally.end, 0) + max(tally.start - turn.start, 0)
    tally.busy_s += (min(new, duration - covered) if overlaps > 1 else duration - covered) / SECOND
    tally.overlapping += 1
    # If starts are random, each overlapping one falls within a fiftieth of the duration at this rate.
    tally.together += nearest_start * 50 <= duration
    tally.together_by_chance += 1 - 0.97**overlaps
    if end_before:
        tally.handoff_trials += 1
        tally.handoffs += (turn.start - end_before) * 4 <= end_after - end_before


@kernel
def _add(tally: Any, latest: Any, turn: Any, row: int, settings: Settings) -> None:
    for scale in range(len(RUN_PAUSES_S)):
        if turn.start - tally.latest_end > RUN_PAUSES_S[scale] * SECOND:
            _note_run(tally, scale, turn, settings)
    _note_sequence(tally, latest, turn, settings)
    _note_parallel(tally, latest, turn)
    at = tally.requests % RING
    latest.ring_start[at], latest.ring_end[at] = turn.start, turn.end
    latest.ring_size[at] = min(turn.ingress, 2**32 - 1)
    if turn.start <= tally.start:
        tally.start, tally.start_hour = turn.start, turn.hour
    tally.end = max(tally.end, turn.end)
    tally.latest_end = max(tally.latest_end, turn.end)
    tally.last_time = max(tally.last_time, turn.time)
    tally.deadline = tally.last_time + settings.idle_ns + GRACE_NS
    tally.requests += 1
    tally.due = min(tally.due, turn.time + (_REFRESH_NS if tally.requests > _SETTLED_REQUESTS else 0))
    if turn.ingress > tally.largest:
        tally.largest, tally.source = turn.ingress, row
    tally.last_answer = turn.chunks if turn.stream else turn.egress
    tally.opening += abs(turn.start - tally.opened) <= OPENING_NS
    tally.ingress += turn.ingress
    tally.egress += turn.egress
    log_size = math.log(turn.ingress + 1.0)
    tally.log_size += log_size
    tally.log_size_squares += log_size * log_size
    tally.streams += turn.stream
    tally.chunks += turn.stream * max(turn.chunks, 0)
    tally.wholes += turn.whole
    tally.whole_bytes += (1 - turn.stream) * turn.egress
    tally.hours |= 1 << turn.hour
    tally.off_hours += turn.off_hours
    if not math.isnan(turn.wait_ms):
        tally.waits += 1
        tally.wait_ms += turn.wait_ms
    if not math.isnan(turn.storage_ms):
        tally.stored += 1
        tally.storage_ms += turn.storage_ms
        tally.storage_bytes += max(turn.storage_bytes, 0)


@kernel
def _begin(tally: Any, past: Any, turn: Any) -> None:
    """Open a session in a blank tally. Of the client's past, only its rhythm is kept."""
    tally.id, tally.opened, tally.start, tally.end = turn.id, turn.start, turn.start, turn.end
    tally.due, tally.largest, tally.latest_end = END, -1, past.latest_end
    for scale in range(len(RUN_PAUSES_S)):
        tally.run_start[scale], tally.run_log_size[scale] = past.run_start[scale], past.run_log_size[scale]
        tally.period_s[scale], tally.jitter[scale] = past.period_s[scale], past.jitter[scale]
        tally.runs[scale], tally.beats[scale] = past.runs[scale], past.beats[scale]
        tally.rises[scale] = past.rises[scale]


@kernel
def _is_milestone(requests: int, settings: Settings) -> bool:
    """The label that requests carry is renewed at these counts, since judging at each would cost too much."""
    doubled = requests & (requests - 1) == 0 and requests != 2
    return doubled or requests == settings.min_requests or requests % MILESTONE_EVERY == 0


@entry
def add_turns(
    tallies: NDArray[np.void],
    latest: NDArray[np.void],
    turns: NDArray[np.void],
    settings: Settings,
    blank: NDArray[np.void],
    ended: NDArray[np.void],
    ended_slots: NDArray[np.int64],
    reached: NDArray[np.void],
    reached_slots: NDArray[np.int64],
) -> int:
    """Add each turn to its slot. Sessions that a turn ends are copied to `ended`; returns their number.

    Sessions are copied to `reached` at their milestones. A turn's `milestone` becomes the place there of its
    session's latest, if this call came to one.
    """
    count = milestones = 0
    for row in range(len(turns)):
        turn: Any = turns[row]
        tally: Any = tallies[turn.slot]
        is_open = tally.deadline != END
        if not is_open or turn.time > tally.deadline or turn.start - tally.end > settings.idle_ns:
            ended[count] = tally
            ended_slots[count] = turn.slot
            past: Any = ended[count]
            past.deadline = min(past.deadline, turn.time)
            tallies[turn.slot] = blank[0]
            _begin(tally, past, turn)
            count += is_open
        _add(tally, latest[turn.slot], turn, row, settings)
        if _is_milestone(tally.requests, settings):
            tally.milestone = milestones
            reached[milestones] = tally
            reached_slots[milestones] = turn.slot
            milestones += 1
        turn.milestone = tally.milestone
    return count
