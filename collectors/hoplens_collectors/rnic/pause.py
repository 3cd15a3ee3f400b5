"""Pauses and physical errors of RoCE ports. The Ethernet driver counts these, not the RDMA one."""

import time
from collections.abc import Callable, Mapping

from hoplens_collectors.rnic.ethtool import Statistics
from hoplens_collectors.rnic.link import STATISTICS, link_row
from hoplens_collectors.rnic.sysfs import Port, Ports
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import list_folder, read_count, read_text
from hoplens_collectors.sampling.rows import AbsentError, Row, Rows
from hoplens_schemas.records.ports import RNIC_SAMPLES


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
            self._statistics = self._statistics or Statistics(STATISTICS.__contains__)
            statistics = self._statistics(interface).items()
            readings |= {(interface, name): value for name, value in statistics if name in STATISTICS}
        return link_row(self._counters, port.device, port.number, readings) if readings else None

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
