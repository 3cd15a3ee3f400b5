"""Draining, on a real slurmctld."""

import pytest

from tests.support.incidents import RESOLVED, Bench
from tests.support.targets import Slurm


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as servers:
        yield servers.launch()


@pytest.fixture
def run(database, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    return Bench(database, drain={"gpu": {"scontrol": slurm.scontrol, "causes": "xid", "timeout_s": 60}})


def test_a_node_is_drained_once_and_undrained(run, slurm):
    run.put(1).die_in("drain.gpu", "apply", got_through=True).after(1).after(60)
    assert "DRAIN" in slurm.state("gpu-1")
    assert run.states(1) == ["started", "done"]
    run.send(1, **RESOLVED)
    assert "DRAIN" not in slurm.state("gpu-1")
    assert run.states(1)[-1] == "undone"


def test_a_persons_drain_is_left_alone_whether_it_came_before_or_after(run, slurm):
    slurm.control("update", "NodeName=gpu-2", "State=DRAIN", "Reason=new fans")
    run.send(2).send(3)
    slurm.control("update", "NodeName=gpu-3", "State=DRAIN", "Reason=new fans")
    run.send(2, **RESOLVED).send(3, **RESOLVED)
    for number in (2, 3):
        assert run.states(number)[-1] == "overridden:person"
        assert "DRAIN" in slurm.state(f"gpu-{number}")
        assert "Reason=new fans" in slurm.control("show", "node", f"gpu-{number}")


def test_a_node_that_a_person_resumed_is_not_drained_again(run, slurm):
    run.settings["guards"] = {"cooldown_s": 0}
    run.restart().send(4).send(5, node="gpu-4")
    slurm.control("update", "NodeName=gpu-4", "State=RESUME")
    run.after(60).send(4, revision=2, state="updated")
    assert run.states(5) == ["blocked:already_done", "blocked:person"]
    assert "DRAIN" not in slurm.state("gpu-4")
    assert run.states(4) == ["started", "done", "overridden:person"]


def test_an_unknown_node_is_recorded(run):
    assert "not found" in run.send(77).rows(77)[-1]["detail"]
