"""How well the simulator's faults of each hop and layer are found. `detection` has those of replicas.

python -m benchmarks.incidents [--faults N] [--healthy-hours N] [--seed N] [--cache DIR] [--verbose]
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support.incident_cases import STRETCH_HOURS, detected, faulty, healthy, stored_rows
from hoplens.simulator import FAULT_KINDS, Scenario
from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.requests import REQUESTS
from hoplens_streams.columns import equals, floats, integers

Row = dict[str, Any]
_CAUSE_OF = {
    "numa_crossing": "numa_bottleneck",
    "pcie_degraded": "pcie_bottleneck",
    "rdma_access_errors": "rdma_security",
}


@dataclass(frozen=True)
class Score:
    """A fault is judged by the first incident that opened after it began, as that last stood."""

    kind: str
    hop: bool
    cause: bool
    delay_s: float | None
    others: int


def incidents_of(scenario: Scenario, cache: Path) -> list[Row]:
    rows = detected(*stored_rows(scenario, cache))
    return [row | {"at_s": (row["opened"] - scenario.start_ns) / SECOND} for row in rows]


def _wait_ratio(scenario: Scenario, cache: Path) -> float:
    """The median TTFT on the fault's nodes while it lasted, over that before."""
    (fault,), (_, batches) = scenario.faults, stored_rows(scenario, cache)
    requests = next(batch.table for batch in batches if batch.record is REQUESTS)
    waits, at_s = floats(requests, "ttft_ms"), (integers(requests, "start") - scenario.start_ns) / SECOND
    own = equals(requests, "node", *([fault.node] if fault.node else scenario.nodes)) & (at_s < fault.end_s)
    during = at_s >= fault.start_s
    return float(np.nanmedian(waits[own & during]) / np.nanmedian(waits[own & ~during]))


def score(scenario: Scenario, incidents: list[Row]) -> Score:
    (fault,) = scenario.faults
    first = next((row for row in incidents if row["at_s"] >= fault.start_s), None)
    if first is None:
        return Score(fault.kind, False, False, None, len(incidents))
    hop = first["hop"] == FAULT_KINDS[fault.kind].hop and first["scope"] != "objective"
    cause = hop and first["cause"] == _CAUSE_OF.get(fault.kind, fault.kind)
    return Score(fault.kind, hop, cause, first["at_s"] - fault.start_s, len(incidents) - 1)


def _line(name: str, scores: list[Score]) -> str:
    delay = statistics.median(float("inf") if s.delay_s is None else s.delay_s for s in scores)
    counts = (len(scores), sum(s.hop for s in scores), sum(s.cause for s in scores))
    missed, others = sum(s.delay_s is None for s in scores), sum(s.others for s in scores)
    return f"| {name} | " + " | ".join(map(str, (*counts, missed, f"{delay:.0f}", others))) + " |"


def _show(incidents: list[Row]) -> None:
    for row in incidents:
        print(f"    {row['at_s']:.0f} s {row['hop']} {row['causes']} {row['evidence']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--healthy-hours", type=int, default=24)
    parser.add_argument("--seed", type=int, default=2500, help="of the first fault")
    parser.add_argument("--healthy-seed", type=int, default=100)
    parser.add_argument("--cache", type=Path, help="keep the simulations' rows here")
    parser.add_argument("--verbose", action="store_true", help="show every wrong answer")
    options = parser.parse_args()
    ratios: list[float] = []
    scores, false, stretches = [], 0, options.healthy_hours // STRETCH_HOURS
    with tempfile.TemporaryDirectory(prefix="hoplens-") as scratch:
        cache = options.cache or Path(scratch)
        for scenario in map(faulty, range(options.seed, options.seed + options.faults)):
            incidents = incidents_of(scenario, cache)
            scores.append(score(scenario, incidents))
            if scores[-1].delay_s is None:
                ratios.append(_wait_ratio(scenario, cache))
            if options.verbose and (not scores[-1].cause or scores[-1].others):
                print(scenario.seed, *scenario.faults)
                _show(incidents)
        for scenario in map(healthy, range(options.healthy_seed, options.healthy_seed + stretches)):
            incidents = incidents_of(scenario, cache)
            false += len(incidents)
            _show(incidents if options.verbose else [])
    if scores:
        print("| Simulated fault | Runs | Right hop | Right cause | Missed | Median s to open | Others |")
        print("|---" * 7 + "|")
        for kind in dict.fromkeys(s.kind for s in scores):
            print(_line(f"`{kind}`", [s for s in scores if s.kind == kind]))
        print(_line("All", scores))
        print("Median TTFT in each missed fault, over that before:", *(f"{r:.2f}" for r in sorted(ratios)))
    print(f"{false} false incidents in {stretches * STRETCH_HOURS} simulated healthy hours")


if __name__ == "__main__":
    main()
