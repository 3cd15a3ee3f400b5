"""`--telemetry [NODE=]PATH`: finding the files, telling their kinds, and handing their rows out in order."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_collectors.gpu import dmon, kernel_log, smi, smi_dmon
from hoplens_collectors.jobs import files as jobs
from hoplens_collectors.publish.recording import is_recording
from hoplens_collectors.rnic import ethtool_log
from hoplens_collectors.sampling.columns import untimed
from hoplens_collectors.sampling.rows import Row, to_table
from hoplens_collectors.sampling.text_file import LongLineError, TextFile
from hoplens_collectors.storage import iostat
from hoplens_collectors.telemetry import prometheus_span, scrapes, spool
from hoplens_collectors.telemetry.loading import NotTextError, load_text
from hoplens_collectors.telemetry.local_time import CaptureSpan, offset_of
from hoplens_collectors.telemetry.nodes import NodeNames, stem
from hoplens_collectors.telemetry.ordering import in_order
from hoplens_collectors.telemetry.replay import replay, with_column
from hoplens_collectors.telemetry.spool import Spool, times_of
from hoplens_schemas.clock import END
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Record, Report
from hoplens_schemas.records.discovery import ENDPOINTS
from hoplens_schemas.site import Site

_READERS = (jobs, smi_dmon, dmon, iostat, smi, ethtool_log, kernel_log)
"""Each has `recognises(file)` and `read(file)`. Jobs come first: their JSON may be one very long line."""
_KINDS = (
    "what --out wrote, Prometheus text, nvidia-smi --query-gpu CSV, nvidia-smi dmon, dcgmi dmon, iostat -x, "
    "sacct or squeue (each with its header), kubectl's JSON of pods, ethtool -S, or a kernel log"
)
_log = logging.getLogger(__name__)

_Found = Iterable[tuple[Record, Row | pa.Table]]
"""A table may lack columns. `time` may be `untimed`, and `node` may be missing or empty."""


class _UnknownKindError(InputError):
    """In a folder, such a file is passed over."""


def read_telemetry(
    specs: Sequence[str], site: Site, capture_span: CaptureSpan = lambda: None
) -> list[Iterator[Report]]:
    """One source per recording, and one for all the rest. That is read, and so checked, at once."""
    reader = _Reader(site, cache(capture_span))
    for node, place in sorted(map(_parse_spec, specs), key=lambda spec: _pods_first(spec[1])):
        if re.match("https?://", place):
            reader.add_prometheus(place, node)
        elif (path := Path(place).expanduser()).is_dir():
            reader.add_folder(path, node)
        else:
            reader.add(path, node)
    return reader.sources()


class _Reader:
    def __init__(self, site: Site, capture_span: CaptureSpan) -> None:
        self._site = site
        self._capture_span = capture_span
        self._nodes = NodeNames(site)
        self._scrapes = scrapes.ScrapeFiles(site.telemetry, self._nodes, capture_span)
        self._recordings: list[Iterator[Report]] = []
        self._rows = Spool[Record]()
        self._has_text = False
        self._stored: list[tuple[Path, str]] = []

    def add_folder(self, folder: Path, given: str | None) -> None:
        found = (path for path in sorted(folder.rglob("*")) if path.is_file())
        files = [path for path in found if not any(part[0] == "." for part in path.relative_to(folder).parts)]
        passed = 0
        for file in sorted(files, key=_pods_first):
            try:
                self.add(file, given)
            except (_UnknownKindError, scrapes.UnknownMetricsError) as error:
                cause = str(error).removeprefix(f"{file}: ").replace(f"; expected {_KINDS}", "")
                _log.warning("%s is no telemetry of a known kind, and was passed over: %s", file, cause)
                passed += 1
        if passed == len(files):
            raise InputError(f"{folder}: no telemetry in this folder; expected {_KINDS}")

    def add(self, path: Path, given: str | None) -> None:
        if path.is_file() and is_recording(path):
            self._recordings.append(replay(path, given and self._nodes.resolve(given), self._nodes))
            return
        try:
            with load_text(path, self._site.telemetry) as file:
                self._add_text(file, given)
        except (NotTextError, LongLineError) as error:
            raise _UnknownKindError(f"{error}; expected {_KINDS}") from None

    def add_prometheus(self, url: str, given: str | None) -> None:
        name, rows = prometheus_span.read(url, self._site, self._nodes, self._capture_span)
        self._add_rows(TextFile(Path(name), tuple, 0, self._site.telemetry), given, rows)

    def sources(self) -> list[Iterator[Report]]:
        for path, node in self._stored:
            self._nodes.note(path, node)
        for record, table in _tables(self._scrapes.rows()):
            self._rows.add(record, table)
        return self._recordings + [in_order(self._rows)] * self._has_text

    def _add_text(self, file: TextFile, given: str | None) -> None:
        if reader := next((reader for reader in _READERS if reader.recognises(file)), None):
            if not self._add_rows(file, given, reader.read(file)):
                held = "no GPU error" if reader is kernel_log else f"no samples, but {_start(file)}"
                _log.warning("%s holds %s", file.path, held)
        elif scrapes.recognises(file):
            self._scrapes.add(file, given)
            self._has_text = True
        else:
            cause = f"its kind is not known; expected {_KINDS}. It starts with {_start(file)}"
            raise _UnknownKindError(f"{file.path}: {cause if _start(file) else 'it is empty'}")
        if file.first_left_out:
            number, line = file.first_left_out
            more = f", like {file.left_out - 1:,} more" * (file.left_out > 1)
            cause = "is cut short" if file.is_cut(number) else "is no sample"
            _log.warning("%s: line %d %s and was left out%s: %.120r", file.path, number, cause, more, line)

    def _add_rows(self, file: TextFile, given: str | None, found: _Found) -> bool:
        """The file's nodes, and the times of rows that have none, are known only at its end."""
        waiting, named, count, first, last = Spool[Record](), set[str](), 0, END, 0
        for record, table in _tables(found):
            waiting.add(record, table)
            if record is ENDPOINTS:
                self._nodes.learn(table.select(["address", "node", "role", "name"]).to_pylist())
            times = times_of(table)
            named.update(pc.unique(table["node"]).to_pylist() if _has_node(record) else ())
            count = max(count, untimed(int(times.min())) + 1)
            if record.name.endswith("_samples"):
                first, last = int(times[times > 0].min(initial=first)), int(times.max(initial=last))
        chosen = self._nodes.for_file(file.path, given, named - {""})
        nodes = {node: chosen or self._nodes.resolve(node) or stem(file.path) for node in sorted(named)}
        offset = offset_of(file, (first, last), self._capture_span) if last > 0 else 0
        found_any = False
        for record, table in waiting.as_added():
            times = times_of(table)
            assumed = file.assumed_time(untimed(np.minimum(times, -1)), count)
            table = with_column(table, "time", pa.array(np.where(times < 0, assumed, times - offset)))
            if _has_node(record):
                places = pc.index_in(table["node"], pa.array(list(nodes)))
                table = with_column(table, "node", pa.array(list(nodes.values())).take(places))
            self._rows.add(record, table)
            found_any = True
        self._stored += [(file.path, min(nodes.values()))] if nodes else []
        self._has_text |= found_any
        return found_any


