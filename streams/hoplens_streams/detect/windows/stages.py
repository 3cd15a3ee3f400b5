"""The two stages that make windows. Each runs where the stage before it leaves its rows."""

from abc import abstractmethod
from dataclasses import replace
from typing import Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import END
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.connections import CONNECTIONS
from hoplens_schemas.records.discovery import ENDPOINTS
from hoplens_schemas.records.gpu import GPU_EVENTS
from hoplens_schemas.records.host import PCIE_LINKS
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_schemas.records.ports import SWITCH_SAMPLES
from hoplens_schemas.records.requests import ATTEMPTS, OPEN_ATTEMPTS
from hoplens_schemas.records.windows import ALARMS, OBJECTIVE_WINDOWS, REQUEST_WINDOWS, SIGNAL_WINDOWS
from hoplens_schemas.records.windows import RECORDS as WINDOW_RECORDS
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, has_column, integers, rows_where, with_columns
from hoplens_streams.detect import saved
from hoplens_streams.detect.alarm import CLOCK, told
from hoplens_streams.detect.causes import COLUMNS, READERS, SIGNALS, of_mode, read
from hoplens_streams.detect.held import Held
from hoplens_streams.detect.signals import STEP_NS, step_of, time_of
from hoplens_streams.detect.windows import beats, requests
from hoplens_streams.detect.windows.attempts import Attempts
from hoplens_streams.detect.windows.memory import Memory
from hoplens_streams.detect.windows.rows import Context, Labels, Samples
from hoplens_streams.discovery import Discovery
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.stage import Stage, State

FROM_COLLECTORS: Final = (GPU_EVENTS, PCIE_LINKS, SWITCH_SAMPLES)
"""No earlier stage takes these, so `NodeWindows` passes them on to the store."""
_USED = {
    record: replace(record, fields=tuple(field for field in record.fields if field.name in COLUMNS))
    for record in READERS
    if record not in (REQUEST_TIMINGS, *WINDOW_RECORDS)
}
"""Arrow's fixed cost is by the column, and readers use about a third of them."""
_TICK = ALARMS.from_rows([told(CLOCK, 0, 0, False)])


class _Windows(Stage):
    shares_key = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._start()

    def feed(self, batch: Batch) -> None:
        self._held.feed(batch)

    def advance(self, watermark_ns: int) -> list[Batch]:
        tables = self._held.take(watermark_ns)
        results = [] if tables is None else self._summarise(tables, self._held.until_ns // STEP_NS)
        self._context.labels.clear()
        if watermark_ns == END:
            self._start()
        return [batch for batch in results if len(batch.table)]

    def save(self) -> State:
        return self._held.save()

    def restore(self, state: State) -> None:
        self._held.restore(state)

    def _start(self) -> None:
        self._context = Context(self.site, SIGNALS, self.counters)
        self._held = Held(self.counters, {record: _USED.get(record, record) for record in self.inputs})

    @abstractmethod
    def _summarise(self, tables: dict[Record, pa.Table], step: int) -> list[Batch]:
        """The windows of the rows of all steps up to this one."""


class NodeWindows(_Windows):
    """Of attempts, telemetry and what taps count. It follows `enrich`, whose key is the node."""

    name = "node_windows"
    inputs = (ATTEMPTS, OPEN_ATTEMPTS, *_USED)
    broadcast = (ENDPOINTS,)
    _unsent: list[Batch]

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        table = batch.table
        if batch.record is CONNECTIONS:
            # Both taps' counts must meet, and NAT may change the server's address between them.
            return mix(hash_text(table["client_ip"]), integers(table, "client_port"))
        name = next((name for name in ("node", "tap") if has_column(table, name)), None)
        return hash_text(table[name]) if name else np.zeros(len(table), np.uint64)

    def feed(self, batch: Batch) -> None:
        if batch.record is ENDPOINTS:
            self._discovery.feed(batch.table)
            return
        if batch.record in FROM_COLLECTORS and len(batch.table):
            self._unsent.append(batch)
        super().feed(batch)

    def advance(self, watermark_ns: int) -> list[Batch]:
        unsent, self._unsent = self._unsent, []
        results = super().advance(watermark_ns)
        self._discovery.advance(watermark_ns)
        return unsent + results

    def save(self) -> State:
        state = {**super().save(), **self._attempts.save(), **self._discovery.save()}
        for record in {batch.record for batch in self._unsent}:
            state[f"unsent.{record.name}"] = pa.concat_tables(
                b.table for b in self._unsent if b.record is record
            )
        return dict(sorted(state.items())) | {"memory": saved.json_table(self._context.memory)}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._context.memory = saved.from_json_table(Memory, state["memory"])
        self._attempts.restore(state)
        self._discovery.restore(state)
        self._unsent = unsent_in(state)

    def _start(self) -> None:
        super()._start()
        self._attempts = Attempts(self.counters)
        self._discovery = Discovery(self.counters)
        self._unsent = []

    def _summarise(self, tables: dict[Record, pa.Table], step: int) -> list[Batch]:
        samples, labels, memory = read(tables, self._context), self._context.labels, self._context.memory
        results = _signal_windows(samples, labels)
        alarms = beats.listen(memory.beats, samples.compress(of_mode(samples, "told")), labels, step)
        ended, opened = (tables.get(record, record.empty()) for record in (ATTEMPTS, OPEN_ATTEMPTS))
        results += self._attempts.advance(ended, opened, step, memory, self._discovery)
        memory.trim(self.counters)
        if times := [integers(table, "time") for record, table in tables.items() if record in READERS]:
            ticks = time_of(np.unique(step_of(np.concatenate(times))))
            results.append(Batch(ALARMS, with_columns(_TICK.take(np.zeros(len(ticks), int)), time=ticks)))
        return [*results, Batch(ALARMS, ALARMS.from_rows(alarms))]


class RequestWindows(_Windows):
    """Of requests. It follows `sessions`, which gives them their workloads."""

    name = "request_windows"
    inputs = (REQUEST_TIMINGS,)

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        return hash_text(batch.table["client_id"])

    def _summarise(self, tables: dict[Record, pa.Table], step: int) -> list[Batch]:
        table = tables.get(REQUEST_TIMINGS, REQUEST_TIMINGS.empty())
        if not len(table := rows_where(table, ~equals(table, "kind", "probe"))):
            return []
        return [
            *_signal_windows(read({REQUEST_TIMINGS: table}, self._context), self._context.labels),
            Batch(REQUEST_WINDOWS, requests.sample(table)[0]),
            Batch(OBJECTIVE_WINDOWS, requests.objective_windows(table, self.site)),
        ]


def unsent_in(state: State) -> list[Batch]:
    return [Batch(r, r.conform(state[key])) for r in FROM_COLLECTORS if (key := f"unsent.{r.name}") in state]


def _signal_windows(samples: Samples, labels: Labels) -> list[Batch]:
    """Facts need no judging, and go straight on to the incidents."""
    facts, results = samples.compress(of_mode(samples, "fact")), []
    if len(judged := samples.compress(~of_mode(samples, "fact", "told"))):
        results.append(Batch(SIGNAL_WINDOWS, labels.table(SIGNAL_WINDOWS, judged)))
    if len(facts):
        results.append(Batch(ALARMS, labels.facts(facts)))
    return results
