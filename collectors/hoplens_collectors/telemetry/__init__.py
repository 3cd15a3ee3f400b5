"""All layers of telemetry together: the `collect host` daemon, and the files behind `--telemetry`."""

from collections.abc import Callable, Iterator, Sequence

from hoplens_schemas.record import Report
from hoplens_schemas.site import Site


def read_telemetry(
    specs: Sequence[str], site: Site, capture_span: Callable[[], tuple[int, int] | None] = lambda: None
) -> list[Iterator[Report]]:
    """The sources that `[NODE=]PATH` name. Each is in time order, and ends with the watermark END.

    `capture_span` gives the times of the first and last packet. It is called only for a URL, and for a log
    whose times have no zone.
    """
    # Imported late, since the daemon runs without NumPy.
    from hoplens_collectors.telemetry import files

    return files.read_telemetry(specs, site, capture_span)
