"""How many replicas a model needs, how much more they can take, and what a loss or a surge would do."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from hoplens.advice.data import Advice
from hoplens.advice.forecast import MOST_MISFIT, MOST_TRAFFIC, Forecast, Range
from hoplens.prose import counted
from hoplens_schemas.site import Site
from hoplens_schemas.site.workloads import Objectives

MOST_MODELS = 8
"""Each takes a few seconds, so only the busiest are forecast unless one is asked for."""
_MOST_TENANTS = 3
_LEAST_SHARE = 0.05


def capacity(requests: pd.DataFrame, site: Site, ttft_ms: float | None = None) -> Iterator[Advice]:
    """One piece for each model, or for each service whose model is unknown. `ttft_ms` replaces objectives."""
    # A request that failed early shows no model. It is its service's, if that has only one.
    models = requests.groupby("service")["model"]
    names = requests["model"].fillna(models.transform("first").where(models.transform("nunique") == 1))
    names = names.fillna(requests["service"].where(models.transform("count") == 0))
    for name in names.value_counts().index[:MOST_MODELS]:
        own = requests[names == name]
        promised = _objective(str(name), own, site)
        if forecast := Forecast.of(own, promised.target):
            yield _advice(str(name), forecast, ttft_ms or promised.ttft_ms, promised.target)


def _objective(model: str, requests: pd.DataFrame, site: Site) -> Objectives:
    """The model's own, or else the strictest of its services'."""
    if model in site.models and site.models[model].objectives.ttft_ms:
        return site.models[model].objectives
    services = (
        site.services[name].objectives for name in requests["service"].unique() if name in site.services
    )
    return min(services, key=lambda promised: promised.ttft_ms or math.inf, default=Objectives())


def _advice(name: str, forecast: Forecast, objective_ms: float | None, target: float) -> Advice:
    tail, count = f"p{100 * target:g} TTFT", forecast.replicas
    numbers: dict[str, Any] = {"replicas": count, "objective_ms": objective_ms, "target": target}
    numbers |= {"observed_ms": forecast.observed_ms, "replayed_ms": forecast.replayed_ms}
    numbers["can_tell"] = forecast.misfit <= MOST_MISFIT
    evidence = list(_basis(forecast, tail))
    if not numbers["can_tell"]:
        text = (
            f"The data cannot tell: a replay of these requests gives a {tail} of "
            f"{forecast.replayed_ms:,.0f} ms, but it was {forecast.observed_ms:,.0f} ms. Something other "
            "than load decides it, such as a fault, unlike replicas or priorities. Try a range without that."
        )
        return Advice("capacity", name, text, evidence, numbers)

    sentences, limit_ms = [], objective_ms or 2 * forecast.observed_ms
    if objective_ms:
        needed = forecast.replicas_for(objective_ms)
        numbers["replicas_needed"] = _plain(needed)
        sentences.append(_needed(needed, count, f"{tail} of {objective_ms:,g} ms"))
    traffic = forecast.traffic_for(limit_ms)
    numbers["traffic_factor"] = _plain(traffic)
    if traffic.value:
        goal = "within the objective" if objective_ms else f"before {tail} doubles to {limit_ms:,.0f} ms"
        sentences.append(f"Its {counted(count, 'replica')} can take {_times(traffic)} {goal}.")
    if sentences and forecast.requests["faulty"].any():
        sentences.append("This assumes that the replicas in an incident are as fast as the others again.")
    numbers["what_if"], lines = {}, []
    for what, result in _what_ifs(forecast):
        numbers["what_if"][what] = _plain(result)
        verdict = "" if objective_ms is None else f", which {_verdict(result, objective_ms)}"
        lines.append(
            f"if {what}: {tail} {result.value:,.0f} ms ({result.low:,.0f} to {result.high:,.0f}){verdict}"
        )
    if count == 1:
        lines.insert(0, "if one replica is lost: nothing serves it")
    return Advice(
        "capacity",
        name,
        " ".join(sentences) or f"Even with less traffic, {tail} would not be that low.",
        lines + evidence,
        numbers,
    )


def _what_ifs(forecast: Forecast) -> Iterator[tuple[str, Range]]:
    requests, count = forecast.requests, forecast.replicas
    if count > 1:
        yield "one replica is lost", forecast.tail_ms(count - 1)
    groups = {"the agents' traffic": requests["actor"] == "agent"}
    for tenant in requests.groupby("tenant")["size"].sum().nlargest(_MOST_TENANTS).index:
        groups[f"tenant {tenant}"] = (requests["tenant"] == tenant).fillna(False)
    for who, own in groups.items():
        if requests.loc[own, "size"].sum() >= _LEAST_SHARE * requests["size"].sum():
            yield f"{who} doubles", forecast.tail_ms(count, doubled=own)


def _basis(forecast: Forecast, tail: str) -> Iterator[str]:
    requests, engine, fit = forecast.requests, forecast.fit.engine, forecast.fit
    first, last = (pd.Timestamp(requests["start_s"].iloc[at], unit="s") for at in (0, -1))
    yield (
        f"replayed {len(requests):,} requests from {first:%Y-%m-%d %H:%M} to {last:%H:%M} UTC, routed "
        f"{fit.routing.replace('_', ' ')}: {tail} {forecast.replayed_ms:,.0f} ms, against "
        f"{forecast.observed_ms:,.0f} ms as seen"
    )
    yield (
        f"prefill takes {fit.load.prefill_ms.mean():,.0f} ms a request on average; a decode step takes "
        f"{engine.step_ms:.1f} ms, and {engine.sequence_ms:.2f} ms more for each running request"
    )
    if not forecast.limit_seen:
        yield f"no replica ran over {fit.most_running} requests at once, so a limit beyond that is not known"
    else:
        yield f"requests waited for room: a replica ran at most {fit.most_running} at once"


def _needed(needed: Range, count: int, goal: str) -> str:
    if math.isinf(needed.value):
        return f"More replicas do not give a {goal}: the long prompts take longer than that by themselves."
    high = f"{needed.high:.0f}" if math.isfinite(needed.high) else "many more"
    bounds = f" ({needed.low:.0f} to {high})" if needed.low < needed.high else ""
    return f"A {goal} needs {counted(int(needed.value), 'replica')}{bounds}, and it has {count}."


def _times(traffic: Range) -> str:
    if traffic.low >= MOST_TRAFFIC:
        return f"over {MOST_TRAFFIC:g} times this traffic"
    high = f"{traffic.high:g}" if traffic.high < MOST_TRAFFIC else f"over {MOST_TRAFFIC:g}"
    return f"{traffic.value:g} times this traffic ({traffic.low:g} to {high})"


def _verdict(tail: Range, limit_ms: float) -> str:
    if tail.high <= limit_ms:
        return "meets the objective"
    return "misses the objective" if tail.low > limit_ms else "is too close to call"


def _plain(bounds: Range) -> dict[str, float | None]:
    """JSON has no infinity."""
    return {name: value if math.isfinite(value) else None for name, value in bounds._asdict().items()}
