"""The live pipeline against the real broker. Needs Java and Maven, and root for the capture.

python -m benchmarks.live [latency] [takeover] [sync]
"""

import argparse
import os
import signal
import tempfile
import threading
import time
import uuid
from pathlib import Path

import numpy as np

from benchmarks.support.pinned import cpu_seconds
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_sql.ddl import table_of
from hoplens_streams.worker.sink import sync_to_disk
from tests.live.checks import publish
from tests.support.network import SERVER, Network
from tests.support.stack import Stack, wait_for
from tests.support.traffic import reports, straight_run

_TAPS = ("edge", "cluster")


def latency(stack: Stack) -> None:
    """From a response's last byte on the wire until a query first shows its request."""
    worker = stack.run("worker").healthy()
    with Network() as network:
        network.start(delay_ms=20, think_ms=100)
        network.relay(stack.broker.port)
        arguments = (
            "collect",
            "packets",
            "--tap",
            "edge=edge",
            "--tap",
            "cluster=cluster",
            "--server",
            SERVER,
        )
        collector = stack.run(*arguments, prefix=network.prefix("switch"))
        wait_for(lambda: collector.alive() and "capturing on" in collector.output, "the capture")
        before_s, began = cpu_seconds(worker.pid), time.monotonic()
        clients = [threading.Thread(target=lambda: [network.ask() for _ in range(125)]) for _ in range(4)]
        for client in clients:
            client.start()
        delays: dict[int, float] = {}

        def all_seen() -> bool:
            rows = stack.store.rows("SELECT id, toUnixTimestamp64Nano(end) AS end FROM requests")
            for row in rows:
                delays.setdefault(row["id"], (time.time_ns() - row["end"]) / 1e9)
            return len(delays) >= 500

        wait_for(all_seen, "500 requests")
        share = (cpu_seconds(worker.pid) - before_s) / (time.monotonic() - began)
        collector.stop()
    median, p99, worst = np.percentile(list(delays.values()), [50, 99, 100])
    print(f"| A request's end to a query | Median {median:.1f} s, p99 {p99:.1f} s, worst {worst:.1f} s |")
    print(f"| The worker's share of a core meanwhile | {share:.0%} |")


def takeover(stack: Stack) -> None:
    """From kill -9 of one of two workers until the other has stored requests that were sent afterwards."""
    workers = [stack.run("worker").healthy() for _ in range(2)]
    wait_for(lambda: all(w.metric("hoplens_worker_partitions") for w in workers), "a share")
    time.sleep(5)
    workers[0].stop(signal.SIGKILL)
    began = time.monotonic()
    for tap in _TAPS:
        publish(stack, tap, reports(tap, 1000))
    wait_for(lambda: stack.count("requests") == 1000, "the requests")
    print(f"| Takeover after `kill -9` | {time.monotonic() - began:.1f} s |")


def sync(stack: Stack) -> None:
    """Inserts of 1,000 requests, in turns without and with the workers' settings for syncing."""
    rows = straight_run(Site(), *(reports(tap, 1000, steps=1) for tap in _TAPS))[REQUESTS]
    reset = "RESET SETTING fsync_after_insert, fsync_part_directory, min_rows_to_fsync_after_merge"
    walls_s: dict[bool, list[float]] = {False: [], True: []}
    cpu_s = dict.fromkeys(walls_s, 0.0)
    for synced in (False, True) * 4:
        stack.store.client.command(f"ALTER TABLE {table_of(REQUESTS)} {reset}")
        if synced:
            sync_to_disk(stack.store)
        before_s = cpu_seconds(stack.database.pid)
        for _ in range(10):
            began = time.monotonic()
            stack.store.insert(Batch(REQUESTS, rows), uuid.uuid4().hex)
            walls_s[synced].append(time.monotonic() - began)
        cpu_s[synced] += cpu_seconds(stack.database.pid) - before_s
    for synced, own in walls_s.items():
        cost = f"Median {np.median(own) * 1000:.0f} ms, and {cpu_s[synced] / len(own) * 1000:.0f} ms of CPU"
        print(f"| An insert, {'synced' if synced else 'not synced'} | {cost} |")


def main() -> None:
    parts = {part.__name__: part for part in (latency, takeover, sync)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOPLENS_SPOOL_DIR"] = f"{folder}/spool"
        stack = Stack(Path(folder))
        print("| What | Result |\n| --- | --- |")
        try:
            for name in arguments.parts or parts:
                stack.reset()
                parts[name](stack)
        finally:
            stack.close()


if __name__ == "__main__":
    main()
