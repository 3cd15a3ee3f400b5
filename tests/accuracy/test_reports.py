"""Captures rebuilt from other projects' bug reports. Each case.json has its thread and the expected rows."""

import json

import pytest

from hoplens import analyze
from hoplens_sql.store import Store
from tests.support import needs

CASES = (
    "anthropic-cached-tokens",
    "blank-keepalive-unary",
    "gzip-held-stream",
    "responses-websocket",
    "stream-error-in-200",
    "stream-error-outage",
)


@pytest.mark.parametrize("name", CASES)
def test_capture_gives_the_expected_rows(name, tmp_path):
    folder = needs.shared("reports", name)
    case = json.loads((folder / "case.json").read_text())
    (capture,) = case["args"]
    analyze(folder / capture, db=tmp_path)
    with Store(tmp_path) as store:
        assert store.rows(case["sql"]) == case["expect"]
