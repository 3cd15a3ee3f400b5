"""Keeps a watch on each series that is not as usual, and learns from those that are."""

from collections import Counter
from itertools import groupby, islice
from math import isnan, nan
from typing import Any

import numpy as np

from hoplens_schemas.clock import SECOND
from hoplens_schemas.site.detect import Detect
from hoplens_streams.detect.baseline import LEAST_SAMPLES, NONE, Baselines
from hoplens_streams.detect.compare import Comparison, Tally
from hoplens_streams.detect.facts import note_facts
from hoplens_streams.detect.learning import Frozen, Lessons
from hoplens_streams.detect.loss import MAX_FLOWS, losses
from hoplens_streams.detect.memory import MAX_CLIENT_RTTS, MAX_WATCHES, Beat, Memory
from hoplens_streams.detect.readings import SEPARATOR, Floats, Ints, Mask, Reading, Readings, Texts, key_of
from hoplens_streams.detect.signals import HOUR, MINUTE, SIGNALS, TICK_NS, names_of
from hoplens_streams.detect.watch import Watch

_FORGET = 14 * 24 * HOUR
_LEAST_FLOOR_MS = 1
_CLIENT_KNOWN_NS = 8 * SECOND
_LEAST_SILENCE = 4
_SPARED = 4
_OPERATIONS = ("storage_read", "storage_write")
_KINDS = ("stream", "unary", "unknown")
_LATENCIES, _LEVELS, _FLAGS = names_of("latency"), names_of("level"), names_of("flag")
_EVENTS, _BEATS = names_of("event"), names_of("beat")


