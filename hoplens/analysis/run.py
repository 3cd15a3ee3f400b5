"""Runs the stages in one process over files."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from hoplens.analysis.clocks import read_in_step
from hoplens.analysis.reruns import Rerun
from hoplens.analysis.slices import slices_of
from hoplens_collectors.merge import merge
from hoplens_collectors.packets.files.capture import Capture, Location
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.records.captures import PACKET_SLICES
from hoplens_schemas.records.incidents import INCIDENTS
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import Tap
from hoplens_sql.analyses import from_to
from hoplens_sql.rollup import Rollup
from hoplens_sql.store import Store
from hoplens_streams.columns import integers
from hoplens_streams.pipeline import Pipeline

# An insert has a fixed cost of several milliseconds, so rows are gathered first.
_INSERT_ROWS = 20_000
_INSERT_TABLES = 256
_INSERT_BYTES = 16 << 20
# Each step of the stages has a fixed cost too.
_STEP_ROWS = 10_000
_STEP_REPORTS = 32


@dataclass
class Outcome:
    """What a run stored, and where to find it among the database's other rows."""

    site: Site
    taps: list[str]
    rows: Counter[str] = field(default_factory=Counter)
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each record, the least and greatest value of its first key."""
    counters: Counter[str] = field(default_factory=Counter)
    replaced: list[str] = field(default_factory=list)
    """What it did to an earlier run on the same captures, in sentences."""

    def where(self, record: Record) -> str:
        """An SQL condition for the time that this run's rows of a record cover."""
        return from_to(record.key[0], *self.spans.get(record.name, (1, 0)))


class Run:
    """The constructor checks the inputs, so that bad input is refused before a database is touched."""

    def __init__(
        self,
        site: Site,
        taps: Mapping[str, Location],
        telemetry: Sequence[str] = (),
        progress: Callable[[int], None] | None = None,
    ) -> None:
        if not taps and not telemetry:
            raise InputError("nothing to analyze: give a capture, --tap NAME=FILE or --telemetry PATH")
        for tap in taps:
            site.role_of(tap)
        self._captures = {tap: Capture(location, progress) for tap, location in taps.items()}
        self._telemetry = telemetry
        self._sources = read_telemetry(telemetry, site, self.span) if telemetry else []
        for capture in self._captures.values():
            capture.await_pipe()
        # A recording among the telemetry may bring more taps.
        known = dict(site.taps) if telemetry else {}
        if known or not telemetry:
            site = site.model_copy(update={"taps": known | {tap: site.taps.get(tap, Tap()) for tap in taps}})
        self._readers = read_in_step(site, self._captures, headers_mb=site.capture.headers_mb)
        moved = {r.tap: r.site.taps[r.tap] for r in self._readers if r.site.taps[r.tap].clock_offset_s}
        self.outcome = Outcome(site.model_copy(update={"taps": site.taps | moved}), list(taps))
        self._incidents: dict[int, dict[str, Any]] = {}

    def span(self) -> tuple[int, int] | None:
        """The times of the captures' first and last packet, unless they come from pipes."""
        spans = [span for capture in self._captures.values() if (span := capture.span())]
        return (min(first for first, _ in spans), max(last for _, last in spans)) if spans else None

    def into(self, store: Store) -> Outcome:
        rerun, rollup = Rerun(store, self._captures, self._telemetry), Rollup(store.client)
        for batch in _for_inserts(self.results(rerun.stored_telemetry())):
            rerun.insert(batch)
            rollup.note(batch)
            self._note(batch)
        rollup.refresh()
        rerun.note_files()
        self.outcome.replaced = rerun.said
        return self.outcome

    def results(self, stored: Sequence[Iterator[Report]] = ()) -> Iterator[Batch]:
        """All that is to be stored. `stored` is telemetry that the database has already."""
        pipeline = Pipeline(self.outcome.site)
        for report in _gathered(
            merge([*self._sources, *stored, *(reader.reports for reader in self._readers)])
        ):
            for batch in pipeline.step(report.batches, report.watermark_ns):
                if batch.record is INCIDENTS:
                    self._note_incidents(batch.table)
                yield batch
        self.outcome.counters = pipeline.counters
        for reader in self._readers:
            yield from slices_of(list(self._incidents.values()), reader, self.outcome.site)

    def _note_incidents(self, table: pa.Table) -> None:
        """A live collector cuts its slice when it hears of the first revision."""
        times = {name: integers(table, name).tolist() for name in ("start", "opened")}
        for at, row in enumerate(table.select(["id", "hop", "nodes", "replicas", "clients"]).to_pylist()):
            self._incidents.setdefault(row["id"], row | {name: values[at] for name, values in times.items()})

    def _note(self, batch: Batch) -> None:
        name, times = batch.record.name, integers(batch.table, batch.record.key[0])
        first, last = self.outcome.spans.get(name, (END, BEGINNING))
        self.outcome.spans[name] = int(times.min(initial=first)), int(times.max(initial=last))
        self.outcome.rows[name] += len(times)


def _for_inserts(batches: Iterator[Batch]) -> Iterator[Batch]:
    waiting: defaultdict[Record, list[pa.Table]] = defaultdict(list)
    for batch in batches:
        tables = waiting[batch.record]
        tables.append(batch.table)
        full = sum(map(len, tables)) >= _INSERT_ROWS or len(tables) >= _INSERT_TABLES
        if full or (batch.record is PACKET_SLICES and sum(table.nbytes for table in tables) >= _INSERT_BYTES):
            yield Batch(batch.record, pa.concat_tables(waiting.pop(batch.record)))
    yield from (Batch(record, pa.concat_tables(tables)) for record, tables in waiting.items())


def _gathered(reports: Iterator[Report]) -> Iterator[Report]:
    batches: list[Batch] = []
    for count, report in enumerate(reports, start=1):
        batches += report.batches
        if (
            report.watermark_ns == END
            or count % _STEP_REPORTS == 0
            or sum(len(b.table) for b in batches) >= _STEP_ROWS
        ):
            yield Report(_joined(batches), report.watermark_ns)
            batches = []


def _joined(batches: list[Batch]) -> list[Batch]:
    records = dict.fromkeys(batch.record for batch in batches)
    return [
        Batch(r, pa.concat_tables(b.table for b in batches if b.record is r).combine_chunks())
        for r in records
    ]
