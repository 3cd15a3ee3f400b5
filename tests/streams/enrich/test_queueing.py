"""`queue_ms`: the time behind other requests in a replica."""

import random

import pytest

from hoplens_schemas.clock import END
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import ATTEMPTS, MATCHED_ATTEMPTS, OPEN_ATTEMPTS
from hoplens_schemas.site import Site
from hoplens_streams.enrich.stage import EnrichStage
from tests.support.rows import at


def attempt(arrived, first, end=None, **changes):
    """Its row at first content, and its row at the end. Times are in milliseconds."""
    end = end or first + 100
    names = {
        "id": round(arrived * 1000),
        "service": "chat",
        "node": "gpu-1",
        "replica": "a",
        "start": at(arrived),
    }
    names["replica"] = changes.pop("replica", "a")
    began = {"time": at(first), "request_end": at(arrived), "first_content": at(first), "inferred": False}
    ended = {"time": at(end), "upload_ms": 0, "wait_ms": first - arrived, "duration_ms": end - arrived}
    ended |= {"kind": "stream", "response_bytes": 9000, "inter_chunk_mean_ms": 20} | changes
    names["request_bytes"] = 500
    return [(OPEN_ATTEMPTS, names | began), (MATCHED_ATTEMPTS, names | ended)]


def queues(*attempts, step=None):
    rows = sorted((row for rows in attempts for row in rows), key=lambda it: it[1]["time"])
    stage, results = EnrichStage(Site()), []
    for number, (record, row) in enumerate(rows):
        if step and number % step == 0:
            results += stage.advance(row["time"])
            state, stage = stage.save(), EnrichStage(Site())
            stage.restore(state)
        stage.feed(Batch(record, record.from_rows([row])))
    results += stage.advance(END)
    found = [row for batch in results if batch.record is ATTEMPTS for row in batch.table.to_pylist()]
    assert all(("queue_ms" in row["estimated"]) == (row["queue_ms"] is not None) for row in found)
    return [row["queue_ms"] for row in sorted(found, key=lambda row: row["id"])]


def test_request_waits_until_the_first_token_of_the_last_one_ahead():
    assert queues(attempt(0, 500), attempt(100, 900), attempt(200, 1000), attempt(2000, 2300)) == [
        0,
        400,
        700,
        0,
    ]


def test_request_ahead_counts_although_its_stream_ends_later():
    assert queues(attempt(0, 500, end=60_000), attempt(100, 600)) == [0, 400]


def test_prompts_of_one_step_do_not_wait_for_each_other():
    assert queues(attempt(0, 500), attempt(100, 800), attempt(110, 802)) == [0, 400, 390]


def test_later_arrivals_other_replicas_and_whole_answers_are_not_ahead():
    assert queues(attempt(0, 900), attempt(100, 300)) == [0, 0]
    assert queues(attempt(0, 500, replica="b"), attempt(100, 900)) == [0, 0]
    assert queues(attempt(0, 500, end=501, kind="unary"), attempt(100, 900)) == [0, 0]


def test_it_is_unknown_without_output_or_without_a_replica():
    assert queues(attempt(0, 500, wait_ms=None)[1:], attempt(100, 900, replica=None)) == [None, None]


@pytest.mark.parametrize("seed", range(3))
def test_it_is_the_wait_of_a_single_server_queue_whatever_the_batches(seed):
    rng, arrived, free, attempts, waited = random.Random(seed), 0, 0, [], []
    for _ in range(60):
        arrived += 1 + round(rng.expovariate(1 / 400))
        waited.append(max(free - arrived, 0))
        free = arrived + waited[-1] + rng.randint(30, 600)
        attempts.append(attempt(arrived, free, end=free + rng.randint(50, 20_000)))
    assert queues(*attempts) == queues(*attempts, step=11) == waited
