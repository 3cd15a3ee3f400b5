"""From the API server's lists and changes to rows. It does no I/O and reads no clock."""

from collections.abc import Iterable, Iterator

from prometheus_client import Counter

from hoplens_collectors.discovery.cluster import Cluster
from hoplens_collectors.discovery.objects import Happening, Object, Pod
from hoplens_collectors.discovery.workloads import Workloads
from hoplens_collectors.sampling.rows import Row, Rows
from hoplens_schemas.records.discovery import ENDPOINTS, POD_EVENTS, REPEAT_NS

MAX_OBJECTS = 200_000
"""Of each kind. Further ones are left out."""
_VALID_NS = 3 * REPEAT_NS
_ONCE = ("terminating", "ended", "evicted", "failed")
"""The status's time for these changes as the pod goes."""

_LEFT_OUT = Counter("hoplens_discovery_left_out", "Objects that were past the limit or unreadable", ["kind"])


def leave_out(kind: str) -> None:
    _LEFT_OUT.labels(kind).inc()


class Tracker:
    def __init__(self) -> None:
        self.cluster = Cluster()
        self._workloads = Workloads()
        self._happened: list[tuple[Pod, Happening]] = []
        self._sent: dict[tuple[str, int], Row] = {}
        self._repeated_ns: int | None = None
        self._changed = False

    def replace(self, kind: str, objects: Iterable[Object]) -> None:
        """Take a whole list. What happened since the last one shows as its difference."""
        listed = {found.name: found for found in objects}
        for name in self.cluster.of_kind(kind).keys() - listed.keys():
            self.remove(kind, name)
        for found in listed.values():
            self.put(kind, found)

    def put(self, kind: str, found: Object) -> None:
        known = self.cluster.of_kind(kind)
        before = known.get(found.name)
        if before is None and len(known) >= MAX_OBJECTS:
            leave_out(kind)
            return
        if isinstance(found, Pod):
            found = self._follow(self.cluster.pods.get(found.name), found)
        known[found.name] = found
        self._changed |= found != before

    def remove(self, kind: str, name: str) -> None:
        gone = self.cluster.of_kind(kind).pop(name, None)
        self._changed = True
        if isinstance(gone, Pod) and gone.end is None and gone.software.role != "other":
            self._happened.append((gone, Happening("ended", 0)))

    def rows(self, now_ns: int, *, current: bool = True) -> Rows:
        """What has changed, and now and then all endpoints again, but only while they are `current`."""
        first = self._repeated_ns is None
        happened, self._happened = [] if first else self._happened, []
        repeat = current and not 0 <= now_ns - (self._repeated_ns or 0) < REPEAT_NS
        events = [(pod, {"event": what.event, "detail": what.detail}) for pod, what in happened]
        events += self._workloads.changes(self.cluster.pods.values(), now_ns)
        rows: Rows = [(POD_EVENTS, {"replica": p.name} | self.cluster.identity(p) | row) for p, row in events]
        if self._changed or repeat:
            self._changed = False
            rows += ((ENDPOINTS, row | {"expires": now_ns + _VALID_NS}) for row in self._diff(now_ns, repeat))
        if repeat:
            self._repeated_ns = now_ns
        return rows

    def _follow(self, before: Pod | None, pod: Pod) -> Pod:
        if before and before.uid != pod.uid:
            self.remove("Pod", pod.name)
            before = None
        if before and not pod.owner:
            # A pod that is taken out of its Service by a label may lose its owner too.
            pod = pod._replace(owner=before.owner, workload=before.workload)
        seen = {_identity(what) for what in before.happenings} if before else set()
        was_ready = before is not None and before.state == "ready"
        self._happened += (
            (pod, what)
            for what in pod.happenings
            if _identity(what) not in seen and (what.event != "not_ready" or was_ready)
        )
        return pod

    def _diff(self, now_ns: int, repeat: bool) -> Iterator[Row]:
        self.cluster.assign_services()
        held = {(row["address"], row["port"]): row for row in self.cluster.endpoints() if not row.get("end")}
        before, self._sent = self._sent, held
        for endpoint, row in before.items():
            holder = held.get(endpoint)
            if holder is None or (holder["name"], holder["start"]) != (row["name"], row["start"]):
                yield row | {"end": now_ns}
        yield from (row for endpoint, row in held.items() if repeat or row != before.get(endpoint))


def _identity(what: Happening) -> tuple[str, int]:
    return what.event, 0 if what.event in _ONCE else what.time_ns
