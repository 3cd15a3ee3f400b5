"""What each client will ask, drawn before anything runs.

Each client first draws its own habits and then its turns, so the workloads overlap: there are hasty people
and slow agents, long pastes in chats, and small documents.
"""

import ipaddress
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from hoplens.simulator.scenario import OFFICE, TENANT, Scenario

WARM_UP_S = 600
"""Sessions begin this long before the capture, so that it opens on a cluster at its usual load."""
_FIRST_ADDRESS = ipaddress.ip_address("10.34.0.1")
_MAX_CONTEXT_TOKENS = 120_000


@dataclass(frozen=True)
class Turn:
    prompt_tokens: int
    output_tokens: int
    pause_s: float = 0
    """From the last answer."""
    at_s: float = 0
    """Not before this long into the session."""
    reused_tokens: int = 0
    """The part of the prompt that the last turn left in the KV cache."""
    media_bytes: int = 0


@dataclass(frozen=True)
class Client:
    number: int
    workload: str
    address: str
    start_s: float
    node: str
    threads: list[list[Turn]]
    """Each thread sends one request at a time, on its own connection."""
    streamed: bool
    tls: bool
    delay_s: float
    """One way to the edge tap."""


class Dice:
    def __init__(self, *seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def around(self, median: float, spread: float) -> float:
        return median * math.exp(spread * self._rng.standard_normal())

    def count(self, median: float, spread: float, most: int = _MAX_CONTEXT_TOKENS) -> int:
        return min(max(round(self.around(median, spread)), 2), most)

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self._rng.random()

    def chance(self, share: float) -> bool:
        return self._rng.random() < share

    def wait(self, per_s: float) -> float:
        return self._rng.exponential(1 / per_s)

    def pick(self, weights: dict[str, float]) -> str:
        shares = np.array(list(weights.values()), float)
        return list(weights)[self._rng.choice(len(shares), p=shares / shares.sum())]


def _prompts(dice: Dice) -> list[list[Turn]]:
    pace, size = dice.around(60, 0.5), dice.around(120, 0.7)
    turns = range(int(dice.between(4, 10)))
    return [[Turn(dice.count(size, 0.7), dice.count(110, 0.6), dice.around(pace, 0.8)) for _ in turns]]


def _conversation(
    dice: Dice, count: int, opening: int, answer: float, pause: Callable[[], float], added: Callable[[], int]
) -> list[list[Turn]]:
    turns, context = [], 0
    for _ in range(count):
        if dice.chance(0.04) or context > _MAX_CONTEXT_TOKENS:
            context = 0
        turns.append(
            Turn((context or opening) + added(), dice.count(answer, 0.6), pause(), reused_tokens=context)
        )
        context = turns[-1].prompt_tokens + turns[-1].output_tokens
    return [turns]


def _chat(dice: Dice) -> list[list[Turn]]:
    pace = dice.around(60, 0.5)
    return _conversation(
        dice,
        int(dice.between(4, 12)),
        dice.count(1200, 1.0),
        120,
        lambda: dice.around(pace, 0.8),
        lambda: dice.count(1500 if dice.chance(0.1) else 20, 0.8),
    )


def _media(dice: Dice) -> list[list[Turn]]:
    pace, size = dice.around(50, 0.5), dice.around(400_000, 0.6)
    return [
        [
            Turn(dice.count(40, 0.6), 1, dice.around(pace, 0.8), media_bytes=int(dice.around(size, 0.3)))
            for _ in range(int(dice.between(4, 9)))
        ]
    ]


def _tool_loop(dice: Dice) -> list[list[Turn]]:
    pace = dice.around(3, 1.0)
    return _conversation(
        dice,
        int(dice.between(6, 20)),
        dice.count(3000, 0.7),
        80,
        lambda: dice.around(80, 0.8) if dice.chance(0.12) else dice.around(pace, 0.8),
        lambda: dice.count(250, 1.2),
    )


def _documents(dice: Dice) -> list[list[Turn]]:
    pace, size = dice.around(20, 1.0), dice.around(32_000, 0.4)
    turns = range(int(dice.between(4, 10)))
    return [[Turn(dice.count(size, 0.4), dice.count(50, 0.6), dice.around(pace, 0.8)) for _ in turns]]


def _batch(dice: Dice) -> list[list[Turn]]:
    """A pool of workers, or waves."""
    size, spread, lag_s = dice.around(500, 0.7), dice.between(0.1, 0.8), dice.around(0.01, 1.0)
    wave_s, rounds = dice.between(4, 9) * dice.chance(0.4), range(int(dice.between(4, 9)))
    return [
        [
            Turn(
                dice.count(size, spread), dice.count(70, 0.5), dice.around(lag_s, 0.5), n * wave_s + offset_s
            )
            for n in rounds
        ]
        for offset_s in [dice.between(0, 5 * lag_s) for _ in range(int(dice.between(3, 12)))]
    ]


def _scheduled(dice: Dice) -> list[list[Turn]]:
    period_s, jitter, size = dice.around(45, 0.5), dice.between(0, 0.05), dice.around(700, 0.9)
    return [
        [
            Turn(dice.count(size, 0.12), dice.count(70, 0.3), at_s=period_s * (n + dice.between(0, jitter)))
            for n in range(int(dice.between(6, 14)))
            if not dice.chance(0.03)
        ]
    ]


_WORKLOADS = {
    # Its turns, the share of clients that stream, and the share that use TLS.
    "U1": (_prompts, 0.0, 1.0),
    "U2": (_chat, 1.0, 1.0),
    "U3": (_media, 0.0, 0.7),
    "A1": (_tool_loop, 0.7, 0.8),
    "A2": (_documents, 0.3, 0.7),
    "A3": (_batch, 0.3, 0.5),
    "A4": (_scheduled, 0.3, 0.5),
}


def draw_clients(scenario: Scenario) -> list[Client]:
    *replicas, media_node = scenario.nodes
    weights = dict(zip(replicas, scenario.replica_weights, strict=True))
    clients = []
    for number, start_s in enumerate(_arrivals(scenario)):
        dice = Dice(scenario.seed, 1, number)
        workload = dice.pick(dict(scenario.mix))
        draw, streamed, tls = _WORKLOADS[workload]
        threads = [[replace(thread[0], pause_s=0), *thread[1:]] for thread in draw(dice)]
        in_office = dice.chance(scenario.office_share) and workload == "U2"
        clients.append(
            Client(
                number,
                workload,
                OFFICE if in_office else str(_FIRST_ADDRESS + number),
                start_s,
                media_node if workload == "U3" else dice.pick(weights),
                threads,
                dice.chance(streamed),
                dice.chance(tls),
                0.004 if in_office else dice.around(0.006 if workload[0] == "U" else 0.0008, 0.5),
            )
        )
    for index, fault in enumerate(scenario.faults):
        if per_s := fault.conditions.tenant_requests_per_s:
            dice = Dice(scenario.seed, 2, index)
            for node in [fault.node] if fault.node else replicas:
                count = int(per_s * fault.duration_s)
                threads = [[Turn(dice.count(14_000, 0.2), 30, at_s=n / per_s)] for n in range(count)]
                clients.append(
                    Client(len(clients), "A3", TENANT, fault.start_s, node, threads, False, True, 0.0005)
                )
    return clients


def _arrivals(scenario: Scenario) -> Iterator[float]:
    dice, peak = Dice(scenario.seed, 0), 1 + scenario.swing
    time_s: float = -WARM_UP_S
    while (time_s := time_s + dice.wait(peak * scenario.sessions_per_minute / 60)) < scenario.duration_s:
        if dice.chance(scenario.load_at(max(time_s, 0)) / peak):
            yield time_s
