"""All layers of telemetry together: the `collect host` daemon, and the files behind `--telemetry`."""

from collections.abc import Iterator, Sequence

from hoplens_schemas.record import Report
from hoplens_schemas.site import Site


def read_telemetry(specs: Sequence[str], site: Site) -> list[Iterator[Report]]:
    """The sources that `[NODE=]PATH` name. Each is in time order, and ends with the watermark END."""
    # Imported late, since the daemon runs without NumPy.
    from hoplens_collectors.telemetry import files

    return files.read_telemetry(specs, site)
