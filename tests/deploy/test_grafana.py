"""There is no Grafana to run, so its queries are run on the demo's data, read-only, as it would send them."""

import itertools
import re

import pytest

from deploy.grafana.generator import files
from hoplens.demo import scenario
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_sql.rollup import Rollup
from hoplens_sql.store import Store
from tests.support import grafana, needs, story

START = int(scenario().start.timestamp())
END = START + 1500
BOARDS = grafana.boards()
PANELS = {f"{board['uid']}: {panel['title']}": panel for board in BOARDS for panel in board["panels"]}
RULES = {rule["uid"].removeprefix("hoplens-"): rule for rule in grafana.rules()}
QUERIES = grafana.all_queries()
HOSTILE = "x\\') OR 1=1 --$__timeFilter(<img src=x>"


@pytest.fixture(scope="module")
def demo(demo_db):
    with Store(demo_db) as store:
        story.tell(store, (START + 900) * SECOND)
        lost = {"cause": "missing", "place": "host/n", "messages": 2}
        story.put(store, "gaps", [(50, lost)], START * SECOND)
        story.put(store, "telemetry_sources", [(50, {"status": "ok"})], START * SECOND)
        story.put(store, "late_records", [(50, {"stage": "enrich"})], START * SECOND)
        yield store


def run(store, sql, since=START, until=END, **options):
    """The kind of each column, and the rows."""
    result = store.client.query(grafana.expand(sql, since, until, **options), settings={"readonly": 2})
    kinds = {
        "DateTime": "time",
        "String": "text",
        "UInt": "number",
        "Int": "number",
        "Float": "number",
        "Bool": "flag",
    }
    names = [re.match(r"(?:LowCardinality\(|Nullable\()*([A-Za-z]+)", t.name)[1] for t in result.column_types]
    return dict(zip(result.column_names, (kinds[name] for name in names), strict=True)), result.result_rows


def copy_rows(store, view, select):
    record = all_records()[view]
    batch = Batch(record, record.conform(store.arrow(select)))
    store.insert(batch)
    rollup = Rollup(store.client)
    rollup.note(batch)
    rollup.refresh()


def test_committed_files_are_what_the_generator_writes():
    written = {path: path.read_text() for path in grafana.FOLDER.rglob("*.json")}
    assert written == files(), "run python -m deploy.grafana.generator"
    assert len(BOARDS) == 8


@pytest.mark.parametrize("name", PANELS)
def test_panel_gets_data_of_the_shape_that_it_needs(demo, name):
    panel = PANELS[name]
    (target,) = panel["targets"]
    columns, rows = run(demo, target["rawSql"])
    kinds, defaults = list(columns.values()), panel["fieldConfig"]["defaults"]
    assert rows
    assert defaults["noValue"]
    if panel["type"] == "timeseries":
        labelled = "series" in defaults.get("displayName", "")
        assert kinds == (["time", "text", "number"] if labelled else ["time"] + ["number"] * (len(kinds) - 1))
        keys = [row[: 1 + labelled] for row in rows]
        # The plugin cannot widen a table that is out of order.
        assert [key[0] for key in keys] == sorted(key[0] for key in keys)
        assert len(set(keys)) == len(keys)
        assert any(value is not None for row in rows for value in row[1 + labelled :])
        assert (target["format"], bool(defaults["unit"])) == (0, True)
    elif panel["type"] == "stat":
        assert (kinds, len(rows), rows[0][0] is None) == (["number"], 1, False)
    for override in panel["fieldConfig"].get("overrides", ()):
        for link in (link for p in override["properties"] if p["id"] == "links" for link in p["value"]):
            assert re.match(r"/d/([\w-]+)", link["url"])[1] in {board["uid"] for board in BOARDS}
            assert {
                override["matcher"]["options"],
                *re.findall(r"fields\.(\w+)", link["url"]),
            } <= columns.keys()


@pytest.mark.parametrize(
    "name", ["Overview and objectives: TTFT p95", "Overview and objectives: Requests", "Hops: Nodes"]
)
def test_rollups_give_what_the_requests_give(demo, name):
    raw, minutes, hours = (sorted(run(demo, QUERIES[name], step_s=step)[1]) for step in (10, 60, 3600))
    for values in zip(*(itertools.chain(*rows) for rows in (raw, minutes, hours)), strict=True):
        if isinstance(values[0], float):
            # The two kinds of quantile may also pick neighbouring requests.
            assert values[1] == pytest.approx(values[0], rel=0.02) == values[2]
        else:
            assert len(set(values)) == 1


def test_annotations_mark_the_faults_and_the_job(demo):
    node = [b"sim-gpu-3".hex().upper()]
    columns, rows = run(demo, QUERIES["Annotation: Incidents"], node=node)
    assert columns == {"time": "time", "timeEnd": "time", "title": "text", "text": "text"}
    assert {row[2] for row in rows} & {"job_started", "slow_storage"} == {"job_started"}
    assert [row[2] for row in run(demo, QUERIES["Annotation: Jobs"], node=node)[1]] == [
        "1005 finetune on sim-gpu-3"
    ]


