"""One fault can show in any partition, so this stage has one key. It gets only alarms and summaries."""

from collections import defaultdict, namedtuple
from collections.abc import Callable, Iterable
from functools import cache
from types import SimpleNamespace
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
from hoplens_streams.detect.alarm import CLOCK, told
from hoplens_streams.detect.causes import SIGNALS
from hoplens_streams.detect.held import Held
from hoplens_streams.detect.incidents.scene import Fact, Scene
from hoplens_streams.detect.incidents.tracker import Knowledge, Tracker
from hoplens_streams.detect.signals import STEP_NS, step_of
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.runs import distinct, heads, order_by
from hoplens_streams.stage import Stage, State

_REQUESTS_KEPT_NS = 150 * SECOND
"""An incident's figures can reach this far back from when it opens."""
_MAX_VERSIONS = 8
_Note = Callable[[Scene, Any], None]
_FACTS = (POD_EVENTS, PROBE_FINDINGS)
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
            for row in _rows(table, "id"):
                known.controls.add(row._asdict())
        elif batch.record is GAPS:
            for gap in (row for row in _rows(table) if None not in (row.tap, row.start, row.end)):
                figures = {"subject": gap.tap, "start": gap.start, "value": (gap.end - gap.start) / SECOND}
                alarm = SimpleNamespace(**told("unwatched", 0, gap.end, True, **figures))
                self._scene(known.step).note_alarm(alarm)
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
        known = saved.json_table(self._tracker.known)
        return self._held.save() | {"known": known, "requests": self._tracker.requests}

    def restore(self, state: State) -> None:
        self._held.restore(state)
        self._tracker = Tracker(saved.from_json_table(Knowledge, state["known"]), self.counters)
        self._tracker.requests = JUDGED_REQUESTS.conform(state["requests"])

    def _scene(self, step: int) -> Scene:
        return Scene(self._tracker.known.fleet, step, self.site.detect, self.counters)

    def _run(self, tables: dict[Record, pa.Table]) -> None:
        tracker, clock = self._tracker, set[int]()
        news: defaultdict[int, list[tuple[_Note, Any]]] = defaultdict(list)
        for record, (select, note) in _NOTES.items():
            if (table := tables.get(record)) is not None:
                for row in select(table):
                    news[row.time // STEP_NS + 1].append((note, row))
                # What was worked out from the watermark does not show that time has passed for anyone else.
                ticks = rows_where(table, ~equals(table, "signal", *_TOLD)) if record is ALARMS else table
                clock.update(() if record in _FACTS else step_of(integers(ticks, "time")).tolist())
        requests = tables.get(JUDGED_REQUESTS, JUDGED_REQUESTS.empty())
        requests = requests.sort_by([(name, "ascending") for name in ("time", "start", "client_id", "node")])
        requests = pa.concat_tables([tracker.requests, requests]).combine_chunks()
        times = integers(requests, "time")
        for step in sorted(news.keys() | clock):
            scene = self._scene(step)
            for note, row in news.get(step, ()):
                note(scene, row)
            if step in clock:
                if tracker.known.incidents or tracker.known.fleet.alarms:
                    begin, end = times.searchsorted((scene.now_ns - _REQUESTS_KEPT_NS, scene.now_ns))
                    tracker.requests = requests[begin:end]
                tracker.step(scene)
        tracker.requests = rows_where(requests, times >= tracker.known.step * STEP_NS - _REQUESTS_KEPT_NS)


@cache
def _row_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Row", names)


def _rows(table: pa.Table, *keys: str) -> Iterable[Any]:
    """Named tuples, with times as integers. If there are keys, in the order of `time` and those."""
    table = table.sort_by([(name, "ascending") for name in ("time", *keys)]) if keys else table
    columns = (own.cast(pa.int64()) if pa.types.is_timestamp(own.type) else own for own in table.columns)
    lists = (own.to_pylist() if own.null_count else own.to_numpy().tolist() for own in columns)
    return map(_row_type(tuple(table.schema.names))._make, zip(*lists, strict=True))


def _served(table: pa.Table) -> Iterable[Any]:
    """One request of each step, node and service: the latest that was answered, if any was."""
    window = distinct(mix(integers(table, "time"), hash_text(table["node"]), hash_text(table["service"])))[1]
    order = order_by(window, np.isnan(floats(table, "wait_ms")), -integers(table, "start"))
    table = table.select(["time", "node", "service", "start", "wait_ms", "usual_ms", "client_id", "tenant"])
    return _rows(table.take(order[heads(window[order])]))


def _alarms(table: pa.Table) -> Iterable[Any]:
    table = rows_where(table, ~equals(table, "signal", CLOCK))
    return _rows(table, "signal", "group", "node", "subject", "at", "value", "note")


def _note_request(scene: Scene, row: Any) -> None:
    node = scene.note_node(row.node)
    own = scene.note_service(node, row.service)
    scene.newest_request_ns = scene.fleet.newest_request_ns = max(scene.newest_request_ns, row.start)
    if row.wait_ms is not None:
        node.note_answer(scene.step)
    if row.usual_ms:
        # Of the smaller requests, since a delay matters most to them.
        node.usual_wait_ms = min(row.usual_ms, 1.05 * node.usual_wait_ms or row.usual_ms)
    for known, new in ((own.clients, row.client_id), (own.tenants, row.tenant)):
        if len(known) < 3 and new and new not in known:
            known.append(new)


def _note_replica(scene: Scene, row: Any) -> None:
    replica, node, step = scene.note_replica(row.replica), scene.note_node(row.node), scene.step
    if not replica.first_ns or row.version not in (replica.version, ""):
        replica.first_ns, replica.version = max(row.at, 1), row.version
        versions = scene.fleet.versions.setdefault(row.group, [])
        if row.version and row.version not in dict(versions):
            versions[:] = [*versions[1 - _MAX_VERSIONS :], (row.version, row.at)]
    replica.add(step, (row.arrivals, row.streams, row.stream_ms, row.ended, row.whole_ms))
    replica.group, replica.node, replica.service, replica.model = row.group, row.node, row.service, row.model
    replica.called, replica.waiting = row.called, row.waiting
    replica.wrong_ns = max(replica.wrong_ns, row.last_wrong)
    if row.inferred:
        replica.inferred_ns = scene.now_ns
    if row.answered:
        replica.answered = step
        node.note_answer(step)


def _note_pod(scene: Scene, row: Any) -> None:
    if row.event not in ("rollout", "scaled_up", "scaled_down"):
        scene.note_fact(scene.note_replica(row.replica).events, Fact(row.time, row.event, detail=row.detail))


def _note_probe(scene: Scene, row: Any) -> None:
    if row.kind == "replica":
        facts = scene.note_replica(row.subject).probes
    else:
        facts = scene.note_node(row.subject).facts.setdefault("probe", [])
    scene.note_fact(facts, Fact(row.time, row.text, detail=row.kind))


def _note_alarm(scene: Scene, row: Any) -> None:
    if (signal := SIGNALS.get(row.signal)) is None:
        return
    if signal.mode == "fact":
        facts = scene.note_node(row.node).facts.setdefault(row.signal, [])
        scene.note_fact(facts, Fact(row.at, row.note, row.value))
        return
    if signal.mode == "told" and row.node:
        own = scene.note_node(row.node)
        own.since = own.since or scene.step
    scene.note_alarm(row)


_NOTES: dict[Record, tuple[Callable[[pa.Table], Iterable[Any]], _Note]] = {
    JUDGED_REQUESTS: (_served, _note_request),
    REPLICA_WINDOWS: (lambda table: _rows(table, "replica"), _note_replica),
    POD_EVENTS: (lambda table: _rows(table, "replica", "event"), _note_pod),
    PROBE_FINDINGS: (lambda table: _rows(table, "subject", "kind", "text"), _note_probe),
    ALARMS: (_alarms, _note_alarm),
}
_HELD = {record: record for record in _NOTES}
