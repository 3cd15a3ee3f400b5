"""`hoplens collect packets` from files and pipes, into a file."""

import os
import signal
import subprocess
import sys

import pytest
from backports import zstd

from hoplens import demo
from hoplens_collectors.publish.recording import read_recording
from hoplens_schemas.clock import END
from hoplens_schemas.records.exchanges import EXCHANGES
from tests.support.cli import hoplens, query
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
