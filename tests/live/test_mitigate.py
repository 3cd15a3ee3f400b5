"""`hoplens mitigate` with the real broker, a real Alertmanager and a real Kubernetes API server."""

import json
import signal

import pytest

from hoplens_schemas import topics
from hoplens_schemas.kafka import create_topics
from hoplens_schemas.site.worker import Worker
from tests.support.incidents import RESOLVED, SECRET, Bench, Receiver, incident_message
from tests.support.stack import wait_for
from tests.support.targets import Alertmanager, Kubernetes


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory, certificates):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as servers:
        yield servers.launch(certificates)


@pytest.fixture
def alertmanager(tmp_path_factory):
    with Alertmanager(tmp_path_factory.mktemp("alertmanager")) as servers:
        yield servers.launch()


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def cordons(shared_stack, kubernetes):
    shared_stack.reset()
    rule = kubernetes.login | {"causes": "xid", "timeout_s": 60}
    return Bench(shared_stack.store, cordon={"gpu": rule}, guards={"max_nodes_out": 9, "breaker_actions": 9})


def table(name, **keys):
    return f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def mitigate(stack, policy, *flags):
    flags = ("--policy", policy, "--config", stack.site(), *flags)
    return stack.run("mitigate", *flags, env={"HOOK_SECRET": SECRET})


def states(stack, rule, id=None):
    rows = stack.store.rows("SELECT * FROM actions WHERE rule = {rule:String} ORDER BY step", {"rule": rule})
    return [row["state"] for row in rows if id in (None, row["incident_id"])]


def until(command, condition, what):
    return wait_for(lambda: command.alive() and condition(), what)


def test_a_persons_change_to_a_node_is_never_undone(cordons, kubernetes):
    before, lifted, renewed, raced = (kubernetes.add(f"gpu-{number}") for number in (1, 2, 3, 4))
    kubernetes.cordon(before)
    cordons.send(1).send(2).send(3).put(4).die_in("cordon.gpu", "apply", got_through=True)
    for node in (lifted, renewed, raced):
        assert kubernetes.cordoned(node)
        kubernetes.cordon(node, False)
    kubernetes.cordon(renewed)
    cordons.put(1, **RESOLVED).put(3, **RESOLVED).after(1).after(60).send(2, revision=2, state="updated")
    assert [kubernetes.cordoned(n) for n in (before, lifted, renewed, raced)] == [True, False, True, False]
    assert [cordons.states(number)[-1] for number in (1, 2, 3, 4)] == ["overridden:person"] * 4
    assert cordons.mitigator.nodes_out == 0


def test_an_interrupted_cordon_and_uncordon_each_happen_once(cordons, kubernetes):
    for number, got_through in ((5, True), (6, False)):
        node = kubernetes.add(f"gpu-{number}")
        cordons.put(number).die_in("cordon.gpu", "apply", got_through=got_through).after(1).after(5)
        assert kubernetes.cordoned(node)
        assert cordons.states(number).count("started") == (1 if got_through else 2)
        cordons.put(number, **RESOLVED).die_in("cordon.gpu", "undo", got_through=got_through).after(5)
        assert not kubernetes.cordoned(node)
        assert "annotations" not in kubernetes.node(node)["metadata"]
        assert cordons.states(number)[-1] == "undone"
    assert "answered 404" in cordons.send(404).rows(404)[-1]["detail"]


def test_killing_the_consumer_and_replaying_the_topic_repeat_nothing(stack, receiver, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(
        "dry_run = false\n"
        + table("guards", breaker_actions=1)
        + table("webhook.ops", url=receiver.url, secret_env="HOOK_SECRET", timeout_s=60)
        + table("command.note", run=["/bin/sh", "-c", f"cat >> {tmp_path}/{{node}}"], takes_node_out=False)
    )
    create_topics(stack.admin(), {topics.INCIDENTS: 1}, Worker())
    receiver.statuses = [200, None]
    stack.produce(topics.INCIDENTS, b"not JSON", incident_message(1))
    first = mitigate(stack, policy)
    until(first, lambda: "done" in states(stack, "command.note"), "the first action")
    stack.produce(topics.INCIDENTS, incident_message(2))
    until(first, lambda: len(receiver.requests) == 2, "a post that gets no answer")
    first.stop(signal.SIGKILL)

    stack.produce(topics.INCIDENTS, *(message.value() for message in stack.messages(topics.INCIDENTS)[1:]))
    second = mitigate(stack, policy)
    until(second, lambda: states(stack, "command.note", 2) == ["blocked"], "the breaker")
    assert states(stack, "webhook.ops", 2) == ["started", "uncertain"]
    until(second, lambda: second.metric("hoplens_mitigate_needs_person") == 1, "the breaker's metric")
    assert "The breaker is reset" in mitigate(stack, policy, "--reset-breaker").finish()
    until(second, lambda: "done" in states(stack, "command.note", 2), "the action that was held back")

    stack.database.stop()
    stack.produce(topics.INCIDENTS, incident_message(1, **RESOLVED))
    until(second, lambda: "ClickHouse" in second.get("/healthz")[1], "the outage to show")
    assert len(receiver.requests) == 2
    stack.database.start()
    stack.database.wait_ready()
    until(second, lambda: "undone" in states(stack, "webhook.ops", 1), "the resolution")
    second.stop()
    second.finish()
    assert receiver.events == [("incident.opened", 1), ("incident.opened", 2), ("incident.resolved", 1)]
    assert [json.loads((tmp_path / f"gpu-{n}").read_text())["id"] for n in (1, 2)] == ["1", "2"]
    (letter,) = stack.messages(topics.DEAD_LETTERS)
    assert (letter.value(), dict(letter.headers())["origin"]) == (b"not JSON", b"hoplens.incidents/0@0")
