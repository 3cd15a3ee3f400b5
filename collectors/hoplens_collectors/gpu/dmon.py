"""The output of `dcgmi dmon`."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_collectors.gpu import dcgm
from hoplens_collectors.gpu.log import Found, GpuLog, by_index, dmon_numbers
from hoplens_collectors.sampling.columns import Lines, matches
from hoplens_collectors.sampling.log_table import Header, Layout, read_blocks
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_schemas.errors import InputError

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
_ROW = r"^(?:(?P<time>.{0,80}?)\s*\b(?P<entity>GPU(?:-C?I)?)\s+|\s*)(?P<id>\d{1,4})\s+(?P<values>[^\s:].*)$"
_UNITS = re.compile(r"\bI[Dd]\b")


class _Dmon(Layout):
    row = r"^(.{0,80}\bGPU(-C?I)?\s+\d{1,4}\s+[^\s:]|\d{1,4}\s+[^:]+$)"

    def header(self, line: str) -> Header | None:
        return ("time", "entity", "id", *names) if (names := _names(line)) else None

    def takes(self, number: int, line: str) -> bool:
        return bool(_UNITS.search(line))

    def cells(self, rows: Lines, header: Header) -> pa.ListArray:
        # Captures are slow, and usually not needed.
        if matches(rows.texts, rf"^GPU(-C?I)?\s+\d{{1,4}}(\s+\S+){{{len(header) - 3}}}$").all():
            return pc.ascii_split_whitespace(pc.binary_join_element_wise("-", rows.texts, " "))
        *start, values = pc.extract_regex(rows.texts, _ROW).flatten()
        words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(values))
        joined = pc.binary_join(words, "\n")
        # A product's name holds single spaces.
        if pc.any(wide := pc.greater(pc.list_value_length(words), len(header) - 3)).as_py():
            joined = pc.if_else(wide, pc.replace_substring_regex(values, r"\s{2,}", "\n"), joined)
        return pc.split_pattern(pc.binary_join_element_wise(*start, joined, "\n").fill_null(""), "\n")


def recognises(file: TextFile) -> bool:
    return any(map(_names, file.head))


def read(file: TextFile) -> Found:
    log, gpu = GpuLog(file, "dmon"), np.nan
    for block in read_blocks(file, _Dmon()):
        if not _FIELDS.keys() & block.header:
            names = ", ".join(block.header[3:])
            raise InputError(f"{file.path}: none of the fields {names} is one that is stored")
        columns: dict[str, Any] = {}
        for at, heading in enumerate(block.header):
            if heading in _FIELDS:
                name, scale = dcgm.METRICS[f"DCGM_FI_{_FIELDS[heading]}"]
                values = dmon_numbers(block, at)
                columns[name] = np.where(values < dcgm.least_blank(name, scale), values * scale, np.nan)
        entities, ids = block.column(1), block.column(2)
        block.keep &= ~matches(entities, "CI")
        # An instance is listed under its GPU, if that is listed at all, by DCGM's own number.
        is_instance = matches(entities, "-")
        above = np.maximum.accumulate(np.where(is_instance, -1, np.arange(len(ids))))
        indexes = np.append(ids.cast(pa.float64()).to_numpy(), gpu)[above]
        gpu = indexes[-1]
        columns |= {"gpu_index": indexes, "uuid": by_index(indexes).fill_null("gpu")}
        columns["mig_instance"] = pc.if_else(is_instance, ids, "")
        stamps = pc.ascii_trim(block.column(0), "[], ")
        is_time = matches(stamps, r"\d{4}.*\d:\d\d|\d:\d\d.*\d{4}|^\d{9}")
        times = block.times(pc.if_else(is_time, stamps, ""), log.times) if is_time.any() else None
        yield from log.rows(block, times, columns)


def _names(line: str) -> list[str]:
    """The fields of a header line."""
    header = _HEADER.search(line)
    names = header[2].split() if header else []
    return names if header and (header[1] == "Entity" or _FIELDS.keys() & names) else []
