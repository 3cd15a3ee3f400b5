"""A run of `analyze` on captures that the database already has replaces the earlier result.

Each row carries its run's id in the column `analysis`, so the rows of other captures stay, also those of the
same time. Telemetry rows carry a hash of their files instead, since several runs may share them.
"""

import hashlib
import os
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa

from hoplens.prose import listed
from hoplens_collectors.packets.files.capture import Capture
from hoplens_schemas.clock import BEGINNING, END, SECOND
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.records import all_records
from hoplens_schemas.records.captures import ANALYZED_FILES, PACKET_SLICES
from hoplens_schemas.records.connections import CAPTURES
from hoplens_sql import ddl
from hoplens_sql.analyses import Analyses, Span, from_to
from hoplens_sql.store import Store
from hoplens_streams.columns import integers, with_columns

_TELEMETRY_HEAD_BYTES = 1 << 16
_READ_ROWS = 20_000
_UNMARKED = 0
# Windows and sessions reach beyond their capture's first and last packet, and so does its telemetry.
_MARGINS_NS = (600 * SECOND, 2 * SECOND)


def is_telemetry(record: Record) -> bool:
    return record.topic not in (None, CAPTURES.topic, PACKET_SLICES.topic)


@dataclass
class _Earlier:
    """A run that read some of the same files."""

    rows: Span
    telemetry: Span | None
    files: list[dict[str, Any]] = field(default_factory=list)


class Rerun:
    """The constructor deletes the rows that this run replaces, and describes that in `said`."""

    def __init__(self, store: Store, captures: Mapping[str, Capture], telemetry: Sequence[str]) -> None:
        self._store, self._analyses, self._captures = store, Analyses(store), captures
        self._id, self._time_ns = secrets.randbits(64) | 1, time.time_ns()
        self._telemetry = _fingerprint(telemetry) if telemetry else None
        self._telemetry_paths = " ".join(spec for spec in telemetry if "://" not in spec)
        self._kept: list[Span] = []
        self._kept_records: set[Record] = set()
        self.said: list[str] = []
        earlier = self._earlier_runs() or self._unmarked_run()
        if not telemetry:
            self._kept = list(dict.fromkeys(run.telemetry for run in earlier if run.telemetry))
            self._telemetry = self._kept[0].analysis if self._kept else None
        # The files are noted first, so that a run which is cut off is replaced in its turn.
        self.note_files()
        if earlier:
            self._replace(earlier)

    def stored_telemetry(self) -> list[Iterator[Report]]:
        """The telemetry of the replaced run, for a run that was given none."""
        records = [record for record in all_records().values() if record.stored and is_telemetry(record)]
        self._kept_records = set(self._analyses.count(records, self._kept))
        if self._kept_records:
            self.said.append("No --telemetry was given, so the earlier run's telemetry is joined again.")
        return [self._read(record) for record in records if record in self._kept_records]

    def insert(self, batch: Batch) -> None:
        if batch.record not in self._kept_records:
            shared = is_telemetry(batch.record) and self._telemetry
            self._analyses.insert(batch, shared or self._id)

    def note_files(self) -> None:
        """Called again at the end, when the files' last packets are known."""
        files = [
            {
                "tap": tap,
                "fingerprint": f.fingerprint,
                "path": f.path,
                "start": f.start_ns,
                "end": max(f.end_ns, f.start_ns),
            }
            for tap, capture in self._captures.items()
            for f in capture.files
            if len(f.head)
        ]
        if not self._captures:
            files = [{"fingerprint": self._telemetry, "path": self._telemetry_paths, "start": 0, "end": 0}]
        same = {"time": self._time_ns, "analysis": self._id, "telemetry": self._telemetry}
        rows = [
            file | same | {"path": os.fsencode(str(file["path"])).decode(errors="replace")} for file in files
        ]
        self._store.insert(Batch(ANALYZED_FILES, ANALYZED_FILES.from_rows(rows)))

    def _earlier_runs(self) -> list[_Earlier]:
        mine = {file.fingerprint for capture in self._captures.values() for file in capture.files}
        mine |= {self._telemetry} if self._telemetry else set()
        runs = defaultdict(list)
        for file in self._files():
            runs[file["analysis"]].append(file)
        return [
            _earlier(files, shared)
            for files in runs.values()
            if (shared := [file for file in files if file["fingerprint"] in mine])
        ]

    def _files(self) -> list[dict[str, Any]]:
        times = ", ".join(f"toUnixTimestamp64Nano(`{name}`) AS `{name}`" for name in ("start", "end"))
        return self._store.rows(f"SELECT * REPLACE ({times}) FROM analyzed_files ORDER BY time")

    def _unmarked_run(self) -> list[_Earlier]:
        """An earlier release marked no rows. Its run is known by its first packet and their count."""
        captures = [capture for capture in self._captures.values() if not capture.is_pipe]
        starts = [file.start_ns for capture in captures for file in capture.files if len(file.head)]
        if not starts or not self._store.is_folder:
            return []
        firsts = ", ".join(f"fromUnixTimestamp64Nano({start:d})" for start in starts)
        if not self._unmarked_frames(f"start IN ({firsts})"):
            return []
        frames = sum(len(block) for capture in captures for block in capture.blocks(again=True))
        end = max(file.end_ns for capture in captures for file in capture.files)
        for margin in _MARGINS_NS:
            rows = Span(_UNMARKED, min(starts) - margin, end + margin)
            # It may have been analyzed twice, under two names.
            if self._unmarked_frames(from_to("time", rows.since_ns, rows.until_ns)) <= frames:
                return [_Earlier(rows, rows)]
        self.said.append(
            "An earlier release stored these captures together with others of the same time, and its rows "
            "cannot be told apart. They stay; give another --db for a clean result."
        )
        return []

    def _unmarked_frames(self, condition: str) -> int:
        self._analyses.prepare(CAPTURES)
        table = ddl.table_of(CAPTURES)
        seconds = f"SELECT DISTINCT start, frames FROM {table} WHERE analysis = 0 AND {condition}"
        return int(self._store.rows(f"SELECT sum(frames) AS n FROM ({seconds})")[0]["n"])

    def _replace(self, earlier: list[_Earlier]) -> None:
        gone = {(file["analysis"], file["fingerprint"]) for run in earlier for file in run.files}
        others = (
            f
            for f in self._files()
            if (f["analysis"], f["fingerprint"]) not in gone and f["analysis"] != self._id
        )
        in_use = {_UNMARKED, *(rows.analysis for rows in self._kept), *(file["telemetry"] for file in others)}
        unused = [run.telemetry for run in earlier if run.telemetry and run.telemetry.analysis not in in_use]
        records = [
            r for r in all_records().values() if r.stored and r is not ANALYZED_FILES and r.name != "actions"
        ]
        counts = self._analyses.delete(
            {record: unused if is_telemetry(record) else [run.rows for run in earlier] for record in records}
        )
        self._analyses.forget(gone)
        files = [file for run in earlier for file in run.files]
        when = f" from {files[-1]['time']:%Y-%m-%d %H:%M} UTC" if files else ""
        paths = (
            listed(list(dict.fromkeys(Path(file["path"]).name for file in files)))
            if files
            else "these captures"
        )
        self.said.append(f"Replaced the earlier analysis of {paths}{when}: {_counted(counts)}.")

    def _read(self, record: Record) -> Iterator[Report]:
        """Of a job or an endpoint only the last report is stored, which here counts from its start."""
        key = record.key[0]
        source = f"{ddl.table_of(record)} FINAL WHERE {self._analyses.condition(record, self._kept)}"
        numbered = (
            f"SELECT toUnixTimestamp64Nano(`{key}`) AS t, row_number() OVER (ORDER BY t) AS n FROM {source}"
        )
        cuts = self._store.arrow(f"SELECT DISTINCT t FROM ({numbered}) WHERE n % {_READ_ROWS} = 0 ORDER BY t")
        for since, until in pairwise([BEGINNING, *integers(cuts, "t").tolist(), END]):
            table: pa.Table = self._store.arrow(
                f"SELECT * FROM {source} AND {from_to(key, since, until - 1)} ORDER BY `{key}`"
            )
            yield Report(
                [Batch(record, with_columns(record.conform(table), time=integers(table, key)))], until
            )


