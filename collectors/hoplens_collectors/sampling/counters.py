"""From the readings of counters to their increases, through wraps and resets."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

Readings = Mapping[Any, float | None]

_WRAP = 2**32
_ALL_ONES = (_WRAP - 1, 2**64 - 1)
_SMALL_STEP = 2**26
"""A fall counts as a wrap if the step across 2**32 is below this, or like the counter's step before."""


@dataclass(frozen=True)
class Change:
    """What one device's counters gained since its last sample. Unknown increases are left out."""

    gained: Mapping[Any, float]
    seconds: float | None = None
    first: bool = False

    def rate(self, name: Hashable, scale: float = 1) -> float | None:
        gained = self.gained.get(name)
        return None if gained is None or not self.seconds else gained * scale / self.seconds

    def per(self, name: Hashable, other: Hashable, scale: float = 1) -> float | None:
        """One increase over another, such as time per operation."""
        gained, count = self.gained.get(name), self.gained.get(other)
        return None if gained is None or not count else gained * scale / count

    def count(self, name: Hashable) -> int | None:
        gained = self.gained.get(name)
        return None if gained is None else round(gained)


class Counters:
    """The last readings of a set of devices. One that misses a round starts afresh, so none pile up."""

    def __init__(self, *, wrap: bool) -> None:
        """`wrap` says whether the counters may be 32 bits wide. Otherwise every fall is a reset."""
        self._wrap = wrap
        self._clock: float | None = None
        self._seconds: float | None = None
        self._before: dict[Hashable, tuple[Readings, Readings]] = {}
        self._now: dict[Hashable, tuple[Readings, Readings]] = {}

    def start_round(self, clock: float | None) -> None:
        """`clock` is in seconds, or None where the time of these readings is not known."""
        self._seconds = None if clock is None or self._clock is None else clock - self._clock
        self._clock = clock
        self._before, self._now = self._now, {}

    def change(self, device: Hashable, readings: Readings) -> Change:
        gained: dict[Any, float] = {}
        self._now[device] = readings, gained
        if device not in self._before:
            return Change(gained, first=True)
        earlier, earlier_gained = self._before[device]
        for name, now in readings.items():
            before = earlier.get(name)
            if now is None or before is None or now in _ALL_ONES:
                continue
            if now >= before:
                gained[name] = now - before
            elif self._wrap and before < _WRAP:
                step = now + _WRAP - before
                if step < min(max(_SMALL_STEP, 2 * (earlier_gained.get(name) or 0)), _WRAP // 2):
                    gained[name] = step
        return Change(gained, self._seconds)
