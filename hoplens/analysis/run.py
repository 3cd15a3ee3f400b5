"""Runs the stages in one process over files."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from hoplens.analysis.clocks import collect_in_step
from hoplens_collectors.merge import merge
from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import Tap
from hoplens_sql.rollup import Rollup
from hoplens_sql.store import Store
from hoplens_streams.columns import integers
from hoplens_streams.pipeline import Pipeline

# An insert has a fixed cost of several milliseconds, so rows are gathered first.
_INSERT_ROWS = 20_000
_INSERT_TABLES = 256
# So does a step of the stages.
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

    def where(self, record: Record) -> str:
        """An SQL condition for the time that this run's rows of a record cover."""
        first, last = self.spans.get(record.name, (1, 0))
        since, until = (f"fromUnixTimestamp64Nano({time:d})" for time in (first, last))
        return f"`{record.key[0]}` BETWEEN {since} AND {until}"


class Run:
    """Making one checks the inputs, so that bad input is refused before a database is touched."""

    def __init__(
        self,
        site: Site,
        taps: Mapping[str, str],
        telemetry: Sequence[str] = (),
        progress: Callable[[int], None] | None = None,
    ) -> None:
        if not taps and not telemetry:
            raise InputError("nothing to analyze: give a capture, --tap NAME=FILE or --telemetry PATH")
        for tap in taps:
            site.role_of(tap)
        self._sources = read_telemetry(telemetry, site) if telemetry else []
        # A recording among the telemetry may bring more taps.
        known = dict(site.taps) if telemetry else {}
        if known or not telemetry:
            site = site.model_copy(update={"taps": known | {tap: site.taps.get(tap, Tap()) for tap in taps}})
        site, captures = collect_in_step(site, taps, lambda _, location: read_capture(location, progress))
        self._sources += captures
        self.outcome = Outcome(site, list(taps))

    def into(self, store: Store) -> Outcome:
        pipeline, rollup = Pipeline(self.outcome.site), Rollup(store.client)
        waiting: defaultdict[Record, list[pa.Table]] = defaultdict(list)
        for report in _gathered(merge(self._sources)):
            for batch in pipeline.step(report.batches, report.watermark_ns):
                waiting[batch.record].append(batch.table)
            for record, tables in list(waiting.items()):
                if (
                    report.watermark_ns == END
                    or sum(map(len, tables)) >= _INSERT_ROWS
                    or len(tables) >= _INSERT_TABLES
                ):
                    batch = Batch(record, pa.concat_tables(waiting.pop(record)))
                    store.insert(batch)
                    rollup.note(batch)
                    self._note(batch)
        rollup.refresh()
        self.outcome.counters = pipeline.counters
        return self.outcome

    def _note(self, batch: Batch) -> None:
        name, times = batch.record.name, integers(batch.table, batch.record.key[0])
        first, last = self.outcome.spans.get(name, (END, BEGINNING))
        self.outcome.spans[name] = int(times.min(initial=first)), int(times.max(initial=last))
        self.outcome.rows[name] += len(times)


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
