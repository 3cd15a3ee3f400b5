"""`hoplens collect host` as users run it: the real NVML binding, the real node_exporter, and fio."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hoplens_collectors import http_client
from hoplens_collectors.storage.block import Disks
from hoplens_schemas.site.telemetry import Server
from tests.support import machines, needs
from tests.support.cli import hoplens
from tests.support.telemetry import check, read, saved, take

GIB = 2**30
PATIENT = "[telemetry]\ntimeout_s = 120"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    needs.program("cc")
    return tmp_path_factory.mktemp("nvml")


def collect(folder, *flags, env=None, site=PATIENT):
    config, out = saved(folder / "site.toml", site), folder / "out"
    flags = ("--count", 2, "--interval", 0.3, "--node", "n", "--listen", 0, "--config", config, *flags)
    done = hoplens("collect", "host", *flags, "--out", out, env=env)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    return read(out)


def with_gpus(folder, library, fault="", *flags, **settings):
    return collect(
        folder, "--root", folder, *flags, env=machines.nvml_environment(library, 2, fault), **settings
    )


def status(found, source):
    return [row for row in found["telemetry_sources"] if row["source"] == source][-1]


def test_nvml_through_the_real_binding(tmp_path, library):
    machines.write(tmp_path, {"proc/1000/cgroup": "0::/slurm/uid_1/job_42/step_0"})
    found = with_gpus(tmp_path, library, "xid")
    *_, busy, idle = found["gpu_samples"]
    check(
        busy, uuid="GPU-00000000", gpu_index=0, model="NVIDIA H100", pci_address="0000:1a:00.0", jobs=["42"]
    )
    check(busy, utilization=0.75, memory_busy=0.25, memory_used_bytes=20 * GIB, memory_total_bytes=80 * GIB)
    check(busy, power_watts=631.95, power_limit_watts=700.0, temperature_c=59.0, memory_temperature_c=54.0)
    check(busy, sm_clock_mhz=1980.0, memory_clock_mhz=2619.0, ecc_corrected_total=12, ecc_uncorrected_total=0)
    check(busy, pcie_generation=4, pcie_max_generation=5, pcie_width=8, pcie_max_width=16, pcie_replays=3)
    check(busy, throttled=True, throttle_reasons=["power_cap", "software_thermal"], nvlink_errors=2)
    check(
        busy,
        nvlink_tx_bytes_per_s=1_024_000 / busy["interval_s"],
        nvlink_rx_bytes_per_s=2_048_000 / busy["interval_s"],
    )
    check(idle, throttled=False, throttle_reasons=["idle"], jobs=[])
    [event] = found["gpu_events"]
    check(event, uuid="GPU-00000001", xid=31, source="nvml", onset_known=True)


GPM = """import json, time
from hoplens_collectors.gpu.nvml import Nvml
source = Nvml(lambda pid: None)
samples = [[row for _, row in source()] for _ in range(3) if not time.sleep(0.11)]
print(json.dumps(samples))"""


def three_samples(library, fault):
    environment = os.environ | machines.nvml_environment(library, 2, fault)
    return json.loads(
        subprocess.run([sys.executable, "-c", GPM], env=environment, capture_output=True, check=True).stdout
    )


def test_tensor_activity_and_mig_instances(library):
    first, _, (parent, small, other, whole) = three_samples(library, "mig")
    assert [row.get("tensor_active") for row in first] == [None] * 4
    check(whole, graphics_active=0.1, sm_active=0.2, sm_occupancy=None, tensor_active=0.5, dram_active=1.0)
    check(whole, pcie_tx_bytes_per_s=200.0 * 2**20, pcie_rx_bytes_per_s=210.0 * 2**20)
    check(parent, mig_instance="", utilization=None, power_watts=631.95)
    check(small, uuid=parent["uuid"], mig_instance="7", mig_profile="1g.10gb", memory_used_bytes=2 * GIB)
    assert [row["tensor_active"] for row in (small, other)] == [0.57, 0.58]


def test_an_old_driver_gives_what_it_has(library):
    row = three_samples(library, "old")[-1][0]
    check(row, tensor_active=None, memory_used_bytes=21 * GIB, throttled=True, utilization=0.75)


def test_a_gpu_that_falls_off_the_bus_is_one_event_and_the_other_goes_on(library):
    samples = three_samples(library, "lost")
    assert [[(row["uuid"][-1], row.get("xid")) for row in rows] for rows in samples] == [
        [("0", None), ("1", None)],
        [("0", None), ("1", 79)],
        [("0", None)],
    ]


def test_xid_154_takes_its_action_from_the_driver(library):
    check(three_samples(library, "reset")[0][-1], xid=154, action="reset_gpu")


LIFE = """import json, os, shutil, sys, time
from hoplens_collectors.gpu.nvml import Nvml
root, library = sys.argv[1:]
now, steps = [0], []
time.monotonic = lambda: now[0]
source = Nvml(lambda pid: None, root)

