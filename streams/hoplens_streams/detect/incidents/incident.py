"""One incident: which findings belong to it, and what it has gathered from them."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

import pyarrow as pa

from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.incidents import HOPS
from hoplens_streams.columns import equals, floats, integers
from hoplens_streams.detect.causes import CAUSES, SIGNALS
from hoplens_streams.detect.incidents.impact import Impact
from hoplens_streams.detect.incidents.scene import Evidence, Finding, Scene

MAX_EVIDENCE: Final = 24

_SAME_ONSET_NS = 120 * SECOND
_SAME_REPLICA_ONSET_NS = 60 * SECOND
_CONSEQUENCE_NS = 180 * SECOND
_SLOWED = 1.25
_FAILURES = {"replica_down", "hung_replica", "errors"}
_POWERS = {"explains": 1, "context": 3}


def _insert(ordered: list[str], names: Iterable[str]) -> None:
    for name in names:
        if not _has(ordered, name):
            insort(ordered, name)


def _has(ordered: list[str], name: str) -> bool:
    at = bisect_left(ordered, name)
    return at < len(ordered) and ordered[at] == name


def ranked(evidence: Iterable[Evidence], steps: dict[str, int]) -> list[str]:
    """Causes by the power of their evidence, and then by rank. One of load that was fleeting comes later."""
    tiers = {"unknown": 2}
    for own in evidence:
        if own.cause != "unknown":
            tiers[own.cause] = min(tiers.get(own.cause, 3), _POWERS.get(own.power, 0))
    most = max((count for cause, count in steps.items() if CAUSES[cause].load), default=0)
    # A tenant is named only after it has long been the heaviest, so it is never fleeting.
    fleeting = {c for c in tiers if CAUSES[c].load and c != "noisy_tenant" and 2 * steps.get(c, 0) < most}
    causes = sorted(tiers, key=lambda c: (tiers[c], CAUSES[c].rank + 50 * (c in fleeting)))
    return causes if causes[0] == "unknown" else [cause for cause in causes if cause != "unknown"]


def _suspected(cause: str, nodes: list[str], scene: Scene) -> bool:
    """Whether all these nodes have a sign of the cause that is the node's own, and no replica's."""
    names = [name for name, signal in SIGNALS.items() if (signal.cause, signal.place) == (cause, "node")]
    return all(any(own.signs and not own.muted for own in scene.on(node, *names)) for node in nodes)


def services_of(finding: Finding, scene: Scene) -> set[str]:
    if finding.replicas:
        return {scene.replica(name).service for name in finding.replicas}
    if finding.wide:
        return scene.services_in(finding.group)
    return set(scene.node(finding.node).services)


def model_of(finding: Finding, scene: Scene) -> str:
    named = {a.subject for a in finding.alarms if a.name in ("failed_requests", "rejected")}
    models = named or {scene.replica(name).model for name in finding.replicas or scene.members(finding.group)}
    return models.pop() if len(models) == 1 else ""


@dataclass(slots=True)
class Incident:
    id: int
    scope: str
    hop: str | None
    start_ns: int
    opened: int
    wide: bool = False
    """Whether it is a whole group's, so that no replica or node is at fault."""
    last_ns: int = 0
    found: int = 0
    """The latest step with a finding."""
    written: int = 0
    revision: int = 0
    headline: str = ""
    """What the latest row said, as far as a change of it calls for a new one."""
    resumed: int = 0
    """The latest step in which signs came again after a pause."""
    nodes: list[str] = field(default_factory=list)
    """Where it was found. Empty text stands for a place that is no node."""
    whole_nodes: list[str] = field(default_factory=list)
    replicas: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    services: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    version: str = ""
    steps: dict[str, int] = field(default_factory=dict)
    evidence: dict[str, tuple[str, Evidence]] = field(default_factory=dict)
    """By signal and subject, the place and the latest evidence."""
    alarms: dict[str, tuple[int, float, float]] = field(default_factory=dict)
    """By key: the start of the alarm's run, what it has counted in that, and what in earlier runs."""
    waiting: int = 0
    starved: bool = False
    inferred: bool = False
    lasts_with: tuple[str, str] | None = None
    acknowledged_by: str | None = None
    impact: Impact = field(default_factory=Impact)

    @property
    def causes(self) -> list[str]:
        return ranked((own for _, own in self.evidence.values()), self.steps)

    @property
    def modes(self) -> set[str]:
        names = (key.split(" ")[0] for key in self.evidence)
        return {SIGNALS[name].mode for name in names if name in SIGNALS}

    @property
    def slowed(self) -> bool:
        return bool(self.modes & {"latency", "work", "savings"})

    def holds(self, finding: Finding, scene: Scene) -> bool:
        """Whether the finding is in a place that it already covers."""
        if (finding.scope, finding.hop) != (self.scope, self.hop):
            return False
        if self.scope == "monitoring":
            return self.causes[0] in finding.causes
        if self.scope == "objective" or finding.wide:
            return self.wide and _has(self.groups, finding.group) and self._same_model(finding, scene)
        whole = finding.whole_node or _has(self.whole_nodes, finding.node)
        if whole or not (finding.replicas and self.replicas):
            return _has(self.nodes, finding.node)
        return any(_has(self.replicas, name) for name in finding.replicas)

    def spreads_to(self, finding: Finding, scene: Scene) -> bool:
        """Whether the finding is the same fault in another place, or the reason for a group's trouble."""
        if (finding.scope, finding.hop) != ("cluster", self.hop) or (finding.wide and not self.wide):
            return False
        after_ns = finding.first_ns - self.start_ns
        if self.wide:
            before_ns, by_ns = (
                (_SAME_ONSET_NS,) * 2 if finding.wide else (_CONSEQUENCE_NS, _SAME_REPLICA_ONSET_NS)
            )
            return -before_ns <= after_ns <= by_ns and self._related(finding, scene)
        mine, its = self.causes[0], ranked(finding.evidence.values(), {})[0]
        if self.version and any(scene.replica(name).version == self.version for name in finding.replicas):
            return True
        # A node's telemetry can take a few steps longer than another's to be sure of the same cause.
        deeper = min(mine, its, key=lambda cause: CAUSES[cause].rank)
        lags = mine != its and _suspected(deeper, [finding.node] if deeper == mine else self.nodes, scene)
        vague = all(CAUSES[cause].load or cause == "unknown" for cause in (mine, its))
        alike = lags or mine == its or vague or {mine, its} == {"unknown", "slow_replica"}
        if self.hop == "cluster" and not alike:
            return False
        if self.hop != "cluster" or lags or finding.whole_node or not finding.replicas:
            return abs(after_ns) <= _SAME_ONSET_NS or len(self.nodes) > 1 or self.hop == "client_network"
        near = _has(self.groups, finding.group) or _has(self.nodes, finding.node) or len(self.replicas) > 2
        # Slowness that began on all at once shows sooner in some replicas' requests than in others'.
        suspects = {alarm.subject for alarm in scene.of(finding.group, "prefill", "decode")}
        common = its == "slow_replica" and len(suspects) >= max(len(scene.members(finding.group)) / 3, 3)
        onset_ns = _CONSEQUENCE_NS if common else _SAME_REPLICA_ONSET_NS
        return near and (abs(after_ns) <= onset_ns or len(self.replicas) > 1)

    def explains(self, finding: Finding, scene: Scene) -> bool:
        """Whether a group's trouble follows from this fault of some of its replicas or nodes."""
        if not finding.wide or self.wide or (self.scope, finding.scope) != ("cluster", "cluster"):
            return False
        if not self._related(finding, scene):
            return False
        if self.hop == "cluster" and "errors" in finding.causes and _FAILURES & self.steps.keys():
            return True
        large = 4 * len(self.replicas) >= max(len(scene.members(finding.group)), 1)
        return -_SAME_REPLICA_ONSET_NS <= finding.first_ns - self.start_ns <= _CONSEQUENCE_NS or large

    def add(self, finding: Finding, scene: Scene) -> None:
        if 0 < self.last_ns < finding.last_ns - _SAME_REPLICA_ONSET_NS:
            self.resumed = scene.step
        self.found, self.last_ns, self.starved = scene.step, max(self.last_ns, finding.last_ns), False
        if self.wide and not finding.wide:
            self.wide, self.groups, self.models = False, [], []
        _insert(self.nodes, [finding.node] * (not finding.wide))
        _insert(self.whole_nodes, [finding.node] * finding.whole_node)
        _insert(self.replicas, finding.replicas)
        _insert(self.groups, filter(None, [finding.group]))
        _insert(self.services, services_of(finding, scene) if self.scope == "cluster" else ())
        _insert(self.models, [model_of(finding, scene)])
        self.version, self.lasts_with = self.version or finding.version, finding.lasts_with or self.lasts_with
        self.inferred |= finding.inferred
        for cause in sorted(finding.causes):
            self.steps[cause] = self.steps.get(cause, 0) + 1
        self.note(finding)
        for alarm in finding.alarms:
            start_ns, total, earlier = self.alarms.get(alarm.key, (alarm.start_ns, 0, 0))
            earlier += total * (start_ns != alarm.start_ns)
            self.alarms[alarm.key] = alarm.start_ns, alarm.total, earlier
        self.waiting = max(self.waiting, sum(scene.replica(name).waiting for name in finding.replicas))

    def note(self, finding: Finding) -> None:
        """Keep its evidence. What has once been decisive stays so."""
        place = finding.group if finding.wide and not self.wide else finding.node
        for key, own in finding.evidence.items():
            before = self.evidence.get(key)
            weaker = before and _POWERS.get(own.power, 0) > _POWERS.get(before[1].power, 0)
            if not weaker and (before or len(self.evidence) < MAX_EVIDENCE):
                self.evidence[key] = own.replica or place, own

    def measure(self, requests: pa.Table, now_ns: int) -> None:
        if self.scope != "cluster" or not len(requests):
            return
        if self.wide:
            here = equals(requests, "service", *self.services)
            if len(self.models) == 1 and self.models[0]:
                here = here & (
                    equals(requests, "model", *self.models) | requests["model"].is_null().to_numpy()
                )
        elif self.replicas and not self.whole_nodes:
            here = equals(requests, "replica", *self.replicas)
        else:
            here = equals(requests, "node", *self.nodes)
        slow = (integers(requests, "slow_hops") >> HOPS.index(self.hop or "") & 1).astype(bool)
        if self.hop == "cluster":
            slow |= floats(requests, "wait_ms") > _SLOWED * floats(requests, "usual_ms")
            slow &= self.slowed
        self.impact.add(requests, here, slow, (self.start_ns, self.last_ns), now_ns)

    def _same_model(self, finding: Finding, scene: Scene) -> bool:
        model = model_of(finding, scene)
        return not model or "" in self.models or model in self.models

    def _related(self, finding: Finding, scene: Scene) -> bool:
        if _has(self.groups, finding.group):
            return self._same_model(finding, scene)
        services = services_of(finding, scene)
        peers = {scene.replica(name).service for group in self.groups for name in scene.members(group)}
        return self._same_model(finding, scene) and not services.isdisjoint([*self.services, *peers])
