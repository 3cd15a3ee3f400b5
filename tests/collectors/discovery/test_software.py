"""What a pod is taken to run."""

import pytest

from hoplens_collectors.discovery.objects import pod_of
from tests.support.pods import pod

NO_GPU = {"resources": {}}


def software(image, command="", metadata=None, spec=None, **main):
    container = {"image": image, "args": command.split()} | main
    return pod_of(pod("p", main=container, metadata=metadata, spec=spec)).software


@pytest.mark.parametrize(
    ("image", "command", "expected"),
    [
        (
            "vllm/vllm-openai",
            "--model org/big --served-model-name chat alias",
            ("chat", 8000, (8000, "/metrics")),
        ),
        ("mine:1", "vllm serve org/big --port=9000", ("org/big", 9000, (9000, "/metrics"))),
        ("vllm/vllm-openai", "--model $(MODEL) --port $(PORT)", (None, 8000, (8000, "/metrics"))),
        ("vllm/vllm-openai", "--model s3://key:secret@bucket/m", (None, 8000, (8000, "/metrics"))),
        (
            "lmsysorg/sglang",
            "python3 -m sglang.launch_server --model-path q/3",
            ("q/3", 30000, (30000, "/metrics")),
        ),
        ("ghcr.io/huggingface/text-generation-inference", "--model-id a/b", ("a/b", 80, (80, "/metrics"))),
        ("nvcr.io/nvidia/tritonserver:25", "--model-repository /m", (None, 8000, (8002, "/metrics"))),
        ("nvcr.io/nim/meta/llama", "", (None, 8000, (8000, "/v1/metrics"))),
        (
            "nvcr.io/nvidia/tensorrt-llm/release",
            "trtllm-serve a/b",
            ("a/b", 8000, (8000, "/prometheus/metrics")),
        ),
    ],
)
def test_engine_is_known_without_a_gpu_resource(image, command, expected):
    assert software(image, command, **NO_GPU) == ("engine", *expected)


@pytest.mark.parametrize(
    ("image", "command", "role"),
    [
        ("registry.k8s.io/ingress-nginx/controller", "", "gateway"),
        ("ghcr.io/berriai/litellm", "--model vllm/a", "gateway"),
        ("lmsysorg/sglang", "python -m sglang_router.launch_router", "gateway"),
        ("nvcr.io/nvidia/ai-dynamo/vllm-runtime", "python -m dynamo.frontend", "gateway"),
        ("vllm/vllm-openai", "vllm bench serve", "other"),
        ("shop/web", "--backend http://vllm:8000", "other"),
        ("postgres", "", "other"),
    ],
)
def test_gateways_and_other_programs_are_no_engines(image, command, role):
    assert software(image, command, **NO_GPU).role == role


def test_gpu_makes_an_engine_of_an_unknown_server_but_not_of_a_job_or_notebook():
    assert software("shop/ranker").role == "engine"
    assert software("jupyter/pytorch").role == "other"
    for kind in ("Job", "PyTorchJob", "DaemonSet"):
        assert (
            software("shop/train", metadata={"ownerReferences": [{"kind": kind, "name": "t"}]}).role
            == "other"
        )


def test_mesh_sidecar_makes_no_gateway_but_the_meshs_own_gateway_is_one():
    proxy, web = {"name": "istio-proxy", "image": "istio/proxyv2"}, {"name": "web", "image": "shop/web"}
    assert software("", spec={"containers": [proxy, web]}).role == "other"
    assert software("", spec={"containers": [proxy]}).role == "gateway"


def test_what_the_pod_says_of_itself_wins():
    notes = {"hoplens/model": "org/m", "prometheus.io/port": "9090", "prometheus.io/path": "/stats"}
    said = {"labels": {"hoplens/role": "engine"}, "annotations": notes}
    ports = [{"name": "metrics", "containerPort": 9}, {"containerPort": 81}, {"containerPort": 82}]
    assert software("nginx", metadata=said, ports=ports, **NO_GPU) == (
        "engine",
        "org/m",
        81,
        (9090, "/stats"),
    )
    assert software("vllm", metadata={"annotations": {"hoplens/scrape": "false"}}).metrics is None
    odd = {"prometheus.io/port": "99999", "prometheus.io/path": "@elsewhere/"}
    assert software("vllm", metadata={"annotations": odd}).metrics == (8000, "/metrics")
