"""Bytes on disk per request, and the dashboards, named queries and report on ten million requests.

The simulator's packets and telemetry go through the real pipeline, and that result is what is weighed. It is
then copied across more nodes and over a day, with its latencies shaken, and that is what is queried.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa

from hoplens.advice import Scope
from hoplens.api import analyze
from hoplens.report.build import build_report
from hoplens.simulator import Fault, Scenario, simulate
from hoplens_schemas.record import Record
from hoplens_schemas.records import all_records
from hoplens_schemas.site import Site
from hoplens_sql import ddl
from hoplens_sql.library import all_queries
from hoplens_sql.rollup import Rollup
from hoplens_sql.store import Store
from tests.support import grafana

DAY_S, SEED_S = 86_400, 600
SEED = Scenario(
    seed=1,
    duration_s=SEED_S,
    sessions_per_minute=80,
    replica_weights=(1,) * 7,
    faults=(Fault("slow_storage", 300, 60, node="sim-gpu-1"), Fault("incast", 450, 30, node="sim-gpu-2")),
)
START_S = int(SEED.start.timestamp())
GROWING = (
    "requests",
    "attempts",
    "connections",
    "storage_ops",
    "sessions",
    "request_minutes",
    "request_hours",
)
# The taps, the services and the faults stay as many as they were.
NOT_PER_NODE = ("captures", "burn_rates", "incidents", "baselines", "packet_slices", "analyzed_files")
# Read request by request, by the minute, and partly by the hour.
RANGES_S = {"2 hours": 7200, "6 hours": 21_600, "24 hours": DAY_S}


def make_seed(db: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="hoplens-") as folder:
        files = simulate(folder, SEED)
        analyze(taps=files.taps, telemetry=[files.telemetry], config=files.config, db=db)


def print_disk(store: Store) -> None:
    for name in GROWING:
        store.client.command(f"OPTIMIZE TABLE {name}_data FINAL")
    sizes = {
        row["table"].removesuffix("_data"): row
        for row in store.rows(
            "SELECT table, sum(rows) AS n, sum(bytes_on_disk) AS size FROM system.parts "
            "WHERE active AND database = 'hoplens' AND table LIKE '%_data' GROUP BY table"
        )
    }
    requests = sizes["requests"]["n"]
    growing = {name: sizes.pop(name) for name in GROWING if name in sizes}
    print("| Table (simulated) | Rows | Bytes a row | Bytes a request |\n|---|---|---|---|")
    for name, row in growing.items():
        print(f"| {name} | {row['n']:,} | {row['size'] / row['n']:.1f} | {row['size'] / requests:.1f} |")
    print(
        f"| All that grow with requests | | | {sum(row['size'] for row in growing.values()) / requests:.1f} |"
    )
    node_days = len(SEED.nodes) * SEED_S / DAY_S
    rest = sum(row["size"] for row in sizes.values())
    print(f"\nThe other tables grow with nodes and time: {rest / node_days / 1e6:.1f} MB a node and day.\n")


def multiply(store: Store, seed: dict[Record, pa.Table], requests: int) -> None:
    periods = DAY_S // SEED_S
    fleets = math.ceil(requests / periods / len(seed[all_records()["requests"]]))
    for record, rows in seed.items():
        table, copies = ddl.table_of(record), 1 if record.name in NOT_PER_NODE else fleets
        store.client.command(
            f"CREATE OR REPLACE TABLE default.seed ENGINE = Memory EMPTY AS FROM {table} SELECT *"
        )
        store.client.insert_arrow("default.seed", rows)
        # Four hours at a time.
        for first in range(0, periods * copies, 24 * copies):
            store.client.command(
                f"INSERT INTO {table} SELECT seed.* REPLACE ({_changes(record, copies)}) "
                f"FROM numbers({first}, {24 * copies}) AS copies CROSS JOIN default.seed AS seed"
            )
    store.client.command("DROP TABLE default.seed")
    Rollup(store.client).fill()
    while store.rows("SELECT 1 FROM system.merges"):
        time.sleep(1)


def _changes(record: Record, copies: int) -> str:
    fleet = f"number % {copies}"
    shift = f"toIntervalMicrosecond(intDiv(number, {copies}) * {SEED_S}000000 + {fleet} * 1013)"
    changes = []
    for field in record.fields:
        name = f"seed.`{field.name}`"
        if pa.types.is_timestamp(field.type.arrow):
            value = f"{name} + {shift}"
        elif field.name in ("node", "replica", "client_id", "switch") and copies > 1:
            value = f"concat({name}, '-', toString({fleet}))"
        elif field.name in ("id", "request_id") and pa.types.is_integer(field.type.arrow):
            value = f"cityHash64({name}, number)"
        elif field.unit == "ms" and pa.types.is_floating(field.type.arrow):
            value = f"{name} * (0.8 + cityHash64(seed.`{record.key[0]}`, number) % 100000 / 250000)"
        else:
            continue
        changes.append(f"{value} AS `{field.name}`")
    return ", ".join(changes)


def timed(work: Callable[[], object], repeats: int) -> tuple[float, float]:
    """The median wall and CPU seconds."""
    runs = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        runs.append((time.perf_counter() - wall, time.process_time() - cpu))
    return statistics.median(run[0] for run in runs), statistics.median(run[1] for run in runs)


def print_times(title: str, store: Store, queries: dict[str, str], repeats: int) -> None:
    settings = {"use_query_condition_cache": 0}
    times = {
        name: timed(partial(store.client.raw_query, sql, settings=settings, fmt="Native"), repeats)
        for name, sql in queries.items()
    }
    walls = [wall for wall, _ in times.values()]
    print(
        f"{title}: {len(walls)} queries, median {statistics.median(walls):.2f} s, "
        f"{sum(wall >= 1 for wall in walls)} of a second or more.\n\n"
        "| Slowest | Seconds | CPU seconds |\n|---|---|---|"
    )
    for name in sorted(times, key=times.__getitem__, reverse=True)[:5]:
        print(f"| {name} | {times[name][0]:.2f} | {times[name][1]:.2f} |")
    print(flush=True)


def run(folder: Path, requests: int, repeats: int) -> None:
    if not (folder / "seed").exists():
        make_seed(folder / "seed")
    with Store(folder / "seed") as store:
        print_disk(store)
        stored = (record for record in all_records().values() if record.stored)
        seed = {record: rows for record in stored if len(rows := store.arrow(f"FROM {record.name} SELECT *"))}
    with Store(folder / str(requests)) as store:
        if not store.rows("SELECT 1 FROM request_hours_data LIMIT 1"):
            multiply(store, seed, requests)
        (size,) = store.rows("SELECT sum(requests) AS n, uniqExact(node) AS nodes FROM request_minutes")
        print(f"{size['n']:,} requests on {size['nodes']} nodes in 24 hours.\n", flush=True)
        end = START_S + DAY_S
        for label, span in RANGES_S.items():
            queries = {
                name: grafana.expand(sql, end - span, end) for name, sql in grafana.all_queries().items()
            }
            print_times(f"Dashboards and alerts over {label}", store, queries, repeats)
        named = {name: query.text for name, query in all_queries().items()}
        print_times("Named queries over their default hour", store, named, repeats)
        began = time.perf_counter()
        report = build_report(store, Site(), Scope()).encode()
        print(f"The report on all of it: {len(report) / 1e6:.1f} MB in {time.perf_counter() - began:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000_000, help="at least this many")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the databases here, and use them again"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hoplens-") as folder:
        run(options.keep or Path(folder), options.requests, options.repeats)


if __name__ == "__main__":
    main()
