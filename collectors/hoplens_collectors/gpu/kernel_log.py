"""XID errors and lost GPUs in the kernel's log, which holds codes that DCGM's one field misses."""

import re
from collections.abc import Iterator

from hoplens_collectors.gpu.facts import pci_address
from hoplens_collectors.gpu.xids import OFF_THE_BUS, xid_event
from hoplens_collectors.sampling.columns import count_samples, lines_of, matches
from hoplens_collectors.sampling.rows import Row
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times, is_time
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Record
from hoplens_schemas.records.gpu import GPU_EVENTS

_ADDRESS = r"(?:PCI:)?([0-9a-fA-F]+:[0-9a-fA-F:.]*[0-9a-fA-F])"
_XID = re.compile(rf"NVRM: Xid \({_ADDRESS}\): (\d{{1,9}})\b")
_UUID = re.compile(rf"NVRM: GPU at {_ADDRESS}: (GPU-[0-9a-f-]+)")
_NAMED = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_ADDRESS}")
_FALLEN = "fallen off the bus"
_MESSAGE_LINES = 4
"""The driver may name a GPU this many lines before it says that it has fallen off the bus."""
_SAME_LOSS_NS = 60 * SECOND
_STAMP = re.compile(r"\[([^\]]*)\]|([A-Z][a-z]{2} +\d\d? [\d:.]{8,}|\S*)")
_KERNEL_LINE = re.compile(r"\[ *\d+\.\d{6}\] |\S+ \S+ kernel: |\w{3} [ \d]\d [\d:.]+ \S+ kernel: |.*NVRM: ")


def recognises(file: TextFile) -> bool:
    return any(map(_KERNEL_LINE.match, file.head)) or any("NVRM: " in text for _, text in file.pieces())


def read(file: TextFile) -> Iterator[tuple[Record, Row]]:
    """`dmesg -T`, `dmesg --time-format iso` and journalctl give times. Bare dmesg gives none."""
    uuids = {pci_address(a): uuid for _, text in file.pieces() for a, uuid in _UUID.findall(text)}
    times = Times(file)
    lost: dict[str, int] = {}
    for number, line, address, xid in _errors(file):
        try:
            stated = _time(line, times)
        except ValueError as error:
            raise file.error(number, error) from None
        time_ns, uuid = (
            stated or file.time_ns,
            uuids.get(pci_address(address)) or pci_address(address) or address,
        )
        if xid == OFF_THE_BUS:
            # The driver tells one loss in several ways.
            before, lost[uuid] = lost.get(uuid, 0), time_ns
            if abs(time_ns - before) < _SAME_LOSS_NS:
                continue
        event = xid_event(uuid, xid, "kernel-log", onset_known=bool(stated), text=line)
        yield GPU_EVENTS, event | {"time": time_ns}


def _errors(file: TextFile) -> Iterator[tuple[int, str, str, int]]:
    """Each error's first line with its number, the GPU's address, and the code."""
    count, named = 0, None
    for every in lines_of(file):
        lines = every.where(matches(every.texts, f"NVRM: (Xid|GPU|The NVIDIA GPU)|{_FALLEN}"))
        count = count_samples(lines, count)
        for number, line in lines.items():
            if parts := _XID.search(line):
                yield number, line, parts[1], int(parts[2])
                continue
            if parts := _NAMED.search(line):
                named = number, line, parts[1]
            if _FALLEN in line and named and number - named[0] <= _MESSAGE_LINES:
                yield *named, OFF_THE_BUS


def _time(line: str, times: Times) -> int | None:
    lead = _STAMP.match(line)
    stamp = (lead and (lead[1] or lead[2])) or ""
    if is_time(stamp):
        return times.parse(stamp)
    # syslog leaves out the year.
    written = times.written()
    if is_time(f"{stamp} {written.year}"):
        time_ns = times.parse(f"{stamp} {written.year}")
        ahead = time_ns > (written.timestamp() + 86_400) * SECOND
        return times.parse(f"{stamp} {written.year - 1}") if ahead else time_ns
    return None
