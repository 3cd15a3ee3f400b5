"""One fault can show in any partition, so this stage has one key. It gets only alarms and summaries."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.controls import INCIDENT_CONTROLS
from hoplens_schemas.records.discovery import POD_EVENTS
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.records.incidents import INCIDENTS
from hoplens_schemas.records.probes import PROBE_FINDINGS
from hoplens_schemas.records.windows import (
    ACCEPTANCES,
    ALARMS,
    JUDGED_REQUESTS,
    MOVED_INCIDENTS,
    REPLICA_WINDOWS,
)
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, floats, integers, rows_where
from hoplens_streams.detect import saved, upgrade
from hoplens_streams.detect.alarm import CLOCK, FIRES
from hoplens_streams.detect.causes import SIGNALS
from hoplens_streams.detect.held import Held
from hoplens_streams.detect.incidents.scene import Fact, Scene, Sign
from hoplens_streams.detect.incidents.tracker import Knowledge, Tracker
from hoplens_streams.detect.runs import heads
from hoplens_streams.detect.signals import STEP_NS, step_of
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.stage import Stage, State

_REQUESTS_KEPT_NS = 150 * SECOND
"""An incident's figures can reach this far back from when it opens."""
_MAX_VERSIONS = 8
_FACTS = (POD_EVENTS, PROBE_FINDINGS)
_HELD = {record: record for record in (ALARMS, REPLICA_WINDOWS, JUDGED_REQUESTS, *_FACTS)}
_TOLD = tuple(name for name, signal in SIGNALS.items() if signal.mode == "told")


