import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_schemas.records.late import LATE_RECORDS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_streams.columns import integers
from hoplens_streams.sessions.stage import ROUND, SessionStage
from hoplens_streams.worker import snapshot
from tests.support.turns import EPOCH, address, requests, session_table, sessions, site


def step(stage, table, watermark_s):
    stage.feed(Batch(REQUESTS, table))
    return session_table(stage.advance(EPOCH + int(watermark_s * SECOND)))


def test_session_keeps_its_totals_across_connections_and_nodes():
    turns = requests(
        [0, 62, 184],
        request_bytes=[1000, 2000, 6000],
        response_bytes=[500, 1500, 1000],
        client_port=[1, 2, 3],
        node=["gpu-1", "gpu-2", "gpu-1"],
        storage_bytes=[None, 7, 9],
        storage_ms=[None, 3.0, 4.5],
        wait_ms=[100.0, None, 300.0],
    )
    (row,) = sessions(turns, time_zone="Asia/Kolkata", working_hours=[8, 19])
    expected = {
        "requests": 3,
        "ingress_bytes": 9000,
        "egress_bytes": 3000,
        "ingress_ratio": 3,
        "duration_s": 186,
        "think_mean_s": 90,
        "concurrency": 1,
        "growing_share": 1,
        "streamed_share": 1,
        "period_s": None,
        "storage_bytes": 16,
        "storage_ms": 7.5,
        "mean_wait_ms": 200,
        "state": "closed",
        # The first request is at 20:26 UTC.
        "start_hour": 1,
        "active_hours": 1,
        "off_hours_share": 1,
    }
    assert {name: row[name] for name in expected} == expected
    assert 55 < row["think_median_s"] < 125


def test_what_was_never_seen_is_null():
    (row,) = sessions(requests([0], response_bytes=0, wait_ms=[None], kind="unknown"))
    unknown = ("ingress_ratio", "think_mean_s", "storage_bytes", "streamed_share", "off_hours_share")
    assert [row[name] for name in unknown] == [None] * len(unknown)


@pytest.mark.parametrize(("idle_minutes", "counts"), [(30, [2, 1]), (31, [3]), (5, [1, 1, 1])])
def test_idle_time_ends_a_session(idle_minutes, counts):
    rows = sessions(requests([0, 1801, 3604]), idle_minutes=idle_minutes)
    assert [row["requests"] for row in rows] == counts
    assert len({row["id"] for row in rows}) == len(counts)


def test_long_request_that_began_in_time_stays_in_the_session():
    assert [row["requests"] for row in sessions(requests([0, 1790], duration_s=[2, 300]))] == [2]


def test_each_service_has_its_own_session_and_probes_have_none():
    turns = requests([0, 5, 9, 12], service=["a", "b", "a", "c"], kind=["stream", "unary", "stream", "probe"])
    assert [(row["service"], row["requests"]) for row in sessions(turns)] == [("a", 2), ("b", 1)]


def test_think_time_follows_starts_though_rows_come_by_their_end():
    turns = requests([0, 10, 12, 200], duration_s=[2, 100, 1, 2])
    (row,) = sessions(turns)
    assert row["concurrency"] == pytest.approx(105 / 104)
    assert row["think_p90_s"] == pytest.approx(90, rel=0.2)


def test_open_session_is_labelled_within_seconds_and_closed_after_its_idle_time():
    stage = SessionStage(site())
    turns = requests([0, 2.5, 5.2], request_bytes=[9000, 12_000, 20_000])
    (first,) = step(stage, turns[:1], 2.1).to_pylist()
    (second,) = step(stage, turns[1:], 7.3).to_pylist()
    assert not len(step(stage, turns[:0], 1800))
    (last,) = step(stage, turns[:0], 2500).to_pylist()
    assert [(r["state"], r["workload"]) for r in (first, second, last)] == [
        ("open", "unknown"),
        ("open", "A1"),
        ("closed", "A1"),
    ]
    assert len({(row["opened"], row["id"]) for row in (first, second, last)}) == 1
    assert first["revision"] < second["revision"] < last["revision"]


def test_busy_session_is_rewritten_every_ten_seconds_not_at_every_request():
    stage = SessionStage(site())
    turns = requests(np.arange(100) / 2, duration_s=0.2)
    written = [step(stage, turns[i : i + 1], i / 2 + 0.3) for i in range(100)] + [step(stage, turns[:0], 61)]
    counts = pa.concat_tables(written)["requests"].to_pylist()
    assert len(counts) < 15
    assert counts[-1] == 100


def test_late_request_is_counted_and_still_joins_its_session():
    stage = SessionStage(site())
    step(stage, requests([0]), 100)
    stage.feed(Batch(REQUESTS, requests([50])))
    batches = stage.advance(END)
    assert stage.counters["late"] == 1
    assert [len(b.table) for b in batches if b.record is LATE_RECORDS] == [1]
    assert session_table(batches)["requests"].to_pylist() == [2]


def timings(batches):
    return pa.concat_tables(b.table for b in batches if b.record is REQUEST_TIMINGS)


def test_request_goes_on_with_the_workload_that_its_session_had_by_then():
    stage = SessionStage(site())
    loop = requests([0, 2.5, 5.2, 8, 10.5, 9000], request_bytes=[9000, 12_000, 20_000, 31_000, 33_000, 500])
    stage.feed(Batch(REQUESTS, pa.concat_tables([loop, requests([9], kind="probe")])))
    workloads = timings(stage.advance(END))["workload"].to_pylist()
    assert workloads == ["unknown", "unknown", "A1", "A1", "unknown", "A1", "unknown"]