def test_name_that_looks_like_sql_a_macro_or_html_stays_text(demo):
    name, later = f"unhex('{HOSTILE.encode().hex()}')", "start + INTERVAL 1 DAY AS start"
    copy_rows(
        demo,
        "requests",
        f"SELECT * REPLACE ({name} AS node, {name} AS service, {later}) "
        "FROM (SELECT * FROM requests WHERE service = 'sim-llm' ORDER BY start LIMIT 7)",
    )
    copy_rows(demo, "jobs", f"SELECT * REPLACE ({name} AS node, {later}) FROM jobs WHERE id = '1005'")
    span = START, END + 86_400
    chosen = {
        variable: [
            value for value, text in run(demo, QUERIES[f"Variable: {variable}"], *span)[1] if text == HOSTILE
        ]
        for variable in ("service", "node")
    }
    assert [row[0] for row in run(demo, QUERIES["Hops: Nodes"], *span, **chosen)[1]] == [HOSTILE]
    ((_, _, text),) = run(demo, QUERIES["Annotation: Jobs"], *span, **chosen)[1]
    assert "&lt;img" in text
    assert run(demo, QUERIES["Overview and objectives: Incidents"], *span, **chosen)[1] == []


def firing(store, uid, until):
    query, threshold = RULES[uid]["data"]
    columns, rows = run(store, query["model"]["rawSql"], until - query["relativeTimeRange"]["from"], until)
    if rows:
        assert list(columns.values()) == ["text"] * (len(columns) - 1) + ["number"]
        assert set(re.findall(r"\$labels\.(\w+)", str(RULES[uid]["annotations"]))) <= columns.keys()
    assert len({row[:-1] for row in rows}) == len(rows)
    (limit,) = threshold["model"]["conditions"][0]["evaluator"]["params"]
    return [row[:-1] for row in rows if row[-1] > limit]


def test_each_alert_fires_on_its_fault_and_not_otherwise(demo):
    copy_rows(
        demo,
        "captures",
        "SELECT * REPLACE (time + INTERVAL 2 DAY AS time, frames AS dropped) "
        f"FROM captures WHERE tap = 'edge' AND time >= toDateTime({START}) ORDER BY time LIMIT 9",
    )
    assert ("cluster", "slow_storage", "sim-gpu-1") in [
        row[1:4] for row in firing(demo, "incident", START + 350)
    ]
    assert [(row[0], row[2]) for row in firing(demo, "xid", START + 900)] == [("sim-media", "79")]
    assert firing(demo, "tap-loss", START + 2 * 86_400 + 200) == [("edge",)]
    assert firing(demo, "gaps", START + 290)
    assert firing(demo, "silence", END + 900) == [()]
    quiet = {
        "incident": START - 60,
        "xid": START + 600,
        "tap-loss": START + 290,
        "gaps": END,
        "silence": START + 600,
    }
    assert {uid: firing(demo, uid, until) for uid, until in quiet.items()} == {uid: [] for uid in RULES}


def test_alert_for_an_incident_on_no_node_names_its_service(demo):
    moved = "start + INTERVAL 3 DAY AS start, end + INTERVAL 3 DAY AS end, NULL AS node, [] AS nodes"
    copy_rows(demo, "incidents", f"SELECT * REPLACE ({moved}) FROM incidents WHERE cause = 'incast'")
    fired = firing(demo, "incident", START + 3 * 86_400 + 500)
    assert [row[3] for row in fired if row[2] == "incast"] == ["sim-llm"]


def test_silenced_incident_pages_nobody_until_the_silence_ends(demo):
    def causes(second):
        return {row[2] for row in firing(demo, "incident", START + 900 + second)}

    assert causes(470) & {"slow_replica", "replica_down"} == {"slow_replica"}
    assert "replica_down" in causes(490)
    later = (START + 4 * 86_400) * SECOND
    xid = {"xid": 79, "onset_known": True, "action": "reset"}
    story.put(demo, "gpu_events", [(0, xid | {"node": node}) for node in ("quiet", "loud")], later)
    silenced = {"cause": "xid", "nodes": ["quiet"], "end": later, "silenced_until": later + 999 * SECOND}
    story.put(demo, "incidents", [(0, silenced)], later)
    assert [row[0] for row in firing(demo, "xid", later // SECOND + 60)] == ["loud"]


def test_deploys_silences_and_unwatched_taps_are_marked(demo):
    marks = [
        run(demo, QUERIES[f"Annotation: {name}"])[1][0][-1] for name in ("Deploys", "Silences", "Not watched")
    ]
    assert marks == ["atlas to v2", "replica b-0 by kim: swapping its GPU", "tap edge"]


def test_alerts_link_to_sections_of_the_runbook(demo):
    sections = {
        rule["annotations"]["runbook_url"].partition("docs/runbook.md#")[2] for rule in RULES.values()
    }
    causes = {row["cause"] for row in demo.rows("SELECT cause FROM incidents")}
    headings = re.findall(r"(?m)^#+ `?(\w+)", (needs.ROOT / "docs/runbook.md").read_text())
    assert sections - {"{{ $labels.cause }}"} | causes <= set(headings)
