"""NFS mounts, from mountstats. No mount is touched, so a server that hangs cannot hang this."""

import re
import time
from dataclasses import dataclass, field

from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import read_text, to_count
from hoplens_collectors.sampling.rows import BASELINE, AbsentError, Row, Rows, total
from hoplens_schemas.records.host import STORAGE_SAMPLES

_MOUNT = re.compile(
    r"^device (\S+) mounted on (\S+) with fstype nfs4? .*((?:\n(?!(?:no )?device ).*)*)", re.M
)
_OPERATION = re.compile(r"^\s*([A-Z][A-Z0-9_]*): (\d[\d ]*)$", re.M)
# Kernels before 5.3 do not count errors.
_COLUMNS = ("ops", "sends", "timeouts", "sent", "received", "queue_ms", "rtt_ms", "execute_ms", "errors")
_TOTALS = ("ops", "sends", "timeouts", "execute_ms", "errors")


@dataclass
class Mount:
    export: str
    protocol: str
    points: list[str]
    operations: dict[str, dict[str, float | None]] = field(default_factory=dict)


def parse_mountstats(text: str) -> list[Mount]:
    mounts = []
    for export, point, body in _MOUNT.findall(text):
        version, transport = (re.search(rf"[\s,]{name}=([\w.]+)", body) for name in ("vers", "proto"))
        protocol = f"nfs{version[1] if version else ''}" + (f"/{transport[1]}" if transport else "")
        mount = Mount(_unescape(export), protocol, [_unescape(point)])
        for name, counts in _OPERATION.findall(body):
            # NFS 4.2 lists some 70 operations, and most are never used.
            if name in ("READ", "WRITE") or counts.strip("0 "):
                mount.operations[name] = dict(zip(_COLUMNS, map(to_count, counts.split()), strict=False))
        mounts.append(mount)
    return mounts


def mount_row(counters: Counters, mount: Mount) -> Row:
    operations = mount.operations
    readings: dict[str, float | None] = {
        column: total(counts.get(column) for counts in operations.values()) for column in _TOTALS
    }
    for name in ("READ", "WRITE"):
        readings |= {f"{name} {column}": value for column, value in operations.get(name, {}).items()}
    change = counters.change((mount.export, mount.protocol), readings)
    calls, sends = change.count("ops"), change.count("sends")
    return {
        "device": mount.export,
        "protocol": mount.protocol,
        "kind": "nfs",
        "mounts": mount.points,
        "interval_s": change.seconds,
        BASELINE: change.first,
        "read_iops": change.rate("READ ops"),
        "write_iops": change.rate("WRITE ops"),
        "read_bytes_per_s": change.rate("READ received"),
        "write_bytes_per_s": change.rate("WRITE sent"),
        "read_latency_ms": change.per("READ execute_ms", "READ ops"),
        "write_latency_ms": change.per("WRITE execute_ms", "WRITE ops"),
        "queue_depth": change.rate("execute_ms", 0.001),
        "operations": calls,
        "retransmits": None if calls is None or sends is None else max(sends - calls, 0),
        "timeouts": change.count("timeouts"),
        "errors": change.count("errors"),
    }


class NfsMounts:
    def __init__(self, root: str) -> None:
        # In a container, process 1 of the host has the host's mounts, but only its owner may read them.
        self._folders = [f"{root}/proc/1", f"{root}/proc/self", f"{root}/proc"]
        self._counters = Counters(wrap=False)

    def __call__(self) -> Rows:
        self._counters.start_round(time.monotonic())
        for folder in self._folders:
            if text := read_text(f"{folder}/mountstats"):
                if "fstype nfs" in text and (mounts := parse_mountstats(text)):
                    distinct = _distinct(mounts, read_text(f"{folder}/mountinfo") or "")
                    return [(STORAGE_SAMPLES, mount_row(self._counters, mount)) for mount in distinct]
                break
        raise AbsentError("no NFS mount")


def _distinct(mounts: list[Mount], mountinfo: str) -> list[Mount]:
    """Mounts of one file system repeat its counters, even under different paths. Its device number tells."""
    lines = (line.split() for line in mountinfo.splitlines() if " - nfs" in line)
    numbers = {_unescape(cells[4]): cells[2] for cells in lines if len(cells) > 4}
    distinct: dict[tuple[str, str], Mount] = {}
    names = set()
    for mount in mounts:
        first = distinct.setdefault((numbers.get(mount.points[0], mount.export), mount.protocol), mount)
        if first is not mount:
            first.points += mount.points
        elif (mount.export, mount.protocol) in names:
            mount.export += f" on {mount.points[0]}"
        names.add((mount.export, mount.protocol))
    return list(distinct.values())


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text)
