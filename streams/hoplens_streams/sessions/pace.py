"""The log odds that a person, rather than a program, set a session's pace.

Each kind of evidence has a reason. Its weight comes from a fit to real chat and coding-agent sessions at
several scales of size, smoothed so that a longer pause never says less for a person.
`python -m benchmarks.traces` cross-validates the fit.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens_streams.sessions.measures import Floats, share

MOST_TURNS: Final = 12
"""One client's turns are not independent, so more than this many add no certainty."""

WEIGHTS: Final = {
    # Per turn, by its pause over `human_pause_s`. A quick turn says much, since nobody reads and answers in
    # seconds. A slow one says little, since agents wait for tools and for approval.
    "a tenth": -1.8,
    "a quarter": -1.8,
    "half": -0.9,
    "equal": 0.25,
    "twice": 0.45,
    "four times": 0.5,
    # A chat grows by the last answer and a few words. A tool loop also grows by output of any size.
    "steady growth": 0.4,
    "erratic growth": -0.4,
    # A quickish turn that added no more than a person reads and types in that time.
    "light turn": 0.5,
    # Per session. An agent runs in bursts between long waits, where a person keeps a more even pace.
    "any session": 1.8,
    "unevenness": -1.0,
    # Some hundred thousand tokens of context are rarely typed, and such an agent's tools are slow.
    "huge context": -3.2,
}

# The traces have too few of these turns to fit. No person answers within a second; and before a request that
# did not grow there was no tool to wait for.
_INSTANT_TURN = -1.2
_NEW_TOPIC = 2.0

HUGE_BYTES: Final = 400_000


def evidence(tallies: NDArray[Any]) -> Floats:
    """A row for each session, and a column for each of WEIGHTS."""
    t, turns = tallies, tallies["followers"]
    per_turn = np.column_stack([t["pauses"], t["steady"], t["erratic"], t["light"]]) * _discount(t)[:, None]
    variance = np.nan_to_num(share(t["log_step_squares"], turns) - share(t["log_step"], turns) ** 2)
    # A turn or two shows no pace to be even.
    shown = np.minimum(turns / 4, 1) ** 2
    huge = np.clip(np.log(np.maximum(t["ingress"] / t["requests"] / HUGE_BYTES, 1)), 0, 1.5)
    return np.column_stack([per_turn, shown, shown * np.sqrt(np.maximum(variance, 0)), huge])


def fixed_odds(tallies: NDArray[Any]) -> Floats:
    result: Floats = (_INSTANT_TURN * tallies["instant"] + _NEW_TOPIC * tallies["new_topics"]) * _discount(
        tallies
    )
    return result


def odds(tallies: NDArray[Any]) -> Floats:
    # Not a matrix product, whose rounding depends on the number of rows.
    result: Floats = (evidence(tallies) * list(WEIGHTS.values())).sum(axis=1) + fixed_odds(tallies)
    return result


def _discount(tallies: NDArray[Any]) -> Floats:
    result: Floats = MOST_TURNS / np.maximum(tallies["followers"], MOST_TURNS)
    return result
