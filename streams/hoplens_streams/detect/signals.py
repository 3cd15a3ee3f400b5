"""What a signal is, and the steps of time in which all are judged."""

from dataclasses import dataclass
from typing import Final, Literal

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import SECOND

STEP_S: Final = 5
STEP_NS: Final = STEP_S * SECOND
"""Rows are judged in steps of this much event time. Step n ends at n times this."""
MINUTE: Final = 60 // STEP_S
HOUR: Final = 60 * MINUTE
"""In steps."""
MAX_SAMPLES: Final = 8
"""Of one window's requests, attempts or operations. Each then stands for several."""

FULL_BATCH: Final = "full batch"
"""The note of a slow prefill that took no longer than usual once another answer had ended."""

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Keys = NDArray[np.uint64]

Mode = Literal["latency", "level", "work", "savings", "silence", "share", "surge", "event", "told", "fact"]
Power = Literal["opens", "confirms", "explains", "informs"]
Place = Literal["node", "replica", "group"]


@dataclass(frozen=True)
class Signal:
    """Something that is watched, and what it means when it is not as expected. Its mode says how:

    latency: each request or operation against a limit from its history, for its size.
    level: a step's highest value against a limit from its history.
    work: a replica's own work against the distribution of its peers' and its own, for its size.
    savings: the share of prompts that took far less than a full prefill, against that share's history.
    silence: how long a replica has given no output, against how long its prompts should take.
    share: failures out of attempts or requests, against the usual share.
    surge: a step's demand against its mean.
    event: a count of things that should not happen at all.
    told: judged where it arises, such as a burn rate. fact: not judged, and only remembered.

    One that `opens` is enough for an incident. One that `confirms` opens it together with requests that are
    suspected to be slow. One that `explains` adds evidence to an incident. One that `informs` serves rules.
    """

    name: str
    mode: Mode
    hop: str | None = None
    cause: str = "unknown"
    text: str = ""
    """The evidence in words, with {now}, {usual}, {times}, {count}, {subject} and {note}."""
    unit: str = ""
    power: Power = "opens"
    place: Place = "node"
    rise: float = 0
    """The least rise that counts. For a latency or work it is a share of the usual, for a ratio a share of
    the way from the usual to 1, for an event the count that is enough, and else an amount."""
    spread: float = 5
    """And the least in standard deviations."""
    floor_ms: float | None = None
    """What a latency must rise by. Without it, a share of the service's usual wait."""
    tails: float = 0
    """Its limit is at least this many times its usual 95th percentile."""
    growth: float = 1
    """The power of its size with which work may grow further, beyond the sizes that were learned."""
    chance: float = 0.05
    """How often a healthy sample is taken to pass its limit. For a share, the least that is usual."""
    faulty: tuple[float, ...] = ()
    """The shares of failures that are tested for."""
    tolerated: float = 0
    """The share of all packets or frames up to which an event is no fault."""
    steps: int = 2
    """The fewest steps in which it can fire. Samples of one step often share a passing cause."""
    lasts_s: float = 0
    """The least time from its first sign to its latest."""
    window_s: int = 60
    """An event is over when it has not recurred for this long."""
    pooled: bool = False
    """Whether a node without a baseline borrows that of all nodes together."""


def step_of(times_ns: Ints) -> Ints:
    return times_ns // STEP_NS + 1


def time_of(steps: Ints) -> Ints:
    """The `time` of windows: the last nanosecond of their steps."""
    return steps * STEP_NS - 1


def amount(value: float, unit: str) -> str:
    """A value as it stands in a sentence."""
    if unit == "ratio":
        return f"{value:.0%}"
    number = f"{value:,.0f}" if abs(value) >= 10 else f"{round(value, 2):.2g}"
    return f"{number}{unit}" if unit in ("", "/s") else f"{number} {unit}"