def step(seconds, fault):
    now[0] += seconds
    os.environ["TEST_FAULT"] = fault
    try:
        found = len(source())
    except Exception as error:
        found = str(error)
    held = any(os.path.realpath(f"/proc/self/fd/{n}") == "/dev/zero" for n in os.listdir("/proc/self/fd"))
    steps.append([found, held, "libnvidia-ml" in open("/proc/self/maps").read()])

step(0, "")
shutil.copytree(library, f"{root}/run/nvidia/driver/usr/lib/x86_64-linux-gnu")
for seconds, fault in zip((30, 30, 1, 20, 20, 30, 99), "none,idle,idle,idle,none,,".split(",")):
    step(seconds, fault)
print(json.dumps(steps))"""


def test_a_driver_that_comes_late_is_found_and_is_let_go_while_the_gpus_are_idle(tmp_path, library):
    environment = os.environ | machines.nvml_environment(library, 2) | {"LD_LIBRARY_PATH": ""}
    command = [sys.executable, "-c", LIFE, tmp_path, library]
    steps = json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
    if steps[0][0] != "NVML Shared Library Not Found":
        pytest.skip("this machine has a driver of its own")
    rows, device_held, library_loaded = zip(*steps[1:], strict=True)
    assert rows == ("Driver Not Loaded", 2, 0, 2, "Driver Not Loaded", 2, 2)
    assert device_held == (False, False, False, False, False, True, True)
    assert library_loaded == (False, True, True, True, False, True, True)


def test_a_hung_nvml_call_times_out_and_the_collector_still_ends(tmp_path, library):
    machines.write(tmp_path, {"proc/meminfo": "MemTotal: 4 kB"})
    found = with_gpus(tmp_path, library, "hang", "--count", 6, site="[telemetry]\ntimeout_s = 1")
    assert status(found, "nvml")["status"] == "timeout"
    assert found["host_samples"][-1]["time"] > max((row["time"] for row in found["gpu_samples"]), default=0)


def test_no_driver_is_no_failure(tmp_path, library):
    check(status(with_gpus(tmp_path, library, "none"), "nvml"), status="absent", error="Driver Not Loaded")


def test_debians_node_exporter_agrees_with_proc(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [
        f"--collector.{name}"
        for name in ("disable-defaults", "cpu", "stat", "meminfo", "diskstats", "time", "uname")
    ]
    command = [needs.program("prometheus-node-exporter"), f"--web.listen-address={address}", *flags]
    server = Server(url=f"http://{address}/metrics")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as exporter:
        try:
            while True:
                assert exporter.poll() is None
                try:
                    first = http_client.request(server, 60)
                    break
                except OSError:
                    time.sleep(0.05)
            live = collect(tmp_path, "--root", tmp_path, "--scrape", f"node={server.url}")
            pages = saved(tmp_path / "saved.prom", first + http_client.request(server, 60))
        finally:
            exporter.terminate()
    memory = int(Path("/proc/meminfo").read_text().split()[1]) * 1024
    for found, node in ((live, "n"), (read(pages), os.uname().nodename)):
        host, disk = found["host_samples"][-1], found["storage_samples"][-1]
        check(host, node=node, memory_total_bytes=memory, cpus=os.cpu_count())
        assert 0 <= host["cpu_busy"] <= 1
        assert host["context_switches_per_s"] > 0
        assert (disk["device"] in os.listdir("/sys/class/block"), disk["read_iops"] >= 0) == (True, True)


def test_iops_and_latency_are_within_a_tenth_of_fios(tmp_path):
    """On a loop device of its own, so that nothing else adds to its counters."""
    needs.root()
    fio, losetup = needs.program("fio"), needs.program("losetup")
    # What fio waits for a CPU would count in its latency and not in the device's.
    promptly = [needs.program("chrt"), "--fifo", "1"]
    if subprocess.run([*promptly, "true"]).returncode:
        needs.missing("needs real-time scheduling")
    backing = saved(tmp_path / "disk", os.urandom(32 << 20))
    attach = [losetup, "--find", "--show", "--direct-io=on", backing]
    device = subprocess.run(attach, capture_output=True, text=True, check=True).stdout.strip()
    job = "--name=a --rw=randread --bs=512k --numjobs=32 --thread --group_reporting --direct=1 --runtime=2"
    command = [*promptly, fio, *job.split(), "--time_based", f"--filename={device}", "--output-format=json"]
    try:
        # A loop device that was never used is not reported.
        with open(device, "rb") as disk:
            disk.read(1)
        for _ in range(5):
            source = Disks("")
            source()
            report = subprocess.run(command, capture_output=True, check=True).stdout
            theirs = json.loads(report)["jobs"][0]["read"]
            ours = take(source)[Path(device).name]
            # The interval also holds fio's start-up, in which the device was idle.
            iops = ours["read_iops"] * ours["interval_s"] / (theirs["runtime"] / 1000)
            ratios = (iops / theirs["iops"], ours["read_latency_ms"] / (theirs["lat_ns"]["mean"] / 1e6))
            print(f"{theirs['iops']:.0f} IOPS by fio; our IOPS and latency over fio's: {ratios}")
            if ratios == pytest.approx((1, 1), abs=0.1):
                break
    finally:
        subprocess.run([losetup, "--detach", device], check=True)
    assert ratios == pytest.approx((1, 1), abs=0.1)


SLIM = """import os, sys
class Missing:
    def find_spec(self, name, *_):
        if name in {absent}:
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Missing())
sys.modules["rich"] = None  # some releases of Typer ask whether it is there
from hoplens.cli import main
main()"""


def test_it_runs_without_privilege_and_without_the_heavy_packages(tmp_path):
    absent = (
        "numba",
        "numpy",
        "pandas",
        "faust",
        "chdb",
        "clickhouse_connect",
        "aiohttp",
        "aiokafka",
        "rich",
    )
    powerless = [needs.program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    command = [
        *powerless,
        sys.executable,
        "-c",
        SLIM.format(absent=absent),
        "collect",
        "host",
        "--count",
        "2",
    ]
    flags = [
        "--interval",
        "0.3",
        "--listen",
        "0",
        "--out",
        tmp_path / "out",
        "--config",
        saved(tmp_path / "s", PATIENT),
    ]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = read(f"10.0.2.5={tmp_path}/out")
    assert {row["status"] for row in found["telemetry_sources"]} <= {"ok", "absent"}
    check(found["host_samples"][-1], node="10.0.2.5", cpus=os.cpu_count())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--interval", "nan"), "--interval: expected seconds"),
        (("--count", 0), "--count: expected 1 or more"),
        (("--root", "missing"), "--root missing: no such directory"),
        (("--scrape", "a=localhost:9400"), "--scrape: expected an http or https URL"),
        (("--listen", 0), "give --kafka ADDR or --out FILE"),
    ],
)
def test_a_wrong_flag_exits_2_with_one_message(tmp_path, flags, message):
    done = hoplens("collect", "host", *flags, cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith(f"hoplens: {message}")
