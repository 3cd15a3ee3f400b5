"""A run as the command line shows it: a progress bar and warnings on standard error, tables on output."""

import logging
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from hoplens.analysis.incidents import incident_lines
from hoplens.analysis.run import Outcome, Run
from hoplens.analysis.summary import print_summary
from hoplens.analysis.warnings import warnings_of
from hoplens_collectors.packets.files.capture import Location, is_pipe, paths_of
from hoplens_schemas.site import Site
from hoplens_sql.connect import shown
from hoplens_sql.store import Store, query_errors

log = logging.getLogger(__name__)

_PIPE_WIDTH = 120


def analyze_and_print(
    site: Site, taps: Mapping[str, Location], telemetry: Sequence[str], db: str, report: str | None = None
) -> Outcome:
    errors = Console(stderr=True)
    columns = TextColumn("Reading"), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal or not taps)
    task = bar.add_task("", total=None)
    run = Run(site, taps, telemetry, lambda count: bar.advance(task, count))
    bar.update(task, total=_size(list(taps.values())))
    with query_errors(), Store(db, retention_days=site.store.retention_days) as store:
        with nullcontext() if bar.disable else bar:
            outcome = run.into(store)
        console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
        print_summary(outcome, store, console)
        for line in incident_lines(outcome, store, db):
            console.print(Text(line), soft_wrap=True)
        warnings = warnings_of(outcome, store)
        for warning in warnings:
            log.warning("%s", warning)
        if report is not None:
            from hoplens.report.of_run import report_run

            report_run(report, outcome, store, warnings)
            print(f"\nReport: {report}")
    return outcome


def print_next_step(db: str) -> None:
    example = '--format Vertical "SELECT * FROM requests LIMIT 1"'
    print(f"\nQuery it: hoplens sql --db {shlex.quote(shown(db))} {example}")


def _size(locations: list[Location]) -> int | None:
    """The bytes to read, unless some come from a pipe."""
    if any(map(is_pipe, locations)):
        return None
    return sum(Path(path).stat().st_size for location in locations for path in paths_of(location))
