"""A cluster's objects, and the rows of `endpoints` and `jobs` that they amount to."""

from collections.abc import Iterator

from hoplens_collectors.discovery.objects import Node, Object, Pod, Service, Slice
from hoplens_collectors.sampling.rows import Row

_ON_EVERY_NODE = ("DaemonSet", "Node")


class Cluster:
    def __init__(self) -> None:
        self.pods: dict[str, Pod] = {}
        self.services: dict[str, Service] = {}
        self.slices: dict[str, Slice] = {}
        self.nodes: dict[str, Node] = {}
        self._service_of: dict[str, str] = {}
        """By workload. So a pod has its Service before it has joined it, and after it has left."""

    def of_kind(self, kind: str) -> dict[str, Object]:
        kinds = {"Pod": self.pods, "Service": self.services, "EndpointSlice": self.slices, "Node": self.nodes}
        return kinds[kind]  # type: ignore[return-value]

    def assign_services(self) -> None:
        """Of several Services, a workload gets the one that clients are likeliest to call."""
        workloads = {pod.workload for pod in self.pods.values()}
        self._service_of = {key: name for key, name in self._service_of.items() if key in workloads}
        slices = [s for s in self.slices.values() if s.service]
        for found in sorted(
            slices, key=lambda s: (s.headless, "metrics" in s.service, s.service), reverse=True
        ):
            members = (self.pods[name].workload for name in found.pods if name in self.pods)
            self._service_of.update(dict.fromkeys(members, found.service))

    def identity(self, pod: Pod) -> Row:
        """The columns that `endpoints` and `pod_events` share."""
        return {
            "role": pod.software.role,
            "node": pod.node,
            "workload": pod.workload,
            "service": self._service_of.get(pod.workload, pod.workload),
            "version": pod.version,
            "model": pod.software.model,
        }

    def endpoints(self) -> Iterator[Row]:
        """Every claim to an endpoint, without `time`. Of two claims to one, the later is the better."""
        pods = sorted(self.pods.values(), key=lambda pod: (pod.end is None, pod.start, pod.name))
        about: Row
        for service in self.services.values():
            about = {"role": "service", "service": service.name, "namespace": _namespace(service.name)}
            yield from _at(service, service.endpoints, about)
        for node in self._machines():
            about = {"role": "node", "node": node.name, "gpu_kind": node.gpu_kind, "gpus": node.gpus or None}
            yield from _at(node, tuple((address, 0) for address in node.addresses), about)
        for pod in pods:
            about = {"end": pod.end, "state": pod.state, "namespace": _namespace(pod.name), "gpus": pod.gpus}
            yield from _at(pod, pod.endpoints, about | self.identity(pod) | {"gpu_kind": self._gpu_kind(pod)})

    def jobs(self) -> Iterator[Row]:
        return filter(None, map(job_of, self.pods.values()))

    def _machines(self) -> Iterator[Node]:
        """The nodes, and those that only their pods tell of."""
        implied: dict[str, Node] = {}
        for pod in sorted(self.pods.values(), key=lambda pod: pod.start):
            if pod.node and pod.node not in self.nodes and pod.host_address:
                implied.setdefault(pod.node, Node(pod.node, pod.start, (pod.host_address,), None, 0))
        yield from (implied | self.nodes).values()

    def _gpu_kind(self, pod: Pod) -> str | None:
        node = self.nodes.get(pod.node or "")
        if node is None or not (pod.gpus or pod.software.role == "engine"):
            return pod.mig_profile
        return " ".join(filter(None, (node.gpu_kind, pod.mig_profile))) or None


def job_of(pod: Pod) -> Row | None:
    """Its row of `jobs`, if it has started and is not one of the agents that run on every node."""
    agent = pod.owner and pod.owner[0] in _ON_EVERY_NODE and not pod.gpus and pod.software.role != "engine"
    if agent or not (pod.node and pod.start) or pod.phase == "pending":
        return None
    return {
        "start": pod.start,
        "end": pod.end,
        "node": pod.node,
        "scheduler": "kubernetes",
        "id": pod.name,
        "uid": pod.uid,
        "name": pod.owner[1] if pod.owner else pod.name.partition("/")[2],
        "group": _namespace(pod.name),
        "state": pod.phase,
        "gpus": pod.gpus,
    }


def _at(holder: Pod | Service | Node, endpoints: tuple[tuple[str, int], ...], about: Row) -> Iterator[Row]:
    for address, port in endpoints:
        yield {"start": holder.start, "address": address, "port": port, "name": holder.name} | about


def _namespace(name: str) -> str:
    return name.partition("/")[0]
