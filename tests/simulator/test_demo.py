from tests.support.cli import hoplens, query


def test_demo_adds_a_labelled_simulation_to_the_recording_and_its_advice_can_be_asked_again(tmp_path):
    done = hoplens("demo", "--db", tmp_path)
    real, simulated = done.stdout.split("SIMULATED")
    assert "sim-" not in real
    assert "Advice (simulated)" in simulated
    sessions = query(
        tmp_path,
        "SELECT startsWith(service, 'sim-') AS simulated, toUInt32(sum(requests)) AS turns, "
        "groupUniqArray(workload) AS workloads FROM sessions GROUP BY 1 ORDER BY 1",
    )
    assert sessions[0]["turns"] == 32
    assert set(sessions[1]["workloads"]) >= {"U1", "U2", "U3", "A1", "A2", "A3", "A4"}
    advice = hoplens("advise", "--db", tmp_path, "--config", tmp_path / "simulated-site.toml")
    assert "breaks from" in advice.stdout
    assert advice.stderr == ""
