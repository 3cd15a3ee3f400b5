"""Gathers requests into sessions, and writes a labelled row for each as it changes and when it ends.

Each request goes on to the next stage with the workload of its session.
"""

from dataclasses import replace
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.records.sessions import MEASURES, SESSIONS, TAGS, UNKNOWN
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, floats, integers, rows_at, rows_where, with_columns
from hoplens_streams.detect.signals import STEP_NS
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.lateness import Watermark
from hoplens_streams.runs import distinct, order_by
from hoplens_streams.sessions import pace
from hoplens_streams.sessions.classify import classify
from hoplens_streams.sessions.clients import Clients, Snapshot
from hoplens_streams.sessions.measures import measure
from hoplens_streams.sessions.tally import TURN, Settings
from hoplens_streams.stage import Stage, State

ROUND = 4096
"""The table is cut back after every so many requests, whatever the batches, so it can run over by as many."""

_MOST_ROUNDS = 4
_USED = {"end", "chunks", *(field.name for field in (*TAGS, *REQUEST_TIMINGS.fields))}
_WAITING = Record(
    "waiting_requests",
    "What this stage keeps of a request. An older release saved less, so any column may be NULL.",
    tuple(replace(field, nullable=True) for field in REQUESTS.fields if field.name in _USED),
)
_STATES = pa.array(["open", "closed", "evicted"])


