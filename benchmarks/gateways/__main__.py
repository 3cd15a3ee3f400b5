"""Run as root: python -m benchmarks.gateways TOOLS SCENARIO OUT [FIELD=VALUE ...]

TOOLS holds the virtual environments `recorder` (h11, h2, uvicorn, starlette), `routers` (sglang-router,
vllm-router), `litellm` and `triton` (nvidia-pytriton), and Traefik under `base`. The other programs are those
that ../shared/engines/recorder needs.
"""

import dataclasses
import json
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gateways.ciphertext import zeroed
from tests.support.needs import SHARED

HERE = Path(__file__).resolve().parent
RECORDER = SHARED / "engines" / "recorder"
sys.path.insert(0, str(RECORDER))

import record  # noqa: E402
import scenarios  # noqa: E402
import workload  # noqa: E402
from engines import version  # noqa: E402
from lab import Lab, kill, wait_until  # noqa: E402

import gateways  # noqa: E402

MIX = {"chat": 60, "tool": 8, "reasoning": 8, "unary": 10, "health": 5, "invalid": 4, "leaves": 5}


@dataclasses.dataclass(frozen=True)
class Setup(scenarios.Setup):
    seconds: int = 20
    requests: int = 192
    clients: int = 24
    fault_at: float = 0.4
    engine: str = "engine"
    most_running: int = 64
    patience_s: float = 20
    nginx: str = ""
    """More directives for its location."""


CLEAR = {"edge_tls": False, "gateway_port": 8080}
SCENARIOS = {
    "timeouts": Setup(
        "A replica hangs, and clients give up.", "nginx", 21, MIX, fault="hung", patience_s=1.5
    ),
    "rejections": Setup(
        "The gateway and the engines both answer 429.",
        "nginx",
        22,
        MIX,
        most_running=2,
        nginx="limit_req zone=all burst=3 nodelay; limit_req_status 429;",
    ),
    "tls-both-errors": Setup(
        "A replica gives 503s and errors in its streams.", "nginx", 23, MIX, cluster_tls=True, fault="errors"
    ),
    "tls-both-killed": Setup(
        "A replica is killed, with TLS on both legs.", "traefik", 24, MIX, cluster_tls=True, fault="killed"
    ),
    "h2-killed": Setup(
        "A replica is killed under multiplexed HTTP/2.", "nginx", 26, MIX, http2=True, fault="killed"
    ),
    "h2-traefik": Setup(
        "Multiplexed HTTP/2 through Traefik.",
        "traefik",
        52,
        MIX,
        http2=True,
        seconds=40,
        requests=168,
        clients=12,
    ),
    "haproxy-held": Setup(
        "HAProxy holds chunks back, and retries when a replica is killed.",
        "held",
        27,
        MIX,
        **CLEAR,
        retries=True,
        fault="killed",
    ),
    "sglang-router": Setup(
        "SGLang's router retries a replica's 503s.", "sglang", 28, MIX, **CLEAR, fault="errors"
    ),
    "vllm-router": Setup(
        "vLLM's router, and a replica that is killed.", "vllm", 29, MIX, **CLEAR, fault="killed"
    ),
    "litellm-busy": Setup(
        "LiteLLM falls behind, and retries 503s.", "litellm", 30, MIX, **CLEAR, seconds=10, fault="errors"
    ),
    "triton": Setup(
        "Triton's generate_stream behind nginx.",
        "nginx",
        31,
        {"chat": 95, "leaves": 5},
        engine="triton",
        requests=96,
    ),
}


class Nginx(gateways.Nginx):
    def write(self, name, content):
        content = content.replace("location / {", f"location / {{ {self.setup.nginx}")
        zone = "limit_req_zone $server_port zone=all:1m rate=9r/s;"
        return super().write(name, content.replace("http {", f"http {{ {zone}"))


class HeldHaproxy(gateways.Haproxy):
    def write(self, name, content):
        return super().write(name, content.replace("option http-no-delay", ""))


class Router(gateways.Gateway):
    def software(self):
        return {
            f"{self.setup.gateway}-router": version(self.tools, "routers", f"{self.setup.gateway}-router")
        }

    def start(self):
        setup = self.setup
        command = [self.tools / "routers/bin/python", "-m", f"{setup.gateway}_router.launch_router"]
        command += ["--host", setup.gateway_ip, "--port", setup.gateway_port, "--policy", "round_robin"]
        self.launch([*command, "--worker-urls", *(f"http://{r.address}" for r in setup.replicas)])
        time.sleep(5)


GATEWAYS = gateways.GATEWAYS | {"nginx": Nginx, "held": HeldHaproxy, "sglang": Router, "vllm": Router}


