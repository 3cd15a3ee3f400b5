"""Reading several sources as one."""

from collections.abc import Iterable, Iterator

from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Report


def merge(sources: Iterable[Iterator[Report]]) -> Iterator[Report]:
    """Reports from whichever source is furthest behind, each with the watermark that all have reached."""
    watermarks = dict.fromkeys(sources, BEGINNING)
    while watermarks:
        source = min(watermarks, key=watermarks.__getitem__)
        report = next(source, None) or Report((), END)
        watermarks[source] = max(watermarks[source], report.watermark_ns)
        if report.watermark_ns == END:
            del watermarks[source]
        yield Report(report.batches, min(watermarks.values(), default=END))
