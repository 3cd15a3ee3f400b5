"""Taking one replica out, and putting it back."""

import socket
import subprocess

import pytest

from hoplens.mitigate import orders
from tests.support import needs
from tests.support.incidents import RESOLVED, Bench
from tests.support.stack import wait_for

SLOW = {"cause": "slow_replica", "model": "org/atlas", "replicas": ["ns/a"], "peers": ["ns/b", "ns/c"]}
SLOW |= {"peers_load": 0.6}
CAUSES = ["slow_replica", "replica_down", "gateway"]


@pytest.fixture
def ejector(bench, script):
    def make(guards=None, settings=None, **changes):
        rule = {"run": [str(script), "out", "{replica}"], "undo": [str(script), "in", "{replica}"]}
        return bench(guards, settings, **rule | {"causes": CAUSES} | changes)

    return make


def test_the_replica_goes_out_and_its_node_stays(ejector, calls):
    run = ejector().send(**SLOW, fleet_nodes=1)
    assert (calls(), run.mitigator.nodes_out) == (["out ns/a"], 0)
    run.send(**SLOW | RESOLVED)
    assert calls() == ["out ns/a", "in ns/a"]
    assert {(row["replica"], row["ejection"]) for row in run.rows()} == {("ns/a", 1)}


@pytest.mark.parametrize(
    ("changes", "guard"),
    [
        ({"cause": "gateway", "hop": "gateway"}, "gateway"),
        ({"replicas": []}, "no_replica"),
        ({"peers": []}, "last_replica"),
        ({"peers": [], "cause": "replica_down"}, "last_replica"),
        ({"peers_load": 0.95}, "no_room"),
        ({"peers_load": 1.4, "cause": "replica_down"}, "no_room"),
        ({"peers_load": None}, "no_room"),
        ({"replicas": ["ns/a", "ns/d"]}, "share_out"),
        ({"replicas": ["ns/../a"]}, "unsafe_name"),
        ({"replicas": ["-rf"]}, "unsafe_name"),
        ({"node": None, "nodes": ["head", "gpu-2"]}, "protected"),
    ],
)
def test_guard_keeps_the_replica_in(ejector, calls, changes, guard):
    run = ejector({"protected_nodes": ["head"]}).send(**SLOW | changes).after(5)
    assert (calls(), set(run.states())) == ([], {f"blocked:{guard}"})


def test_a_node_stays_if_it_is_a_gateway_or_holds_all_of_a_models_replicas(bench, calls):
    run = bench(causes=["xid", "gateway"]).send(1, cause="gateway", hop="gateway").send(2, replicas=["ns/a"])
    assert (calls(), run.states(1), run.states(2)) == ([], ["blocked:gateway"], ["blocked:last_replica"])


def test_a_dead_replica_goes_out_although_the_load_is_unknown(ejector, calls):
    ejector().send(**SLOW | {"cause": "replica_down", "peers_load": None, "replicas": ["[fd00::1]:8000"]})
    assert calls() == ["out [fd00::1]:8000"]


def test_replicas_that_are_out_count_against_their_peers_only(ejector, calls):
    run = ejector({"max_share_out": 1}).send(1, **SLOW)
    run.send(2, **SLOW | {"replicas": ["ns/b"], "peers": ["ns/a", "ns/c"]})
    run.send(3, **SLOW | {"replicas": ["ns/c"], "peers": ["ns/a"], "peers_load": 0.1})
    run.send(4, **SLOW | {"replicas": ["ns/x"], "peers": ["ns/y"]})
    assert [run.states(number)[-1] for number in (2, 3)] == ["blocked:no_room", "blocked:last_replica"]
    assert calls() == ["out ns/a", "out ns/x"]


