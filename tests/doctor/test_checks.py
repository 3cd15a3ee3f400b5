"""The checks that need no broker."""

import json
import socket

import pytest

from hoplens.doctor import examine, verdict
from hoplens.doctor.database import check_database
from hoplens.doctor.hardware import check_hardware
from hoplens.doctor.taps import check_taps
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.records.host import HOST_SAMPLES, TELEMETRY_SOURCES
from hoplens_schemas.site import Site, load_site
from hoplens_sql.store import Store
from tests.support import packets
from tests.support.cli import hoplens
from tests.support.rows import T0

CHAT = packets.chat(packets.Connection().open()).frames
_SOURCE_ADDRESS = slice(26, 30)


def written(folder, frames, name="edge"):
    path = folder / f"{name}.pcap"
    path.write_bytes(packets.pcap(frames))
    return str(path)


def said(findings, status):
    return [f"{found.step}: {found.text}" for found in findings if found.status == status]


@pytest.mark.parametrize(
    ("frames", "servers", "cause"),
    [
        ([], [], "holds no frame"),
        ([(T0, packets.udp_frame("10.0.0.1", "10.0.0.2", b"x"))], [], "none is TCP"),
        ([f for f in CHAT if f[1][_SOURCE_ADDRESS] == bytes([10, 0, 1, 9])], [], "only one direction"),
        ([f for f in CHAT if f[1][_SOURCE_ADDRESS] == bytes([10, 0, 2, 5])], [], "only one direction"),
        (CHAT, ["10.0.2.5:9000"], "none goes to 10.0.2.5:9000; the busiest servers are 10.0.2.5:8000"),
        (packets.Connection().open().frames, [], "no request on them"),
    ],
)
def test_a_tap_that_shows_no_request_says_why(tmp_path, frames, servers, cause):
    (found,) = check_taps({"edge": written(tmp_path, frames)}, load_site(None, servers), 1)
    assert found.status == "fail"
    assert cause in found.text
    assert found.advice


def test_a_lossy_tap_is_a_warning(tmp_path):
    whole = list(check_taps({"edge": written(tmp_path, CHAT)}, Site(), 1))
    assert said(whole, "ok") == [f"taps: edge: {len(CHAT)} frames, 1 connection, 1 request"]
    assert not said(whole, "warn")
    tokens = [frame for frame in CHAT if b"word" in frame[1]]
    lossy = written(tmp_path, [frame for frame in CHAT if frame is not tokens[2]])
    assert said(check_taps({"edge": lossy}, Site(), 1), "warn") == [
        "taps: edge: it lost about 1 frame itself"
    ]


def test_missing_hardware_is_no_fault_and_a_broken_source_is(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        scrape = {"vllm": {"url": f"http://127.0.0.1:{deaf.getsockname()[1]}/metrics"}}
        site = Site.model_validate({"telemetry": {"scrape": scrape, "timeout_s": 30}})
        findings = list(check_hardware(tmp_path, "gpu-1", site))
    assert "hardware: rnic: no RDMA device" in said(findings, "note")
    assert any(text.startswith("hardware: scrape:vllm: ") for text in said(findings, "warn"))
    assert not said(findings, "fail")


def test_scheduler_is_asked_by_host_name_when_the_node_is_an_address(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("hoplens.doctor.hardware.host_runners", lambda *names: asked.append(names[1:3]) or [])
    list(check_hardware(tmp_path, "10.0.2.5", Site()))
    assert asked == [("10.0.2.5", socket.gethostname())]


def analyzed(folder, site, **taps):
    from hoplens.analysis.run import Run

    with Store(folder / "db") as store:
        Run(site, {tap: written(folder, frames, tap) for tap, frames in taps.items()}).into(store)
    return str(folder / "db")


def test_frames_without_requests_stop_at_the_site_file(tmp_path):
    site = load_site(None, ["10.0.2.5:9000"])
    findings = list(examine(site, db=analyzed(tmp_path, site, edge=CHAT)))
    assert verdict(findings).startswith("The data stops at requests: taps report frames, but no request.")
    assert "busiest TCP servers in the capture are 10.0.2.5:8000" in said(findings, "warn")[0]


def test_database_shows_clocks_telemetry_gaps_and_stale_rows(tmp_path):
    inner = [(time + 2 * SECOND, frame) for time, frame in CHAT]
    db = analyzed(tmp_path, Site(), edge=CHAT, cluster=inner)
    healthy = list(check_database(db, Site(), live=False))
    assert "clocks: tap cluster is +2000.0 ms from tap edge" in said(healthy, "ok")
    assert not said(healthy, "warn") + said(healthy, "fail")

    rows = {
        HOST_SAMPLES: {"time": T0, "node": "gpu-1"},
        TELEMETRY_SOURCES: {"time": T0, "node": "gpu-1", "source": "nvml", "status": "timeout"}
        | {"duration_ms": 1, "rows": 0, "error": "no answer"},
        GAPS: {"time": T0, "cause": "expired", "place": "hoplens.gpu/0", "first": 0, "messages": 7},
    }
    with Store(db) as store:
        for record, row in rows.items():
            store.insert(Batch(record, record.from_rows([row])))
    site = Site.model_validate({"clocks": {"synchronised": True}})
    assert said(check_database(db, site, live=False), "warn") == [
        "clocks: tap cluster is +2000.0 ms from tap edge",
        "telemetry: requests go to 10.0.2.5, which has none; it comes from gpu-1, which has no requests",
        "telemetry: failing: nvml on gpu-1 (no answer)",
        "database: the workers never got 7 messages; see gaps",
    ]

    with Store(db) as store:
        filled = "SELECT name FROM system.tables WHERE database = 'hoplens' AND endsWith(name, '_data')"
        for row in store.rows(f"{filled} AND total_rows > 0"):
            aging = "UPDATE ingested = ingested - INTERVAL 3 HOUR WHERE true SETTINGS mutations_sync = 1"
            store.client.command(f"ALTER TABLE {row['name']} {aging}")
    assert not said(check_database(db, Site(), live=False), "fail")
    assert said(check_database(db, Site(), live=True), "fail") == [
        f"database: collectors publish, but the newest row in {db} was stored 3 h ago"
    ]


def test_command_exits_by_its_verdict(tmp_path):
    capture = written(tmp_path, CHAT)
    good = hoplens("doctor", capture, "--json", cwd=tmp_path)
    assert good.returncode == 0, good.stderr
    assert json.loads(good.stdout)["verdict"].endswith("Not checked: topics, collectors, workers, database.")
    broken = hoplens("doctor", "--db", "none\x1b", cwd=tmp_path)
    assert (broken.returncode, broken.stderr) == (1, "")
    assert broken.stdout.splitlines()[-1].startswith(
        "The data stops at database: none\\x1b: no database here"
    )
    assert not (tmp_path / "none\x1b").exists()
    wrong = hoplens("doctor", "--tap", "left=eth9", cwd=tmp_path)
    assert (wrong.returncode, wrong.stdout, len(wrong.stderr.splitlines())) == (2, "", 1)
