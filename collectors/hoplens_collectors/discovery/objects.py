"""The few facts that are kept of each Kubernetes object. The object itself is dropped at once."""

import ipaddress
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from hoplens_collectors.discovery.software import Json, Software, software_of
from hoplens_collectors.sampling.kernel_files import to_count
from hoplens_schemas.clock import SECOND

_GPU_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu")
_GPU_KIND_LABELS = ("nvidia.com/gpu.product", "amd.com/gpu.product-name", "cloud.google.com/gke-accelerator")
_VERSION_LABELS = (
    "hoplens/version",
    "leaderworkerset.sigs.k8s.io/template-revision-hash",
    "rollouts-pod-template-hash",
    "pod-template-hash",
    "controller-revision-hash",
)
# Their pods' owners are made anew for each revision or group.
_WORKLOAD_LABELS = ("leaderworkerset.sigs.k8s.io/name", "serving.knative.dev/service")


class Happening(NamedTuple):
    """Something that a pod's status shows, with the status's own time for it."""

    event: str
    time_ns: int
    detail: str = ""


class Pod(NamedTuple):
    name: str
    uid: str | None
    start: int
    end: int | None
    """When its containers had all stopped for good."""
    phase: str
    state: str
    node: str | None
    owner: tuple[str, str] | None
    """The kind and name of what made it."""
    workload: str
    version: str | None
    software: Software
    gpus: int
    mig_profile: str | None
    endpoints: tuple[tuple[str, int], ...]
    """Port 0 stands for a whole address."""
    address: str | None
    host_address: str | None
    happenings: tuple[Happening, ...]


class Service(NamedTuple):
    name: str
    start: int
    endpoints: tuple[tuple[str, int], ...]


class Slice(NamedTuple):
    name: str
    service: str
    """Empty if it belongs to none."""
    headless: bool
    pods: frozenset[str]


class Node(NamedTuple):
    name: str
    start: int
    addresses: tuple[str, ...]
    gpu_kind: str | None
    gpus: int


Object = Pod | Service | Slice | Node


def pod_of(pod: Json) -> Pod:
    metadata, spec, status = (pod.get(part) or {} for part in ("metadata", "spec", "status"))
    labels, containers = metadata.get("labels") or {}, spec.get("containers") or []
    owner = next(((o["kind"], o["name"]) for o in metadata.get("ownerReferences") or ()), None)
    limits = [item for c in containers for item in ((c.get("resources") or {}).get("limits") or {}).items()]
    phase, gpus = status.get("phase", "Unknown").lower(), _gpus(limits)
    software = software_of(metadata, containers, owner and owner[0], gpus)
    start = _time(status.get("startTime") or metadata.get("creationTimestamp"))
    end = _end(status, start) if phase in ("succeeded", "failed") else None
    ready = _condition(status, "Ready").get("status") == "True"
    version = _first(labels, _VERSION_LABELS)
    made_by = owner[1].removesuffix(f"-{labels.get('pod-template-hash', version)}") if owner else None
    addresses = _addresses([*(entry.get("ip") for entry in status.get("podIPs") or ()), status.get("podIP")])
    hosts = _addresses([status.get("hostIP")])
    return Pod(
        name=_name(metadata),
        uid=metadata.get("uid"),
        start=start,
        end=end,
        phase=phase,
        state="terminating" if metadata.get("deletionTimestamp") else "ready" if ready else "not_ready",
        node=spec.get("nodeName"),
        owner=owner,
        workload=_name(metadata, _first(labels, _WORKLOAD_LABELS) or made_by),
        version=version,
        software=software,
        gpus=gpus,
        mig_profile=next((name.partition("/mig-")[2] for name, _ in limits if "/mig-" in name), None),
        endpoints=_pod_endpoints(spec, addresses, hosts, software.port),
        address=next(iter(addresses), None),
        host_address=next(iter(hosts), None),
        happenings=() if software.role == "other" else tuple(_happenings(metadata, status, end)),
    )


def service_of(service: Json) -> Service:
    metadata, spec = service["metadata"], service.get("spec") or {}
    balancers = ((service.get("status") or {}).get("loadBalancer") or {}).get("ingress") or ()
    inside = [*(spec.get("clusterIPs") or ()), spec.get("clusterIP")]
    addresses = _addresses([*inside, *(spec.get("externalIPs") or ()), *(b.get("ip") for b in balancers)])
    endpoints = tuple((address, port["port"]) for address in addresses for port in spec.get("ports") or ())
    return Service(_name(metadata), _time(metadata.get("creationTimestamp")), endpoints)


