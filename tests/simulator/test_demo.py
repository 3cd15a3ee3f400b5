import re

from hoplens.explain import explain
from hoplens_sql.store import Store
from tests.support.cli import hoplens, query


def test_demo_adds_a_labelled_simulation_to_the_recording_and_its_advice_can_be_asked_again(
    demo_run, demo_db
):
    real, simulated = demo_run.stdout.split("SIMULATED")
    assert "sim-" not in real
    made_up, recorded = simulated.partition("Advice (simulated)")[2].split("Advice on the real recording")
    assert ("atlas-8b" in made_up, "sim-" in recorded) == (False, False)
    assert "the replicas in an incident are as fast as the others" in recorded
    sessions = query(
        demo_db,
        "SELECT startsWith(service, 'sim-') AS simulated, toUInt32(sum(requests)) AS turns, "
        "groupUniqArray(workload) AS workloads FROM sessions GROUP BY 1 ORDER BY 1",
    )
    assert sessions[0]["turns"] == 768
    assert set(sessions[1]["workloads"]) >= {"U1", "U2", "U3", "A1", "A2", "A3", "A4"}
    advice = hoplens("advise", "--db", demo_db, "--config", demo_db / "simulated-site.toml")
    assert "[objectives]" in advice.stdout
    assert advice.stderr == ""


def test_demo_finds_the_slow_replica_and_its_figures_agree_everywhere(demo_run, demo_db):
    with Store(demo_db) as store:
        (incident,) = store.rows("SELECT * FROM incidents WHERE service = 'chat'")
        story = " ".join(explain(store, None).split())
    assert (incident["cause"], incident["replicas"]) == ("slow_replica", ["vllm-1"])
    assert incident["summary"] in demo_run.stdout.split("SIMULATED")[0]
    assert incident["summary"] in (demo_db / "report.html").read_text().replace("&#39;", "'")
    observed = f"{incident['observed_wait_ms']:.0f} ms"
    assert observed in incident["summary"]
    assert f"{observed} median wait" in story
    assert re.search(rf"vllm-1 \d+ 0% {observed}", story)


def test_demo_s_job_incident_ends_with_the_job_and_its_failed_gpu_stays_open(demo_db):
    ends = query(
        demo_db,
        "WITH (SELECT max(end) FROM jobs WHERE id = '1005') AS job_end "
        "SELECT cause, resolution, abs(dateDiff('second', end, job_end)) < 15 "
        "AS with_the_job FROM incidents WHERE cause IN ('job_started', 'xid') ORDER BY cause",
    )
    assert [tuple(row.values()) for row in ends] == [
        ("job_started", "recovered", 1),
        ("xid", "input_ended", 0),
    ]


def test_demo_fills_the_views_of_every_layer(demo_db):
    layers = ("gpu", "host", "engine", "rnic", "storage", "switch")
    views = [f"{layer}_samples" for layer in layers] + ["storage_ops", "roce_flows", "microbursts", "jobs"]
    with Store(demo_db) as store:
        assert [view for view in views if not store.rows(f"SELECT 1 FROM {view} LIMIT 1")] == []
