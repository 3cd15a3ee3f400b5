"""Nodes and pods as network namespaces, wired as flannel wires them: veth, a bridge, and VXLAN between nodes.

The caller's own namespace is the network between the nodes, so it must be a new one.
"""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

NODES = {"node-1": 1, "node-2": 2}


def node_address(node):
    return f"192.0.2.{NODES[node]}"


class Network(ExitStack):
    def __init__(self, work: Path):
        super().__init__()
        self.work = work
        self._held = {}
        """The process and address of each pod."""

    def build(self):
        _run("ip link set lo up")
        _run("ip link add name underlay up type bridge")
        _run("ip address add 192.0.2.254/24 dev underlay")
        for node, number in NODES.items():
            self._namespace(node)
            _run(f"ip link add name {node} up master underlay type veth peer name eth0 netns {_name(node)}")
            _run(f"ip route add 10.244.{number}.0/24 via {node_address(node)}")
            other = 3 - number
            for command in (
                "sysctl -q net.ipv4.ip_forward=1",
                f"ip address add {node_address(node)}/24 dev eth0",
                "ip link set eth0 up",
                f"ip link add name cni0 address 02:00:00:00:00:0{number} up type bridge",
                f"ip address add 10.244.{number}.1/24 dev cni0",
                f"ip link add name flannel.1 up type vxlan id 1 dstport 8472 remote 192.0.2.{other} dev eth0",
                f"ip address add 10.244.{number}.0/32 dev flannel.1",
                f"ip route add 10.244.{other}.0/24 via 10.244.{other}.0 dev flannel.1 onlink",
            ):
                _run(command, node)
        return self

    def forward_service(self, cluster_ip, endpoint):
        """As kube-proxy does, on the caller's node."""
        chain = (
            f"type nat hook prerouting priority -100; ip daddr {cluster_ip} tcp dport 80 dnat to {endpoint};"
        )
        for node in NODES:
            _run(f"nft add table ip proxy {{ chain services {{ {chain} }}; }}", node)

    def add_pod(self, pod, node, command):
        """Returns its address: the lowest that is free, so that those of ended pods are used again."""
        taken = {address for _, address in self._held.values()}
        address = next(a for n in range(2, 255) if (a := f"10.244.{NODES[node]}.{n}") not in taken)
        self._namespace(pod)
        number = int(address.rpartition(".")[2])
        # A pod that takes over an address takes its MAC too, so that no neighbour's cache is stale.
        peer = f"name eth0 address 02:00:00:00:0{NODES[node]}:{number:02x} netns {_name(pod)}"
        _run(f"ip link add name veth{number} up master cni0 type veth peer {peer}", node)
        for step in (f"address add {address}/24 dev eth0", "link set eth0 up"):
            _run(f"ip {step}", pod)
        _run(f"ip route add default via 10.244.{NODES[node]}.1", pod)
        self._held[pod] = self.start(pod, command), address
        return address

    def remove_pod(self, pod):
        process, _ = self._held.pop(pod)
        process.terminate()
        process.wait()
        _run("ip link delete eth0", pod)

    def start(self, place, command):
        log = self.enter_context((self.work / f"{place}.log").open("a"))
        words = ["ip", "netns", "exec", _name(place), *map(str, command)]
        process = subprocess.Popen(words, cwd=self.work, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _namespace(self, place):
        _run(f"ip netns add {_name(place)}")
        self.callback(_run, f"ip netns delete {_name(place)}")
        _run("sysctl -q net.ipv6.conf.default.disable_ipv6=1", place)
        _run("ip link set lo up", place)


def _name(place):
    return f"hoplens-deploy-{os.getpid()}-{place}"


def _run(command, place=None):
    inside = ["ip", "netns", "exec", _name(place)] if place else []
    subprocess.run([*inside, *command.split()], check=True)
