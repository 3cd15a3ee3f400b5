"""The output of `dcgmi dmon`."""

import re
from collections.abc import Iterator

from hoplens_collectors.gpu.dcgm import Dcgm
from hoplens_collectors.sampling.prometheus import Scrape
from hoplens_collectors.sampling.rows import Row
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times, is_time
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Record

# The short names in dcgm_fields.cpp.
_FIELDS = {
    "GPUTL": "DEV_GPU_UTIL",
    "MCUTL": "DEV_MEM_COPY_UTIL",
    "GRACT": "PROF_GR_ENGINE_ACTIVE",
    "SMACT": "PROF_SM_ACTIVE",
    "SMOCC": "PROF_SM_OCCUPANCY",
    "TENSO": "PROF_PIPE_TENSOR_ACTIVE",
    "DRAMA": "PROF_DRAM_ACTIVE",
    "PCITX": "PROF_PCIE_TX_BYTES",
    "PCIRX": "PROF_PCIE_RX_BYTES",
    "NVLTX": "PROF_NVLINK_TX_BYTES",
    "NVLRX": "PROF_NVLINK_RX_BYTES",
    "FBTTL": "DEV_FB_TOTAL",
    "FBFRE": "DEV_FB_FREE",
    "FBUSD": "DEV_FB_USED",
    "POWER": "DEV_POWER_USAGE",
    "PMLMT": "DEV_POWER_MGMT_LIMIT",
    "EPLMT": "DEV_ENFORCED_POWER_LIMIT",
    "TMPTR": "DEV_GPU_TEMP",
    "MMTMP": "DEV_MEMORY_TEMP",
    "SMCLK": "DEV_SM_CLOCK",
    "MMCLK": "DEV_MEM_CLOCK",
    "DVCCTR": "DEV_CLOCK_THROTTLE_REASONS",
    "RPCTR": "DEV_PCIE_REPLAY_COUNTER",
    "ESVTL": "DEV_ECC_SBE_VOL_TOTAL",
    "EDVTL": "DEV_ECC_DBE_VOL_TOTAL",
    "XIDER": "DEV_XID_ERRORS",
}
_HEADER = re.compile(r"#\s*(Entity|GPU)\s+(\S.*)")
# `ts` or a shell loop may have put a time in front. DCGM 1 prints a bare index.
_ROW = re.compile(
    r"(?:(?P<time>.{0,80}?)\s*+\b(?P<entity>GPU(?:-C?I)?)\s+|\s*)(?P<id>\d{1,4})\s+(?P<values>\S.*)"
)


def recognises(file: TextFile) -> bool:
    return any(map(_names, file.head))


def read(file: TextFile) -> Iterator[tuple[Record, Row]]:
    sweeps = _sweeps(file)
    times = Times(file, (text for _, text, _ in sweeps))
    dcgm = Dcgm("dmon")
    time_ns = 0
    for index, (number, text, scrape) in enumerate(sweeps):
        try:
            stated = times.parse(text, rising=True) if text else None
        except ValueError as error:
            raise file.error(number, error) from None
        time_ns = max(stated or file.assumed_time(index, len(sweeps)), time_ns + 1)
        scrape.clock = time_ns / SECOND if stated else None
        for record, row in dcgm.rows(scrape):
            yield record, row | {"time": time_ns}


def _names(line: str) -> list[str]:
    """The fields of a header line."""
    header = _HEADER.search(line)
    names = header[2].split() if header else []
    return names if header and (header[1] == "Entity" or _FIELDS.keys() & names) else []


def _sweeps(file: TextFile) -> list[tuple[int, str, Scrape]]:
    """Each pass over the GPUs, with its first line and any time. One ends where a GPU comes again."""
    sweeps: list[tuple[int, str, Scrape]] = []
    names: list[str] = []
    seen: set[tuple[str, str]] = set()
    gpu = ""
    for number, line in file.numbered():
        if header := _names(line):
            names = header
            if not _FIELDS.keys() & names:
                raise InputError(f"{file.path}: none of the fields {', '.join(names)} is one that is stored")
        elif names and (parts := _ROW.fullmatch(line)) and parts["entity"] != "GPU-CI":
            values = _values(file, number, names, parts["values"])
            entity = (parts["entity"] or "GPU", parts["id"])
            if values and (not sweeps or entity in seen):
                stamp = (parts["time"] or "").strip(" \t[],")
                sweeps.append((number, stamp if is_time(stamp) else "", Scrape(None)))
                seen.clear()
            seen.add(entity)
            # An instance is listed under its GPU, if that is listed at all, by DCGM's own number.
            gpu = parts["id"] if entity[0] == "GPU" else gpu
            labels = {"gpu": gpu} | ({"GPU_I_ID": parts["id"]} if entity[0] == "GPU-I" else {})
            for name, value in values.items():
                sweeps[-1][2].add(f"DCGM_FI_{_FIELDS[name]}", labels, value)
    return sweeps


def _values(file: TextFile, number: int, names: list[str], text: str) -> dict[str, float | None]:
    cells = text.split()
    if len(cells) > len(names):
        # A product's name holds single spaces.
        cells = re.split(r"\s{2,}", text.strip())
    if len(cells) < len(names) and file.is_cut(number):
        file.leave_out(number)
        return {}
    if len(cells) != len(names):
        raise file.error(number, f"{len(cells)} values under a header of {len(names)}")
    values: dict[str, float | None] = {}
    for name, cell in zip(names, cells, strict=True):
        if name in _FIELDS:
            if not re.fullmatch(r"N/A|-|<<<.*|\d+([.,]\d+)?", cell):
                raise file.error(number, f"{name}: expected a number or N/A, got {cell!r:.40}")
            values[name] = float(cell.replace(",", ".")) if cell[0].isdigit() else None
    return values
