"""How long to keep a conversation's KV cache on the GPU, and what dropping it sooner costs.

A turn whose pause outlasted the cache waits for its context to be read back or computed again. That shows as
a step in the wait at one length of pause, which grows with the context. The step is found by fitting, so it
needs nothing from the engine.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hoplens.advice.data import LEAST_REQUESTS, Advice
from hoplens.advice.statistics import Floats, median_fit, rank_z
from hoplens_schemas.records.sessions import UNKNOWN

DEFAULT_CATCH = 0.9
_LEAST_SESSIONS = 5
_LEAST_EACH_SIDE = 10
_CONVERSATION_SHARE = 0.75
_MOST_FITTED = 4000
_CANDIDATES = 60
_LEAST_Z = 4.0
"""Well beyond 1.96, since the best of many candidates is tested."""
_LEAST_COST_MS = 2.0


@dataclass(frozen=True)
class _Step:
    column: str
    retention_s: float
    fixed_ms: float
    ms_per_byte: float

    def cost_ms(self, turns: pd.DataFrame) -> Floats:
        result: Floats = np.maximum(self.fixed_ms + self.ms_per_byte * turns["context"].to_numpy(), 0)
        return result


def kv_cache(service: str, requests: pd.DataFrame, catch: float) -> Iterator[Advice]:
    # The turns of a shared client belong to different conversations.
    known = requests[(requests["workload"] != UNKNOWN) & ~requests["shared"]]
    last = known.groupby("session")[["end_s", "size", "node"]].shift()
    turns = known.assign(
        pause_s=known["start_s"] - last["end_s"], context=last["size"], stayed=known["node"] == last["node"]
    )
    for workload, own in turns.groupby("workload"):
        followers = own[own["context"].notna()]
        returning = followers[(followers["pause_s"] >= 0) & (followers["size"] > followers["context"])]
        if (
            len(returning)
            >= max(LEAST_REQUESTS, _CONVERSATION_SHARE * len(followers), 3 / (1 - catch) - 1e-9)
            and returning["session"].nunique() >= _LEAST_SESSIONS
        ):
            yield _retention(service, str(workload), own, returning, catch)


def _retention(service: str, workload: str, every: pd.DataFrame, turns: pd.DataFrame, catch: float) -> Advice:
    pauses = turns["pause_s"]
    keep_s = math.ceil(pauses.quantile(catch, interpolation="higher"))
    text = (
        f"Keep {workload}'s KV cache on the GPU for {keep_s} s after an answer, to catch "
        f"{100 * catch:g}% of next turns."
    )
    quantiles = ", ".join(f"{level:.0%} within {pauses.quantile(level):.1f} s" for level in (0.5, 0.8, 0.95))
    evidence = [
        f"{len(turns)} turns continued a conversation in {turns['session'].nunique()} sessions: {quantiles}"
    ]
    numbers = {"workload": workload, "catch": catch, "retention_s": keep_s, "turns": len(turns)}
    if (moved := 1 - turns["stayed"].mean()) > 0.05:
        evidence.append(
            f"{moved:.0%} of them went to another node, where no retention helps: route by session"
        )
    stayed = turns[turns["stayed"]]
    step = _find_step(stayed, "storage_ms") or _find_step(stayed, "ttft_ms")
    if step is None:
        evidence.append(
            "longer pauses did not wait measurably longer, so the cost of an eviction is not known"
        )
        return Advice("kv_cache", service, text, evidence, numbers)

    missed = stayed[stayed["pause_s"] > step.retention_s]
    cost_ms = step.cost_ms(missed)
    saving_ms = float(cost_ms[missed["pause_s"] <= keep_s].sum() / len(turns))
    how = "reading it from storage" if step.column == "storage_ms" else "before the first token"
    evidence.append(
        f"the cache now lasts about {step.retention_s:.0f} s: the {len(missed)} turns that came later "
        f"each lost {cost_ms.mean():.0f} ms {how}, on average"
    )
    if keep_s > step.retention_s:
        memory = _held(every, keep_s) / _held(every, step.retention_s)
        text += f" That takes {saving_ms:.0f} ms off the mean TTFT of those turns."
        evidence.append(f"idle conversations would hold {memory:.1f} times the KV memory that they hold now")
    else:
        text += " It already lasts that long."
    numbers |= {
        "current_retention_s": step.retention_s,
        "miss_cost_ms": float(cost_ms.mean()),
        "saving_ms": saving_ms,
    }
    return Advice("kv_cache", service, text, evidence, numbers)


def _held(turns: pd.DataFrame, retention_s: float) -> float:
    """Bytes of context times seconds. A session's last context is held in vain for the whole time."""
    next_pause_s = turns.groupby("session")["pause_s"].shift(-1).fillna(np.inf)
    return float((turns["size"] * next_pause_s.clip(0, max(retention_s, 1e-3))).sum())


def _find_step(turns: pd.DataFrame, column: str) -> _Step | None:
    turns = turns[turns[column].notna()].tail(_MOST_FITTED).sort_values("pause_s")
    if len(turns) < LEAST_REQUESTS:
        return None
    waits, pauses, context = (turns[name].to_numpy(float) for name in (column, "pause_s", "context"))
    usual = np.column_stack([np.ones(len(turns)), turns["size"] - context, context])

    def fit(first_miss: int) -> tuple[float, int, Floats]:
        missed = np.arange(len(turns)) >= first_miss
        predictors = np.column_stack([usual, missed, missed * context])
        coefficients = median_fit(predictors, waits)
        return float(np.abs(waits - predictors @ coefficients).sum()), first_miss, coefficients

    splits = range(_LEAST_EACH_SIDE, len(turns) - _LEAST_EACH_SIDE + 1)
    stride = max(len(splits) // _CANDIDATES, 1)
    rough = min(map(fit, splits[::stride]))[1]
    _, split, coefficients = min(fit(n) for n in splits if abs(n - rough) < stride)
    step = _Step(column, float(pauses[split - 1 : split + 1].mean()), *map(float, coefficients[3:]))
    excess = waits - usual @ median_fit(usual, waits)
    clear = rank_z(excess.round(1), np.arange(len(turns)) >= split) >= _LEAST_Z
    return step if clear and step.cost_ms(turns[split:]).mean() >= _LEAST_COST_MS else None
