"""XID errors in the kernel's log, which holds codes that DCGM's one field misses."""

import itertools
import re
from collections.abc import Iterator

from hoplens_collectors.gpu.facts import pci_address
from hoplens_collectors.gpu.xids import xid_event
from hoplens_collectors.sampling.rows import Row
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times, is_time
from hoplens_schemas.record import Record
from hoplens_schemas.records.gpu import GPU_EVENTS

_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]+)\): (\d{1,9})\b")
_GPU = re.compile(r"NVRM: GPU at (?:PCI:)?([0-9a-fA-F:.]+): (GPU-[0-9a-f-]+)")
_STAMP = re.compile(r"\[([^\]]*)\]|(\S*)")


def recognises(file: TextFile) -> bool:
    return any("NVRM: Xid" in line for line in file.lines())


def read(file: TextFile) -> Iterator[tuple[Record, Row]]:
    """`dmesg -T`, `dmesg --time-format iso` and `journalctl -o short-iso` give times; bare dmesg none."""
    uuids = {parts[1]: parts[2] for parts in map(_GPU.search, file.lines()) if parts}
    times = Times(file, ())
    counts = itertools.count(1)
    for number, line in file.numbered(all_samples=False):
        if (parts := _XID.search(line)) and (lead := _STAMP.match(line)):
            file.check_count(number, next(counts))
            stamp = lead[1] or lead[2] or ""
            uuid = uuids.get(parts[1]) or pci_address(parts[1]) or parts[1]
            row = xid_event(uuid, int(parts[2]), "kernel-log", onset_known=is_time(stamp), text=line)
            try:
                row["time"] = times.parse(stamp) if is_time(stamp) else file.time_ns
            except ValueError as error:
                raise file.error(number, error) from None
            yield GPU_EVENTS, row
