"""The report on one run of `analyze`."""

from collections.abc import Sequence
from datetime import UTC, datetime

from hoplens.advice import Scope
from hoplens.analysis.run import Outcome
from hoplens.report.build import build_report
from hoplens.report.extent import SAMPLE_VIEWS
from hoplens.report.output import write_output
from hoplens_schemas.clock import SECOND
from hoplens_sql.store import Store

# Not jobs, which may have begun long before.
_TIMED = ("requests", "connections", "captures", "gpu_events", "switch_samples", *SAMPLE_VIEWS)


def report_run(place: str, outcome: Outcome, store: Store, warnings: Sequence[str]) -> None:
    """It covers the time of the run's inputs, not all that the database holds."""
    times = [time // SECOND for name in _TIMED if outcome.rows[name] for time in outcome.spans[name]]
    # A row of captures is stamped with the end of its second. With no times the range is empty.
    ends = (max(min(times) - 1, 0), max(times) + 1) if times else (1, 1)
    start, end = (datetime.fromtimestamp(seconds, UTC) for seconds in ends)
    write_output(place, build_report(store, outcome.site, Scope(start, end), warnings=warnings))
