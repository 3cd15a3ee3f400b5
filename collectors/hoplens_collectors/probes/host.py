"""Bandwidth and latency of the idle links inside one machine, against their ratings and their twins."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

from hoplens_collectors.gpu.nvml import Nvml
from hoplens_collectors.probes import tools
from hoplens_collectors.probes.results import FAULTS, Result, twins_median
from hoplens_collectors.rnic.sysfs import Rnics
from hoplens_collectors.sampling.kernel_files import list_folder, read_count, read_text
from hoplens_collectors.sampling.rows import AbsentError, Row
from hoplens_schemas.records.gpu import GPU_SAMPLES

_LEAST_OF_RATED, _LEAST_OF_TWINS, _MOST_LATENCY = 0.6, 0.7, 1.5
_IDLE_GPU_BYTES = 1 << 30
_IDLE_PORT_SHARE = 0.001
_LANE_BYTES_PER_S = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}
"""By PCIe generation, after line coding."""
_HOST_CASES = {"to_gpu": "host_to_device_memcpy_ce", "from_gpu": "device_to_host_memcpy_ce"}
_HOST_LATENCY = "host_device_latency_sm"
_PEER_CASES = ("device_to_device_memcpy_read_ce", "device_to_device_latency_sm")

Twins = tuple[object, ...]
"""Paths with the same such key should be equally fast."""


class Gpu(NamedTuple):
    uuid: str
    name: str
    model: str | None
    numa_node: int | None
    rated_bytes_per_s: float | None
    busy: bool


def probe(root: str) -> list[Result]:
    groups: defaultdict[Twins, list[Result]] = defaultdict(list)
    for twins, result in (*gpu_paths(read_gpus(root), _numa_nodes(root)), *rdma_paths(read_ports(root))):
        groups[twins].append(result)
    for group in groups.values():
        judge(group)
    return [result for group in groups.values() for result in group]


def read_gpus(root: str) -> list[Gpu]:
    rows: list[Row] = []
    with contextlib.suppress(AbsentError):
        rows = [row for record, row in Nvml(str, root)() if record is GPU_SAMPLES]
    # CUDA copies nothing between MIG instances, and shows a process only one of them.
    partitioned = {row["uuid"] for row in rows if row["mig_instance"]}
    return [
        Gpu(
            row["uuid"],
            f"GPU {row['gpu_index']}",
            row["model"],
            read_count(f"{root}/sys/bus/pci/devices/{row['pci_address']}/numa_node"),
            _LANE_BYTES_PER_S.get(row["pcie_max_generation"], 0) * (row["pcie_max_width"] or 0) or None,
            row["uuid"] in partitioned
            or bool(
                row["jobs"] or row["utilization"] or (row.get("memory_used_bytes") or 0) > _IDLE_GPU_BYTES
            ),
        )
        for row in rows
        if not row["mig_instance"]
    ]


def read_ports(root: str) -> list[Row]:
    """Each RDMA port with its traffic in one second."""
    sample = Rnics(root)
    try:
        sample()
        time.sleep(1)
        return [row for _, row in sample()]
    except AbsentError:
        return []


def gpu_paths(gpus: Sequence[Gpu], numa_nodes: Sequence[int]) -> Iterator[tuple[Twins, Result]]:
    idle = [gpu for gpu in gpus if not gpu.busy]
    yield from (
        ((), _skipped("to_gpu", gpu.name, "it is in use, or split by MIG")) for gpu in gpus if gpu.busy
    )
    try:
        for numa_node in numa_nodes if idle else ():
            yield from _from_memory(idle, numa_node, len(numa_nodes) > 1)
        if len(idle) > 1:
            yield from _between_gpus(idle)
    except tools.ToolError as error:
        yield (), _skipped("to_gpu", "GPUs", str(error))


def rdma_paths(ports: Sequence[Row]) -> Iterator[tuple[Twins, Result]]:
    for port in ports:
        name, rated = f"{port['device']}/{port['port']}", (port["rate_bps"] or 0) / 8
        traffic = [port.get("rx_bytes"), port.get("tx_bytes")]
        result = Result("rdma_loopback", name, rated_bytes_per_s=rated or None)
        if port["state"] != "active":
            result.blame("skipped", "its link is not up")
        elif None in traffic or sum(filter(None, traffic)) > _IDLE_PORT_SHARE * rated:
            result.blame("skipped", "it is in use, or its counters cannot be read")
        else:
            try:
                where = port["device"], port["port"]
                result.bytes_per_s = tools.loopback("ib_write_bw", *where, "BW average[Gb/sec]") * 1e9 / 8
                result.latency_ms = tools.loopback("ib_write_lat", *where, "t_typical[usec]") / 1000
            except tools.ToolError as error:
                result.blame("skipped", str(error))
        yield ("rdma", rated, port["link_layer"]), result


def judge(twins: Sequence[Result]) -> None:
    for result in twins:
        rate, usual = result.bytes_per_s, twins_median(result, twins, lambda twin: twin.bytes_per_s)
        if rate is not None and usual and rate < _LEAST_OF_TWINS * usual:
            result.blame("slow", f"{rate / 1e9:.1f} GB/s, against {usual / 1e9:.1f} GB/s on its twins")
        if rate is not None and (rated := result.rated_bytes_per_s) and rate < _LEAST_OF_RATED * rated:
            result.blame("slow", f"{rate / 1e9:.1f} GB/s on a link rated {rated / 1e9:.1f} GB/s")
        usual = twins_median(result, twins, lambda twin: twin.latency_ms)
        if result.latency_ms and usual and result.latency_ms > _MOST_LATENCY * usual:
            result.blame(
                "slow", f"{1000 * result.latency_ms:.2f} µs, against {1000 * usual:.2f} µs on its twins"
            )


def findings(node: str, results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    """Each names the device that the most slow paths share, until all are explained."""
    left = [result for result in results if result.verdict in FAULTS]
    while left:
        ends = Counter(
            (_link(result), end) for result in left for end in (result.target, result.source) if end
        )
        (link, end), count = ends.most_common(1)[0]
        own = [result for result in left if _link(result) == link and end in (result.source, result.target)]
        what = f"the memory path of {end}" if end.startswith("NUMA") else f"the {link} of {end}"
        alike = f", and {count - 1} more of its paths" * (count > 1)
        yield node, f"a probe found {what} slow: {own[0].path} at {own[0].detail}{alike}"
        left = [result for result in left if result not in own]


def _link(result: Result) -> str:
    return {"gpu_to_gpu": "links to other GPUs", "rdma_loopback": "PCIe link or NIC"}.get(
        result.test, "PCIe link"
    )


def _from_memory(gpus: Sequence[Gpu], numa_node: int, bind: bool) -> Iterator[tuple[Twins, Result]]:
    cases = [*_HOST_CASES.values(), _HOST_LATENCY]
    found = tools.nvbandwidth(cases, [gpu.uuid for gpu in gpus], numa_node if bind else None)
    for column, gpu in enumerate(gpus):
        # From another socket, the link between the sockets is the limit.
        near = not bind or gpu.numa_node == numa_node
        for test, case in _HOST_CASES.items():
            result = Result(
                test, gpu.name, f"NUMA node {numa_node}", bytes_per_s=_cell(found, case, 0, column, 1e9)
            )
            result.rated_bytes_per_s = gpu.rated_bytes_per_s if near else None
            result.latency_ms = _cell(found, _HOST_LATENCY, 0, column, 1e-6) if test == "to_gpu" else None
            if result.bytes_per_s is not None:
                yield (test, near, gpu.model), result


def _between_gpus(gpus: Sequence[Gpu]) -> Iterator[tuple[Twins, Result]]:
    found = tools.nvbandwidth(_PEER_CASES, [gpu.uuid for gpu in gpus], None)
    for (row, one), (column, other) in permutations(enumerate(gpus), 2):
        rate, latency_ms = (
            _cell(found, c, row, column, unit) for c, unit in zip(_PEER_CASES, (1e9, 1e-6), strict=True)
        )
        if rate:
            result = Result("gpu_to_gpu", other.name, one.name, bytes_per_s=rate, latency_ms=latency_ms)
            yield ("gpu_to_gpu", one.numa_node == other.numa_node, one.model, other.model), result


def _cell(found: dict[str, tools.Matrix], case: str, row: int, column: int, unit: float) -> float | None:
    try:
        value = found[case][row][column] if case in found else None
    except IndexError:
        raise tools.ToolError("nvbandwidth saw other GPUs than it was given") from None
    return None if value is None else value * unit


def _skipped(test: str, target: str, why: str) -> Result:
    return Result(test, target, verdict="skipped", detail=why)


def _numa_nodes(root: str) -> list[int]:
    """Those with CPUs. A GPU's own memory can be a NUMA node too."""
    folder = f"{root}/sys/devices/system/node"
    names = (name for name in list_folder(folder) if re.fullmatch(r"node\d+", name))
    return sorted(int(name[4:]) for name in names if read_text(f"{folder}/{name}/cpulist")) or [0]
