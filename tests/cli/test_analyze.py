import os
import pty
import subprocess
import sys
from importlib import metadata

import pytest
from backports import zstd
from clickhouse_connect.driver.exceptions import DatabaseError

import hoplens as package
from hoplens import demo
from hoplens.doctor.database import check_database
from hoplens_collectors.packets.files import read_capture
from hoplens_schemas.clock import SECOND
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from tests.support import needs
from tests.support.cli import hoplens, query
from tests.support.packets import SSE_HEAD, Connection, chat, chunk, delta, in_order, pcap, post

TAPS = [f"--tap={name}={path}" for name, path in demo.TAPS.items()]
NAMED = {"servers": ["10.20.2.66:8443"], "storage": ["10.20.3.183:9000"], "link_rate": "100Gbit"}
COUNTS = (
    "SELECT (SELECT count() FROM requests) AS requests, (SELECT count() FROM connections) AS connections, "
    "(SELECT sum(frames) FROM captures) AS frames, (SELECT count() FROM storage_ops) AS operations, "
    "(SELECT sum(rows) FROM system.parts WHERE active AND table = 'requests_data') AS stored"
)


@pytest.fixture(scope="module")
def analyzed(tmp_path_factory):
    db = tmp_path_factory.mktemp("analyzed") / "a db's folder"
    done = hoplens("analyze", *TAPS, "--config", demo.SITE_FILE, "--db", db)
    assert done.returncode == 0, done.stderr
    return db, done


def refused(*args, **options):
    done = hoplens(*args, **options)
    assert (done.returncode, done.stdout, done.stderr.count("hoplens: ")) == (2, "", 1), done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def test_closing_table_has_the_databases_figures(analyzed):
    db, done = analyzed
    (row,) = query(
        db,
        "SELECT quantileExactInclusive(0.95)(ttft_ms) AS p95, sum(storage_ms) / sum(wait_ms) AS "
        "share, max(wait_ms) AS worst FROM requests",
    )
    lines = {line.split()[0]: line.split() for line in reversed(done.stdout.splitlines()) if line.strip()}
    assert lines["chat"][1:3] + lines["chat"][4:5] == ["32", "32", f"{row['p95']:.1f}"]
    assert lines["storage"][1] == f"{row['share']:.1%}"
    assert f"~{row['worst']:.1f}" in done.stdout.split("Slowest requests")[1]
    assert "Clock offset of cluster from edge: +0.0 ms" in done.stdout


def test_analyzing_the_same_files_twice_adds_no_rows(analyzed):
    db, _ = analyzed
    before = query(db, COUNTS)
    assert (
        hoplens(
            "analyze", *TAPS, env={"HOPLENS_DB": str(db), "HOPLENS_CONFIG": str(demo.SITE_FILE)}
        ).returncode
        == 0
    )
    assert query(db, COUNTS) == before
    assert [before[0][name] for name in ("requests", "operations", "stored", "frames")] == [
        32,
        32,
        32,
        27_264,
    ]


def test_python_function_gives_the_commands_rows(analyzed):
    stored = query(analyzed[0], "SELECT id, wait_ms, node FROM requests ORDER BY start")
    result = package.analyze(taps=demo.TAPS, config=demo.SITE_FILE)
    assert list(result.requests["id"]) == [int(row["id"]) for row in stored]
    assert list(result.requests["wait_ms"]) == pytest.approx([row["wait_ms"] for row in stored])
    assert (
        str(result.requests["start"].dtype),
        len(result.storage_ops),
        len(result.frames["roce_flows"]),
    ) == ("datetime64[ns, UTC]", 32, 0)


def test_views_over_taps_answer(analyzed):
    with Store(analyzed[0]) as store:
        offsets = store.rows(
            "SELECT DISTINCT tap, reference_tap, round(offset_ms) AS ms FROM clock_offsets ORDER BY tap"
        )
        hops = store.rows(
            "SELECT hop, sum(samples) AS n, max(rtt_ms) < 1 AS short FROM hop_round_trips "
            "GROUP BY hop ORDER BY hop"
        )
    assert [tuple(row.values()) for row in offsets] == [("cluster", "edge", 0), ("storage", "cluster", 0)]
    assert [tuple(row.values()) for row in hops] == [
        ("client_network", 32, 1),
        ("storage_network", 32, 1),
        ("switch", 32, 1),
    ]


def test_sql_prints_the_format_asked_for_and_clickhouses_own_error(analyzed):
    db = analyzed[0]
    text = "SELECT DISTINCT client_ip, toTypeName(start), '{x} 100%' FROM hoplens.requests; -- note"
    assert (
        hoplens("sql", "--db", db, "--format", "CSV", text).stdout
        == '"10.20.1.55","DateTime64(9, \'UTC\')","{x} 100%"\n'
    )
    assert hoplens("sql", "--db", db, "-", stdin=b"SELECT 1 FORMAT JSONCompactEachRow;\n").stdout == "[1]\n"
    assert "UNKNOWN_IDENTIFIER" in refused("sql", "--db", db, "SELECT nothing FROM requests")


def test_database_that_another_process_holds_gets_a_plain_message(store, tmp_path):
    assert "another process has this database open" in refused("sql", "--db", tmp_path / "db", "SELECT 1")


