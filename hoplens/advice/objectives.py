"""Whether each service, model and tenant gets what is promised.

Requests are judged by the code of the workers' burn rates, so both count the same rows alike.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa

from hoplens.advice.data import LEAST_REQUESTS, Advice
from hoplens.advice.statistics import Share
from hoplens.prose import objective_sentence
from hoplens_schemas.site import Site
from hoplens_schemas.site.workloads import Objectives
from hoplens_sql.store import Store
from hoplens_streams.detect.objectives import Minute, verdict_of
from hoplens_streams.detect.windows.requests import OBJECTIVES, measures_of, promises

_UNWATCHED = """
SELECT intervalLengthSum(
    greatest(toFloat64(start), {first:Float64}) AS since, least(toFloat64(end), {last:Float64}) AS until
) AS seconds
FROM gaps WHERE tap IS NOT NULL AND since < until
"""


def objectives(store: Store, requests: pd.DataFrame, site: Site) -> Iterator[Advice]:
    if requests.empty or not (promised := promises(site)):
        return
    first_s, last_s = requests["start_s"].iloc[[0, -1]]
    (row,) = store.rows(_UNWATCHED, {"first": first_s, "last": last_s})
    unwatched = (row["seconds"] or 0) / max(last_s - first_s, 1)
    for kind in ("service", "model", "tenant"):
        for name, own in requests.groupby(kind):
            if own_objectives := promised.get((kind, str(name))):
                subject = str(name) if kind == "service" else f"{kind} {name}"
                yield from _judged(subject, own, own_objectives, unwatched)


def _judged(subject: str, requests: pd.DataFrame, promised: Objectives, unwatched: float) -> Iterator[Advice]:
    """`unwatched` is the share of their time in which a tap was not watched."""
    columns = requests[["kind", "outcome"]].assign(
        failed=requests["failed"].astype("boolean"),
        ttft_ms=requests["raw_ttft_ms"],
        inter_chunk_max_ms=requests["raw_gap_ms"],
    )
    table = pa.Table.from_pandas(columns.astype({"outcome": "string"}))
    measures = sorted(measures_of(table, promised), key=lambda measure: OBJECTIVES.index(measure[0]))
    for name, times, missed, unknown in measures:
        judged = pd.Series(missed)[pd.notna(times) | missed]
        if len(judged) + unknown.sum() < LEAST_REQUESTS:
            continue
        limit = getattr(promised, name)
        allowed = limit if name == "error_ratio" else 1 - promised.target
        counts = Minute(0, len(judged), int(missed.sum()), int(unknown.sum()))
        verdict = verdict_of([counts], allowed, 60 * unwatched)
        share = Share.of(judged) if len(judged) else Share(0, 0, 1, 0)
        if verdict != "unknown" and share.low <= allowed < share.high:
            verdict = "too close to call"
        numbers: dict[str, Any] = {"objective": name, "verdict": verdict}
        numbers |= {"missed_share": share.value if len(judged) else None}
        numbers |= {"allowed_share": allowed, "unknown": counts.unknown}
        facts = objective_sentence(numbers | {"limit_ms": limit, "requests": len(judged)})
        if verdict == "unknown":
            text = f"The data cannot tell whether the {name} objective is met: {facts}."
        else:
            text = f"The {name} objective is {verdict}: {facts}."
        if unwatched:
            text += f" A tap was not watched for {unwatched:.1%} of the time."
        evidence = [f"{counts.missed} of {share.total}: {share}", *_where(requests[missed])]
        if name == "ttft_ms" and requests["inferred"].any():
            evidence.append(f"{int(requests['inferred'].sum()):,} of those times are estimates, as under TLS")
        yield Advice("objectives", subject, text, evidence, numbers)


def _where(misses: pd.DataFrame) -> Iterator[str]:
    for column in ("replica", "node", "workload"):
        if len(counts := misses[column].value_counts().head(4)):
            yield f"by {column}: " + ", ".join(f"{key} {count}" for key, count in counts.items())
