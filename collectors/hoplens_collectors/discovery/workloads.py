"""Rollouts and scaling, told from the pods of each workload, so that any controller's show."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hoplens_collectors.discovery.objects import Pod
from hoplens_collectors.sampling.rows import Row
from hoplens_schemas.clock import SECOND

SETTLE_NS = 10 * SECOND
"""A new number of pods must last this long, since a pod that is replaced changes it for a moment."""
_REMEMBERED_NS = 3600 * SECOND


@dataclass
class _Workload:
    newest: Pod
    uids: set[str | None]
    size: int
    settled_ns: int
    """When it last had that size, or pods of several versions."""


class Workloads:
    def __init__(self) -> None:
        self._known: dict[str, _Workload] | None = None

    def changes(self, pods: Iterable[Pod], now_ns: int) -> Iterator[tuple[Pod, Row]]:
        """Each event, with the pod that shows it. The first call only learns."""
        groups = by_workload(pod for pod in pods if pod.end is None)
        learning, known = self._known is None, self._known or {}
        for name, members in groups.items():
            if name not in known:
                uids = {pod.uid for pod in members}
                known[name] = _Workload(members[-1], uids, _staying(members) if learning else 0, now_ns)
        for name, workload in known.items():
            yield from _changes(workload, groups.get(name, []), now_ns)
        self._known = {
            name: w for name, w in known.items() if name in groups or now_ns - w.settled_ns < _REMEMBERED_NS
        }


def by_workload(pods: Iterable[Pod]) -> dict[str, list[Pod]]:
    """The engines and gateways of each, oldest first."""
    groups = defaultdict(list)
    for pod in sorted((pod for pod in pods if pod.software.role != "other"), key=lambda pod: pod.start):
        groups[pod.workload].append(pod)
    return groups


def rollout(previous: Pod, pod: Pod) -> Row:
    detail = f"{pod.workload} from {previous.version} to {pod.version}"
    return {"event": "rollout", "previous_version": previous.version, "detail": detail}


def _changes(workload: _Workload, members: list[Pod], now_ns: int) -> Iterator[tuple[Pod, Row]]:
    newer = [pod for pod in members if pod.uid not in workload.uids]
    workload.uids = {pod.uid for pod in members}
    if newer:
        if newer[-1].version != workload.newest.version:
            yield newer[-1], rollout(workload.newest, newer[-1])
        workload.newest = newer[-1]
    # A pod that is ending may yet be replaced under its own name, so it counts neither way.
    size = min(max(workload.size, _staying(members)), len(members))
    if len({pod.version for pod in members}) > 1 or (size == workload.size and members):
        workload.settled_ns = now_ns
    elif size != workload.size and now_ns - workload.settled_ns >= SETTLE_NS:
        event = "scaled_up" if size > workload.size else "scaled_down"
        detail = f"{workload.newest.workload} from {workload.size} to {size} pods"
        yield workload.newest, {"event": event, "detail": detail}
        workload.size, workload.settled_ns = size, now_ns


def _staying(members: list[Pod]) -> int:
    return sum(pod.state != "terminating" for pod in members)
