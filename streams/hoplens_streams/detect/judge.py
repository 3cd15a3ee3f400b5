"""Sets each step's readings against their baselines, and learns from those that are normal."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

from hoplens_schemas.clock import SECOND
from hoplens_schemas.site.detect import Detect
from hoplens_streams.detect.baseline import Baseline
from hoplens_streams.detect.demand import Demand
from hoplens_streams.detect.loss import MAX_FLOWS, Flow, losses
from hoplens_streams.detect.readings import Reading, Sample
from hoplens_streams.detect.signals import SIGNALS, TICK_NS
from hoplens_streams.detect.watch import Watch, key_of, latency_limit, level_limit

MAX_CLIENT_RTTS = 50_000
MINUTE = 60 * SECOND // TICK_NS
HOUR = 60 * MINUTE
"""In steps."""
_FORGET = 14 * 24 * HOUR
_LEARNED_PER_STEP = 6
"""So that a busy series, too, remembers minutes and not seconds."""
_WELL_KNOWN = 36
_LEVEL_EVERY = 3
_MAX_PENDING = 120
_LEAST_FLOOR_MS = 1
_CLIENT_KNOWN_NS = 8 * SECOND
_LEAST_SILENCE = 4
_SPARED = 4
_OPERATIONS = ("storage_read", "storage_write")
_KINDS = ("stream", "unary", "unknown")


@dataclass(slots=True)
class Node:
    seen: int = 0
    served: int = 0
    """The latest step with an answered request."""
    services: dict[str, int] = field(default_factory=dict)
    job: tuple[int, str] = (0, "")
    """The start and name of its newest job."""
    numa: dict[str, list[int]] = field(default_factory=dict)
    demand: Demand = field(default_factory=Demand)


@dataclass(slots=True)
class Beat:
    missed: int = 0
    usual: int = 1
    """The longest recent gap, in steps."""
    beats: int = 0
    last_ns: int = 0


@dataclass
class Memory:
    watches: dict[str, Watch] = field(default_factory=dict)
    baselines: dict[str, Baseline] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    beats: dict[str, Beat] = field(default_factory=dict)
    flows: dict[str, Flow] = field(default_factory=dict)
    clients: dict[str, tuple[int, float]] = field(default_factory=dict)
    """When each was first seen, and its usual round trip."""
    tidied: int = 0


class Judge:
    def __init__(self, memory: Memory, settings: Detect, counters: Counter[str]) -> None:
        self.memory, self._settings, self._counters = memory, settings, counters
        self._active = {key for key, watch in memory.watches.items() if watch.score or watch.events}
        self._tick = 0
        self._frozen: set[tuple[str | None, str]] = set()
        self.starved: set[str] = set()
        """The watches that stopped firing in this step only because their samples stopped."""

    def step(self, tick: int, readings: list[Reading], frozen: set[tuple[str | None, str]]) -> list[Watch]:
        """Return the watches that are in a run. Nothing is learned at the hops and nodes in `frozen`."""
        self._tick, self._frozen, self.starved = tick, frozen, set()
        readings = [*readings, *self._derived(readings)]
        for _, group in groupby(readings, key=lambda r: (r.signal.name, r.node, r.subject)):
            own = list(group)
            if own[0].signal.mode not in ("fact", "objective") and (watch := self._watch(own[0])):
                getattr(self, f"_{watch.signal.mode}")(watch, own)
                if watch.score or watch.events:
                    self._active.add(watch.key)
        self._listen(readings)
        watches = [self.memory.watches[key] for key in sorted(self._active)]
        for watch in watches:
            self._age(watch)
        self._active = {watch.key for watch in watches if watch.score or watch.events}
        self._tidy()
        return [watch for watch in watches if watch.score]

    def relearn(self, node: str, hop: str | None) -> None:
        """Forget what was usual at one hop of a node."""
        memory = self.memory
        for key in list(memory.baselines):
            name, place, *_ = key.split("\x1f")
            if place in (node, "") and (SIGNALS[name].hop == hop or (name, place) == ("wait", node)):
                del memory.baselines[key]
        for watch in memory.watches.values():
            if watch.node == node and watch.signal.hop == hop:
                watch.clear()
                watch.pending = []
                if watch.signal.mode == "beat":
                    memory.beats.pop(watch.key, None)
        if hop == "client_network":
            memory.clients.clear()

    def _derived(self, readings: list[Reading]) -> Iterator[Reading]:
        """Note the facts, and yield the readings that follow from them."""
        nodes, busy = self.memory.nodes, set()
        for reading in readings:
            name = reading.signal.name
            if name == "repeats":
                yield from losses(self.memory.flows, reading)
            elif name in ("wait", "unanswered", "samples", "demand", "job", "numa"):
                if reading.node not in nodes and len(nodes) >= self._settings.max_series:
                    continue
                node = nodes.setdefault(reading.node, Node())
                node.seen = self._tick
                if name == "wait":
                    node.served = node.services[reading.subject] = self._tick
                    busy.add(reading.node)
                elif name == "demand":
                    node.demand.add(self._tick, reading.rows, reading.total)
                elif name == "job":
                    node.job = max(node.job, *((sample.at, sample.note) for sample in reading.samples))
                elif name == "numa":
                    node.numa[reading.subject] = sorted({int(sample.value) for sample in reading.samples})
        # A step with requests and without a burst has no row to say so.
        for name in sorted(busy - {r.node for r in readings if r.signal.name == "burst_queue"}):
            none = [Sample(self._tick * TICK_NS, 0, 0, "")]
            yield Reading(self._tick, SIGNALS["burst_queue"], name, "", "", none, 1, 0)

    def _watch(self, reading: Reading) -> Watch | None:
        watches, key = self.memory.watches, key_of(reading.signal.name, reading.node, reading.subject)
        if key not in watches:
            if len(watches) >= self._settings.max_series:
                self._counters["readings_dropped"] += 1
                return None
            watches[key] = Watch(reading.signal.name, reading.node, reading.subject)
        watches[key].seen = self._tick
        return watches[key]

    def _baseline(self, watch: Watch, workload: str) -> Baseline | None:
        """Nodes differ inside, but until a node has its own, it shares the others' network and storage."""
        for node in (watch.node, "") if _pooled(watch) else (watch.node,):
            baseline = self.memory.baselines.get(key_of(watch.name, node, watch.subject, workload))
            if baseline and baseline.ready:
                return baseline
        return None

    def _floor_ms(self, watch: Watch) -> float | None:
        """What a hop must add to matter, given how long the node's requests take."""
        node, baselines = self.memory.nodes.get(watch.node), self.memory.baselines
        services = [watch.subject] if watch.name not in _OPERATIONS else list(node.services) if node else []
        found = (baselines.get(key_of("wait", "", service, kind)) for service in services for kind in _KINDS)
        if waits := [baseline.median for baseline in found if baseline and baseline.ready]:
            return max(self._settings.least_wait_share * min(waits), _LEAST_FLOOR_MS)
        return None if services else _LEAST_FLOOR_MS

    def _latency(self, watch: Watch, readings: list[Reading]) -> None:
        signal, floor_ms, hour = watch.signal, self._floor_ms(watch), self._tick // HOUR
        slow = normal = 0
        for reading in readings:
            baseline = self._baseline(watch, reading.workload)
            for at, value, size, note in reading.samples:
                usual = self._client_rtt(watch, note, at, value) if signal.name == "client_rtt" else None
                if baseline is None or floor_ms is None or (signal.name == "client_rtt" and usual is None):
                    continue
                if usual is not None:
                    limit = usual * (1 + signal.rise) + floor_ms
                else:
                    usual = baseline.expected(size, hour)
                    limit = latency_limit(signal, baseline, usual, floor_ms * (signal.name != "chunk_gap"))
                if signal.power == "informs":
                    if reading.workload == "stream" or not self._baseline(watch, "stream"):
                        watch.keep(at, value, usual)
                elif value <= limit:
                    normal += 1
                elif value > limit * max(size / baseline.large if baseline.large else 1, 1):
                    slow += 1
                    watch.abnormal(at, value, usual, note)
                    if signal.name not in _OPERATIONS:
                        watch.count(note, reading.rows / len(reading.samples))
            every = -(-len(reading.samples) // _LEARNED_PER_STEP)
            taken = reading.samples[:: every if baseline else 1]
            watch.pending += [(reading.workload, sample.value, sample.size) for sample in taken]
        if signal.power != "informs":
            # One client's bad connection is not the network's fault, unless there is hardly another.
            widespread = signal.name != "client_rtt" or len(watch.hit) > 1 or len(self.memory.clients) < 3
            node = self.memory.nodes.get(watch.node) if signal.hop == "cluster" else None
            # A passing queue spares some requests, and a fault hardly any.
            votes = min(slow - normal, 1) if node and _SPARED * normal > slow else slow - normal
            watch.vote(votes, widespread, excused=node is not None and node.demand.surging(self._tick))
        self._learn(watch)

    def _client_rtt(self, watch: Watch, client: str, at: int, rtt_ms: float) -> float | None:
        """Clients are near and far, so each is held to its own round trip, if that was known before."""
        clients = self.memory.clients
        since, usual = clients.pop(client, (at, rtt_ms))
        change = min(rtt_ms - usual, usual) * (0.5 if rtt_ms < usual else 0 if watch.score else 0.02)
        clients[client] = since, usual + change
        return usual if since + _CLIENT_KNOWN_NS <= (watch.first_ns or at) else None

    def _flag(self, watch: Watch, readings: list[Reading]) -> None:
        (reading,) = readings
        for sample in reading.samples:
            if sample.value:
                watch.abnormal(sample.at, reading.total / reading.rows, 0, "")
                watch.count(sample.note, reading.rows / len(reading.samples))
        majority = round(2 * reading.total) - reading.rows
        watch.vote(majority if watch.signal.power == "opens" else 3 if reading.total else -1)

    def _level(self, watch: Watch, readings: list[Reading]) -> None:
        at, value, _, note = readings[0].samples[0]
        if baseline := self._baseline(watch, ""):
            usual = baseline.expected(0, self._tick // HOUR)
            high = value > level_limit(watch.signal, baseline, usual)
            if high and watch.score and note != watch.note:
                high = False  # Another client is now the heaviest.
            elif high:
                watch.abnormal(at, value, usual, note)
            watch.vote(watch.signal.gain if high else -1 if watch.signal.needs <= 3 else -3)
        if baseline is None or len(baseline.values) < _WELL_KNOWN or self._tick - watch.taken >= _LEVEL_EVERY:
            watch.taken = self._tick
            watch.pending.append(("", value, 0))
        self._learn(watch)

    def _event(self, watch: Watch, readings: list[Reading]) -> None:
        for reading in readings:
            at, _, among, note = reading.samples[0]
            watch.events.append((self._tick, reading.total, among))
            if reading.total:
                watch.abnormal(at, reading.total, 0, note)

    def _beat(self, watch: Watch, readings: list[Reading]) -> None:
        beat = self.memory.beats.setdefault(watch.key, Beat())
        if not watch.firing:
            beat.usual = max(beat.missed, beat.usual - (beat.beats % 100 == 99), 1)
        beat.missed, beat.beats, beat.last_ns = 0, beat.beats + 1, readings[0].samples[0].at
        watch.clear()

    def _listen(self, readings: list[Reading]) -> None:
        """Silence is counted in steps in which something else reported; for a tap, a newer request."""
        newest = max((r.samples[-1].at for r in readings if r.signal.name == "unanswered"), default=0)
        for key, beat in self.memory.beats.items():
            watch = self.memory.watches[key]
            if watch.name == "frames" and beat.missed and newest < beat.last_ns + 2 * TICK_NS:
                continue
            if beat.beats >= 3 and beat.missed >= _LEAST_SILENCE * beat.usual:
                silent_s = (self._tick * TICK_NS - beat.last_ns) / SECOND
                watch.first_ns, watch.last_ns = beat.last_ns, self._tick * TICK_NS
                watch.score, watch.firing = 1, True
                watch.recent = [(beat.last_ns, silent_s, beat.usual * TICK_NS / SECOND)]
                self._active.add(key)
            beat.missed += 1

    def _learn(self, watch: Watch) -> None:
        if not watch.pending:
            return
        signal = watch.signal
        if signal.power == "informs":
            held = self._baseline(watch, "stream") or self._baseline(watch, "unary")
            frozen = held is not None and any(node == watch.node for _, node in self._frozen)
        else:
            frozen = (signal.hop, watch.node) in self._frozen or (watch.firing and signal.power == "opens")
        # A level that only explains may stay high with load, and is then learned in the end.
        if not frozen and watch.score and (signal.power == "opens" or len(watch.pending) < _MAX_PENDING):
            del watch.pending[:-_MAX_PENDING]
            return
        pending, watch.pending = watch.pending, []
        for workload, value, size in () if frozen else pending:
            for node in (watch.node, "") if _pooled(watch) else (watch.node,):
                key = key_of(watch.name, node, watch.subject, workload)
                if key not in self.memory.baselines:
                    self.memory.baselines[key] = Baseline()
                self.memory.baselines[key].learn(value, size, self._tick // HOUR)

    def _age(self, watch: Watch) -> None:
        """End the runs whose samples have stopped."""
        node, quiet = self.memory.nodes.get(watch.node), self._tick - watch.seen
        serves = node is not None and node.served > watch.seen + MINUTE // 2
        if watch.signal.mode == "event":
            # Only answers show that a GPU works again.
            watch.weigh_events(self._tick, serves or watch.name != "xid")
        if quiet >= self._settings.no_data_minutes * MINUTE:
            self.starved.add(watch.key)
            self.memory.beats.pop(watch.key, None)
            watch.clear()
        elif watch.signal.mode in ("latency", "flag") and quiet >= MINUTE and (serves or not watch.firing):
            watch.clear()

    def _tidy(self) -> None:
        memory = self.memory
        tables: tuple[tuple[str, dict[str, Any], int], ...] = (
            ("client_rtts", memory.clients, MAX_CLIENT_RTTS),
            ("lossy_flows", memory.flows, MAX_FLOWS),
        )
        for name, table, most in tables:
            for key in list(islice(table, max(len(table) - most, 0))):
                del table[key]
                self._counters[f"{name}_forgotten"] += 1
        if self._tick - memory.tidied >= HOUR:
            memory.tidied, oldest = self._tick, self._tick - _FORGET
            memory.watches = {k: w for k, w in memory.watches.items() if w.seen > oldest or k in self._active}
            memory.beats = {key: beat for key, beat in memory.beats.items() if key in memory.watches}
            memory.baselines = {k: b for k, b in memory.baselines.items() if b.hour * HOUR > oldest}
            memory.nodes = {name: node for name, node in memory.nodes.items() if node.seen > oldest}
            for node in memory.nodes.values():
                node.services = {name: tick for name, tick in node.services.items() if tick > oldest}


def _pooled(watch: Watch) -> bool:
    return watch.signal.mode == "latency" and watch.signal.hop != "cluster"
