import re

from hoplens.advice import Scope
from hoplens.explain import explain
from hoplens.report.extent import Extent
from hoplens.report.incidents import Incidents
from hoplens.report.subject import Subject
from hoplens.report.waterfall import waterfall
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from tests.support.cli import hoplens, query


def test_demo_adds_a_labelled_simulation_to_the_recording_and_its_advice_can_be_asked_again(
    demo_run, demo_db
):
    real, simulated = demo_run.stdout.split("SIMULATED")
    assert "sim-" not in real
    assert "Advice (simulated)" in simulated
    sessions = query(
        demo_db,
        "SELECT startsWith(service, 'sim-') AS simulated, toUInt32(sum(requests)) AS turns, "
        "groupUniqArray(workload) AS workloads FROM sessions GROUP BY 1 ORDER BY 1",
    )
    assert sessions[0]["turns"] == 32
    assert set(sessions[1]["workloads"]) >= {"U1", "U2", "U3", "A1", "A2", "A3", "A4"}
    advice = hoplens("advise", "--db", demo_db, "--config", demo_db / "simulated-site.toml")
    assert "breaks from" in advice.stdout
    assert advice.stderr == ""


def test_demo_fills_every_view_but_actions(demo_db):
    with Store(demo_db) as store:
        views = store.rows("SELECT name FROM system.tables WHERE database = 'hoplens' AND engine = 'View'")
        empty = [v["name"] for v in views if not store.rows(f"SELECT 1 FROM `{v['name']}` LIMIT 1")]
    assert len(views) > 25
    assert empty == ["actions"]


def test_worker_code_finds_what_the_outage_lost_and_delayed(demo_db):
    with Store(demo_db) as store:
        gaps = store.rows("SELECT cause, place, messages FROM gaps")
        late = store.rows("SELECT DISTINCT record, JSONExtractString(row, 'node') AS node FROM late_records")
    assert gaps == [{"cause": "missing", "place": "host/sim-spare-2", "messages": 2}]
    assert late == [{"record": "gpu_samples", "node": "sim-spare-2"}]


def test_explain_holds_streams_against_streams_and_the_report_agrees_on_what_is_usual(demo_db):
    with Store(demo_db) as store:
        (incident,) = store.rows("SELECT id FROM incidents WHERE cause = 'job_started'")
        story = explain(store, str(incident["id"]))
        slowest = re.search(r"slowest streams at that hop: (\d+)", story)[1]
        usual = re.search(r"(?m)^  wait +\S+ +(\S+)$", explain(store, slowest))[1]
        extent = Extent(store, Scope(service="sim-llm"))
        (view,) = waterfall(Subject(extent, Site(), Incidents([], 0, 0), [], 0), int(slowest)).views
    # Whole answers were most of the requests before it, and fewer during it.
    before, during = map(float, re.search(r"(?m)^  cluster +(\S+) +(\S+)$", story).groups())
    assert 1.5 * before < during < 500
    assert view.table.rows[-1][2].endswith(f"{float(usual):.0f}\N{NO-BREAK SPACE}ms")
