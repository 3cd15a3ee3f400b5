import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hoplens_collectors.rnic.pause import Pauses
from hoplens_collectors.rnic.sysfs import Rnics
from hoplens_collectors.sampling.rows import AbsentError
from hoplens_schemas.errors import InputError
from tests.support import machines, needs
from tests.support.telemetry import WRITTEN_S, check, public, read, saved, take

CLASS = "sys/class/infiniband"


def after(root, changes):
    """The sample that follows these increases. A text replaces the file's content."""
    source = Rnics(str(root))
    source()
    for name, change in changes.items():
        path = Path(root, CLASS, name)
        path.write_text(change if isinstance(change, str) else str(int(path.read_text()) + change))
    return {(row["device"], row["port"]): row for _, row in source()}


def test_netdata_11991_and_rdmatop_13_mlx5_bytes_are_four_times_the_port_data(unpack):
    changes = {"mlx5_0/ports/1/counters/port_rcv_data": 1000, "mlx5_0/ports/1/counters/port_xmit_data": 5}
    ports = after(unpack("infiniband-mlx5-mlx4-hfi1"), changes)
    assert sorted(ports) == [("hfi1_0", 1), ("mlx4_0", 1), ("mlx4_0", 2), ("mlx5_0", 1)]
    check(ports["mlx5_0", 1], rx_bytes=4000, tx_bytes=20, rx_packets=0, state="active", rate_bps=25e9)


def test_node_exporter_966_a_counter_without_a_value_is_absent_and_the_rest_reported(unpack):
    ports = after(unpack("infiniband-mlx4-i40iw"), {"mlx4_0/ports/1/counters/port_rcv_data": 2})
    check(ports["i40iw0", 1], rx_bytes=None, link_downs=None, state="active", rate_bps=10e9)
    check(ports["mlx4_0", 1], rx_bytes=8, link_downs=0)


def test_a_counter_stuck_at_its_maximum_is_unknown(unpack):
    root = unpack("infiniband-mlx4-i40iw")
    machines.write(root, {f"{CLASS}/mlx4_0/ports/1/counters/link_downed": 255})
    ports = after(root, {"mlx4_0/ports/1/counters/port_xmit_discards": "65535"})
    check(ports["mlx4_0", 1], tx_wait_ticks=None, link_downs=None, tx_discards=None, rx_errors=0)


def test_node_exporter_2769_irdma_without_board_id_is_read_beside_mlx5(tmp_path):
    port = f"{CLASS}/irdma0/ports/1"
    files = {f"{port}/hw_counters/{name}": 0 for name in ("ip4InOctets", "ip6InOctets", "cnpSent")}
    machines.write(
        tmp_path, machines.rnic("mlx5_0") | files | {f"{port}/counters/port_rcv_data": "N/A (no PMA)"}
    )
    counters = "irdma0/ports/1/hw_counters"
    ports = after(
        tmp_path, {f"{counters}/ip4InOctets": 7, f"{counters}/ip6InOctets": 2, f"{counters}/cnpSent": 1}
    )
    check(ports["irdma0", 1], rx_bytes=9, cnps_sent=1, state=None)
    check(ports["mlx5_0", 1], rx_bytes=0)


def test_an_h100_node_gives_nine_ports_and_leaves_out_what_it_does_not_count(unpack):
    gains = {"packet_seq_err": 1, "local_ack_timeout_err": 2, "roce_adp_retrans": 4, "out_of_sequence": 8}
    gains |= {"req_cqe_error": 16, "resp_cqe_error": 32, "resp_remote_access_errors": 64}
    gains |= {"rx_icrc_encapsulated": 128, "rnr_nak_retry_err": 256, "out_of_buffer": 512}
    ports = after(
        unpack("infiniband-h100-node"), {f"mlx5_4/ports/1/hw_counters/{n}": v for n, v in gains.items()}
    )
    assert len(ports) == 9
    check(
        ports["mlx5_4", 1], retransmits=7, sequence_naks=1, ack_timeouts=2, out_of_sequence=8, cnps_sent=None
    )
    check(ports["mlx5_4", 1], completion_errors=48, remote_access_errors=64, icrc_errors=128, rate_bps=400e9)
    check(ports["mlx5_4", 1], rnr_naks=256, out_of_buffer=512, ecn_marked=None)
    check(ports["mlx5_bond_0", 1], link_layer="Ethernet", retransmits=0)


def test_efa_counts_bytes_not_words(unpack):
    ports = after(unpack("infiniband-efa"), {"rdmap0s0/ports/1/hw_counters/rx_bytes": 1000})
    check(ports["rdmap0s0", 1], rx_bytes=1000, tx_bytes=0, retransmits=None)


def test_ionic_names_under_the_device_map_to_the_same_columns(tmp_path):
    counters = json.loads(public("nic/rdma-statistic-ionic.json").read_text())[0]
    files = {f"{CLASS}/ionic_0/hw_counters/{name}": value for name, value in counters.items()}
    machines.write(tmp_path, files | {f"{CLASS}/ionic_0/ports/{n}/state": "1: DOWN" for n in (1, 2)})
    gains = {"rx_rdma_ucast_bytes": 10, "rx_rdma_cnp_pkts": 2, "resp_rx_outouf_seq": 3, "rx_rdma_ecn_pkts": 4}
    ports = after(tmp_path, {f"ionic_0/hw_counters/{name}": gain for name, gain in gains.items()})
    check(ports["ionic_0", 1], rx_bytes=10, cnps_handled=2, out_of_sequence=3, ecn_marked=4, state="down")
    check(ports["ionic_0", 2], rx_bytes=None)


