"""Each guard stops an action."""

import random

import pytest

from hoplens.mitigate import orders
from hoplens.mitigate.policy import Policy
from tests.support.incidents import RESOLVED, Bench


def test_dry_run_is_the_default_and_calls_no_target(bench, calls):
    settings = {key: value for key, value in bench().settings.items() if key != "dry_run"}
    default = Policy.model_validate(settings).dry_run
    dry = bench(settings={"dry_run": default}).send().send(**RESOLVED)
    assert calls() == []
    assert dry.states() == ["started", "done", "done", "undoing", "undone"]
    assert {(row["dry_run"], row["helped"]) for row in dry.rows()} == {(True, None)}


def test_a_dry_run_uses_up_nothing_of_the_live_policy(bench, calls):
    run = bench(settings={"dry_run": True}).send()
    run.settings["dry_run"] = False
    run.restart().after(1)
    assert calls() == ["out gpu-1"]


def test_low_confidence_waits_for_more(bench, calls):
    run = bench().send(confidence=0.79).after(5)
    assert (calls(), run.states()) == ([], ["blocked:confidence"])
    run.send(revision=2, state="updated", confidence=0.8)
    assert calls() == ["out gpu-1"]


@pytest.mark.parametrize(
    ("changes", "guard"),
    [
        ({"age_s": 601}, "expired"),
        ({"age_s": -700}, "expired"),
        (RESOLVED, "resolved"),
        ({"scope": "monitoring", "cause": "dead_collector"}, "scope"),
        ({"scope": "objective"}, "scope"),
        ({"node": None}, "no_node"),
        ({"node": "head"}, "protected"),
        ({"node": "10.0.0.9"}, "protected"),
        ({"fleet_nodes": 3}, "share_out"),
        ({"fleet_nodes": 0}, "share_out"),
    ],
)
def test_guard_stops_it(bench, calls, changes, guard):
    run = bench({"protected_nodes": ["head"]}, {"nodes": {"10.0.0.9": "head"}}).send(**changes).after(5)
    assert (calls(), run.states()) == ([], [f"blocked:{guard}"])


def test_names_that_are_not_plain_reach_no_target(bench, calls, script):
    names = ["--help", "-n", "../x", "a/b", "a..b", "a b", "a;b", "$(x)", "a\n", "a,b", "gpu[1-9]", "ALL", ""]
    names += ["a=b", "é", "x" * 254, "a\0"]
    run = bench()
    for number, name in enumerate(names):
        assert run.send(number, node=name).states(number) == ["blocked:unsafe_name"]
    run = bench(run=[str(script), "{service}"]).send(1, service="-x").send(2, service=None)
    assert run.states(1) == run.states(2) == ["blocked:unsafe_name"]
    assert calls() == []


def test_a_rule_ignores_other_incidents(bench, calls):
    run = bench(hops=["cluster"], services=["chat"])
    run.send(1, cause="unknown").send(2, hop="switch").send(3, service="images").send(4)
    assert calls() == ["out gpu-4"]
    assert run.rows(1) == run.rows(2) == run.rows(3) == []


def test_cooldown_keeps_a_node_from_flapping(bench, calls):
    run = bench({"cooldown_s": 300}).send().send(**RESOLVED).restart().send(2, node="gpu-1").after(290)
    assert (calls(), run.states(2)) == (["out gpu-1", "in gpu-1"], ["blocked:cooldown"])
    run.after(10)
    assert calls()[2:] == ["out gpu-1"]


def test_the_share_of_a_service_is_capped_until_a_node_returns(bench, calls):
    run = bench()
    for number in (1, 2, 3):
        run.send(number, fleet_nodes=8).restart()
    assert run.states(3) == ["blocked:share_out"]
    run.send(4, service="images", fleet_nodes=4).send(1, **RESOLVED)
    assert calls() == ["out gpu-1", "out gpu-2", "out gpu-4", "in gpu-1", "out gpu-3"]


def test_the_last_node_stays_whatever_the_share(bench, calls):
    run = bench({"max_share_out": 1}).send(1, fleet_nodes=2).send(2, fleet_nodes=2)
    assert (calls(), run.states(2)) == (["out gpu-1"], ["blocked:share_out"])


