"""The output of `nvidia-smi --query-gpu=... --format=csv`."""

import copy
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache

from hoplens_collectors.gpu.facts import MIB, REASON_BITS, pci_address, throttling
from hoplens_collectors.sampling.rows import Row, share, whole
from hoplens_collectors.sampling.tables import Table, parse_number
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times
from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.record import Record
from hoplens_schemas.records.gpu import GPU_SAMPLES

_PERCENT = {"": 0.01, "%": 0.01}
_BYTES = {"": MIB, "mib": MIB, "gib": 1 << 30}
_WATTS = {"": 1.0, "w": 1.0}
_MHZ = {"": 1.0, "mhz": 1.0}
_CELSIUS = {"": 1.0, "c": 1.0}
_COUNT = {"": 1.0}
# Each column with its units and nvidia-smi's names for it, the best first.
_NUMBERS: Mapping[str, tuple[Mapping[str, float], tuple[str, ...]]] = {
    "gpu_index": (_COUNT, ("index",)),
    "utilization": (_PERCENT, ("utilization.gpu",)),
    "memory_busy": (_PERCENT, ("utilization.memory",)),
    "memory_used_bytes": (_BYTES, ("memory.used",)),
    "memory_total_bytes": (_BYTES, ("memory.total",)),
    "power_watts": (_WATTS, ("power.draw", "power.draw.average", "power.draw.instant")),
    "power_limit_watts": (_WATTS, ("enforced.power.limit", "power.limit")),
    "temperature_c": (_CELSIUS, ("temperature.gpu",)),
    "memory_temperature_c": (_CELSIUS, ("temperature.memory",)),
    "sm_clock_mhz": (_MHZ, ("clocks.current.sm", "clocks.sm")),
    "memory_clock_mhz": (_MHZ, ("clocks.current.memory", "clocks.mem")),
    "pcie_generation": (_COUNT, ("pcie.link.gen.current", "pcie.link.gen.gpucurrent")),
    "pcie_max_generation": (_COUNT, ("pcie.link.gen.max",)),
    "pcie_width": (_COUNT, ("pcie.link.width.current",)),
    "pcie_max_width": (_COUNT, ("pcie.link.width.max",)),
    "ecc_corrected_total": (_COUNT, ("ecc.errors.corrected.volatile.total",)),
    "ecc_uncorrected_total": (_COUNT, ("ecc.errors.uncorrected.volatile.total",)),
}
_MASK = "clocks_event_reasons.active"
_FLAGS = {
    f"clocks_event_reasons.{name}": REASON_BITS[reason]
    for name, reason in {
        "gpu_idle": "idle",
        "applications_clocks_setting": "application_clocks",
        "sw_power_cap": "power_cap",
        "hw_slowdown": "hardware_slowdown",
        "sync_boost": "sync_boost",
        "sw_thermal_slowdown": "software_thermal",
        "hw_thermal_slowdown": "hardware_thermal",
        "hw_power_brake_slowdown": "power_brake",
    }.items()
}
_MEASURES = {_MASK, *_FLAGS, *(name for _, names in _NUMBERS.values() for name in names)} - {"index"}
_ALIASES = {"gpu_uuid": "uuid", "gpu_name": "name", "gpu_bus_id": "pci.bus_id"}
_UNKNOWN = re.compile(r"|\[.*\]|#?N/?A|NaN|null|none|-+|Not Supported|Unknown Error|ERR!", re.IGNORECASE)
_VALUE = re.compile(r"(.*?\d[.,]?)\s*+(?:°\s*+)?([A-Za-z%]*)")
_SWEEP_GAP_NS = 50 * MILLISECOND
"""The GPUs of one query are stamped up to some 25 ms apart."""

_Cells = Mapping[str, tuple[str, str]]
"""The text and the unit under each heading."""


def recognises(file: TextFile) -> bool:
    return Table.find(file, _is_header) is not None


