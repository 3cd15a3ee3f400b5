"""Kubernetes pods, from the API server or from `kubectl get pods -o json`."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from hoplens_collectors.jobs.tracker import JobTracker
from hoplens_collectors.sampling.fetch import fetch
from hoplens_collectors.sampling.kernel_files import to_count
from hoplens_collectors.sampling.rows import Row
from hoplens_schemas.clock import SECOND
from hoplens_schemas.site.telemetry import Server

_IN_CLUSTER = "kubernetes.default.svc"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_GPU_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu")
_ON_EVERY_NODE = ("DaemonSet", "Node")


def pods(document: Mapping[str, Any]) -> Iterator[Row]:
    """The pods that have started, less the agents that run on every node and hold no GPU."""
    for pod in document.get("items", [document]) or ():
        metadata, spec, status = (pod.get(part) or {} for part in ("metadata", "spec", "status"))
        phase = status.get("phase", "Unknown").lower()
        if not (spec.get("nodeName") and status.get("startTime")) or phase == "pending":
            continue
        owner = (metadata.get("ownerReferences") or [{}])[0]
        gpus = sum(
            to_count(str(count)) or 0
            for container in spec.get("containers", ())
            for name, count in ((container.get("resources") or {}).get("limits") or {}).items()
            if name.startswith(_GPU_RESOURCES)
        )
        if owner.get("kind") in _ON_EVERY_NODE and not gpus:
            continue
        yield {
            "start": _time(status["startTime"]),
            "end": _end(status) if phase in ("succeeded", "failed") else None,
            "node": spec["nodeName"],
            "scheduler": "kubernetes",
            "id": f"{metadata.get('namespace', 'default')}/{metadata['name']}",
            "uid": metadata.get("uid"),
            "name": owner.get("name") or metadata["name"],
            "group": metadata.get("namespace"),
            "state": phase,
            "gpus": gpus,
        }


def kubernetes_jobs(node: str, server: Server, timeout_s: float) -> JobTracker:
    if urlsplit(server.url).hostname == _IN_CLUSTER and server.url.startswith("https:"):
        token, ca = server.token_file or _ACCOUNT / "token", server.ca_file or _ACCOUNT / "ca.crt"
        server = Server(url=server.url, token_file=token, ca_file=ca)
    # Version 0 is answered from the API server's cache, which spares etcd.
    query = urlencode({"fieldSelector": f"spec.nodeName={node}", "resourceVersion": "0"})

    def current() -> list[Row]:
        document = json.loads(fetch(server, timeout_s, f"/api/v1/pods?{query}"))
        if not isinstance(document, dict) or "items" not in document:
            raise OSError("the answer is not a list of pods")
        return [{k: v for k, v in pod.items() if k != "node"} for pod in pods(document)]

    return JobTracker(current)


def _end(status: Mapping[str, Any]) -> int:
    """When its last container stopped. An evicted pod may only have the times of its conditions."""
    states = (container.get("state") or {} for container in status.get("containerStatuses") or ())
    stops = [stop for state in states if (stop := (state.get("terminated") or {}).get("finishedAt"))]
    changes = [change for c in status.get("conditions") or () if (change := c.get("lastTransitionTime"))]
    return max(map(_time, [status["startTime"], *(stops or changes)]))


def _time(text: str) -> int:
    return round(datetime.fromisoformat(text).timestamp()) * SECOND
