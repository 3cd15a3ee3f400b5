"""The output of `iostat -x`, in the layouts of sysstat 9 to 12."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from hoplens_collectors.sampling.rows import Row
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times, is_time
from hoplens_collectors.storage.block import SECTOR_BYTES, kind_of
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Record
from hoplens_schemas.records.host import HOST_SAMPLES, STORAGE_SAMPLES

_BANNER = re.compile(r"Linux \S+ \(([^)]{1,255})\)")
_NUMBER = re.compile(r"(-?\d+(?:[.,]\d+)?)([kMGTP%]?)|-?(?:nan|inf)|N/A")
_UNITS = {"sec/s": SECTOR_BYTES, "kB/s": 1 << 10, "MB/s": 1 << 20, "GB/s": 1 << 30}
_SUFFIXES = "kMGTP"
_DEVICE = "Device"
_CPU = "avg-cpu"

_Values = dict[str, float | None]


@dataclass
class _Report:
    number: int
    node: str | None
    stamp: str | None
    cpu: _Values = field(default_factory=dict)
    devices: dict[str, _Values] = field(default_factory=dict)
    headers: set[tuple[str, ...]] = field(default_factory=set)


def recognises(file: TextFile) -> bool:
    return any(_DEVICE in cells and {"r/s", "%util"} & set(cells) for cells in map(_words, file.head))


def read(file: TextFile) -> Iterator[tuple[Record, Row]]:
    reports = _reports(file)
    times = Times(file, (report.stamp or "" for report in reports), usually_month_first=True)
    before = None
    for index, report in enumerate(reports):
        try:
            stated = times.parse(report.stamp, rising=True) if report.stamp else None
        except ValueError as error:
            raise file.error(report.number, error) from None
        common: Row = {
            "time": stated or file.assumed_time(index, len(reports)),
            "node": report.node,
            "interval_s": (stated - before) / SECOND if stated and before and stated > before else None,
        }
        before = stated
        if (idle := report.cpu.get("%idle")) is not None:
            iowait, steal = report.cpu.get("%iowait"), report.cpu.get("%steal")
            shares = {
                "cpu_busy": max(100 - idle - (iowait or 0), 0),
                "cpu_iowait": iowait,
                "cpu_steal": steal,
            }
            yield HOST_SAMPLES, common | {name: v / 100 for name, v in shares.items() if v is not None}
        for device, values in report.devices.items():
            names = {"device": device, "protocol": "", "kind": kind_of(device, report.devices)}
            yield STORAGE_SAMPLES, common | names | _device(values)


def _words(line: str) -> list[str]:
    return [word.rstrip(":") for word in line.split()]


def _reports(file: TextFile) -> list[_Report]:
    """A report begins at its time, or where a header comes again. `-h` splits a table under several."""
    reports: list[_Report] = []
    node = None
    header: list[str] = []
    wrapped: list[str] = []
    for number, line in file.numbered():
        cells = _words(line)
        if banner := _BANNER.search(line):
            node, header = banner[1], []
        elif is_time(line):
            reports.append(_Report(number, node, line))
        elif cells[0] == _CPU or _DEVICE in cells:
            header = cells
            if not reports or tuple(header) in reports[-1].headers:
                reports.append(_Report(number, node, None))
            reports[-1].headers.add(tuple(header))
        elif header[:1] == [_CPU]:
            reports[-1].cpu = _values(file, number, header, ["", *cells])
            header = []
        elif header and len(cells) == 1:
            # Old versions put a long name on a line of its own.
            wrapped = cells
        elif header and (values := _values(file, number, header, cells := wrapped + cells)):
            reports[-1].devices.setdefault(cells[header.index(_DEVICE)], {}).update(values)
            wrapped = []
    return reports


def _values(file: TextFile, number: int, header: list[str], cells: list[str]) -> _Values:
    if len(cells) < len(header) and file.is_cut(number):
        file.leave_out(number)
        return {}
    if len(cells) != len(header):
        raise file.error(number, f"{len(cells)} values under a header of {len(header)}")
    values: _Values = {}
    for name, cell in zip(header, cells, strict=True):
        if name in (_DEVICE, _CPU):
            continue
        parts = _NUMBER.fullmatch(cell)
        if parts is None:
            raise file.error(number, f"{name}: expected a number, got {cell!r:.40}")
        value = float(parts[1].replace(",", ".")) if parts[1] and parts[1][0] != "-" else None
        if value is not None and name[1:] in _UNITS:
            suffix = parts[2].strip("%")
            value *= 1024 ** (_SUFFIXES.index(suffix) + 1) if suffix else _UNITS[name[1:]]
            name = f"{name[0]}bytes"
        values[name] = value
    return values


def _device(values: _Values) -> Row:
    busy = values.get("%util")
    row: Row = {
        "queue_depth": values.get("aqu-sz", values.get("avgqu-sz")),
        "utilization": None if busy is None else min(busy / 100, 1.0),
    }
    for name, letter, other in (("read", "r", "w"), ("write", "w", "r")):
        operations = values.get(f"{letter}/s")
        # Versions before 9.1 have one wait for both, which tells only while the other kind is idle.
        wait = values.get(f"{letter}_await", values.get("await") if values.get(f"{other}/s") == 0 else None)
        idle = operations == 0 and (not wait or f"{letter}_await" not in values)
        row[f"{name}_iops"] = operations
        row[f"{name}_bytes_per_s"] = values.get(f"{letter}bytes")
        row[f"{name}_latency_ms"] = None if idle else wait
    return row
