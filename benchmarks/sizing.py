"""A projection, not a measurement: what clusters of several sizes need, from the other benchmarks' costs.

python -m benchmarks.sizing costs.json --packet-ns N --host-ms N --request-bytes N

costs.json is from `python -m benchmarks.worker --save costs.json`. Each node is taken to be busy all day with
the load of benchmarks/support/mix.py, and costs to grow in proportion.
"""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support.mix import CLIENTS_PER_NODE, GPUS_PER_NODE, NODES_PER_TAP, REQUESTS_PER_NODE_S
from benchmarks.worker import BACKLOG, LARGER, PACED, Run, print_table
from hoplens_schemas.site import Site
from hoplens_streams.worker.timelines import MAX_SOURCES

GPUS = (64, 1024, 16_384)
PACKETS_PER_REQUEST = 2 * 340 + 300
"""At two taps, 160 chunks with an ACK each and 20 more. Every other request reads 4 MB in jumbo frames."""
LOAD = 0.7
"""The share of a core that a worker is given to do, so that it can catch up after an outage."""
RETENTION_DAYS = 30

_DAY_S = 86_400
_SETTINGS = Site()


@dataclass(frozen=True)
class Costs:
    """Per node and second, but for `idle_cores`."""

    rows: float
    worker_cores: float
    idle_cores: float
    """What one worker's small steps cost at the cluster's pace, beyond their rows."""
    router_cores: float
    detect_cores: float
    clickhouse_cores: float
    broker_cores: float
    kafka_bytes: float
    stored_bytes: float

    @classmethod
    def of(cls, runs: dict[str, Run]) -> "Costs":
        run, paced = runs.get(LARGER, runs[BACKLOG]), runs[PACED]
        (worker_s,), (units,) = run.worker_s, run.unit_s
        seconds = (
            worker_s,
            # The router's worker reads the collectors' messages, so all that is no stage's is charged to it.
            units["route"] + worker_s - sum(units.values()),
            units["detect"],
            run.clickhouse_s,
            run.broker_s,
            run.public_bytes + run.internal_bytes,
            run.stored_bytes,
        )
        worker, *others = (amount / run.node_seconds for amount in seconds)
        idle = max(paced.worker_s[0] - worker * paced.node_seconds, 0) / paced.wall_s
        return cls(run.rows / run.node_seconds, worker, idle, *others)


def needs(
    costs: Costs, packet_ns: float, host_ms: float, request_bytes: float
) -> dict[str, Callable[[int], float]]:
    """Each line of the table, as a function of the number of nodes."""
    requests_gb = REQUESTS_PER_NODE_S * request_bytes * _DAY_S / 1e9
    kafka_gb = costs.kafka_bytes * _SETTINGS.worker.retention_hours * 3600 / 1e9
    packet_cores = REQUESTS_PER_NODE_S * PACKETS_PER_REQUEST * packet_ns / 1e9

    def worker_cores(nodes: int) -> float:
        return costs.idle_cores + nodes * costs.worker_cores

    return {
        "Nodes": lambda nodes: nodes,
        "Requests a second": lambda nodes: nodes * REQUESTS_PER_NODE_S,
        "Input rows a second": lambda nodes: nodes * costs.rows,
        "Packet collectors, cores in all": lambda nodes: nodes * packet_cores,
        "Host collector, % of a core on each node": lambda _: host_ms / 10,
        "Workers, cores in all": worker_cores,
        "Of those, the router, at most": lambda nodes: nodes * costs.router_cores,
        "Of those, detect": lambda nodes: nodes * costs.detect_cores,
        f"Worker processes, each {LOAD:.0%} busy": lambda nodes: math.ceil(worker_cores(nodes) / LOAD),
        "Kafka, MB a second, each copy": lambda nodes: nodes * costs.kafka_bytes / 1e6,
        f"Kafka, GB for {_SETTINGS.worker.retention_hours} hours, each copy": lambda nodes: nodes * kafka_gb,
        "Kafka, cores, without copies": lambda nodes: nodes * costs.broker_cores,
        "ClickHouse, cores for inserts": lambda nodes: nodes * costs.clickhouse_cores,
        f"ClickHouse, GB of requests for {RETENTION_DAYS} days": lambda nodes: (
            nodes * requests_gb * RETENTION_DAYS
        ),
        "ClickHouse, GB of all tables for as long, before merges": lambda nodes: (
            nodes * costs.stored_bytes * _DAY_S * RETENTION_DAYS / 1e9
        ),
    }


def ceilings(costs: Costs) -> list[tuple[float, str, str]]:
    """The number of nodes at which each thing gives out, and the remedy."""
    worker, clients = _SETTINGS.worker, _SETTINGS.workloads.max_clients
    return sorted(
        [
            ((1 - costs.idle_cores) / costs.worker_cores, "One worker fills its core", "Start more workers"),
            (
                worker.partitions * clients / CLIENTS_PER_NODE,
                "Open sessions are evicted",
                "Raise `workloads.max_clients` or `worker.partitions`",
            ),
            (
                worker.max_held_rows / worker.idle_s / costs.rows,
                "Results no longer wait all of `idle_s` for a silent collector",
                "Raise `worker.max_held_rows`",
            ),
            (1 / costs.router_cores, "The one router may fill a core", "A second installation"),
            (1 / costs.detect_cores, "Detect, which has one key, fills a core", "A second installation"),
            (MAX_SOURCES / (1 + 3 / NODES_PER_TAP), "The router forgets collectors", "A second installation"),
        ]
    )


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("costs", type=Path)
    parser.add_argument(
        "--packet-ns", type=float, required=True, help="CPU time of `collect packets` a packet"
    )
    parser.add_argument("--host-ms", type=float, required=True, help="CPU time of `collect host` a second")
    parser.add_argument("--request-bytes", type=float, required=True, help="a stored request's bytes on disk")
    arguments = parser.parse_args()
    runs = {name: Run(**values) for name, values in json.loads(arguments.costs.read_text()).items()}
    if not {BACKLOG, PACED} <= runs.keys():
        parser.error(f"{arguments.costs} is from a run without the part `paced`")
    costs = Costs.of(runs)
    lines = needs(costs, arguments.packet_ns, arguments.host_ms, arguments.request_bytes)
    print_table(
        ["Projection", *(f"{gpus:,} GPUs" for gpus in GPUS)],
        ([name, *(_figure(need(gpus // GPUS_PER_NODE)) for gpus in GPUS)] for name, need in lines.items()),
    )
    print_table(
        ["Projected GPUs", "What breaks, with default settings", "Remedy"],
        (
            [f"{round(nodes * GPUS_PER_NODE, -2):,.0f}", what, remedy]
            for nodes, what, remedy in ceilings(costs)
        ),
    )


if __name__ == "__main__":
    main()
