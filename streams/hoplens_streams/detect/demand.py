"""Whether a node gets much more work than it is used to."""

from dataclasses import dataclass

_USUAL_STEPS = 240
_RECENT_WEIGHT = 0.4
_LEAST_STEPS = 4
_SURGE = 1.8
_LINGERS = 4
"""Steps for which a queue may outlast its surge."""


@dataclass(slots=True)
class Demand:
    """Requests and prompt bytes per step with requests, as a slow and a fast running mean."""

    steps: int = 0
    usual: tuple[float, float] = (0, 0)
    recent: tuple[float, float] = (0, 0)
    surged: int = 0

    def add(self, tick: int, requests: float, prompt_bytes: float) -> None:
        self.steps = min(self.steps + 1, _USUAL_STEPS)
        self.recent = _toward(self.recent, requests, prompt_bytes, _RECENT_WEIGHT)
        if self.steps > _LEAST_STEPS and any(self.recent[n] > _SURGE * self.usual[n] for n in (0, 1)):
            self.surged = tick
        self.usual = _toward(self.usual, requests, prompt_bytes, 1 / self.steps)

    def surging(self, tick: int) -> bool:
        return tick - self.surged <= _LINGERS


def _toward(means: tuple[float, float], first: float, second: float, weight: float) -> tuple[float, float]:
    return means[0] + weight * (first - means[0]), means[1] + weight * (second - means[1])
