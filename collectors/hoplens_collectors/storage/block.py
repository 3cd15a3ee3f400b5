"""Block devices, NVMe and NVMe over fabrics, from proc/diskstats."""

import re
import time
from collections.abc import Collection, Mapping

from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import read_text, to_count
from hoplens_collectors.sampling.rows import BASELINE, AbsentError, Row, Rows, whole
from hoplens_schemas.records.host import STORAGE_SAMPLES

SECTOR_BYTES = 512
"""On every device, whatever its own sector size."""

_COLUMNS = {
    "reads": 3,
    "read_sectors": 5,
    "read_ms": 6,
    "writes": 7,
    "write_sectors": 9,
    "write_ms": 10,
    "in_flight": 11,
    "busy_ms": 12,
    "queued_ms": 13,
}
_PARTITION = re.compile(r"(?:sd|vd|xvd|hd|dasd)[a-z]+\d+|.*\dp\d+")
_STACKED = re.compile(r"(?:dm-|md|loop|bcache|drbd)\d+")
_OFTEN_UNUSED = re.compile(r"(?:loop|z?ram|fd|sr|nbd)\d+")
_NVME = re.compile(r"nvme(\d+)(?:c(\d+))?n(\d+)")


def kind_of(device: str, devices: Collection[str]) -> str:
    """As far as names tell. With NVMe multipath, nvme0n1 is stacked on nvme0c0n1 and nvme0c1n1."""
    if _PARTITION.fullmatch(device) or _STACKED.fullmatch(device):
        return "stacked"
    if parts := _NVME.fullmatch(device):
        path = re.compile(rf"nvme{parts[1]}c\d+n{parts[3]}")
        return "stacked" if parts[2] is None and any(map(path.fullmatch, devices)) else "nvme"
    return "block"


def disk_row(counters: Counters, device: str, kind: str, readings: Mapping[str, float | None]) -> Row:
    change = counters.change(device, readings)
    busy = change.rate("busy_ms", 0.001)
    return {
        "device": device,
        "protocol": "",
        "kind": kind,
        "interval_s": change.seconds,
        BASELINE: change.first,
        "read_iops": change.rate("reads"),
        "write_iops": change.rate("writes"),
        "read_bytes_per_s": change.rate("read_sectors", SECTOR_BYTES),
        "write_bytes_per_s": change.rate("write_sectors", SECTOR_BYTES),
        "read_latency_ms": change.per("read_ms", "reads"),
        "write_latency_ms": change.per("write_ms", "writes"),
        "queue_depth": change.rate("queued_ms", 0.001),
        "in_flight": whole(readings.get("in_flight")),
        "utilization": None if busy is None else min(busy, 1.0),
    }


class Disks:
    """Whole devices only: a partition repeats the I/O of its disk."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._counters = Counters(wrap=True)
        self._names: list[str] = []
        self._kinds: dict[str, str] = {}

    def __call__(self) -> Rows:
        self._counters.start_round(time.monotonic())
        text = read_text(f"{self._root}/proc/diskstats")
        if text is None:
            raise AbsentError("no proc/diskstats")
        lines = {cells[2]: cells for cells in map(str.split, text.splitlines()) if len(cells) >= 14}
        if list(lines) != self._names:
            self._names = list(lines)
            self._kinds = {name: self._kind(name) for name in lines if not _PARTITION.fullmatch(name)}
        rows: Rows = []
        for device, kind in self._kinds.items():
            cells = lines[device]
            if cells[3] == cells[7] == "0" and _OFTEN_UNUSED.fullmatch(device):
                continue
            readings = {name: to_count(cells[at]) for name, at in _COLUMNS.items()}
            rows.append((STORAGE_SAMPLES, disk_row(self._counters, device, kind, readings)))
        return rows

    def _kind(self, device: str) -> str:
        kind = kind_of(device, self._names)
        if kind == "nvme" and (parts := _NVME.fullmatch(device)):
            transport = read_text(f"{self._root}/sys/block/{device}/device/transport") or read_text(
                f"{self._root}/sys/class/nvme/nvme{parts[2] or parts[1]}/transport"
            )
            return "nvme" if transport in (None, "pcie") else "nvme-of"
        return kind
