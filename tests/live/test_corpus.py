"""The real recordings give the same rows through Kafka as through `analyze`."""

import json

import pytest

import hoplens
from hoplens_sql.store import Store
from tests.live.checks import assert_same_rows, stored_rows
from tests.support import needs
from tests.support.corpus import SCENARIOS
from tests.support.stack import wait_for


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each recording's taps, the SITE flags that fit them all, and what analyzing each in turn stores."""
    folders = [needs.shared("corpus", scenario) for scenario in SCENARIOS]
    truths = [json.loads((folder / "truth.json").read_text()) for folder in folders]
    servers, storage = (sorted({e for truth in truths for e in truth[key]}) for key in ("servers", "storage"))
    recordings = [
        {path.name.partition(".")[0]: path for path in sorted(f.glob("*.pcap.gz"))} for f in folders
    ]
    db = tmp_path_factory.mktemp("analyzed")
    for taps in recordings:
        hoplens.analyze(taps=taps, servers=servers, storage=storage, link_rate="80Mbit", db=db)
    with Store(db) as store:
        # Only `analyze` lists its files, and can go back to them for an incident's packets.
        own = "analyzed_files", "packet_slices"
        expected = {record: rows for record, rows in stored_rows(store).items() if record.name not in own}
    flags = [f"--server={e}" for e in servers] + [f"--storage={e}" for e in storage] + ["--link-rate=80Mbit"]
    return recordings, flags, expected


def collect(stack, taps, *flags):
    return stack.run("collect", "packets", *(f"--tap={tap}={path}" for tap, path in taps.items()), *flags)


def test_one_collector_for_each_recording_and_a_worker_that_starts_afterwards(stack, corpus):
    recordings, flags, expected = corpus
    for collector in [collect(stack, taps, *flags) for taps in recordings]:
        collector.finish()
    worker = stack.run("worker", *flags)
    assert_same_rows(stack, expected, worker)
    assert "WARNING" not in worker.output


def test_one_collector_for_each_tap_and_one_of_them_lags(stack, corpus):
    recordings, flags, expected = corpus
    worker = stack.run("worker", *flags).healthy()

    def run_together(taps):
        for collector in [collect(stack, {tap: path}, *flags) for tap, path in taps.items()]:
            collector.finish()

    # Those without a storage tap wait 30 s for one, so they go first.
    for number, taps in enumerate(sorted(recordings, key=len)):
        last = sorted(taps)[number % len(taps)]
        before = worker.metric("hoplens_worker_rows_in_total", "route")
        run_together({tap: path for tap, path in taps.items() if tap != last})
        wait_for(
            lambda n=before: worker.metric("hoplens_worker_rows_in_total", "route") > n, "the first taps"
        )
        run_together({last: taps[last]})
    assert_same_rows(stack, expected, worker)
