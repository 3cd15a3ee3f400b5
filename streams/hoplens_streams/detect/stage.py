"""Holds rows until their step is complete, and hands their readings to the detector."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.gpu import GPU_EVENTS
from hoplens_schemas.records.host import PCIE_LINKS
from hoplens_schemas.records.ports import SWITCH_SAMPLES
from hoplens_schemas.site import Site
from hoplens_streams.columns import integers, with_columns
from hoplens_streams.detect import saved
from hoplens_streams.detect.baseline import Baselines
from hoplens_streams.detect.detector import Detector, Knowledge
from hoplens_streams.detect.extract import EXTRACTORS
from hoplens_streams.detect.readings import Readings, by_tick
from hoplens_streams.detect.rows import Rows
from hoplens_streams.detect.signals import TICK_NS
from hoplens_streams.stage import Stage, State

_FROM_COLLECTORS = (GPU_EVENTS, PCIE_LINKS, SWITCH_SAMPLES)
"""No earlier stage takes these, so this one passes them on to the store."""
_LATEST_NS = END - 1000 * TICK_NS


class _Held(NamedTuple):
    table: pa.Table
    times: NDArray[np.int64]

    def where(self, chosen: NDArray[np.bool_]) -> "_Held":
        return self if chosen.all() else _Held(self.table.take(np.flatnonzero(chosen)), self.times[chosen])


class DetectStage(Stage):
    """One fault can show on any node and in any record, so all rows have one key.

    Only a step with rows is judged. The watermark alone moves nothing, so its pace does not show.
    """

    name = "detect"
    inputs = tuple(EXTRACTORS)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._detector = Detector(site, self.counters, Knowledge(), Baselines())
        self._judged_ns = BEGINNING
        self._waiting: dict[Record, list[_Held]] = {}
        self._unsent: dict[Record, list[pa.Table]] = {}

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        return np.zeros(len(batch.table), np.uint64)

    def feed(self, batch: Batch) -> None:
        table, time = batch.table, integers(batch.table, "time")
        if not len(table):
            return
        if batch.record in _FROM_COLLECTORS:
            self._unsent.setdefault(batch.record, []).append(table)
        if time.min() < self._judged_ns or time.max() > _LATEST_NS:
            # They are stored as they are, and judged with the next step.
            self.counters["judged_late"] += int((time < self._judged_ns).sum())
            time = np.clip(time, self._judged_ns, _LATEST_NS)
            table = with_columns(table, time=time)
        self._waiting.setdefault(batch.record, []).append(_Held(table, time))

    def advance(self, watermark_ns: int) -> list[Batch]:
        if (complete_ns := watermark_ns // TICK_NS * TICK_NS) > self._judged_ns:
            self._judged_ns = complete_ns
            for tick, readings in by_tick(self._take(complete_ns)):
                self._detector.step(tick, readings)
        if watermark_ns == END:
            self._detector.finish()
        unsent, self._unsent = self._unsent, {}
        results = [Batch(r, pa.concat_tables(unsent[r])) for r in _FROM_COLLECTORS if r in unsent]
        results += self._detector.take()
        if watermark_ns == END:
            self._detector = Detector(self.site, self.counters, Knowledge(), Baselines())
            self._judged_ns = BEGINNING
        return results

    def save(self) -> State:
        state = saved.pack(self._detector.known, self._detector.baselines, self._judged_ns)
        waiting = {record: [held.table for held in own] for record, own in self._waiting.items()}
        for name, held in (("waiting", waiting), ("unsent", self._unsent)):
            state |= {f"{name}.{record.name}": pa.concat_tables(tables) for record, tables in held.items()}
        return state

    def restore(self, state: State) -> None:
        known, baselines, self._judged_ns = saved.unpack(state)
        self._detector = Detector(self.site, self.counters, known, baselines)
        waiting, self._unsent = (
            {r: [r.conform(state[key])] for r in self.inputs if (key := f"{name}.{r.name}") in state}
            for name in ("waiting", "unsent")
        )
        self._waiting = {r: [_Held(t, integers(t, "time")) for t in tables] for r, tables in waiting.items()}

    def _take(self, complete_ns: int) -> list[Readings]:
        readings: list[Readings] = []
        for record, own in list(self._waiting.items()):
            parts = [(held, held.times < complete_ns) for held in own]
            if tables := [held.where(ready).table for held, ready in parts if ready.any()]:
                readings += EXTRACTORS[record](Rows(pa.concat_tables(tables)), self.site)
            self._waiting[record] = [held.where(~ready) for held, ready in parts if not ready.all()]
            if not self._waiting[record]:
                del self._waiting[record]
        return readings