def _parse_spec(spec: str) -> tuple[str | None, str]:
    parts = re.fullmatch(r"([^=/]+)=(.+)", spec)
    if parts and not os.path.exists(spec):
        return parts[1].strip(), parts[2]
    if not spec.strip():
        raise InputError("--telemetry: expected [NODE=]PATH, got nothing")
    return None, spec


def _pods_first(path: Path | str) -> bool:
    """A list of pods tells the nodes of the addresses in other files."""
    return not str(path).endswith((".json", ".json.gz"))


def _start(file: TextFile) -> str:
    line = file.first_left_out or next(file.numbered(), None)
    return f"{line[1].strip()!r:.80}" if line else ""


def _has_node(record: Record) -> bool:
    """A switch's port may have one too, but not the file's."""
    return any(field.name == "node" and not field.nullable for field in record.fields)


def _tables(found: _Found) -> Iterator[tuple[Record, pa.Table]]:
    """None is empty, and each has a `node` if its record needs one."""
    waiting: dict[Record, list[Row]] = defaultdict(list)

    def gathered(record: Record) -> Iterator[tuple[Record, pa.Table]]:
        rows = waiting.pop(record)
        if _has_node(record):
            for row in rows:
                row["node"] = row.get("node") or ""
        if len(table := to_table(record, rows)):
            yield record, table

    for record, some in found:
        if isinstance(some, dict):
            waiting[record].append(some)
            if len(waiting[record]) == spool.ROWS_AT_ONCE:
                yield from gathered(record)
        elif len(some):
            named = "node" in some.column_names or not _has_node(record)
            yield record, some if named else some.append_column("node", pa.repeat("", len(some)))
    for record in list(waiting):
        yield from gathered(record)
