"""Tail TTFT against GPU utilization and against load, and where the objective breaks."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from hoplens.advice.data import LEAST_REQUESTS, Advice
from hoplens.advice.statistics import Floats, Share
from hoplens_schemas.site.workloads import Objectives

_RATE_WINDOW_S = 60
_MOST_BANDS = 8
_BAND_STREAMS = 2 * LEAST_REQUESTS


def capacity(service: str, requests: pd.DataFrame, promised: Objectives | None) -> Iterator[Advice]:
    requests = requests.assign(rate=requests.groupby("node")["start_s"].transform(_rate))
    for column, name, spell in (
        ("gpu_utilization", "GPU utilization", "{:.0%}".format),
        ("rate", "requests a second on a node", "{:.2f}".format),
    ):
        streams = requests[[column, "ttft_ms"]].dropna().set_axis(["load", "ttft_ms"], axis=1)
        if len(edges := _band_edges(streams["load"].to_numpy())) > 2:
            measure = "requests_per_s" if column == "rate" else column
            yield _curve(service, streams, edges, (measure, name, spell), promised or Objectives())


def _rate(starts: "pd.Series[float]") -> Floats:
    """The rate of the other requests just before each one. NaN until a whole window has been seen."""
    times = starts.to_numpy()
    counts = np.arange(len(times)) - np.searchsorted(times, times - _RATE_WINDOW_S)
    return np.where(times - times[0] >= _RATE_WINDOW_S, counts / _RATE_WINDOW_S, np.nan)


def _band_edges(loads: Floats) -> list[float]:
    """Edges of bands of about equal count, the last being infinite. Equal loads stay in one band."""
    loads, at = np.sort(loads), 0
    edges: list[float] = []
    size = max(_BAND_STREAMS, len(loads) // _MOST_BANDS)
    while len(loads) - at >= (size if edges else 1) * 0.8:
        edges.append(float(loads[at]))
        at = int(np.searchsorted(loads, loads[min(at + size, len(loads)) - 1], side="right"))
    return [*edges, np.inf]


def _curve(
    service: str,
    streams: pd.DataFrame,
    edges: list[float],
    axis: tuple[str, str, Callable[[float], str]],
    promised: Objectives,
) -> Advice:
    measure, name, spell = axis
    tail, bands, evidence = f"p{100 * promised.target:g}", [], []
    for low, high in pairwise(edges):
        band = streams[streams["load"].between(low, high, inclusive="left")]
        top, tail_ms = float(band["load"].max()), float(band["ttft_ms"].quantile(promised.target))
        bands.append({"low": low, "high": top, "streams": len(band), "tail_ms": tail_ms})
        evidence.append(
            f"{spell(low)} to {spell(top)}: TTFT p50 {band['ttft_ms'].median():.0f} ms, "
            f"{tail} {tail_ms:.0f} ms over {len(band)} streams"
        )
    text = (
        f"By {name}, {tail} TTFT is {bands[0]['tail_ms']:.0f} ms in the lowest band and "
        f"{bands[-1]['tail_ms']:.0f} ms in the highest."
    )
    numbers: dict[str, Any] = {"measure": measure, "bands": bands, "breaks_at": None}
    if promised.ttft_ms is None:
        return Advice("capacity", service, text, evidence, numbers)

    late, allowed = streams["ttft_ms"] > promised.ttft_ms, 1 - promised.target
    goal = f"The objective of {promised.ttft_ms:g} ms"
    over = [band["tail_ms"] > promised.ttft_ms for band in bands]
    # It breaks where the bands go over for good, and only if the streams from there on leave no doubt.
    first = max((n + 1 for n, is_over in enumerate(over) if not is_over), default=0)
    above = streams["load"] >= edges[first]
    if not any(over):
        text += f" {goal} held in every band, up to {spell(bands[-1]['high'])}."
    elif above.any() and (share := Share.of(late[above])).low > allowed:
        if first == 0:
            text += f" {goal} is missed in every band, so less load will not meet it."
        elif late[~above].mean() <= allowed:
            text += f" {goal} breaks from {spell(edges[first])}: stay below that, or add a replica."
            evidence.append(
                f"from there on {share} of streams miss it, and below it {late[~above].mean():.1%}"
            )
            numbers["breaks_at"] = edges[first]
    return Advice("capacity", service, text, evidence, numbers)
