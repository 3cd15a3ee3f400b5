"""Kills one replica and slows another behind a real HAProxy, and times the whole path until both are back in.

    unshare --net python -m benchmarks.ejection

It needs root, Java, Maven and HAProxy, and takes about five minutes. Capture, Kafka, the worker and the
mitigator are real, with no site file and default settings, except that two of six replicas may be out. Six
stand-in engines share 6 requests a second. HAProxy retries, and has no health checks. The faults are mended
as soon as both replicas are out.
"""

import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rolling_deploy import programs
from hoplens_schemas import topics
from tests.support.stack import Stack, wait_for
from tests.support.targets import Servers

GATEWAY = "127.0.1.1"
REPLICAS = [f"127.0.2.{number}:8000" for number in range(1, 7)]
FAULTS = {REPLICAS[0]: "replica_down", REPLICAS[1]: "slow_replica"}
RATE, WARM_UP_S = 6, 60
_HAPROXY = f"""
global
    stats socket {{work}}/admin level admin
defaults
    mode http
    option http-no-delay
    option redispatch 1
    timeout connect 2s
    timeout client 60s
    timeout server 60s
listen chat
    bind {GATEWAY}:8000
    source {GATEWAY}
    balance roundrobin
""" + "".join(f"    server r{number} {replica}\n" for number, replica in enumerate(REPLICAS))
_POLICY = """
dry_run = false
guards.max_share_out = 0.34

[haproxy.eject]
socket = "{work}/admin"
causes = ["replica_down", "slow_replica"]
"""


def ejected(work):
    with socket.socket(socket.AF_UNIX) as admin:
        admin.connect(str(work / "admin"))
        admin.sendall(b"show servers state\n")
        _, names, *servers = (line.removeprefix("# ").split() for line in admin.makefile() if line.strip())
    rows = (dict(zip(names, server, strict=True)) for server in servers)
    return {f"{row['srv_addr']}:{row['srv_port']}" for row in rows if int(row["srv_admin_state"]) & 1}


def run(work, stack, servers):
    def engine(replica):
        address, _, port = replica.partition(":")
        servers.start(address, [sys.executable, programs.__file__, "engine", "llama", 1, address])
        servers.wait(lambda: socket.create_connection((address, port)).close())
        return servers.children.pop()

    (work / "haproxy.cfg").write_text(_HAPROXY.format(work=work))
    (work / "policy.toml").write_text(_POLICY.format(work=work))
    parts = [stack.run("worker").healthy(), stack.run("mitigate", "--policy", work / "policy.toml").healthy()]
    parts.append(stack.run("collect", "packets", "--tap=cluster=lo", "--server=:8000", "--filter=port 8000"))
    wait_for(lambda: parts[-1].alive() and "capturing on" in parts[-1].output, "the capture", 900)
    killed, slowed, *_ = [engine(replica) for replica in REPLICAS]
    servers.start("haproxy", ["haproxy", "-db", "-f", work / "haproxy.cfg"])
    servers.wait(lambda: ejected(work))
    servers.start("client", [sys.executable, programs.__file__, "client", f"http://{GATEWAY}:8000", RATE])
    time.sleep(WARM_UP_S)

    began, events = time.time(), {}

    def watch(condition, what):
        def look():
            out = ejected(work)
            assert all(part.alive() for part in parts)
            assert out <= FAULTS.keys(), f"a healthy replica was ejected: {out}"
            for replica in FAULTS:
                if replica in out or (replica, "ejected") in events:
                    events.setdefault((replica, "ejected" if replica in out else "back in"), time.time())
            return condition(out)

        wait_for(look, what, 400)

    killed.stop(signal.SIGKILL)
    slowed.send(signal.SIGUSR1)
    watch(lambda out: out == FAULTS.keys(), "both replicas to be ejected")
    engine(REPLICAS[0])
    slowed.send(signal.SIGUSR1)
    watch(lambda out: not out, "both to be back in")
    undone = "(SELECT 1 FROM actions WHERE state = 'undone' AND helped)"
    watch(lambda out: time.sleep(2) or (not out and stack.count(undone) == 2), "both incidents to resolve")
    return began, events


def report(stack, began, events):
    """Whether there were just the two incidents, each with its cause and replica."""
    first, last = {}, {}
    for message in stack.messages(topics.INCIDENTS):
        change = json.loads(message.value()) | {"at": message.timestamp()[1] / 1000 - began}
        first.setdefault(change["id"], change)
        last[change["id"]] = change
    print("Seconds after the faults began")
    for id, end in last.items():
        steps = {"on the topic": first[id]["at"]}
        steps |= {what: at - began for (replica, what), at in events.items() if [replica] == end["replicas"]}
        steps[end["resolution"] or "still open"] = end["at"]
        print(end["cause"], *end["replicas"], ", ".join(f"{what} {at:.0f}" for what, at in steps.items()))
        print(f"  {first[id]['summary']}")
    found = sorted((end["replicas"], end["cause"], end["resolution"]) for end in last.values())
    return found == [([replica], cause, "recovered") for replica, cause in FAULTS.items()]


def main():
    if subprocess.check_output(["ip", "-brief", "link", "show", "up"]):
        sys.exit("run it in a network namespace of its own: unshare --net python -m benchmarks.ejection")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Where 127.0.0.1 is the only IPv4 address, getaddrinfo refuses every IPv4 address.
    subprocess.run(["ip", "address", "add", f"{GATEWAY}/8", "dev", "lo"], check=True)
    with tempfile.TemporaryDirectory() as scratch, Servers(work := Path(scratch)) as servers:
        stack = Stack(work)
        servers.callback(stack.close)
        try:
            right = report(stack, *run(work, stack, servers))
        except AssertionError:
            print(
                *stack.store.formatted(
                    "SELECT cause, replicas, confidence, summary FROM incidents", "Vertical"
                )
            )
            print(*stack.store.formatted("SELECT time, replica, state, guard, detail FROM actions", "TSV"))
            raise
    sys.exit(0 if right else "these are not the two faults that were made")


if __name__ == "__main__":
    main()
