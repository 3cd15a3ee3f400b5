"""Seeded simulations, the rows that they give the detect stage, and what it makes of them."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hoplens.simulator import FAULT_KINDS, Fault, Scenario, simulate
from hoplens_collectors.merge import merge
from hoplens_collectors.packets.collector import collect_frames
from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas.clock import END
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records import all_records
from hoplens_schemas.records.incidents import INCIDENTS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site, load_site
from hoplens_streams.detect.stage import DetectStage
from hoplens_streams.pipeline import Pipeline
from hoplens_streams.sessions.stage import SessionStage

STRENGTHS = (0.3, 2.0)
FAULT_S = 90
STRETCH_HOURS = 6


def faulty(seed: int) -> Scenario:
    """Successive seeds go through the kinds. One fault in three strikes every node."""
    rng = np.random.default_rng((seed, 7))
    kind = list(FAULT_KINDS)[seed % len(FAULT_KINDS)]
    strength = math.exp(rng.uniform(*np.log(STRENGTHS)))
    node = None if rng.random() < 1 / 3 else f"sim-gpu-{rng.integers(1, 4)}"
    fault = Fault(kind, rng.uniform(180, 210), FAULT_S, strength, node)
    return Scenario(seed=seed, duration_s=round(fault.end_s) + 45, gateway=kind == "gateway", faults=(fault,))


def healthy(seed: int) -> Scenario:
    """Successive seeds follow one daily curve, on which the peak load is four times the lowest."""
    start = datetime(2026, 1, 5, tzinfo=UTC) + timedelta(hours=seed * STRETCH_HOURS % 24)
    return Scenario(seed=seed, duration_s=STRETCH_HOURS * 3600, start=start, swing=0.6)


def stored_rows(scenario: Scenario, cache: Path) -> tuple[Site, list[Batch]]:
    """What the stages store of a simulation's files, kept in the cache so that detection can run again."""
    folder = cache / f"{'fault' if scenario.faults else 'healthy'}-{scenario.seed}"
    if not (folder / "site.toml").exists():
        _fill(folder, scenario)
    files = sorted(folder.glob("*.arrow"))
    batches = [Batch(all_records()[file.stem], pa.ipc.open_file(file).read_all()) for file in files]
    return load_site(folder / "site.toml"), batches


def stored_from(taps: Mapping[str, Path], site: Site, telemetry: Sequence[str] = ()) -> list[Batch]:
    """One batch for each record."""
    tables: dict[Record, list[pa.Table]] = {}
    sources = read_telemetry(telemetry, site)
    sources += [collect_frames(tap, read_capture(str(path)), site) for tap, path in taps.items()]
    pipeline = Pipeline(site)
    for report in merge(sources):
        for batch in pipeline.step(report.batches, report.watermark_ns):
            tables.setdefault(batch.record, []).append(batch.table)
    return [Batch(record, pa.concat_tables(parts).combine_chunks()) for record, parts in tables.items()]


def detected(site: Site, stored: list[Batch]) -> list[dict[str, Any]]:
    """Each incident as it last stood, when the last two stages run again over stored rows."""
    sessions, stage = SessionStage(site), DetectStage(site)
    for batch in stored:
        if batch.record is REQUESTS:
            sessions.feed(batch)
    for batch in stored + sessions.advance(END):
        if batch.record in stage.inputs:
            stage.feed(batch)
    results = (batch.table for batch in stage.advance(END) if batch.record is INCIDENTS)
    table = pa.concat_tables([INCIDENTS.empty(), *results])
    table = table.append_column("opened_ns", table["opened"].cast(pa.int64()))
    rows = table.drop_columns(["start", "end", "opened", "time"]).to_pylist()
    return list({row["id"]: row for row in rows}.values())


def _fill(folder: Path, scenario: Scenario) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="hoplens-") as scratch:
        files = simulate(scratch, scenario)
        site_text = files.config.read_text()
        stored = stored_from(files.taps, load_site(files.config), [str(files.telemetry)])
    for batch in stored:
        with pa.ipc.new_file(folder / f"{batch.record.name}.arrow", batch.table.schema) as writer:
            writer.write_table(batch.table)
    (folder / "site.toml").write_text(site_text)
