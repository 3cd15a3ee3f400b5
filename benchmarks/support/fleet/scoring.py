"""Runs a trial through detection, and says whether it met its row."""

import math
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support.fleet import packets, rows, telemetry
from benchmarks.support.fleet.traffic import Request
from benchmarks.support.fleet.trials import FAULTS, Trial
from benchmarks.support.incident_cases import revisions, stored_from
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.site import Site, load_site
from hoplens_streams.enrich.queueing import Queueing
from hoplens_streams.enrich.stage import EnrichStage

Row = dict[str, Any]


def with_queue_times(batches: list[Batch]) -> list[Batch]:
    enrich = EnrichStage(Site())
    for batch in batches:
        if batch.record in Queueing.inputs:
            enrich.feed(batch)
    return [*enrich.advance(END), *(batch for batch in batches if batch.record not in Queueing.inputs)]


def from_rows(trial: Trial, attempts: list[Request]) -> list[Row]:
    """Every revision of every incident."""
    batches = rows.batches(attempts, trial.cluster.replicas, trial.named, trial.until_s, trial.seed)
    if trial.named:
        batches += telemetry.batches(attempts, trial.cluster.replicas, trial.until_s, trial.seed % 4 < 2)
    return revisions(Site(), with_queue_times(batches))


def from_packets(trial: Trial, attempts: list[Request]) -> list[Row]:
    site = load_site(None, [rows.name(number) for number in range(len(trial.cluster.replicas))], [])
    with tempfile.TemporaryDirectory(prefix="hoplens-") as folder:
        packets.write(attempts, path := Path(folder, "edge.pcap"), trial.until_s)
        return revisions(site, stored_from({"edge": path}, site))


def seconds(time_ns: int) -> float:
    return (time_ns - rows.EPOCH_NS) / SECOND


def delay_s(trial: Trial, found: list[Row]) -> float:
    """Until an incident has the right cause and replicas. Infinite unless it keeps them, and is alone."""
    cause, faulty = FAULTS[trial.name].cause, {rows.name(number) for number in trial.faulty}

    def is_right(row: Row) -> bool:
        return bool(
            row["cause"] == cause and {*row["replicas"]} <= faulty and bool(row["replicas"]) == bool(faulty)
        )

    if (
        len({row["id"] for row in found}) != 1
        or not is_right(found[-1])
        or seconds(found[0]["time"]) < trial.start_s
    ):
        return math.inf
    return next(seconds(row["time"]) for row in found if is_right(row)) - trial.start_s
