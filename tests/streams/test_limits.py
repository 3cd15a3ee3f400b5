"""Each limit on state is passed at its real value, under a cap on memory and CPU time."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from prometheus_client import REGISTRY

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.engines import JOBS
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_streams import pairing
from hoplens_streams.enrich import history, jobs, storage_time, timeline
from hoplens_streams.hashing import mix
from hoplens_streams.pipeline import Pipeline
from hoplens_streams.sessions.stage import ROUND, SessionStage
from hoplens_streams.values import MAX_LABEL_BYTES
from hoplens_streams.worker import timelines
from tests.streams.worker.chain import NOW_NS, Chain
from tests.support import capped
from tests.support.rows import T0, batches, exchange, read
from tests.support.turns import EPOCH, requests, session_table


def names(numbers):
    return pa.array(numbers).cast(pa.string())


def router_events(event):
    return REGISTRY.get_sample_value("hoplens_worker_events_total", {"stage": "route", "event": event})


def flows_that_one_tap_sees():
    counters, step, given = Counter(), 300_000, 0
    record = Record("copies", "", tuple(f for f in EXCHANGES.fields if f.name in ("time", "start", "tap")))
    copies = pairing.Pairing(record, 3600 * SECOND, 3600 * SECOND, counters)
    for first in range(0, 5 * step, step):
        numbers = np.arange(first, first + step)
        rows = record.from_columns(
            {"time": T0 + numbers, "start": T0 + numbers, "tap": pa.repeat("edge", step)}
        )
        copies.add(rows, numbers.astype(np.uint64), np.zeros(step, bool))
        given += int((~copies.take(T0 + first + step).both).sum())
        assert len(copies.save()["unpaired"]) <= pairing.MAX_WAITING
        assert len(copies.save()["seen"]) <= pairing.MAX_REMEMBERED
    assert given == counters["unpaired_for_room"] == 5 * step - pairing.MAX_WAITING
    assert counters["forgotten_early"] == 5 * step + given - len(copies.save()["seen"])


def arrivals_at_many_nodes():
    counters, step = Counter(), 900_000
    kept = history.History(("start", "time"), counters)
    for first in range(0, 5 * step, step):
        numbers = np.arange(first, first + step)
        kept.add((numbers % 100_000).astype(np.uint64), {"start": numbers, "time": numbers})
        kept.forget(0)
        assert len(kept) <= history.MAX_ROWS
    assert len(kept) + counters["history_dropped"] == 5 * step > len(kept)


def nodes_and_their_samples():
    counters, count = Counter(), timeline.MAX_DEVICES + 1000
    states = timeline.Timeline(["mean"], 3600 * SECOND, counters)
    nodes = mix(np.arange(count))
    for second in range(2):
        states.add(nodes, nodes, np.full(count, T0 + second * SECOND), np.ones((count, 1)))
    assert counters.pop("samples_evicted") == 2 * count - timeline.MAX_WAITING
    # Filling this one at its real value would take ten seconds.
    timeline.MAX_STATES = count - 500
    states.advance(T0 + 1, 3600 * SECOND)
    kept = states.save()
    assert (len(kept["current"]), len(kept["states"])) == (timeline.MAX_DEVICES, timeline.MAX_STATES)
    assert counters["samples_evicted"] == 1000 + 500


def running_jobs():
    counters, count = Counter(), jobs.MAX_ROWS + 5000
    running, times = jobs.RunningJobs(Site(), counters), T0 + np.arange(count)
    columns = {name: pa.repeat("a", count) for name in ("node", "scheduler", "state")}
    columns |= {"id": names(np.arange(count)), "start": times, "last_seen": times, "time": times}
    running.feed(Batch(JOBS, JOBS.from_columns(columns)))
    (stored,) = running.advance(T0 + SECOND)
    assert (len(stored.table), counters["jobs_evicted"]) == (count, 5000)
    assert len(running.save()["rows"]) == jobs.MAX_ROWS


def clients_and_their_sessions():
    stage, most = SessionStage(Site()), Site().workloads.max_clients
    numbers = np.arange(most + 3 * ROUND)
    stage.feed(Batch(REQUESTS, requests(numbers / 1000, 0.0, client=numbers.astype(str))))
    states = Counter(session_table(stage.advance(EPOCH + 100 * SECOND))["state"].to_pylist())
    assert states["evicted"] == stage.counters["sessions_evicted"] > 2 * ROUND
    assert states.total() == len(numbers)
    assert len(stage.save()["clients"]) < most + ROUND


def taps_with_storage_traffic():
    count = storage_time.MAX_TAPS + 10
    reads = [read(f"tap-{n}", n, 1, seq=n, role="storage") for n in range(count)]
    pipeline = Pipeline(Site())
    stored = pipeline.step(batches([exchange("edge", 0)], reads), END)
    assert {batch.record.name: len(batch.table) for batch in stored}["storage_ops"] == count
    assert pipeline.counters["storage_taps_ignored"] == 10


def sources():
    chain = Chain(Site(), partitions=1)
    for number in range(timelines.MAX_SOURCES + 500):
        chain.append(topics.WATERMARKS, wire.encode(wire.Message(f"host/{number}", 0, NOW_NS)))
    chain.run()
    assert router_events("source_forgotten") == 500
    assert len(chain.timelines.save()["sources"]) == timelines.MAX_SOURCES


def clocks_that_all_differ():
    chain = Chain(Site(), partitions=1)
    for day in range(timelines.MAX_TIMELINES + 20):
        chain.append(
            topics.WATERMARKS, wire.encode(wire.Message(f"host/{day}", 0, (day + 1) * 86_400 * SECOND))
        )
    chain.step()
    assert (len(chain.timelines.open), router_events("too_many_timelines")) == (
        timelines.MAX_TIMELINES,
        20,
    )


def tap_names():
    chain = Chain(Site(), partitions=1)
    for number in range(100):
        labels = {"taps": json.dumps([f"{number:04}-{tap:0120}" for tap in range(200)])}
        chain.append(
            topics.WATERMARKS, wire.encode(wire.Message(f"p/{number}", 0, NOW_NS - MILLISECOND, None, labels))
        )
    chain.run()
    assert router_events("too_many_taps") == 99
    assert (
        0
        < max(len(m.value) for at, log in chain.logs.items() if at.topic.endswith("match") for m in log)
        < 2 * timelines.MAX_TAP_CHARACTERS
    )


def label_values():
    chain = Chain(Site(), partitions=1)
    for number, size in enumerate((MAX_LABEL_BYTES, MAX_LABEL_BYTES + 1, 900_000)):
        rows = EXCHANGES.from_rows([exchange("edge", number, seq=number, route="/" * size)])
        chain.append(
            EXCHANGES.topic, wire.encode(wire.Message(f"p/{number}", 0, END, Batch(EXCHANGES, rows)))
        )
    chain.run(65)
    assert [letter["reason"] for letter in chain.dead_letters] == [
        b"exchanges.route: a value has over 4096 bytes"
    ] * 2
    assert len(chain.rows[REQUESTS]) == 1


def in_the_router():
    for flood in (sources, clocks_that_all_differ, tap_names, label_values):
        flood()


def in_enrich():
    for flood in (arrivals_at_many_nodes, nodes_and_their_samples, running_jobs, taps_with_storage_traffic):
        flood()


@pytest.mark.parametrize(
    "flood", [flows_that_one_tap_sees, in_enrich, clients_and_their_sessions, in_the_router]
)
def test_state_stops_at_its_limit_and_the_rest_is_counted(flood):
    capped.call(flood, memory_mb=1500)
