"""Records a rolling deploy to a version whose prefill is 2.5 times slower, and analyzes it with no site file.

    unshare --net python -m benchmarks.rolling_deploy FOLDER

It needs root, HAProxy, nft, tcpdump and Kubernetes' programs, and takes six minutes. Two nodes run a gateway,
two models, a web shop and two tenants' clients. Each node is captured on `any`. FOLDER gets what
tests/accuracy/test_rolling_deploy.py reads.
"""

import json
import lzma
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rolling_deploy.cluster import SLOWDOWN, Cluster
from benchmarks.rolling_deploy.network import NODES, Network
from tests.support.kubernetes import Kubernetes
from tests.support.stack import Command

TENANTS = {"search": 1.4, "support": 0.8}
"""Requests a second."""
BEFORE_S, LOADING_S, AFTER_S = 120, 15, 100


def record(work):
    """Returns the truth: when the deploy began, and the clients' own record."""
    with Network(work) as network, Kubernetes(work) as kubernetes:
        network.build()
        kubernetes.launch()
        login = ["--kubeconfig", kubernetes.kubeconfig_of("hoplens-discovery")]
        discovery = Command(
            work, "collect", "kubernetes", *login, "--out", work / "discovery.hoplens"
        ).healthy()
        network.callback(discovery.stop)
        cluster = Cluster(kubernetes, network).launch()
        tcpdump = ["tcpdump", "-n", "-i", "any", "-Z", "root", "--time-stamp-precision=nano", "-w"]
        taps = [network.start(node, [*tcpdump, f"{node}.pcap", "ip"]) for node in NODES]
        for tenant, rate in TENANTS.items():
            cluster.start_client(tenant, rate)
        run_for(cluster, BEFORE_S)
        list_pods(kubernetes, work / "before.json")
        deploy_ns = time.time_ns()
        kubernetes.change("serving", "llama", image=max(SLOWDOWN))
        run_for(cluster, LOADING_S)
        while kubernetes.waiting("serving"):
            cluster.start_engine()
            run_for(cluster, LOADING_S)
        run_for(cluster, AFTER_S)
        list_pods(kubernetes, work / "after.json")
        clients = {tenant: next(iter(kubernetes.pods(tenant))) for tenant in TENANTS}
        for pod in clients.values():
            network.remove_pod(pod)
        run_for(cluster, 3)
        for tap in taps:
            tap.send_signal(signal.SIGINT)
            tap.wait()
    requests = [
        json.loads(line) | {"tenant": tenant}
        for tenant, pod in clients.items()
        for line in (work / f"{pod}.log").read_text().splitlines()
    ]
    return {"deploy_ns": deploy_ns, "requests": requests}


def run_for(cluster, seconds):
    for _ in range(round(seconds / 3)):
        cluster.end_pods()
        cluster.update_gateway()
        time.sleep(3)


def list_pods(kubernetes, path):
    command = ["kubectl", "get", "pods,services,endpointslices,nodes", "-A", "-o", "json"]
    path.write_bytes(subprocess.check_output([*command, "--kubeconfig", kubernetes.kubeconfig]))


def main(folder):
    if subprocess.check_output(["ip", "-brief", "link", "show", "up"]):
        sys.exit(
            "run it in a network namespace of its own: unshare --net python -m benchmarks.rolling_deploy"
        )
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        (work / "truth.json").write_text(json.dumps(record(work)))
        folder.mkdir(parents=True, exist_ok=True)
        for name in (
            "truth.json",
            "before.json",
            "after.json",
            "discovery.hoplens",
            *(f"{n}.pcap" for n in NODES),
        ):
            (folder / f"{name}.xz").write_bytes(lzma.compress((work / name).read_bytes()))
        taps = [word for node in NODES for word in ("--tap", f"node.{node}={work / node}.pcap")]
        analyze = ["analyze", *taps, "--telemetry", work / "discovery.hoplens", "--db", work / "db"]
        subprocess.run([sys.executable, "-m", "hoplens", *analyze], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
