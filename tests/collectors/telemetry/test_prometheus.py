"""`--telemetry URL` and `collect host --prometheus`, against a real Prometheus."""

import itertools
import json
import subprocess
import threading

import pytest

import hoplens
from hoplens.cli import collect_host
from hoplens.lab.process import ports
from hoplens_collectors import http_client
from hoplens_collectors.telemetry import follower
from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Site
from hoplens_schemas.site.telemetry import Server
from tests.support import needs
from tests.support.targets import Servers
from tests.support.telemetry import check, read, rows_of, saved, serving

RECORDING = needs.ROOT / "tests/recordings/grpc"
TRUTH = json.loads((RECORDING / "truth.json").read_text())
ADDRESS = TRUTH["servers"][0].rpartition(":")[0]
START = min(request["start_ns"] for request in TRUTH["requests"]) // 10**9 - 400
SPAN = f"?start={START - 1}&end={START + 600}"


def history():
    """Ten minutes of two nodes, in OpenMetrics. Scrapes are 15 s apart."""
    series = {}
    for address, cluster in ((ADDRESS, "a"), ("10.9.9.9", "b")):
        gpu, engine = (f'instance="{address}:{port}",cluster="{cluster}"' for port in (9400, 8000))
        series[f'DCGM_FI_DEV_GPU_UTIL{{{gpu},gpu="0"}}'] = lambda n: n
        series[f'vllm:num_requests_waiting{{{engine},namespace="llm",pod="{cluster}-0"}}'] = lambda n: n % 3
        series[f'vllm:prompt_tokens_total{{{engine},namespace="llm",pod="{cluster}-0"}}'] = lambda n: 70 * n
    lines = (f"{name} {series[name](n)} {START + 15 * n}\n" for name in sorted(series) for n in range(40))
    return "".join(lines) + f"go_threads 1 {START - 1000}\n# EOF\n"


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It holds `history`, and scrapes an engine whose count of tokens rises by 5 each time."""
    folder, tokens = tmp_path_factory.mktemp("prometheus"), itertools.count(0, 5)
    backfill = [
        "tsdb",
        "create-blocks-from",
        "openmetrics",
        saved(folder / "history", history()),
        folder / "data",
    ]
    subprocess.run([needs.program("promtool"), *backfill], check=True, capture_output=True)
    (port,) = ports(folder / "ports", 1)
    with (
        serving(lambda _: f"sglang:prompt_tokens_total {next(tokens)}\n") as engine,
        Servers(folder) as servers,
    ):
        job = {"job_name": "a", "scrape_interval": "1s", "static_configs": [{"targets": [engine[7:]]}]}
        config = saved(folder / "config", json.dumps({"scrape_configs": [job]}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data"]
        flags += [f"--web.listen-address=127.0.0.1:{port}", "--storage.tsdb.retention.time=99y"]
        servers.start("prometheus", [needs.program("prometheus"), *flags])
        servers.wait(lambda: http_client.request(Server(url=f"http://127.0.0.1:{port}/-/ready"), 60))
        yield f"http://127.0.0.1:{port}"


def test_it_gives_the_rows_of_the_same_samples_in_a_file_however_small_its_answers_must_be(
    prometheus, tmp_path, monkeypatch
):
    def rows(place):
        found = read(place)
        return [sorted(found[view], key=lambda row: (row["time"], row["node"])) for view in sorted(found)]

    engines, gpus = expected = rows(saved(tmp_path / "history", history()))
    assert (len(engines), len(gpus)) == (80, 80)
    check(engines[-1], node="10.9.9.9", replica="llm/b-0", port=8000, prompt_tokens=70, interval_s=15.0)
    assert rows(prometheus + SPAN) == expected
    monkeypatch.setattr(http_client, "MAX_BYTES", 700)
    assert rows(prometheus + SPAN) == expected


def test_the_site_narrows_the_series(prometheus):
    found = read(prometheus + SPAN, prometheus={"select": '{cluster="b"}'})
    assert {row["node"] for row in found["gpu_samples"]} == {"10.9.9.9"}


def test_a_captures_requests_get_the_samples_of_its_time(prometheus):
    requests = hoplens.analyze(RECORDING / "edge.pcap.zst", telemetry=[prometheus]).requests
    scrapes = (requests["start"].astype("int64") // 10**9 - START) // 15
    assert len(requests)
    assert (requests["gpu_utilization"] * 100).round().tolist() == scrapes.tolist()


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("", "a URL needs a capture file beside it, or a span of its own"),
        (
            "?start=2001-01-01T00:00+01:00&end=2001-01-02",
            "for 2000-12-31 23:00:00 to .* no metrics of that time",
        ),
        (f"/metrics{SPAN}", "answered 404 Not Found; expected the address of a Prometheus"),
    ],
)
def test_a_url_that_gives_no_rows_says_why(prometheus, end, message):
    with pytest.raises(InputError, match=message):
        read(prometheus + end)


def test_the_collector_follows_it_and_takes_each_scrape_once(prometheus):
    reports = []
    site = Site(telemetry={"prometheus": {"delay_s": 2}})
    for report in follower.Follower(prometheus, "here", site, 0.3).reports(threading.Event()):
        reports.append(report)
        rows = [row for row in rows_of(reports)["engine_samples"] if row["prompt_tokens"]]
        if len(rows) >= 3:
            break
    assert len({row["time"] for row in rows}) == len(rows)
    assert {(row["node"], row["engine"], row["prompt_tokens"] % 5) for row in rows} == {("here", "sglang", 0)}


def test_while_it_fails_the_watermark_waits_only_a_while_and_the_cause_is_stored(monkeypatch, tmp_path):
    clock = itertools.count(10**18, 20 * 10**9)
    monkeypatch.setattr(follower, "time_ns", lambda: next(clock))
    with serving(lambda request: request.send_error(503)) as url:
        reports = list(follower.Follower(url, "n", Site(), 0).reports(threading.Event(), 4))
        collect_host.host(node="n", count=1, prometheus=url, out=tmp_path / "out", listen="0")
    assert [(report.watermark_ns - reports[0].watermark_ns) // 10**9 for report in reports] == [0, 0, 10, 30]
    [status] = read(tmp_path / "out")["telemetry_sources"]
    assert (status["source"], status["status"], "answered 503" in status["error"]) == (
        "prometheus",
        "failed",
        True,
    )
