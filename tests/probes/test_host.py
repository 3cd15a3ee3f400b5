"""The host probe, on stand-ins that print nvbandwidth's and perftest's formats."""

import json
import os
import sys

import pytest

from hoplens_collectors.probes import host, tools

NVBANDWIDTH = """
import json, os, sys
gpus, speeds = os.environ["CUDA_VISIBLE_DEVICES"].split(","), json.loads(os.environ["SPEEDS"])
print(" ".join(gpus), file=open(os.environ["CALLS"], "a"))
numa = int(os.environ.get("NUMA", 0))
def cell(case, row, column):
    if case.startswith("device_to_device"):
        rate = min(speeds.get(f"peer {gpu}", 276.2) for gpu in (row, column))
        return "N/A" if row == column else str(800 if "latency" in case else rate)
    far = int(column) // 4 != numa
    return str(700 + 200 * far if "latency" in case else min(speeds.get(column, 26.0), 17.5 if far else 99))
cases = [word for word in sys.argv[1:] if not word.startswith("-")]
print(json.dumps({"nvbandwidth": {"testcases": [
    {"name": case, "status": "Passed", "bandwidth_matrix": [
        [cell(case, row, column) for column in gpus] for row in (gpus if "device_to_device" in case else "0")
    ]} for case in cases]}}, indent=3))
"""
NUMACTL = """
import os, sys
assert "--disableAffinity" in sys.argv
os.execvpe(sys.argv[3], sys.argv[3:], os.environ | {"NUMA": sys.argv[2][-1]})
"""
PERFTEST = """
import json, os, sys, time
if sys.argv[-1] != "127.0.0.1":
    time.sleep(60)
rate = json.loads(os.environ["SPEEDS"]).get(sys.argv[2], 388.4)
if sys.argv[0].endswith("bw"):
    print(" #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]")
    print(f" 65536      5000             399.01             {rate} \\t\\t   0.740000")
else:
    print(" #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]"
          "   99% percentile[usec]   99.9% percentile[usec] ")
    print("Conflicting CPU frequency values detected: 1500.000000 != 3100.000000. CPU Frequency is not max.")
    print(" 2       1000          1.61           4.02         1.75     \\t       1.80"
          "        \\t0.10   \\t\\t2.11    \\t\\t4.02")
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight GPUs on two NUMA nodes, and four RDMA ports."""
    programs = {
        "nvbandwidth": NVBANDWIDTH,
        "numactl": NUMACTL,
        "ib_write_bw": PERFTEST,
        "ib_write_lat": PERFTEST,
    }
    for name, code in programs.items():
        (tmp_path / name).write_text(f"#!{sys.executable} -S\n{code}")
        (tmp_path / name).chmod(0o755)
    for number in (0, 1):
        (folder := tmp_path / f"sys/devices/system/node/node{number}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{number}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))

    def probe(speeds, busy=(), ports=0):
        monkeypatch.setenv("SPEEDS", json.dumps(speeds))
        gpus = [host.Gpu(str(n), f"GPU {n}", "A100", n // 4, 31.5e9, str(n) in busy) for n in range(8)]
        port = {"port": 1, "state": "active", "rate_bps": 4e11, "link_layer": "InfiniBand", "tx_bytes": 0}
        nics = [
            port | {"device": f"mlx5_{n}", "rx_bytes": 10**10 * (f"mlx5_{n}" in busy)} for n in range(ports)
        ]
        monkeypatch.setattr(host, "read_gpus", lambda _: gpus)
        monkeypatch.setattr(host, "read_ports", lambda _: nics)
        results = host.probe(str(tmp_path))
        return results, [
            text.partition(" slow")[0].removeprefix("a probe found ")
            for _, text in host.findings("a", results)
        ]

    return probe


def test_a_healthy_machine_has_no_slow_link_although_sockets_differ(machine):
    results, found = machine({}, ports=1)
    assert (found, {result.verdict for result in results}, len(results)) == ([], {"ok"}, 32 + 56 + 1)
    assert (results[-1].bytes_per_s, results[-1].latency_ms) == (pytest.approx(48.55e9), 0.00175)


def test_each_slow_link_is_named_once(machine):
    _, found = machine({"2": 6.2, "peer 5": 90, "mlx5_1": 110.5}, ports=3)
    assert found == [
        "the links to other GPUs of GPU 5",
        "the PCIe link of GPU 2",
        "the PCIe link or NIC of mlx5_1/1",
    ]


def test_links_that_are_all_slow_show_against_their_rating(machine):
    results, _ = machine(dict.fromkeys("01234567", 12.0))
    assert {result.detail for result in results} == {"", "12.0 GB/s on a link rated 31.5 GB/s"}


def test_busy_devices_are_not_touched(machine, tmp_path):
    results, found = machine({"3": 1.0, "mlx5_0": 1.0}, busy=("3", "mlx5_0"), ports=1)
    assert (found, [r.target for r in results if r.verdict == "skipped"]) == ([], ["GPU 3", "mlx5_0/1"])
    assert set((tmp_path / "calls").read_text().splitlines()) == {"0 1 2 4 5 6 7"}


def test_a_missing_or_failing_tool_blames_no_link(machine, tmp_path):
    os.remove(tmp_path / "ib_write_bw")
    (tmp_path / "nvbandwidth").write_text('#!/bin/sh\necho \'{"nvbandwidth": {"error": "no driver"}}\'\n')
    results, found = machine({}, ports=1)
    assert (found, [result.verdict for result in results]) == ([], ["skipped"] * 2)
    assert "no driver" in results[0].detail
    assert "cannot run ib_write_bw" in results[1].detail
    with pytest.raises(tools.ToolError, match="printed no"):
        tools.table_value("Couldn't connect", "t_typical[usec]")
