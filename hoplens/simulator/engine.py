"""One node's inference engine: a queue for prefill, a batch for decode, and a KV cache."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass
from typing import Final

from hoplens.simulator.clients import Dice, Turn
from hoplens.simulator.faults import Conditions

KV_CAPACITY_TOKENS: Final = 1_000_000
_BATCH_SLOTS = 32
_PREFILL_S = 0.03
_PREFILL_TOKENS_PER_S = 40_000
_DECODE_S = 0.014
_DECODE_PER_RUNNING_S = 0.0005
_IMAGE_S = 1.6
_SCHEDULER_S = 0.004


@dataclass(frozen=True)
class Work:
    """What the engine did for one request."""

    queued_s: float
    prefill_s: float
    prefilled_s: float
    first_s: float
    last_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preempted: bool


class Engine:
    def __init__(self) -> None:
        self.works: list[Work] = []
        self.cache_levels: list[tuple[float, float]] = []
        """The share of the KV cache in use, at each look-up."""
        self._prefill_free_s = -float("inf")
        self._running: list[float] = []
        self._cache: OrderedDict[int, tuple[float, int]] = OrderedDict()

    def has_cached(self, conversation: int, now_s: float, conditions: Conditions) -> bool:
        """Drop what has expired, then the oldest beyond capacity, and look for this conversation."""
        self._cache = OrderedDict(entry for entry in self._cache.items() if entry[1][0] >= now_s)
        capacity = KV_CAPACITY_TOKENS * min(conditions.kv_capacity, 1)
        held = sum(tokens for _, tokens in self._cache.values())
        self.cache_levels.append((now_s, min(held / capacity, 1)))
        while held > capacity:
            held -= self._cache.popitem(last=False)[1][1]
        return self._cache.pop(conversation, None) is not None

    def keep(self, conversation: int, tokens: int, until_s: float) -> None:
        self._cache[conversation] = (until_s, tokens)

    def run(self, turn: Turn, cached_tokens: int, now_s: float, conditions: Conditions, dice: Dice) -> Work:
        """Prefill takes one request at a time, in order, once the batch has room for it."""
        start_s = max(now_s, self._prefill_free_s)
        slots = max(round(_BATCH_SLOTS * min(conditions.batch_slots, 1)), 1)
        while self._running and (self._running[0] <= start_s or len(self._running) >= slots):
            start_s = max(start_s, heapq.heappop(self._running))
        speed = conditions.gpu_speed * (1 - conditions.gpu_stolen) * (conditions.pcie_width / 16) ** 0.6
        work_s = (
            _IMAGE_S if turn.media_bytes else (turn.prompt_tokens - cached_tokens) / _PREFILL_TOKENS_PER_S
        )
        # With too little cache a request is put back, and its prompt is computed again.
        preempted = dice.chance(1 - conditions.kv_capacity**0.2)
        work_s += preempted * (turn.prompt_tokens / _PREFILL_TOKENS_PER_S + 4 * _PREFILL_S)
        self._prefill_free_s = start_s + dice.around(_PREFILL_S + work_s, 0.08) / speed
        starved_s = 0.1 * conditions.cpu_starvation / (1 - conditions.cpu_starvation)
        first_s = self._prefill_free_s + dice.around(
            _SCHEDULER_S + starved_s + conditions.fabric_delay_s, 0.2
        )
        step_s = (_DECODE_S + _DECODE_PER_RUNNING_S * len(self._running)) / speed**0.5 + starved_s / 20
        last_s = first_s + (turn.output_tokens - 1) * step_s
        heapq.heappush(self._running, last_s)
        tokens = (turn.prompt_tokens, cached_tokens, turn.output_tokens)
        self.works.append(Work(now_s, start_s, self._prefill_free_s, first_s, last_s, *tokens, preempted))
        return self.works[-1]
