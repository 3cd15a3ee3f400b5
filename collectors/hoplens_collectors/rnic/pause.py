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


def pause_row(
    counters: Counters, device: str, port: int, readings: Mapping[tuple[str, str], float | None]
) -> Row:
    """From the pause statistics of a port's interfaces, by interface and name."""
    change = counters.change((device, port), readings)
    row: Row = {"device": device, "port": port, "interval_s": change.seconds, BASELINE: change.first}
    for column in filter(None, {column_of(name) for _, name in readings}):
        parts = [change.count(key) for key in readings if column_of(key[1]) == column]
        row[column] = total(parts)
        # Priorities are paused at the same time, so their times do not add up.
        if column.endswith("_us") and row[column]:
            row[column] = max(filter(None, parts))
    return row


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
        readings: dict[tuple[str, str], float | None] = {}
        for interface in self._interfaces(port):
            self._statistics = self._statistics or Statistics(column_of)
            statistics = self._statistics(interface).items()
            readings |= {(interface, name): value for name, value in statistics if column_of(name)}
        return pause_row(self._counters, port.device, port.number, readings) if readings else None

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