class SessionStage(Stage):
    """Rows of ended sessions keep the contract of a stage. How many provisional rows come before depends on
    the steps of the watermark, and the store keeps only the last.
    """

    name = "sessions"
    inputs = (REQUESTS,)
    period_ns = STEP_NS
    """A call costs as much as a thousand requests, and detection takes them only at the end of its step."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._workloads = workloads = site.workloads
        idle_ns = int(workloads.idle_minutes * 60 * SECOND)
        self._settings = Settings(
            idle_ns,
            float(workloads.human_pause_s),
            float(workloads.max_period_jitter),
            workloads.min_requests,
        )
        self._watermark = Watermark(self.name, self.counters)
        self._waiting = _WAITING.empty()
        self._clients = Clients()
        self._in_round = 0

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        return hash_text(batch.table["client_id"])

    def feed(self, batch: Batch) -> None:
        self._watermark.note_late(batch)
        self._waiting = pa.concat_tables([self._waiting, _WAITING.conform(batch.table)])

    def advance(self, watermark_ns: int) -> list[Batch]:
        floor_ns = self._watermark.ns
        watermark_ns = self._watermark.advance(watermark_ns)
        requests, ended = self._take(watermark_ns)
        tables = [self._rows(sessions, floor_ns) for sessions in ended + self._clients.expire(watermark_ns)]
        tables += [
            self._rows(own, watermark_ns, provisional=True) for own in self._clients.refresh(watermark_ns)
        ]
        if watermark_ns == END:
            self._clients, self._in_round = Clients(), 0
        rows = [Batch(SESSIONS, pa.concat_tables(tables))] if tables else []
        if len(requests):
            rows.append(Batch(REQUEST_TIMINGS, REQUEST_TIMINGS.conform(requests)))
        return self._watermark.take_late() + rows

    def save(self) -> State:
        state = {"waiting": self._waiting, "clients": self._clients.save(), **self._watermark.save()}
        return state | {"round": pa.table({"requests": [self._in_round]})}

    def restore(self, state: State) -> None:
        self._waiting = _WAITING.conform(state["waiting"])
        self._clients = Clients()
        self._clients.restore(state["clients"])
        self._in_round = state["round"]["requests"][0].as_py()
        self._watermark.restore(state)

    def _take(self, watermark_ns: int) -> tuple[pa.Table, list[Snapshot]]:
        """Add the requests before the watermark. Returns them with their workloads, and what they ended."""
        waiting, times = self._waiting, integers(self._waiting, "time")
        if not (ready := np.count_nonzero(times < watermark_ns)):
            return _WAITING.empty(), []
        order = order_by(times, integers(waiting, "end"), waiting["id"].to_numpy())
        requests, self._waiting = rows_at(waiting, order[:ready]), rows_at(waiting, order[ready:])
        real = ~equals(requests, "kind", "probe")
        rest, ended, workloads = rows_where(requests, real), list[Snapshot](), [pa.array([UNKNOWN])]
        while len(rest):
            # Rounds in which the table cannot fill up are taken as one.
            rounds = min(max((self._workloads.max_clients - len(self._clients)) // ROUND, 1), _MOST_ROUNDS)
            count = rounds * ROUND - self._in_round
            workloads.append(self._add(rest[:count], ended))
            rest = rest[count:]
        requests = with_columns(requests, workload=pa.concat_arrays(workloads).take(real.cumsum() * real))
        # What an older release saved has no node, and had already gone on to the next stage.
        return rows_where(requests, requests["node"].is_valid().to_numpy()), ended

    def _add(self, requests: pa.Table, ended: list[Snapshot]) -> pa.Array:
        keys = mix(hash_text(requests["client_id"]), hash_text(requests["service"]))
        turns = self._turns(requests, keys)
        paused, workloads = self._clients.add(keys, turns, requests, self._settings, self._judge)
        ended += paused
        self._in_round = (self._in_round + len(requests)) % ROUND
        if self._in_round == 0 and len(self._clients) > self._workloads.max_clients:
            now_ns = int(turns["time"][-1])
            self.counters["clients_forgotten"] += len(self._clients) - self._workloads.max_clients
            ended += self._clients.expire(now_ns)
            ended += (evicted := self._clients.evict(self._workloads.max_clients, now_ns))
            self.counters["sessions_evicted"] += sum(len(own.tallies) for own in evicted)
        return workloads

    def _judge(self, sessions: Snapshot) -> pa.Array:
        (tallies, tags), settings = sessions, self._workloads
        labels = classify(
            tallies, measure(tallies, settings), tags, pace.odds(tallies), settings, explain=False
        )
        return labels["workload"]

    def _turns(self, requests: pa.Table, keys: NDArray[np.uint64]) -> NDArray[Any]:
        turns = np.zeros(len(requests), TURN)
        turns["id"] = mix(keys, requests["id"].to_numpy()).view(np.int64)
        for name in ("time", "start", "chunks", "storage_bytes"):
            turns[name] = integers(requests, name)
        turns["end"] = np.maximum(integers(requests, "end"), turns["start"])
        turns["ingress"], turns["egress"] = (
            integers(requests, f"{s}_bytes") for s in ("request", "response")
        )
        turns["wait_ms"], turns["storage_ms"] = floats(requests, "wait_ms"), floats(requests, "storage_ms")
        turns["stream"], turns["whole"] = (equals(requests, "kind", k) for k in ("stream", "unary"))
        turns["hour"] = hours = _hours(turns["start"], self._workloads.time_zone)
        if working := self._workloads.working_hours:
            begin, end = working
            turns["off_hours"] = (hours - begin) % 24 >= ((end - begin) % 24 or 24)
        return turns

    def _rows(self, sessions: Snapshot, earliest_ns: int, provisional: bool = False) -> pa.Table:
        tallies, tags = sessions
        measures = measure(tallies, self._workloads)
        state = np.zeros(len(tallies), np.int64) if provisional else 1 + tallies["evicted"]
        columns = {
            "id": tallies["id"].astype(np.uint64),
            **{name: tallies[name] for name in ("start", "end", "opened")},
            "time": np.maximum(tallies["last_time" if provisional else "deadline"], earliest_ns),
            "revision": 2 * tallies["requests"] + (not provisional),
            "state": _STATES.take(state),
            **dict(zip(tags.column_names, tags.columns, strict=True)),
            **classify(tallies, measures, tags, pace.odds(tallies), self._workloads),
            **{field.name: measures[field.name] for field in MEASURES},
        }
        return SESSIONS.from_columns(columns)


def _hours(times_ns: NDArray[np.int64], time_zone: str) -> NDArray[np.int64]:
    """The local hour of each time. Zones differ from UTC by whole quarters of an hour."""
    examples, inverse = distinct(quarters := times_ns // (900 * SECOND))
    zone = ZoneInfo(time_zone)
    hours = np.array([datetime.fromtimestamp(900 * own, zone).hour for own in quarters[examples].tolist()])
    result: NDArray[np.int64] = hours[inverse]
    return result
