"""What the logs of nvidia-smi and dcgmi share: times, increases, XIDs and lost GPUs."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_collectors.gpu.facts import pci_address, throttling
from hoplens_collectors.gpu.xids import OFF_THE_BUS, RECOVERY_CHANGED, xid_event
from hoplens_collectors.sampling.columns import Floats, Integers, groups, matches, typed, untimed
from hoplens_collectors.sampling.log_table import Block
from hoplens_collectors.sampling.rows import Row
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Record
from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES

Found = Iterator[tuple[Record, pa.Table | Row]]

# Other causes, such as missing permissions, say nothing about the GPU.
_LOST = re.compile(
    r"Unable to determine the device handle for GPU ?(?:(?P<index>\d+): )?"
    r"(?:(?P<address>[\dA-F:.]{12,16}): )?(?:Unknown Error|GPU is lost)",
    re.IGNORECASE,
)
_IN_CELLS = {"GPU is lost": OFF_THE_BUS, "GPU requires reset": RECOVERY_CHANGED}


class Trail:
    """Remembers the ends of columns, so that the next block goes on from them."""

    def __init__(self) -> None:
        self._last: dict[str, Any] = {}
        self._repeats: dict[str, int] = {}

    def before(self, name: str, values: NDArray[Any], first: Any = -1) -> NDArray[Any]:
        earlier = np.concatenate([[self._last.get(name, first)], values[:-1]])
        self._last[name] = values[-1]
        return earlier

    def repeats(self, name: str, values: Integers) -> Integers:
        """For each value, how many equal ones come right before it."""
        at = np.arange(len(values))
        starts = np.where(values != self.before(name, values), at, -1 - self._repeats.get(name, 0))
        repeats = at - np.maximum.accumulate(starts)
        self._repeats[name] = repeats[-1]
        return repeats


class GpuLog:
    def __init__(self, file: TextFile, source: str) -> None:
        self.times = Times(file)
        self._source = source
        self._step_ns = round(file.settings.untimed_interval_s * SECOND)
        self._trails: dict[str, Trail] = defaultdict(Trail)
        self._sweep = 0
        self._uuids: dict[int | str | None, str] = {}
        """By index and by PCI address."""
        self._losses: list[tuple[int, int | None, str | None]] = []
        self._answering: dict[str, bool] = {}
        self._latest_ns = 0

    def takes(self, number: int, line: str) -> bool:
        """Notes a line that says that a GPU is lost."""
        if (parts := _LOST.search(line)) and (parts["index"] or parts["address"]):
            index = int(parts["index"][:4]) if parts["index"] else None
            self._losses.append((number, index, pci_address(parts["address"])))
            return True
        return False

    def rows(self, block: Block, stamps: Integers | None, columns: dict[str, Any]) -> Found:
        """`stamps` are the rows' own times. `columns` may also have `reasons`, `replays` and `xid`."""
        times = block.times(block.dates, self.times) if stamps is None else stamps
        columns = {"mig_instance": "", "source": self._source} | columns
        names = pc.binary_join_element_wise(columns["uuid"], columns["mig_instance"], "/")
        kept = np.flatnonzero(block.keep)
        codes = pc.dictionary_encode(names).indices.to_numpy()[kept]
        devices = [(self._trails[names[kept[at[0]]].as_py()], kept[at]) for at in groups(codes)]
        columns |= self._timed(times, block.pages if stamps is None else None, devices)
        if (replays := columns.get("replays")) is not None:
            columns["pcie_replays"] = np.full(len(times), np.nan)
            for trail, at in devices:
                columns["pcie_replays"][at] = replays[at] - trail.before("replays", replays[at], np.nan)
        if "reasons" in columns:
            columns |= _throttling(columns["reasons"])
        yield GPU_SAMPLES, typed(GPU_SAMPLES, columns, block.keep)
        yield from self._xids(block, columns, devices)
        yield from self._lost_among(block, columns, devices)

    def close(self) -> Found:
        for _, index, address in self._losses:
            yield from self._lost(self._uuid_of(index, address), self._latest_ns or untimed(0))

    def _timed(self, times: Integers, pages: Integers | None, devices: list[tuple[Trail, Integers]]) -> Row:
        sweeps, intervals = np.zeros(len(times), np.int64), np.full(len(times), np.nan)
        stated, times = times > 0, times.copy()
        for trail, at in devices:
            sweeps[at] = trail.repeats("all", np.zeros(len(at), np.int64))
            if pages is not None:
                # One `date` line may stand above many samples.
                times[at] += trail.repeats("page", pages[at]) * self._step_ns
            before = trail.before("time", times[at])
            intervals[at] = np.where(
                (before > 0) & (times[at] > before), (times[at] - before) / SECOND, np.nan
            )
            # Where the fractions of seconds were lost, several samples share a time. They keep their order.
            times[at] += trail.repeats("second", times[at]) * (times[at] % SECOND == 0)
        sweeps = np.maximum(np.maximum.accumulate(sweeps), self._sweep)
        self._sweep = sweeps[-1]
        return {
            "time": np.where(stated, times, untimed(sweeps)),
            "interval_s": np.where(stated, intervals, np.nan),
        }

    def _xids(self, block: Block, columns: Row, devices: list[tuple[Trail, Integers]]) -> Found:
        """A code stays until the next, so only a change is an event."""
        xids: Floats | None = columns.get("xid")
        if xids is None and matches(block.texts, "|".join(_IN_CELLS)).any():
            xids = np.select(
                [matches(block.texts, text) for text in _IN_CELLS], list(_IN_CELLS.values()), 0.0
            )
        for trail, rows in devices:
            codes = np.zeros(len(rows)) if xids is None else xids[rows]
            if len(rows := rows[codes >= 0]):
                codes = codes[codes >= 0]
                before = trail.before("xid", codes)
                for at in np.flatnonzero((codes > 0) & (codes != before)):
                    uuid, known = columns["uuid"][rows[at]].as_py(), bool(before[at] >= 0)
                    recovery = None if "xid" in columns else 1
                    event = xid_event(
                        uuid, int(codes[at]), self._source, onset_known=known, recovery=recovery
                    )
                    yield GPU_EVENTS, event | {"time": int(columns["time"][rows[at]])}

    def _lost_among(self, block: Block, columns: Row, devices: list[tuple[Trail, Integers]]) -> Found:
        """A lost GPU is one event until it answers again. It takes the time of the row above."""
        lines, times = {}, columns["time"]
        for _, at in devices:
            uuid = columns["uuid"][at[0]].as_py()
            lines[uuid] = block.numbers[at]
            if "gpu_index" in columns and columns["gpu_index"][at[0]] >= 0:
                self._uuids[columns["gpu_index"][at[0]]] = uuid
            if "pci_address" in columns and (address := columns["pci_address"][at[0]].as_py()):
                self._uuids[address] = uuid
        numbers, times = block.numbers[block.keep], times[block.keep]
        for number, index, address in self._losses:
            uuid, above = self._uuid_of(index, address), np.searchsorted(numbers, number)
            if uuid in lines and (answered := np.searchsorted(lines[uuid], number)):
                self._answering[uuid], lines[uuid] = True, lines[uuid][answered:]
            time_ns = times[above - 1] if above else self._latest_ns or next(iter(times), untimed(0))
            yield from self._lost(uuid, time_ns)
        self._losses.clear()
        self._answering |= {uuid: True for uuid, later in lines.items() if len(later)}
        self._latest_ns = times[-1] if len(times) else self._latest_ns

    def _uuid_of(self, index: int | None, address: str | None) -> str:
        return self._uuids.get(address) or self._uuids.get(index) or address or f"gpu{index}"

    def _lost(self, uuid: str, time_ns: int) -> Found:
        if self._answering.get(uuid, True):
            event = xid_event(uuid, OFF_THE_BUS, self._source, onset_known=uuid in self._answering)
            yield GPU_EVENTS, event | {"time": int(time_ns)}
        self._answering[uuid] = False


