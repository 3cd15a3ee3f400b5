"""Each named query's answer on a known fault: the demo's, or one built here on a day of its own."""

import itertools

import pyarrow as pa
import pytest

from hoplens.demo import scenario
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.errors import InputError
from hoplens_sql.answers import ask
from hoplens_sql.library import all_queries
from hoplens_sql.store import Store
from tests.support.story import put

IDS, DAYS = itertools.count(1), itertools.count(1)


@pytest.fixture(scope="module")
def demo(demo_db):
    with Store(demo_db) as store:
        yield store


class Case:
    def __init__(self, store):
        self.store, self.day = store, f"2020-01-{next(DAYS):02d}"
        self.start_ns = pa.scalar(f"{self.day}T00:00Z").cast(pa.timestamp("ns", "UTC")).value

    def at(self, second):
        return self.start_ns + round(second * SECOND)

    def put(self, view, rows):
        put(self.store, view, rows, self.start_ns)

    def request(self, second, node="a", decode_ms=1000, **values):
        hops = {"client_network_ms": 10, "upload_ms": 0, "switch_ms": 0, "cluster_ms": 90}
        hops |= {name: values.pop(name) for name in (*hops, "gateway_ms") if name in values}
        wait = sum(hops.values())
        duration = wait - hops["client_network_ms"] + decode_ms
        return second, hops | {
            "id": next(IDS),
            "service": "s",
            "node": node,
            "kind": "stream",
            "ending": "complete",
            "client_id": "c",
            "taps": ["edge", "cluster"],
            "wait_ms": wait,
            "ttft_ms": wait,
            "duration_ms": duration,
            "end": self.at(second) + duration * MILLISECOND,
        } | values

    def ask(self, name, *columns, **values):
        span = {"since": f"{self.day}T00:00", "until": f"{self.day}T01:00"}
        return [tuple(row[column] for column in columns) for row in ask(self.store, name, span | values).rows]


@pytest.fixture
def case(demo):
    return Case(demo)


def engine(node, seconds=range(5, 60, 5), **values):
    return [(second, {"node": node, "interval_s": 5} | values) for second in seconds]


