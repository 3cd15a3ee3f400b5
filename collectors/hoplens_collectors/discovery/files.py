"""What `kubectl get pods -A -o json` printed, perhaps with services, endpointslices and nodes."""

from collections.abc import Iterator
from itertools import pairwise

from hoplens_collectors.discovery.cluster import Cluster
from hoplens_collectors.discovery.objects import READERS, Pod
from hoplens_collectors.discovery.software import Json
from hoplens_collectors.discovery.workloads import by_workload, rollout
from hoplens_collectors.sampling.rows import Row
from hoplens_schemas.record import Record
from hoplens_schemas.records.discovery import ENDPOINTS, POD_EVENTS


def cluster_in(document: Json) -> Cluster:
    """The API server's own lists name the kind once, and kubectl's on each item."""
    cluster = Cluster()
    for item in document.get("items", [document]) or ():
        kind = item.get("kind") or document.get("kind", "Pod").removesuffix("List") or "Pod"
        if kind in READERS:
            found = READERS[kind](item)
            cluster.of_kind(kind)[found.name] = found
    cluster.assign_services()
    return cluster


def history(cluster: Cluster) -> Iterator[tuple[Record, Row]]:
    """A list shows one moment. Each address counts from its holder's start, and a state from no time."""
    for row in cluster.endpoints():
        yield ENDPOINTS, row | {"time": row["start"], "state": None}
    for pod, row in _events(cluster):
        yield POD_EVENTS, {"replica": pod.name} | cluster.identity(pod) | row


def _events(cluster: Cluster) -> Iterator[tuple[Pod, Row]]:
    for pods in by_workload(cluster.pods.values()).values():
        for pod in pods:
            for what in pod.happenings:
                yield pod, {"time": what.time_ns or pod.start, "event": what.event, "detail": what.detail}
        firsts = sorted({pod.version: pod for pod in reversed(pods)}.values(), key=lambda pod: pod.start)
        for previous, pod in pairwise(firsts):
            yield pod, {"time": pod.start} | rollout(previous, pod)
