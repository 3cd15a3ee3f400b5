"""One incident: what it has gathered, and its row."""

from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from hoplens_schemas.clock import SECOND
from hoplens_streams.detect.baseline import Baselines
from hoplens_streams.detect.causes import LOAD, NEXT_STEPS, ranked
from hoplens_streams.detect.findings import Finding
from hoplens_streams.detect.memory import Memory
from hoplens_streams.detect.readings import key_of
from hoplens_streams.detect.signals import HOUR, RANKS, SIGNALS, TICK_NS, amount
from hoplens_streams.detect.watch import MAX_CLIENTS

_SAME_ONSET_NS = 120 * SECOND
_MAX_EVIDENCE = 24
_NAMED = 3
_NOTABLE_RISE = 1.1


def _has(ordered: list[str], name: str) -> bool:
    at = bisect_left(ordered, name)
    return at < len(ordered) and ordered[at] == name


def _insert(ordered: list[str], name: str) -> None:
    if not _has(ordered, name):
        insort(ordered, name)


@dataclass(slots=True)
class Incident:
    id: int
    scope: str
    hop: str | None
    start_ns: int
    opened: int
    last_ns: int = 0
    found: int = 0
    """The latest step with a finding."""
    written: int = 0
    revision: int = 0
    headline: str = ""
    """What the latest row said, as far as a change of it calls for a new one."""
    service: str | None = None
    nodes: list[str] = field(default_factory=list)
    """Where it was found. Empty text stands for a place that is no node."""
    steps: dict[str, int] = field(default_factory=dict)
    evidence: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    """By signal and subject, the cause, node and words of its latest evidence."""
    hit: dict[str, dict[str, int]] = field(default_factory=dict)
    """Requests by signal and client. Signals may count the same request, so they are not added up."""
    watches: list[str] = field(default_factory=list)
    starved: bool = False
    waits: tuple[float, float] | None = None
    """The latest wait and its baseline."""
    worst: tuple[float, float] | None = None
    waited: str = "TTFT"

    @property
    def cause(self) -> str:
        return ranked(self.steps)[0]

    @property
    def signals(self) -> set[str]:
        return {key.split(" ")[0] for key in self.evidence} & SIGNALS.keys()

    @property
    def _slowed(self) -> bool:
        return any(SIGNALS[name].mode == "latency" for name in self.signals)

    def holds(self, finding: Finding) -> bool:
        if (finding.scope, finding.hop) != (self.scope, self.hop):
            return False
        if self.scope == "objective":
            return finding.service == self.service
        return self.cause in finding.causes if self.scope == "monitoring" else _has(self.nodes, finding.node)

    def spreads_to(self, finding: Finding) -> bool:
        """Nodes share the way to them. Inside nodes, only the same cause at the same time is one fault."""
        if self.scope != "cluster" or finding.hop != self.hop:
            return False
        cause = ranked(dict.fromkeys(finding.causes, 1))[0]
        alike = cause == self.cause or (cause in LOAD and self.cause in LOAD)
        return self.hop != "cluster" or (alike and abs(finding.first_ns - self.start_ns) <= _SAME_ONSET_NS)

    def add(self, finding: Finding, tick: int) -> None:
        self.found, self.last_ns, self.starved = tick, max(self.last_ns, finding.last_ns), False
        _insert(self.nodes, finding.node)
        for watch in finding.watches:
            _insert(self.watches, watch.key)
        for cause in sorted(finding.causes):
            self.steps[cause] = self.steps.get(cause, 0) + 1
        for key, (cause, words) in finding.evidence.items():
            if key in self.evidence or len(self.evidence) < _MAX_EVIDENCE:
                self.evidence[key] = cause, finding.node, words
        for watch in finding.watches:
            for client, count in watch.take_hit().items():
                # Streams and whole answers are different requests.
                hit = self.hit.setdefault(watch.name.replace("whole_answer", "first_content"), {})
                client = client if client in hit or len(hit) < MAX_CLIENTS else ""
                hit[client] = hit.get(client, 0) + count

    def confidence(self) -> float:
        """It grows with signals that agree, and is highest when requests are seen to suffer."""
        cause = self.cause
        if cause == "unknown":
            return 0.3
        agreeing = sum(own == cause for own, _, _ in self.evidence.values())
        direct = self.scope != "cluster" or any(SIGNALS[name].mode == "event" for name in self.signals)
        score = 0.6 + 0.1 * (agreeing > 1) + 0.25 * (direct or bool(self.hit)) - 0.2 * (cause in LOAD)
        return round(score - 0.3 * (cause == "objective_at_risk"), 2)

    def measure(self, memory: Memory, baselines: Baselines) -> None:
        """Find the service whose wait rose most. Without new requests the last figures stand."""
        best = 0.0
        nodes_of: dict[str, list[str]] = {}
        for node in self.nodes:
            for service in memory.nodes[node].services if node in memory.nodes else ():
                nodes_of.setdefault(service, []).append(node)
        for service, nodes in sorted(nodes_of.items()):
            watches = (memory.watches.get(key_of("wait", node, service)) for node in nodes)
            recent = [entry for w in watches if w for entry in w.recent if entry[0] >= self.start_ns]
            self.service = self.service or service
            if recent:
                now, usual = (median(entry[n] for entry in recent) for n in (1, 2))
                if (rise := len(recent) * now / max(usual, 1e-3)) > best:
                    best, self.service, self.waits = rise, service, (now, usual)
                    if not self.worst or now - usual > self.worst[0] - self.worst[1]:
                        streams = key_of("wait", "", service, "stream") in baselines.slots
                        self.worst, self.waited = self.waits, "TTFT" if streams else "The wait"

    def row(self, tick: int, memory: Memory, resolution: str | None) -> dict[str, Any]:
        causes, nodes = ranked(self.steps), [node for node in self.nodes if node in memory.nodes]
        order = {cause: number for number, cause in enumerate(causes)}
        in_order = sorted(self.evidence, key=lambda key: RANKS.get(key.split(" ")[0], 0))
        evidence = sorted((self.evidence[key] for key in in_order), key=lambda e: order.get(e[0], len(order)))
        clients: Counter[str] = Counter()
        for hit in self.hit.values():
            clients |= Counter(hit)
        named = sorted(clients.keys() - {""}, key=lambda client: (-clients[client], client))
        fleet = [
            name
            for name, node in memory.nodes.items()
            if _has(nodes, name)
            or (node.services.get(self.service, 0) if self.service else node.seen) > tick - HOUR
        ]
        return {
            "id": self.id,
            "start": self.start_ns,
            "end": max(self.last_ns, self.start_ns) if resolution else None,
            "opened": self.opened * TICK_NS,
            "time": tick * TICK_NS,
            "revision": self.revision,
            "state": "resolved" if resolution else "opened" if self.revision == 1 else "updated",
            "resolution": resolution,
            "scope": self.scope,
            "hop": self.hop,
            "cause": causes[0],
            "causes": causes,
            "confidence": self.confidence(),
            "service": self.service,
            "node": nodes[0] if len(nodes) == 1 else None,
            "nodes": nodes,
            "fleet_nodes": len(fleet),
            "summary": self._summary(evidence[0][2]),
            "evidence": list(
                dict.fromkeys(f"{node}: {words}" if node else words for _, node, words in evidence)
            ),
            "affected_requests": clients.total(),
            "affected_clients": min(len(named), MAX_CLIENTS),
            "clients": named[:10],
            "next_step": NEXT_STEPS[causes[0]],
            "observed_wait_ms": self.waits and self.waits[0],
            "baseline_wait_ms": self.waits and self.waits[1],
        }

    def _summary(self, reason: str) -> str:
        places = [node for node in self.nodes if node]
        more = f" and {len(places) - _NAMED} more" if len(places) > _NAMED else ""
        where = f" on {', '.join(places[:_NAMED])}{more}" if places else ""
        if self.scope == "objective":
            return f"Objective of {self.service}: {reason}."
        if self.scope == "monitoring":
            return f"Monitoring fault{where}: {reason}."
        # The wait also moves with load, so it is named only if requests were slow at this hop.
        if self._slowed and self.worst and self.worst[0] > _NOTABLE_RISE * self.worst[1]:
            now, usual = amount(self.worst[0], "ms"), amount(self.worst[1], "")
            return f"{self.waited}{where} rose from {usual} to {now}: {reason}."
        return f"Fault at the {self.hop} hop{where}: {reason}.".replace("client_network", "client network", 1)