def by_index(indexes: NDArray[Any]) -> pa.Array:
    """The names of GPUs whose UUID is not given."""
    digits = pa.array(indexes, from_pandas=True).cast(pa.int64(), safe=False).cast(pa.string())
    return pc.binary_join_element_wise("gpu", digits, "")


def _throttling(masks: Floats) -> Row:
    distinct, places = np.unique(np.where(masks < 2**53, masks, -1), return_inverse=True)
    rows = [throttling(int(mask) if mask >= 0 else None) for mask in distinct]
    return {
        "throttled": pa.array([row.get("throttled") for row in rows], pa.bool_()).take(places),
        "throttle_reasons": pa.array(
            [row.get("throttle_reasons", []) for row in rows], pa.list_(pa.string())
        ).take(places),
    }


def dmon_numbers(block: Block, at: int) -> Floats:
    """A column of either tool's `dmon`."""

    def parse(cell: str) -> float | None:
        if not re.fullmatch(r"N/A|-|<<<.*|\d+([.,]\d+)?", cell, re.ASCII):
            raise ValueError(f"{block.header[at]}: expected a number or N/A, got {cell!r:.40}")
        return float(cell.replace(",", ".")) if cell[0].isdigit() else None

    return block.floats(block.column(at), parse, r"\d{1,20}(\.\d+)?")
