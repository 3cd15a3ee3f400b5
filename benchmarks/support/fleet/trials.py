"""Faults and healthy cases. A seed chooses the traffic, the engine, the routing and what taps can see."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.support.fleet import traffic
from benchmarks.support.fleet.cluster import NEVER, Cluster, Replica
from benchmarks.support.fleet.engines import POLICIES, Model
from benchmarks.support.fleet.traffic import Request

PER_REPLICA_S = 0.4
BURSTY_S = 600
"""The bursty trace pauses for minutes, in which no fault can show. So its faults last this long."""
_TOKENS_PER_S = {"chat": 22_000, "agents": 60_000, "conv": 8000, "code": 8000, "mooncake": 30_000}
_CREEP_S = 45 * 60
_MOONCAKE_S = 1020
"""That trace's cache hits rise from 4% to 94%, so going round again would be a real loss of the cache."""
_ENDLESS = ("chat", "conv")


@dataclass
class Trial:
    name: str
    seed: int
    part: int
    kind: str
    rng: np.random.Generator
    cluster: Cluster
    named: bool
    start_s: float
    end_s: float
    """Of the fault."""
    until_s: float
    requests: list[Request] = field(default_factory=list)
    faulty: set[int] = field(default_factory=set)

    @property
    def model(self) -> Model:
        return self.cluster.replicas[0].model

    def victim(self) -> Replica:
        self.faulty = {number := int(self.rng.integers(len(self.cluster.replicas)))}
        return self.cluster.replicas[number]

    def more(self, per_s: float, since_s: float, until_s: float) -> list[Request]:
        return traffic.draw(self.kind, self.part, per_s, since_s, until_s, self.rng)


@dataclass(frozen=True)
class Case:
    apply: Callable[[Trial], None]
    cause: str = ""
    within_s: float = 0
    kinds: tuple[str, ...] = ("chat", "conv", "chat", "conv", "mooncake")


def _broken(how: str, retries: bool = False) -> Callable[[Trial], None]:
    def apply(trial: Trial) -> None:
        victim, trial.cluster.retries = trial.victim(), retries
        victim.broken, victim.broken_s = how, (trial.start_s, trial.end_s)

    return apply


def _slower(prefill: float, decode: float) -> Callable[[Trial], None]:
    def apply(trial: Trial) -> None:
        trial.victim().factors = lambda s: (prefill, decode) if trial.start_s <= s < trial.end_s else (1, 1)

    return apply


def _slow_from_the_start(trial: Trial) -> None:
    """It joins the others, or has been there as long as they have."""
    victim = trial.victim()
    victim.speed, trial.start_s = 2, trial.start_s * (trial.seed % 2)
    victim.since_s, trial.until_s = trial.start_s, min(trial.start_s + 600, trial.until_s)


def _creep(trial: Trial) -> None:
    trial.victim().factors = lambda s: (1 + min(max(s - trial.start_s, 0) / _CREEP_S, 1),) * 2


def _later(trial: Trial) -> None:
    trial.cluster.later_s, trial.faulty = (
        (trial.start_s, trial.end_s),
        set(range(len(trial.cluster.replicas))),
    )


def _overload(most_waiting: float) -> Callable[[Trial], None]:
    def apply(trial: Trial) -> None:
        """Half as much again as the replicas can do."""
        sample = [replace(own, arrival_s=0, patience_s=NEVER) for own in trial.more(8, 0, 50)]
        ends = sorted(own.first_s or 0 for own in Cluster([Replica(trial.model)]).serve(sample))
        capacity = (len(ends) - 100) / (ends[-1] - ends[99]) * len(trial.cluster.replicas)
        trial.end_s, trial.cluster.most_waiting = trial.start_s + 150, most_waiting
        trial.requests += trial.more(1.5 * capacity, trial.start_s, trial.end_s)

    return apply


def _affinity(trial: Trial) -> None:
    trial.cluster.routing, trial.cluster.affinity_lost_s = "affinity", (trial.start_s, trial.end_s)


def _deploy(speed: float) -> Callable[[Trial], None]:
    def apply(trial: Trial) -> None:
        """One replica after the other, over six minutes."""
        replicas, trial.named = trial.cluster.replicas, trial.named or speed > 1
        for number, old in enumerate(list(replicas)):
            old.until_s = trial.start_s + 360 * number / (len(replicas) - number)
            trial.faulty |= {len(replicas)} if speed > 1 else set()
            replicas.append(Replica(old.model, old.until_s, version="v2", speed=speed))

    return apply


def _long_prompts(trial: Trial) -> None:
    """Every 20 minutes, for 5, a twentieth more requests come, each of 20,000 tokens or more."""
    for since_s in np.arange(trial.start_s, trial.until_s, 1200):
        for own in trial.more(0.05 * PER_REPLICA_S * len(trial.cluster.replicas), since_s, since_s + 300):
            trial.requests.append(replace(own, prompt=int(trial.rng.uniform(20_000, 90_000)), prefix=()))


