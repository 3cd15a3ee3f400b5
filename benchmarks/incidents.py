"""How well the detect stage finds simulated faults, and how often it cries wolf.

python -m benchmarks.incidents [--faults N] [--healthy-hours N] [--seed N] [--cache DIR] [--verbose]
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from benchmarks.incident_cases import STRETCH_HOURS, faulty, healthy, stored_rows
from hoplens.simulator import FAULT_KINDS, Scenario
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.records.incidents import INCIDENTS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_streams.detect.stage import DetectStage
from hoplens_streams.sessions.stage import SessionStage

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
    site, batches = stored_rows(scenario, cache)
    sessions, stage = SessionStage(site), DetectStage(site)
    for batch in batches:
        if batch.record is REQUESTS:
            sessions.feed(batch)
    for batch in batches + sessions.advance(END):
        if batch.record in stage.inputs:
            stage.feed(batch)
    results = (batch.table for batch in stage.advance(END) if batch.record is INCIDENTS)
    table = pa.concat_tables([INCIDENTS.empty(), *results])
    opened = table["opened"].cast(pa.int64()).to_pylist()
    rows = table.drop_columns(["start", "end", "opened", "time"]).to_pylist()
    after = (row | {"at_s": (ns - scenario.start_ns) / SECOND} for row, ns in zip(rows, opened, strict=True))
    return list({row["id"]: row for row in after}.values())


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
    scores, false, stretches = [], 0, options.healthy_hours // STRETCH_HOURS
    with tempfile.TemporaryDirectory(prefix="hoplens-") as scratch:
        cache = options.cache or Path(scratch)
        for scenario in map(faulty, range(options.seed, options.seed + options.faults)):
            incidents = incidents_of(scenario, cache)
            scores.append(score(scenario, incidents))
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
    print(f"{false} false incidents in {stretches * STRETCH_HOURS} simulated healthy hours")


if __name__ == "__main__":
    main()
