"""Whole fleets whose engines queue, batch and cache, with and without their exporters."""

import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.support.fleet import rows, scoring, telemetry
from benchmarks.support.fleet.cluster import Cluster, Replica
from benchmarks.support.fleet.engines import Model
from benchmarks.support.fleet.traffic import BLOCK_TOKENS, Request
from benchmarks.support.incident_cases import detected
from hoplens_schemas.site import Site

START = 600


def agents(per_s, until_s, seed):
    """Conversations of ten turns, each a little longer than the last, so that nine in ten are cached."""
    rng, begin = random.Random(seed), -120
    while (begin := begin + rng.expovariate(per_s / 10)) < until_s:
        session, time_s, tokens = rng.randrange(1 << 40) << 20, begin, rng.lognormvariate(10.2, 0.5)
        for _ in range(10):
            prefix = tuple(range(session, session + int(tokens) // BLOCK_TOKENS))
            if 0 <= time_s < until_s:
                yield Request(time_s, int(tokens), rng.randrange(50, 250), session, prefix)
            time_s, tokens = time_s + 6 + rng.expovariate(0.1), tokens + rng.lognormvariate(6, 1.3)


def chats(per_s, until_s, seed, since_s=0, answer=150):
    rng, time_s = random.Random(seed), since_s
    while (time_s := time_s + rng.expovariate(per_s)) < until_s:
        output = int(answer * rng.uniform(0.5, 1.5))
        yield Request(time_s, int(rng.lognormvariate(7, 0.6)), output, rng.randrange(1 << 40))


def fleet(count, policy="chunked", routing="affinity", **model):
    return Cluster([Replica(Model(policy, 50_000, budget=8192, **model)) for _ in range(count)], routing)


def verdicts(cluster, requests, until_s, exporters=False):
    attempts = cluster.serve(list(requests))
    given = rows.batches(attempts, cluster.replicas, exporters, until_s, 0)
    given += telemetry.batches(attempts, cluster.replicas, until_s, dcgm=False) if exporters else []
    return [(row["cause"], row["replicas"]) for row in detected(Site(), scoring.with_queue_times(given))]


def test_slow_prefill_shows_in_the_few_prompts_that_miss_the_cache():
    cluster = fleet(4)
    cluster.replicas[2].factors = lambda s: (2 if s >= START else 1, 1)
    assert verdicts(cluster, agents(2, 900, 1), 900) == [("slow_replica", [rows.name(2)])]


def test_a_delay_of_cached_prompts_is_no_loss_of_the_cache():
    cluster = fleet(4, "batched")
    cluster.later_s = START, 800
    assert [cause for cause, _ in verdicts(cluster, agents(2, 800, 2), 800)] == ["slow_replica"]


def test_a_loss_of_the_cache_blames_no_replica():
    cluster = fleet(6, "batched")
    cluster.affinity_lost_s = START, 850
    assert verdicts(cluster, agents(2, 850, 2), 850) == [("cache_misses", [])]


@pytest.mark.parametrize("seed", range(3))
def test_unlike_gpus_that_nothing_names_are_not_blamed_under_agents(seed):
    cluster = fleet(6, ("chunked", "serial", "batched")[seed])
    for number, replica in enumerate(cluster.replicas):
        replica.speed = 1.35 if number < 3 else 0.75
    assert verdicts(cluster, agents(2.4, 1800, seed), 1800) == []


def test_a_gpu_that_idled_until_its_replica_came_is_not_saturated():
    cluster = fleet(4, routing="random")
    cluster.replicas[3].since_s, cluster.replicas[3].speed = START, 2
    found = verdicts(cluster, chats(3, 900, 3), 900, exporters=True)
    assert found == [("slow_replica", [rows.name(3)])]


def test_a_slow_replica_s_busier_gpu_is_not_the_cause():
    cluster = fleet(4, routing="random")
    cluster.replicas[1].factors = lambda s: (1, 3 if s >= START else 1)
    found = verdicts(cluster, chats(1.6, 900, 4), 900, exporters=True)
    assert found == [("slow_replica", [rows.name(1)])]


def test_the_queue_behind_a_long_prompt_is_no_incident():
    long = [Request(time_s, 400_000, 20, 1) for time_s in np.arange(START, 1200, 150)]
    assert verdicts(fleet(4, routing="random"), [*chats(4, 1200, 5), *long], 1200, exporters=True) == []


def test_a_queue_for_a_small_batch_is_the_engine_s():
    cluster = fleet(4, routing="random")
    cluster.replicas[0].model = Model("chunked", 50_000, slots=3)
    requests = [*chats(3, START, 6, answer=60), *chats(3, 780, 7, since_s=START, answer=220)]
    assert verdicts(cluster, requests, 780, exporters=True) == [("engine_queueing", [rows.name(0)])]


def test_an_overload_is_not_put_down_to_the_engines_that_queue():
    cluster, more = fleet(4, routing="random", slots=8), chats(14, 750, 9, since_s=START)
    assert verdicts(cluster, [*chats(2, 1000, 8), *more], 1000, exporters=True) == [("overload", [])]


def test_a_full_batch_is_told_from_slow_prefill_without_any_exporter():
    cluster = fleet(16, slots=8)
    one = [replace(own, session=1) for own in chats(1.5, 1000, 10, since_s=START)]
    assert verdicts(cluster, [*chats(16, 1000, 11), *one], 1000) == [("engine_queueing", [rows.name(4)])]


def test_a_standing_queue_on_one_replica_is_put_down_to_its_share_of_the_requests():
    one = [replace(own, session=1, prompt=12_000) for own in chats(4.5, 850, 10, since_s=START, answer=10)]
    requests = [*(replace(own, prompt=8 * own.prompt) for own in chats(32, 850, 11, answer=10)), *one]
    assert verdicts(fleet(32, "serial"), requests, 850) == [("overload", [rows.name(8)])]


def test_agents_that_leave_take_their_hits_along_and_are_no_loss_of_the_cache():
    others = [replace(own, prompt=10 * own.prompt) for own in chats(2, 1000, 12)]
    assert verdicts(fleet(6), [*agents(2, START, 13), *others], 1000) == []