def test_a_replica_that_passes_its_trial_stays_in(ejector, calls):
    run = ejector().send(**SLOW).after(118)
    assert calls() == ["out ns/a"]
    run.after(3).restart().send(**SLOW, revision=2, state="updated", affected_requests=13).after(60)
    assert (calls(), run.states()[-1]) == (["out ns/a", "in ns/a"], "on_trial")
    run.send(**SLOW | RESOLVED)
    assert (len(calls()), run.states()[-1], run.rows()[-1]["helped"]) == (2, "undone", True)


def test_a_replica_that_fails_its_trials_goes_out_for_longer_and_trips_no_breaker(ejector, calls):
    run = ejector({"breaker_actions": 1}).send(**SLOW)
    for number, pause_s in enumerate((120, 240, 480, 960, 1200, 1200), start=1):
        assert calls() == ["out ns/a", "in ns/a"] * (number - 1) + ["out ns/a"]
        run.after(pause_s - 2).restart().after(1)
        assert calls()[-1] == "out ns/a"
        run.after(2)
        assert calls()[-1] == "in ns/a"
        run.send(**SLOW, revision=1 + number, state="updated", affected_requests=12 + 5 * number)
    run.order(orders.release, 1).send(**SLOW, revision=8, state="updated", affected_requests=999)
    assert calls()[-1] == "in ns/a"


def test_a_silence_holds_back_changes_and_notices_until_it_ends(database, script, calls):
    rule = {"run": [str(script), "out", "{replica}"], "undo": ["/bin/true"], "causes": CAUSES}
    notice = {"run": [str(script), "page", "{model}"], "takes_node_out": False}
    run = Bench(database, command={"a": rule, "b": notice})
    run.send(**SLOW, silenced_until=round((run.now + 7200) * 1e9)).after(3600).after(3500)
    assert (calls(), run.states()) == ([], ["blocked:silenced"] * 2)
    run.after(101)
    assert calls() == ["out ns/a", "page org/atlas"]


@pytest.fixture
def haproxy(tmp_path_factory):
    """Asks a real HAProxy, which has no frontend and checks no server, so it connects to nothing."""
    folder = tmp_path_factory.mktemp("haproxy")
    servers = "".join(f"  server {name} 127.0.0.1:{port}\n" for name, port in (("a", 8001), ("b", 8002)))
    (folder / "cfg").write_text(
        f"global\n  stats socket {folder}/admin level admin\n"
        "defaults\n  timeout connect 1s\n  timeout client 1s\n  timeout server 1s\n"
        f"backend chat\n{servers}backend embed\n{servers}"
    )

    def ask(command):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(folder / "admin"))
            connection.sendall(f"{command}\n".encode())
            return connection.makefile().read()

    def out():
        rows = (line.split(",") for line in ask("show stat").splitlines()[1:] if line)
        return [f"{row[0]}/{row[1]}" for row in rows if row[17] == "MAINT"]

    with subprocess.Popen([needs.program("haproxy"), "-db", "-f", folder / "cfg"]) as process:
        try:
            wait_for((folder / "admin").exists, "HAProxy")
            yield folder / "admin", ask, out
        finally:
            process.kill()


def test_haproxy_takes_the_server_out_of_every_backend_but_leaves_a_persons_change(database, haproxy):
    path, ask, out = haproxy
    run = Bench(database, haproxy={"lb": {"socket": path, "causes": CAUSES}}, replicas={"ns/b": "b"})
    first = SLOW | {"replicas": ["127.0.0.1:8001"]}
    run.put(1, **first).die_in("haproxy.lb", "apply", got_through=True).after(1).after(40)
    assert (out(), run.states()[-1]) == (["chat/a", "embed/a"], "done")
    run.send(1, **first | RESOLVED)
    assert out() == []
    ask("set server embed/b state maint")
    run.send(2, **SLOW | {"replicas": ["ns/b"], "peers": ["ns/c"]}).send(2, **RESOLVED)
    assert (out(), run.states(2)[-1]) == (["embed/b"], "overridden:person")
    assert "no server of this address" in run.send(3, **SLOW).rows(3)[-1]["detail"]
