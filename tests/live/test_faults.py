"""Each fault, against the real broker, must leave the rows of a straight run."""

import contextlib
import random
import signal
import time
from typing import NamedTuple

import pytest

from hoplens import demo
from hoplens.lab.broker import Broker
from hoplens.simulator import Scenario, simulate
from hoplens_collectors.merge import merge
from hoplens_collectors.packets.collector import collect_frames
from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas import topics
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site, load_site
from tests.live.checks import assert_same_rows, feeding, publish
from tests.support import needs
from tests.support.stack import Stack, wait_for
from tests.support.traffic import apart, in_steps, reports, straight_run

STEPS = 60


class Work(NamedTuple):
    site_text: str
    recordings: list
    expected: dict


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A simulated cluster with its telemetry, and the real recording that ships, each tap a source."""

    def taps(paths, site):
        return {t: in_steps(collect_frames(t, read_capture(str(p)), site), STEPS) for t, p in paths.items()}

    scenario = Scenario(duration_s=240, sessions_per_minute=30)
    cluster = simulate(tmp_path_factory.mktemp("cluster"), scenario)
    site = load_site(cluster.config)
    telemetry = in_steps(merge(read_telemetry([str(cluster.telemetry)], site)), STEPS)
    recordings = [{"hosts": telemetry} | taps(cluster.taps, site), taps(demo.TAPS, load_site(demo.SITE_FILE))]
    expected = apart(site, *recordings)
    assert {"gpu_samples", "sessions", "storage_ops"} <= {record.name for record in expected}
    assert expected[REQUESTS]["gpu_utilization"].drop_null()
    return Work(cluster.config.read_text(), recordings, expected)


def start_worker(stack, site_text, **settings):
    # The wait for a silent source is long, so that a starved machine cannot make a tap seem silent.
    return stack.run("worker", "--config", stack.site(site_text, idle_s=600, **settings))


def wait_for_rows(worker):
    wait_for(lambda: worker.metric("hoplens_worker_rows_stored_total", '"requests"'), "it to store requests")


def trickle(feed, count, seconds):
    for _ in range(count):
        feed(1)
        time.sleep(seconds / count)


def test_worker_killed_at_random_points(stack, work):
    rng = random.Random(3)
    with feeding(stack, *work.recordings) as feed:
        for _ in range(4):
            worker = start_worker(
                stack, work.site_text, checkpoint_s=rng.choice([0.2, 1, 60]), takeover_s=2.5
            )
            feed(4)
            wait_for(lambda w=worker: w.metric("hoplens_worker_rows_in_total"), "the worker to read")
            trickle(feed, 8, rng.uniform(0.1, 3))
            worker.stop(signal.SIGKILL)
    assert_same_rows(stack, work.expected, start_worker(stack, work.site_text))
    assert stack.count("gaps") == 0


def test_workers_join_leave_die_and_freeze(stack, work):
    def share(*workers):
        def held():
            counts = [worker.metric("hoplens_worker_partitions") for worker in workers]
            return all(counts) and sum(counts) == everything

        wait_for(held, "the partitions to be shared")

    first = start_worker(stack, work.site_text).healthy()
    everything = first.metric("hoplens_worker_partitions")
    with feeding(stack, *work.recordings) as feed:
        second, third = start_worker(stack, work.site_text), start_worker(stack, work.site_text)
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
        before = third.metric("hoplens_worker_rows_in_total", "route")
        feed(10)
        wait_for(lambda: third.metric("hoplens_worker_rows_in_total", "route") > before, "its routers")
        first.send(signal.SIGCONT)
        trickle(feed, 10, 2)
        share(first, third)
        third.stop(signal.SIGKILL)
    assert_same_rows(stack, work.expected, first)


def test_broker_restarts(stack, work):
    worker, other = start_worker(stack, work.site_text), start_worker(stack, work.site_text)
    with feeding(stack, *work.recordings) as feed:
        trickle(feed, 20, 2)
        wait_for(lambda: stack.count("requests") and other.healthy() and worker.healthy(), "both to work")
        feed(5)
        stack.broker.stop(signal.SIGKILL)
        feed(10)
        wait_for(lambda: "Kafka" in worker.get("/healthz")[1], "the worker to miss Kafka")
        stack.broker.start()
    assert_same_rows(stack, work.expected, worker, other)
    worker.healthy()
    other.healthy()


@pytest.fixture
def three_brokers(tmp_path, monkeypatch):
    """A stack of its own, and the two brokers in it that are not the controller."""
    needs.program("java")
    needs.program("mvn")
    monkeypatch.setenv("HOPLENS_SPOOL_DIR", str(tmp_path / "spool"))
    settings = {"offsets.topic.replication.factor": "3"}
    settings |= {"broker.heartbeat.interval.ms": "500", "broker.session.timeout.ms": "4000"}
    first, others = Broker(tmp_path, overrides=settings), []
    with contextlib.ExitStack() as started:
        for node in "23":
            (tmp_path / node).mkdir()
            others.append(Broker(tmp_path / node, joins=first, overrides=settings | {"node.id": node}))
            others[-1].start()
            started.callback(others[-1].stop, signal.SIGKILL)
        stack = started.enter_context(contextlib.closing(Stack(tmp_path, first)))
        wait_for(lambda: len(stack.admin().list_topics(timeout=30).brokers) == 3, "three brokers")
        yield stack, others
        print(*(command.output for command in stack.commands))


def test_leaders_move_as_brokers_die_and_stop(three_brokers, work):
    stack, (second, third) = three_brokers

    def partitions():
        found = stack.admin().list_topics(timeout=30).topics
        return [partition for topic in found.values() for partition in topic.partitions.values()]

    def feed_and_route():
        before = worker.metric("hoplens_worker_rows_in_total", "route")
        trickle(feed, 10, 1)
        wait_for(lambda: worker.metric("hoplens_worker_rows_in_total", "route") > before, "the router")

    worker = start_worker(stack, work.site_text).healthy()
    with feeding(stack, *work.recordings) as feed:
        feed_and_route()
        assert {(p.leader, len(p.replicas)) for p in partitions()} == {(1, 3), (2, 3), (3, 3)}
        second.stop(signal.SIGKILL)
        feed_and_route()
        second.start()
        wait_for(lambda: all(len(p.isrs) == 3 for p in partitions()), "the copies to catch up")
        third.send(signal.SIGTERM)
        feed_and_route()
    assert_same_rows(stack, work.expected, worker)
    assert stack.count("gaps") == 0
    worker.healthy()


def test_clickhouse_is_away_for_longer_than_a_takeover(stack, work):
    worker = start_worker(stack, work.site_text)
    with feeding(stack, *work.recordings) as feed:
        trickle(feed, 20, 2)
        wait_for_rows(worker)
        feed(5)
        stack.database.stop(signal.SIGKILL)
        trickle(feed, 25, 8)
        wait_for(lambda: "ClickHouse" in worker.get("/healthz")[1], "the worker to miss ClickHouse")
        stack.database.start()
        stack.database.wait_ready()
    assert_same_rows(stack, work.expected, worker)
    assert worker.metric("hoplens_worker_store_retries_total") > 0
    tables = "SELECT engine_full FROM system.tables WHERE database = 'hoplens' AND engine LIKE '%MergeTree'"
    assert {"fsync_after_insert = 1" in row["engine_full"] for row in stack.store.rows(tables)} == {True}
    worker.healthy()


def test_collector_resends(stack, work):
    worker = start_worker(stack, work.site_text)
    with feeding(stack, *work.recordings) as feed:
        feed(30)
        wait_for_rows(worker)
        sent = [message.value() for message in stack.messages("hoplens.packets")]
        stack.produce("hoplens.packets", *reversed(sent))
    assert_same_rows(stack, work.expected, worker)
    # One tap's whole run again, with no other tap to match it, would spoil its requests.
    publish(stack, "edge", work.recordings[1]["edge"], recording="1")
    repeats = len(sent) + sum(m.key() == b"edge@1" for m in stack.messages("hoplens.packets")) // 2
    wait_for(lambda: worker.metric("hoplens_worker_repeated_messages_total", "route") >= repeats, "repeats")
    sources = [reports for sources in work.recordings for reports in sources.values()]
    rows = sum(len(batch.table) for source in sources for report in source for batch in report.batches)
    assert worker.metric("hoplens_worker_rows_in_total", "route") == rows
    assert_same_rows(stack, work.expected, worker)


def test_worker_starts_on_a_long_backlog_and_rebuilds_an_emptied_database(stack):
    taps = {tap: reports(tap, 10_000, steps=80, seconds=1200) for tap in ("cluster", "edge")}
    for tap, sent in taps.items():
        publish(stack, tap, sent)
    expected = straight_run(Site(), *taps.values())
    worker = start_worker(stack, "", step_mb=1)
    wait_for(lambda: worker.metric("hoplens_worker_checkpoints_total"), "a checkpoint")
    worker.stop(signal.SIGKILL)
    worker = start_worker(stack, "", step_mb=1)
    assert_same_rows(stack, expected, worker)
    worker.stop()
    stack.empty_tables()
    assert_same_rows(stack, expected, start_worker(stack, "", step_mb=1))
    assert not stack.messages(topics.DEAD_LETTERS)
