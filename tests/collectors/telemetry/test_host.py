from pathlib import Path

import pytest

from hoplens_collectors.host.interrupts import Interrupts
from hoplens_collectors.host.pcie import Pcie
from hoplens_collectors.host.system import System
from tests.support import machines
from tests.support.telemetry import check, public, take


def test_cpu_time_interrupts_run_queue_and_memory(tmp_path, clock):
    def proc(n):
        cpus = {
            "": (60, 0, 20, 200, 20, 20, 60, 20),
            0: (60, 0, 20, 0, 20, 20, 60, 20),
            1: (0, 0, 0, 200, 0, 0, 0, 0),
        }
        lines = [f"cpu{cpu} " + " ".join(str(n * t) for t in times) + " 55 0" for cpu, times in cpus.items()]
        lines += [f"intr {n * 900} 1 2", f"ctxt {n * 50}", "procs_running 7", f"softirq {n * 30} 1"]
        return {
            "proc/stat": "\n".join(lines),
            "proc/schedstat": f"version 15\ncpu0 0 0 0 0 0 0 99 {n * 6_000_000} {n * 4}\ndomain0 3 1 2 3",
            "proc/meminfo": "MemTotal: 1000 kB\nMemAvailable:  250 kB\nSwapTotal: 8 kB\nSwapFree: 6 kB",
            "proc/vmstat": f"pgmajfault {n * 3}\noom_kill {n}",
        }

    machines.write(tmp_path, proc(1))
    source = System(str(tmp_path))
    check(take(source)[None], cpu_busy=None, oom_kills=None, memory_available_bytes=256_000)
    machines.write(tmp_path, proc(2))
    clock(2)
    row = take(source)[None]
    check(row, cpus=2, cpu_busy=0.45, cpu_iowait=0.05, cpu_irq=0.05, cpu_softirq=0.15, cpu_steal=0.05)
    check(row, busiest_cpu_irq=0.4, interrupts_per_s=450.0, softirqs_per_s=15.0, context_switches_per_s=25.0)
    check(row, runnable=7, run_queue_wait_ms=1.5, swap_used_bytes=2048, major_faults=3, oom_kills=1)
    machines.write(tmp_path, proc(1))
    clock()
    check(take(source)[None], cpu_busy=None, interrupts_per_s=None, run_queue_wait_ms=None)


def test_pressure_stalls(tmp_path, clock):
    files = {
        f"proc/pressure/{n}": public(f"proc/pressure-{n}.txt").read_text()
        for n in ("cpu", "io", "memory", "irq")
    }
    machines.write(tmp_path, files)
    source = System(str(tmp_path))
    check(take(source)[None], io_pressure=0.0018)
    later = {n: t.replace("14036781", "14536781").replace("=8494", "=28494") for n, t in files.items()}
    machines.write(tmp_path, later)
    clock(2)
    check(take(source)[None], cpu_pressure=0.25, irq_pressure=0.01, io_pressure_full=0.0, cpu_busy=None)


@pytest.mark.parametrize(
    ("name", "changes", "top"),
    [
        ("x86", {"7434032": "7434932", "398553": "398554"}, "43: ahci"),
        ("aarch64", {"7815": "8715", "3287008667": "3287908667"}, "14: ttyS0"),
    ],
)
def test_the_device_that_interrupts_most_is_named(tmp_path, clock, name, changes, top):
    text = public(f"proc/interrupts-{name}.txt").read_text()
    machines.write(tmp_path, {"proc/interrupts": text})
    source = Interrupts(str(tmp_path))
    assert source() == []
    for before, after in changes.items():
        text = text.replace(before, after)
    machines.write(tmp_path, {"proc/interrupts": text})
    clock(30)
    check(take(source)[None], top_interrupt=top, top_interrupt_per_s=30.0)


