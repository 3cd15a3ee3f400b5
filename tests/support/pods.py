"""Kubernetes objects as the API server gives them. Times are seconds after T0."""

from datetime import UTC, datetime

from tests.support.samples import at


def stamp(seconds):
    return datetime.fromtimestamp(at(seconds) // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod(name, address="10.244.0.5", *, start=0, version="v1", main=None, metadata=None, spec=None, **status):
    """A ready vLLM pod of the Deployment serving/chat, unless told otherwise."""
    owner = {"kind": "ReplicaSet", "name": f"chat-{version}"}
    container = {
        "name": "main",
        "image": "vllm/vllm-openai:1",
        "resources": {"limits": {"nvidia.com/gpu": "1"}},
    }
    return {
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": "serving",
            "uid": f"{name}-{start}",
            "ownerReferences": [owner],
        }
        | {"labels": {"pod-template-hash": version}}
        | (metadata or {}),
        "spec": {"nodeName": "gpu-1", "containers": [container | (main or {})]} | (spec or {}),
        "status": {"phase": "Running", "startTime": stamp(start), "podIP": address, "hostIP": "10.0.0.1"}
        | {"conditions": ready(True, start)}
        | status,
    }


def ready(is_ready, since):
    return [{"type": "Ready", "status": str(is_ready), "lastTransitionTime": stamp(since)}]


def stopped(when, code, reason="Error", state="state"):
    return [
        {
            "name": "main",
            state: {"terminated": {"exitCode": code, "reason": reason, "finishedAt": stamp(when)}},
        }
    ]


def deleted(when):
    return {"deletionTimestamp": stamp(when + 30), "deletionGracePeriodSeconds": 30}