def test_nodes_out_are_capped_over_all_services(bench, calls):
    run = bench({"max_nodes_out": 1}).send(1).send(2, service="images")
    assert (calls(), run.states(2)) == (["out gpu-1"], ["blocked:nodes_out"])


def test_the_breaker_holds_until_a_person_resets_it(bench, calls):
    run = bench({"breaker_actions": 2}).send(1).send(2).send(3).send(1, **RESOLVED)
    run.after(30 * 86_400).restart().send(4)
    assert run.states(3) == run.states(4) == ["blocked:breaker"]
    assert calls() == ["out gpu-1", "out gpu-2", "in gpu-1"]
    assert "--reset-breaker" in next(run.mitigator.problems())
    run.order(orders.reset_breaker)
    assert calls()[3:] == ["out gpu-4"]
    assert list(run.mitigator.problems()) == []


def test_actions_that_do_not_help_trip_the_breaker(bench, calls):
    run = bench({"breaker_failures": 2}).send(1).send(2).after(300).send(3)
    assert (calls(), run.states(3)) == (["out gpu-1", "out gpu-2"], ["blocked:breaker"])


def test_failures_trip_the_breaker_and_notices_still_go_out(bench, script, receiver):
    script.with_name("fail-out").touch()
    hook = {"webhook": {"ops": {"url": receiver.url, "secret_env": "HOOK_SECRET"}}}
    run = bench({"breaker_failures": 1}, hook, attempts=1).send(1).send(2)
    assert run.states(2) == ["blocked:breaker", "started", "done"]
    assert receiver.events == [("incident.opened", 1), ("incident.opened", 2)]


def test_redelivery_repeats_nothing(bench, calls):
    run = bench({"cooldown_s": 0}).send().send().restart().after(1).send(**RESOLVED).send()
    run.topic = run.topic[:1]
    run.restart().after(1)
    assert calls() == ["out gpu-1", "in gpu-1"]


def test_an_incident_that_resolved_in_the_backlog_is_not_acted_on(bench, calls):
    run = bench().put().put(**RESOLVED).after(1)
    assert (calls(), run.states()) == ([], ["blocked:resolved"])


def test_a_node_stays_out_while_a_second_incident_needs_it(bench, calls):
    run = bench().send(1).send(2, node="gpu-1").send(1, **RESOLVED).after(7200).restart().after(1)
    assert (calls(), run.states(2)) == (["out gpu-1"], ["blocked:already_done"])
    run.send(2, node="gpu-1", **RESOLVED)
    assert calls() == ["out gpu-1", "in gpu-1"]


def test_a_command_that_takes_no_node_out_may_answer_a_monitoring_fault(database, script, calls):
    rule = {"run": [str(script), "restart", "{node}"], "takes_node_out": False, "scopes": ["monitoring"]}
    run = Bench(database, command={"restart": rule})
    fault = {"scope": "monitoring", "cause": "dead_collector", "fleet_nodes": 1}
    run.send(**fault).send(**fault, **RESOLVED).send(2, node="gpu-1", **fault)
    assert calls() == ["restart gpu-1"]
    assert (run.states()[-1], run.states(2)) == ("released", ["blocked:cooldown"])


@pytest.mark.parametrize("seed", range(3))
def test_caps_hold_and_every_node_returns_through_any_order_of_events(bench, calls, seed):
    chance = random.Random(seed)
    run = bench({"cooldown_s": 0, "breaker_actions": 99, "breaker_failures": 99})
    nodes = {number: f"gpu-{chance.randrange(5)}" for number in range(12)}
    for _ in range(40):
        number = chance.randrange(12)
        run.send(number, node=nodes[number], fleet_nodes=8, **chance.choice([{}, {}, RESOLVED]))
        if chance.random() < 0.2:
            run.restart()
    for number, node in nodes.items():
        run.put(number, node=node, **RESOLVED)
    run.after(1)
    out = set()
    for direction, node in map(str.split, calls()):
        assert (node in out) == (direction == "in")
        out ^= {node}
        assert len(out) <= 2
    assert len(calls()) >= 4
    assert not out
