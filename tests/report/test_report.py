"""What the report says, read from its text."""

import html
import json
import re
from datetime import datetime

import plotly.graph_objects as go
import pytest

import hoplens as package
from hoplens import demo
from hoplens.advice import Scope
from hoplens.report.build import build_report
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.records.incidents import BASELINES
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from tests.support import needs, story
from tests.support.cli import hoplens
from tests.support.story import ERROR

T0 = 1_800_000_000 * SECOND
BASELINE = {
    **dict.fromkeys(("median", "tail", "jitter", "ms_per_kb", "samples", "hours_known"), 1),
    "time": T0,
    "signal": "wait",
    "node": "gpu-1",
    "subject": "chat",
    "workload": "",
    "unit": "ms",
}


def text_of(page, section=None):
    page = re.sub(r"<(script|style)\b.*?</\1>", "", page.partition("</main>")[0], flags=re.DOTALL)
    if section:
        page = re.search(f'<section id="{section}".*?</section>', page, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def figures(page, section=""):
    if section:
        page = re.search(f'<section id="{section}".*?</section>', page, re.DOTALL)[0]
    return [json.loads(one) for one in re.findall('<script type="application/json">(.*?)</script>', page)]


def stream(n, at_s, **changes):
    times = dict.fromkeys(("start", "end", "time"), T0 + round(at_s * SECOND))
    ends = {"client_ip": "10.0.1.9", "client_port": 1, "server_ip": "10.0.2.5", "server_port": 443}
    names = {"id": n, "client_id": "10.0.1.9", "service": "chat", "node": "gpu-1", "taps": ["edge"]}
    wire = {"protocol": "http1", "kind": "stream", "ending": "complete", "status": 200, "estimated": []}
    wire |= {"outcome": "ok", "failed": False}
    sizes = {"request_bytes": 500, "response_bytes": 5000, "retransmits": 0, "jobs": []}
    waits = {"client_network_ms": 20, "upload_ms": 5, "cluster_ms": 75, "wait_ms": 100, "ttft_ms": 100}
    return times | ends | names | wire | sizes | waits | {"duration_ms": 900} | changes


def page_of(store, rows, site=None):
    store.insert(Batch(REQUESTS, REQUESTS.from_rows(rows)))
    return build_report(store, site or Site(), Scope())


def test_demo_prints_the_path_of_a_report_whose_figures_are_valid(demo_run, demo_db):
    assert demo_run.stdout.endswith("Open the report: hoplens-demo/report.html\n")
    page = (demo_db / "report.html").read_text()
    assert page.startswith("<!doctype html>")
    assert "Some of this data comes from the simulator" in text_of(page)
    assert "15 microbursts outran its 25 Gbit/s" in text_of(page, "bursts")
    assert "XID 79 on sim-media" in text_of(page, "layers")
    for section in ("hops", "request", "workloads", "load", "bursts", "layers"):
        go.Figure(figures(page, section)[0])


def test_command_takes_a_range_a_service_and_a_request(demo_db, tmp_path):
    with Store(demo_db) as store:
        (wanted,) = store.rows("SELECT id FROM requests WHERE service = 'chat' ORDER BY start LIMIT 1")
    options = ("--range", "2026-12-25T10:04+02:00..2026-12-25T08:07", "--service", "sim-llm")
    done = hoplens("report", "--db", demo_db, *options, "--request", wanted["id"], cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "hoplens-report.html\n", "")
    page = (tmp_path / "hoplens-report.html").read_text()
    assert text_of(page, "verdict").startswith("Incident #1, recovered simulated Slow storage on sim-gpu-1")
    assert text_of(page, "request").startswith(f"One request Request {wanted['id']} Worst in #1")
    assert "; storage added" in text_of(page, "request")
    assert "sim-images" not in page


def test_empty_range_says_where_the_data_is(demo_db, tmp_path):
    package.write_report(tmp_path / "r", db=demo_db, start=datetime(2020, 1, 1), end=datetime(2020, 1, 2))
    text = text_of((tmp_path / "r").read_text())
    assert "2020-01-01 00:00:00 to 2020-01-02 00:00:00 UTC No data" in text
    assert "has data for 2026-12-25 08:00:00 to 08:14:59 UTC, 2026-12-25 08:20:" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"service": "caht"}, "no requests to 'caht'; there are .'chat'"),
        ({"request": "1 OR 1"}, "no request has the id 1 OR 1"),
        ({"request": 7}, "no request has the id 7"),
        ({"start": datetime(2027, 1, 1), "end": datetime(2026, 1, 1)}, "ends before it begins"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_old_report(demo_db, tmp_path, options, message):
    (tmp_path / "r.html").write_text("old")
    with pytest.raises(package.InputError, match=message):
        package.write_report(tmp_path / "r.html", db=demo_db, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("place", "message"),
    [("edge.pcap", "is no report"), ("", "a folder"), ("edge.pcap/r.html", "cannot write")],
)
def test_bad_place_for_the_report_is_refused_before_the_analysis(tmp_path, place, message):
    (tmp_path / "edge.pcap").write_bytes(b"precious")
    with pytest.raises(package.InputError, match=message):
        package.analyze(demo.TAPS["edge"], db=tmp_path / "db", report=tmp_path / place)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"precious"]


