"""`analyze --telemetry`, by the commands that users type."""

import json

from tests.support import machines, needs
from tests.support.cli import hoplens, query
from tests.support.telemetry import saved


def test_what_collect_host_wrote_is_analyzed_without_a_capture(tmp_path, unpack):
    root, out, db = unpack("infiniband-h100-node"), tmp_path / "host.out", tmp_path / "db"
    machines.write(root, {"proc/diskstats": "8 0 sda" + " 5" * 11})
    done = hoplens("collect", "host", "--root", root, "--count", 2, "--interval", 0.5, "--out", out)
    assert done.returncode == 0, done.stderr
    done = hoplens("analyze", "--telemetry", f"gpu-1={out}", "--db", db)
    assert done.returncode == 0, done.stderr
    counts = """SELECT node, count() AS ports, max(rx_bytes) = 0 AS idle,
        (SELECT groupArray(device) FROM storage_samples) AS disks FROM rnic_samples GROUP BY node"""
    [row] = query(db, counts)
    assert (row["node"], int(row["ports"]), row["idle"], row["disks"]) == ("gpu-1", 9, 1, ["sda"])


def test_real_requests_get_the_sample_before_them_until_it_is_stale(tmp_path):
    corpus = needs.shared("corpus", "stream-plain")
    truth = json.loads((corpus / "truth.json").read_text())
    first = truth["requests"][0]["start_ns"] // 10**9
    lines = (
        f"{first + second}, {gpu}, {second * 2 + gpu * 10} %\n" for second in range(12) for gpu in (0, 1)
    )
    saved(tmp_path / "files/gpu.csv", "timestamp, index, utilization.gpu [%]\n" + "".join(lines))
    saved(tmp_path / "files/jobs", f"JobID|Start|End|NodeList\n7|{first + 10}|{first + 20}|gpu-1\n")
    site = f'[telemetry]\nmax_age_s = 5\n[nodes.gpu-1]\nendpoints = "{truth["servers"][0]}"'
    flags = ("--config", saved(tmp_path / "site.toml", site), "--db", tmp_path / "db")
    done = hoplens("analyze", corpus / "edge.pcap.gz", "--telemetry", tmp_path / "files", *flags)
    assert done.returncode == 0, done.stderr
    rows = query(
        tmp_path / "db",
        f"SELECT toInt32(toUnixTimestamp64Milli(start) - {first}000) AS ms, gpu_age_ms, jobs, "
        "toInt32(round(gpu_utilization * 100)) AS percent FROM requests ORDER BY start",
    )
    assert len(rows) >= len(truth["requests"])
    for row in rows:
        sampled = min(row["ms"] // 1000, 11)
        fresh = (sampled * 2 + 5, row["ms"] - sampled * 1000) if 0 <= row["ms"] < 16_000 else (None, None)
        assert (row["percent"], row["gpu_age_ms"]) == fresh
        assert row["jobs"] == ["7"] * (10_000 <= row["ms"] < 20_000)
    assert {(row["percent"] is None, bool(row["jobs"])) for row in rows} == {
        (False, False),
        (False, True),
        (True, True),
        (True, False),
    }
