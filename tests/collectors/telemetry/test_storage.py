import os
import subprocess

import pytest

from hoplens_collectors.storage.block import Disks
from hoplens_collectors.storage.nfs import NfsMounts, parse_mountstats
from hoplens_schemas.errors import InputError
from tests.support import machines, needs
from tests.support.telemetry import WRITTEN_S, check, public, read, saved, take


def resample(root, source, name, before, after, clock):
    machines.write(root, {name: before})
    source = source(str(root))
    source()
    machines.write(root, {name: after})
    clock(2)
    return source


@pytest.mark.parametrize("name", ["diskstats-a.txt", "diskstats-b.txt"])
def test_rows_of_every_width_give_rates_and_latency(tmp_path, clock, name):
    before = public(f"proc/{name}").read_text()
    gains = [200, 0, 4000, 500, 50, 0, 800, 200, 3, 1000, 6000]
    lines = [line.split() for line in before.splitlines()]
    after = (c[:3] + [str(int(n) + g) for n, g in zip(c[3:], gains, strict=False)] + c[14:] for c in lines)
    disks = take(resample(tmp_path, Disks, "proc/diskstats", before, "\n".join(map(" ".join, after)), clock))
    for device in ("sda", "nvme0n1", "sdb", "sdc"):
        check(disks[device], read_iops=100.0, write_iops=25.0, read_latency_ms=2.5, write_latency_ms=4.0)
        check(disks[device], read_bytes_per_s=1_024_000.0, write_bytes_per_s=204_800.0, queue_depth=3.0)
        check(disks[device], in_flight=3, utilization=0.5, interval_s=2.0)
    assert [disks[name]["kind"] for name in ("sda", "nvme0n1", "dm-0")] == ["block", "nvme", "stacked"]
    assert not {"sda1", "nvme0n1p1", "mmcblk0p2"} & disks.keys()


def test_telegraf_17408_busy_time_that_wraps_gains_16_ms(tmp_path, clock):
    line = "8 0 sda {} 0 0 9 0 0 0 0 0 {} 0"
    source = resample(
        tmp_path, Disks, "proc/diskstats", line.format(7, 4294967290), line.format(7, 10), clock
    )
    check(take(source)["sda"], utilization=0.008, read_iops=0.0, read_latency_ms=None)


def test_a_disk_that_was_replaced_gives_null_and_not_a_spike(tmp_path, clock):
    before, after = "8 0 sda" + " 900000" * 11, "8 0 sda" + " 3" * 11 + "\nnot a disk"
    disk = take(resample(tmp_path, Disks, "proc/diskstats", before, after, clock))["sda"]
    check(disk, read_iops=None, read_latency_ms=None, queue_depth=None, utilization=None)


def test_nvme_over_fabrics_is_told_by_its_transport_and_paths_are_not_counted_twice(tmp_path):
    names = ("nvme0n1", "nvme1n1", "nvme2n1", "nvme2c3n1", "loop0")
    files = {f"sys/class/nvme/nvme{n}/transport": way for n, way in ((0, "pcie"), (1, "tcp"), (3, "rdma"))}
    machines.write(tmp_path, files | {"proc/diskstats": "\n".join(f"259 0 {n}" + " 0" * 17 for n in names)})
    kinds = {name: row["kind"] for name, row in take(Disks(str(tmp_path))).items()}
    assert kinds == {"nvme0n1": "nvme", "nvme1n1": "nvme-of", "nvme2n1": "stacked", "nvme2c3n1": "nvme-of"}


MOUNT = """device {export} mounted on {point} with fstype nfs4 statvers=1.1
\topts:\trw,vers=4.1,mountproto=udp,proto=rdma,port=20049
\txprt:\trdma 0 0 1093 11 0 6 6 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0
\tper-op statistics
\t        NULL: 1 1 0 44 24 0 0 0 0
"""


def test_node_exporter_1642_and_2749_nine_columns_over_rdma_are_read():
    [mount] = parse_mountstats(MOUNT.format(export="s:/a", point=r"/my\040models"))
    assert (mount.export, mount.protocol, mount.points) == ("s:/a", "nfs4.1/rdma", ["/my models"])
    check(mount.operations["NULL"], ops=1, sent=44, errors=0)


def test_nfs_mounts_give_rates_latency_and_retransmissions(tmp_path, clock):
    before = public("proc/mountstats-nfs3-nfs4.txt").read_text()
    after = before.replace(
        "READ: 9797 9797 0 1000 2000 71 7953 8200", "READ: 9807 9810 1 1100 6000 71 8000 8500"
    )
    mounts = take(resample(tmp_path, NfsMounts, "proc/self/mountstats", before, after, clock))
    assert len(mounts) == 4
    mount = mounts["2.2.2.2:/nfsdata/"]
    check(mount, read_iops=5.0, read_bytes_per_s=2000.0, read_latency_ms=30.0, write_latency_ms=None)
    check(mount, queue_depth=0.15, operations=10, retransmits=3, timeouts=1, errors=None, mounts=["/B"])
    check(mounts["nfsserver2:/tank/os2warp"], read_iops=0.0, errors=0)