def test_analyze_reports_on_its_own_inputs_and_one_tap_leaves_hops_unknown(tmp_path):
    (capture,) = needs.shared("corpus", "stream-plain").glob("edge.pcap*")
    done = hoplens("analyze", capture, "--db", tmp_path / "db", "--report", tmp_path / "new" / "r.html")
    assert f"Report: {tmp_path}/new/r.html" in done.stdout
    page = (tmp_path / "new" / "r.html").read_text()
    assert "Over 27 streams" in text_of(page, "hops")
    assert "Switch unknown unknown unknown" in text_of(page, "hops")
    assert "Switch time needs taps on both sides of the switch" in text_of(page, "hops")
    assert "Run hoplens collect host" in text_of(page, "load")
    package.analyze(taps=demo.TAPS, config=demo.SITE_FILE, db=tmp_path / "db", report=tmp_path / "r.html")
    assert "Over 27 streams" not in text_of((tmp_path / "r.html").read_text())


def test_swapped_taps_are_named_beside_the_verdict(tmp_path):
    edge, cluster = (
        next(needs.shared("corpus", "slow-switch").glob(f"{t}.pcap*")) for t in ("edge", "cluster")
    )
    package.analyze(taps={"edge": cluster, "cluster": edge}, report=tmp_path / "r.html")
    assert "taps look swapped" in text_of((tmp_path / "r.html").read_text()).partition("Where the wait")[0]


def test_other_traffic_is_not_passed_off_as_healthy_inference(tmp_path):
    package.analyze(needs.shared("public", "captures", "offload-http-post.pcap"), report=tmp_path / "r.html")
    text = text_of((tmp_path / "r.html").read_text())
    assert "Cannot tell" in text
    assert "may not be inference traffic" in text


def test_capture_without_requests_says_what_it_held(tmp_path):
    capture = needs.shared("public", "captures", "erspan3-vlan-icmp.pcap")
    frames = package.analyze(capture, report=tmp_path / "r.html").captures["frames"].sum()
    text = text_of((tmp_path / "r.html").read_text(), "verdict")
    assert f"No answered request was seen The taps saw {frames} frames" in text


def test_verdict_is_good_only_with_a_baseline_and_without_failures_or_a_missed_objective(store):
    assert "The database is empty" in text_of(build_report(store, Site(), Scope()))
    page = page_of(store, [stream(n, n) for n in range(100)])
    assert "Cannot tell Too little data to judge" in text_of(page)
    assert "Client network 20% 20 ms 20 ms 100%" in text_of(page, "hops")
    (bars,) = figures(page, "request")[0]["data"]
    assert (bars["base"], bars["x"]) == ([0, 20, 25], [20, 5, 75])

    store.insert(Batch(BASELINES, BASELINES.from_rows([BASELINE])))
    assert "No incident was found" in text_of(build_report(store, Site(), Scope()))
    site = Site.model_validate(
        {"services": {"chat": {"endpoints": "10.0.2.5", "objectives": {"ttft_ms": 50}}}}
    )
    text = text_of(build_report(store, site, Scope()), "verdict")
    assert "chat misses an objective" in text
    page = page_of(store, [stream(100 + n, n, **ERROR) for n in range(25)])
    assert "Requests to chat: 20% failed" in text_of(page, "verdict")
    errors = [stream(200 + n, 99.5, **ERROR) for n in range(200)]
    page = page_of(store, [*errors, stream(400, 100, wait_ms=900)])
    assert "chat is not being served" in text_of(page, "verdict")
    assert "where 100 ms is usual" in text_of(page, "request")


def test_real_loss_is_not_called_simulated(store):
    store.insert(Batch(BASELINES, BASELINES.from_rows([BASELINE])))
    gap = {"time": T0 + SECOND, "cause": "missing", "place": "host/gpu-1", "first": 0, "messages": 3}
    store.insert(Batch(GAPS, GAPS.from_rows([gap])))
    rows = [stream(n, n, service="chat" if n % 3 else "new", node="sim-gpu-1") for n in range(120)]
    promised = {"endpoints": "10.0.2.5", "objectives": {"ttft_ms": 50}}
    page = page_of(store, rows, Site.model_validate({"services": {"new": promised}}))
    assert "new misses an objective" in text_of(page)
    assert "<li>3 messages from collectors never arrived; see the view gaps.</li>" in page


