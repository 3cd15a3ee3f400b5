"""Two nodes of a container network, each with a bridge and a pod, joined by VXLAN, with real NAT.

    client pod --[cni0] a [vx0/eth0]-- b [cni0]-- server pod

The server is reached as a Service, which node a translates, and at a port that node b publishes.
"""

import contextlib
import os
import signal
import subprocess
import sys

from tests.support import needs
from tests.support.network import PORT, SERVER, Network

POD, NODE_A, NODE_B = "198.51.100.2", "203.0.113.1", "203.0.113.2"
SERVICE, PUBLISHED = "10.96.0.10:80", f"{NODE_B}:8080"


class Nodes(Network):
    def __init__(self):
        super().__init__()
        self.names = {role: f"hoplens-{role}-{os.getpid()}" for role in ("a", "b", "pod", "server")}

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            for name in self.names.values():
                subprocess.run(["ip", "netns", "add", name], check=True)
                undo.callback(subprocess.run, ["ip", "netns", "delete", name])
            self.ip("a", f"link add eth0 type veth peer name eth0 netns {self.names['b']}")
            self._node("a", (NODE_A, NODE_B), "pod", (POD, SERVER), SERVICE)
            self._node("b", (NODE_B, NODE_A), "server", (SERVER, POD), PUBLISHED)
            command = [*self.prefix("server"), sys.executable, "-m", Network.__module__, "server", "50"]
            server = undo.enter_context(subprocess.Popen(command, cwd=needs.ROOT, stdout=subprocess.PIPE))
            undo.callback(server.kill)
            assert server.stdout.readline() == b"ready\n"
            self.push(undo.pop_all())
        return self

    def _node(self, node, underlay, pod, pods, translated):
        here, there = (address.rpartition(".")[0] for address in pods)
        for command in (
            f"address add {underlay[0]}/24 dev eth0",
            "link add cni0 type bridge",
            f"address add {here}.1/24 dev cni0",
            f"link add veth0 master cni0 type veth peer name eth0 netns {self.names[pod]}",
            f"link add vx0 type vxlan id 1 dstport 8472 local {underlay[0]} remote {underlay[1]}",
            f"address add {here}.254/32 dev vx0",
            *(f"link set {name} up" for name in ("lo", "eth0", "cni0", "veth0", "vx0")),
            f"route add {there}.0/24 via {there}.254 dev vx0 onlink",
        ):
            self.ip(node, command)
        for command in (
            f"address add {pods[0]}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {here}.1",
        ):
            self.ip(pod, command)
        address, port = translated.split(":")
        rules = (
            "table ip nat { chain in { type nat hook prerouting priority -100; "
            f"ip daddr {address} tcp dport {port} dnat to {SERVER}:{PORT}; }}; }}"
        )
        script = f"echo 1 > /proc/sys/net/ipv4/ip_forward && {needs.program('nft')} '{rules}'"
        subprocess.run([*self.prefix(node), "sh", "-c", script], check=True)

    def ask_at(self, role, endpoint):
        """One streamed request with a body of many segments. Returns the client's port."""
        curl = ["curl", "-sSfN", "--noproxy", "*", "-m", "60", "-o", os.devnull, "-w", "%{local_port}"]
        request = ["--json", '{"prompt": "%s"}' % ("x" * 20_000), f"http://{endpoint}/v1/completions"]
        return int(
            subprocess.run([*self.prefix(role), *curl, *request], check=True, capture_output=True).stdout
        )

    @contextlib.contextmanager
    def tcpdump(self, role, path, link_type):
        command = [
            needs.program("tcpdump"),
            "-i",
            "any",
            "-y",
            link_type,
            "-U",
            "--immediate-mode",
            "-B",
            "65536",
        ]
        with path.open("wb") as file:
            process = subprocess.Popen(
                [*self.prefix(role), *command, "-w", "-"], stdout=file, stderr=subprocess.PIPE
            )
        with process:
            try:
                assert any(b"listening on" in line for line in process.stderr)
                yield
            finally:
                process.send_signal(signal.SIGINT)
                process.communicate()
