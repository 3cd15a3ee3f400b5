"""Which units are saved when."""

import logging
import time
from collections.abc import Container, Mapping
from typing import NamedTuple, Protocol

from hoplens_streams.worker import metrics, snapshot
from hoplens_streams.worker.effects import INTERNAL, Place
from hoplens_streams.worker.sink import Checkpoint

ROUND_BYTES = 1 << 20
"""A unit sits out a round for each such amount in its last checkpoint, so saving keeps to a steady cost."""
MAX_ROUNDS = 24

log = logging.getLogger(__name__)


class Unit(Protocol):
    """The router, or one partition of a stage."""

    @property
    def version(self) -> int: ...

    def save(self) -> bytes: ...


class _Saved(NamedTuple):
    version: int
    due_round: int


class Checkpoints:
    def __init__(self, round_s: float) -> None:
        self._round_s = round_s
        self._round = 0
        self._next_at = time.monotonic() + round_s
        self._saved: dict[Place, _Saved] = {}

    def note_loaded(self, place: Place, unit: Unit) -> None:
        self._saved[place] = _Saved(unit.version, 0)

    def wait_s(self) -> float:
        """Until the next round."""
        return max(self._next_at - time.monotonic(), 0)

    def take(self, units: Mapping[Place, Unit], urgent: Container[Place]) -> tuple[bool, list[Checkpoint]]:
        """Whether a round has come, and the state of each unit that has changed and is due or urgent."""
        if is_round := not self.wait_s():
            self._round, self._next_at = self._round + 1, time.monotonic() + self._round_s
        taken = []
        for place, unit in units.items():
            saved = self._saved[place]
            if unit.version != saved.version and (
                place in urgent or (is_round and saved.due_round <= self._round)
            ):
                state = unit.save()
                rounds = min(1 + len(state) // ROUND_BYTES, MAX_ROUNDS)
                self._saved[place] = _Saved(unit.version, self._round + rounds)
                if _fits(place, state):
                    taken.append(Checkpoint(str(place), unit.version, state))
        return is_round, taken


def _fits(place: Place, state: bytes) -> bool:
    metrics.CHECKPOINT_BYTES.labels(str(place).removeprefix(INTERNAL)).set(len(state))
    if len(state) > snapshot.MAX_BYTES:
        metrics.EVENTS.labels(place.topic.removeprefix(INTERNAL), "checkpoint_too_large").inc()
        log.warning(
            "%s holds %d MB, too much to save, so a restart replays more. Use more partitions",
            place,
            len(state) >> 20,
        )
    return len(state) <= snapshot.MAX_BYTES
