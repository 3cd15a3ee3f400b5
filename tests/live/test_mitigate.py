"""`hoplens mitigate` with the real broker, a real Alertmanager and a real Kubernetes API server."""

import contextlib
import json
import os
import re
import signal
import struct
import sys
import threading
from datetime import UTC, datetime, timedelta

import jsonschema
import pytest
from confluent_kafka import Consumer, TopicPartition

from hoplens.mitigate.policy import Policy
from hoplens.simulator import Fault, Scenario, simulate
from hoplens_schemas import incident_json, topics
from hoplens_schemas.kafka import Kafka, create_topics
from hoplens_schemas.site.load import load_toml
from hoplens_schemas.site.worker import Worker
from tests.support.incidents import RESOLVED, SECRET, Bench, Receiver, incident_message
from tests.support.needs import ROOT
from tests.support.stack import PATIENCE_S, wait_for
from tests.support.targets import Alertmanager, Servers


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


def committed(stack):
    consumer = Consumer(Kafka(stack.kafka).settings() | {"group.id": "hoplens-mitigate.default"})
    with contextlib.closing(consumer):
        return consumer.committed([TopicPartition(topics.INCIDENTS, 0)], PATIENCE_S)[0].offset


def until(command, condition, what):
    return wait_for(lambda: command.alive() and condition(), what)


def test_the_compose_stacks_policy_is_a_dry_run():
    assert load_toml(Policy, ROOT / "deploy/mitigate-policy.toml").dry_run


def test_an_isolated_pod_leaves_its_service_and_comes_back(shared_stack, kubernetes):
    def served():
        slices = kubernetes.call("/apis/discovery.k8s.io/v1/namespaces/serving/endpointslices")["items"]
        return sorted(e["targetRef"]["name"] for s in slices for e in s.get("endpoints") or ())

    def waiting():
        return [name for name in kubernetes.waiting("serving") if name.startswith("chat")]

    shared_stack.reset()
    kubernetes.deploy("serving", "chat", "engine:1", replicas=3)
    pods = wait_for(lambda: len(waiting()) == 3 and sorted(waiting()), "the pods")
    for number, pod in enumerate(pods, 1):
        kubernetes.run_pod("serving", pod, "probe", f"203.0.113.{number}")
    wait_for(lambda: served() == pods, "the Service")
    rule = kubernetes.login | {"label": "serve", "causes": "replica_down", "timeout_s": 60}
    bench, (down, *peers) = Bench(shared_stack.store, isolate={"chat": rule}), [f"serving/{p}" for p in pods]
    fault = {"cause": "replica_down", "causes": ["replica_down"], "replicas": [down], "peers": peers}
    bench.send(**fault, peers_load=0.5)
    wait_for(lambda: served() == pods[1:], "the pod to leave")
    bench.put(**fault, **RESOLVED).after(1).after(600)
    wait_for(lambda: served() == pods, "the pod to come back")
    assert bench.states(1)[-1] == "undone"
    assert kubernetes.pods("serving")[pods[0]]["metadata"]["annotations"] == {"note": "secret-in-a-note"}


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
    both = [mitigate(stack, policy) for _ in range(2)]

    def role(command):
        return command.alive() and ["", *re.findall("acting on|standing by", command.output)][-1]

    wait_for(lambda: sorted(map(role, both)) == ["acting on", "standing by"], "one of two to stand by")
    first, second = sorted(both, key=role)
    stack.produce(topics.INCIDENTS, b"not JSON", incident_message(1))
    until(first, lambda: "done" in states(stack, "command.note"), "the first action")
    until(first, lambda: committed(stack) == 2, "its commit")
    stack.produce(topics.INCIDENTS, incident_message(2))
    until(first, lambda: len(receiver.requests) == 2, "a post that gets no answer")
    first.stop(signal.SIGKILL)

    stack.produce(topics.INCIDENTS, *(message.value() for message in stack.messages(topics.INCIDENTS)[1:]))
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


