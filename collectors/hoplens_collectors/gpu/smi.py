"""The output of `nvidia-smi --query-gpu=... --format=csv`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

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
_VALUE = re.compile(r"(.*?\d[.,]?)\s*(?:°\s*)?([A-Za-z%]*)")
_SWEEP_GAP_NS = 50 * MILLISECOND
"""The GPUs of one query are stamped up to some 25 ms apart."""


class _Line(NamedTuple):
    number: int
    stamp: str | None
    row: Row
    after_header: bool


def recognises(file: TextFile) -> bool:
    return Table.find(file, _is_header) is not None


def read(file: TextFile) -> Iterator[tuple[Record, Row]]:
    lines = list(_lines(file))
    times = Times(file, {line.stamp for line in lines if line.stamp})
    for line in lines:
        try:
            line.row["time"] = None if line.stamp is None else times.parse(line.stamp, rising=True)
        except ValueError as error:
            raise file.error(line.number, error) from None
    _name_gpus(file, lines)
    counts = Counter(line.row["uuid"] for line in lines)
    left = counts.copy()
    last: dict[str, Row] = {}
    repeats: Counter[str] = Counter()
    for _, stamp, row, _ in lines:
        uuid = row["uuid"]
        if stamp is None:
            row["time"] = file.assumed_time(counts[uuid] - left[uuid], counts[uuid])
            left[uuid] -= 1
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


def _lines(file: TextFile) -> Iterator[_Line]:
    table = Table.find(file, _is_header)
    known: list[str] = []
    places: dict[str, tuple[int, str]] = {}
    for number, header, cells in table.rows() if table else ():
        if after_header := header is not known:
            known = header
            places = {name: (at, unit) for at, (name, unit) in enumerate(map(_heading, header)) if name}
        given = {name: (cells[at], unit) for name, (at, unit) in places.items()}
        try:
            row = _row(given)
        except ValueError as error:
            raise file.error(number, error) from None
        yield _Line(number, given["timestamp"][0] if "timestamp" in given else None, row, after_header)


def _row(cells: Mapping[str, tuple[str, str]]) -> Row:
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


def _name_gpus(file: TextFile, lines: list[_Line]) -> None:
    """Give a name to the GPUs without a UUID. Without index or address they are counted within a query."""
    position = 0
    several_queries = sum(line.after_header for line in lines) > 1
    for at, line in enumerate(lines):
        row = line.row
        if not row["uuid"] and row.get("gpu_index") is not None:
            row["uuid"] = f"gpu{row['gpu_index']}"
        row["uuid"] = row["uuid"] or row["pci_address"]
        if row["uuid"]:
            continue
        if line.after_header:
            position = 0
        elif row["time"] is not None and lines[at - 1].row["time"] is not None:
            position = position + 1 if abs(row["time"] - lines[at - 1].row["time"]) < _SWEEP_GAP_NS else 0
        elif several_queries:
            position += 1
        else:
            raise file.error(
                line.number,
                "this row may be another GPU or a later sample: add timestamp,index to --query-gpu",
            )
        row["uuid"] = f"gpu{position}"
