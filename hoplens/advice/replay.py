"""Replays requests through a model of replicas that batch continuously and prefill in chunks."""

import heapq
import math
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens.advice.statistics import Floats

Routing = Literal["round_robin", "least_requests", "random"]


@dataclass(frozen=True)
class Engine:
    """Each step gives one chunk to every running request, and spends up to `chunk_ms` on waiting prompts."""

    step_ms: float
    sequence_ms: float
    """What each running request adds to a step."""
    chunk_ms: float
    most_running: float = math.inf
    most_size: float = math.inf
    """The prompts that fit the KV cache at once, in the unit of `Load.size`."""
    slowness: float = 1


class Load(NamedTuple):
    """Requests in order of arrival."""

    arrival_ms: Floats
    size: Floats
    prefill_ms: Floats
    steps: Floats
    outside_ms: Floats
    """The part of its TTFT that does not occupy the engine. NaN if the answer is no stream."""


class _Replica:
    def __init__(self, engine: Engine, load: list[list[float]], first_ms: list[float]) -> None:
        self._engine, self._first_ms = engine, first_ms
        _, self._sizes, self._left_ms, self._steps, _ = load
        self._now_ms, self._step, self._size = 0.0, 0, 0.0
        self._waiting: deque[int] = deque()
        self._running: list[tuple[float, int]] = []
        """A heap of each request's last step."""

    @property
    def open(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: int, arrival_ms: float) -> None:
        self.run_until(arrival_ms)
        self._now_ms = max(self._now_ms, arrival_ms)
        self._waiting.append(request)

    def run_until(self, until_ms: float) -> None:
        """A step that begins before this time is finished."""
        engine, waiting, running = self._engine, self._waiting, self._running
        while self._now_ms < until_ms and (waiting or running):
            step_ms = (engine.step_ms + engine.sequence_ms * len(running)) * engine.slowness
            if waiting and self._has_room():
                self._prefill(step_ms)
            else:
                # Nothing changes until a request ends or arrives, so those steps are taken at once.
                steps = math.ceil(min(running[0][0] - self._step, (until_ms - self._now_ms) / step_ms))
                self._step += steps
                self._now_ms += steps * step_ms
            while running and running[0][0] <= self._step:
                self._size -= self._sizes[heapq.heappop(running)[1]]

    def _has_room(self) -> bool:
        fits = self._size + self._sizes[self._waiting[0]] <= self._engine.most_size
        return not self._running or (fits and len(self._running) < self._engine.most_running)

    def _prefill(self, step_ms: float) -> None:
        budget_ms, done = self._engine.chunk_ms, []
        self._step += 1
        while self._waiting and budget_ms > 0 and self._has_room():
            request = self._waiting[0]
            spent_ms = min(self._left_ms[request], budget_ms)
            self._left_ms[request] -= spent_ms
            budget_ms -= spent_ms
            if self._left_ms[request] <= 0:
                done.append(self._waiting.popleft())
                heapq.heappush(self._running, (self._step + self._steps[request] - 1, request))
                self._size += self._sizes[request]
        self._now_ms += step_ms + (self._engine.chunk_ms - budget_ms) * self._engine.slowness
        for request in done:
            self._first_ms[request] = self._now_ms


def replay(engine: Engine, load: Load, count: int, routing: Routing | NDArray[np.intp]) -> Floats:
    """Each request's TTFT, with `count` replicas. `routing` is a rule, or each request's replica."""
    columns, first_ms = [column.tolist() for column in load], [0.0] * len(load.size)
    replicas = [_Replica(engine, columns, first_ms) for _ in range(count)]
    rule, turns = (routing, np.arange(len(first_ms)) % count) if isinstance(routing, str) else (None, routing)
    if rule == "random":
        turns = np.random.default_rng(0).integers(count, size=len(first_ms))
    for request, (arrival_ms, turn) in enumerate(zip(columns[0], turns.tolist(), strict=True)):
        chosen = replicas[turn]
        if rule == "least_requests":
            for replica in replicas:
                replica.run_until(arrival_ms)
            chosen = min(chosen, *replicas, key=lambda replica: replica.open)
        chosen.add(request, arrival_ms)
    for replica in replicas:
        replica.run_until(math.inf)
    ttft_ms: Floats = np.array(first_ms) - load.arrival_ms + load.outside_ms
    return ttft_ms


def scaled(load: Load, factors: Floats) -> Load:
    """The load with each request's frequency times its factor. Its bursts and lulls stay where they are."""
    rng = np.random.default_rng(0)
    copies = np.floor(factors + rng.random(len(factors))).astype(int)
    kept, extra = np.flatnonzero(copies), np.repeat(np.arange(len(copies)), np.maximum(copies - 1, 0))
    # A copy arrives among its original's neighbours, and has the sizes of another copy.
    near = np.clip(extra + rng.uniform(-8, 8, len(extra)), 0, len(copies) - 1)
    arrival_ms = np.concatenate(
        [load.arrival_ms[kept], np.interp(near, np.arange(len(copies)), load.arrival_ms)]
    )
    order = np.argsort(arrival_ms, kind="stable")
    rows = np.concatenate([kept, rng.permutation(extra)])[order]
    return Load(arrival_ms[order], *(column[rows] for column in load[1:]))
