"""The loop of `collect host`. No test here depends on how fast the machine is."""

import itertools
import os
import threading
import time

import pytest

from hoplens.cli import collect_host
from hoplens_collectors import http_client
from hoplens_collectors.gpu.xids import xid_event
from hoplens_collectors.publish.recording import read_recording
from hoplens_collectors.telemetry.daemon import HostCollector
from hoplens_collectors.telemetry.exporters import Endpoint
from hoplens_collectors.telemetry.runner import Runner
from hoplens_collectors.telemetry.sources import host_runners
from hoplens_schemas.clock import END
from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES
from hoplens_schemas.records.host import HOST_SAMPLES
from hoplens_schemas.site.telemetry import Scrape, Server, Telemetry
from tests.support import machines
from tests.support.telemetry import check, rows_of, serving


def collect(runners, count, interval_s=0.01, timeout_s=60):
    return rows_of(HostCollector("n", runners, interval_s, timeout_s).reports(threading.Event(), count))


def until(runners, done, timeout_s=60):
    """The rows up to the first report after which `done(rows)` holds."""
    reports = []
    for report in HostCollector("n", runners, 0.01, timeout_s).reports(threading.Event()):
        reports.append(report)
        if done(found := rows_of(reports)):
            return found
    raise AssertionError


def statuses(found, source):
    return [row["status"] for row in found["telemetry_sources"] if row["source"] == source]


def host():
    return [(HOST_SAMPLES, {"cpus": 1})]


def gpu(source, **values):
    return GPU_SAMPLES, {"uuid": "a", "mig_instance": "", "source": source} | values


def test_a_tree_that_lacks_everything_is_no_failure(tmp_path):
    runners = [
        runner for runner in host_runners(str(tmp_path), "n", "n", Telemetry()) if runner.name != "nvml"
    ]
    found = collect(runners, 2)
    assert list(found) == ["telemetry_sources"]
    assert [row["status"] for row in found["telemetry_sources"]] == ["absent"] * len(runners)


@pytest.mark.parametrize(("count", "rx_bytes"), [(1, None), (2, 0)])
def test_two_samples_make_one_interval_and_one_sample_gives_the_state(tmp_path, count, rx_bytes):
    machines.write(tmp_path, machines.rnic("mlx5_0", 7))
    [row] = collect(host_runners(str(tmp_path), "n", "n", Telemetry()), count)["rnic_samples"]
    check(row, node="n", state="active", rx_bytes=rx_bytes)


def test_a_source_that_fails_does_so_alone_and_recovers():
    calls = itertools.count()

    def flaky():
        return [gpu("nvml", power_watts=1 / next(calls))]

    found = until(
        [Runner("flaky", flaky), Runner("host", host)], lambda f: f["gpu_samples"] and f["host_samples"]
    )
    assert (statuses(found, "flaky"), statuses(found, "host")) == (["failed", "ok"], ["ok"])
    assert any("ZeroDivisionError" in (row["error"] or "") for row in found["telemetry_sources"])


def test_a_hung_file_and_a_hung_endpoint_time_out_while_the_rest_goes_on(tmp_path):
    machines.write(tmp_path, {"proc/self/other": "", "proc/meminfo": "MemTotal: 4 kB"})
    os.mkfifo(tmp_path / "proc/self/mountstats")
    release = threading.Event()

    def done(found):
        hung = all("timeout" in statuses(found, name) for name in ("nfs", "scrape:a"))
        return hung and len(found["host_samples"]) > 10

    with serving(lambda _: release.wait() and None) as url:
        settings = Telemetry(timeout_s=0.2, scrape={"a": Scrape(url=url)})
        found = until(host_runners(str(tmp_path), "n", "n", settings), done, 0.2)
        release.set()
    (tmp_path / "proc/self/mountstats").write_text("")
    assert statuses(found, "nfs") == ["timeout"]


def test_an_answer_after_the_timeout_is_dropped_except_for_its_events():
    calls = itertools.count()

    def slow():
        if next(calls):
            return []
        time.sleep(0.1)
        return [gpu("nvml"), (GPU_EVENTS, xid_event("a", 79, "nvml"))]

    found = until([Runner("slow", slow)], lambda found: found["gpu_events"], 0.05)
    assert (found["gpu_samples"], statuses(found, "slow")[0]) == ([], "timeout")


def test_a_source_slower_than_the_interval_still_gives_its_first_and_last_sample():
    def slow():
        time.sleep(0.2)
        return host()

    assert len(collect([Runner("slow", slow)], 2)["host_samples"]) == 2


