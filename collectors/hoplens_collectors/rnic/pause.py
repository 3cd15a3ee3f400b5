"""PFC and global pause on RoCE ports. The Ethernet driver counts these, not the RDMA one."""

import re
import time
from collections.abc import Callable, Mapping
from functools import lru_cache

from hoplens_collectors.rnic.ethtool import Statistics
from hoplens_collectors.rnic.sysfs import Port, Ports
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import list_folder, read_count, read_text
from hoplens_collectors.sampling.rows import BASELINE, AbsentError, Row, Rows, total
from hoplens_schemas.records.ports import RNIC_SAMPLES

# mlx5, bnxt_en and ice. Each also has totals of these, which would count them twice.
_FRAMES = re.compile(
    r"(?:([rt]x)_(?:(?:prio\d|global)_pause|pfc_ena_frames_pri\d|pause_frames|priority_\d_xoff\.nic)"
    r"|link_xoff_([rt]x)\.nic)"
)
_MICROSECONDS = re.compile(r"([rt]x)_(?:prio\d|global)_pause_duration|pfc_pri\d_([rt]x)_duration_us")


@lru_cache(maxsize=256)
def column_of(statistic: str) -> str | None:
    for pattern, kind in ((_FRAMES, "frames"), (_MICROSECONDS, "us")):
        if parts := pattern.fullmatch(statistic):
            return f"{parts[1] or parts[2]}_pause_{kind}"
    return None


class Pauses:
    """Its rows complete those of `Rnics`."""

    def __init__(self, root: str, statistics: Callable[[str], Mapping[str, int]] | None = None) -> None:
        self._root = root
        self._ports = Ports(root)
        self._statistics = statistics
        self._counters = Counters(wrap=False)

    def __call__(self) -> Rows:
        self._counters.start_round(time.monotonic())
        rows: Rows = []
        problem: Exception = AbsentError("no RoCE port with pause counters")
        for port in self._ports():
            try:
                if port.link_layer == "Ethernet" and (row := self._row(port)):
                    rows.append((RNIC_SAMPLES, row))
            except OSError as error:
                problem = OSError(f"{port.device}: {error}")
        if not rows:
            raise problem
        return rows

    def _row(self, port: Port) -> Row | None:
        readings = {}
        for interface in self._interfaces(port):
            self._statistics = self._statistics or Statistics(column_of)
            for name, value in self._statistics(interface).items():
                if column := column_of(name):
                    readings[column, interface, name] = value
        if not readings:
            return None
        change = self._counters.change((port.device, port.number), readings)
        row: Row = {"device": port.device, "port": port.number}
        row |= {"interval_s": change.seconds, BASELINE: change.first}
        for column in {key[0] for key in readings}:
            parts = [change.count(key) for key in readings if key[0] == column]
            row[column] = total(parts)
            # Priorities are paused at the same time, so their times do not add up.
            if column.endswith("_us") and row[column]:
                row[column] = max(filter(None, parts))
        return row

    def _interfaces(self, port: Port) -> list[str]:
        """The port's Ethernet interface, or the members of its bond."""
        folder = f"{port.path}/../../device/net"
        name = read_text(f"{port.path}/gid_attrs/ndevs/0") or next(
            (
                n
                for n in list_folder(folder)
                if read_count(f"{folder}/{n}/dev_port") in (None, port.number - 1)
            ),
            None,
        )
        if name is None:
            return []
        return (read_text(f"{self._root}/sys/class/net/{name}/bonding/slaves") or name).split()
