"""PCIe links, their errors, and where GPUs and NICs sit."""

import os
import re
import time
from collections.abc import Iterator, Mapping

from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import (
    leading_number,
    list_folder,
    read_count,
    read_text,
    to_count,
)
from hoplens_collectors.sampling.rows import AbsentError, Row, Rows
from hoplens_schemas.records.host import PCIE_LINKS

_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_ROOT_COMPLEX = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_GPU_VENDORS = ("0x10de", "0x1002")
_NO_WIDTH = 63
"""A device that has fallen off the bus answers with all ones."""
_AER = ("correctable", "nonfatal", "fatal")


def kind_of(class_id: str, vendor: str) -> str | None:
    """By PCI class. A management controller's VGA adapter is no GPU."""
    if class_id.startswith(("0x0302", "0x12")) or (class_id.startswith("0x03") and vendor in _GPU_VENDORS):
        return "gpu"
    if class_id.startswith(("0x0207", "0x0c06")) or (class_id.startswith("0x02") and vendor == "0x15b3"):
        return "rnic"
    return {"0x01": "storage", "0x02": "nic"}.get(class_id[:4])


def judge(links: Mapping[str, Row]) -> Rows:
    """Set `degraded` in the rows of devices and of the bridges above them, which are given by address."""
    for row in links.values():
        pairs = [(row.get(name), row.get(f"max_{name}")) for name in ("speed_gts", "width")]
        slow, narrow = (now < most if now and most else None for now, most in pairs)
        if row["kind"] == "gpu" and slow:
            # An idle GPU slows its link. Only a slower slot shows that it cannot do better.
            slot = links.get(row["path"][-1], {}).get("max_speed_gts") if row["path"] else None
            slow = True if slot and slot < row["max_speed_gts"] else None
        # Ports alternate down the tree: a root port faces down, a switch's first port up, and so on.
        faces_down = row["kind"] == "bridge" and len(row["path"]) % 2 == 1
        unknown = None in (slow, narrow) and not (slow or narrow)
        row["degraded"] = None if faces_down or unknown else bool(slow or narrow)
    return [(PCIE_LINKS, row) for row in links.values()]


class Pcie:
    def __init__(self, root: str) -> None:
        self._root = root
        self._counters = Counters(wrap=False)

    def __call__(self) -> Rows:
        self._counters.start_round(time.monotonic())
        links: dict[str, Row] = {}
        for folder in self._devices():
            kind = kind_of(read_text(f"{folder}/class") or "", read_text(f"{folder}/vendor") or "")
            # A virtual function has no link of its own.
            if kind is None or os.path.lexists(f"{folder}/physfn"):
                continue
            device = self._row(folder, kind)
            links[device["address"]] = device | self._name(folder, device)
            while _ADDRESS.fullmatch(above := os.path.basename(folder := os.path.dirname(folder))):
                if above not in links:
                    links[above] = self._row(folder, "bridge")
        if not links:
            raise AbsentError("no PCI GPU, NIC or storage controller")
        return judge(links)

    def _devices(self) -> Iterator[str]:
        bus, tree = f"{self._root}/sys/bus/pci/devices", f"{self._root}/sys/devices"
        if listed := list_folder(bus):
            yield from (_target(bus, name) for name in listed if _ADDRESS.fullmatch(name))
            return
        folders = [f"{tree}/{name}" for name in list_folder(tree) if _ROOT_COMPLEX.fullmatch(name)]
        for folder in folders:
            below = [f"{folder}/{name}" for name in list_folder(folder) if _ADDRESS.fullmatch(name)]
            folders += [path for path in below if not os.path.islink(path)]
            yield from below

    def _row(self, folder: str, kind: str) -> Row:
        *above, address = folder.split("/")
        path: list[str] = []
        for name in above:
            # A root complex below another, as with Intel VMD, starts a hierarchy of its own.
            path = [name] if _ROOT_COMPLEX.fullmatch(name) else path + [name] * bool(_ADDRESS.fullmatch(name))
        change = self._counters.change(address, {name: _errors(f"{folder}/aer_dev_{name}") for name in _AER})
        row: Row = {"address": address, "kind": kind, "path": path, "interval_s": change.seconds}
        row["numa_node"] = read_count(f"{folder}/numa_node")
        for column, file in (("", "current"), ("max_", "max")):
            width = read_count(f"{folder}/{file}_link_width")
            row[f"{column}width"] = width if width and width < _NO_WIDTH else None
            row[f"{column}speed_gts"] = leading_number(read_text(f"{folder}/{file}_link_speed"))
        return row | {f"aer_{name}": change.count(name) for name in _AER}

    def _name(self, folder: str, device: Row) -> Row:
        if device["kind"] == "gpu":
            about = read_text(f"{self._root}/proc/driver/nvidia/gpus/{device['address']}/information")
            uuid = re.search(r"GPU UUID:\s*(GPU-[0-9a-f-]+)$", about or "", re.MULTILINE)
            return {"name": uuid[1] if uuid else None}
        if rdma := list_folder(f"{folder}/infiniband"):
            return {"name": rdma[0], "kind": "rnic"}
        return {"name": next(iter(list_folder(f"{folder}/net") or list_folder(f"{folder}/nvme")), None)}


def _target(folder: str, name: str) -> str:
    try:
        return os.path.normpath(os.path.join(folder, os.readlink(f"{folder}/{name}")))
    except OSError:
        return f"{folder}/{name}"


def _errors(path: str) -> int | None:
    """The file's last line is the total. One error can show in several of the lines above it."""
    _, found, rest = (read_text(path) or "").rpartition("TOTAL_ERR_")
    return to_count(rest.rpartition(" ")[2]) if found else None
