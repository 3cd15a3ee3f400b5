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
_IS_NFS = re.compile(r"^\S+ \S+ nfs4? ", re.M)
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
    """In a container, process 1 of the host has the host's mounts, but only root may read their statistics.

    Failing that, this process's own serve, if the host's mounts are propagated to below `root`.
    """

    def __init__(self, root: str, own: str = "/proc/self") -> None:
        self._root = root
        self._folders = [f"{root}/proc/1", f"{root}/proc/self", f"{root}/proc"]
        self._own = own
        self._counters = Counters(wrap=False)

    def __call__(self) -> Rows:
        self._counters.start_round(time.monotonic())
        texts = ((folder, read_text(f"{folder}/mountstats")) for folder in self._folders)
        folder, text = next((pair for pair in texts if pair[1]), ("", None))
        # Anyone may list the host's mounts.
        hidden = folder != self._folders[0] and _IS_NFS.search(read_text(f"{self._folders[0]}/mounts") or "")
        if hidden and not text:
            folder, text = self._own, read_text(f"{self._own}/mountstats")
        if text and "fstype nfs" in text and (mounts := parse_mountstats(text)):
            mounts = _distinct(mounts, read_text(f"{folder}/mountinfo") or "")
            for mount in mounts if self._root else ():
                mount.points = [re.sub(f"^{re.escape(self._root)}(?=/)", "", point) for point in mount.points]
            return [(STORAGE_SAMPLES, mount_row(self._counters, mount)) for mount in mounts]
        if hidden:
            raise OSError("the host's NFS statistics need user 0, or its / mounted with HostToContainer")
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