def during(first_s, last_s):
    start = scenario().start
    return {
        name: start.replace(minute=s // 60, second=s % 60)
        for name, s in (("since", first_s), ("until", last_s))
    }


@pytest.mark.parametrize("name", all_queries())
def test_query_runs_as_it_stands_and_its_defaults_find_the_old_capture(demo, name):
    query, answer = all_queries()[name], ask(demo, name)
    assert query.sql() == query.text
    assert answer.since < scenario().start < answer.until
    if name != "recent_changes":
        assert answer.note == (None if answer.rows else query.empty)


def test_ttft_gap_finds_the_gateway_and_the_front_end(case):
    case.put("requests", [case.request(1, gateway_ms=400), case.request(1, "b", cluster_ms=290)])
    case.put("engine_samples", engine("a", ttft_ms=90) + engine("b", ttft_ms=90))
    assert case.ask("ttft_gap", "node", "gap_ms", "front_end_ms", "mostly") == [
        ("a", 410, 0, "gateway"),
        ("b", 210, 200, "front_end"),
    ]


def test_slow_request_is_split_as_the_engine_was(case):
    quick = case.request(2, "b")
    case.put("requests", [case.request(1, cluster_ms=2000, decode_ms=700), quick])
    case.put("engine_samples", engine("a", queue_ms=300, prefill_ms=100))
    parts = "queue_estimate_ms", "prefill_estimate_ms", "decode_ms"
    assert case.ask("slow_request", *parts, top=1) == [(1500, 500, 700)]
    assert case.ask("slow_request", *parts, id=str(quick[1]["id"])) == [(None, None, 1000)]


def test_network_or_server_names_what_the_slow_ones_lose(case):
    faults = {"a": {"switch_ms": 900}, "b": {"cluster_ms": 590}, "c": {}}
    case.put(
        "requests",
        [
            case.request(n, node, **(fault if n < 4 else {}))
            for node, fault in faults.items()
            for n in range(40)
        ],
    )
    assert case.ask("network_or_server", "node", "usual", "slow", "extra_network_ms") == [
        ("a", "server", "network", 900),
        ("b", "server", "server", 0),
        ("c", "server", "none are slow", 0),
    ]


def test_gateway_cost_grows_with_the_prompt(case):
    case.put(
        "requests",
        [
            case.request(1, gateway_ms=2, request_bytes=1500),
            case.request(2, gateway_ms=250, upload_ms=50, request_bytes=300_000),
            case.request(3),
        ],
    )
    assert case.ask("gateway_cost", "from_bytes", "gateway_p50_ms", "share_of_wait") == [
        (1024, 2, 0.02),
        (262_144, 250, 0.75),
    ]


def test_front_end_saturation_is_told_from_a_queue_and_from_no_metrics(case):
    case.put("requests", [case.request(n, node, cluster_ms=900) for node in "abc" for n in range(9)])
    case.put("engine_samples", engine("a", ttft_ms=80, queue_ms=1) + engine("b", ttft_ms=895, queue_ms=800))
    assert case.ask("front_end_saturation", "node", "front_end_ms", "verdict") == [
        ("a", 820, "front end"),
        ("b", 5, "engine queue"),
        ("c", None, "unknown"),
    ]


def test_stalled_replicas_are_found_by_either_sign_and_an_idle_one_is_not(case):
    starved = {"wait_ms": None, "ttft_ms": None, "outcome": "timeout"}
    probes = [case.request(n, node, kind="probe", ttft_ms=None) for node in "ab" for n in range(0, 60, 10)]
    case.put(
        "requests", [*probes, *(case.request(n, "b", **starved) for n in (21, 25)), case.request(21, "busy")]
    )
    case.put(
        "engine_samples",
        engine("a", running=4, output_tokens=0)
        + engine("idle", running=0, output_tokens=0)
        + engine("busy", running=4, output_tokens=50),
    )
    found = case.ask("stalled_replicas", "node", "since", "until", "starved_requests", "probes_passed")
    assert [(node, until - since, *rest) for node, since, until, *rest in found] == [
        ("a", 60, 0, 6),
        ("b", 20, 2, 2),
    ]


def test_one_stalled_replica_is_found_among_its_nodes_healthy_ones(case):
    hung = {"node": "a", "replica": "a:1", "outcome": "timeout"}
    well = {"node": "a", "replica": "a:2", "outcome": "ok", "wait_ms": 50}
    case.put("attempts", [(n, (hung if n % 2 else well) | {"id": n}) for n in range(8)])
    assert case.ask("stalled_replicas", "replicas", "starved_requests") == [(["a:1"], 4)]


def test_stream_freezers_names_the_prompt_that_overlapped(case):
    frozen = {"decode_ms": 9000, "inter_chunk_mean_ms": 20, "inter_chunk_max_ms": 1900}
    big = {"cluster_ms": 2000, "request_bytes": 400_000}
    case.put(
        "requests",
        [
            *(case.request(1, client_id=f"victim{n}", **frozen) for n in range(3)),
            case.request(4, client_id="culprit", **big),
            case.request(30, client_id="later", **big),
            case.request(4, "b", client_id="elsewhere", **big),
        ],
    )
    assert case.ask("stream_freezers", "client_id", "frozen_streams", "longest_gap_ms") == [
        ("culprit", 3, 1900)
    ]


def test_kv_cache_pressure_counts_preemptions(case):
    case.put(
        "engine_samples",
        engine("a", kv_cache_usage=0.3, preemptions=0) + engine("b", kv_cache_usage=0.99, preemptions=2),
    )
    assert case.ask("kv_cache_pressure", "node", "preempted", "verdict") == [
        ("b", 22, "preempting"),
        ("a", 0, "has room"),
    ]


def test_kv_offload_hurts_only_where_reads_are_slower_than_prefill(case):
    sizes = {1024: 50, 65_536: 2000}
    recomputed = [
        case.request(n, request_bytes=size, cluster_ms=ms, storage_bytes=0)
        for size, ms in sizes.items()
        for n in range(10)
    ]
    read = [
        case.request(n, request_bytes=size, ttft_ms=400, storage_ms=300, storage_bytes=9)
        for size in sizes
        for n in range(10)
    ]
    case.put("requests", recomputed + read)
    assert case.ask("kv_offload", "from_bytes", "verdict") == [
        (1024, "slower with reads"),
        (65_536, "faster with reads"),
    ]


def test_kv_transport_finds_the_pair_that_fell_back(case):
    case.put("requests", [case.request(1, node, server_ip=f"10.0.0.{n}") for n, node in enumerate("abc")])
    case.put(
        "rnic_samples",
        [
            (5, {"node": node, "port": 1, "rx_bytes": size, "tx_bytes": 0})
            for node, size in (("a", 0), ("c", 10**9))
        ],
    )
    flow = {"transport": "tcp", "client_ip": "10.0.0.0", "server_ip": "10.0.0.1", "payload_bytes": 10**9}
    case.put(
        "connections",
        [
            (2, flow | {"tap": "one"}),
            (2, flow | {"tap": "two"}),
            (2, flow | {"client_ip": "192.0.2.1", "server_ip": "10.0.0.2"}),
        ],
    )
    assert case.ask("kv_transport", "node", "tcp_with_nodes_bytes", "verdict") == [
        ("a", 10**9, "tcp"),
        ("b", 10**9, "tcp"),
        ("c", None, "rdma, and no tcp seen"),
    ]


def test_ttft_by_load_shows_the_queue_at_the_knee(case):
    calm = [case.request(n, engine_waiting=0) for n in range(20)]
    case.put(
        "requests", calm + [case.request(30 + n / 8, cluster_ms=990, engine_waiting=12) for n in range(80)]
    )
    assert case.ask("ttft_by_load", "from_requests_per_s", "ttft_p50_ms", "engine_queue") == [
        (1, 100, 0),
        (8, 1000, 12),
    ]


def test_replica_bursts_ignores_a_burst_that_was_spread(case):
    case.put(
        "requests",
        [case.request(0.5, "abc"[n % 3]) for n in range(60)] + [case.request(10.5, "b") for _ in range(20)],
    )
    assert case.ask("replica_bursts", "busiest_node", "its_requests", "replicas") == [("b", 20, 3)]


def test_gpu_faults_names_the_gpus_and_their_jobs(demo):
    found = [
        (r["node"], r["xids"], r["throttled_by"], r["jobs_on_node"]) for r in ask(demo, "gpu_faults").rows
    ]
    assert found == [("sim-media", [79], [], ["1004"]), ("sim-gpu-2", [], ["hardware_thermal"], ["1002"])]


def test_abandoned_requests_are_told_from_those_that_the_engine_dropped(case):
    case.put(
        "requests",
        [case.request(n, node, decode_ms=910, outcome="client_left") for node in "abc" for n in range(60)],
    )
    case.put("engine_samples", engine("a", running=6) + engine("b", running=1))
    assert case.ask("abandoned_requests", "node", "orphans", "verdict") == [
        ("a", 5, "likely"),
        ("b", 0, "no sign"),
        ("c", None, "unknown"),
    ]


def test_slow_starts_tells_network_reads_from_local_ones(case):
    case.put("jobs", [(0, {"node": node, "id": node}) for node in "abcd"])
    case.put("requests", [case.request(100, node) for node in "abcd"])
    reading = {"seconds": range(5, 85, 5), "read_bytes_per_s": 2e8}
    case.put("storage_samples", engine("a", kind="nfs", **reading) + engine("b", kind="nvme", **reading))
    case.put(
        "storage_ops", [(1, {"node": "d", "operation": "read", "bytes": 7 * 10**9, "latency_ms": 69_500})]
    )
    assert case.ask("slow_starts", "node", "startup_s", "network_bytes", "share_reading", "verdict") == [
        ("a", 100, 16 * 10**9, 0.8, "network reads"),
        ("b", 100, None, 0, "something else"),
        ("c", 100, None, 0, "unknown"),
        ("d", 100, 7 * 10**9, 0.7, "network reads"),
    ]


def test_slow_start_of_a_pod_is_not_hidden_by_its_neighbours_answers(case):
    case.put("jobs", [(0, {"node": "a", "id": "llm/new"})])
    case.put("endpoints", [(0, {"name": "llm/new", "role": "engine"})])
    case.put("requests", [case.request(1, replica="llm/old"), case.request(100, replica="llm/new")])
    assert case.ask("slow_starts", "job", "startup_s") == [("llm/new", 100)]


def test_workload_mix_finds_every_simulated_type_and_counts_each_request_once(demo):
    rows = ask(demo, "workload_mix", during(0, 900)).rows
    assert {row["workload"] for row in rows} >= set(scenario().mix)
    (all_,) = demo.rows(
        "SELECT count() AS n FROM requests WHERE service LIKE 'sim-%' AND kind != 'probe' "
        "AND toDate(start) = {day:Date}",
        {"day": scenario().start.date()},
    )
    assert sum(row["requests"] for row in rows) == all_["n"]


def test_hop_breakdown_blames_storage_only_while_it_is_slow(demo):
    def storage_p95(*span):
        rows = ask(demo, "hop_breakdown", during(*span) | {"node": "sim-gpu-1"}).rows
        streams = {row["hop"]: row for row in rows if row["kind"] == "stream"}
        assert sum(row["share_of_wait"] for row in streams.values()) == pytest.approx(1, abs=0.01)
        return streams["storage"]["p95_ms"]

    assert storage_p95(0, 290) < 300 < storage_p95(300, 360)


def test_recent_incidents_gives_those_open_in_the_range(demo):
    rows = ask(demo, "recent_incidents", during(330, 340) | {"node": "sim-gpu-1"}).rows
    assert [row["cause"] for row in rows] == ["slow_storage"]


def test_rows_are_bounded(demo):
    whole, cut = ask(demo, "hop_breakdown"), ask(demo, "hop_breakdown", max_rows=3)
    assert (whole.truncated, cut.truncated, cut.rows) == (False, True, whole.rows[:3])


def test_empty_answer_says_why(demo):
    def note(name, **values):
        answer = ask(demo, name, values)
        assert answer.rows == []
        return answer.note

    assert note("hop_breakdown", until="2001-01-01").startswith(
        "The range holds no requests. There are some from"
    )
    assert "of the node 'gpu-9'. It has some of '" in note("gateway_cost", node="gpu-9")
    assert note("ttft_gap", node="gpu-1").startswith("The range holds no engine_samples of the node")
    assert note("stalled_replicas", node="sim-gpu-1") == "No replica stalled."


@pytest.mark.parametrize(
    "name", ["x' OR 1=1 --", "a\\", "{id:String} %s $1", "a\n    1 AS _top,", "é FORMAT CSV;", "/* LIMIT 0"]
)
def test_name_that_looks_like_sql_stays_text(case, name):
    case.put("requests", [case.request(1, name), case.request(1)])
    assert case.ask("slow_request", "node", node=name) == [(name,)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"top": "1; DROP TABLE x"}, "top: expected a whole number above 0"),
        ({"top": 0}, "top: expected a whole number above 0"),
        ({"id": 2**64}, "id: expected a whole number from 0"),
        ({"since": "yesterday"}, "since: expected a time"),
        ({"since": "2026-02-01", "until": "2026-01-01"}, "the range ends before it begins"),
        ({"nodes": "a"}, "slow_request has no parameter 'nodes'; it takes until, since"),
    ],
)
def test_bad_parameter_is_named(demo, values, message):
    with pytest.raises(InputError, match=message):
        ask(demo, "slow_request", values)
