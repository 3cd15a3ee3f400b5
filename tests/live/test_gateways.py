"""Requests through a real gateway give the same rows through Kafka as through `analyze`."""

import hoplens
from hoplens_schemas.records.captures import ANALYZED_FILES, PACKET_SLICES
from hoplens_sql.store import Store
from tests.live.checks import assert_same_rows, stored_rows
from tests.support.engines import TAPS, folder_of


def test_retries_and_a_killed_replica(stack, tmp_path):
    taps = {tap: folder_of("haproxy-held") / f"{tap}.pcap.xz" for tap in TAPS}
    hoplens.analyze(taps=taps, db=tmp_path / "analyzed")
    with Store(tmp_path / "analyzed") as store:
        assert store.rows("SELECT max(attempts) AS most FROM requests")[0]["most"] > 1
        of_files = ANALYZED_FILES, PACKET_SLICES
        expected = {record: rows for record, rows in stored_rows(store).items() if record not in of_files}
    stack.run("collect", "packets", *(f"--tap={tap}={path}" for tap, path in taps.items())).finish()
    assert_same_rows(stack, expected, stack.run("worker"))
