"""Public traces, and what vLLM's own scheduler makes of them.

HOPLENS_ENGINE_TOOLS names the folder that the README of ../shared/engines/recorder sets up.
"""

import hashlib
import json
import lzma
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

ROOT = Path(__file__).resolve().parents[2]
TRACES = ROOT.parent / "shared/public/traces"
KEPT = ROOT / "benchmarks/scratch/vllm"
DEFAULTS = {
    "replicas": 1,
    "routing": "round_robin",
    "max_seqs": 256,
    "step_tokens": 2048,
    "kv_tokens": 1_000_000,
    # A step, each sequence in it, and each prefill token: the recorder's.
    "cost_ms": [26, 0.6, 0.12],
    # Each has replica, from_s, until_s, and the factors prefill or decode.
    "faults": [],
}
_MOST_TOKENS = 60_000
Json = dict[str, Any]


def trace(name: str, seconds: float, keep: int = 1, skip: int = 0, speed: float = 1) -> list[Json]:
    """The requests of `conv`, `code` or `mooncake` in its first seconds: `keep` in 10, from the `skip`th."""
    if name == "mooncake":
        with lzma.open(TRACES / "mooncake_synthetic.jsonl.xz") as lines:
            rows = pd.read_json(lines, lines=True, convert_dates=False)
        rows = rows.set_axis(["arrival_s", "prompt_tokens", "output_tokens", "prefix"], axis=1)
        rows["arrival_s"] /= 1000
    else:
        rows = pd.read_csv(TRACES / f"azure_2023_{name}_hour.csv.xz", parse_dates=[0])
        rows = rows.set_axis(["arrival_s", "prompt_tokens", "output_tokens"], axis=1)
        rows["arrival_s"] = (rows["arrival_s"] - rows["arrival_s"].iloc[0]).dt.total_seconds()
    # By a hash, since every tenth request would be more regular than real arrivals are.
    tenth = pd.util.hash_array(rows.index.to_numpy()) % 10
    rows = rows[((tenth + 10 - skip) % 10 < keep) & (rows["arrival_s"] < seconds)]
    rows = rows.assign(
        arrival_s=rows["arrival_s"] / speed,
        prompt_tokens=rows["prompt_tokens"].clip(2, _MOST_TOKENS),
        output_tokens=rows["output_tokens"].clip(1, 4000),
    )
    return [{str(key): value for key, value in row.items()} for row in rows.to_dict("records")]


def serve(*runs: Json) -> list[pd.DataFrame]:
    """Each run's `requests` with replica, first_s, end_s, max_gap_s and vLLM's queue_s. They are cached."""
    runs = tuple(DEFAULTS | run for run in runs)
    files = [KEPT / f"{hashlib.sha256(json.dumps(run).encode()).hexdigest()[:24]}.json" for run in runs]
    if missing := {file: run for file, run in zip(files, runs, strict=True) if not file.exists()}:
        tools = Path(os.environ["HOPLENS_ENGINE_TOOLS"])
        KEPT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            given, results = Path(folder, "runs.json"), Path(folder, "results.json")
            given.write_text(json.dumps(list(missing.values())))
            script = Path(__file__).with_name("vllm_scheduler.py")
            subprocess.run(
                [tools / "vllm/bin/python", "-P", script, tools / "model", given, results], check=True
            )
            for file, rows in zip(missing, json.loads(results.read_text()), strict=True):
                file.write_text(json.dumps(rows))
    return [pd.DataFrame(json.loads(file.read_text())) for file in files]
