"""Capacity forecasts, against a queue whose waits are worked out here and against vLLM's scheduler."""

import json
import lzma

import numpy as np
import pandas as pd
import pytest

from benchmarks import capacity as benchmark
from benchmarks.queue_time import estimated_ms
from hoplens.advice import Scope, advise
from hoplens.advice.capacity import capacity
from hoplens.advice.forecast import Forecast
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from tests.support import needs
from tests.support.turns import requests


def queued(replicas, rate, count=1200, seed=0):
    """Replicas that take turns, and prefill one prompt at a time at 40 bytes a millisecond."""
    rng = np.random.default_rng(seed)
    start, size = rng.exponential(1 / rate, count).cumsum(), rng.uniform(2000, 30_000, count)
    first, free = np.zeros(count), np.zeros(replicas)
    for at in range(count):
        first[at] = free[at % replicas] = max(start[at], free[at % replicas]) + size[at] / 40_000
    wait_ms = 1000 * (first - start)
    columns = {"start_s": start, "end_s": first + 1, "size": size, "cluster_ms": wait_ms, "ttft_ms": wait_ms}
    columns |= {"replica": (np.arange(count) % replicas).astype(str), "tenant": rng.choice(["a", "b"], count)}
    same = {
        "kind": "stream",
        "faulty": False,
        "chunks": 51,
        "inter_chunk_mean_ms": 20,
        "inter_chunk_max_ms": 22,
    }
    same |= {"service": "chat", "model": "atlas", "actor": "user"}
    return pd.DataFrame(columns).assign(**same, prompt_tokens=np.nan, storage_ms=np.nan, upload_ms=0)


def p95(replicas, rate):
    return queued(replicas, rate, 20_000, seed=1)["ttft_ms"].quantile(0.95)


def test_replicas_needed_headroom_and_a_lost_replica_agree_with_the_queue():
    limit_ms = (p95(3, 5) * p95(4, 5)) ** 0.5
    (piece,) = capacity(queued(5, 5), Site(), limit_ms)
    numbers, what_if = piece.numbers, piece.numbers["what_if"]
    assert (piece.subject, numbers["replicas"], numbers["replicas_needed"]["value"]) == ("atlas", 5, 4)
    traffic = numbers["traffic_factor"]
    assert 0.8 * limit_ms < p95(5, 5 * traffic["value"]) <= limit_ms < p95(5, 5 * (traffic["high"] + 0.1))
    assert what_if["one replica is lost"]["value"] == pytest.approx(p95(4, 5), rel=0.1)
    assert what_if["tenant a doubles"]["value"] == pytest.approx(p95(5, 7.5), rel=0.2)
    assert "the agents' traffic doubles" not in what_if


def test_a_large_fleet_is_forecast_from_some_of_its_replicas():
    forecast = Forecast.of(queued(40, 70, 6000), 0.95)
    assert (forecast.replicas, forecast.requests["replica"].nunique()) == (40, 8)
    assert forecast.tail_ms(40).value == pytest.approx(p95(40, 70), rel=0.1)
    needed, said = (
        next(count for count in range(29, 60) if p95(count, 70) <= 1000),
        forecast.replicas_for(1000),
    )
    assert needed <= said.value <= 1.25 * needed


def test_it_says_so_where_replicas_cannot_help_or_the_data_cannot_tell():
    rows = queued(3, 1, 400)
    (piece,) = capacity(rows, Site(), 300)
    assert "More replicas do not give" in piece.text
    assert json.dumps(piece.numbers, allow_nan=False)
    assert list(capacity(rows.assign(replica=None), Site(), 300)) == []
    assert list(capacity(rows[:50], Site(), 300)) == []
    # Every tenth request waits for a reason of its own, while later ones overtake it.
    held = queued(3, 5, 600)
    held.loc[::10, ["cluster_ms", "ttft_ms"]] += 20_000
    (piece,) = capacity(held, Site(), 3000)
    assert (piece.numbers["can_tell"], "replicas_needed" in piece.numbers) == (False, False)


def test_advise_plans_for_the_models_objective_from_stored_rows(store):
    rows = queued(2, 1.5, 300)
    names = (
        "replica",
        "model",
        "cluster_ms",
        "ttft_ms",
        "chunks",
        "inter_chunk_mean_ms",
        "inter_chunk_max_ms",
    )
    columns = {name: rows[name].tolist() for name in names} | {"wait_ms": rows["ttft_ms"].tolist()}
    store.insert(
        Batch(REQUESTS, requests(rows["start_s"], rows["end_s"] - rows["start_s"], rows["size"], **columns))
    )
    site = Site.model_validate({"models": {"atlas": {"objectives": {"ttft_ms": 1100}}}})
    promised, planned = (
        p for p in advise(store, site, Scope(model="atlas")) if p.topic in ("objectives", "capacity")
    )
    assert promised.subject == "model atlas"
    assert planned.text.startswith("A p95 TTFT of 1,100 ms needs 2 replicas")


@pytest.fixture(scope="module")
def on_vllm():
    """The runs of the benchmark's case `bursty`, as vLLM's scheduler served them."""
    needs.shared("public/traces")
    with lzma.open(benchmark.RECORDING) as file:
        kept = json.load(file)
    runs = benchmark.runs_of(benchmark.CASES["bursty"])
    return {
        key: pd.DataFrame(runs[key]["requests"]).assign(**own) for key, own in zip(runs, kept, strict=True)
    }


def test_forecasts_hold_on_vllms_scheduler(on_vllm):
    errors, extra = benchmark.check("bursty", on_vllm)
    assert len(errors) >= 5
    assert sum(abs(error) > 0.2 for error, _ in errors) <= 1
    assert extra
    assert set(extra) <= {0, 1}


def test_queue_time_follows_vllms_own(on_vllm):
    served = on_vllm[4, 4]
    assert np.corrcoef(estimated_ms(served), served["queue_s"])[0, 1] > 0.95
