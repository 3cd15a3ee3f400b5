"""Doing, retrying, checking and undoing, and restarts in the midst of them."""

import json

import pytest

from hoplens.mitigate import orders
from hoplens_schemas.errors import InputError
from tests.support.incidents import RESOLVED

UPDATED = {"revision": 2, "state": "updated"}


def test_every_step_is_recorded_and_the_undo_names_the_first_node(bench, calls):
    run = bench(settings={"nodes": {"10.0.0.1": "gpu-a"}}).send(node="10.0.0.1")
    run.send(node="gpu-b", **UPDATED).send(node=None, cause="unknown", observed_wait_ms=310.0, **RESOLVED)
    assert calls() == ["out gpu-a", "in gpu-a"]
    assert run.states() == ["started", "done", "done", "undoing", "undone"]
    expected = {"action": "command", "rule": "command.pool", "node": "gpu-a", "cause": "xid", "step": 5}
    expected |= {"helped": True, "wait_before_ms": 900, "wait_after_ms": 310, "dry_run": False}
    assert {name: run.rows()[-1][name] for name in expected} == expected


def test_a_command_gets_the_incident_and_only_the_variables_named(bench, script, monkeypatch):
    monkeypatch.setenv("HOPLENS_DB_PASSWORD", "hidden")
    monkeypatch.setenv("POOL", "blue")
    run = bench(env=["POOL"]).send()
    given = json.loads(script.with_name("input").read_text())
    assert given.keys() == json.loads(run.topic[0]).keys()
    environment = script.with_name("environment").read_text()
    assert "POOL=blue" in environment
    assert "hidden" not in environment


@pytest.mark.parametrize(
    ("later", "helped"),
    [
        (UPDATED | {"observed_wait_ms": 500.0}, True),
        (UPDATED | {"observed_wait_ms": 800.0}, False),
        (UPDATED | {"observed_wait_ms": None}, None),
        (RESOLVED | {"resolution": "accepted"}, False),
        (RESOLVED | {"resolution": "no_data"}, None),
    ],
)
def test_whether_it_helped(bench, later, helped):
    last = bench().send().send(**later).after(300).rows()[-1]
    assert last["checked"] is not None
    assert last["helped"] is helped


def test_an_action_that_does_not_help_can_be_undone_and_is_not_tried_again(bench, calls):
    run = bench({"cooldown_s": 0}, undo_if_no_help=True).send().after(298)
    assert calls() == ["out gpu-1"]
    run.after(3).send(**UPDATED)
    assert calls() == ["out gpu-1", "in gpu-1"]


def test_the_undo_waits_for_hold_s(bench, calls):
    run = bench(hold_s=60).send().send(**RESOLVED).after(50)
    assert calls() == ["out gpu-1"]
    run.after(10)
    assert calls() == ["out gpu-1", "in gpu-1"]


def test_silence_is_no_recovery_so_a_person_decides(bench, calls):
    run = bench().send().send(**RESOLVED | {"resolution": "no_data"}).after(86_400)
    assert (calls(), run.states()[-1]) == (["out gpu-1"], "kept")
    with pytest.raises(InputError, match="no action of this policy stands for incident 2"):
        run.order(orders.release, 2)
    run.order(orders.release, 1)
    assert (calls(), run.states()[-1]) == (["out gpu-1", "in gpu-1"], "undone")


def test_a_failing_target_is_retried_with_growing_pauses_within_its_bound(bench, calls, script):
    script.with_name("fail-out").touch()
    run = bench(attempts=3, retry_s=10).send()
    counts = [len(run.restart().after(5.001) and calls()) for _ in range(12)]
    assert counts == [1, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3]
    run.send(**RESOLVED)
    assert run.states() == ["started", "retrying", "started", "retrying", "started", "failed"]
    assert run.rows()[-1]["detail"].endswith("exited 3: no luck")


def test_retries_end_with_the_incident(bench, calls, script):
    script.with_name("fail-out").touch()
    run = bench().send().send(**RESOLVED).after(100)
    assert (calls(), run.states()[-1]) == (["out gpu-1"], "failed:resolved")


def test_a_failed_undo_keeps_its_place_in_the_cap_until_it_is_written_off(bench, calls, script):
    script.with_name("fail-in").touch()
    run = bench({"max_nodes_out": 1}, attempts=2).send().send(**RESOLVED).after(3).after(100).send(2)
    assert calls() == ["out gpu-1", "in gpu-1", "in gpu-1"]
    assert (run.states()[-1], run.states(2)) == ("undo_failed", ["blocked:nodes_out"])
    assert "could not be undone" in next(run.mitigator.problems())
    run.order(orders.release, 1)
    assert (run.states()[-1], calls()[3:]) == ("released", ["out gpu-2"])


def test_a_command_that_hangs_is_killed_and_not_run_again(bench):
    run = bench(run=["/bin/sleep", "600"], timeout_s=0.1).send().after(100)
    assert run.states() == ["started", "uncertain"]


def test_a_command_that_was_interrupted_is_undone_but_not_repeated(bench, calls):
    run = bench().put().die_in("command.pool", "apply", got_through=True).after(1).after(100)
    assert run.states() == ["started", "uncertain"]
    run.put(**RESOLVED).die_in("command.pool", "undo", got_through=True).after(100).after(100)
    assert (calls(), run.states()[-1]) == (["out gpu-1", "in gpu-1"], "undo_failed")


def test_nothing_is_done_that_could_not_be_recorded_first(bench, calls, database, monkeypatch):
    run = bench()

    def refuse(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(database, "insert", refuse)
    with pytest.raises(OSError, match="disk is full"):
        run.send()
    assert calls() == []


def test_an_action_outlives_the_topic_and_its_own_retention(bench, calls, database):
    run = bench().send()
    database.client.command(f"DELETE FROM actions_data WHERE policy = '{run.policy.name}'")
    run.after(4000)
    run.topic = []
    run.restart().after(1).send(**RESOLVED)
    assert calls() == ["out gpu-1", "in gpu-1"]


def test_an_action_whose_rule_is_gone_is_reported_and_still_counted(bench, calls):
    run = bench({"max_nodes_out": 1}).send()
    run.settings["command"] = {"renamed": run.settings["command"]["pool"]}
    run.restart().send(**RESOLVED).send(2)
    assert (calls(), run.states(2)) == (["out gpu-1"], ["blocked:nodes_out"])
    assert "its rule is gone" in next(run.mitigator.problems())
