"""Four ways in which engines schedule prompts, each with a prefix cache and a limit on its batch."""

import heapq
import math
import random
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice

from benchmarks.support.fleet.traffic import BLOCK_TOKENS, Request

POLICIES = ("serial", "chunked", "batched", "shared")
"""serial: one prompt at a time, beside decoding. chunked: each step decodes and fills a budget of tokens with
the oldest prompts, as vLLM does. batched: all waiting prompts are computed at once while decoding stops, as
SGLang and TGI can. shared: a step's budget is split evenly among the waiting prompts.
"""


@dataclass(frozen=True)
class Model:
    policy: str
    tokens_per_s: float
    step_s: float = 0.02
    slots: int = 64
    budget: int = 2048
    cache_tokens: int = 2_000_000
    noise: float = 0.06


class Engine:
    def __init__(self, model: Model, seed: int, factors: Callable[[float], tuple[float, float]]) -> None:
        """`factors` says by how much prefill and decoding are slower at a time."""
        self.model, self._factors, self._random = model, factors, random.Random(seed)
        self.now_s = 0.0
        self.waiting: deque[Request] = deque()
        self.running: list[tuple[float, int, float, Request]] = []
        """A heap by the value of `_decoded` at which each is done, with the value at its first token."""
        self._decoded, self._context, self._order = 0.0, 0, count()
        self._cache: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, request: Request) -> None:
        request.left = -1
        self.waiting.append(request)

    def run(self, until_s: float) -> None:
        """A step that has begun is finished, so the clock may pass `until_s`."""
        while self.now_s < until_s and len(self):
            self._drop_impatient()
            prefill, decode = self._factors(self.now_s)
            model, noise = self.model, self._random.lognormvariate(0, self.model.noise)
            step_s = (model.step_s * (1 + 0.012 * len(self.running)) + 1e-8 * self._context) * decode
            if shares := self._schedule():
                work_s = sum(tokens * (1 + (own.prompt - own.left) / 60_000) for own, tokens in shares)
                took_s = (
                    work_s / model.tokens_per_s * prefill
                    + (step_s if model.policy in ("chunked", "shared") else 0.015 * prefill)
                ) * noise
                self._decode({"serial": took_s / step_s, "batched": 0}.get(model.policy, 1), took_s)
                self._prefill(shares)
            elif self.running:
                steps = min(
                    self.running[0][0] - self._decoded, (min(until_s, self.now_s + 2) - self.now_s) / step_s
                )
                steps = max(steps, 1e-6) if model.policy == "serial" else math.ceil(steps)
                self._decode(steps, steps * step_s * noise ** (1 / 3))
        self.now_s = max(self.now_s, until_s)

    def stop(self) -> list[Request]:
        """It loses all its requests and its cache."""
        for _, _, began, request in self.running:
            request.tokens, request.last_s = (
                1 + int(self._decoded - began),
                max(self.now_s, request.first_s or 0),
            )
        lost = [*self.waiting, *(entry[3] for entry in self.running)]
        self.waiting, self.running, self._context, self._cache = deque(), [], 0, OrderedDict()
        return lost

    def _drop_impatient(self) -> None:
        while self.waiting and (end_s := (own := self.waiting[0]).start_s + own.patience_s) < self.now_s:
            self.waiting.popleft()
            own.end_s, own.outcome = end_s, "timeout" if own.patience_s >= 30 else "client_left"

    def _schedule(self) -> list[tuple[Request, float]]:
        model = self.model
        room = min(model.slots - len(self.running), 1 if model.policy == "serial" else 8)
        admitted, shares = list(islice(self.waiting, max(room, 0))), []
        budget = {"serial": math.inf, "batched": 16_384}.get(model.policy, model.budget)
        for request in admitted:
            if budget <= 0:
                break
            if request.left < 0:
                hits = next(
                    (n for n, block in enumerate(request.prefix) if block not in self._cache),
                    len(request.prefix),
                )
                request.left, request.begun_s = max(request.prompt - hits * BLOCK_TOKENS, 16), self.now_s
            tokens = {"chunked": budget, "shared": model.budget / len(admitted)}.get(model.policy, math.inf)
            shares.append((request, min(request.left, tokens)))
            budget -= shares[-1][1]
        return shares

    def _prefill(self, shares: list[tuple[Request, float]]) -> None:
        for request, tokens in shares:
            request.left -= tokens
            if request.left <= 0:
                self.waiting.remove(request)
                request.first_s, self._context = self.now_s, self._context + request.prompt
                heapq.heappush(
                    self.running,
                    (self._decoded + request.output - 1, next(self._order), self._decoded, request),
                )
                for block in reversed(request.prefix):
                    self._cache[block] = None
                    self._cache.move_to_end(block)
        while len(self._cache) * BLOCK_TOKENS > self.model.cache_tokens:
            self._cache.popitem(last=False)
        self._decode(0, 0)

    def _decode(self, steps: float, took_s: float) -> None:
        self._decoded, self.now_s = self._decoded + steps, self.now_s + took_s
        while self.running and self.running[0][0] <= self._decoded + 1e-9:
            done, _, _, request = heapq.heappop(self.running)
            end_s = self.now_s - (took_s * (self._decoded - done) / steps if steps else 0)
            request.end_s = request.last_s = max(end_s, request.first_s or 0)
            request.tokens, request.outcome = request.output, request.outcome or "ok"
            self._context -= request.prompt
