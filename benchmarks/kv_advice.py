"""Whether following the KV-cache advice gives the TTFT that it predicts. All of it is simulated.

    python -m benchmarks.kv_advice [--seeds 3] [--minutes 60]

The advice comes from the first run's packets alone. The gain is taken from the simulated clients' clocks.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

from benchmarks.workloads import FIRST_UNSEEN_SEED, analyze
from hoplens.advice import advise
from hoplens.simulator import Scenario, Simulation, simulate
from hoplens_schemas.site import load_site
from hoplens_sql.store import Store


def ttft_ms(simulation: Simulation) -> pd.DataFrame:
    """Of the streams that continued a conversation, by workload."""
    requests = pd.DataFrame(simulation.truth()["requests"])
    return requests.query("returning and streamed").groupby("workload")["wait_ms"].agg(["mean", "size"])


def follow_advice(scenario: Scenario, folder: Path, catch: float = 0.9) -> pd.DataFrame:
    """For each workload that got a prediction, and for all: the advice, and the predicted and the measured
    gain.
    """
    before = simulate(folder / "before", scenario)
    analyze(before, folder / "db")
    with Store(folder / "db") as store:
        pieces = advise(store, load_site(before.config), catch=catch)
    advised = [piece.numbers for piece in pieces if piece.numbers.get("saving_ms")]
    table = pd.DataFrame(advised).set_index("workload")[["current_retention_s", "retention_s", "saving_ms"]]
    retention_s = {numbers["workload"]: numbers["retention_s"] for numbers in advised}
    after = simulate(folder / "after", replace(scenario, kv_retention_s=retention_s))
    old, new = (ttft_ms(run).reindex(table.index) for run in (before, after))
    table["before_ms"], table["measured_ms"] = old["mean"], old["mean"] - new["mean"]
    means = ["saving_ms", "before_ms", "measured_ms"]
    table.loc["all", means] = (old["size"] @ table[means]) / old["size"].sum()
    table["error"] = table["measured_ms"] / table["saving_ms"] - 1
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=60)
    options = parser.parse_args()
    tables = {}
    for miss, offload in (("read from storage", True), ("computed again", False)):
        for seed in range(FIRST_UNSEEN_SEED, FIRST_UNSEEN_SEED + options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                scenario = Scenario(seed, 60 * options.minutes, kv_offload=offload)
                tables[miss, seed] = follow_advice(scenario, Path(folder))
    print("SIMULATED", pd.concat(tables, names=["a miss is", "seed"]).round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