def test_a_wrap_gives_the_increase_and_a_reset_gives_null(tmp_path):
    port = "mlx5_0/ports/1"
    machines.write(
        tmp_path, machines.rnic("mlx5_0", 500) | {f"{CLASS}/{port}/hw_counters/np_cnp_sent": 2**32 - 6}
    )
    changes = {
        "hw_counters/np_cnp_sent": "10",
        "counters/port_rcv_data": "3",
        "hw_counters/req_cqe_error": "x",
    }
    ports = after(tmp_path, {f"{port}/{name}": change for name, change in changes.items()})
    check(ports["mlx5_0", 1], cnps_sent=16, rx_bytes=None, tx_bytes=0, completion_errors=None)


def test_devices_come_and_go(tmp_path):
    source = Rnics(str(tmp_path))
    with pytest.raises(AbsentError):
        source()
    machines.write(tmp_path, machines.rnic("mlx5_0") | machines.rnic("mlx5_1"))
    assert list(take(source)) == ["mlx5_0", "mlx5_1"]
    shutil.rmtree(tmp_path / CLASS / "mlx5_0")
    assert list(take(source)) == ["mlx5_1"]
    machines.write(tmp_path, machines.rnic("mlx5_0", 10**9))
    assert {name: row.get("rx_bytes") for name, row in take(source).items()} == {"mlx5_0": None, "mlx5_1": 0}


@pytest.mark.parametrize(
    ("driver", "gains", "expected"),
    [
        ("mlx5", {"rx_global_pause": 5, "rx_pause_ctrl_phy": 5, "rx_global_pause_duration": 900}, (10, 900)),
        (
            "bnxt_en",
            {"rx_pfc_ena_frames_pri0": 1, "rx_pfc_ena_frames_pri3": 4, "rx_pfc_frames": 5}
            | {"pfc_pri0_rx_duration_us": 70, "pfc_pri3_rx_duration_us": 900},
            (10, 900),
        ),
    ],
)
def test_pauses_are_counted_once_and_over_both_members_of_a_bond(tmp_path, driver, gains, expected):
    lines = re.findall(r"(?m)^\s*(\S+): (\d+)$", public(f"nic/ethtool-S-{driver}.txt").read_text())
    statistics = {name: int(value) for name, value in lines}
    port = f"{CLASS}/roce0/ports/1"
    files = {f"{port}/link_layer": "Ethernet", f"{port}/gid_attrs/ndevs/0": "bond0"}
    machines.write(tmp_path, files | {"sys/class/net/bond0/bonding/slaves": "p0 p1"} | machines.rnic("ib0"))
    source = Pauses(str(tmp_path), {"p0": statistics, "p1": statistics}.__getitem__)
    source()
    statistics.update({name: statistics[name] + gain for name, gain in gains.items()})
    [row] = take(source).values()
    check(row, device="roce0", rx_pause_frames=expected[0], rx_pause_us=expected[1], tx_pause_frames=0)


@pytest.mark.parametrize(
    ("driver", "names"),
    [
        ("mlx5", ("rx_discards_phy", "rx_crc_errors_phy", "rx_symbol_err_phy", "link_down_events_phy")),
        ("bnxt_en", ("rx_stat_discard", "rx_fcs_err_frames", "rx_pcs_symbol_err", "link_down_events")),
    ],
)
def test_the_physical_ports_errors_come_from_the_ethernet_driver(tmp_path, driver, names):
    lines = re.findall(r"(?m)^\s*(\S+): (\d+)$", public(f"nic/ethtool-S-{driver}.txt").read_text())
    statistics, port = {name: int(value) for name, value in lines}, f"{CLASS}/roce0/ports/1"
    machines.write(tmp_path, {f"{port}/link_layer": "Ethernet", f"{port}/gid_attrs/ndevs/0": "p0"})
    source = Pauses(str(tmp_path), lambda _: statistics)
    source()
    statistics.update({name: statistics[name] + gain for gain, name in enumerate(names, 1)})
    check(take(source)["roce0"], rx_discards=1, rx_errors=2, symbol_errors=3, link_downs=4, rx_bytes=None)


def test_the_ethtool_interface_gives_what_ethtool_prints_without_privilege():
    needs.root()
    reader = (
        "import json, os; from hoplens_collectors.rnic.ethtool import Statistics; os.setuid(65534); "
        "print(json.dumps(Statistics(lambda name: 'xdp' not in name)('near')))"
    )
    needs.program("ip")
    script = 'ip link add name near index 70 type veth peer name far index 71 && "$0" -c "$1" && "$2" -S near'
    command = [
        needs.program("unshare"),
        "--net",
        "sh",
        "-c",
        script,
        sys.executable,
        reader,
        needs.program("ethtool"),
    ]
    ours, theirs = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n", 1)
    printed = {name: int(value) for name, value in re.findall(r"(\w+): (\d+)", theirs) if "xdp" not in name}
    assert json.loads(ours) == printed
    assert printed["peer_ifindex"] == 71


def test_saved_output_of_ethtool(tmp_path):
    before = public("nic/ethtool-S-mlx5.txt").read_text()
    after = re.sub(r"(rx_discards_phy: )(\d+)", lambda found: f"{found[1]}{int(found[2]) + 7}", before)
    text = f"{WRITTEN_S}\n{before}{WRITTEN_S + 2}\n{after}"
    [row] = read(saved(tmp_path / "ens1.txt", text))["rnic_samples"]
    check(row, device="ens1", rx_discards=7, rx_bytes=0, interval_s=2.0)
    with pytest.raises(InputError, match="a second interface under one date"):
        read(saved(tmp_path / "all.txt", text + before))
