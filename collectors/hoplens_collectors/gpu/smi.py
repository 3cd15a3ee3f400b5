"""The output of `nvidia-smi --query-gpu=... --format=csv`."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_collectors.gpu.facts import MIB, REASON_BITS, pci_address
from hoplens_collectors.gpu.log import Found, GpuLog, Trail, by_index
from hoplens_collectors.sampling.columns import Floats, Integers, Lines, matches
from hoplens_collectors.sampling.log_table import Block, Header, Layout, read_blocks
from hoplens_collectors.sampling.tables import Table, parse_number
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_schemas.clock import MILLISECOND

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
_UNKNOWN = re.compile(
    r"|\[.*\]|#?N/?A|NaN|null|none|-+|Not Supported|Unknown Error|GPU is lost|ERR!", re.IGNORECASE
)
_VALUE = re.compile(r"(.*?\d[.,]?)\s*+(?:°\s*+)?([A-Za-z%]*)")
_SWEEP_GAP_NS = 50 * MILLISECOND
"""The GPUs of one query are stamped up to some 25 ms apart."""
_PLAIN_UNITS = {"%": " %", "mib": " MiB", "w": " W", "mhz": " MHz"}


class _Csv(Layout):
    def __init__(self, table: Table, log: GpuLog) -> None:
        self._table = table
        self._log = log
        # Some cell starts with a digit. Unless the table has one column, there is also a delimiter.
        mark = table.delimiter.replace("|", r"\|")
        single = len(table.split(table.file.head[table.start])) == 1
        self.row = r'^"?\d{1,8}\b' if single else rf'^"?\d.*{mark}|^([^#].*)?{mark}[ "]*\d'

    def header(self, line: str) -> Header | None:
        cells = self._table.split(line)
        return tuple(cells) if _is_header(cells) else None

    def takes(self, number: int, line: str) -> bool:
        return self._log.takes(number, line)

    def cells(self, rows: Lines, header: Header) -> pa.ListArray:
        cells = pc.split_pattern(rows.texts, self._table.delimiter)
        odd = (pc.list_value_length(cells).to_numpy() != len(header)) | matches(rows.texts, '"')
        if not odd.any():
            return cells
        fitted = [self._table.fit(number, line, header) for number, line in rows.where(odd).items()]
        rows.keep[odd] = list(map(bool, fitted))
        places = np.where(odd, len(odd) + np.cumsum(odd) - 1, np.arange(len(odd)))
        return pa.concat_arrays([cells, pa.array(fitted, cells.type)]).take(places)


def recognises(file: TextFile) -> bool:
    return Table.find(file, _is_header) is not None


def read(file: TextFile) -> Found:
    table, log, positions = Table.find(file, _is_header), GpuLog(file, "nvidia-smi"), _Positions()
    for block in read_blocks(file, _Csv(table, log)) if table else ():
        places = {name: (at, unit) for at, (name, unit) in enumerate(map(_heading, block.header))}
        columns = _numbers(block, places) | _identity(block, places)
        stamps = (
            block.times(block.column(places["timestamp"][0]), log.times) if "timestamp" in places else None
        )
        if columns["uuid"].null_count:
            columns["uuid"] = pc.coalesce(columns["uuid"], by_index(positions.of(block, stamps)))
        yield from log.rows(block, stamps, columns)
    yield from log.close()
    if positions.in_doubt:
        cause = "this row may be another GPU or a later sample: add timestamp,index to --query-gpu"
        raise file.error(positions.in_doubt, cause)


def _heading(cell: str) -> tuple[str, str]:
    name, _, unit = cell.lower().replace("(", "[").partition("[")
    name = name.strip().replace("clocks_throttle_reasons", "clocks_event_reasons")
    return _ALIASES.get(name, name), unit.strip("]) ")


def _is_header(cells: list[str]) -> bool:
    return any(_heading(cell)[0] in _MEASURES for cell in cells)


class _Positions:
    """Names a GPU without UUID, index or address by its position within a query."""

    def __init__(self) -> None:
        self.in_doubt = 0
        """The line of the second row, as long as nothing has told one query from the next."""
        self._trail = Trail()
        self._queries = 0

    def of(self, block: Block, stamps: Integers | None) -> Integers:
        starts = block.pages != self._trail.before("page", block.pages)
        if stamps is not None:
            starts |= np.abs(stamps - self._trail.before("time", stamps)) >= _SWEEP_GAP_NS
        queries = self._queries + np.cumsum(starts)
        self._queries = queries[-1]
        positions = self._trail.repeats("query", queries)
        second = int(block.numbers[positions == 1].max(initial=0))
        self.in_doubt = (self.in_doubt or second) if stamps is None and self._queries == 1 else 0
        return positions


def _identity(block: Block, places: Mapping[str, tuple[int, str]]) -> dict[str, pa.Array]:
    def texts(name: str, parse: Any = str) -> pa.Array:
        if name not in places:
            return pa.nulls(len(block.numbers), pa.string())
        coded = pc.dictionary_encode(block.column(places[name][0]))
        known = [None if _UNKNOWN.fullmatch(text) else parse(text) for text in coded.dictionary.to_pylist()]
        return pa.array(known, pa.string()).take(coded.indices)

    address, uuids = texts("pci.bus_id", pci_address), texts("uuid")
    if uuids.null_count and "index" in places:
        uuids = pc.coalesce(uuids, by_index(_column(block, "index", *places["index"], _COUNT)))
    return {"uuid": pc.coalesce(uuids, address), "model": texts("name"), "pci_address": address}


def _numbers(block: Block, places: Mapping[str, tuple[int, str]]) -> dict[str, Any]:
    columns: dict[str, Floats] = {}
    for column, (units, names) in _NUMBERS.items():
        for name in filter(places.__contains__, names):
            values = _column(block, name, *places[name], units)
            columns[column] = _first_known(columns.get(column, values), values)
    masks = np.full(len(block.numbers), np.nan)
    for name in _FLAGS.keys() & places.keys():
        bits = _FLAGS[name] * block.parsed(block.column(places[name][0]), _flag, float)
        masks = _first_known(np.nan_to_num(masks) + bits, masks)
    if _MASK in places:
        masks = _first_known(block.parsed(block.column(places[_MASK][0]), _mask, float), masks)
    return columns if np.isnan(masks).all() else columns | {"reasons": masks}


def _first_known(values: Floats, others: Floats) -> Floats:
    return np.where(np.isnan(values), others, values)


def _flag(cell: str) -> float | None:
    return None if _UNKNOWN.fullmatch(cell) else cell.lower() == "active"


def _mask(cell: str) -> float | None:
    return int(cell, 16) if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", cell) else None


def _column(block: Block, name: str, at: int, unit: str, units: Mapping[str, float]) -> Floats:
    # Three decimals may be a spreadsheet's thousands.
    plain = rf"\d{{1,15}}(\.\d\d?)?({_PLAIN_UNITS.get(unit, '')})?" if unit in units else r"\b\B"
    return block.floats(block.column(at), partial(_number, name, unit, units), plain, units.get(unit, 1))


def _number(name: str, heading_unit: str, units: Mapping[str, float], cell: str) -> float | None:
    if _UNKNOWN.fullmatch(cell):
        return None
    parts = _VALUE.fullmatch(cell)
    unit = (parts[2].lower() if parts else "") or heading_unit
    try:
        if unit not in units:
            raise ValueError(f"the unit of {cell!r:.40} is not one that nvidia-smi uses")
        is_whole = units is not _WATTS and units is not _PERCENT and unit != "gib"
        return parse_number(parts[1] if parts else cell, is_whole=is_whole) * units[unit]
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
