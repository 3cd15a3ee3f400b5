"""Runs requests through vLLM's own scheduler and prefix cache, in virtual time.

It needs the Python that holds vLLM and the recorder's stub platform (../shared/engines/recorder), so it
imports nothing of hoplens. `vllm_runs.py` calls it:

    python vllm_scheduler.py MODEL_FOLDER RUNS.json RESULTS.json

Only the forward pass is made up: a step takes a fixed time, plus some for each sequence and prefill token.
"""

import json
import os
import random
import sys
import time
from collections import deque
from copy import deepcopy
from typing import Any

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
os.environ |= {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
os.environ["SLEEPY_FACTOR_FILE"] = os.devnull

from vllm import EngineArgs, SamplingParams
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.engine import EngineCoreEventType
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

BLOCK_TOKENS = 256
PREFIX_TOKENS = 512
"""Tokens that one of a request's `prefix` ids stands for."""
Json = dict[str, Any]


class Replica:
    """One scheduler, and the clock that it reads."""

    running: "Replica | None" = None

    def __init__(self, core: EngineCore, run: Json, number: int) -> None:
        config, blocks = deepcopy(core.vllm_config), deepcopy(core.scheduler.kv_cache_config)
        config.scheduler_config.max_num_seqs = run["max_seqs"]
        config.scheduler_config.max_num_batched_tokens = run["step_tokens"]
        config.scheduler_config.max_num_scheduled_tokens = run["step_tokens"]
        config.cache_config.num_gpu_blocks = blocks.num_blocks = run["kv_tokens"] // BLOCK_TOKENS
        block_size, hash_block_size = resolve_kv_cache_block_sizes(blocks, config)
        self.scheduler = type(core.scheduler)(
            vllm_config=config,
            kv_cache_config=blocks,
            structured_output_manager=core.structured_output_manager,
            collect_stats=True,
            block_size=block_size,
            hash_block_size=hash_block_size,
        )
        self.hasher, self.run, self.now = core.request_block_hasher, run, 0.0
        self.faults = [fault for fault in run["faults"] if fault["replica"] == number]
        self.arrivals: deque[tuple[str, Json]] = deque()
        self.open: dict[str, Json] = {}
        self.random = random.Random(number)

    def run_until(self, until_s: float) -> None:
        Replica.running = self
        while self.now < until_s and (self.arrivals or self.open):
            if not self.open:
                self.now = max(self.now, self.arrivals[0][1]["arrival_s"])
            # As in vLLM's busy loop, requests are taken in between steps.
            while self.arrivals and self.arrivals[0][1]["arrival_s"] <= self.now:
                self.add(*self.arrivals.popleft())
            self.step()

    def add(self, name: str, row: Json) -> None:
        tokens = [part for part in row.get("prefix", ()) for _ in range(PREFIX_TOKENS)][
            : row["prompt_tokens"]
        ]
        tokens += [10**9 + int(name)] * (row["prompt_tokens"] - len(tokens))
        params = SamplingParams(max_tokens=row["output_tokens"], ignore_eos=True)
        self.scheduler.add_request(Request(name, tokens, params, None, block_hasher=self.hasher))
        self.open[name] = row

    def step(self) -> None:
        step, sampled, prefill = self.scheduler.schedule(), [], 0
        for name, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            prefill += count if count > 1 else 0
            sampled.append([1] if request.num_computed_tokens >= request.num_tokens else [])
        fault = next((f for f in self.faults if f["from_s"] <= self.now < f["until_s"]), {})
        step_ms, sequence_ms, token_ms = self.run["cost_ms"]
        ms = (step_ms + sequence_ms * len(sampled)) * fault.get("decode", 1)
        ms += token_ms * prefill * fault.get("prefill", 1)
        self.now += ms * self.random.uniform(0.96, 1.04) / 1000
        names = list(step.num_scheduled_tokens)
        outputs = self.scheduler.update_from_output(
            step, ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        )
        for output in (output for own in outputs.values() for output in own.outputs):
            self.note(self.open[output.request_id], output)

    def note(self, row: Json, output: Any) -> None:
        if "first_s" not in row and output.new_token_ids:
            # vLLM's request_queue_time_seconds is this difference.
            events = {event.type: event.timestamp for event in reversed(output.events)}
            row["queue_s"] = events[EngineCoreEventType.SCHEDULED] - events[EngineCoreEventType.QUEUED]
            row["first_s"] = row["end_s"] = self.now
        row["max_gap_s"], row["end_s"] = max(row.get("max_gap_s", 0), self.now - row["end_s"]), self.now
        if output.finish_reason is not None:
            del self.open[output.request_id]


def serve(core: EngineCore, run: Json) -> list[Json]:
    replicas = [Replica(core, run, number) for number in range(run["replicas"])]
    chooser = random.Random(0)
    for number, row in enumerate(run["requests"]):
        for replica in replicas:
            replica.run_until(row["arrival_s"])
        turn = [(number + step) % len(replicas) for step in range(len(replicas))]
        choices = {
            "round_robin": turn[0],
            "random": chooser.choice(turn),
            "least_requests": min(turn, key=lambda at: len(replicas[at].open) + len(replicas[at].arrivals)),
        }
        replicas[row.setdefault("replica", choices[run["routing"]])].arrivals.append((str(number), row))
    for replica in replicas:
        replica.run_until(float("inf"))
    return list(run["requests"])


def main(model: str, runs: str, results: str) -> None:
    config = EngineArgs(
        model=model,
        enforce_eager=True,
        load_format="dummy",
        async_scheduling=False,
        max_model_len=65_536,
        block_size=BLOCK_TOKENS,
        enable_prefix_caching=True,
    ).create_engine_config()
    core = EngineCore(config, Executor.get_class(config), collect_stats=True)
    real = time.monotonic
    time.monotonic = lambda: Replica.running.now if Replica.running else real()
    with open(runs) as given, open(results, "w") as written:
        json.dump([serve(core, run) for run in json.load(given)], written)


if __name__ == "__main__":
    main(*sys.argv[1:])
