"""Speed and memory of the sessions stage, beside a plain Python loop that only sums each client's requests.

python -m benchmarks.sessions [--requests 1000000]
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_streams.sessions.stage import SessionStage

_BATCH = 5000
_PER_SECOND = 5000


def _batches(count: int, clients: int) -> Iterator[Batch]:
    rng = np.random.default_rng(0)
    for first in range(0, count, _BATCH):
        numbers = np.arange(first, first + _BATCH)
        end = 1_780_000_000 * SECOND + numbers * (SECOND // _PER_SECOND)
        names = [f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in (numbers % clients).tolist()]
        same = {"service": "chat", "node": "n", "server_ip": "10.0.0.1", "protocol": "tls", "kind": "stream"}
        same |= {"ending": "complete"}
        columns = {name: pa.repeat(value, _BATCH) for name, value in same.items()}
        columns |= {name: pa.repeat(1, _BATCH) for name in ("client_port", "server_port", "retransmits")}
        columns |= {
            name: rng.integers(100, 9000, _BATCH) for name in ("request_bytes", "response_bytes", "chunks")
        }
        columns |= {name: rng.uniform(1, 900, _BATCH) for name in ("upload_ms", "duration_ms", "wait_ms")}
        columns |= {"start": end - rng.integers(1, SECOND // 10, _BATCH), "end": end, "time": end}
        columns |= {"id": numbers, "client_id": names, "client_ip": names}
        yield Batch(REQUESTS, REQUESTS.from_columns(columns))


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _stage(count: int, clients: int) -> str:
    stage = SessionStage(Site())
    stage.feed(next(_batches(1, 10)))
    stage.advance(END)
    base_mb, spent_s = _peak_mb(), 0.0
    for batch in _batches(count, clients):
        began_s = time.process_time()
        stage.feed(batch)
        stage.advance(batch.table["time"][-1].value + 1)
        spent_s += time.process_time() - began_s
    grown_mb = _peak_mb() - base_mb
    state_mb = sum(table.nbytes for table in stage.save().values()) / 2**20
    return (
        f"{count / spent_s:,.0f} | {grown_mb:.0f} | {state_mb:.1f} | {stage.counters['sessions_evicted']:,}"
    )


def _plain_loop(count: int, clients: int) -> str:
    totals: dict[tuple[str, str], list[int]] = {}
    next(_batches(1, 10))
    base_mb, spent_s = _peak_mb(), 0.0
    for batch in _batches(count, clients):
        began_s = time.process_time()
        for row in batch.table.select(
            ["client_id", "service", "request_bytes", "response_bytes"]
        ).to_pylist():
            total = totals.setdefault((row["client_id"], row["service"]), [0, 0, 0])
            total[:] = total[0] + 1, total[1] + row["request_bytes"], total[2] + row["response_bytes"]
        spent_s += time.process_time() - began_s
    return f"{count / spent_s:,.0f} | {_peak_mb() - base_mb:.0f} | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    count = parser.parse_args().requests
    print(f"| {count:,} requests | Run | Per CPU-second | Memory grew, MB | State, MB | Sessions evicted |")
    print("| --- " * 6 + "|")
    for title, clients in (
        ("one endless session", 1),
        ("2,000 clients", 2000),
        ("one request a client", count),
    ):
        for name, run in (("stage", _stage), ("plain loop", _plain_loop)):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"| {title} | {name} | {pool.apply(run, (count, clients))} |", flush=True)


if __name__ == "__main__":
    main()
