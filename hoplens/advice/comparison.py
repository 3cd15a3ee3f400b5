"""Two time ranges side by side, to judge a change.

Requests are not independent: those of one session share a context, and those of one moment share a queue. So
whole sessions are resampled, and whole slices of time, and the wider of the two intervals is given.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from hoplens.advice.data import LEAST_REQUESTS, Advice, Scope, load_requests
from hoplens.advice.statistics import Floats, Share
from hoplens_schemas.records.sessions import UNKNOWN
from hoplens_sql.store import Store

_DRAWS = 400
_SLICES = 15
_MOST_VALUES = 10_000
_T_95 = 2.15
"""Student's t at the number of slices."""
_UNLIKE = 1.25

_METRICS = (
    # Its name, its column, its quantile (None for the mean), and its unit.
    ("TTFT mean", "ttft_ms", None, "ms"),
    ("TTFT p50", "ttft_ms", 0.5, "ms"),
    ("TTFT p95", "ttft_ms", 0.95, "ms"),
    ("whole answer p50", "whole_ms", 0.5, "ms"),
    ("storage time mean", "storage_ms", None, "ms"),
    ("gap between chunks p50", "inter_chunk_mean_ms", 0.5, "ms"),
    ("errors", "failed_percent", None, "%"),
)


def compare(store: Store, before: Scope, after: Scope) -> list[Advice]:
    """One piece for each service with enough requests in both ranges."""
    old, new = (load_requests(store, scope) for scope in (before, after))
    services = sorted(set(old["service"]) & set(new["service"]))
    pairs = ((name, old[old["service"] == name], new[new["service"] == name]) for name in services)
    return [piece for pair in pairs for piece in compare_requests(*pair)]


def compare_requests(service: str, old: pd.DataFrame, new: pd.DataFrame) -> Iterator[Advice]:
    old, new = (
        rows.assign(
            whole_ms=rows["wait_ms"].where(rows["kind"] == "unary"), failed_percent=100 * rows["failed"]
        )
        for rows in (old, new)
    )
    changes = [_change(name, old, new, *metric) for name, *metric in _METRICS]
    overall = [change for change in changes if change]
    if not overall:
        return
    by_workload = [
        _change(
            f"TTFT mean of {name}",
            old[old["workload"] == name],
            new[new["workload"] == name],
            "ttft_ms",
            None,
            "ms",
        )
        for name in sorted(set(old["workload"]) - {UNKNOWN})
    ]
    every = overall + [change for change in by_workload if change]
    evidence = [
        (
            "{metric}: {before:.1f} to {after:.1f} {unit}, {change:+.1f} (95% interval "
            "{low:+.1f} to {high:+.1f})"
        ).format(**c)
        for c in every
    ]
    verdicts = {
        verdict: [c["metric"] for c in overall if c["verdict"] == verdict] for verdict in ("better", "worse")
    }
    text = " ".join(
        f"{verdict.capitalize()}: {', '.join(names)}." for verdict, names in verdicts.items() if names
    )
    evidence += [f"{len(old)} requests before and {len(new)} after", *_confounders(old, new)]
    yield Advice("comparison", service, text or "No change beyond chance.", evidence, {"changes": every})


def _change(
    name: str, old: pd.DataFrame, new: pd.DataFrame, column: str, level: float | None, unit: str
) -> dict[str, Any] | None:
    sides = [rows[rows[column].notna()] for rows in (old, new)]
    if min(map(len, sides)) < max(LEAST_REQUESTS, 5 / (1 - (level or 0)) - 1e-9):
        return None
    (before, old_error), (after, new_error) = (_estimate(rows, column, level) for rows in sides)
    if unit == "%":
        # Resampling finds no doubt where nothing failed.
        shares = [Share.of(rows[column] > 0) for rows in sides]
        floors = [100 * (share.high - share.low) / 2 / _T_95 for share in shares]
        old_error, new_error = max(old_error, floors[0]), max(new_error, floors[1])
    margin = _T_95 * float(np.hypot(old_error, new_error))
    change = after - before
    verdict = "better" if change < -margin else "worse" if change > margin else "unclear"
    values = {
        "before": before,
        "after": after,
        "change": change,
        "low": change - margin,
        "high": change + margin,
    }
    return {"metric": name, "unit": unit, **values, "verdict": verdict}


def _estimate(rows: pd.DataFrame, column: str, level: float | None) -> tuple[float, float]:
    """The statistic and its standard error, by a Bayesian bootstrap over groups of requests."""
    statistic = float(rows[column].mean() if level is None else rows[column].quantile(level))
    rng = np.random.default_rng(0)
    rows = rows.sample(min(len(rows), _MOST_VALUES), random_state=rng).sort_values(column)
    values, errors = rows[column].to_numpy(float), []
    for groups in (
        pd.factorize(rows["session"])[0],
        pd.cut(rows["start_s"].to_numpy(), _SLICES, labels=False),
    ):
        weights = rng.exponential(size=(_DRAWS, groups.max() + 1))[:, groups]
        errors.append(float(_weighted(values, weights, level).std()))
    return statistic, max(errors)


def _weighted(values: Floats, weights: Floats, level: float | None) -> Floats:
    running = weights.cumsum(axis=1)
    if level is None:
        means: Floats = weights @ values / running[:, -1]
        return means
    quantiles: Floats = values[(running >= level * running[:, -1:]).argmax(axis=1)]
    return quantiles


def _confounders(old: pd.DataFrame, new: pd.DataFrame) -> Iterator[str]:
    for what, unit, (before, after) in (
        ("load", "requests a second", (len(r) / max(np.ptp(r["start_s"]), 1) for r in (old, new))),
        ("mean request size", "kB", (r["size"].mean() / 1000 for r in (old, new))),
    ):
        if max(before, after) > _UNLIKE * min(before, after):
            yield (
                f"caution: the {what} also went from {before:.2f} to {after:.2f} {unit}, which "
                f"may explain a change"
            )
