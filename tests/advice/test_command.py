import json

import numpy as np
import pytest

from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_sql.store import Store
from tests.support.cli import hoplens
from tests.support.turns import requests

FIRST, SECOND = "2026-05-28T20:26..2026-05-28T20:35", "2026-05-28 22:35+02:00..2026-05-29"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advise")
    (folder / "site.toml").write_text('[services.chat]\nendpoints = ":443"\nobjectives.ttft_ms = 500')
    with Store(folder / "db") as store:
        starts = np.arange(1000)
        store.insert(Batch(REQUESTS, requests(starts, ttft_ms=np.where(starts < 500, 900.0, 100.0))))
    return folder


def test_advice_goes_to_standard_output_and_silent_topics_to_standard_error(folder):
    done = hoplens("advise", "--db", folder / "db", "--config", folder / "site.toml", "--range", FIRST)
    assert done.stdout.startswith("[objectives] chat\n  The ttft_ms objective is missed: 100% of streams")
    assert "kv_cache, capacity, priority, replicas, buffers, placement" in done.stderr


def test_comparison_as_json(folder):
    done = hoplens("advise", "--db", folder / "db", "--before", FIRST, "--after", SECOND, "--format", "json")
    (piece,) = json.loads(done.stdout)
    assert piece["numbers"]["changes"][0]["change"] == -800


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--before", FIRST], "give --before and --after together"),
        (["--range", "yesterday..today"], "--range: expected a time"),
        (["--range", "2026-02-01..2026-01-01"], "ends before it begins"),
        (["--catch", "90"], "--catch: expected a share"),
        (["--service", "cat"], "no requests to 'cat'; there are ['chat']"),
    ],
)
def test_wrong_option_exits_2_with_its_cause(folder, arguments, message):
    done = hoplens("advise", "--db", folder / "db", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