def random_requests(rng, count, clients):
    return requests(
        np.sort(rng.uniform(0, 20_000, count)),
        rng.lognormal(1, 2, count),
        rng.lognormal(8, 2, count),
        np.array([address(n) for n in rng.zipf(1.2, count) % clients]),
        kind=rng.choice(["stream", "unary", "unknown", "probe"], count),
        service=rng.choice(["a", "b"], count),
        route=rng.choice(["/v1/chat/completions", "/v1/embeddings"], count),
        jobs=pa.array([[f"job-{n}"] for n in rng.integers(0, 4, count)]),
    ).sort_by("time")


@pytest.mark.parametrize(("seed", "max_clients"), [(0, 50_000), (1, 50_000), (2, 40)])
def test_final_rows_do_not_depend_on_cuts_watermarks_or_restarts(seed, max_clients):
    rng = np.random.default_rng(seed)
    turns, settings = random_requests(rng, 3 * ROUND, 300), site(max_clients=max_clients, idle_minutes=10)
    whole = SessionStage(settings)
    whole.feed(Batch(REQUESTS, turns))
    at_once = whole.advance(END)
    expected = session_table(at_once).sort_by("id")

    stage, written, passed, floor = SessionStage(settings), [], [], 0
    times, cuts = integers(turns, "time"), np.sort(rng.integers(0, len(turns), 25))
    for begin, end in zip([0, *cuts], [*cuts, len(turns)], strict=True):
        stage.feed(Batch(REQUESTS, turns[begin:end].take(rng.permutation(end - begin))))
        state = snapshot.unpack(snapshot.pack({}, stage.save()))[1]
        stage = SessionStage(settings)
        stage.restore(state)
        watermark = END if end == len(turns) else int(times[end] - rng.integers(0, 300 * SECOND))
        passed += (batches := stage.advance(watermark))
        written.append(session_table(batches))
        assert (integers(written[-1], "time") >= floor).all()
        floor = max(floor, watermark)
    rows = pa.concat_tables(written)
    final = rows.filter(np.array(rows["state"]) != "open").sort_by("id")
    assert final.equals(expected)
    assert timings(passed).equals(timings(at_once))
    assert sorted(timings(passed)["id"].to_pylist()) == sorted(turns["id"].to_pylist())
    assert len(timings(passed)["workload"].unique()) > 2
    assert set(rows["id"].to_pylist()) == set(final["id"].to_pylist())
    assert sum(final["requests"].to_pylist()) == (np.array(turns["kind"]) != "probe").sum()
    assert ("evicted" in final["state"].to_pylist()) == (max_clients == 40)


def test_rows_do_not_depend_on_which_clients_share_a_partition():
    turns = random_requests(np.random.default_rng(3), 2000, 50)
    even = SessionStage(site()).keys(Batch(REQUESTS, turns)) % 2 == 0
    apart = sessions(turns.filter(even)) + sessions(turns.filter(~even))
    assert sorted(apart, key=lambda row: row["id"]) == sorted(sessions(turns), key=lambda row: row["id"])


def test_flood_of_clients_is_written_out_and_memory_stays_flat(monkeypatch):
    monkeypatch.setattr("hoplens_streams.hashing.MAX_DIGESTS", 1000)
    stage, written, held = SessionStage(site(max_clients=1000)), 0, []
    step(stage, requests([0], client="10.9.9.9"), 3)
    tracemalloc.start()
    for n in range(8):
        numbers = np.arange(n * ROUND, (n + 1) * ROUND)
        turns = requests(5 + numbers / 1000, 0.0, client=np.array([address(i) for i in numbers]))
        written += step(stage, turns, 5 + (n + 1) * ROUND / 1000)["state"].to_pylist().count("evicted")
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert written == stage.counters["sessions_evicted"] > 6 * ROUND
    assert written + len(session_table(stage.advance(END))) == 8 * ROUND + 1
    assert held[-1] < 1.1 * held[2]


def test_state_of_a_session_that_never_ends_does_not_grow():
    stage, sizes = SessionStage(site()), []
    for n in range(3):
        step(stage, requests(np.arange(n * 20_000, (n + 1) * 20_000) * 3.0), (n + 1) * 60_000)
        sizes.append(sum(table.nbytes for table in stage.save().values()))
    assert sizes[0] == sizes[2] < 2000
    assert session_table(stage.advance(END))["requests"].to_pylist() == [60_000]


def test_each_session_keeps_the_tags_of_its_largest_request_while_others_are_evicted_around_it():
    rng, stage, written = np.random.default_rng(4), SessionStage(site(max_clients=500)), []
    numbers, sizes = rng.zipf(1.1, 3 * ROUND) % 3000, rng.permutation(3 * ROUND) + 1
    tags = {
        "client": np.array([address(n) for n in numbers]),
        "route": np.array([f"/{n}/{size}" for n, size in zip(numbers, sizes, strict=True)]),
        "jobs": pa.array([[f"job-{n}" for n in range(size % 4)] for size in sizes]),
    }
    turns = requests(np.arange(3 * ROUND) / 100, 0.0, sizes, **tags)
    for first in range(0, len(turns), 1000):
        written += step(stage, turns[first : first + 1000], (first + 1000) / 100).to_pylist()
    written += session_table(stage.advance(END)).to_pylist()
    assert {row["state"] for row in written} == {"open", "evicted", "closed"}
    for row in written:
        number, size = map(int, row["route"].split("/")[1:])
        assert (row["client_id"], row["jobs"]) == (address(number), [f"job-{n}" for n in range(size % 4)])
        assert size >= row["ingress_bytes"] / row["requests"]
    (busiest,) = (row for row in written if (row["client_id"], row["state"]) == (address(1), "closed"))
    assert busiest["route"] == f"/1/{sizes[numbers == 1].max()}"