class IncidentStage(Stage):
    """Only a step with rows is judged. The watermark alone moves nothing, so its pace does not show."""

    name = "incidents"
    inputs = (ALARMS, REPLICA_WINDOWS, JUDGED_REQUESTS, MOVED_INCIDENTS)
    broadcast = (INCIDENT_CONTROLS, GAPS, *_FACTS)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._held, self._tracker = Held(self.counters, _HELD), Tracker(Knowledge(), self.counters)

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        return np.zeros(len(batch.table), np.uint64)

    def feed(self, batch: Batch) -> None:
        known, table = self._tracker.known, batch.table
        if batch.record is INCIDENT_CONTROLS:
            names = table.column_names
            for row in _rows(table.sort_by([("time", "ascending"), ("id", "ascending")]), *names):
                known.controls.add(dict(zip(names, row, strict=True)))
        elif batch.record is GAPS:
            for tap, start, end in _rows(
                table.drop_null() if table["tap"].null_count else table, "tap", "start", "end"
            ):
                sign = Sign(end, (end - start) / SECOND, 0, "")
                self._scene(known.step).note_alarm(
                    ("unwatched", "", "", tap), sign, True, (FIRES, True, start), (0, 0)
                )
        elif batch.record is MOVED_INCIDENTS:
            upgrade.take_over_incidents(table, known)
        else:
            self._held.feed(batch)

    def advance(self, watermark_ns: int) -> list[Batch]:
        tracker = self._tracker
        tracker.obey(self._scene(tracker.known.step))
        if tables := self._held.take(watermark_ns):
            self._run(tables)
        if watermark_ns == END:
            tracker.finish(self._scene(tracker.known.step))
            tracker.accepted = []
            self._held, self._tracker = Held(self.counters, _HELD), Tracker(Knowledge(), self.counters)
        results = {INCIDENTS: tracker.rows, ACCEPTANCES: tracker.accepted}
        tracker.rows, tracker.accepted = [], []
        return [Batch(record, record.from_rows(rows)) for record, rows in results.items() if rows]

    def save(self) -> State:
        return {
            **self._held.save(),
            "known": saved.json_table(self._tracker.known),
            "requests": self._tracker.requests,
        }

    def restore(self, state: State) -> None:
        self._held.restore(state)
        self._tracker = Tracker(saved.from_json_table(Knowledge, state["known"]), self.counters)
        self._tracker.requests = JUDGED_REQUESTS.conform(state["requests"])

    def _scene(self, step: int) -> Scene:
        return Scene(self._tracker.known.fleet, step, self.site.detect, self.counters)

    def _run(self, tables: dict[Record, pa.Table]) -> None:
        tracker, clock = self._tracker, set[int]()
        news: defaultdict[int, list[tuple[Callable[..., None], tuple[Any, ...]]]] = defaultdict(list)
        for record, (select, note) in _NOTES.items():
            if (table := tables.get(record)) is not None:
                for time, *row in select(table):
                    news[time // STEP_NS + 1].append((note, tuple(row)))
                # What was worked out from the watermark does not show that time has passed for anyone else.
                ticks = rows_where(table, ~equals(table, "signal", *_TOLD)) if record is ALARMS else table
                clock.update(() if record in _FACTS else step_of(integers(ticks, "time")).tolist())
        requests = tables.get(JUDGED_REQUESTS, JUDGED_REQUESTS.empty())
        requests = requests.sort_by([(name, "ascending") for name in ("time", "start", "client_id", "node")])
        requests = pa.concat_tables([tracker.requests, requests]).combine_chunks()
        times = integers(requests, "time")
        for step in sorted(news.keys() | clock):
            scene = self._scene(step)
            for note, values in news.get(step, ()):
                note(scene, *values)
            if step in clock:
                if tracker.known.incidents or tracker.known.fleet.alarms:
                    begin, end = times.searchsorted((scene.now_ns - _REQUESTS_KEPT_NS, scene.now_ns))
                    tracker.requests = requests[begin:end]
                tracker.step(scene)
        tracker.requests = rows_where(requests, times >= tracker.known.step * STEP_NS - _REQUESTS_KEPT_NS)


def _rows(table: pa.Table, *names: str) -> Iterable[tuple[Any, ...]]:
    columns = (
        table[name].cast(pa.int64()) if pa.types.is_timestamp(table[name].type) else table[name]
        for name in names
    )
    return zip(
        *(column.to_pylist() if column.null_count else column.to_numpy().tolist() for column in columns),
        strict=True,
    )


def _sorted_rows(keys: int, *names: str) -> Callable[[pa.Table], Iterable[tuple[Any, ...]]]:
    return lambda table: _rows(table.sort_by([(name, "ascending") for name in names[:keys]]), *names)


def _served(table: pa.Table) -> Iterable[tuple[Any, ...]]:
    """One request of each step, node and service: the latest that was answered, if any was."""
    window = mix(integers(table, "time"), hash_text(table["node"]), hash_text(table["service"]))
    order = np.lexsort((-integers(table, "start"), np.isnan(floats(table, "wait_ms")), window))
    names = ("time", "node", "service", "start", "wait_ms", "usual_ms", "client_id", "tenant")
    return _rows(table.take(order[heads(window[order])]), *names)


def _note_request(
    scene: Scene,
    name: str,
    service: str,
    start: int,
    wait_ms: float | None,
    usual_ms: float | None,
    client: str,
    tenant: str | None,
) -> None:
    node = scene.note_node(name)
    own = scene.note_service(node, service)
    scene.newest_request_ns = scene.fleet.newest_request_ns = max(scene.newest_request_ns, start)
    if wait_ms is not None:
        node.note_answer(scene.step)
    if usual_ms:
        # Of the smaller requests, since a delay matters most to them.
        node.usual_wait_ms = min(usual_ms, 1.05 * node.usual_wait_ms or usual_ms)
    for known, new in ((own.clients, client), (own.tenants, tenant)):
        if len(known) < 3 and new and new not in known:
            known.append(new)


def _note_replica(
    scene: Scene,
    name: str,
    group: str,
    node: str,
    service: str,
    called: str,
    model: str,
    version: str,
    at: int,
    last_wrong: int,
    answered: int,
    waiting: int,
    inferred: int,
    *load: int,
) -> None:
    replica, step = scene.note_replica(name), scene.step
    if not replica.first_ns or version not in (replica.version, ""):
        replica.first_ns, replica.version = max(at, 1), version
        versions = scene.fleet.versions.setdefault(group, [])
        if version and version not in dict(versions):
            versions[:] = [*versions[1 - _MAX_VERSIONS :], (version, at)]
    replica.add(step, load)
    replica.group, replica.node, replica.service, replica.model = group, node, service, model
    replica.called, replica.waiting = called, waiting
    replica.wrong_ns = max(replica.wrong_ns, last_wrong)
    if inferred:
        replica.inferred_ns = scene.now_ns
    own = scene.note_node(node)
    if answered:
        replica.answered = step
        own.note_answer(step)


def _note_pod(scene: Scene, name: str, event: str, detail: str, time: int) -> None:
    if event not in ("rollout", "scaled_up", "scaled_down"):
        scene.note_fact(scene.note_replica(name).events, Fact(time, event, detail=detail))


def _note_probe(scene: Scene, subject: str, kind: str, text: str, time: int) -> None:
    if kind == "replica":
        facts = scene.note_replica(subject).probes
    else:
        facts = scene.note_node(subject).facts.setdefault("probe", [])
    scene.note_fact(facts, Fact(time, text, detail=kind))


def _note_alarm(
    scene: Scene,
    name: str,
    group: str,
    node: str,
    subject: str,
    at: int,
    value: float,
    note: str,
    usual: float,
    abnormal: bool,
    score: int,
    firing: bool,
    start: int,
    total: float,
    trials: float,
) -> None:
    if name not in SIGNALS:
        return
    mode = SIGNALS[name].mode
    if mode == "fact":
        scene.note_fact(scene.note_node(node).facts.setdefault(name, []), Fact(at, note, value))
        return
    if mode == "told" and node:
        own = scene.note_node(node)
        own.since = own.since or scene.step
    scene.note_alarm(
        (name, group, node, subject),
        Sign(at, value, usual, note),
        abnormal,
        (score, firing, start),
        (total, trials),
    )


_REPLICA = ("replica", "group", "node", "service", "called", "model", "version", "at", "last_wrong")
_COUNTS = ("answered", "waiting", "inferred", "arrivals", "streams", "stream_ms", "ended", "whole_ms")
_ALARM = ("signal", "group", "node", "subject", "at", "value", "note", "usual", "abnormal", "score", "firing")
_alarms = _sorted_rows(8, "time", *_ALARM, "start", "total", "trials")
_NOTES: dict[Record, tuple[Callable[[pa.Table], Iterable[tuple[Any, ...]]], Callable[..., None]]] = {
    JUDGED_REQUESTS: (_served, _note_request),
    REPLICA_WINDOWS: (_sorted_rows(2, "time", *_REPLICA, *_COUNTS), _note_replica),
    POD_EVENTS: (_sorted_rows(3, "time", "replica", "event", "detail", "time"), _note_pod),
    PROBE_FINDINGS: (_sorted_rows(4, "time", "subject", "kind", "text", "time"), _note_probe),
    ALARMS: (lambda table: _alarms(rows_where(table, ~equals(table, "signal", CLOCK))), _note_alarm),
}
