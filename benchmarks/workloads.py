"""How well simulated sessions get their type, from packets to the `sessions` view.

    python -m benchmarks.workloads [--seeds 5] [--minutes 60]

Lower seeds were used while building the classifier, so these start at 5000.
"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

import hoplens
from hoplens.simulator import Scenario, Simulation, simulate
from hoplens_schemas.records.sessions import WORKLOADS
from hoplens_sql.store import Store

FIRST_UNSEEN_SEED = 5000

_LONGEST = "SELECT client_id, actor, workload FROM sessions ORDER BY requests DESC, start LIMIT 1 BY 1"


def analyze(simulation: Simulation, db: Path) -> None:
    taps = {tap: str(path) for tap, path in simulation.taps.items()}
    hoplens.analyze(taps=taps, telemetry=[str(simulation.telemetry)], config=simulation.config, db=db)


def simulated(seeds: Iterable[int], minutes: float, folder: Path) -> pd.DataFrame:
    """The clients whose whole session was captured, by their true workload and by their label."""
    labelled = []
    for seed in seeds:
        scenario = Scenario(seed, 60 * minutes, mix=dict.fromkeys(WORKLOADS, 1), sessions_per_minute=8)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            simulation = simulate(Path(scratch, "files"), scenario)
            analyze(simulation, Path(scratch, "db"))
            truth = pd.DataFrame(simulation.truth()["clients"]).query("whole and not shared")
            with Store(Path(scratch, "db")) as store:
                labels = store.frame(_LONGEST).set_index("client_id")["workload"]
        labelled.append(pd.DataFrame({"true": truth["workload"], "label": truth["address"].map(labels)}))
    clients = pd.concat(labelled, ignore_index=True).fillna("unknown")
    return pd.crosstab(clients["true"], clients["label"]).reindex(
        columns=[*WORKLOADS, "unknown"], fill_value=0
    )


def macro_f1(counts: pd.DataFrame) -> float:
    """Unknown counts as a miss."""
    scores = [2 * counts[w][w] / (counts[w].sum() + counts.T[w].sum()) for w in WORKLOADS]
    return float(sum(scores) / len(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--minutes", type=float, default=60)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seeds = range(FIRST_UNSEEN_SEED, FIRST_UNSEEN_SEED + options.seeds)
        counts = simulated(seeds, options.minutes, Path(folder))
    print(f"SIMULATED sessions: macro-F1 {macro_f1(counts):.3f}\n{counts}")


if __name__ == "__main__":
    main()
