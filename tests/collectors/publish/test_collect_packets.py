"""`hoplens collect packets` from files and pipes, into a file."""

import os
import signal
import struct
import subprocess
import sys
import weakref

import numpy as np
import pyarrow as pa
import pytest
from backports import zstd

from hoplens import demo
from hoplens_collectors.packets.live_files import with_span
from hoplens_collectors.publish.recording import read_recording
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.exchanges import EXCHANGES
from tests.support import packets
from tests.support.cli import hoplens, query
from tests.support.corpus import by_record
from tests.support.rows import at
from tests.support.stack import wait_for

TAPS = [f"--tap={tap}={path}" for tap, path in demo.TAPS.items()]
SITE = ("--config", demo.SITE_FILE)


def exchanges(path):
    return sum(len(m.batch.table) for m in read_recording(path) if m.batch and m.batch.record is EXCHANGES)


def test_analyzing_what_out_wrote_gives_the_requests_of_the_captures(tmp_path):
    assert hoplens("collect", "packets", *TAPS, *SITE, "--out", tmp_path / "rows").returncode == 0
    found = []
    for name, inputs in (("a", TAPS), ("b", ["--telemetry", tmp_path / "rows"])):
        assert hoplens("analyze", *inputs, *SITE, "--db", tmp_path / name).returncode == 0
        found.append(query(tmp_path / name, "SELECT * FROM requests ORDER BY id"))
    assert len(found[0]) == 32
    assert found[0] == found[1]


def test_same_files_give_the_same_messages_unless_asked_again(tmp_path):
    for name, flags in (("a", []), ("b", []), ("c", ["--again"]), ("d", ["--link-rate", "1Gbit"])):
        hoplens("collect", "packets", TAPS[0], *flags, "--out", tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert len({next(read_recording(tmp_path / name)).source for name in "acd"}) == 3


def test_sigterm_ends_a_quiet_pipe_cleanly(tmp_path):
    command = [
        sys.executable,
        "-m",
        "hoplens",
        "collect",
        "packets",
        "--tap=edge=-",
        "--out",
        tmp_path / "rows",
    ]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE) as collector,
        zstd.open(demo.TAPS["edge"]) as capture,
    ):
        collector.stdin.write(capture.read())
        collector.stdin.flush()
        wait_for(lambda: exchanges(tmp_path / "rows") >= 30, "the requests")
        os.kill(collector.pid, signal.SIGTERM)
        assert collector.wait(120) == 0
    assert list(read_recording(tmp_path / "rows"))[-1].watermark_ns == END


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "give --tap"),
        (["--tap", "edge=nothing0"], "nothing0: no such file or interface"),
        (["--tap", f"north={demo.TAPS['edge']}"], "tap 'north' has no role"),
        ([TAPS[0], "--tap", f"cluster={demo.SITE_FILE}"], "site.toml: not a pcap or pcapng capture"),
        ([TAPS[0], "--tap", "cluster=lo"], "give each kind its own run"),
        ([TAPS[0], "--filter", "tcp"], "interfaces only"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, arguments, complaint):
    done = hoplens("collect", "packets", *arguments, "--out", tmp_path / "rows")
    assert done.returncode == 2
    assert complaint in done.stderr.splitlines()[-1]
    assert not (tmp_path / "rows").exists()


def stepped_capture(step_s, timestamps):
    """A request before a step of the clock, one across it, and one after it."""
    connections = [packets.Connection(ports=(port, 8000)) for port in (40000, 40001, 40002)]
    for connection, start in zip(connections, (0, 1000, 3000), strict=True):
        plain = connection.packet

        def stamped(ms, *arguments, plain=plain, **options):
            option = struct.pack(">IIi", 0x0101080A, int(ms) + 100, 0) if timestamps else b""
            return plain(ms, *arguments, options=option, **options)

        connection.packet = stamped
        packets.chat(connection.open(start - 30), start, tokens=40 if start == 1000 else 5)
    frames = packets.in_order(*connections)
    return packets.pcap([(time + step_s * SECOND * (time > at(1710)), frame) for time, frame in frames])


@pytest.mark.parametrize(
    ("taps", "step_s", "timestamps", "followed_s"),
    [(1, -3600, False, -3600), (2, -3600, False, -3600), (1, -3600, True, -3600), (1, 3600, True, 3600),
     (1, -20, True, 0)],
)  # fmt: skip
def test_a_pipe_s_times_follow_a_clock_that_is_set_by_much(tmp_path, taps, step_s, timestamps, followed_s):
    data, rows = stepped_capture(step_s, timestamps), tmp_path / "rows"
    pipes = {tap: tmp_path / tap for tap in ("edge", "cluster")[:taps]}
    for path in pipes.values():
        os.mkfifo(path)
    options = [f"--tap={tap}={path}" for tap, path in pipes.items()]
    before = len(data) // 4
    with subprocess.Popen([sys.executable, "-m", "hoplens", "collect", "packets", *options, "--out", rows]):
        files = [os.fdopen(os.open(path, os.O_RDWR), "wb", buffering=0) for path in pipes.values()]
        try:
            for file in files:
                file.write(data[:before])
            wait_for(lambda: rows.exists() and exchanges(rows) == taps, "the first request")
            for file in files:
                file.write(data[before:])
            wait_for(lambda: exchanges(rows) == 3 * taps, "the other requests")
        finally:
            for file in files:
                file.close()
    messages = list(read_recording(rows))
    assert len({message.source for message in messages}) == 1 + (followed_s < 0)
    last = max(m.watermark_ns for m in messages if m.source == messages[-1].source and m.watermark_ns != END)
    assert last == pytest.approx(at(3390) + followed_s * SECOND, abs=SECOND)
    found = by_record(message.batch for message in messages if message.batch)["exchanges"]
    if timestamps:
        across = "capture_end" if followed_s else "complete"
        assert [row["ending"] for row in found] == ["complete", across, "complete"]


def test_looking_for_a_recording_s_span_holds_few_rows_and_lets_go_of_them():
    made = []

    def reports():
        for number in range(20):
            table = pa.table({"time": pa.array(np.full(1 << 20, number + 1), pa.timestamp("ns"))})
            made.append(weakref.ref(table))
            yield Report([Batch(EXCHANGES, table)], number)

    same, labels = with_span(reports())
    assert (len(made), labels) == (3, {"begins_ns": "1"})
    assert [next(same).watermark_ns for _ in range(5)] == [0, 1, 2, 3, 4]
    assert [table() is None for table in made] == [True, True, True, True, False]
