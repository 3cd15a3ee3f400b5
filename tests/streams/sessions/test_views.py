import pyarrow as pa

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.records.sessions import SESSIONS
from hoplens_streams.sessions.stage import SessionStage
from tests.support.turns import EPOCH, requests, session_table, site


def test_views_show_the_mix_and_the_final_row_outlives_a_repeated_provisional_one(store):
    chat = requests([0, 90, 200], request_bytes=[1000, 1400, 1800], ttft_ms=[100.0, 200.0, 900.0])
    loop = requests(
        [1, 3.5, 6.3, 9000],
        request_bytes=[9000, 12_000, 20_000, 500],
        client="10.1.0.2",
        storage_bytes=[None, 600, 400, None],
        storage_ms=[None, 30.0, 10.0, None],
    )
    batch = Batch(REQUESTS, pa.concat_tables([chat, loop, requests([2], kind="probe")]))
    stage = SessionStage(site())
    stage.feed(batch)
    provisional, final = (
        Batch(SESSIONS, session_table(stage.advance(ns))) for ns in (EPOCH + 5 * SECOND, END)
    )
    for rows, token in ((batch, None), (provisional, "first"), (final, None), (provisional, "again")):
        store.insert(rows, token)

    def table(query):
        return [tuple(row.values()) for row in store.rows(query)]

    assert table("SELECT workload, state, requests FROM sessions ORDER BY start") == [
        ("U2", "closed", 3),
        ("A1", "closed", 3),
        ("unknown", "closed", 1),
    ]
    assert table("SELECT workload, sessions, requests, ingress_bytes FROM workload_mix ORDER BY time, 1") == [
        ("A1", 1, 3, 41_000),
        *(("U2", 1, 1, size) for size in (1000, 1400, 1800)),
        ("unknown", 1, 1, 500),
    ]
    assert table(
        "SELECT measure, low, high, sessions FROM workload_histograms WHERE workload = 'A1' ORDER BY 1"
    ) == [
        ("ingress_ratio", 0.5, 1, 1),
        ("mean_request_bytes", 8192, 16_384, 1),
        ("mean_response_bytes", 16_384, 32_768, 1),
        ("session_bytes", 65_536, 131_072, 1),
    ]
    assert table(
        "SELECT workload, ttft_p50_ms, ttft_p95_ms, storage_requests, storage_read_bytes, storage_mean_ms "
        "FROM workload_latency WHERE actor != 'unknown' ORDER BY 1"
    ) == [("A1", None, None, 2, 1000, 20), ("U2", 200, 900, 0, None, None)]
