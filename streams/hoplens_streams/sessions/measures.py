"""The numbers that describe a session, from its totals. NaN is unknown."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import SECOND
from hoplens_schemas.site.workloads import Workloads
from hoplens_streams.sessions.tally import RUN_PAUSES_S, SHORTEST_THINK_S, THINK_BINS

Floats = NDArray[np.float64]
Measures = dict[str, Floats]

_LEAST_BEATS = 2
_SURE_BEATS = 4
_CLOCKWORK_JITTER = 0.005


def share(part: NDArray[Any], whole: NDArray[Any]) -> Floats:
    result: Floats = part / np.where(whole > 0, whole, np.nan)
    return result


def measure(tallies: NDArray[Any], settings: Workloads) -> Measures:
    """Every field of MEASURES, and `beats`: how many runs in a row the client has kept its period."""
    t, requests = tallies, tallies["requests"]
    stored = np.where(t["stored"] > 0, 1.0, np.nan)
    variance = share(t["log_size_squares"] - t["log_size"] ** 2 / requests, requests - 1)
    median, p90 = _think_quantiles(t, (0.5, 0.9))
    return {
        "requests": requests,
        "duration_s": (t["end"] - t["start"]) / SECOND,
        "ingress_bytes": t["ingress"],
        "egress_bytes": t["egress"],
        "ingress_ratio": share(t["ingress"], t["egress"]),
        "mean_request_bytes": t["ingress"] / requests,
        "mean_response_bytes": t["egress"] / requests,
        "size_spread": np.sqrt(np.maximum(variance, 0)),
        "growing_share": share(t["grown"], t["followers"]),
        "streamed_share": share(t["streams"], t["streams"] + t["wholes"]),
        "think_mean_s": share(t["think_s"], t["thinks"]),
        "think_median_s": median,
        "think_p90_s": p90,
        "concurrency": np.fmax(share(t["flight_s"], t["busy_s"]), 1),
        **_schedule(t),
        "start_hour": t["start_hour"],
        "active_hours": np.bitwise_count(t["hours"]),
        "off_hours_share": t["off_hours"] / requests * (1 if settings.working_hours else np.nan),
        "mean_wait_ms": share(t["wait_ms"], t["waits"]),
        "storage_bytes": t["storage_bytes"] * stored,
        "storage_ms": t["storage_ms"] * stored,
    }


def _think_quantiles(tallies: NDArray[Any], levels: tuple[float, ...]) -> Floats:
    result, thinks = np.full((len(levels), len(tallies)), np.nan), tallies["thinks"]
    # Only the bins that are not empty, of one session after another.
    owners, bins = np.divmod(np.flatnonzero(tallies["think_bins"] > 0), THINK_BINS)
    counts, known = tallies["think_bins"][owners, bins], thinks > 0
    running, before = counts.cumsum(dtype=np.int64), (thinks.cumsum() - thinks)[known]
    for values, level in zip(result, levels, strict=True):
        rank = level * thinks[known]
        at = running.searchsorted(before + np.ceil(rank).astype(np.int64))
        within = 1 - (running[at] - before - rank) / counts[at]
        values[known] = SHORTEST_THINK_S * 2 ** ((bins[at] + within) / 2)
    return result


def _schedule(tallies: NDArray[Any]) -> Measures:
    """The best kept period at any length of pause.

    A few like intervals among many are chance. A conversation that happens to keep a pace is no schedule, and
    neither are requests of a like length sent back to back.
    """
    t = tallies.take(rows := np.unique(np.flatnonzero(tallies["beats"] >= _LEAST_BEATS) // len(RUN_PAUSES_S)))
    beats, period = t["beats"], t["period_s"]
    beyond_chance = (beats >= _SURE_BEATS) | ((beats >= _LEAST_BEATS) & (2 * beats >= t["runs"] - 2))
    conversation = (t["rises"] > beats) & (t["jitter"] > _CLOCKWORK_JITTER)
    back_to_back = np.zeros_like(beyond_chance)
    back_to_back[:, 0] = share(t["think_s"], t["thinks"]) < period[:, 0] / 4
    current = (t["latest_end"][:, None] - t["run_start"]) / SECOND <= period
    kept = np.where(beyond_chance & current & ~conversation & ~back_to_back, beats, 0)
    best = (found := np.flatnonzero(kept.any(axis=1))), kept[found].argmax(axis=1)
    figures = np.full((3, len(tallies)), [[0], [np.nan], [np.nan]])
    figures[:, rows[found]] = kept[best], period[best], t["jitter"][best]
    return dict(zip(("beats", "period_s", "period_jitter"), figures, strict=True))
