"""hoplens against the clients' own clocks on every recording. Run: python -m benchmarks.accuracy"""

import math
import statistics

from tests.support.corpus import BUSY_SCENARIOS, SCENARIOS, analyzed, hop_changes, ttft_errors


def row(scenario: str) -> list[str]:
    truth, results = analyzed(scenario)
    requests = results["requests"]
    errors = ttft_errors(truth, requests)
    cells = [
        scenario,
        ", ".join(sorted({r["protocol"] for r in requests})),
        f"{len(requests)} of {len(truth['requests'])}",
    ]
    if all(map(math.isinf, errors)):
        cells += ["no TTFT given"] * 3
    else:
        within = sum(error <= 10 for error in errors) / len(errors)
        cells += [f"{statistics.median(errors):.1f}", f"{max(errors):.1f}", f"{within:.0%}"]
    fault = truth["fault"]
    if not fault or not fault["added_ms"]:
        return [*cells, ""]
    # The corpus states a link's delay each way.
    added = fault["added_ms"] * (2 if fault.get("kind") == "delay" else 1)
    return [*cells, f"{fault['hop']}: {hop_changes(truth, requests)[fault['hop']]:.1f} for {added:g}"]


def main() -> None:
    headings = ["Recording", "Protocol", "Requests found", "Median error (ms)", "Worst (ms)", "Within 10 ms"]
    table = [
        [*headings, "Injected delay found (ms)"],
        ["---"] * 7,
        *map(row, (*SCENARIOS, *BUSY_SCENARIOS, "multiplexed")),
    ]
    print(*(f"| {' | '.join(cells)} |" for cells in table), sep="\n")


if __name__ == "__main__":
    main()
