"""The machine around the GPUs: CPUs, PCIe, NUMA placement and other jobs."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.records.engines import JOBS
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_schemas.records.host import HOST_SAMPLES, PCIE_LINKS
from hoplens_schemas.records.ports import RNIC_SAMPLES
from hoplens_streams.columns import equals, floats, integers
from hoplens_streams.detect.causes.family import Cause, Family, level, rate
from hoplens_streams.detect.incidents.scene import Evidence, Finding, Scene
from hoplens_streams.detect.signals import Floats, Signal
from hoplens_streams.detect.windows.memory import as_of, note_change
from hoplens_streams.detect.windows.rows import Samples, SignalTable

MAX_DEVICES: Final = 256
"""GPUs and RNICs of one node, for the NUMA rule."""

_LEAST_BYTES = 1_000_000
"""With less RDMA traffic in a step, its spread over the RNICs says nothing."""
_JOB_BEFORE_NS, _JOB_AFTER_NS = 45 * SECOND, 15 * SECOND
_JOB_EFFECTS = {"gpu_saturation", "cpu_starvation"}

Placement = list[tuple[str, int, str]]
"""The kind, NUMA node and name of each GPU and RNIC."""

_CAUSES = (
    Cause("pcie_bottleneck", 140, "Find the narrow link in pcie_links; reseat the card or restart the node."),
    Cause(
        "cpu_starvation",
        160,
        "Find what else uses the node's CPUs, and check the engine's CPU limit and pinning.",
    ),
    Cause("job_started", 180, "Move or pause the job, or keep such jobs off the nodes that serve requests."),
    Cause("numa_bottleneck", 190, "Use an RNIC on the GPU's own NUMA node; see the view gpu_placement."),
)

_SIGNALS = (
    level("lanes_lost", "pcie_bottleneck", "the share of PCIe lanes lost is", "ratio", 0.4),
    level("pcie_errors", "pcie_bottleneck", "PCIe errors and replays are", "/s", 10, "confirms"),
    level(
        "numa_crossing",
        "numa_bottleneck",
        "the share of RDMA traffic that crosses between NUMA nodes is",
        "ratio",
        0.4,
        "confirms",
    ),
    level(
        "cpu_pressure", "cpu_starvation", "the share of time in which tasks wait for a CPU is", "ratio", 0.2
    ),
    level("cpu_steal", "cpu_starvation", "the hypervisor's share of the CPUs is", "ratio", 0.1, "confirms"),
    level("cpu_busy", "cpu_starvation", "CPU use is", "ratio", 0.5, "confirms"),
    Signal("job", "fact"),
    Signal("misplaced", "fact"),
)


def _hosts(rows: SignalTable) -> Iterator[Samples]:
    for name in ("cpu_pressure", "cpu_steal", "cpu_busy"):
        yield rows.read(name, floats(rows.table, name))


def _lanes_lost(table: pa.Table, prefix: str) -> Floats:
    return 1 - floats(table, f"{prefix}width") / np.maximum(floats(table, f"{prefix}max_width"), 1)


def _gpus(rows: SignalTable) -> Iterator[Samples]:
    yield rows.read("lanes_lost", _lanes_lost(rows.table, "pcie_"))
    yield rows.read("pcie_errors", rate(rows.table, "pcie_replays"))


def _links(rows: SignalTable) -> Iterator[Samples]:
    table = rows.table
    yield rows.read("lanes_lost", _lanes_lost(table, ""), ~equals(table, "kind", "bridge"), subject="address")
    yield rows.read(
        "pcie_errors", rate(table, "aer_correctable", "aer_nonfatal", "aer_fatal"), subject="address"
    )
    placed = np.flatnonzero(equals(table, "kind", "gpu", "rnic") & (floats(table, "numa_node") >= 0))
    lonely = np.full(len(table), np.nan)
    for (step, node), own in _by_step_and_node(rows, placed, "address", "kind", "numa_node", "name"):
        devices = sorted(
            {(kind, address): (kind, numa, name or "") for _, address, kind, numa, name in own}.values()
        )
        if len(devices) > MAX_DEVICES:
            rows.context.counters["devices_dropped"] += len(devices) - MAX_DEVICES
        if as_of(rows.memory.placements.get(node), step) != (text := json.dumps(devices[:MAX_DEVICES])):
            note_change(rows.memory.placements, node, step, text)
            gpus, rnics = (
                {numa for own_kind, numa, _ in devices if own_kind == kind} for kind in ("gpu", "rnic")
            )
            lonely[own[0][0]] = min(gpus - rnics) if rnics and gpus - rnics else -1
    yield rows.read("misplaced", lonely)


def _crossings(rows: SignalTable) -> Iterator[Samples]:
    if not (placements := rows.memory.placements):
        return
    moved = floats(rows.table, "rx_bytes") + floats(rows.table, "tx_bytes")
    shares = np.full(len(rows.table), np.nan)
    parsed: dict[str, Placement] = {"": []}
    for (step, node), own in _by_step_and_node(rows, np.flatnonzero(moved >= 0), "device"):
        if (text := as_of(placements.get(node), step)) not in parsed:
            parsed[text] = json.loads(text)
        traffic: defaultdict[str, float] = defaultdict(float)
        for row, device in own:
            traffic[device] += moved[row]
        shares[[row for row, _ in own]] = _crossing(parsed[text], traffic)
    yield rows.read("numa_crossing", shares)


def _by_step_and_node(
    rows: SignalTable, chosen: np.ndarray, *names: str
) -> list[tuple[tuple[int, str], list[Any]]]:
    nodes, *columns = (rows.table[name].take(chosen).to_pylist() for name in ("node", *names))
    found = defaultdict(list)
    for step, node, *own in zip(rows.steps[chosen].tolist(), nodes, chosen.tolist(), *columns, strict=True):
        found[step, node].append(own)
    return sorted(found.items())


def _crossing(placement: Placement, traffic: dict[str, float]) -> float:
    """The share of RDMA traffic that must cross between NUMA nodes, if all GPUs take equal parts of it."""
    gpus = [numa for kind, numa, _ in placement if kind == "gpu"]
    rnics = [(numa, traffic.get(name, 0)) for kind, numa, name in placement if kind == "rnic"]
    if not gpus or not rnics or sum(traffic.values()) < _LEAST_BYTES:
        return np.nan
    # The node exporter does not say which PCI device an RNIC is, and then all count alike.
    alike = not any(moved for _, moved in rnics)
    local: defaultdict[int, float] = defaultdict(float)
    for numa, moved in rnics:
        local[numa] += moved + alike
    whole = sum(local.values())
    return 1 - sum(min(part / whole, gpus.count(numa) / len(gpus)) for numa, part in local.items())


def _jobs(rows: SignalTable) -> Iterator[Samples]:
    """The value is its end, or -1."""
    table = rows.table
    rows.name("job", pc.binary_join_element_wise(table["id"], table["name"], " ", null_handling="skip"))
    yield rows.read(
        "job", integers(table, "end") // MILLISECOND, floats(table, "gpus") != 0, note="job", at="start"
    )


def _refine(finding: Finding, scene: Scene) -> bool:
    if finding.hop != "cluster":
        return True
    facts = scene.node(finding.node).facts
    # Jobs start all the time, so one is blamed only if the node's own use rose with it.
    jobs = [
        job for job in facts.get("job", ()) if -_JOB_AFTER_NS <= finding.first_ns - job.at <= _JOB_BEFORE_NS
    ]
    # Discovery lists every pod as a job, the engines' own too.
    jobs = [job for job in jobs if job.note.split(" ")[0] not in scene.fleet.replicas]
    if jobs and finding.causes & _JOB_EFFECTS:
        finding.evidence["job"] = Evidence(
            "job_started", f"job {jobs[-1].note} started when the trouble began"
        )
        finding.lasts_with = "job", jobs[-1].note
    if (lonely := facts.get("misplaced")) and lonely[-1].value >= 0:
        words = f"a GPU on NUMA node {lonely[-1].value:.0f} has no RNIC there"
        finding.evidence["misplaced"] = Evidence("numa_bottleneck", words, "context")
    return True


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {HOST_SAMPLES: _hosts, GPU_SAMPLES: _gpus, PCIE_LINKS: _links, RNIC_SAMPLES: _crossings, JOBS: _jobs},
    refine=_refine,
    columns="cpu_pressure cpu_steal cpu_busy pcie_width pcie_max_width pcie_replays width max_width kind "
    "address numa_node name aer_correctable aer_nonfatal aer_fatal device rx_bytes tx_bytes id "
    "start end gpus",
)
