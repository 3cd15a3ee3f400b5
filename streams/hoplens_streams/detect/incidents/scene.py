"""What the causes' rules can see: the alarms that are on, and the fleet."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import exp
from statistics import median
from typing import Any, Final, Literal, NamedTuple

from hoplens_schemas.site.detect import Detect
from hoplens_streams.detect.alarm import SUSPECT
from hoplens_streams.detect.signals import HOUR, MINUTE, STEP_NS, Power

MAX_ALARMS: Final = 50_000
MAX_SERVICES: Final = 256
"""Of one node."""

_RECENT = 24
_MOSTLY = 0.7
_FACTS = 8
_ACTIVE = 5 * MINUTE
_FADES, _FADES_SLOWLY = 2 * MINUTE, 30 * MINUTE
_PAUSE = MINUTE // 2
_FORGET = 14 * 24 * HOUR


class Sign(NamedTuple):
    at: int
    value: float
    usual: float
    note: str


class Fact(NamedTuple):
    at: int
    note: str
    value: float = 0
    detail: str = ""


@dataclass(slots=True)
class Alarm:
    """A series that is suspect."""

    name: str
    group: str
    node: str
    subject: str
    score: int = 0
    firing: bool = False
    start_ns: int = 0
    last_ns: int = 0
    """Its first and its latest abnormal sample."""
    seen: int = 0
    signed: int = 0
    raised: int = 0
    """The steps of its latest row, of its latest abnormal sample, and in which rules first saw it."""
    total: float = 0
    trials: float = 0
    """Its counts as of that sample."""
    signs: list[Sign] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    """Its latest abnormal samples, and how all its latest samples stood to what was expected."""
    peak: float = 0
    """The highest that `factor` has been."""
    muted: bool = False
    """It has been accepted, or follows from a fault at another hop. That holds until its run ends."""
    proven: bool = False
    """Its rule has found what it needs once in this run."""
    inherited: bool = False
    """It comes from an older checkpoint, and its series may know nothing of it."""

    @property
    def key(self) -> str:
        return alarm_key(self.name, self.group, self.node, self.subject)

    @property
    def lasted_s(self) -> float:
        return (self.last_ns - self.start_ns) / 1e9

    def factor(self, share: float = 0.7) -> float:
        """How many times the expected its latest samples took, at a quantile."""
        ratios = sorted(self.ratios) or [1]
        return ratios[round(share * (len(ratios) - 1))]

    def mostly(self, note: str) -> bool:
        return sum(sign.note == note for sign in self.signs) >= _MOSTLY * max(len(self.signs), 1)

    def figures(self) -> tuple[float, float]:
        signs = self.signs[-9:]
        return median(sign.value for sign in signs), median(sign.usual for sign in signs)


def alarm_key(name: str, group: str, node: str, subject: str) -> str:
    return "\n".join((name, node or group, subject))


class Evidence(NamedTuple):
    cause: str
    words: str
    power: Power | Literal["context"] = "opens"
    """Context was so before the fault, and ranks even below an unknown cause."""
    last: bool = False
    """Whether it is only told after the other evidence."""
    replica: str = ""
    """What it speaks of, if that is not the node."""


@dataclass
class Finding:
    """What is wrong in one place in one step: a replica, a node, or, if it is `wide`, a group."""

    scope: str
    hop: str | None
    node: str
    group: str
    first_ns: int
    last_ns: int
    alarms: list[Alarm]
    evidence: dict[str, Evidence]
    replicas: list[str] = field(default_factory=list)
    whole_node: bool = False
    wide: bool = False
    version: str = ""
    inferred: bool = False
    lasts_with: tuple[str, str] | None = None
    """A fact of the node, and its note. The incident lasts until that has a value: the time of its end."""

    @property
    def causes(self) -> set[str]:
        return {own.cause for own in self.evidence.values()}


@dataclass(slots=True)
class Replica:
    group: str = ""
    node: str = ""
    service: str = ""
    called: str = ""
    model: str = ""
    version: str = ""
    first_ns: int = 0
    """Its first attempt with this version."""
    seen: int = 0
    answered: int = 0
    """Steps."""
    waiting: int = 0
    wrong_ns: int = 0
    """The start of its latest attempt that went wrong."""
    inferred_ns: int = 0
    """The latest failure whose outcome was inferred."""
    load: tuple[float, ...] = (0, 0, 0, 0, 0)
    """Fading sums of arrivals, streams and their work, and of ended attempts and whole answers' work."""
    earlier_ms: float = 0
    """The streams' work again, fading far more slowly."""
    events: list[Fact] = field(default_factory=list)
    probes: list[Fact] = field(default_factory=list)

    def faded(self, step: int) -> tuple[float, ...]:
        share = exp((self.seen - step) / _FADES)
        return tuple([own * share for own in self.load])

    def add(self, step: int, load: tuple[int, ...]) -> None:
        self.earlier_ms = self.earlier_ms * exp((self.seen - step) / _FADES_SLOWLY) + load[2]
        self.load = tuple([old + new for old, new in zip(self.faded(step), load, strict=True)])
        self.seen = step

    def arrivals_per_s(self, step: int) -> float:
        return self.faded(step)[0] / self._seconds(step, _FADES)

    def prefill_ms_per_s(self, step: int) -> tuple[float, float]:
        """Lately, and over a longer time."""
        earlier = self.earlier_ms * exp((self.seen - step) / _FADES_SLOWLY)
        return self.faded(step)[2] / self._seconds(step, _FADES), earlier / self._seconds(step, _FADES_SLOWLY)

    def _seconds(self, step: int, fades: int) -> float:
        """The time that a fading sum stands for."""
        return fades * STEP_NS / 1e9 * (1 - exp(-max(step - self.first_ns // STEP_NS, 1) / fades))


@dataclass(slots=True)
class Node:
    seen: int = 0
    served: int = 0
    """The latest step with an answered request."""
    since: int = 0
    woke: int = 0
    """The step of its first telemetry, and the latest in which it answered after a pause."""
    usual_wait_ms: float = 0
    services: dict[str, int] = field(default_factory=dict)
    facts: dict[str, list[Fact]] = field(default_factory=dict)

    def note_answer(self, step: int) -> None:
        if 0 < max(self.served, self.since) <= step - _PAUSE:
            self.woke = step
        self.served = step


@dataclass(slots=True)
class Service:
    """Its first few clients and tenants, enough to tell whether it has several."""

    seen: int = 0
    clients: list[str] = field(default_factory=list)
    tenants: list[str] = field(default_factory=list)


@dataclass
class Fleet:
    """All of the scene that lasts."""

    alarms: dict[str, Alarm] = field(default_factory=dict)
    replicas: dict[str, Replica] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    services: dict[str, Service] = field(default_factory=dict)
    versions: dict[str, list[tuple[str, int]]] = field(default_factory=dict)
    """By group: its latest versions, each with the time of its first attempt."""
    newest_request_ns: int = 0
    tidied: int = 0


class Scene:
    """The fleet as of one step."""

    def __init__(self, fleet: Fleet, step: int, settings: Detect, counters: Counter[str]) -> None:
        self.fleet, self.step, self.settings, self._counters = fleet, step, settings, counters
        self.now_ns, self.newest_request_ns = step * STEP_NS, fleet.newest_request_ns
        self.overloaded: set[str] = set()
        """The groups that have an incident for overload, or have just had one."""
        self.flooded: set[str] = set()
        """The groups whose overload came with more demand, until queues and caches can have recovered."""
        self.blamed: set[str] = set()
        """The replicas of open incidents."""

    def on(self, node: str, *names: str) -> list[Alarm]:
        return [alarm for alarm in self._alarms[0].get(node, ()) if alarm.name in names]

    def of(self, group: str, *names: str) -> list[Alarm]:
        """Without names, those of its replicas and of itself as a group."""
        alarms = self._alarms[1].get(group, ())
        if names:
            return [alarm for alarm in alarms if alarm.name in names]
        return [alarm for alarm in alarms if not alarm.node or alarm.subject in self.fleet.replicas]

    def node(self, name: str) -> Node:
        return self.fleet.nodes.get(name) or Node()

    def replica(self, name: str) -> Replica:
        return self.fleet.replicas.get(name) or Replica()

    def service(self, name: str) -> Service:
        return self.fleet.services.get(name) or Service()

    def members(self, group: str) -> list[str]:
        """The replicas that have had attempts lately, of a group of peers or else of what clients call."""
        return self._replicas[1].get(group) or self._replicas[2].get(group, [])

    def services_in(self, group: str) -> set[str]:
        return {self.fleet.replicas[name].service for name in self.members(group)} or {group}

    def replicas_on(self, node: str) -> list[str]:
        return self._replicas[0].get(node, [])

    def groups_on(self, node: str) -> set[str]:
        return {self.fleet.replicas[name].group for name in self.replicas_on(node)}

    def version_before(self, replica: Replica) -> str:
        """The version that its group ran before this replica's came, if that was seen."""
        versions = dict(self.fleet.versions.get(replica.group, ()))
        since = versions.get(replica.version, 0)
        return next(
            (own for own, first in reversed(versions.items()) if first < since - MINUTE * STEP_NS), ""
        )

    def note_node(self, name: str) -> Node:
        nodes = self.fleet.nodes
        if (node := nodes.get(name)) is None:
            node = Node()
            if name and self._has_room(nodes):
                nodes[name] = node
        node.seen = self.step
        return node

    def note_replica(self, name: str) -> Replica:
        replicas = self.fleet.replicas
        if (replica := replicas.get(name)) is None:
            replica = Replica(seen=self.step)
            if self._has_room(replicas):
                replicas[name] = replica
        return replica

    def note_service(self, node: Node, name: str) -> Service:
        if name in node.services or len(node.services) < MAX_SERVICES:
            node.services[name] = self.step
        else:
            self._counters["services_dropped"] += 1
        if (service := self.fleet.services.get(name)) is None:
            service = Service()
            if self._has_room(self.fleet.services):
                self.fleet.services[name] = service
        service.seen = self.step
        return service

    def note_fact(self, facts: list[Fact], fact: Fact) -> None:
        """The latest few by their times. A fact replaces an earlier one with its time and note."""
        facts[:] = sorted([*(own for own in facts if own[:2] != fact[:2]), fact])[-_FACTS:]

    def note_alarm(self, row: Any) -> None:
        """One row of alarms."""
        alarms, place = self.fleet.alarms, (row.signal, row.group, row.node, row.subject)
        key, sign = alarm_key(*place), Sign(row.at, row.value, row.usual, row.note)
        if row.score < SUSPECT:
            alarms.pop(key, None)
            return
        if (alarm := alarms.get(key)) is None:
            if len(alarms) >= MAX_ALARMS:
                self._counters["alarms_dropped"] += 1
                return
            alarm = alarms[key] = Alarm(*place)
        if alarm.muted and row.start > alarm.last_ns:
            alarm = alarms[key] = Alarm(*place)
        alarm.group, alarm.score, alarm.firing, alarm.seen = row.group, row.score, row.firing, self.step
        alarm.start_ns, alarm.inherited = row.start, False
        if sign.usual > 0:
            alarm.ratios = [*alarm.ratios[1 - _RECENT :], sign.value / sign.usual]
        if row.abnormal:
            alarm.signs, alarm.signed = [*alarm.signs[1 - _RECENT :], sign], self.step
            alarm.peak = max(alarm.peak * (len(alarm.ratios) > _RECENT // 2), alarm.factor())
            alarm.last_ns, alarm.total, alarm.trials = max(alarm.last_ns, sign.at), row.total, row.trials

    def tidy(self) -> None:
        fleet, oldest = self.fleet, self.step - _FORGET
        if self.step - fleet.tidied < HOUR:
            return
        fleet.tidied = self.step
        fleet.replicas = {
            name: own for name, own in fleet.replicas.items() if own.seen > self.step - 24 * HOUR
        }
        fleet.nodes = {name: own for name, own in fleet.nodes.items() if own.seen > oldest or own.facts}
        fleet.services = {name: own for name, own in fleet.services.items() if own.seen > oldest}
        groups = {replica.group for replica in fleet.replicas.values()}
        fleet.versions = {group: own for group, own in fleet.versions.items() if group in groups}
        for node in fleet.nodes.values():
            node.services = {name: step for name, step in node.services.items() if step > oldest}

    def _has_room(self, table: dict[str, Node] | dict[str, Replica] | dict[str, Service]) -> bool:
        if len(table) >= self.settings.max_series:
            self._counters["readings_dropped"] += 1
        return len(table) < self.settings.max_series

    @cached_property
    def _alarms(self) -> tuple[dict[str, list[Alarm]], dict[str, list[Alarm]]]:
        by_node, by_group = defaultdict(list), defaultdict(list)
        for alarm in self.fleet.alarms.values():
            by_node[alarm.node].append(alarm)
            by_group[alarm.group].append(alarm)
        return by_node, by_group

    @cached_property
    def _replicas(self) -> tuple[dict[str, list[str]], ...]:
        by_node, by_group, by_call = defaultdict(list), defaultdict(list), defaultdict(list)
        for name, replica in sorted(self.fleet.replicas.items()):
            if replica.first_ns and replica.seen > self.step - _ACTIVE:
                by_node[replica.node].append(name)
                by_group[replica.group].append(name)
                by_call[replica.called].append(name)
        return by_node, by_group, by_call