def read(file: TextFile) -> Iterator[tuple[Record, Row]]:
    """Goes over the file more than once, so as to hold no rows."""
    times = Times(file, (cells["timestamp"][0] for _, cells, _ in _cells(file) if "timestamp" in cells))
    counts: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    last: dict[str, Row] = {}
    repeats: Counter[str] = Counter()
    for row in _rows(file, times):
        uuid = row["uuid"]
        if row["time"] is None:
            counts = counts or Counter(other["uuid"] for other in _rows(file, copy.copy(times)))
            row["time"] = file.assumed_time(seen[uuid], counts[uuid])
            seen[uuid] += 1
        # Where the fractions of seconds were lost, several samples share a time. They keep their order.
        if row != last.get(uuid):
            repeats[uuid] = repeats[uuid] + 1 if row["time"] == last.get(uuid, {}).get("time") else 0
            last[uuid] = row
            yield GPU_SAMPLES, row | {"time": row["time"] + repeats[uuid]}


def _heading(cell: str) -> tuple[str, str]:
    name, _, unit = cell.lower().replace("(", "[").partition("[")
    name = name.strip().replace("clocks_throttle_reasons", "clocks_event_reasons")
    return _ALIASES.get(name, name), unit.strip("]) ")


def _is_header(cells: list[str]) -> bool:
    return any(_heading(cell)[0] in _MEASURES for cell in cells)


def _cells(file: TextFile) -> Iterator[tuple[int, _Cells, bool]]:
    """Each line's number and cells, and whether it follows a header."""
    table = Table.find(file, _is_header)
    known: list[str] = []
    places: dict[str, tuple[int, str]] = {}
    for number, header, cells in table.rows() if table else ():
        if after_header := header is not known:
            known = header
            places = {name: (at, unit) for at, (name, unit) in enumerate(map(_heading, header)) if name}
        yield number, {name: (cells[at], unit) for name, (at, unit) in places.items()}, after_header


def _rows(file: TextFile, times: Times) -> Iterator[Row]:
    """A GPU without UUID, index or address is named by its position within a query."""
    several_queries = cache(lambda: sum(after_header for _, _, after_header in _cells(file)) > 1)
    position, before_ns = 0, None
    for number, cells, after_header in _cells(file):
        try:
            row = _row(cells)
            time_ns = times.parse(cells["timestamp"][0], rising=True) if "timestamp" in cells else None
        except ValueError as error:
            raise file.error(number, error) from None
        index = row.get("gpu_index")
        name = row["uuid"] or (row["pci_address"] if index is None else f"gpu{index}")
        if name:
            pass
        elif after_header:
            position = 0
        elif time_ns is not None and before_ns is not None:
            position = position + 1 if abs(time_ns - before_ns) < _SWEEP_GAP_NS else 0
        elif several_queries():
            position += 1
        else:
            raise file.error(
                number, "this row may be another GPU or a later sample: add timestamp,index to --query-gpu"
            )
        before_ns = time_ns
        yield row | {"uuid": name or f"gpu{position}", "time": time_ns}


def _row(cells: _Cells) -> Row:
    def text(name: str) -> str | None:
        return cells[name][0] if name in cells and not _UNKNOWN.fullmatch(cells[name][0]) else None

    row: Row = {
        "uuid": text("uuid"),
        "mig_instance": "",
        "model": text("name"),
        "pci_address": pci_address(text("pci.bus_id")),
        "source": "nvidia-smi",
    }
    for column, (units, names) in _NUMBERS.items():
        if name := next(filter(text, names), None):
            value = _number(name, *cells[name], units)
            row[column] = share(value) if units is _PERCENT else value
            if units is _BYTES or units is _COUNT:
                row[column] = whole(value)
    mask = text(_MASK) or ""
    if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", mask):
        row |= throttling(int(mask, 16))
    elif flags := {bit: state.lower() for name, bit in _FLAGS.items() if (state := text(name))}:
        row |= throttling(sum(bit for bit, state in flags.items() if state == "active"))
    return row


def _number(name: str, cell: str, heading_unit: str, units: Mapping[str, float]) -> float:
    parts = _VALUE.fullmatch(cell)
    unit = (parts[2].lower() if parts else "") or heading_unit
    try:
        if unit not in units:
            raise ValueError(f"the unit of {cell!r:.40} is not one that nvidia-smi uses")
        is_whole = units is not _WATTS and units is not _PERCENT and unit != "gib"
        return parse_number(parts[1] if parts else cell, is_whole=is_whole) * units[unit]
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