def test_nvml_and_dcgm_make_one_row_and_one_event(monkeypatch):
    monkeypatch.setattr("hoplens_collectors.telemetry.daemon._TURN_S", 60)
    nvml = [gpu("nvml", power_watts=300.0, tensor_active=None), (GPU_EVENTS, xid_event("a", 31, "nvml"))]
    dcgm = [gpu("dcgm", power_watts=1.0, tensor_active=0.5), (GPU_EVENTS, xid_event("a", 31, "dcgm"))]
    answers = {"nvml": iter([nvml, []]), "dcgm": iter([dcgm[:1], dcgm[1:]])}
    found = collect([Runner(name, rows.__next__) for name, rows in answers.items()], 2)
    [row], [event] = found["gpu_samples"], found["gpu_events"]
    check(row, source="nvml", power_watts=300.0, tensor_active=0.5)
    check(event, xid=31, source="nvml")


def test_an_endpoint_with_its_own_interval_keeps_its_own_rows():
    runners = [Runner("nvml", lambda: [gpu("nvml")]), Runner("dcgm", lambda: [gpu("dcgm")], 30, apart=True)]
    assert sorted(row["source"] for row in collect(runners, 1)["gpu_samples"]) == ["dcgm", "nvml"]


def test_a_clock_that_is_set_back_breaks_no_watermark(monkeypatch):
    monkeypatch.setattr("hoplens_collectors.telemetry.daemon._TURN_S", 60)
    times = itertools.count(10**15, -(10**9))
    monkeypatch.setattr(time, "time_ns", lambda: next(times))
    assert len({row["time"] for row in collect([Runner("host", host)], 3)["host_samples"]}) == 3


def test_a_clock_that_is_set_far_back_is_followed_under_a_new_source(monkeypatch, tmp_path):
    hour, clock = 3600 * 10**9, itertools.count(10**18, 1000)
    errors = [hour]

    def put_right():
        errors.append(hour if len(errors) < 2 else 0)
        return host()

    monkeypatch.setattr("hoplens_collectors.telemetry.daemon._TURN_S", 60)
    monkeypatch.setattr(
        "hoplens_collectors.telemetry.sources.host_runners", lambda *_: [Runner("a", put_right)]
    )
    monkeypatch.setattr(time, "time_ns", lambda: next(clock) + errors[-1])
    collect_host.host(node="n", interval=0.01, count=4, out=tmp_path / "rows", listen="0")
    messages = list(read_recording(tmp_path / "rows"))
    samples = [m for m in messages if m.batch and m.batch.record is HOST_SAMPLES]
    assert [(m.batch.table["time"][0].value - 10**18) // hour for m in samples] == [1, 1, 0, 0]
    first, second = (samples[at].source for at in (0, 2))
    assert [m.source for m in samples] == [first, first, second, second]
    assert [m.source for m in messages if m.watermark_ns == END] == [first, second]
    assert first != second
    assert samples[2].sequence == 0


def test_a_long_interval_has_watermarks_between_its_samples(monkeypatch):
    monkeypatch.setattr("hoplens_collectors.telemetry.daemon._TURN_S", 60)
    monkeypatch.setattr("hoplens_collectors.telemetry.daemon._WATERMARK_EVERY_S", 0.01)
    reports = HostCollector("n", [Runner("host", host)], 600, 60).reports(threading.Event())
    first, *later = itertools.islice(reports, 3)
    assert [report.batches for report in later] == [[], []]
    assert first.watermark_ns < later[0].watermark_ns < later[1].watermark_ns


def test_the_timers_lateness_is_measured(monkeypatch, clock):
    monkeypatch.setattr("hoplens_collectors.telemetry.daemon._TURN_S", 60)
    stop = threading.Event()
    stop.wait = lambda seconds: clock(seconds + 0.003)
    rows = rows_of(HostCollector("n", [Runner("host", host)], 1, 60).reports(stop, 2))["host_samples"]
    assert [row["wakeup_latency_us"] for row in rows] == [None, pytest.approx(3000)]


def test_an_engine_is_scraped_with_its_port():
    with serving(lambda request: f'vllm:num_requests_waiting{{model_name="{request.path}"}} 3\n') as url:
        [row] = collect([Runner("a", Endpoint("a", Scrape(url=url), Telemetry(timeout_s=60)))], 1)[
            "engine_samples"
        ]
    check(row, model="/metrics", waiting=3.0, instance="a", port=int(url.rpartition(":")[2]))


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\n", "answered 302 Found"),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\nvllm:num_requests_waiting 1", "in mid-answer"),
        (b"SSH-2.0\r\n", "no valid HTTP answer"),
    ],
)
def test_a_redirect_or_a_broken_answer_is_a_failure(reply, message):
    with (
        serving(lambda request: request.wfile.write(reply) and None) as url,
        pytest.raises(OSError, match=message),
    ):
        http_client.request(Server(url=url), 60)