class Judge:
    def __init__(
        self, memory: Memory, baselines: Baselines, settings: Detect, counters: Counter[str]
    ) -> None:
        self.memory, self.baselines, self._settings, self._counters = memory, baselines, settings, counters
        self._tick = 0
        self.starved: set[str] = set()
        """The watches that stopped firing in this step only because their samples stopped."""

    def step(self, tick: int, readings: Readings, frozen: Frozen) -> list[Watch]:
        """Return the watches that are in a run. Nothing is learned at the hops and nodes in `frozen`."""
        self._tick, self.starved = tick, set()
        memory = self.memory
        derived = note_facts(memory.nodes, tick, readings, self._settings.max_series, self._counters)
        measured = Readings.joined([readings.take(readings.where(*_LATENCIES, *_LEVELS)), *derived])
        comparison = Comparison(measured, self.baselines, self._floors_ms(measured), tick)
        self._client_rtts(comparison)
        lessons = Lessons(comparison, frozen)
        self._measures(comparison, lessons)
        self._flags(readings)
        self._events(readings)
        self._beats(readings)
        watches = [memory.watches[key] for key in sorted(memory.watches)]
        for watch in watches:
            self._age(watch)
        in_a_run = [watch for watch in watches if watch.score]
        troubled = {watch.node for watch in in_a_run} | {node for _, node in frozen}
        self._waits(comparison, troubled)
        lessons.teach(self.baselines, tick // HOUR, self._settings.max_series, self._counters)
        self._tidy(troubled)
        return in_a_run

    def relearn(self, nodes: set[str], hop: str | None) -> None:
        """Forget what was usual at one hop of some nodes."""

        def stale(key: str) -> bool:
            name, node, *_ = key.split(SEPARATOR)
            if name == "wait":
                return node in nodes
            return (node in nodes or not node) and SIGNALS[name].hop == hop

        memory = self.memory
        self.baselines.keep(key for key in self.baselines.slots if not stale(key))
        for key, watch in list(memory.watches.items()):
            if watch.node in nodes and watch.signal.hop == hop:
                del memory.watches[key]
                memory.beats.pop(key, None)
        if hop == "client_network":
            memory.clients.clear()

    def _watch(self, key: str) -> Watch | None:
        watches = self.memory.watches
        if key not in watches:
            if len(watches) >= MAX_WATCHES:
                self._counters["watches_dropped"] += 1
                return None
            name, node, subject = key.split(SEPARATOR)
            watches[key] = Watch(name, node, subject)
        watches[key].seen = self._tick
        return watches[key]

    def _watched(self, keys: Texts) -> Mask:
        return np.fromiter(map(self.memory.watches.__contains__, keys.tolist()), bool, len(keys))

    def _is_ready(self, *parts: str) -> bool:
        return bool(self.baselines["count"][self.baselines.slots.get(key_of(*parts), NONE)] >= LEAST_SAMPLES)

    def _floors_ms(self, readings: Readings) -> Floats:
        """What a hop must add to matter, given how long the node's requests take."""
        series, floors, by_service = readings.series, np.zeros(len(readings)), dict[str, float]()

        def of(service: str) -> float:
            if service not in by_service:
                keys = [key_of("wait", "", service, kind) for kind in _KINDS]
                slots = self.baselines.find(keys)
                wait = min(self.baselines["median"][slots[self.baselines.ready(slots)]].tolist(), default=nan)
                by_service[service] = max(self._settings.least_wait_share * wait, _LEAST_FLOOR_MS)
            return by_service[service]

        def of_node(name: str) -> float:
            if not (node := self.memory.nodes.get(name)) or not node.services:
                return _LEAST_FLOOR_MS
            return min((floor for floor in map(of, node.services) if not isnan(floor)), default=nan)

        requests = readings.where(*(name for name in _LATENCIES if name not in _OPERATIONS))
        floors[requests] = list(map(of, series.subject[requests].tolist()))
        operations = readings.where(*_OPERATIONS)
        floors[operations] = list(map(of_node, series.node[operations].tolist()))
        floors[readings.where("chunk_gap")] *= 0
        return floors

    def _client_rtts(self, comparison: Comparison) -> None:
        """Clients are near and far, so each is held to its own round trip, if that was known before."""
        readings, clients, usuals, known = comparison.readings, self.memory.clients, [], []
        if not len(rows := readings.where("client_rtt")):
            return
        # The series of one signal follow each other.
        own, samples = slice(readings.bounds[rows[0]], readings.bounds[rows[-1] + 1]), readings.samples
        columns = zip(*(c[own].tolist() for c in (samples.note, samples.at, samples.value)), strict=True)
        for key, count in zip(readings.series.key[rows], readings.series.samples[rows].tolist(), strict=True):
            watch = self.memory.watches.get(key)
            began_ns, upward = (watch.first_ns, 0) if watch else (0, 0.02)
            for client, at, rtt_ms in islice(columns, count):
                since, usual = clients.pop(client, None) or (at, rtt_ms)
                change = rtt_ms - usual
                clients[client] = since, usual + (change / 2 if change < 0 else upward * min(change, usual))
                usuals.append(nan if since == at else usual)
                known.append(since + _CLIENT_KNOWN_NS <= (began_ns or at))
        comparison.hold_to_own(own, np.array(usuals), np.array(known))

    def _measures(self, comparison: Comparison, lessons: Lessons) -> None:
        """Latencies and levels. A series that is in a run, or begins one, has its lessons held back."""
        readings, (abnormal, tallies) = comparison.readings, comparison.verdicts()
        series, (against, normal, near, latest) = readings.series, tallies.T
        wanted = (against > normal - np.minimum(near, against)) | (latest >= 2) | self._watched(series.key)
        wanted[readings.where("wait")] = False
        # The kinds of request under one key vote together.
        keys = set(series.key[wanted].tolist())
        rows = [row for row, key in enumerate(series.key.tolist()) if key in keys] if keys else []
        for key, group in groupby(rows, series.key.__getitem__):
            if (watch := self._watch(key)) is None:
                continue
            own = list(group)
            span = slice(readings.bounds[own[0]], readings.bounds[own[-1] + 1])
            if watch.signal.mode == "latency":
                slow = span.start + np.flatnonzero(abnormal[span])
                self._latency(watch, comparison, slow, Tally(*tallies[own].sum(axis=0).tolist()))
            elif comparison.known[span.start]:
                self._level(watch, comparison, span.start, bool(abnormal[span.start]))
            lessons.hold(watch, span)

    def _latency(self, watch: Watch, comparison: Comparison, slow: Ints, tally: Tally) -> None:
        signal, series, samples = watch.signal, comparison.readings.series, comparison.readings.samples
        rows = comparison.keys.series_of[slow]
        columns = (c[slow].tolist() for c in (samples.at, samples.value, comparison.usual, samples.note))
        weights = (series.rows[rows] / series.samples[rows]).tolist()
        for at, value, usual, note, weight in zip(*columns, weights, strict=True):
            watch.abnormal(at, value, usual, note)
            if signal.name not in _OPERATIONS:
                watch.count(note, weight)
        # One client's bad connection is not the network's fault, unless there is hardly another.
        widespread = signal.name != "client_rtt" or len(watch.hit) > 1 or len(self.memory.clients) < 3
        node = self.memory.nodes.get(watch.node) if signal.hop == "cluster" else None
        # Each sample over the limit keeps one that is just under it from speaking against the others.
        normal = tally.normal - min(tally.near, tally.abnormal)
        votes = tally.abnormal - normal
        if node and _SPARED * normal > tally.abnormal:
            votes = min(votes, 1)  # A passing queue spares some requests, and a fault hardly any.
        if not watch.score and tally.latest >= 2:
            votes = max(votes, tally.latest)  # It may have begun in the middle of the step.
        watch.vote(votes, widespread, excused=node is not None and node.demand.surging(self._tick))

    def _level(self, watch: Watch, comparison: Comparison, sample: int, high: bool) -> None:
        samples = comparison.readings.samples
        if high and watch.score and samples.note[sample] != watch.note:
            high = False  # Another client is now the heaviest.
        elif high:
            at, value, usual = (c[sample].item() for c in (samples.at, samples.value, comparison.usual))
            watch.abnormal(at, value, usual, samples.note[sample])
        watch.vote(watch.signal.gain if high else -1 if watch.signal.needs <= 3 else -3)

    def _waits(self, comparison: Comparison, troubled: set[str]) -> None:
        """The latest waits on the nodes where an incident may want to quote them."""
        readings, series = comparison.readings, comparison.readings.series
        for row in readings.where("wait").tolist() if troubled else ():
            node, service = series.node[row], series.subject[row]
            if node not in troubled:
                continue
            streams = any(self._is_ready("wait", place, service, "stream") for place in (node, ""))
            if (series.kind[row] == "stream" or not streams) and (watch := self._watch(series.key[row])):
                begin, end = readings.bounds[row : row + 2]
                own = begin + np.flatnonzero(comparison.known[begin:end])
                columns = (readings.samples.at, readings.samples.value, comparison.usual)
                watch.keep(*zip(*(column[own].tolist() for column in columns), strict=True))

    def _flags(self, readings: Readings) -> None:
        rows, series = readings.where(*_FLAGS), readings.series
        for row in rows[(series.total[rows] > 0) | self._watched(series.key[rows])].tolist():
            if watch := self._watch(series.key[row]):
                reading = readings.one(row)
                for sample in reading.samples:
                    if sample.value:
                        watch.abnormal(sample.at, reading.total / reading.rows, 0, "")
                        watch.count(sample.note, reading.rows / len(reading.samples))
                majority = round(2 * reading.total) - reading.rows
                watch.vote(majority if watch.signal.power == "opens" else 3 if reading.total else -1)

    def _events(self, readings: Readings) -> None:
        events: list[Reading] = list(readings.each(*_EVENTS))
        for reading in readings.each("repeats"):
            events += losses(self.memory.flows, reading)
            if reading.rows > len(reading.samples):
                self._counters["lossy_flows_skipped"] += reading.rows - len(reading.samples)
        for signal, node, subject, samples, _, total in events:
            if watch := self._watch(key_of(signal.name, node, subject)):
                at, _, among, note = samples[0]
                watch.add_event(self._tick, total, among)
                if total:
                    watch.abnormal(at, total, 0, note)

    def _beats(self, readings: Readings) -> None:
        """Silence is counted in steps in which something else reported; for a tap, a newer request."""
        beats, watches, rows = self.memory.beats, self.memory.watches, readings.where(*_BEATS)
        times = readings.samples.at[readings.bounds[rows]]
        for key, at in zip(readings.series.key[rows].tolist(), times.tolist(), strict=True):
            if (beat := beats.get(key)) is None:
                if len(beats) >= self._settings.max_series:
                    self._counters["readings_dropped"] += 1
                    continue
                beat = beats[key] = Beat()
            if watches.pop(key, None) is None:
                beat.usual = max(beat.missed, beat.usual - (beat.beats % 100 == 99), 1)
            beat.missed, beat.beats, beat.last_ns = 0, beat.beats + 1, at
        newest = readings.samples.at[readings.bounds[readings.where("unanswered") + 1] - 1].max(initial=0)
        for key, beat in beats.items():
            if beat.missed and key.startswith("frames") and newest < beat.last_ns + 2 * TICK_NS:
                continue
            if beat.beats >= 3 and beat.missed >= _LEAST_SILENCE * beat.usual and (watch := self._watch(key)):
                silent_s = (self._tick * TICK_NS - beat.last_ns) / SECOND
                watch.first_ns, watch.last_ns = beat.last_ns, self._tick * TICK_NS
                watch.score, watch.firing, watch.seen = 1, True, beat.last_ns // TICK_NS + 1
                watch.recent = [(beat.last_ns, silent_s, beat.usual * TICK_NS / SECOND)]
            beat.missed += 1

    def _age(self, watch: Watch) -> None:
        """End the runs whose samples have stopped."""
        node, quiet = self.memory.nodes.get(watch.node), self._tick - watch.seen
        serves, mode = node is not None and node.served > watch.seen + MINUTE // 2, watch.signal.mode
        if mode == "event":
            # Only answers show that a GPU works again.
            watch.weigh_events(self._tick, serves or watch.name != "xid")
        if quiet >= self._settings.no_data_minutes * MINUTE:
            self.starved.add(watch.key)
            self.memory.beats.pop(watch.key, None)
            watch.clear()
        elif mode in ("latency", "flag") and quiet >= MINUTE and (serves or not watch.firing) and watch.score:
            watch.clear()

    def _tidy(self, troubled: set[str]) -> None:
        memory = self.memory
        memory.watches = {
            key: watch
            for key, watch in memory.watches.items()
            if watch.score or watch.events or (watch.name == "wait" and watch.node in troubled)
        }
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
            fresh = (self.baselines["hour"] * HOUR > oldest).tolist()
            self.baselines.keep(key for key, slot in self.baselines.slots.items() if fresh[slot])
            memory.beats = {
                key: beat for key, beat in memory.beats.items() if beat.last_ns > oldest * TICK_NS
            }
            memory.nodes = {name: node for name, node in memory.nodes.items() if node.seen > oldest}
            for node in memory.nodes.values():
                node.services = {name: tick for name, tick in node.services.items() if tick > oldest}