def test_a_fault_is_alerted_cordoned_and_undone(stack, kubernetes, alertmanager, tmp_path):
    """From simulated packets, through the collector and the worker."""
    node = kubernetes.add("sim-gpu-2")
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=1)
    fault = Fault("slow_storage", 120, 120, 1, node)
    scenario = Scenario(1, 420, start, sessions_per_minute=10, mix={"U1": 1, "A1": 1}, faults=(fault,))
    files = simulate(tmp_path / "simulated", scenario)
    site = stack.site(files.config.read_text(), idle_s=600)
    (policy := tmp_path / "policy.toml").write_text(
        "dry_run = false\n"
        + table("guards", min_confidence=0.3, max_share_out=0.34, max_age_s=4 * 3600)
        + table("alertmanager.oncall", url=alertmanager.url, causes="slow_storage")
        + table("cordon.slow", **kubernetes.login, causes="slow_storage")
    )
    worker, mitigator = stack.run("worker", "--config", site), mitigate(stack, policy)
    recovery = threading.Event()
    pipes = {tap: piped(path, start.timestamp() + 240, recovery) for tap, path in files.taps.items()}
    collector = stack.run(
        "collect", "packets", "--config", site, *(f"--tap={t}={p}" for t, p in pipes.items())
    )

    until(mitigator, lambda: worker.alive() and collector.alive() and kubernetes.cordoned(node), "the cordon")
    (alert,) = until(mitigator, alertmanager.firing, "the alert")
    number = alert["labels"].pop("incident")
    labels = {"alertname": "HoplensIncident", "scope": "cluster", "hop": "storage", "cause": "slow_storage"}
    assert alert["labels"] == labels | {"service": "sim-llm", "node": node}
    assert "storage" in alert["annotations"]["summary"]
    assert number in kubernetes.node(node)["metadata"]["annotations"]["hoplens/reason"]

    recovery.set()
    collector.finish()
    for rule in ("cordon.slow", "alertmanager.oncall"):
        until(mitigator, lambda rule=rule: worker.alive() and "undone" in states(stack, rule), "the undo")
    assert not kubernetes.cordoned(node)
    assert alertmanager.firing() == []
    assert stack.store.rows("SELECT helped FROM actions WHERE state = 'undone' AND action = 'cordon'") == [
        {"helped": True}
    ]

    messages = [m for m in stack.messages(topics.INCIDENTS) if m.key().decode() == number]
    changes = [json.loads(message.value()) for message in messages]
    for change in changes:
        jsonschema.validate(change, incident_json.json_schema())
    assert (changes[0]["state"], changes[-1]["state"]) == ("opened", "resolved")
    stored = f"SELECT state, summary FROM incidents WHERE id = {number}"
    last = {name: changes[-1][name] for name in ("state", "summary")}
    until(worker, lambda: stack.store.rows(stored) == [last], "the stored incident")

    stack.produce(topics.INCIDENTS, *(m.value() for m in messages), incident_message(7, summary="the last"))
    with Servers(tmp_path) as servers:
        servers.start("example", [sys.executable, ROOT / "examples/incident_consumer.py"], stack.env)
        (example,) = servers.children
        wait_for(lambda: "the last" in example.log.read_text() or not example.running, "the example")
    printed = [line.split()[1] for line in example.log.read_text().splitlines() if line.startswith(number)]
    assert printed == [change["state"] for change in changes]
    count = len(stack.messages(topics.INCIDENTS))
    until(mitigator, lambda: mitigator.metric("hoplens_mitigate_messages_total") >= count, "the repeats")
    mitigator.stop()
    mitigator.finish()
    assert [states(stack, rule).count("started") for rule in ("cordon.slow", "alertmanager.oncall")] == [1, 1]


def piped(capture, pause_at, go_on):
    """A pipe that gives a pcap file's packets up to a time, and the rest once `go_on` is set."""
    data, cut = capture.read_bytes(), 24
    while (header := struct.unpack_from("<III", data, cut))[0] < pause_at:
        cut += 16 + header[2]
    os.mkfifo(path := capture.with_suffix(".pipe"))

    def write():
        with contextlib.suppress(BrokenPipeError), path.open("wb") as pipe:
            pipe.write(data[:cut])
            pipe.flush()
            go_on.wait()
            pipe.write(data[cut:])

    threading.Thread(target=write, daemon=True).start()
    return path
