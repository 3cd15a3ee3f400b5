"""CPU and memory of `collect host` on a node with 8 GPUs, 9 RNICs and 8 disks, beside node_exporter.

Both read the same tree once a second, at the same time. The GPUs are those of the tests' NVML library, which
node_exporter does not read. What a real driver spends in the kernel is not in either figure.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from benchmarks.support.pinned import cpu_seconds, peak_bytes
from hoplens_collectors.publish.recording import read_recording
from tests.support import machines

WARM_UP_S = 5
CPUS = 128
PEER_COLLECTORS = ("cpu", "stat", "meminfo", "vmstat", "pressure", "schedstat", "diskstats", "infiniband")


def build_tree(root: Path) -> None:
    files = {
        "proc/diskstats": "\n".join(f"259 {n} nvme{n}n1" + " 123456789" * 17 for n in range(8)),
        "proc/schedstat": "version 15\n" + "\n".join(f"cpu{n}" + " 123456789" * 9 for n in range(CPUS)),
        "proc/self/mountstats": "device proc mounted on /proc with fstype proc",
    }
    for name in ("meminfo", "vmstat", "interrupts", "pressure/cpu", "pressure/io", "pressure/memory"):
        if Path("/proc", name).exists():
            files[f"proc/{name}"] = Path("/proc", name).read_text().rstrip()
    for n in range(9):
        files |= machines.rnic(f"mlx5_{n}", 1234)
        files |= {f"sys/class/infiniband/mlx5_{n}/{name}": "1" for name in ("board_id", "fw_ver", "hca_type")}
        port = f"pci0000:{n}0/0000:{n}0:01.0"
        switch = f"{port}/0000:{n}1:00.0"
        files |= machines.pci_device(port, "0x060400") | machines.pci_device(switch, "0x060400")
        for slot, class_id in enumerate(("0x020700", "0x030200", "0x010802")[: 3 if n < 8 else 1]):
            files |= machines.pci_device(f"{switch}/0000:{n}2:0{slot}.0", "0x060400")
            files |= machines.pci_device(f"{switch}/0000:{n}2:0{slot}.0/0000:{n}{3 + slot}:00.0", class_id)
    machines.write(root, files)
    advance(root, 0)


def advance(root: Path, second: int) -> None:
    lines = [f"cpu{n}" + f" {1_000_000 + 12 * second}" * 10 for n in ("", *range(CPUS))]
    lines += [f"intr {second}" + " 0" * 2000, f"ctxt {second}", "procs_running 9", "softirq" + " 1" * 11]
    machines.write(root, {"proc/stat": "\n".join(lines)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="how long to measure")
    parser.add_argument("--kafka", metavar="ADDR", help="publish to this broker instead of a file")
    parser.add_argument("--python", default=sys.executable, help="the Python of the install to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        root, out = Path(folder), Path(folder, "out")
        build_tree(root)

        def start(*command: object, **environment: str) -> subprocess.Popen[bytes]:
            words = list(map(str, command))
            process = subprocess.Popen(
                words, env=os.environ | environment, cwd=root, stderr=subprocess.DEVNULL
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        target = ("--kafka", arguments.kafka) if arguments.kafka else ("--out", out)
        command = (
            arguments.python,
            "-m",
            "hoplens",
            "collect",
            "host",
            "--root",
            root,
            "--listen",
            0,
            *target,
        )
        processes = {"hoplens collect host": start(*command, **machines.nvml_environment(root, 8))}
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        if peer := shutil.which("prometheus-node-exporter"):
            flags = [f"--path.procfs={root}/proc", f"--path.sysfs={root}/sys", "--collector.disable-defaults"]
            flags += [f"--collector.{name}" for name in PEER_COLLECTORS]
            processes["node_exporter"] = start(peer, f"--web.listen-address={address}", *flags)
        time.sleep(WARM_UP_S)
        began, before = time.monotonic(), {name: cpu_seconds(p.pid) for name, p in processes.items()}
        for second in range(1, arguments.seconds + 1):
            advance(root, second)
            if peer:
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with direct.open(f"http://{address}/metrics") as response:
                    response.read()
            time.sleep(max(began + second - time.monotonic(), 0))
        elapsed = time.monotonic() - began
        for name, process in processes.items():
            share = (cpu_seconds(process.pid) - before[name]) / elapsed
            print(f"{name:22} {share:6.2%} of one core  {peak_bytes(process.pid) / 1e6:5.0f} MB at most")
        stack.close()
        if not arguments.kafka:
            last = {m.batch.record.name: len(m.batch.table) for m in read_recording(out) if m.batch}
            print(
                "rows in the last sample:", ", ".join(f"{rows} {name}" for name, rows in sorted(last.items()))
            )


if __name__ == "__main__":
    main()
