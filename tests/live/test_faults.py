"""Each fault, against the real broker, must leave the rows of a straight run."""

import random
import signal
import time

import pytest

from hoplens_schemas import topics
from hoplens_schemas.site import Site
from tests.live.checks import assert_same_rows, feeding, publish
from tests.support.stack import wait_for
from tests.support.traffic import reports, straight_run

TAPS = {tap: reports(tap, 6000, steps=60) for tap in ("edge", "cluster")}
# Long enough that a starved machine cannot make a tap seem silent.
PATIENT = {"idle_s": 600}


@pytest.fixture(scope="module")
def expected():
    return straight_run(Site(), *TAPS.values())


def start_worker(stack, **settings):
    return stack.run("worker", "--config", stack.site(**PATIENT | settings))


def wait_for_more(stack, *workers):
    before = stack.count("requests")
    wait_for(lambda: all(w.alive() for w in workers) and stack.count("requests") > before, "more requests")


def trickle(feed, count, seconds):
    for _ in range(count):
        feed(1)
        time.sleep(seconds / count)


def test_worker_killed_at_random_points(stack, expected):
    rng = random.Random(3)
    with feeding(stack, TAPS) as feed:
        for _ in range(4):
            worker = start_worker(stack, checkpoint_s=rng.choice([0.2, 1, 60]), takeover_s=2.5)
            feed(4)
            wait_for(lambda w=worker: w.metric("hoplens_worker_rows_in_total"), "the worker to read")
            trickle(feed, 8, rng.uniform(0.1, 3))
            worker.stop(signal.SIGKILL)
    assert_same_rows(stack, expected, start_worker(stack))
    assert stack.count("gaps") == 0


def test_workers_join_leave_die_and_freeze(stack, expected):
    def share(*workers):
        def held():
            counts = [worker.metric("hoplens_worker_partitions") for worker in workers]
            return all(counts) and sum(counts) == everything

        wait_for(held, "the partitions to be shared")

    first = start_worker(stack).healthy()
    everything = first.metric("hoplens_worker_partitions")
    with feeding(stack, TAPS) as feed:
        second, third = start_worker(stack), start_worker(stack)
        trickle(feed, 10, 4)
        share(first, second, third)
        trickle(feed, 10, 1)
        second.stop()
        assert second.exit_code == 0
        share(first, third)
        trickle(feed, 10, 1)
        # It wakes up with stale state, and writes what the other has written meanwhile.
        first.send(signal.SIGSTOP)
        share(third)
        feed(10)
        wait_for_more(stack, third)
        first.send(signal.SIGCONT)
        trickle(feed, 10, 2)
        share(first, third)
        third.stop(signal.SIGKILL)
    assert_same_rows(stack, expected, first)


def test_broker_restarts(stack, expected):
    worker = start_worker(stack)
    with feeding(stack, TAPS) as feed:
        trickle(feed, 20, 2)
        wait_for_more(stack, worker)
        feed(5)
        stack.broker.stop(signal.SIGKILL)
        feed(10)
        wait_for(lambda: "Kafka" in worker.get("/healthz")[1], "the worker to miss Kafka")
        stack.broker.start()
    assert_same_rows(stack, expected, worker)
    worker.healthy()


def test_clickhouse_is_away_for_30_s(stack, expected):
    worker = start_worker(stack)
    with feeding(stack, TAPS) as feed:
        trickle(feed, 20, 2)
        wait_for_more(stack, worker)
        feed(5)
        stack.database.stop(signal.SIGKILL)
        trickle(feed, 25, 30)
        wait_for(lambda: "ClickHouse" in worker.get("/healthz")[1], "the worker to miss ClickHouse")
        stack.database.start()
        stack.database.wait_ready()
    assert_same_rows(stack, expected, worker)
    assert worker.metric("hoplens_worker_store_retries_total") > 0
    worker.healthy()


def test_collector_resends(stack, expected):
    worker = start_worker(stack)
    with feeding(stack, TAPS) as feed:
        feed(30)
        wait_for_more(stack, worker)
        sent = [message.value() for message in stack.messages("hoplens.packets")]
        stack.produce("hoplens.packets", *reversed(sent))
    assert_same_rows(stack, expected, worker)
    # One tap's whole run again, with no other tap to match it, would spoil its requests.
    publish(stack, "edge", TAPS["edge"])
    repeats = len(sent) + len(TAPS["edge"]) + 1
    wait_for(lambda: worker.metric("hoplens_worker_repeated_messages_total", "route") >= repeats, "repeats")
    assert worker.metric("hoplens_worker_rows_in_total", "route") == 12_000
    assert_same_rows(stack, expected, worker)


def test_worker_starts_on_a_long_backlog_and_rebuilds_an_emptied_database(stack):
    taps = {tap: reports(tap, 60_000, steps=600, seconds=7200) for tap in ("cluster", "edge")}
    for tap, sent in taps.items():
        publish(stack, tap, sent)
    expected = straight_run(Site(), *taps.values())
    worker = start_worker(stack)
    wait_for(lambda: worker.metric("hoplens_worker_checkpoints_total"), "a checkpoint")
    worker.stop(signal.SIGKILL)
    worker = start_worker(stack)
    assert_same_rows(stack, expected, worker)
    worker.stop()
    stack.empty_tables()
    assert_same_rows(stack, expected, start_worker(stack))
    assert not stack.messages(topics.DEAD_LETTERS)
