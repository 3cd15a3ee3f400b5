"""`--telemetry [NODE=]PATH`: finding the files, telling their kinds, and handing their rows out in order."""

import itertools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_collectors.gpu import dmon, kernel_log, smi
from hoplens_collectors.jobs import files as jobs
from hoplens_collectors.publish.recording import is_recording, read_recording
from hoplens_collectors.sampling.rows import Row, merge, to_table
from hoplens_collectors.sampling.text_file import LongLineError, TextFile
from hoplens_collectors.storage import iostat
from hoplens_collectors.telemetry import scrapes
from hoplens_collectors.telemetry.loading import NotTextError, load_text
from hoplens_collectors.telemetry.nodes import NodeNames, stem
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.records.engines import JOBS
from hoplens_schemas.records.host import TELEMETRY_SOURCES
from hoplens_schemas.records.ports import SWITCH_SAMPLES
from hoplens_schemas.site import Site

_READERS = (jobs, dmon, iostat, smi, kernel_log)
"""Jobs come first, since their JSON may be one line that is too long for the others."""
_KINDS = (
    "what --out wrote, Prometheus text, nvidia-smi --query-gpu CSV, dcgmi dmon, iostat -x, sacct or squeue "
    "(each with its header), kubectl's JSON of pods, or a kernel log with XIDs"
)
_ROWS_AT_ONCE = 10_000
_BYTES_AT_ONCE = 64 << 20
_COLUMN_OVERHEAD_BYTES = 512
_log = logging.getLogger(__name__)


class _UnknownKindError(InputError):
    """In a folder, such a file is passed over."""


def read_telemetry(specs: Sequence[str], site: Site) -> list[Iterator[Report]]:
    """One source per recording, and one for all text files. Those are read, and so checked, at once."""
    reader = _Reader(site)
    for spec in specs:
        node, path = _parse_spec(spec)
        if not path.is_dir():
            reader.add(path, node)
            continue
        files = _files_in(path)
        passed = 0
        for file in files:
            try:
                reader.add(file, node)
            except (_UnknownKindError, scrapes.UnknownMetricsError):
                _log.warning("%s is no telemetry of a known kind, and was passed over", file)
                passed += 1
        if passed == len(files):
            raise InputError(f"{path}: no telemetry in this folder; expected {_KINDS}")
    return reader.sources()


class _Reader:
    def __init__(self, site: Site) -> None:
        self._settings = site.telemetry
        self._nodes = NodeNames(site)
        self._scrapes = scrapes.ScrapeFiles(site.telemetry, self._nodes)
        self._recordings: list[Iterator[Report]] = []
        self._tables: dict[Record, list[pa.Table]] = defaultdict(list)
        self._stored: list[tuple[Path, str]] = []

    def add(self, path: Path, given: str | None) -> None:
        if path.is_file() and is_recording(path):
            self._recordings.append(_replay(path, given and self._nodes.resolve(given), self._nodes))
            return
        try:
            with load_text(path, self._settings) as file:
                self._add_text(file, given)
        except (NotTextError, LongLineError) as error:
            raise _UnknownKindError(f"{error}; expected {_KINDS}") from None

    def sources(self) -> list[Iterator[Report]]:
        for path, node in self._stored:
            self._nodes.note(path, node)
        for record, table in _tables(self._scrapes.rows()):
            self._tables[record].append(table)
        tables = {record: _settle(record, pa.concat_tables(parts)) for record, parts in self._tables.items()}
        return self._recordings + ([_in_order(tables)] if tables else [])

    def _add_text(self, file: TextFile, given: str | None) -> None:
        if reader := next((reader for reader in _READERS if reader.recognises(file)), None):
            self._add_rows(file, given, reader.read(file))
        elif scrapes.recognises(file):
            self._scrapes.add(file, given)
        else:
            cause = "its kind is not known" if any(map(str.strip, file.blocks())) else "it is empty"
            raise _UnknownKindError(f"{file.path}: {cause}; expected {_KINDS}")

    def _add_rows(self, file: TextFile, given: str | None, rows: Iterable[tuple[Record, Row]]) -> None:
        placed = ((record, row | {"node": row.get("node") or ""}) for record, row in rows)
        tables = [(record, table) for record, table in _tables(placed) if len(table)]
        if not tables:
            _log.warning("%s holds no samples", file.path)
        named = {node for _, table in tables for node in pc.unique(table["node"]).to_pylist()}
        chosen = self._nodes.for_file(file.path, given, named - {""})
        for record, table in tables:
            nodes = [chosen or self._nodes.resolve(node) or stem(file.path) for node in named]
            places = pc.index_in(table["node"], pa.array(list(named)))
            self._tables[record].append(_with_node(table, pa.array(nodes).take(places)))
            self._stored.append((file.path, min(nodes)))


