"""Stands in for the scheduler, the kubelets and an ingress controller."""

import itertools
import socket
import sys
from pathlib import Path

from benchmarks.rolling_deploy.network import NODES, node_address
from tests.support.stack import wait_for

PROGRAMS = [sys.executable, Path(__file__).with_name("programs.py")]
SLOWDOWN = {"vllm/vllm-openai:1": 1, "vllm/vllm-openai:2": 2.5}
_HAPROXY = """
global
    stats socket {work}/haproxy.sock level admin
defaults
    mode http
    option http-no-delay
    timeout connect 2s
    timeout client 60s
    timeout server 60s
    balance roundrobin
    http-reuse always
frontend all
    bind :8000
    use_backend %[req.hdr(X-Model)] if {{ req.hdr(X-Model) -m found }}
    default_backend shop
    http-response set-header X-Pod %[srv_name]
backend llama
backend coder
backend shop
"""


class Cluster:
    def __init__(self, kubernetes, network):
        self._kubernetes, self._network = kubernetes, network
        self._nodes = itertools.cycle(NODES)
        self._served = {}
        """The backend of each pod that the gateway sends requests to."""
        for node in NODES:
            status = {"addresses": [{"type": "InternalIP", "address": node_address(node)}]}
            kubernetes.add(node, {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}, status=status)

    def launch(self):
        kubernetes, work = self._kubernetes, self._network.work
        (work / "haproxy.cfg").write_text(_HAPROXY.format(work=work))
        self.url = "http://" + kubernetes.deploy("serving", "gateway", "haproxy", gpus=0)["spec"]["clusterIP"]
        address = self._start("serving", ["haproxy", "-db", "-f", "haproxy.cfg"])
        self._network.forward_service(self.url.removeprefix("http://"), f"{address}:8000")
        wait_for((work / "haproxy.sock").exists, "the gateway")
        kubernetes.deploy("serving", "shop", "shop/web", gpus=0)
        self._start("serving", [*PROGRAMS, "shop"], listens=True)
        for model, replicas in (("llama", 4), ("coder", 2)):
            kubernetes.deploy("serving", model, min(SLOWDOWN), ["--served-model-name", model], replicas)
            for _ in range(replicas):
                self.start_engine()
        self.update_gateway()
        return self

    def start_client(self, tenant, rate):
        self._kubernetes.deploy(self._kubernetes.namespace(tenant), "app", "shop/app", gpus=0)
        self._start(tenant, [*PROGRAMS, "client", self.url, rate])

    def start_engine(self):
        name = wait_for(lambda: self._kubernetes.waiting("serving"), "a pod")[0]
        (container,) = self._kubernetes.pods("serving")[name]["spec"]["containers"]
        command = [*PROGRAMS, "engine", container["args"][1], SLOWDOWN[container["image"]]]
        self._start("serving", command, listens=True)

    def end_pods(self):
        """Those that are being deleted finish their requests first."""
        for name, pod in self._kubernetes.pods("serving").items():
            if "deletionTimestamp" in pod["metadata"] and name not in self._served:
                self._network.remove_pod(name)
                self._kubernetes.remove_pod("serving", name)

    def update_gateway(self):
        ready = {
            endpoint["targetRef"]["name"]: (service, endpoint["addresses"][0])
            for found in self._kubernetes.call("/apis/discovery.k8s.io/v1/namespaces/serving/endpointslices")[
                "items"
            ]
            if (service := found["metadata"]["labels"]["kubernetes.io/service-name"]) != "gateway"
            for endpoint in found.get("endpoints") or ()
            if endpoint["conditions"]["ready"]
        }
        for pod in ready.keys() - self._served.keys():
            self._served[pod], address = ready[pod]
            self._tell(f"add server {self._served[pod]}/{pod} {address}:8000")
            self._tell(f"enable server {self._served[pod]}/{pod}")
        for pod in self._served.keys() - ready.keys():
            self._tell(f"disable server {self._served.pop(pod)}/{pod}")

    def _start(self, namespace, command, listens=False):
        name, node = wait_for(lambda: self._kubernetes.waiting(namespace), "a pod")[0], next(self._nodes)
        address = self._network.add_pod(name, node, command)
        if listens:
            wait_for(lambda: _accepts(address), f"{name} to listen")
        self._kubernetes.run_pod(namespace, name, node, address)
        return address

    def _tell(self, command):
        with socket.socket(socket.AF_UNIX) as admin:
            admin.connect(str(self._network.work / "haproxy.sock"))
            admin.sendall(f"{command}\n".encode())
            admin.recv(4096)


def _accepts(address):
    with socket.socket() as probe:
        return probe.connect_ex((address, 8000)) == 0
