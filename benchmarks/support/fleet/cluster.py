"""A gateway and its replicas, with what can go wrong."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from benchmarks.support.fleet.engines import Engine, Model
from benchmarks.support.fleet.traffic import Request

NEVER = math.inf


@dataclass
class Replica:
    model: Model
    since_s: float = 0
    until_s: float = NEVER
    """While the gateway sends it requests."""
    version: str = "v1"
    gpu: str = "H100"
    speed: float = 1
    """By how much it is always slower."""
    factors: Callable[[float], tuple[float, float]] = lambda _: (1, 1)
    broken: str = ""
    """refuses, killed, hangs or fails, within `broken_s`."""
    broken_s: tuple[float, float] = (NEVER, NEVER)


@dataclass
class Cluster:
    replicas: list[Replica]
    routing: str = "round_robin"
    """round_robin, random, least or affinity."""
    retries: bool = False
    """Whether a refused request is sent elsewhere. That replica then rests for 10 s, as with nginx."""
    affinity_lost_s: tuple[float, float] = (NEVER, NEVER)
    later_s: tuple[float, float] = (NEVER, NEVER)
    """In this span, each request waits 500 ms before its replica takes it up."""
    most_waiting: float = NEVER
    """A replica with so many waiting answers 429."""
    error_share: float = 0
    seed: int = 0
    attempts: list[Request] = field(default_factory=list)

    def serve(self, requests: list[Request]) -> list[Request]:
        """Returns all attempts, in the order of their starts."""
        rng, resting = random.Random(self.seed), dict[int, float]()
        engines = [
            Engine(own.model, self.seed * 10_000 + n, _factors(own)) for n, own in enumerate(self.replicas)
        ]
        breaks = sorted(
            (own.broken_s[0], n) for n, own in enumerate(self.replicas) if own.broken in ("killed", "hangs")
        )
        changes = sorted({time for own in self.replicas for time in (own.since_s, own.until_s)})
        live: list[int] = []
        for turn, request in enumerate(sorted(requests, key=lambda own: own.arrival_s)):
            now_s = request.arrival_s
            while breaks and breaks[0][0] <= now_s:
                self._break(engines[breaks[0][1]], *breaks.pop(0))
            while changes and changes[0] <= now_s:
                live = [n for n, own in enumerate(self.replicas) if own.since_s <= now_s < own.until_s]
                changes.pop(0)
            for tried in range(2):
                usable = [n for n in live if resting.get(n, 0) <= now_s] or live if resting else live
                attempt = replace(request, start_s=now_s + 0.002 * tried)
                attempt.replica = self._choose(attempt, usable, engines, turn, rng)
                self._send(attempt, engines[attempt.replica], rng)
                self.attempts.append(attempt)
                if attempt.outcome != "refused" or not self.retries or tried:
                    break
                attempt.retried, resting[attempt.replica] = True, now_s + 10
        for engine in engines:
            engine.run(1e9)
        return self.attempts

    def _choose(
        self, request: Request, live: list[int], engines: list[Engine], turn: int, rng: random.Random
    ) -> int:
        lost = self.affinity_lost_s[0] <= request.start_s < self.affinity_lost_s[1]
        if self.routing == "affinity" and not lost:
            # The first live one in the conversation's own order, so that few move when replicas come and go.
            own, usable = random.Random(request.session), set(live) if len(live) < len(engines) else None
            while usable is not None and (number := own.randrange(len(engines))) not in usable:
                pass
            return own.randrange(len(engines)) if usable is None else number
        if self.routing == "least":
            pair = rng.choices(live, k=2)
            for number in pair:
                engines[number].run(request.start_s)
            return min(pair, key=lambda number: len(engines[number]))
        return live[turn % len(live)] if self.routing == "round_robin" else rng.choice(live)

    def _send(self, request: Request, engine: Engine, rng: random.Random) -> None:
        own, now_s = self.replicas[request.replica], request.start_s
        broken = own.broken if own.broken_s[0] <= now_s < own.broken_s[1] else ""
        request.queued_s = now_s + 0.5 * (self.later_s[0] <= now_s < self.later_s[1])
        engine.run(request.queued_s)
        if broken in ("refuses", "killed"):
            request.outcome, request.end_s = "refused", now_s + 0.0002
        elif broken == "hangs":
            self._hang(request, own)
        elif rng.random() < (0.2 if broken == "fails" else self.error_share):
            request.outcome, request.end_s = "server_error", now_s + 0.004
        elif len(engine.waiting) >= self.most_waiting:
            request.outcome, request.end_s = "rejected", now_s + 0.002
        else:
            engine.add(request)

    def _break(self, engine: Engine, at_s: float, number: int) -> None:
        engine.run(at_s)
        own = self.replicas[number]
        for request in engine.stop():
            request.outcome, request.end_s = "cut_off" if request.tokens else "server_error", engine.now_s
            if own.broken == "hangs":
                self._hang(request, own)

    def _hang(self, request: Request, replica: Replica) -> None:
        """Its client waits until it loses patience, or the replica is restarted."""
        request.end_s = min((request.last_s or request.start_s) + request.patience_s, replica.broken_s[1])
        request.outcome = "cut_off" if request.tokens else "timeout"


def _factors(replica: Replica) -> Callable[[float], tuple[float, float]]:
    def factors(time_s: float) -> tuple[float, float]:
        prefill, decode = replica.factors(time_s)
        return prefill * replica.speed, decode * replica.speed

    return factors
