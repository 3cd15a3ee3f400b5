"""Notes what a step's readings say of each node, and works out the levels that follow from that."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from hoplens_streams.detect.memory import MAX_DEVICES, MAX_SERVICES, Node
from hoplens_streams.detect.readings import Readings

_LEAST_BYTES = 1_000_000
"""With less RDMA traffic in a step, its spread over the RNICs says nothing."""


def note_facts(
    nodes: dict[str, Node], tick: int, readings: Readings, most: int, counters: Counter[str]
) -> list[Readings]:
    series = readings.series

    def known(name: str, *columns: Any) -> Iterator[tuple[Any, ...]]:
        rows = readings.where(name)
        found = zip(*(column[rows].tolist() for column in (series.node, *columns)), strict=True)
        return (row for row in found if row[0] in nodes)

    for name in dict.fromkeys(series.node[readings.where("samples", "demand", "job", "numa")].tolist()):
        if name not in nodes and len(nodes) < most:
            nodes[name] = Node()
        if name in nodes:
            nodes[name].seen = tick
        else:
            counters["readings_dropped"] += 1
    calm: dict[str, float] = {}
    for name, service in known("wait", series.subject):
        node = nodes[name]
        node.served, calm[name] = tick, 0
        if service in node.services or len(node.services) < MAX_SERVICES:
            node.services[service] = tick
        else:
            counters["services_dropped"] += 1
    # A step with requests and without a burst has no row to say so.
    for (name,) in known("burst_queue"):
        calm.pop(name, None)
    for name, requests, prompt_bytes in known("demand", series.rows, series.total):
        nodes[name].demand.add(tick, requests, prompt_bytes)
    firsts, samples = readings.bounds[:-1], readings.samples
    values, notes = samples.value[firsts], samples.note[firsts]
    for name, start_ns, job in known("job", samples.at[firsts], notes):
        nodes[name].job = max(nodes[name].job, (start_ns, job))
    placed: set[str] = set()
    for name, kind, numa_node, device in known("numa", series.kind, values, notes):
        node = nodes[name]
        if name not in placed:
            node.numa, node.rnics = {"gpu": [], "rnic": []}, []
            placed.add(name)
        if len(node.numa[kind]) >= MAX_DEVICES:
            counters["devices_dropped"] += 1
            continue
        node.numa[kind].append(int(numa_node))
        node.rnics += [device] * (kind == "rnic")
    traffic: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name, device, moved in known("rnic_bytes", series.subject, series.total):
        traffic[name][device] = moved
    shares = {name: _crossing(nodes[name], own) for name, own in traffic.items()}
    levels = {"burst_queue": calm, "numa_crossing": {n: s for n, s in shares.items() if s is not None}}
    return [Readings.of_nodes(name, tick, own) for name, own in levels.items() if own]


def _crossing(node: Node, traffic: dict[str, float]) -> float | None:
    """The share of RDMA traffic that must cross between NUMA nodes, if all GPUs take equal parts of it."""
    gpus, rnics = node.numa.get("gpu"), node.numa.get("rnic")
    if not gpus or not rnics or sum(traffic.values()) < _LEAST_BYTES:
        return None
    # The node exporter does not say which PCI device an RNIC is, and then all count alike.
    named = [traffic.get(name, 0) for name in node.rnics]
    weights = named if any(named) else [1] * len(rnics)
    local: defaultdict[int, float] = defaultdict(float)
    for numa_node, weight in zip(rnics, weights, strict=True):
        local[numa_node] += weight
    whole = sum(weights)
    return 1 - sum(min(part / whole, gpus.count(numa_node) / len(gpus)) for numa_node, part in local.items())
