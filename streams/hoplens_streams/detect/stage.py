"""Holds rows until their step is complete, and hands their readings to the detector."""

from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import TypeAdapter

from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.gpu import GPU_EVENTS
from hoplens_schemas.records.host import PCIE_LINKS
from hoplens_schemas.records.ports import SWITCH_SAMPLES
from hoplens_schemas.site import Site
from hoplens_streams.columns import integers, with_columns
from hoplens_streams.detect.detector import Detector, Knowledge
from hoplens_streams.detect.extract import EXTRACTORS
from hoplens_streams.detect.readings import Reading, Rows, by_tick
from hoplens_streams.detect.signals import TICK_NS
from hoplens_streams.stage import Stage, State

FORMAT = 1
"""Of the saved knowledge."""
_FROM_COLLECTORS = (GPU_EVENTS, PCIE_LINKS, SWITCH_SAMPLES)
"""No earlier stage takes these, so this one passes them on to the store."""
_LATEST_NS = END - 1000 * TICK_NS


@cache
def _codec() -> TypeAdapter[Knowledge]:
    return TypeAdapter(Knowledge)


class DetectStage(Stage):
    """One fault can show on any node and in any record, so all rows have one key.

    Only a step with rows is judged. The watermark alone moves nothing, so its pace does not show.
    """

    name = "detect"
    inputs = tuple(EXTRACTORS)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._detector = Detector(site, self.counters)
        self._judged_ns = BEGINNING
        self._waiting: dict[Record, list[pa.Table]] = {}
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
            table = with_columns(table, time=np.clip(time, self._judged_ns, _LATEST_NS))
        self._waiting.setdefault(batch.record, []).append(table)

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
            self._detector, self._judged_ns = Detector(self.site, self.counters), BEGINNING
        return results

    def save(self) -> State:
        known = pa.array([_codec().dump_json(self._detector.known)], pa.large_binary())
        state = {"known": pa.table({"format": [FORMAT], "judged_ns": [self._judged_ns], "json": known})}
        for name, held in (("waiting", self._waiting), ("unsent", self._unsent)):
            state |= {f"{name}.{record.name}": pa.concat_tables(tables) for record, tables in held.items()}
        return state

    def restore(self, state: State) -> None:
        (saved,) = state["known"].to_pylist()
        if saved["format"] != FORMAT:
            raise ValueError(f"detect's state has format {saved['format']}; this release reads {FORMAT}")
        self._detector = Detector(self.site, self.counters, _codec().validate_json(saved["json"]))
        self._judged_ns = saved["judged_ns"]
        self._waiting, self._unsent = (
            {r: [r.conform(state[key])] for r in self.inputs if (key := f"{name}.{r.name}") in state}
            for name in ("waiting", "unsent")
        )

    def _take(self, complete_ns: int) -> list[Reading]:
        readings: list[Reading] = []
        for record, tables in list(self._waiting.items()):
            table = pa.concat_tables(tables)
            ready = integers(table, "time") < complete_ns
            if ready.any():
                readings += EXTRACTORS[record](Rows(table.filter(ready).combine_chunks()), self.site)
            if ready.all():
                del self._waiting[record]
            else:
                self._waiting[record] = [table.filter(~ready)]
        return readings
