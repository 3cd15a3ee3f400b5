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
from hoplens_schemas.site import Site, load_site
from hoplens_streams.detect.windows.stages import NodeWindows
from hoplens_streams.pipeline import STAGES, Pipeline, next_stage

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
    """What detection gets of a simulation's files, kept in the cache so that detection can run again."""
    folder = cache / f"{'fault' if scenario.faults else 'healthy'}-{scenario.seed}"
    if not (folder / "site.toml").exists():
        _fill(folder, scenario)
    files = sorted(folder.glob("*.arrow"))
    batches = [Batch(all_records()[file.stem], pa.ipc.open_file(file).read_all()) for file in files]
    return load_site(folder / "site.toml"), batches


def stored_from(taps: Mapping[str, Path], site: Site, telemetry: Sequence[str] = ()) -> list[Batch]:
    """What the stages before detection make of the files, as one batch for each record."""
    tables: dict[Record, list[pa.Table]] = {}
    sources = read_telemetry(telemetry, site)
    sources += [collect_frames(tap, read_capture(str(path)), site) for tap, path in taps.items()]
    stages = [stage(site) for stage in STAGES[: STAGES.index(NodeWindows)]]

    def route(batch: Batch, after: int) -> None:
        if (index := next_stage(batch.record, after)) is not None and index < len(stages):
            stages[index].feed(batch)
        elif index is not None:
            tables.setdefault(batch.record, []).append(batch.table)

    for report in merge(sources):
        for batch in report.batches:
            route(batch, -1)
        for index, stage in enumerate(stages):
            for batch in stage.advance(report.watermark_ns):
                route(batch, index)
    return [Batch(record, pa.concat_tables(parts).combine_chunks()) for record, parts in tables.items()]


def detected(site: Site, stored: list[Batch]) -> list[dict[str, Any]]:
    """Each incident as it last stood, when detection runs again over what the stages before it gave."""
    return list({row["id"]: row for row in revisions(site, stored)}.values())


def revisions(site: Site, given: list[Batch]) -> list[dict[str, Any]]:
    """Times are integers of nanoseconds."""
    pipeline = Pipeline(site)
    for batch in given:
        for stage in (stage for stage in pipeline.stages if batch.record in stage.broadcast):
            stage.feed(batch)
        if (index := next_stage(batch.record, STAGES.index(NodeWindows) - 1)) is not None:
            pipeline.stages[index].feed(batch)
    results = (batch.table for batch in pipeline.step([], END) if batch.record is INCIDENTS)
    table = pa.concat_tables([INCIDENTS.empty(), *results])
    plain = pa.schema(f.with_type(pa.int64()) if pa.types.is_timestamp(f.type) else f for f in table.schema)
    rows: list[dict[str, Any]] = table.cast(plain).to_pylist()
    return rows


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