def test_capture_cut_short_on_standard_input_keeps_its_packets(tmp_path):
    data = pcap(in_order(chat(Connection().open())))
    done = hoplens("analyze", "-", "--db", tmp_path, stdin=data[:-9])
    assert done.returncode == 0
    assert "standard input: at byte" in done.stderr
    assert "Requests: 1 stream" in done.stdout


def test_progress_bar_shows_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "hoplens", "analyze", demo.TAPS["edge"], "--db", tmp_path]
    process = subprocess.Popen(
        command, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output error"):  # noqa: PT012
        while True:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert process.wait() == 0
    assert b"Reading" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["notes.txt"], "notes.txt: not a pcap or pcapng capture"),
        (["absent.pcap"], "absent.pcap: No such file or directory"),
        ([f"--tap=tor={demo.TAPS['edge']}"], "tap 'tor' has no role"),
        (["--tap", "edge.pcap"], "expected NAME=FILE"),
        ([demo.TAPS["edge"], "--config", "notes.txt"], "notes.txt: not valid TOML"),
        ([demo.TAPS["edge"], "--server", "gpu-3"], "--server: expected an IP address"),
        ([], "nothing to analyze"),
    ],
)
def test_bad_input_exits_2_before_a_database_is_made(tmp_path, arguments, message):
    (tmp_path / "notes.txt").write_text("some notes")
    assert message in refused("analyze", *arguments, cwd=tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_database_that_refuses_the_rows_is_bad_input(monkeypatch):
    def refuse(*_):
        raise DatabaseError("Not enough privileges")

    monkeypatch.setattr("hoplens_sql.store.migrate", refuse)
    with pytest.raises(package.InputError, match="Not enough privileges"):
        package.analyze(demo.TAPS["edge"])


def test_right_inputs_get_no_warning():
    assert package.analyze(taps=demo.TAPS, **NAMED).warnings == []


def test_engines_internal_traffic_gets_no_warning_of_a_limit():
    taps = {tap: needs.shared("engines", "dynamo", f"{tap}.pcap.xz") for tap in ("edge", "cluster")}
    assert package.analyze(taps=taps, link_rate="100Gbit").warnings == []


def test_swapped_taps_get_a_warning():
    (warning,) = package.analyze(
        taps={"edge": demo.TAPS["cluster"], "cluster": demo.TAPS["edge"]}, **NAMED
    ).warnings
    assert "the edge and cluster taps look swapped" in warning


def test_server_that_matches_no_traffic_gets_a_warning_with_the_busiest():
    (warning,) = package.analyze(demo.TAPS["edge"], servers="10.20.2.66:8000").warnings
    assert warning == (
        "server address 10.20.2.66:8000 matches no traffic; the busiest TCP servers in the "
        "capture are 10.20.2.66:8443"
    )


def test_server_behind_the_storage_tap_is_storage_at_every_tap(analyzed):
    result = package.analyze(taps=demo.TAPS, link_rate="100Gbit")
    assert (result.warnings, len(result.requests), result.requests["storage_ms"].max() > 300) == (
        [],
        32,
        True,
    )
    findings = check_database(str(analyzed[0]), Site(), live=False)
    assert [found.text for found in findings if found.status == "warn"] == []


def test_port_without_a_rate_gets_a_hint_and_no_bursts():
    result = package.analyze(demo.TAPS["cluster"], **NAMED | {"link_rate": None})
    assert "Give --link-rate" in result.warnings[0]
    assert result.frames["microbursts"].empty


def test_clock_an_hour_off_is_found_and_corrected(tmp_path, caplog):
    frames = [
        (int(f["time"]) + 3600 * SECOND, block.data[f["offset"] :][: f["captured"]].tobytes())
        for block in read_capture(demo.TAPS["cluster"])
        for f in block.index
    ]
    (tmp_path / "cluster").write_bytes(zstd.compress(pcap(frames), 1))
    requests = package.analyze(taps=demo.TAPS | {"cluster": tmp_path / "cluster"}, **NAMED).requests
    assert (len(requests), requests["switch_ms"].max() < 1, requests["storage_ms"].max() > 300) == (
        32,
        True,
        True,
    )
    assert "tap cluster: its clock is about +3600 s" in caplog.text


def test_payload_reaches_no_table_and_no_output(tmp_path):
    marker = "s3cr3tmarker"
    headers = (
        f"Authorization: Bearer {marker}\r\nCookie: {marker}\r\nX-Request-Id: {marker}\r\n"
        f"User-Agent: a/{marker}\r\n"
    )
    c = Connection().open().ask(0, post(f"/v1/chat?key={marker}", marker.encode(), headers))
    c.say(5, SSE_HEAD).say(300, chunk(delta(content=marker)))
    (tmp_path / "capture").write_bytes(pcap(in_order(c)))
    result = package.analyze(tmp_path / "capture")
    assert list(result.requests["route"]) == ["/v1/chat"]
    assert marker not in "".join(frame.to_csv() for frame in result.frames.values()) + "".join(
        result.warnings
    )


def test_capture_without_packets_says_so(tmp_path):
    done = hoplens("analyze", "-", "--db", tmp_path, stdin=pcap([]))
    said = "No requests were found.\n\nNo incidents. There was too little to learn a baseline from.\n"
    assert (done.returncode, done.stdout, done.stderr) == (0, said, "")


def test_version():
    assert hoplens("--version").stdout == f"hoplens {metadata.version('hoplens')}\n"
