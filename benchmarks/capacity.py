"""Checks capacity forecasts against vLLM's own scheduler: fit at one load, predict others, then run those.

python -m benchmarks.capacity [--record | CASE...]
"""

import json
import lzma
import sys
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.support import vllm_runs
from hoplens.advice.forecast import MOST_MISFIT, Forecast

TARGET = 0.95
RECORDING = vllm_runs.ROOT / "tests/recordings/vllm-scheduler.json.xz"
"""The results of the case `bursty`, which CI reads. `--record` writes them."""


class Case(NamedTuple):
    trace: str
    seconds: float
    keep: int
    """Tenths of the trace in the run that is fitted."""
    replicas: int
    settings: dict[str, Any]


# The costs are set so that the fitted run is busy, and the runs around it reach saturation.
CASES = {
    "chat": Case("conv", 900, 4, 4, {"cost_ms": [26, 0.6, 0.55]}),
    "bursty": Case("code", 1800, 4, 4, {"cost_ms": [20, 0.4, 0.2]}),
    "cached": Case("mooncake", 1000, 3, 4, {"cost_ms": [26, 0.6, 0.09], "step_tokens": 8192}),
    "least": Case(
        "conv", 900, 5, 4, {"cost_ms": [30, 1, 0.4], "routing": "least_requests", "step_tokens": 512}
    ),
    "random": Case(
        "code", 1800, 5, 5, {"cost_ms": [26, 0.6, 0.12], "routing": "random", "step_tokens": 8192}
    ),
    "few-slots": Case("conv", 900, 4, 3, {"max_seqs": 10}),
    "small-cache": Case("conv", 900, 4, 3, {"kv_tokens": 20_000}),
}


def as_stored(served: pd.DataFrame) -> pd.DataFrame:
    """What one tap would show under TLS: sizes in bytes, and no tokens."""
    wait_ms = 1000 * (served["first_s"] - served["arrival_s"])
    per_token = np.random.default_rng(1).normal(4.2, 0.3, len(served))
    columns = {
        "start_s": served["arrival_s"],
        "end_s": served["end_s"],
        "replica": served["replica"].astype(str),
    }
    columns |= {"cluster_ms": wait_ms, "ttft_ms": wait_ms, "size": 400 + per_token * served["prompt_tokens"]}
    columns |= {"chunks": served["output_tokens"], "inter_chunk_max_ms": 1000 * served["max_gap_s"]}
    columns["inter_chunk_mean_ms"] = (
        1000 * (served["end_s"] - served["first_s"]) / (served["output_tokens"] - 1)
    )
    unknown = dict.fromkeys(("prompt_tokens", "storage_ms", "upload_ms"), np.nan)
    return pd.DataFrame(columns).assign(kind="stream", faulty=False, **unknown)


def tail_ms(served: pd.DataFrame) -> float:
    return float(1000 * (served["first_s"] - served["arrival_s"]).quantile(TARGET))


def runs_of(case: Case) -> dict[tuple[int, int], dict[str, Any]]:
    """By replicas and tenths of the trace. Other loads take other requests of it."""
    wanted = [(case.replicas + more, case.keep) for more in (-2, -1, 0, 1, 2) if case.replicas + more > 0]
    wanted += [(case.replicas, keep) for keep in (case.keep // 2, case.keep * 3 // 2, case.keep * 2)]
    wanted.append((case.replicas * 2, case.keep * 2))
    return {
        (replicas, keep): case.settings
        | {
            "replicas": replicas,
            "requests": vllm_runs.trace(case.trace, case.seconds, keep, 3 * (keep != case.keep)),
        }
        for replicas, keep in wanted
    }


def check(
    name: str, served: dict[tuple[int, int], pd.DataFrame]
) -> tuple[list[tuple[float, bool]], list[int]]:
    """Below saturation, each forecast's error and whether its interval held. Then errors in replicas."""
    case = CASES[name]
    forecast = Forecast.of(as_stored(served[case.replicas, case.keep]), TARGET)
    assert forecast is not None
    print(f"\n{name}: {forecast.fit.engine}, {forecast.fit.routing}, limit seen: {forecast.limit_seen}")
    print(f"  fitted on p95 {forecast.observed_ms:.0f} ms, replayed {forecast.replayed_ms:.0f} ms")
    if forecast.misfit > MOST_MISFIT:
        print("  it says that it cannot tell")
        return [], []
    true, errors = {key: tail_ms(rows) for key, rows in served.items()}, []
    for (replicas, keep), true_ms in true.items():
        if (replicas, keep) != (case.replicas, case.keep):
            said = forecast.tail_ms(replicas, keep / case.keep)
            # Saturated: the tail is ten times that with the most replicas.
            saturated = true_ms > 10 * min(true.values())
            errors += [] if saturated else [(said.value / true_ms - 1, said.low <= true_ms <= said.high)]
            print(
                f"  {replicas} replicas, {keep / case.keep:.2f} times the traffic: said {said.value:.0f} "
                f"({said.low:.0f} to {said.high:.0f}), ran {true_ms:.0f} ms" + ", saturated" * saturated
            )
    by_count = {replicas: ms for (replicas, keep), ms in sorted(true.items()) if keep == case.keep}
    tails, extra = list(by_count.values()), []
    # Objectives lie midway between the tails of successive counts, where those differ by a tenth.
    for limit_ms in ((a * b) ** 0.5 for a, b in pairwise(tails) if a > 1.1 * b):
        needed = min(replicas for replicas, ms in by_count.items() if ms <= limit_ms)
        extra.append(int(min(forecast.replicas_for(limit_ms).value, 99)) - needed)
        print(f"  for {limit_ms:.0f} ms: said {needed + extra[-1]} replicas, needed {needed}")
    return errors, extra


def record() -> None:
    columns = ["replica", "first_s", "end_s", "max_gap_s", "queue_s"]
    served = vllm_runs.serve(*runs_of(CASES["bursty"]).values())
    RECORDING.write_bytes(
        lzma.compress(json.dumps([rows[columns].round(3).to_dict("list") for rows in served]).encode())
    )


def main(names: list[str]) -> None:
    runs = {(name, key): run for name in names for key, run in runs_of(CASES[name]).items()}
    served = dict(zip(runs, vllm_runs.serve(*runs.values()), strict=True))
    results = [
        check(name, {key: rows for (own, key), rows in served.items() if own == name}) for name in names
    ]
    errors, extra = ([item for result in results for item in result[part]] for part in (0, 1))
    print(
        f"\nBelow saturation, p95 TTFT is within 20% in {sum(abs(error) <= 0.2 for error, _ in errors)} of "
        f"{len(errors)} forecasts, and within the interval in {sum(held for _, held in errors)}. "
        f"The replica count is right in {extra.count(0)} of {len(extra)}, and one over in {extra.count(1)}."
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["--record"]:
        record()
    else:
        main(sys.argv[1:] or list(CASES))
