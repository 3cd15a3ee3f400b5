"""The output of `iostat -x`, in the layouts of sysstat 9 to 12."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_collectors.sampling.columns import Flags, Floats, Integers, Lines, typed, untimed
from hoplens_collectors.sampling.log_table import Block, Header, Layout, read_blocks
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times
from hoplens_collectors.storage.block import SECTOR_BYTES, kind_of
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Record
from hoplens_schemas.records.host import HOST_SAMPLES, STORAGE_SAMPLES

_BANNER = re.compile(r"Linux \S+ \(([^)]{1,255})\)")
_NUMBER = r"(?:-?\d+(?:[.,]\d+)?[kMGTP%]?|-?nan|-?inf|N/A)"
_UNITS = {"sec/s": SECTOR_BYTES, "kB/s": 1 << 10, "MB/s": 1 << 20, "GB/s": 1 << 30}
_SUFFIXES = "kMGTP"
_DEVICE = "Device"
_CPU = "avg-cpu"


class _Iostat(Layout):
    row = rf"^(\S+(\s+{_NUMBER})+|({_NUMBER}\s+)+\S+)\s*$"

    def __init__(self) -> None:
        self._banners = [0]
        self._nodes = [""]
        self._since_boot = [False]
        self._first_pages: dict[int, int] = {}
        self._wrapped: dict[int, str] = {}

    def header(self, line: str) -> Header | None:
        words = _words(line)
        return words[1:] if words[:1] == (_CPU,) else words if _DEVICE in words else None

    def takes(self, number: int, line: str) -> bool:
        # With -y, a second blank line stands for the report that is left out.
        self._since_boot[-1] |= number == self._banners[-1] + 2 > 2
        if banner := line.startswith("Linux") and _BANNER.match(line):
            self._banners.append(number)
            self._nodes.append(banner[1])
            self._since_boot.append(False)
        elif re.fullmatch(r"[a-z][\w./-]*", line):
            # Old versions put a long name on a line of its own.
            self._wrapped[number + 1] = line
        else:
            return False
        return True

    def cells(self, rows: Lines, header: Header) -> pa.ListArray:
        texts = rows.texts
        if self._wrapped and header[0] == _DEVICE:
            texts = pa.array([f"{self._wrapped.pop(number, '')} {line}" for number, line in rows.items()])
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts))

    def runs(self, block: Block) -> tuple[pa.Array, Flags]:
        """Each row's node, and whether it holds averages since boot."""
        runs = np.searchsorted(self._banners, block.numbers) - 1
        since_boot = np.zeros(len(runs), bool)
        for run, first in zip(*np.unique(runs, return_index=True), strict=True):
            page = self._first_pages.setdefault(run, block.pages[first])
            since_boot |= (runs == run) & (block.pages == page) & self._since_boot[run]
        return pa.array(self._nodes).take(runs), since_boot


class _Clock:
    """The times of the rows under one header."""

    def __init__(self, file: TextFile) -> None:
        self._times = Times(file, by_locale=True)
        self._recent: Integers = np.zeros(1, np.int64)

    def columns(self, block: Block) -> dict[str, Any]:
        times = block.times(block.dates, self._times)
        known = np.union1d(self._recent, times)
        before = known[np.maximum(np.searchsorted(known, times) - 1, 0)]
        self._recent = known[-2:]
        return {
            "time": np.where(times > 0, times, untimed(block.pages)),
            "interval_s": np.where((before > 0) & (times > before), (times - before) / SECOND, np.nan),
        }


def recognises(file: TextFile) -> bool:
    return any(_DEVICE in words and {"r/s", "%util"} & set(words) for words in map(_words, file.head))


def read(file: TextFile) -> Iterator[tuple[Record, pa.Table]]:
    """Averages since boot are kept only if the file has nothing else. `-h` gives a row in several parts."""
    layout = _Iostat()
    clocks: dict[Header, _Clock] = defaultdict(lambda: _Clock(file))
    boot_rows, has_others = [], False
    for block in read_blocks(file, layout):
        values = dict(_values(block, at) for at, name in enumerate(block.header) if name != _DEVICE)
        if _DEVICE in block.header:
            record, columns = STORAGE_SAMPLES, _devices(block, values)
        elif "%idle" in values:
            record, columns = HOST_SAMPLES, _cpu(values)
        else:
            continue
        columns["node"], since_boot = layout.runs(block)
        columns |= clocks[block.header].columns(block)
        has_others |= not since_boot.all()
        if since_boot.any() and not has_others:
            boot_rows.append((record, typed(record, columns, block.keep)))
        yield record, typed(record, columns, block.keep & ~since_boot)
    yield from () if has_others else boot_rows


def _words(line: str) -> Header:
    return tuple(word.rstrip(":") for word in line.split())


def _values(block: Block, at: int) -> tuple[str, Floats]:
    name = block.header[at]
    unit = _UNITS.get(name[1:])

    def parse(cell: str) -> float | None:
        if not re.fullmatch(_NUMBER, cell, re.ASCII):
            raise ValueError(f"{name}: expected a number, got {cell!r:.40}")
        if not cell[0].isdigit():
            return None
        value = float(cell.rstrip(_SUFFIXES + "%").replace(",", "."))
        return value * (
            1024 ** (_SUFFIXES.index(cell[-1]) + 1) if unit and cell[-1] in _SUFFIXES else unit or 1
        )

    values = block.floats(block.column(at), parse, r"\d{1,20}(\.\d+)?", unit or 1)
    return f"{name[0]}bytes" if unit else name, values


def _cpu(values: dict[str, Floats]) -> dict[str, Any]:
    busy = np.maximum(100 - values["%idle"] - np.nan_to_num(values.get("%iowait", 0)), 0)
    shares = {"cpu_busy": busy, "cpu_iowait": values.get("%iowait"), "cpu_steal": values.get("%steal")}
    return {name: percent / 100 for name, percent in shares.items() if percent is not None}


def _devices(block: Block, values: dict[str, Floats]) -> dict[str, Any]:
    devices = pc.dictionary_encode(block.column(block.header.index(_DEVICE)))
    names, unknown = devices.dictionary.to_pylist(), np.full(len(devices), np.nan)
    columns = {
        "device": devices.dictionary_decode(),
        "protocol": "",
        "kind": pa.array([kind_of(name, names) for name in names]).take(devices.indices),
        "queue_depth": values.get("aqu-sz", values.get("avgqu-sz")),
        "utilization": np.minimum(values.get("%util", unknown) / 100, 1),
    }
    for name, letter, other in (("read", "r", "w"), ("write", "w", "r")):
        operations, wait = values.get(f"{letter}/s", unknown), values.get(f"{letter}_await")
        idle = (operations == 0) & (wait is None or wait == 0)
        if wait is None:
            # Versions before 9.1 have one wait for both, which tells only while the other kind is idle.
            wait = np.where(values.get(f"{other}/s", unknown) == 0, values.get("await", unknown), np.nan)
        columns[f"{name}_iops"] = operations
        columns[f"{name}_bytes_per_s"] = values.get(f"{letter}bytes")
        columns[f"{name}_latency_ms"] = np.where(idle, np.nan, wait)
    return columns