def slice_of(document: Json) -> Slice:
    metadata = document["metadata"]
    labels = metadata.get("labels") or {}
    targets = (endpoint.get("targetRef") or {} for endpoint in document.get("endpoints") or ())
    pods = frozenset(_name(metadata, target["name"]) for target in targets if target.get("kind") == "Pod")
    service = labels.get("kubernetes.io/service-name")
    headless = "service.kubernetes.io/headless" in labels
    return Slice(_name(metadata), _name(metadata, service) if service else "", headless, pods)


def node_of(node: Json) -> Node:
    metadata, status = node["metadata"], node.get("status") or {}
    return Node(
        metadata["name"],
        _time(metadata.get("creationTimestamp")),
        _addresses(entry.get("address") for entry in status.get("addresses") or ()),
        _first(metadata.get("labels") or {}, _GPU_KIND_LABELS),
        _gpus((status.get("capacity") or {}).items()),
    )


READERS: Mapping[str, Callable[[Json], Object]] = {
    "Pod": pod_of,
    "Service": service_of,
    "EndpointSlice": slice_of,
    "Node": node_of,
}


def _pod_endpoints(
    spec: Json, addresses: tuple[str, ...], hosts: tuple[str, ...], serving: int | None
) -> tuple[tuple[str, int], ...]:
    ports = [port for container in spec.get("containers") or () for port in container.get("ports") or ()]
    ports = [port for port in ports if port.get("protocol", "TCP") == "TCP"]
    if spec.get("hostNetwork"):
        own = {serving, *(port.get("containerPort") for port in ports)}
        return tuple((address, port) for address in addresses for port in sorted(filter(None, own)))
    published = ((host, port["hostPort"]) for host in hosts for port in ports if port.get("hostPort"))
    return (*((address, 0) for address in addresses), *published)


def _happenings(metadata: Json, status: Json, end: int | None) -> Iterator[Happening]:
    """A pod that is being deleted ends in good order, whatever its containers' exit codes."""
    deleted = None
    if deadline := metadata.get("deletionTimestamp"):
        deleted = _time(deadline) - (metadata.get("deletionGracePeriodSeconds") or 0) * SECOND
        yield Happening("terminating", deleted, _condition(status, "DisruptionTarget").get("reason", ""))
    elif end is None and (since := (ready := _condition(status, "Ready")).get("lastTransitionTime")):
        yield Happening("ready" if ready.get("status") == "True" else "not_ready", _time(since))
    for container in status.get("containerStatuses") or ():
        for state in ("lastState", "state"):
            if stop := (container.get(state) or {}).get("terminated"):
                detail = f"container {container.get('name')} exited with {stop.get('exitCode')}"
                if stop.get("reason") == "OOMKilled":
                    yield Happening("oom_killed", _time(stop.get("finishedAt")), detail)
                elif state == "lastState" or not (deleted or end):
                    yield Happening("restarted", _time(stop.get("finishedAt")), detail)
    if end is not None:
        reason = status.get("reason", "")
        orderly = deleted or status["phase"] == "Succeeded"
        yield Happening("evicted" if reason == "Evicted" else "ended" if orderly else "failed", end, reason)


def _end(status: Json, start: int) -> int:
    """When its last container stopped. An evicted pod may only have the times of its conditions."""
    states = (container.get("state") or {} for container in status.get("containerStatuses") or ())
    stops = [stop for state in states if (stop := (state.get("terminated") or {}).get("finishedAt"))]
    changes = [condition.get("lastTransitionTime") for condition in status.get("conditions") or ()]
    return max([start, *map(_time, stops or changes)])


def _condition(status: Json, kind: str) -> Json:
    return next((c for c in status.get("conditions") or () if c.get("type") == kind), {})


def _name(metadata: Json, name: str | None = None) -> str:
    return f"{metadata.get('namespace', 'default')}/{name or metadata['name']}"


def _first(labels: Mapping[str, str], keys: Iterable[str]) -> str | None:
    return next(filter(None, map(labels.get, keys)), None)


def _gpus(resources: Iterable[tuple[str, object]]) -> int:
    """Schedulers that share GPUs add resources such as nvidia.com/gpumem, which count no devices."""
    counted = (n for name, n in resources if name.startswith(_GPU_RESOURCES) and not _is_share(name))
    return sum(to_count(str(count)) or 0 for count in counted)


def _is_share(resource: str) -> bool:
    return resource.partition("/")[2].startswith(("gpumem", "gpucores"))


def _addresses(texts: Iterable[str | None]) -> tuple[str, ...]:
    """Written as the packet collector writes them. Host names and `None` are left out."""
    found: dict[str, None] = {}
    for text in texts:
        try:
            found[str(ipaddress.ip_address(text or ""))] = None
        except ValueError:
            continue
    return tuple(found)


def _time(text: str | None) -> int:
    return max(round(datetime.fromisoformat(text).timestamp()), 0) * SECOND if text else 0