def test_node_exporter_993_two_versions_are_two_series_and_a_repeated_mount_is_not_summed(tmp_path, clock):
    before = public("proc/mountstats-duplicate-mounts.txt").read_text()
    after = before.replace("READ: 1298 1298", "READ: 1318 1318")
    mounts = take(resample(tmp_path, NfsMounts, "proc/self/mountstats", before, after, clock), "protocol")
    assert list(mounts) == ["nfs4.0/tcp", "nfs3/udp"]
    check(mounts["nfs4.0/tcp"], read_iops=10.0, mounts=["/mnt/nfs/test", "/mnt/nfs/test-dupe"])


def test_the_device_number_tells_which_mounts_share_counters(tmp_path):
    mounts = (("s:/vol/a", "/a", "0:50"), ("s:/vol/b", "/b", "0:50"), ("s:/vol/a", "/c", "0:51"))
    stats = "".join(MOUNT.format(export=export, point=point) for export, point, _ in mounts)
    info = "\n".join(f"9 1 {number} / {point} rw - nfs4 {export} rw" for export, point, number in mounts)
    machines.write(tmp_path, {"proc/1/mountstats": stats, "proc/1/mountinfo": info})
    found = {name: row["mounts"] for name, row in take(NfsMounts(str(tmp_path))).items()}
    assert found == {"s:/vol/a": ["/a", "/b"], "s:/vol/a on /c": ["/c"]}


def test_a_pod_that_may_not_read_the_hosts_statistics_uses_its_own_or_says_what_it_needs(tmp_path):
    machines.write(tmp_path, {"host/proc/1/mounts": "s:/vol /data nfs4 rw 0 0", "own/mountstats": ""})
    source = NfsMounts(f"{tmp_path}/host", f"{tmp_path}/own")
    with pytest.raises(OSError, match="need user 0, or its / mounted with HostToContainer"):
        source()
    machines.write(tmp_path, {"own/mountstats": MOUNT.format(export="s:/vol", point=f"{tmp_path}/host/data")})
    assert take(source)["s:/vol"]["mounts"] == ["/data"]


def test_iostat_of_centos_7():
    found = read(public("storage/iostat-x-centos7.txt"))
    sda = found["storage_samples"][0]
    check(sda, device="sda", node="localhost.localdomain", read_iops=0.13, write_iops=0.11, queue_depth=0.0)
    check(sda, read_bytes_per_s=5.27 * 1024, read_latency_ms=0.53, write_latency_ms=1.29, utilization=0.0001)
    check(found["host_samples"][0], cpu_busy=0.003)


def test_iostat_of_ubuntu_20_10_takes_the_files_time(tmp_path):
    path = saved(tmp_path / "io", public("storage/iostat-x-ubuntu2010.txt").read_text())
    disks = {row["device"]: row for row in read(path)["storage_samples"]}
    assert {row["time"] for row in disks.values()} == {WRITTEN_S}
    check(
        disks["dm-0"], read_iops=2.38, write_iops=7.18, read_latency_ms=0.55, write_bytes_per_s=129.42 * 1024
    )
    check(disks["loop0"], read_latency_ms=0.14, write_latency_ms=None)


@pytest.mark.parametrize(
    ("stamps", "table"),
    [
        (
            ("15.01.2027 08:00:00", "15.01.2027 08:00:05"),
            "Device r/s rMB/s r_await aqu-sz %util\nsda 4,00 1,50 2,50 0,25 50,00",
        ),
        (
            ("01/15/2027 08:00:00 AM", "01/15/2027 08:00:05 AM"),
            "r/s rkB/s r_await Device\n4.00 1.5M 2.50 sda\n\naqu-sz %util Device\n0.25 50.0% sda",
        ),
        (
            ("2027-01-15T09:00:00+0100", "2027-01-15T09:00:05+0100"),
            "Device: r/s w/s rsec/s avgqu-sz await %util\nsda\n 4.00 0.00 3072.00 0.25 2.50 50.00",
        ),
    ],
    ids=["german megabytes", "human", "sysstat 9"],
)
def test_iostat_layouts_agree(tmp_path, stamps, table):
    first, second = read(saved(tmp_path / "io", "".join(f"{s}\n{table}\n\n" for s in stamps), 999))[
        "storage_samples"
    ]
    assert (first["time"], second["time"]) == (WRITTEN_S, WRITTEN_S + 5)
    check(second, read_iops=4.0, read_bytes_per_s=1.5 * 2**20, read_latency_ms=2.5, queue_depth=0.25)
    check(second, utilization=0.5, interval_s=5.0)


def test_a_damaged_iostat_line_is_named_but_a_cut_last_line_is_left_out(tmp_path):
    table = "Device r/s w/s %util\nsda 1.00 2.00 3.00\nsdb 1.00"
    assert len(read(saved(tmp_path / "cut", table))["storage_samples"]) == 1
    with pytest.raises(InputError, match="bad: line 3: 2 values under a header of 4"):
        read(saved(tmp_path / "bad", table + "\n"))


@pytest.mark.parametrize("flags", ["-x", "-xth", "-xtmdp"])
def test_the_installed_iostat_is_read(tmp_path, flags):
    command = [needs.program("iostat"), flags, *["ALL"] * flags.endswith("p")]
    text = subprocess.run(command, capture_output=True, check=True, env={"S_TIME_FORMAT": "ISO"}).stdout
    disks = read(saved(tmp_path / "io", text))["storage_samples"]
    assert {row["node"] for row in disks} == {os.uname().nodename}
    assert {row["device"] for row in disks} <= set(os.listdir("/sys/class/block"))
    assert all(row["read_iops"] is not None and row["queue_depth"] is not None for row in disks)
