"""Compares `queue_ms` with vLLM's own queue time, on the runs of the capacity benchmark.

python -m benchmarks.queue_time [CASE...]

With no case it reads the recorded runs. A case is run anew, which needs vLLM (see support/vllm_runs.py).
"""

import json
import lzma
import sys

import numpy as np
import pandas as pd

from benchmarks.capacity import CASES, RECORDING, runs_of
from benchmarks.support import vllm_runs
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import ATTEMPTS, MATCHED_ATTEMPTS, OPEN_ATTEMPTS
from hoplens_schemas.site import Site
from hoplens_streams.enrich.stage import EnrichStage

_EPOCH_NS = 1_800_000_000 * SECOND


def estimated_ms(served: pd.DataFrame) -> np.ndarray:
    """Each request's `queue_ms`, from the rows that a tap would give of it."""
    start, first, end = (
        _EPOCH_NS + np.rint(served[name].to_numpy() * SECOND).astype(np.int64)
        for name in ("arrival_s", "first_s", "end_s")
    )

    def each(value: object) -> list[object]:
        return [value] * len(served)

    both = {"id": np.arange(len(served)), "start": start, "request_bytes": each(1), "service": each("chat")}
    both |= {"node": each("gpu-1"), "replica": served["replica"].astype(str).tolist()}
    began = {"time": first, "request_end": start, "first_content": first, "inferred": each(False)}
    ended = {"time": end, "upload_ms": each(0), "wait_ms": (first - start) / 1e6, "kind": each("stream")}
    ended |= {"duration_ms": (end - start) / 1e6, "response_bytes": each(1)}
    ended["inter_chunk_mean_ms"] = (end - first) / 1e6 / np.maximum(served["output_tokens"] - 1, 1)
    stage = EnrichStage(Site())
    for record, columns in ((OPEN_ATTEMPTS, began), (MATCHED_ATTEMPTS, ended)):
        stage.feed(Batch(record, record.from_columns(both | columns)))
    (attempts,) = (batch.table for batch in stage.advance(END) if batch.record is ATTEMPTS)
    return attempts.sort_by("id")["queue_ms"].to_numpy()


def runs(names: list[str]) -> dict[str, pd.DataFrame]:
    if names:
        fitted = (runs_of(CASES[name])[CASES[name].replicas, CASES[name].keep] for name in names)
        return dict(zip(names, vllm_runs.serve(*fitted), strict=True))
    with lzma.open(RECORDING) as file:
        kept = zip(runs_of(CASES["bursty"]).items(), json.load(file), strict=True)
    return {
        f"{replicas} replicas, {keep}0% of the trace": pd.DataFrame(run["requests"]).assign(**own)
        for ((replicas, keep), run), own in kept
    }


def main(names: list[str]) -> None:
    print("| Run | Requests | Mean TTFT | vLLM's mean | Mean `queue_ms` | Error: median, p90 | Correlation |")
    for name, served in runs(names).items():
        true, found = 1000 * served["queue_s"], estimated_ms(served)
        error, ttft = np.abs(found - true), 1000 * (served["first_s"] - served["arrival_s"])
        print(
            f"| {name} | {len(served)} | {ttft.mean():.0f} ms | {true.mean():.0f} ms | {found.mean():.0f} ms "
            f"| {error.median():.0f}, {error.quantile(0.9):.0f} ms | {np.corrcoef(true, found)[0, 1]:.2f} |"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
