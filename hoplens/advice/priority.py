"""Which workloads belong in which priority class."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hoplens.advice.data import LEAST_REQUESTS, Advice
from hoplens.advice.statistics import rank_z
from hoplens_schemas.records.sessions import UNKNOWN

_CLASSES = {
    "interactive": "a person waits for each answer",
    "standard": "each answer holds up the next step",
    "batch": "no one waits for a single answer",
}
_BATCH_TYPES = ("A2", "A3", "A4")
_LEAST_Z = 3.0


def priority(service: str, requests: pd.DataFrame) -> Iterator[Advice]:
    classes: dict[str, list[str]] = {name: [] for name in _CLASSES}
    evidence = []
    for workload, own in requests[requests["workload"] != UNKNOWN].groupby("workload"):
        if len(own) < LEAST_REQUESTS:
            continue
        name = _class_of(str(workload), own)
        classes[name].append(str(workload))
        evidence.append(
            f"{workload}: {len(own) / len(requests):.0%} of requests, "
            f"{own['size'].sum() / requests['size'].sum():.0%} of prompt bytes, "
            f"p95 wait {own['wait_ms'].quantile(0.95):.0f} ms; {_CLASSES[name]}"
        )
    classes = {name: workloads for name, workloads in classes.items() if workloads}
    if len(classes) < 2:
        return
    first, *_, last = classes
    streams = requests[requests["workload"].isin(classes[first]) & requests["ttft_ms"].notna()]
    behind = _behind(streams, requests[requests["workload"].isin(classes[last])])
    if min(behind.sum(), (~behind).sum()) >= LEAST_REQUESTS // 3:
        ttft = streams["ttft_ms"].to_numpy(float)
        finding = (
            "which priorities can win back" if rank_z(ttft, behind) >= _LEAST_Z else "no clear difference yet"
        )
        evidence.append(
            f"{behind.mean():.0%} of {first} streams arrived while a {last} request was "
            f"waiting on their replica: "
            f"mean TTFT {ttft[behind].mean():.0f} ms against {ttft[~behind].mean():.0f} ms, {finding}"
        )
    text = "Serve in this order: " + "; then ".join(f"{name} ({', '.join(w)})" for name, w in classes.items())
    yield Advice("priority", service, f"{text}.", evidence, {"classes": classes})


def _class_of(workload: str, requests: pd.DataFrame) -> str:
    """A site's own agent type is batch if it does not wait for one answer before it asks again."""
    if requests["actor"].iloc[0] == "user":
        return "interactive"
    overlapping = requests["start_s"] < requests.groupby("session")["end_s"].shift()
    return "batch" if workload in _BATCH_TYPES or overlapping.mean() > 0.5 else "standard"


def _behind(streams: pd.DataFrame, others: pd.DataFrame) -> NDArray[np.bool_]:
    """Which streams began while one of the others had no content yet on the same replica."""
    result = np.zeros(len(streams), bool)
    streams, others = (rows.assign(node=rows["replica"].fillna(rows["node"])) for rows in (streams, others))
    places, times = streams.groupby("node").indices, streams["start_s"].to_numpy()
    for node, own in others[others["wait_ms"].notna()].groupby("node"):
        here = places.get(node, [])
        starts = times[here]
        served = np.sort(own["start_s"] + (own["upload_ms"].astype(float) + own["wait_ms"]) / 1000)
        result[here] = np.searchsorted(own["start_s"], starts) > np.searchsorted(served, starts)
    return result
