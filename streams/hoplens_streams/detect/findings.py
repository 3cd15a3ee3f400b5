"""What is wrong at one hop of one node in one step, from the watches that are in a run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hoplens_schemas.clock import SECOND
from hoplens_streams.detect.causes import MISPLACED
from hoplens_streams.detect.memory import Node
from hoplens_streams.detect.watch import SUSPECT, Watch

_PINNED = 10
"""Steps at full use after which a GPU is saturated, surge or not."""
_JOB_BEFORE_NS = 45 * SECOND
_JOB_AFTER_NS = 15 * SECOND
_JOB_EFFECTS = ("gpu_saturation", "cpu_starvation")
_FAKED_BY_TAP_LOSS = ("loss", "colliding_senders", "unanswered")


@dataclass
class Finding:
    scope: str
    hop: str | None
    node: str
    first_ns: int
    last_ns: int
    evidence: dict[str, tuple[str, str]]
    """By signal and subject: the cause that it speaks for, and its words."""
    watches: list[Watch] = field(default_factory=list)
    service: str | None = None

    @property
    def causes(self) -> set[str]:
        return {cause for cause, _ in self.evidence.values()}


def findings(watches: list[Watch], nodes: Mapping[str, Node]) -> Iterator[Finding]:
    blind = any(watch.firing and watch.name == "tap_loss" for watch in watches)
    places: defaultdict[tuple[str | None, str, str], list[Watch]] = defaultdict(list)
    for watch in watches:
        if watch.recent and not (blind and watch.name in _FAKED_BY_TAP_LOSS):
            signal = watch.signal
            places[signal.hop, watch.node, "" if signal.hop else signal.cause].append(watch)
    for (hop, node, _), own in places.items():
        if firing := _firing(own):
            leading = [w for w in firing if w.signal.power == "opens"] or firing
            first_ns, last_ns = min(w.first_ns for w in leading), max(w.last_ns for w in leading)
            evidence = {f"{w.name} {w.subject}": (w.signal.cause, w.evidence()) for w in firing}
            finding = Finding(
                "cluster" if hop else "monitoring", hop, node, first_ns, last_ns, evidence, firing
            )
            if hop == "cluster" and node in nodes:
                _add_facts(finding, nodes[node])
            yield finding


def _firing(watches: list[Watch]) -> list[Watch]:
    """The watches that are evidence, if together they make an incident."""
    firing = [watch for watch in watches if watch.firing]
    slow = [w for w in watches if w.signal.mode == "latency" and w.score + w.strain >= SUSPECT]
    opens = any(watch.signal.power == "opens" for watch in firing)
    if opens or (slow and any(_confirms(watch, slow, watches) for watch in firing)):
        return firing + [watch for watch in slow if not watch.firing]
    return []


def _confirms(watch: Watch, slow: list[Watch], watches: list[Watch]) -> bool:
    """A surge of requests makes a healthy GPU busy and builds a queue, so neither says much by itself."""
    busy = [other for other in watches if other.signal.cause == "gpu_saturation"]
    if watch.name == "queue_share":
        return not busy
    if watch.name == "gpu_utilization":
        return watch.streak >= _PINNED or any(other.score > SUSPECT for other in slow)
    if watch.name == "top_client":
        return any(other.score > SUSPECT for other in busy)
    return watch.signal.power == "confirms"


def _add_facts(finding: Finding, node: Node) -> None:
    start_ns, job = node.job
    # Jobs start all the time, so one is blamed only if the node's own use rose with it.
    if -_JOB_AFTER_NS <= finding.first_ns - start_ns <= _JOB_BEFORE_NS and finding.causes & {*_JOB_EFFECTS}:
        finding.evidence["job"] = "job_started", f"job {job} started when the trouble began"
    gpus, rnics = (set(node.numa.get(kind, ())) for kind in ("gpu", "rnic"))
    if rnics and gpus - rnics:
        finding.evidence["numa"] = MISPLACED, f"a GPU on NUMA node {min(gpus - rnics)} has no RNIC there"
