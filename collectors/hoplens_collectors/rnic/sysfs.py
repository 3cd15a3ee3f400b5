"""RDMA ports in sys/class/infiniband."""

import os
import time
from dataclasses import dataclass

from hoplens_collectors.rnic.ports import COUNTER_NAMES, STATES, port_row
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import (
    leading_number,
    list_folder,
    read_counts,
    read_text,
    to_count,
)
from hoplens_collectors.sampling.rows import AbsentError, Rows
from hoplens_schemas.records.ports import RNIC_SAMPLES

_RELIST_S = 60


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    path: str
    link_layer: str | None
    counters: list[tuple[str, list[str], list[bytes]]]
    """Each folder of counters, with the names of those that are used, as text and as file names."""


class Ports:
    """The ports that are there. Their folders are listed again when the devices change, and now and then."""

    def __init__(self, root: str) -> None:
        self._folder = f"{root}/sys/class/infiniband"
        self._devices: list[str] = []
        self._ports: list[Port] = []
        self._next_listing = 0.0

    def __call__(self) -> list[Port]:
        devices = list_folder(self._folder)
        if devices != self._devices or time.monotonic() >= self._next_listing:
            self._devices = devices
            self._ports = [port for device in devices for port in self._list(device)]
            # A device that is still being set up is looked at again at once.
            complete = len({port.device for port in self._ports}) == len(devices)
            self._next_listing = time.monotonic() + _RELIST_S * complete
        if not self._ports:
            raise AbsentError("no RDMA device")
        return self._ports

    def _list(self, device: str) -> list[Port]:
        base = f"{self._folder}/{device}"
        ports: list[Port] = []
        for number in sorted(n for n in map(to_count, list_folder(f"{base}/ports")) if n is not None):
            path = f"{base}/ports/{number}"
            # Counters of the whole device go to its first port, so that a sum has them once.
            folders = [] if ports else [f"{base}/hw_counters"]
            folders += [f"{path}/{name}" for name in ("hw_counters", "counters_ext", "counters")]
            listed = {folder: [n for n in list_folder(folder) if n in COUNTER_NAMES] for folder in folders}
            files = [
                (folder, names, list(map(os.fsencode, names))) for folder, names in listed.items() if names
            ]
            ports.append(Port(device, number, path, read_text(f"{path}/link_layer"), files))
        return ports


class Rnics:
    def __init__(self, root: str) -> None:
        self._ports = Ports(root)
        self._counters = Counters(wrap=True)

    def __call__(self) -> Rows:
        self._counters.start_round(time.monotonic())
        rows: Rows = []
        for port in self._ports():
            readings: dict[str, int | None] = {}
            for folder, names, files in port.counters:
                readings.update(zip(names, read_counts(folder, files), strict=True))
            row = port_row(self._counters, port.device, port.number, readings)
            state = (read_text(f"{port.path}/state") or "").partition(":")[0]
            gigabits = leading_number(read_text(f"{port.path}/rate"))
            row["link_layer"] = port.link_layer
            row["state"] = STATES.get(to_count(state) or 0)
            row["rate_bps"] = gigabits * 1e9 if gigabits else None
            rows.append((RNIC_SAMPLES, row))
        return rows
