"""Whether each service, model and tenant gets what is promised."""

from collections.abc import Iterator, Mapping

import pandas as pd

from hoplens.advice.data import LEAST_REQUESTS, Advice
from hoplens.advice.statistics import Share
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import Model, Service, Tenant
from hoplens_schemas.site.workloads import Objectives


def objectives(requests: pd.DataFrame, site: Site) -> Iterator[Advice]:
    promises: dict[str, Mapping[str, Service | Model | Tenant]]
    promises = {"service": site.services, "model": site.models, "tenant": site.tenants}
    for kind, sections in promises.items():
        for name, own in requests[requests[kind].isin(list(sections))].groupby(kind):
            subject = str(name) if kind == "service" else f"{kind} {name}"
            yield from _judged(subject, own, sections[str(name)].objectives)


def _judged(subject: str, requests: pd.DataFrame, promised: Objectives) -> Iterator[Advice]:
    # A stream that never gave output has missed any limit on its TTFT.
    timed_out = (requests["outcome"] == "timeout").fillna(False)
    answered = requests["failed"].ne(1) & requests["outcome"].isin(["ok", "unknown", None])
    untimed = requests["kind"].ne("unary") & answered & requests["ttft_ms"].isna()
    if (limit := promised.ttft_ms) is not None:
        missed = (requests["ttft_ms"].gt(limit) | timed_out)[requests["ttft_ms"].notna() | timed_out]
        what = f"streams had TTFT over {limit:g} ms"
        yield from _advice(subject, "ttft_ms", what, requests, missed, untimed.sum(), 1 - promised.target)
    if (limit := promised.chunk_gap_ms) is not None:
        missed = requests["inter_chunk_max_ms"].dropna() > limit
        unknown = (untimed & requests["inter_chunk_max_ms"].isna()).sum()
        what = f"streams had a gap between chunks over {limit:g} ms"
        yield from _advice(subject, "chunk_gap_ms", what, requests, missed, unknown, 1 - promised.target)
    if promised.error_ratio is not None:
        missed, unknown = requests["failed"].dropna() > 0, requests["failed"].isna().sum()
        yield from _advice(
            subject, "error_ratio", "requests failed", requests, missed, unknown, promised.error_ratio
        )


def _advice(
    subject: str,
    name: str,
    what: str,
    requests: pd.DataFrame,
    missed: "pd.Series[bool]",
    unknown: int,
    allowed: float,
) -> Iterator[Advice]:
    total = len(missed) + unknown
    if total < LEAST_REQUESTS:
        return
    share = Share.of(missed) if len(missed) else Share(0, 0, 1, 0)
    if share.low * len(missed) / total > allowed:
        verdict = "missed"
    elif unknown and (missed.sum() + unknown) / total > allowed:
        verdict = "unknown"
    else:
        verdict = "met" if share.high <= allowed else "too close to call"
    evidence = [f"{missed.sum()} of {share.total}: {share}"]
    for column in ("replica", "node", "workload"):
        if len(counts := requests.loc[missed.index[missed], column].value_counts().head(4)):
            evidence.append(f"by {column}: " + ", ".join(f"{key} {count}" for key, count in counts.items()))
    if name == "ttft_ms" and requests["inferred"].any():
        evidence.append(f"{int(requests['inferred'].sum()):,} of those times are estimates, as under TLS")
    text = (
        f"The {name} objective is {verdict}"
        if verdict != "unknown"
        else f"The data cannot tell whether the {name} objective is met"
    )
    text += f": {share.value:.1%} of {what}" if len(missed) else ""
    text += f", and {unknown:,} requests could not be judged" if unknown else ""
    numbers = {"objective": name, "verdict": verdict, "missed_share": share.value if len(missed) else None}
    numbers |= {"allowed_share": allowed, "unknown": int(unknown)}
    yield Advice(
        "objectives", subject, f"{text}; the objective allows {100 * allowed:.3g}%.", evidence, numbers
    )