def _scale_up(trial: Trial) -> None:
    count = len(trial.cluster.replicas) // 2
    trial.cluster.replicas += [Replica(trial.model, trial.start_s + 120 * n / count) for n in range(count)]
    trial.requests += trial.more(PER_REPLICA_S * count, trial.start_s, trial.until_s)


def _clients_leave(trial: Trial) -> None:
    for own in trial.requests:
        if trial.rng.random() < 0.1:
            own.patience_s, own.output = trial.rng.uniform(0.05, 4), 1 + int(own.output * trial.rng.random())
            own.outcome = "client_left"


def _unlike_gpus(trial: Trial) -> None:
    """A half or a quarter of them take 1.8 times as long as the others, and get as many requests."""
    replicas = trial.cluster.replicas
    for number, own in enumerate(replicas):
        older = number < len(replicas) // (2, 4)[trial.seed % 2]
        own.speed, own.gpu = (1.35, "A100") if older else (0.75, "H100")


FAULTS = {
    "A replica refuses": Case(_broken("refuses"), "replica_down", 30),
    "It is killed": Case(_broken("killed"), "replica_down", 30),
    "It is killed, and the gateway retries": Case(_broken("killed", retries=True), "replica_down", 30),
    "It hangs": Case(_broken("hangs"), "hung_replica", 30),
    "It fails a fifth of its requests": Case(_broken("fails"), "errors", 120),
    "Prefill twice as slow": Case(_slower(2, 1), "slow_replica", 90),
    "Decode three times as slow": Case(_slower(1, 3), "slow_replica", 90),
    "Prefill 1.5 times as slow": Case(_slower(1.5, 1), "slow_replica", 180),
    "Twice as slow from its first request": Case(_slow_from_the_start, "slow_replica", 300),
    "Creeping to twice as slow in 45 minutes": Case(_creep, "slow_replica", 0.6 * _CREEP_S, _ENDLESS),
    "Every request 500 ms later": Case(_later, "slow_replica", 90),
    "Overload": Case(_overload(NEVER), "overload", 90),
    "Overload with 429s": Case(_overload(4), "overload", 90),
    "Routing loses its cache affinity": Case(_affinity, "cache_misses", 300, ("chat",)),
    "A rolling deploy to a slower version": Case(_deploy(2), "bad_deploy", 300),
}
HEALTHY = {
    "Steady": Case(lambda _: None, kinds=_ENDLESS),
    "Bursts": Case(lambda _: None, kinds=("code",)),
    "Long prompts": Case(_long_prompts, kinds=(*_ENDLESS, "agents")),
    "Coding agents": Case(lambda _: None, kinds=("agents",)),
    "Scale-up": Case(_scale_up, kinds=(*_ENDLESS, "agents")),
    "A good deploy": Case(_deploy(1), kinds=(*_ENDLESS, "agents")),
    "Clients that leave": Case(_clients_leave, kinds=(*_ENDLESS, "agents")),
    "Unlike GPUs": Case(_unlike_gpus, kinds=(*_ENDLESS, "agents")),
}


def make(
    name: str,
    seed: int,
    part: int,
    replicas: int = 8,
    healthy_s: float = 3600,
    start_s: float = 0,
    kind: str = "",
) -> Trial:
    case, rng = (FAULTS | HEALTHY)[name], np.random.default_rng((seed, part, *name.encode()))
    kinds = [kind for kind in case.kinds if part or kind != "mooncake"]
    kind, policy = kind or kinds[seed % len(kinds)], POLICIES[int(rng.integers(len(POLICIES)))]
    model = Model(
        policy,
        _TOKENS_PER_S[kind] * rng.uniform(0.8, 1.4),
        rng.uniform(0.012, 0.03),
        int(rng.choice((32, 64, 256))),
        int(rng.choice((2048, 8192))),
    )
    routings = ("affinity",) if kind == "agents" else ("affinity", "round_robin", "random", "least")
    cluster = Cluster([Replica(model) for _ in range(replicas)], str(rng.choice(routings)), seed=seed)
    cluster.error_share = float(rng.choice((0, 0, 0.001)))
    lasts_s = max(case.within_s + 120, BURSTY_S if kind == "code" else 240)
    longest_s = _MOONCAKE_S if kind == "mooncake" else NEVER
    start_s = (rng.uniform(420, min(1200, longest_s - lasts_s)), start_s)[bool(start_s)]
    end_s = start_s + lasts_s
    until_s = min(end_s + 240, longest_s) if name in FAULTS else healthy_s
    trial = Trial(name, seed, part, kind, rng, cluster, bool(rng.integers(2)), start_s, end_s, until_s)
    trial.requests = trial.more(PER_REPLICA_S * replicas, 0, until_s)
    whole_share = rng.choice((0, 0, 0.15))
    for request, chance in zip(trial.requests, rng.random(len(trial.requests)).tolist(), strict=True):
        request.stream = chance >= whole_share
    case.apply(trial)
    return trial
