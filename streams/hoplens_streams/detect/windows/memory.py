"""What the windows of a node's partition keep from one step to the next."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Final

MAX_REMEMBERED: Final = 100_000
"""Of each kind of thing in `Memory`. The one that has been unchanged the longest is forgotten."""
_MAX_CHANGES = 4

Changes = list[tuple[int, str]]
"""The steps from which the latest values of a fact count."""


@dataclass(slots=True)
class Flow:
    """A connection with retransmissions, as the edge and cluster taps count it."""

    node: str = ""
    views: dict[str, list[int]] = field(default_factory=dict)
    """By role: start, packets, and the client's and the server's repeats and refills."""
    counted: int = 0
    collided: bool = False


@dataclass(slots=True)
class Beat:
    """A source that should keep reporting."""

    step: int
    last_ns: int
    usual: int = 1
    """The longest recent gap, in steps."""
    beats: int = 1


@dataclass
class Memory:
    flows: dict[str, Flow] = field(default_factory=dict)
    beats: dict[str, Beat] = field(default_factory=dict)
    failed_gpus: dict[str, Changes] = field(default_factory=dict)
    """By UUID and node: the steps and the words of XIDs from which the GPU is not back."""
    placements: dict[str, Changes] = field(default_factory=dict)
    """By node: the NUMA nodes of its GPUs and RNICs."""
    gpu_kinds: dict[str, Changes] = field(default_factory=dict)
    """By node."""
    models: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By replica and version: the first model that it was seen to serve, and when."""

    def trim(self, counters: Counter[str]) -> None:
        table: dict[str, Any]
        for name, table in vars(self).items():
            for key in list(islice(table, max(len(table) - MAX_REMEMBERED, 0))):
                del table[key]
                counters[f"{name}_forgotten"] += 1


def note_change(facts: dict[str, Changes], key: str, step: int, value: str) -> None:
    changes = facts.setdefault(key, [])
    if not changes or changes[-1][1] != value:
        changes[:] = [*changes, (step, value)][-_MAX_CHANGES:]


def as_of(changes: Changes | None, step: int) -> str:
    return next((value for since, value in reversed(changes or ()) if since <= step), "")
