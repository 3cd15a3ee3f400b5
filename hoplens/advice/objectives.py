"""Whether a service keeps what it promises."""

from collections.abc import Iterator

import pandas as pd

from hoplens.advice.data import LEAST_REQUESTS, Advice
from hoplens.advice.statistics import Share
from hoplens_schemas.site.workloads import Objectives


def objectives(service: str, requests: pd.DataFrame, promised: Objectives | None) -> Iterator[Advice]:
    if promised is None:
        return
    checks = []
    for name, column, limit, what in (
        ("ttft_ms", "ttft_ms", promised.ttft_ms, "TTFT"),
        ("chunk_gap_ms", "inter_chunk_max_ms", promised.chunk_gap_ms, "a gap between chunks"),
    ):
        if limit is not None:
            missed = requests[column].dropna() > limit
            checks.append((name, f"streams had {what} over {limit:g} ms", missed, 1 - promised.target))
    if promised.error_ratio is not None:
        checks.append(
            ("error_ratio", "requests failed", requests["failed"].dropna() > 0, promised.error_ratio)
        )
    for name, what, missed, allowed in checks:
        if len(missed) < LEAST_REQUESTS:
            continue
        share = Share.of(missed)
        verdict = "missed" if share.low > allowed else "met" if share.high <= allowed else "too close to call"
        evidence = [f"{missed.sum()} of {share.total}: {share}"]
        if missed.any():
            evidence += [
                f"by {column}: " + ", ".join(f"{key} {count}" for key, count in counts.head(4).items())
                for column in ("node", "workload")
                for counts in [requests.loc[missed.index[missed], column].value_counts()]
            ]
        text = (
            f"The {name} objective is {verdict}: {share.value:.1%} of {what}, and {100 * allowed:.3g}% may."
        )
        numbers = {
            "objective": name,
            "verdict": verdict,
            "missed_share": share.value,
            "allowed_share": allowed,
        }
        yield Advice("objectives", service, text, evidence, numbers)
