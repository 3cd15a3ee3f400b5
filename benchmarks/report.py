"""The report for 800 replicas, beside that of another commit in the same run.

The rows are made up in SQL: 100 nodes of eight replicas, each with a request every 2.5 s, GPU samples,
sessions and 20 incidents. With no gateway or site file each endpoint is a service, so both cases are timed.
Each commit fills the columns that it has, and builds its page in a process of its own.
"""

import argparse
import cProfile
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from hoplens.advice import Scope
from hoplens.report.build import build_report
from hoplens_schemas.site import Site
from hoplens_sql.store import Store

ROOT = Path(__file__).parent.parent
REPLICAS, PER_NODE, EVERY_MS, START_S = 800, 8, 2500, 1_800_000_000
_PACKAGES = ("", "schemas", "collectors", "sql", "streams")
_CASES = {"One service behind a gateway": "'chat'", "A service for each endpoint": "endpoint"}


def _fill(store: Store, view: str, rows: int, given: str, values: dict[str, str]) -> None:
    known = store.rows(
        f"SELECT name FROM system.columns WHERE database = 'hoplens' AND table = '{view}_data'"
    )
    if own := {row["name"]: values[row["name"]] for row in known if row["name"] in values}:
        store.client.command(
            f"INSERT INTO {view}_data ({', '.join(f'`{name}`' for name in own)}) "
            f"WITH {given} SELECT {', '.join(own.values())} FROM numbers({rows})"
        )
        # Else a merge in the background would count as the report's time.
        store.client.command(f"OPTIMIZE TABLE {view}_data FINAL")


def fill(store: Store, minutes: int, service: str) -> None:
    def given(replica: str, ms: str) -> str:
        return (
            f"{replica} AS r, concat('gpu-', toString(intDiv(r, {PER_NODE}))) AS machine, "
            f"concat(machine, ':', toString(8000 + r % {PER_NODE})) AS endpoint, "
            f"fromUnixTimestamp64Milli(toInt64({START_S}000 + {ms})) AS at, "
            "cityHash64(number) % 10000 / 10000 AS luck, 80 + 900 * pow(luck, 4) AS waited"
        )

    names = {"id": "number + 1", "start": "at", "time": "at", "node": "machine", "service": service}
    names |= {"replica": "endpoint", "model": "concat('model-', toString(r % 4))", "client_id": "toString(r)"}
    waits = dict.fromkeys(("wait_ms", "ttft_ms"), "waited + 5") | {
        "cluster_ms": "waited",
        "queue_ms": "waited - 80",
    }
    request = names | waits | {"client_network_ms": "4", "gateway_ms": "1", "duration_ms": "waited + 2000"}
    request |= {"end": "at + 3", "kind": "'stream'", "ending": "'complete'", "request_id": "number + 1"}
    request |= {"status": "if(luck < 0.002, 503, 200)", "outcome": "if(luck < 0.002, 'server_error', 'ok')"}
    request |= {"failed": "luck < 0.002", "request_bytes": "500 + 30000 * luck", "response_bytes": "20000"}
    request |= {
        "inter_chunk_mean_ms": "25",
        "inter_chunk_max_ms": "60",
        "gpu_utilization": "0.3 + 0.6 * luck",
    }
    request |= {"tenant": "concat('team-', toString(number % 7))"}
    seconds, each = 60 * minutes, f"number % {REPLICAS}"
    for view in ("requests", "attempts"):
        rows = seconds * 1000 // EVERY_MS * REPLICAS
        _fill(store, view, rows, given(each, f"number * {EVERY_MS} / {REPLICAS}"), request)
    sample = names | {"uuid": "endpoint", "utilization": "luck", "model": "'GPU'"}
    _fill(store, "gpu_samples", seconds // 5 * REPLICAS, given(each, f"number * 5000 / {REPLICAS}"), sample)
    session = names | {
        "end": f"at + {seconds}",
        "workload": "'U2'",
        "actor": "'user'",
        "ingress_ratio": "luck",
    }
    session |= {"requests": str(seconds * 1000 // EVERY_MS), "ingress_bytes": "1e6", "egress_bytes": "2e6"}
    _fill(store, "sessions", REPLICAS, given(each, "0"), session)
    incident = names | {
        "end": "at + 120",
        "resolution": "'recovered'",
        "scope": "'cluster'",
        "hop": "'cluster'",
    }
    incident |= {
        "cause": "'slow_replica'",
        "nodes": "[machine]",
        "replicas": "[endpoint]",
        "affected_requests": "48",
    }
    _fill(store, "incidents", 20, given("number * 37", f"number * {seconds * 40}"), incident)


def measure(folder: Path, minutes: int, service: str, profile: bool) -> None:
    with Store(folder) as store:
        fill(store, minutes, service)
        began = time.process_time()
        if profile:
            cProfile.runctx("build_report(store, Site(), Scope())", globals(), locals(), sort="cumtime")
        else:
            size = len(build_report(store, Site(), Scope()).encode())
            print(json.dumps([time.process_time() - began, size / 1e6]))


def _in_tree(tree: Path, minutes: int, case: str) -> list[float]:
    path = os.pathsep.join(str(tree / package) for package in _PACKAGES)
    command = [sys.executable, "-P", __file__, "--minutes", str(minutes), "--case", case]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE, check=True)
    return list(json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="d76b8e8", metavar="COMMIT")
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--case", choices=_CASES, help="time this case alone, with the code that is imported")
    parser.add_argument("--profile", action="store_true", help="with --case")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hoplens-") as folder:
        if options.case:
            return measure(Path(folder), options.minutes, _CASES[options.case], options.profile)
        packed = subprocess.run(
            ["git", "archive", options.against], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
            archive.extractall(folder, filter="data")
        print(f"| CPU-seconds | {options.against} | This tree | Times as fast | MB |\n|---|---|---|---|---|")
        for case in _CASES:
            (before, _), (now, size) = (
                _in_tree(tree, options.minutes, case) for tree in (Path(folder), ROOT)
            )
            print(f"| {case} | {before:.1f} | {now:.1f} | {before / now:.1f} | {size:.1f} |", flush=True)
    return None


if __name__ == "__main__":
    main()
