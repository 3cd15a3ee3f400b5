"""Inputs rebuilt from other projects' bug reports. Each case.json names its thread and the rows to expect."""

import json
from pathlib import Path

from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas.site import Site

CASES = sorted(Path(__file__).with_name("reports").iterdir())


def test_each_case_gives_its_rows(store, monkeypatch):
    assert len(CASES) == 8
    for folder in CASES:
        case = json.loads((folder / "case.json").read_text())
        monkeypatch.chdir(folder)
        [source] = read_telemetry(case["args"][1::2], Site())
        batches = [batch for report in source for batch in report.batches]
        for batch in batches:
            store.insert(batch)
        assert store.rows(case["sql"]) == case["expect"], folder.name
        for name in {batch.record.name for batch in batches}:
            store.client.command(f"TRUNCATE TABLE {name}_data")
