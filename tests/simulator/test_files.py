"""The simulator's files, judged by other people's readers."""

import filecmp
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hoplens.cli.simulate import simulate as simulate_command
from hoplens.simulator import FAULT_KINDS, Fault, Scenario, simulate
from hoplens_schemas.errors import InputError
from tests.support import needs
from tests.support.cli import hoplens

SHORT = Scenario(seed=1, duration_s=40)


def tshark(path, condition, *fields):
    options = ("-o", "tcp.check_checksum:TRUE", "-o", "ip.check_checksum:TRUE", "-Y", condition, "-Tfields")
    command = [needs.program("tshark"), "-r", path, *options, *(f"-e{field}" for field in fields)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return [line.split("\t") for line in done.stdout.splitlines()]


def contents(simulation):
    return sorted(path.relative_to(simulation.folder) for path in simulation.folder.rglob("*.*"))


def test_same_seed_gives_the_same_bytes_and_another_does_not(tmp_path):
    a, b, c = (simulate(tmp_path / str(n), replace(SHORT, seed=seed)) for n, seed in enumerate((1, 1, 2)))
    assert filecmp.cmpfiles(a.folder, b.folder, contents(a), shallow=False)[0] == contents(b)
    assert not filecmp.cmp(a.taps["edge"], c.taps["edge"], shallow=False)


def test_tshark_finds_sound_tcp_tls_and_http(tmp_path):
    simulation = simulate(tmp_path, replace(SHORT, snaplen=65_535))
    fields = (
        "_ws.expert.severity",
        "tcp.checksum.status",
        "tls.handshake.type",
        "http.request.uri",
        "tcp.srcport",
    )
    rows = tshark(simulation.taps["cluster"], "tcp", *fields, "ip.src", "tcp.analysis.flags")
    severities, checksums, hellos, routes, ports, sources, oddities = zip(*rows, strict=True)
    note = 0x400000
    assert max(int(level) for levels in severities for level in levels.split(",") if level) == note
    assert set(checksums) == {"1"}
    assert set(oddities) == {""}
    assert Counter(hellos)["1"] == Counter(hellos)["2"] > 10
    assert {"/health", "/kv/block", "/v1/chat/completions"} <= set(routes)
    senders = set(zip(sources, ports, strict=True))
    assert {(r["client_ip"], str(r["client_port"])) for r in simulation.truth()["requests"]} <= senders


def test_loss_happens_between_the_taps_and_only_during_its_fault(tmp_path):
    simulation = simulate(tmp_path, replace(SHORT, faults=(Fault("switch_loss", 15, 10),)))
    repeats = {
        tap: tshark(
            simulation.taps[tap], "tcp.analysis.retransmission && tcp.srcport == 443", "frame.time_epoch"
        )
        for tap in ("edge", "cluster")
    }
    gaps = tshark(simulation.taps["edge"], "tcp.analysis.lost_segment && tcp.srcport == 443", "frame.number")
    times = np.array(repeats["cluster"], float) - SHORT.start.timestamp()
    assert len(times) > 20
    assert 15 < times.min() < times.max() < 35
    assert len(gaps) == pytest.approx(len(times), rel=0.2)


def test_telemetry_is_prometheus_text_whose_counters_only_rise(tmp_path):
    simulation = simulate(
        tmp_path, replace(SHORT, faults=(Fault("dead_collector", 10, 10, node="sim-gpu-2"),))
    )
    for path in simulation.telemetry.glob("*/*.prom"):
        series = {}
        for family in text_string_to_metric_families(path.read_text()):
            for sample in family.samples:
                key = (family.type, sample.name, *sample.labels.items())
                series.setdefault(key, []).append(sample.value)
        assert {len(values) for values in series.values()} == {6 if path.parent.name == "sim-gpu-2" else 8}
        assert all(values == sorted(values) for key, values in series.items() if key[0] == "counter")


def test_every_kind_of_fault_changes_what_the_sources_write(tmp_path):
    scenario = replace(SHORT, duration_s=30, gateway=True, sessions_per_minute=8)
    healthy = simulate(tmp_path / "healthy", scenario)
    for kind in FAULT_KINDS:
        faulty = simulate(tmp_path / kind, replace(scenario, faults=(Fault(kind, 5, 20),)))
        changed = filecmp.cmpfiles(healthy.folder, faulty.folder, contents(healthy), shallow=False)[1]
        assert {path.suffix for path in changed} & {".pcap", ".prom"}, kind
        assert faulty.truth()["faults"][0]["hop"] == FAULT_KINDS[kind].hop


def test_simulator_imports_nothing_that_it_tests():
    code = "import sys, hoplens.simulator; print({name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "numpy" in loaded
    assert "hoplens_collectors" not in loaded
    assert "hoplens_streams" not in loaded


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("meteor:1:2", "no fault is called 'meteor'"),
        ("xid:1", "expected KIND:START_S:DURATION_S"),
        ("xid:1:nan", "a duration above 0"),
        ("xid:1:2:0", "expected a strength"),
        ("xid:1:2:1:gpu-9", "no node 'gpu-9'"),
        ("gateway:1:2", "has no gateway"),
    ],
)
def test_wrong_fault_is_named(text, message):
    with pytest.raises(InputError, match=message):
        Scenario(faults=(Fault.parse(text),))


def test_command_writes_a_folder_and_overwrites_none(tmp_path):
    arguments = (
        "simulate",
        tmp_path,
        "--minutes",
        "0.2",
        "--fault",
        "xid:1:5:1:sim-gpu-1",
        "--kv-retention",
        "U2=90",
    )
    assert f"--tap edge={tmp_path}/edge.pcap" in hoplens(*arguments).stdout
    again = hoplens(*arguments)
    assert (again.returncode, again.stdout) == (2, "")
    assert "not empty" in again.stderr


def test_fault_that_would_never_strike_is_refused(tmp_path):
    with pytest.raises(InputError, match="starts at 300 s, after --minutes 2"):
        simulate_command(tmp_path, minutes=2, fault=["xid:300:60"])


def test_fabric_adds_roce_and_pause_frames_in_order_and_leaves_the_rest_alone(tmp_path):
    faults = (
        Fault("rdma_access_errors", 10, 4, node="sim-gpu-1"),
        Fault("pfc_storm", 20, 4, node="sim-gpu-2"),
    )
    plain = simulate(tmp_path / "plain", replace(SHORT, faults=faults))
    full = simulate(tmp_path / "full", replace(SHORT, faults=faults, fabric=True))
    fields = (
        "frame.time_epoch",
        "ip.checksum.status",
        "tcp.seq_raw",
        "infiniband.aeth.syndrome",
        "macc.opcode",
    )
    before, after = (tshark(simulation.taps["cluster"], "frame", *fields) for simulation in (plain, full))
    assert [row for row in after if row[2]] == before
    assert [row[0] for row in after] == sorted(row[0] for row in after)
    added = Counter((row[1], row[3], row[4]) for row in after if not row[2])
    assert (added["1", "98", ""], added["", "", "0x0101"]) == (2, 2)
    assert added["1", "", ""] == added["1", "31", ""] + 2
