"""hoplens against the clients' own clocks on every recording. Run: python -m benchmarks.accuracy"""

import math
import statistics
from collections.abc import Iterable

from tests.support import engines
from tests.support.corpus import BUSY_SCENARIOS, SCENARIOS, analyzed, hop_changes, ttft_errors


def direct_row(scenario: str) -> list[str]:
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


def gateway_row(scenario: str, with_site: bool) -> list[str]:
    truth, rows = engines.truth_of(scenario), engines.analyzed(scenario, with_site)["requests"]
    found = engines.measures(truth, rows)
    worst = min(found["ttft"], key=lambda api: found["ttft"][api].ratio)
    return [
        scenario,
        *(str(found[name]) for name in ("counted", "failed", "failures_seen")),
        str(found["false_failures"].count),
        str(found["replica"]),
        str(found["wrong_replica"].count),
        str(found["model"]),
        f"{found['ttft'][worst]} {worst}",
        "{:.1%}, {:.1%}".format(*engines.gateway_shares(scenario, rows)),
    ]


def show(title: str, headings: str, rows: Iterable[list[str]]) -> None:
    print(f"\n{title}\n\n| {headings} |\n|{'---|' * (headings.count('|') + 1)}")
    for cells in rows:
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    for title, with_site in (("Only the two taps", False), ("With a site file", True)):
        show(
            title,
            "Recording | Counted | `failed` right | Failures seen | False | Right replica | Wrong | Model "
            "| TTFT, worst API | Gateway: found, true",
            (
                gateway_row(scenario, with_site)
                for scenario in (*engines.SHARED, *engines.RECORDED, *engines.STARVED)
            ),
        )
    show(
        "One server",
        "Recording | Protocol | Found | Median error (ms) | Worst (ms) | Within 10 ms | Injected delay (ms)",
        map(direct_row, (*SCENARIOS, *BUSY_SCENARIOS, "multiplexed")),
    )


if __name__ == "__main__":
    main()
