"""A projection, not a measurement: what clusters of several sizes need, from the other benchmarks' costs.

python -m benchmarks.sizing costs.json --packet-ns N --request-bytes N

costs.json is from `python -m benchmarks.worker --save costs.json`. Each node is taken to be busy all day with
the load of benchmarks/support/mix.py, and costs to grow in proportion to those of the largest run. A step's
fixed cost is taken to grow with the square of the partitions, since each tells every other its watermark.
That is an upper bound: the stages' part of it grows only with their number. Only the coordinator is run at
each size, on made-up offers.
"""

import argparse
import json
import math
from pathlib import Path
from statistics import median

from benchmarks.support.mix import CLIENTS_PER_NODE, GPUS_PER_NODE, REQUESTS_PER_NODE_S
from benchmarks.support.offers import coordinator_cores
from benchmarks.worker import BACKLOG, LARGER, PACED, PROXIED, Run, print_table
from hoplens_schemas.site import Site

GPUS = (1024, 16_384, 100_000)
PACKETS_PER_REQUEST = 2 * 340 + 300
"""At two taps, 160 chunks with an ACK each and 20 more. Every other request reads 4 MB in jumbo frames."""
LOAD = 0.7
"""The share of a core that a worker is given to do, so that it can catch up after an outage."""
MESSAGE_BYTES_PER_ROW = 410
"""Of the collectors' messages, unpacked."""

_DAY_S = 86_400
_SITE = Site()


def per_node(run: Run, amount: float) -> float:
    """For one node and second."""
    return amount / (run.nodes * run.seconds)


def single(run: Run, unit: str) -> float:
    """The cores a node of the work that stays in one partition: the busiest one's, beyond the others'."""
    *others, busiest = sorted(run.unit_s[0][unit])
    return per_node(run, busiest - median(others))


def needs(runs: dict[str, Run], nodes: int, packet_ns: float, request_bytes: float) -> dict[str, float]:
    run, paced, worker = runs.get(LARGER, runs[BACKLOG]), runs[PACED], _SITE.worker
    rows, requests = nodes * per_node(run, run.rows), nodes * REQUESTS_PER_NODE_S
    cores = nodes * per_node(run, run.worker_s[0])
    # The heaviest stage's partition must fit one worker, with its share of the time that is no stage's.
    tasks = [sum(seconds) for seconds in run.unit_s[0].values()]
    partitions = max(worker.partitions, math.ceil(cores * max(tasks) / sum(tasks) / LOAD))
    step_cores = (paced.worker_s[0] - paced.rows / run.rate) / paced.seconds
    cores += step_cores * (partitions / worker.partitions) ** 2
    kafka_bytes = nodes * per_node(run, run.public_bytes + run.internal_bytes)
    return {
        "Requests a second": requests,
        "Packet collectors, cores": requests * PACKETS_PER_REQUEST * packet_ns / 1e9,
        f"Workers, each {LOAD:.0%} busy": math.ceil(cores / LOAD),
        "Cores in one partition: coordinator, run at this size": coordinator_cores(nodes, partitions),
        "… one service's detection": nodes * single(run, "detect"),
        "… incidents": nodes * single(run, "incidents"),
        "Kafka, MB a second, each copy": kafka_bytes / 1e6,
        "Kafka, cores": nodes * per_node(run, run.broker_s),
        "ClickHouse, cores for inserts": nodes * per_node(run, run.clickhouse_s),
        "ClickHouse, TB of requests for 30 days": requests * request_bytes * 30 * _DAY_S / 1e12,
        "`worker.partitions`": partitions,
        "`worker.step_mb`": max(worker.step_mb, rows * MESSAGE_BYTES_PER_ROW * worker.step_s / LOAD / 1e6),
        "`worker.max_held_rows`, millions": max(worker.max_held_rows, rows * worker.idle_s) / 1e6,
        "`workloads.max_clients`": max(_SITE.workloads.max_clients, nodes * CLIENTS_PER_NODE / partitions),
    }


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("costs", type=Path)
    parser.add_argument("--packet-ns", type=float, required=True, help="`collect packets`' CPU time a packet")
    parser.add_argument("--request-bytes", type=float, required=True, help="a stored request's bytes on disk")
    arguments = parser.parse_args()
    runs = {name: Run(**values) for name, values in json.loads(arguments.costs.read_text()).items()}
    if not {BACKLOG, PACED} <= runs.keys():
        parser.error(f"{arguments.costs} is from a run without the parts `backlog` and `paced`")
    columns = [needs(runs, n // GPUS_PER_NODE, arguments.packet_ns, arguments.request_bytes) for n in GPUS]
    print_table(
        ["Projection", *(f"{gpus:,} GPUs" for gpus in GPUS)],
        ([name, *(_figure(column[name]) for column in columns)] for name in columns[0]),
    )
    if proxied := runs.get(PROXIED):
        limit = REQUESTS_PER_NODE_S / max(single(proxied, "match"), single(proxied, "gateway"))
        print(f"\nOne gateway's partition fills a core at {round(limit, -2):,.0f} requests a second.")


if __name__ == "__main__":
    main()