def _parse_spec(spec: str) -> tuple[str | None, Path]:
    parts = re.fullmatch(r"([^=/]+)=(.+)", spec)
    if parts and not os.path.exists(spec):
        return parts[1].strip(), Path(parts[2]).expanduser()
    if not spec.strip():
        raise InputError("--telemetry: expected [NODE=]PATH, got nothing")
    return None, Path(spec).expanduser()


def _files_in(folder: Path) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in found if not any(part[0] == "." for part in path.relative_to(folder).parts)]


def _tables(rows: Iterable[tuple[Record, Row]]) -> Iterator[tuple[Record, pa.Table]]:
    waiting: dict[Record, list[Row]] = defaultdict(list)
    for record, row in rows:
        waiting[record].append(row)
        if len(waiting[record]) == _ROWS_AT_ONCE:
            yield record, to_table(record, waiting.pop(record))
    yield from ((record, to_table(record, some)) for record, some in waiting.items())


def _with_node(table: pa.Table, nodes: pa.Array) -> pa.Table:
    at = table.schema.get_field_index("node")
    return table.set_column(at, table.schema.field(at), nodes)


def _settle(record: Record, table: pa.Table) -> pa.Table:
    """Sort by time, and make one row of those that several files give for one device and time."""
    if table.group_by(record.key).aggregate([]).num_rows < len(table):
        if record is JOBS:
            table = table.sort_by([("end", "descending"), ("last_seen", "descending")])
        plain = (f.with_type(pa.int64()) if pa.types.is_timestamp(f.type) else f for f in table.schema)
        table = to_table(record, merge(record, table.cast(pa.schema(plain)).to_pylist()))
    return table.sort_by("time")


def _in_order(tables: dict[Record, pa.Table]) -> Iterator[Report]:
    times = {record: table["time"].cast(pa.int64()).to_numpy() for record, table in tables.items()}
    cuts = np.unique(np.sort(np.concatenate(list(times.values())))[::_ROWS_AT_ONCE]).tolist()
    for start, end in itertools.pairwise([*cuts, END]):
        batches = []
        for record, table in tables.items():
            low, high = np.searchsorted(times[record], (start, end))
            if high > low:
                batches.append(Batch(record, table.slice(low, high - low)))
        yield Report(batches, end)
    if not cuts:
        yield Report((), END)


def _replay(path: Path, node: str | None, nodes: NodeNames) -> Iterator[Report]:
    """A recording holds a few rows a message. They are handed over in larger batches."""
    waiting: dict[Record, list[pa.Table]] = defaultdict(list)
    rows = size = 0
    promised_ns = BEGINNING

    def report(watermark_ns: int) -> Report:
        batches = []
        for record in list(waiting):
            table = pa.concat_tables(waiting.pop(record)).combine_chunks()
            if node and record is not SWITCH_SAMPLES and "node" in table.column_names:
                table = _with_node(table, pa.repeat(node, len(table)))
            if record is TELEMETRY_SOURCES and len(table):
                nodes.note(path, table["node"][0].as_py())
            batches.append(Batch(record, table))
        return Report(batches, watermark_ns)

    for message in read_recording(path):
        if message.batch is not None:
            waiting[message.batch.record].append(message.batch.table)
            rows += len(message.batch.table)
            size += message.batch.table.get_total_buffer_size()
            size += message.batch.table.num_columns * _COLUMN_OVERHEAD_BYTES
        if promised_ns < message.watermark_ns < END:
            promised_ns = message.watermark_ns
        if rows >= _ROWS_AT_ONCE or size >= _BYTES_AT_ONCE:
            yield report(promised_ns)
            rows = size = 0
    yield report(END)
