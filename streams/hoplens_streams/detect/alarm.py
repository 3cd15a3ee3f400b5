"""Step 3: the one sequential test, a CUSUM (Page, 1954).

Each sample's evidence is a log-likelihood ratio: how much likelier a fault makes it than health does. A
series' score is the sum of its evidence, and never falls below 0. Healthy samples, if independent, take a
score to h once in e**h steps at most. So the threshold follows from the false alarms that may be raised and
from the number of series that could raise one.
"""

from functools import reduce
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens_streams.detect.signals import HOUR, STEP_NS, Floats, Ints, Mask
from hoplens_streams.runs import latest, ranks

FIRES: Final = 1000
"""Scores are whole thousandths of the threshold, so that sums do not depend on how rows were batched."""
SUSPECT: Final = 333
"""From this score on, a series is reported and nothing is learned from it."""
ALTERNATIVES: Final = 3
"""The kinds of fault that one series can be tested for at once, such as a little and a lot slower."""
CLOCK: Final = "clock"
"""Stands for a signal in a row of alarms that only says that its step had rows."""

_CALM = 400
"""A series fires until its score is below this."""
_HIGHEST = 1300
"""So that a long fault ends as quickly as a short one."""


class Scores(NamedTuple):
    """After each step of each series."""

    by_alternative: Ints
    highest: Ints
    firing: Mask
    run: Ints
    """The row at which the score last left 0, or -1 if that was before these steps."""


def best(by_alternative: Ints) -> Ints:
    """Each row's greatest. NumPy is slow along so short an axis."""
    highest: Ints = reduce(np.maximum, by_alternative.T)
    return highest


def threshold(series: NDArray[Any], false_alarms_per_day: float) -> Floats:
    nats: Floats = np.log(24 * HOUR * np.maximum(series, 1) / false_alarms_per_day)
    return nats


def test(evidence: Ints, least: Ints, first: Mask, scores: Ints, firing: Mask, fresh: Mask) -> Scores:
    """Score all steps of all series at once.

    `evidence` has a row for each step, series after series, and `first` marks where a series begins.
    `least` is what a step's last samples score by themselves, in case the fault began in the middle of it.
    `scores` and `firing` are each row's series' state before these steps. A `fresh` step starts from 0.
    """
    known = (first | fresh)[:, None]
    start = np.clip(np.where(fresh[:, None], 0, scores) + evidence, least, _HIGHEST)
    # A step adds and clips. Two such steps make one of the same form, so a scan can double its reach.
    added, low, high = evidence.copy(), np.where(known, start, least), np.where(known, start, _HIGHEST)
    reach, longest = 1, int(ranks(first | fresh).max())
    while reach <= longest:
        later = slice(reach, None)
        bounds = [
            np.minimum(np.maximum(own[:-reach] + added[later], low[later]), high[later])
            for own in (low, high)
        ]
        low[later], high[later] = bounds
        added[later] = added[later] + added[:-reach]
        reach *= 2
    highest = best(low)
    decided = latest(first | fresh | (highest >= FIRES) | (highest < _CALM))
    stays = firing[decided] & ~fresh[decided] & (highest[decided] >= _CALM)
    begins = fresh | (np.where(first, best(scores), np.roll(highest, 1)) == 0)
    run = latest(first | begins)
    return Scores(low, highest, (highest[decided] >= FIRES) | stays, np.where(begins[run], run, -1))


def told(signal: str, step: int, at: int, firing: bool, **fields: Any) -> dict[str, Any]:
    """A row of alarms for what needs no test, since it is known."""
    row = {"time": step * STEP_NS - 1, "signal": signal, "group": "", "node": "", "subject": "", "note": ""}
    row |= {"at": at, "start": at, "abnormal": firing, "firing": firing, "score": FIRES * firing}
    return row | dict.fromkeys(("value", "usual", "total", "trials"), 0) | fields