def test_many_unknown_outcomes_or_an_unwatched_tap_are_never_good_news(store):
    store.insert(Batch(BASELINES, BASELINES.from_rows([BASELINE])))
    page = page_of(
        store, [stream(n, n, **({} if n % 4 else {"outcome": "unknown", "failed": None})) for n in range(100)]
    )
    assert "chat Cannot tell 100 requests, 0% failed, 25 unknown" in text_of(page, "models")
    assert "Too few outcomes are known" in text_of(page, "verdict")
    story.put(store, "gaps", [(50, {"tap": "edge", "start": T0 + 10 * SECOND, "end": T0 + 12 * SECOND})])
    text = text_of(build_report(store, Site(), Scope()))
    assert "Part of the time was not watched" in text
    assert "The tap edge was not watched for 2 s, from 2027-01-15 08:00:10 to 08:00:12 UTC" in text
    assert "0 messages" not in text


def test_story_agrees_with_itself_and_every_time_axis_has_the_marks(store):
    story.tell(store)
    page = build_report(store, Site(), Scope())
    assert "atlas Degraded 600 requests, 0% failed" in text_of(page, "models")
    assert "TTFT objective: missed, 25% of its budget left" in text_of(page, "models")
    assert "borei Some fail 600 requests, 2.8% failed" in text_of(page, "models")
    for section in ("verdict", "incidents"):
        assert "median wait, where 110 ms is expected 410 ms" in text_of(page, section)
    for section in ("incidents", "replicas"):
        assert "a-0 100 0% 410 ms" in text_of(page, section)
        assert "b-0 33 100%" in text_of(page, section)
    assert "Worst in #2 It failed: the server answered with an error" in text_of(page, "request")
    assert "33% of streams had TTFT over 200 ms; the objective allows 5%" in text_of(page, "objectives")
    assert "tenant zeta: TTFT cannot tell 100%" in text_of(page, "objectives")
    assert "zeta borei 150 5.3%" in text_of(page, "tenants")
    timed = [one["layout"] for one in figures(page) if one["layout"]["xaxis"].get("type") == "date"]
    assert len(timed) == 8
    labels = [{shape.get("label", {}).get("text") for shape in layout["shapes"]} for layout in timed]
    assert all(found >= {"deploy", "silenced"} for found in labels)
    # The second incident's close-up begins after it.
    assert sum("not watched" in found for found in labels) == 7
    ids = set(re.findall(r' id="([^"]+)"', page))
    assert set(re.findall(r'href="#([^"]+)"', page.partition("</main>")[0])) <= ids
    for section in ("replicas", "objectives"):
        go.Figure(figures(page, section)[0])


def test_captures_a_year_apart_each_get_their_own_time_axis(store):
    page = page_of(store, [stream(n, n % 60 + n // 60 * 365 * 86_400) for n in range(120)])
    assert "chat, from 2027-01-15 08:00 chat, from 2028-01-15 08:00" in text_of(page, "hops")
    assert [figure["layout"]["xaxis"]["range"] for figure in figures(page, "hops")] == [
        [f"{year}-01-15 08:00:00", f"{year}-01-15 08:01:00"] for year in (2027, 2028)
    ]


def test_page_stays_small_with_many_services_and_nodes_and_says_what_it_left_out(store):
    rows = [
        stream(n, n, service=f"s{n % 2 and n % 40}", node=f"n{n % 3000}", gpu_utilization=n % 100 / 100)
        for n in range(6000)
    ]
    page = page_of(store, rows)
    assert "8 of 3,000 nodes have their own view" in text_of(page, "layers")
    assert text_of(page, "models").count("Served") == 21
    assert re.search(r"a sample of [78]\d\d of 3,000 streams", text_of(page, "load"))
    assert len(page.partition("</main>")[0]) < 1_000_000


def test_each_model_gets_its_own_requests_where_models_share_a_service(store):
    kinds = [("chat", "a"), ("chat", "b"), ("chat", None), ("code", "b"), ("code", None), ("embed", None)]
    rows = [
        stream(
            100 * place + n, n, service=service, model=model, wait_ms=100 * (place + 1), gpu_utilization=0.5
        )
        for place, (service, model) in enumerate(kinds)
        for n in range(10)
    ]
    page = page_of(store, rows)
    waits = re.findall(
        r"Over (\d+) streams, the mean time to first token was (\d+) ms", text_of(page, "hops")
    )
    assert sorted(waits) == [("10", "100"), ("10", "300"), ("10", "600"), ("30", "367")]
    assert sorted(re.findall(r"(\d+) streams had a GPU sample", text_of(page, "load"))) == ["10"] * 3 + ["30"]