def _earlier(files: list[dict[str, Any]], shared: list[dict[str, Any]]) -> _Earlier:
    """Where that run also read earlier or later files of the same taps, their time is left alone."""
    first, last = min(file["start"] for file in shared), max(file["end"] for file in shared)
    same_taps = [file for file in files if file not in shared and file["tap"] in {f["tap"] for f in shared}]
    before = [file for file in same_taps if file["start"] < file["end"] <= first]
    after = [file for file in same_taps if file["start"] >= last > first]
    rows = Span(files[0]["analysis"], first if before else BEGINNING, last if after else END)
    telemetry = None if files[0]["telemetry"] is None else Span(files[0]["telemetry"])
    return _Earlier(rows, telemetry, [file for file in files if file not in before + after])


def _counted(counts: Counter[Record]) -> str:
    named = {record.name: count for record, count in counts.items()}
    shown = [f"{named.pop(name):,} {name}" for name in ("requests", "incidents") if name in named]
    return listed([*shown, f"{sum(named.values()):,} {'other ' * bool(shown)}rows"])


def _fingerprint(specs: Sequence[str]) -> int:
    """Of the files' first bytes, whatever nodes they are given for. A pipe or URL is new each time."""
    heads = []
    for spec in specs:
        path = Path(spec if os.path.exists(spec) else spec.partition("=")[2] or spec)
        files = (
            [file for file in (path, *path.rglob("*")) if file.is_file() and os.access(file, os.R_OK)]
            if os.path.exists(path)
            else []
        )
        for file in files:
            with file.open("rb") as opened:
                heads.append(hashlib.sha256(opened.read(_TELEMETRY_HEAD_BYTES)).digest())
        heads += [] if files else [secrets.token_bytes(8)]
    return int.from_bytes(hashlib.sha256(b"".join(sorted(heads))).digest()[:8]) | 1