def test_a_root_port_wider_than_its_device_is_not_degraded_and_aer_totals_are_counted(unpack):
    root = unpack("pci-link-aer-a")
    source = Pcie(root)
    source()
    errors = Path(root, "sys/devices/pci0000:00/0000:00:1f.6/aer_dev_correctable")
    errors.write_text(errors.read_text().replace("COR 9", "COR 14").replace("RxErr 1", "RxErr 6"))
    links = take(source, "address")
    check(links["0000:01:00.0"], kind="storage", speed_gts=8.0, width=4, max_width=4, degraded=False)
    check(links["0000:01:00.0"], numa_node=None, path=["pci0000:00", "0000:00:02.1"])
    check(links["0000:00:02.1"], kind="bridge", width=4, max_width=8, degraded=None)
    check(links["0000:00:1f.6"], aer_correctable=5, aer_fatal=0, aer_nonfatal=0, width=None, degraded=None)
    check(links["0000:a2:00.0"], kind="nic", numa_node=1, speed_gts=16.0)


def test_the_second_public_pci_tree(unpack):
    links = take(Pcie(unpack("pci-link-aer-b")), "address")
    assert {a: row["kind"] for a, row in links.items() if row["kind"] != "bridge"} == {
        "0000:01:00.0": "storage",
        "0000:45:00.0": "nic",
    }
    check(links["0000:45:00.0"], speed_gts=5.0, width=4, degraded=False)


@pytest.mark.parametrize(
    ("class_id", "slot", "device", "degraded"),
    [
        ("0x030200", {}, {"width": 8}, True),
        ("0x030200", {}, {"speed": 2}, None),
        ("0x030200", {"max_speed": 16}, {"speed": 16}, True),
        ("0x030200", {}, {"width": 63}, None),
        ("0x020700", {}, {"speed": 16}, True),
        ("0x020700", {}, {}, False),
    ],
    ids=["narrow", "idle gpu", "slow slot", "off the bus", "slow nic", "healthy"],
)
def test_a_link_below_its_speed_or_width(tmp_path, class_id, slot, device, degraded):
    port = "pci0000:00/0000:00:01.0"
    files = machines.pci_device(f"{port}/0000:1a:00.0", class_id, **device)
    machines.write(tmp_path, files | machines.pci_device(port, "0x060400", **slot))
    assert take(Pcie(str(tmp_path)), "address")["0000:1a:00.0"]["degraded"] is degraded


def test_devices_are_named_and_a_switchs_narrow_uplink_shows(tmp_path):
    up = "pci0000:00/0000:00:01.0/0000:01:00.0"
    paths = [f"{up}/0000:02:00.0/0000:1a:00.0", f"{up}/0000:02:01.0/0000:1b:00.0", "pci0000:00/0000:00:05.0"]
    files = machines.pci_device(up, "0x060400", width=8) | machines.pci_device(
        paths[0], "0x030200", numa_node=1
    )
    files |= machines.pci_device(paths[1], "0x020000", "0x14e4") | machines.pci_device(
        paths[2], "0x030000", "0x1a03"
    )
    files[f"sys/devices/{paths[1]}/infiniband/bnxt_re0/node_type"] = "1: CA"
    files["proc/driver/nvidia/gpus/0000:1a:00.0/information"] = (
        "Model: \t H100\nGPU UUID: \t GPU-12ab\nIRQ: 9"
    )
    machines.write(tmp_path, files)
    (tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    for path in paths:
        (tmp_path / "sys/bus/pci/devices" / Path(path).name).symlink_to(f"../../../devices/{path}")
    links = take(Pcie(str(tmp_path)), "address")
    check(links["0000:1a:00.0"], kind="gpu", name="GPU-12ab", numa_node=1, path=paths[0].split("/")[:-1])
    check(links["0000:1b:00.0"], kind="rnic", name="bnxt_re0")
    assert [address for address, row in links.items() if row["degraded"]] == ["0000:01:00.0"]
    assert "0000:00:05.0" not in links
