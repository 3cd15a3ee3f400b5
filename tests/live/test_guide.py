"""The commands of docs/guide.md, with this test's servers, and a recording in place of the interface."""

import json
import lzma
import os
import subprocess
import time

import pytest

from tests.support import guides, needs
from tests.support.stack import wait_for
from tests.support.targets import Alertmanager

BLOCKS = guides.blocks(needs.ROOT / "docs/guide.md")
INSTALL, FOUND, START, CHECK, EXPLAIN = (list(b.commands()) for b in BLOCKS if b.mark == "tested")
FILES = {block.language: block.text for block in BLOCKS if not block.mark}
RECORDING = needs.ROOT / "tests/recordings/rolling-deploy"


@pytest.fixture
def local(stack, tmp_path, monkeypatch):
    """Runs one of the guide's commands of hoplens."""
    monkeypatch.chdir(tmp_path)

    def run(program, *words, **env):
        assert program == "hoplens"
        ours = (guides.CLICKHOUSE.sub(stack.database.url, guides.KAFKA.sub(stack.kafka, w)) for w in words)
        return stack.run(*ours, env={"HOPLENS_LISTEN": "0"} | env)

    return run


def test_on_kubernetes_the_chart_installs_and_its_collector_finds_the_engines(
    local, stack, kubernetes, tmp_path
):
    (tmp_path / "deploy").symlink_to(needs.ROOT / "deploy")
    (tmp_path / "values.yaml").write_text(FILES["yaml"])
    (tmp_path / "db.env").write_text("HOPLENS_DB_USERNAME=me\nHOPLENS_DB_PASSWORD=mine\n")
    for program, *words in INSTALL:
        env = os.environ | {"KUBECONFIG": str(kubernetes.kubeconfig), "KUBECACHEDIR": str(tmp_path)}
        subprocess.run([needs.program(program), *words], env=env, check=True)
    policy = kubernetes.call("/api/v1/namespaces/observe/configmaps/hoplens-policy")["data"]["policy.toml"]
    assert policy == FILES["toml"]

    kubernetes.deploy(kubernetes.namespace("guide"), "chat", "vllm/vllm-openai", ["--model", "org/llama"])
    (pod,) = wait_for(lambda: kubernetes.waiting("guide"), "a pod")
    kubernetes.run_pod("guide", pod, "probe", "198.51.100.77")
    env = {
        "KUBECONFIG": str(kubernetes.kubeconfig_of("hoplens-discovery")),
        "HOPLENS_CONFIG": str(stack.site()),
    }
    # There is no kubelet to start the containers, and no engine at that address to scrape.
    for name, flags in (("worker", ()), ("discovery", ("--scrape-interval", "0"))):
        deployment = kubernetes.call(f"/apis/apps/v1/namespaces/observe/deployments/hoplens-{name}")
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        local("hoplens", *container["args"], "--listen", "0", *flags, **env).healthy()
    wait_for(lambda: stack.count("endpoints"), "discovery's rows")
    ((*outside, dash, program, command, query),) = FOUND
    assert (outside[-1], dash) == ("deployment/hoplens-worker", "--")
    row = next(line for line in local(program, command, query).finish().splitlines() if pod in line)
    assert all(word in row for word in ("engine", "guide/chat", "org/llama"))


def test_without_kubernetes_a_slow_model_pages(local, stack, tmp_path):
    (tmp_path / "gateway.pcap").write_bytes(lzma.decompress((RECORDING / "node-1.pcap.xz").read_bytes()))
    truth = json.loads(lzma.decompress((RECORDING / "truth.json.xz").read_bytes()))
    # The mitigator ignores old incidents, so the recording is moved to the present.
    site = stack.site(f"[taps.cluster]\nclock_offset_s = {truth['deploy_ns'] / 1e9 - time.time()}\n")
    with Alertmanager(tmp_path) as alertmanager:
        alertmanager.launch()
        (tmp_path / "policy.toml").write_text(
            FILES["toml"].replace("http://alertmanager:9093", alertmanager.url)
        )
        *services, collector = START
        running = [local(*words, HOPLENS_CONFIG=str(site)).healthy() for words in services]
        # As a pipe that stays open, since the end of a file would resolve the incident.
        os.mkfifo(tmp_path / "any")
        local(*(word.replace("=any", "=./any") for word in collector), HOPLENS_CONFIG=str(site))
        with (tmp_path / "any").open("wb") as pipe:
            pipe.write((tmp_path / "gateway.pcap").read_bytes())
            pipe.flush()
            alerts = wait_for(lambda: all(s.alive() for s in running) and alertmanager.firing(), "the page")
    assert {(a["labels"]["alertname"], a["labels"]["model"]) for a in alerts} == {
        ("HoplensIncident", "llama")
    }
    models, replicas = (local(*words).finish() for words in CHECK)
    assert ("llama" in models, "coder" in models, ":8000" in replicas) == (True, True, True)
    assert "llama" in local(*EXPLAIN[0]).finish()
