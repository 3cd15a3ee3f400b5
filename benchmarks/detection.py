"""How soon replicas' faults are found under real arrivals, and how often a healthy fleet is blamed.

python -m benchmarks.detection [faults] [healthy] [large] [packets] [vllm] [--trials N] [--hours N] [--tuning]

The engines are simulated, but for `vllm`, which needs HOPLENS_ENGINE_TOOLS (see support/vllm_runs.py).
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from benchmarks.support import vllm_runs
from benchmarks.support.fleet import baselines, rows, scoring, trials
from benchmarks.support.fleet.cluster import Replica
from benchmarks.support.fleet.engines import Model
from benchmarks.support.fleet.traffic import Request
from benchmarks.support.incident_cases import detected
from hoplens_schemas.site import Site

_BASELINES = (baselines.p95_threshold, baselines.envoy)
_THROUGH_PACKETS = (
    "It hangs",
    "It fails a fifth of its requests",
    "Prefill twice as slow",
    "Decode three times as slow",
    "Prefill 1.5 times as slow",
    "Every request 500 ms later",
    "Overload",
)
_VLLM = {
    # Its share of the trace in tenths, its length, the cost of a prefill token, and its faults.
    "conv": (
        3,
        1560,
        0.12,
        [(0, 420, 600, {"prefill": 2}), (1, 780, 960, {"decode": 3}), (2, 1140, 1440, {"prefill": 1.5})],
    ),
    "mooncake": (4, 900, 0.03, [(3, 540, 780, {"prefill": 2})]),
}


def _row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _head(*cells: str) -> str:
    return f"\n{_row(*cells)}\n{'|---' * len(cells)}|"


def _tell(trial: trials.Trial, found: list[scoring.Row], options: argparse.Namespace) -> None:
    if options.verbose:
        print(
            f"  {trial.name}, seed {trial.seed}: {trial.kind}, {trial.model.policy}, {trial.cluster.routing}"
        )
        for row in {row["id"]: row for row in found}.values():
            after_s = scoring.seconds(row["opened"]) - trial.start_s
            print(f"    {after_s:+.0f} s {row['cause']}: {row['summary']}")


def faults(options: argparse.Namespace) -> Iterator[str]:
    """A baseline passes with any timely alert on a faulty replica. It needs no cause, and may raise more."""
    yield _head("Fault", "Within", "Met", "Median", "p95 threshold", "Envoy", "Coding agents", "Bursty")
    for name, case in ((name, case) for name, case in trials.FAULTS.items() if options.only in name):
        seeds, few = (range(options.seed, options.seed + n) for n in (options.trials, options.trials // 5))
        runs = [_try(trials.make(name, seed, options.part), case.within_s, options) for seed in seeds]
        met, *others = (sum(delay <= case.within_s for delay in own) for own in zip(*runs, strict=True))
        cells = [f"{met} of {len(runs)}", f"{statistics.median(run[0] for run in runs):.0f} s", *others]
        for kind, within_s in (("agents", case.within_s), ("code", max(case.within_s, trials.BURSTY_S))):
            made = (trials.make(name, seed, options.part, kind=kind) for seed in few)
            # The bursty trace shows no prefixes.
            delays = [
                _try(own, within_s, options)[0] for own in made if kind != "code" or "cache" not in name
            ]
            cells.append(f"{sum(delay <= within_s for delay in delays)} of {len(delays)}" if delays else "")
        yield _row(name, f"{case.within_s:,.0f} s", *cells)


def _try(trial: trials.Trial, within_s: float, options: argparse.Namespace) -> list[float]:
    """The seconds that hoplens and each baseline take."""
    attempts = trial.cluster.serve(trial.requests)
    delays = [scoring.delay_s(trial, found := scoring.from_rows(trial, attempts))]
    if delays[0] > within_s:
        _tell(trial, found, options)
    for baseline in _BASELINES:
        alerts = (
            at for at, own in baseline(attempts, trial.until_s) if own in trial.faulty or not trial.faulty
        )
        delays.append(min((at - trial.start_s for at in alerts if at >= trial.start_s), default=math.inf))
    return delays


def healthy(options: argparse.Namespace) -> Iterator[str]:
    yield _head("Healthy, 8 replicas", "Hours", "False incidents", "p95 threshold", "Envoy")
    for name in (name for name in trials.HEALTHY if options.only in name):
        seeds = range(options.seed, options.seed + options.hours)
        counts = [_false_alarms(trials.make(name, seed, options.part), options, _BASELINES) for seed in seeds]
        yield _row(name, options.hours, *map(sum, zip(*counts, strict=True)))


def large(options: argparse.Namespace) -> Iterator[str]:
    yield _head("Healthy, 800 replicas", "Minutes", "False incidents")
    for seed, name in enumerate(trials.HEALTHY, options.seed):
        if options.only in name:
            trial = trials.make(name, seed, options.part, 800, 60 * options.minutes)
            yield _row(name, options.minutes, _false_alarms(trial, options)[0])


def _false_alarms(
    trial: trials.Trial, options: argparse.Namespace, peers: Sequence[Callable[..., Sized]] = ()
) -> list[int]:
    attempts = trial.cluster.serve(trial.requests)
    if found := scoring.from_rows(trial, attempts):
        _tell(trial, found, options)
    return [len({row["id"] for row in found}), *(len(own(attempts, trial.until_s)) for own in peers)]


def packets(options: argparse.Namespace) -> Iterator[str]:
    yield _head("Fault, 4 replicas", "From rows", "From one tap of TLS headers")
    for seed, name in enumerate(_THROUGH_PACKETS):
        trial = trials.make(name, 6 * seed + 1, options.part, 4, start_s=300)
        trial.named, trial.until_s = False, trial.start_s + trials.FAULTS[name].within_s + 60
        attempts = trial.cluster.serve([own for own in trial.requests if own.arrival_s < trial.until_s])
        runs = [run(trial, attempts) for run in (scoring.from_rows, scoring.from_packets)]
        _tell(trial, runs[1], options)
        yield _row(name, *(f"{scoring.delay_s(trial, found):.0f} s" for found in runs))


def vllm(options: argparse.Namespace) -> Iterator[str]:
    yield _head("Trace", "Fault", "Found after", "Other incidents in the run")
    runs = [
        {"requests": vllm_runs.trace(name, seconds, keep), "replicas": 4, "cost_ms": [26, 0.6, per_token]}
        | {"faults": [{"replica": n, "from_s": at, "until_s": until} | how for n, at, until, how in spans]}
        for name, (keep, seconds, per_token, spans) in _VLLM.items()
    ]
    for (name, (_, seconds, _, spans)), served in zip(_VLLM.items(), vllm_runs.serve(*runs), strict=True):
        attempts = [_served(number, row) for number, row in enumerate(served.to_dict("records"))]
        batches = rows.batches(attempts, [Replica(Model("vllm", 0))] * 4, False, seconds, 0)
        found = detected(Site(), scoring.with_queue_times(batches))
        slow = [(r["replicas"], scoring.seconds(r["opened"])) for r in found if r["cause"] == "slow_replica"]
        delays = [
            [at - since for names, at in slow if names == [rows.name(n)] and since <= at <= until][:1]
            for n, since, until, _ in spans
        ]
        for (*_, how), own in zip(spans, delays, strict=True):
            fault = ", ".join(f"{part} {factor} times as slow" for part, factor in how.items())
            yield _row(
                name, fault, f"{own[0]:.0f} s" if own else "missed", len(found) - sum(map(len, delays))
            )


def _served(number: int, row: dict[Any, Any]) -> Request:
    own = Request(row["arrival_s"], row["prompt_tokens"], row["output_tokens"], number, outcome="ok")
    own.replica, own.start_s, own.tokens = row["replica"], own.arrival_s, own.output
    own.first_s, own.last_s, own.end_s = row["first_s"], row["end_s"], row["end_s"]
    return own


def main() -> None:
    tables = {table.__name__: table for table in (faults, healthy, large, packets, vllm)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(tables)}; by default the first two")
    parser.add_argument(
        "--trials", type=int, default=15, help="of each fault; a fifth as many with agents and bursts"
    )
    parser.add_argument("--hours", type=int, default=4, help="of each healthy case")
    parser.add_argument("--minutes", type=int, default=30, help="of each run with 800 replicas")
    parser.add_argument("--seed", type=int, default=600)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument(
        "--tuning", dest="part", action="store_const", const=0, default=1, help="use the traces' other part"
    )
    parser.add_argument("--verbose", action="store_true", help="show every wrong answer")
    options = parser.parse_args()
    for name in options.tables or ("faults", "healthy"):
        for line in tables[name](options):
            print(line, flush=True)


if __name__ == "__main__":
    main()