def start_replica(lab, tools, replica):
    setup = lab.setup
    (lab.work / f"{replica.host}.fault").write_text("")
    listen = {"host": replica.ip, "port": replica.port}
    listen |= {"ssl_certfile": "cert.pem", "ssl_keyfile": "key.pem"} if setup.cluster_tls else {}
    settings = {"listen": listen, "model": replica.model, "fault_file": f"{replica.host}.fault"}
    python = tools / ("triton" if setup.engine == "triton" else "recorder") / "bin/python"
    command = [
        python,
        "-P",
        HERE / f"{setup.engine}.py",
        json.dumps(settings | {"most_running": setup.most_running}),
    ]
    process = lab.spawn(
        replica.host, command, replica.host, LD_LIBRARY_PATH=str(python.resolve().parents[1] / "lib")
    )
    lab.wait_for_port(replica.host, replica.port, process)
    if setup.engine == "triton":
        wait_until(lambda: "ready\n" in lab.log(replica.host), "Triton")
    return process


def plan_of(setup):
    """Each prompt ends with its request's id, so that a replica can log which it saw."""
    clients = workload.plan(setup)
    for spec in (spec for client in clients for spec in client["requests"]):
        spec["patience_s"] = setup.patience_s
        spec["body"] = re.sub(r"\[reply \w+ \d+\]", rf"\g<0> {spec['request_id']}", spec["body"])
        if setup.engine == "triton":
            prompt = json.loads(spec["body"])["messages"][-1]["content"]
            spec["path"] = f"/v2/models/{spec['model']}/generate_stream"
            spec["body"] = json.dumps({"text_input": prompt})
    return clients


def cause_fault(lab, processes):
    setup = lab.setup
    if not setup.fault:
        return None
    time.sleep(setup.seconds * setup.fault_at)
    replica = setup.replicas[setup.fault_replica]
    if setup.fault == "killed":
        kill(processes[setup.fault_replica])
    else:
        (lab.work / f"{replica.host}.fault").write_text(setup.fault)
    return {"kind": setup.fault, "replica": replica.address, "start_ns": time.time_ns()}


def routes_by_replicas(lab):
    """For gateways without a log of their own. It knows nothing of refused connections."""
    seen = [
        (int(at), tag, replica.address)
        for replica in lab.setup.replicas
        for tag, at in re.findall(r"saw (\w+) (\d+)", lab.log(replica.host))
    ]
    tags = [tag for _, tag, _ in seen]
    count = lab.setup.fault != "killed"
    return {tag: (address, tags.count(tag) if count else None) for _, tag, address in sorted(seen)}


def run(lab, tools, scenario):
    setup = lab.setup
    lab.wire()
    record.make_certificate(lab.work)
    gateway = GATEWAYS[setup.gateway](lab, tools)
    replicas = [start_replica(lab, tools, replica) for replica in setup.replicas]
    lab.start_taps()
    gateway.start()
    plan = {
        "clients": plan_of(setup),
        "ip": setup.gateway_ip,
        "port": setup.gateway_port,
        "http2": setup.http2,
    }
    (lab.work / "plan").write_text(json.dumps(plan | {"cert": setup.edge_tls and "cert.pem"}))
    command = [tools / "recorder/bin/python", "-P", HERE / "patient_client.py", "plan", "clients.json"]
    clients = lab.spawn("clients", command, "clients", PYTHONPATH=str(RECORDER))
    lab.hurry()
    fault = cause_fault(lab, replicas)
    requests, dropped = record.results(lab, "clients", clients), lab.stop_taps()
    routes = getattr(gateway, "logged_routes", None) or routes_by_replicas(lab)
    for request in requests:
        request["replica"], request["attempts"] = routes.get(request["request_id"], gateways.UNKNOWN)
        del request["hints"]
    engine = (
        {"nvidia-pytriton": version(tools, "triton", "nvidia-pytriton")} if setup.engine == "triton" else {}
    )
    return {
        "scenario": scenario,
        "about": setup.about,
        "software": engine | gateway.software(),
        "gateway": {"listen": setup.listen, "upstream_ip": setup.upstream_ip},
        "replicas": [{"address": r.address, "models": [r.model]} for r in setup.replicas],
        "tls": {"edge": setup.edge_tls, "cluster": setup.cluster_tls},
        "fault": fault,
        "tcpdump_dropped": dropped,
        "requests": requests,
    }


def main(tools, scenario, out, *changes):
    setup = dataclasses.replace(SCENARIOS[scenario], **dict(map(record.parse, changes)))
    work = Path(tempfile.mkdtemp(prefix="rec"))
    print(f"{scenario}: logs in {work}", flush=True)
    with Lab(setup, work) as lab:
        truth = run(lab, Path(tools).resolve(), scenario)
    for capture in work.glob("*.pcap"):
        capture.write_bytes(zeroed(capture.read_bytes()))
    record.save(truth, work, Path(out))
    shutil.rmtree(work)


if __name__ == "__main__":
    main(*sys.argv[1:])
