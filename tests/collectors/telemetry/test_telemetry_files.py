"""`--telemetry`: folders, kinds, nodes and damage."""

import contextlib
import gzip
import random

import pytest

from hoplens_collectors.telemetry import spool
from hoplens_schemas.errors import InputError
from tests.support.telemetry import check, public, read, saved

CSV = "timestamp, index, utilization.gpu [%]\n2027/01/15 08:00:00.000, 0, 40 %\n"
TWO_NODES = {"nodes": {"gpu-1": {"addresses": "10.0.2.5"}, "gpu-2": {}}}


@pytest.mark.parametrize(
    ("prefix", "name", "site", "node"),
    [
        ("10.0.2.5=", "a.csv", {}, "10.0.2.5"),
        ("10.0.2.5=", "gpu-2.csv", TWO_NODES, "gpu-1"),
        ("gpu-2.example.org=", "a.csv", TWO_NODES, "gpu-2"),
        ("", "gpu-2/a.csv", TWO_NODES, "gpu-2"),
        ("", "10.0.2.9.csv", {}, "10.0.2.9"),
        ("", "a.csv", {"servers": ["10.0.2.5:8000", "10.0.2.5:8001"]}, "10.0.2.5"),
        ("", "a=b.csv", TWO_NODES, "a=b"),
    ],
)
def test_the_node_of_a_file_that_names_none(tmp_path, prefix, name, site, node):
    [row] = read(f"{prefix}{saved(tmp_path / name, CSV)}", site=site)["gpu_samples"]
    assert row["node"] == node


def test_a_folder_is_read_by_content_and_what_is_unknown_is_passed_over_aloud(caplog):
    found = read(public(""))
    counts = {"gpu_samples": 58, "gpu_events": 5, "storage_samples": 17, "engine_samples": 1, "jobs": 3}
    assert {name: len(found[name]) for name in counts} == counts
    assert "SOURCES.md is no telemetry of a known kind" in caplog.text


def test_two_tools_views_of_one_gpu_at_one_time_make_one_row(tmp_path):
    saved(tmp_path / "a.txt", gzip.compress(CSV.encode()))
    saved(tmp_path / "b.csv", "#Entity TENSO\nGPU 0 0.25\n")
    [row] = read(f"n={tmp_path}")["gpu_samples"]
    check(row, utilization=0.4, tensor_active=0.25)


def test_a_long_file_comes_in_order_and_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "ROWS_AT_ONCE", 7)
    seconds = random.Random(1).sample(range(60), 60)
    lines = (f"2027/01/15 08:00:{second:02}, {gpu}, {second}\n" for second in seconds for gpu in range(3))
    rows = read(saved(tmp_path / "a.csv", "timestamp, index, memory.used\n" + "".join(lines)))["gpu_samples"]
    assert [row["memory_used_bytes"] >> 20 for row in rows] == sorted(seconds * 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("", "it is empty"),
        ("0, 40 %\n", "its kind is not known; expected .*each with its header"),
        (b"\xd4\xc3\xb2\xa1\x02\x00\x04\x00\x00", "not text"),
        (gzip.compress(CSV.encode(), mtime=0)[:-12], "Compressed file ended"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, content, message):
    path = tmp_path / "file" if content is None else saved(tmp_path / "file", content)
    with pytest.raises(InputError, match=f"{path}: {message}"):
        read(path)


def test_an_endless_number_and_a_broken_character_lose_only_their_own(tmp_path, caplog):
    saved(tmp_path / "a.csv", f"index, memory.used, utilization.gpu\n0, {'9' * 400}, 50\n")
    job = '{"job_id": 1, "nodes": "a", "job_state": "R\\ud800", "start_time": 1700000000}'
    saved(tmp_path / "b.json", f'{{"jobs": [{job}]}}')
    found = read(tmp_path)
    check(found["gpu_samples"][0], memory_used_bytes=None, utilization=0.5)
    assert (found["jobs"], "impossible values in state" in caplog.text) == ([], True)


def test_a_folder_without_telemetry_is_an_error(tmp_path):
    saved(tmp_path / "notes.txt", "hello")
    with pytest.raises(InputError, match="no telemetry in this folder"):
        read(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "nvidia-smi/query-gpu-t4-na.csv",
        "nvidia-smi/dmesg-xid-119.log",
        "dcgm/exporter-t4.prom",
        "dcgm/dmon-nvlink-4gpu.txt",
        "storage/iostat-x-centos7.txt",
        "slurm/sacct-running-gpu.txt",
        "slurm/squeue.json",
    ],
)
def test_damage_gives_possible_rows_or_a_message_and_never_a_crash(tmp_path, name):
    rng = random.Random(name)
    original = public(name).read_bytes()
    pieces = [
        b"",
        b"\n",
        b",",
        b'"',
        b"-",
        b" ",
        b"|",
        b"9" * 30,
        b"1e999",
        b"\xff",
        b"{",
        b"nan",
        "\u0663".encode(),
    ]
    survived = 0
    for _ in range(40):
        data = bytearray(original)
        for _ in range(rng.randrange(1, 5)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 7])] = rng.choice(pieces)
        with contextlib.suppress(InputError):
            found = read(saved(tmp_path / "file", bytes(data)))
            assert all(
                0 <= (row["utilization"] or 0) <= 1 for row in found["gpu_samples"] + found["storage_samples"]
            )
            survived += 1
    assert survived
