"""Incidents on real recordings, and how small a delay inside the node is found among their timings.

python -m benchmarks.recorded_incidents FOLDER...

Each FOLDER holds recordings, each a folder with its taps' captures and a truth.json.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support.incident_cases import detected, stored_from
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import ATTEMPTS, REQUESTS
from hoplens_schemas.site import Site, load_site
from hoplens_streams.columns import floats, integers, with_columns

DELAYS_MS = (0, 200, 300, 450, 900)
PHASES_S = (0, 1.7, 3.4)
"""Where the steps of 5 seconds fall is chance, so each recording is also moved in time."""


def delayed(batch: Batch, delay_ms: float, phase_s: float) -> Batch:
    """The second half take longer inside the node. They come one at a time, so later too."""
    table = batch.table.sort_by("start")
    added = delay_ms * (np.arange(len(table)) >= len(table) // 2)
    after = (added.cumsum() * MILLISECOND + phase_s * SECOND).astype(np.int64)
    spans = {"duration_ms", "wait_ms", "ttft_ms", "cluster_ms"}.intersection(table.column_names)
    columns: dict[str, Any] = {name: floats(table, name) + added for name in spans}
    columns["time"] = integers(table, "time") + after
    columns["start"] = integers(table, "start") + after - (added * MILLISECOND).astype(np.int64)
    return Batch(batch.record, with_columns(table, **columns))


def found_inside(site: Site, batches: list[Batch], delay_ms: float) -> int:
    """In how many of the phases the cluster hop has an incident."""
    timed = [batch for batch in batches if batch.record in (ATTEMPTS, REQUESTS)]
    runs = (detected(site, [delayed(own, delay_ms, phase_s) for own in timed]) for phase_s in PHASES_S)
    return sum(any(row["hop"] == "cluster" for row in rows) for rows in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    found, runs = dict.fromkeys(DELAYS_MS, 0), 0
    print("| Recording | Fault | Incidents | Seconds to open |\n|---|---|---|---|")
    for file in (f for folder in parser.parse_args().folders for f in sorted(folder.glob("*/truth.json"))):
        truth = json.loads(file.read_text())
        site, fault = load_site(None, truth.get("servers", []), truth.get("storage", [])), truth["fault"]
        batches = stored_from({path.name.split(".")[0]: path for path in file.parent.glob("*.pcap*")}, site)
        rows = detected(site, batches)
        verdicts = ", ".join(" ".join([row["cause"], *row["replicas"]]) for row in rows) or "none"
        seconds = f"{(rows[0]['opened'] - fault['start_ns']) / SECOND:.0f}" if rows and fault else ""
        print(f"| {file.parent.name} | {fault['kind'] if fault else 'none'} | {verdicts} | {seconds} |")
        if "servers" in truth and (not fault or fault["hop"] not in ("cluster", "storage")):
            found = {ms: count + found_inside(site, batches, ms) for ms, count in found.items()}
            runs += len(PHASES_S)
    print(f"\n| Added inside the node | Found, of {runs} |\n|---|---|")
    for ms, count in found.items():
        print(f"| {ms} ms | {count} |")


if __name__ == "__main__":
    main()
