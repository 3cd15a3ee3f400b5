"""The output of `nvidia-smi dmon`."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow.compute as pc

from hoplens_collectors.gpu.facts import MIB, REASON_BITS
from hoplens_collectors.gpu.log import Found, GpuLog, Trail, by_index, dmon_numbers
from hoplens_collectors.sampling.columns import Integers
from hoplens_collectors.sampling.log_table import Block, Header, Layout, read_blocks
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_schemas.clock import SECOND

_COLUMNS = {
    "gpu": ("gpu_index", 1),
    "pwr": ("power_watts", 1),
    "temp": ("temperature_c", 1),
    "gtemp": ("temperature_c", 1),
    "mtemp": ("memory_temperature_c", 1),
    # Despite its name, this is the time in which any kernel ran.
    "sm": ("utilization", 0.01),
    "mem": ("memory_busy", 0.01),
    "mclk": ("memory_clock_mhz", 1),
    "pclk": ("sm_clock_mhz", 1),
    "pviol": ("power_cap", 1),
    "tviol": ("software_thermal", 1),
    "fb": ("memory_used_bytes", MIB),
    "sbecc": ("ecc_corrected_total", 1),
    "dbecc": ("ecc_uncorrected_total", 1),
    "pci": ("replays", 1),
    "rxpci": ("pcie_rx_bytes_per_s", MIB),
    "txpci": ("pcie_tx_bytes_per_s", MIB),
}
_HEADER = re.compile(r"#\s*((?:Date\s+)?(?:Time\s+)?gpu\s.*)")
_DAY_NS = 86_400 * SECOND


class _Dmon(Layout):
    row = r"^(\d{8}\s+)?(\d\d:\d\d:\d\d\s+)?\d{1,4}\s+[-\d]"

    def __init__(self, log: GpuLog) -> None:
        self._log = log

    def takes(self, number: int, line: str) -> bool:
        return self._log.takes(number, line)

    def header(self, line: str) -> Header | None:
        return _header(line)


def recognises(file: TextFile) -> bool:
    return any(map(_header, file.head))


def read(file: TextFile) -> Found:
    log = GpuLog(file, "nvidia-smi")
    days = _Days(file, log)
    for block in read_blocks(file, _Dmon(log)):
        columns: dict[str, Any] = {
            _COLUMNS[name][0]: dmon_numbers(block, at) * _COLUMNS[name][1]
            for at, name in enumerate(block.header)
            if name in _COLUMNS
        }
        if reasons := [name for name in REASON_BITS if name in columns]:
            known = np.any([columns[name] >= 0 for name in reasons], axis=0)
            columns["reasons"] = np.where(
                known, sum((columns[n] > 0) * REASON_BITS[n] for n in reasons), np.nan
            )
        stamps = None
        if block.header[:2] == ("Date", "Time"):
            stamps = block.times(
                pc.binary_join_element_wise(block.column(0), block.column(1), " "), log.times
            )
        elif block.header[0] == "Time":
            stamps = days.times(block)
        yield from log.rows(block, stamps, columns | {"uuid": by_index(columns["gpu_index"])})
    yield from log.close()


def _header(line: str) -> Header | None:
    """`nvidia-smi pmon` has a like one, with a row for each process."""
    names = tuple(parts[1].split()) if (parts := _HEADER.fullmatch(line.strip())) else ()
    return names if "pid" not in names and len(_COLUMNS.keys() & names) > 1 else None


class _Days:
    """Gives `-o T`'s times of day their dates: the last sample is the nearest to the file's time."""

    def __init__(self, file: TextFile, log: GpuLog) -> None:
        self._times = log.times
        self._trail = Trail()
        self._midnights = 0
        self._first_day = ""
        self._file = file

    def times(self, block: Block) -> Integers:
        self._first_day = self._first_day or self._find_first_day()
        times = block.times(pc.binary_join_element_wise(self._first_day, block.column(0), " "), self._times)
        midnights = self._midnights + np.cumsum(times < self._trail.before("time", times) - _DAY_NS // 2)
        self._midnights = midnights[-1]
        return np.where(times > 0, times + midnights * _DAY_NS, 0)

    def _find_first_day(self) -> str:
        midnights = last = 0
        for hour in self._hours():
            midnights, last = midnights + (hour < last - 12), hour
        written = self._times.written()
        return f"{written + timedelta(days=round((written.hour - last) / 24) - midnights):%Y/%m/%d}"

    def _hours(self) -> Iterator[int]:
        for _, text in self._file.pieces():
            yield from map(int, re.findall(r"(?m)^ *(\d\d):\d\d:\d\d ", text))
