"""One self-contained HTML page about a range of time."""

import os
from datetime import UTC, datetime

from hoplens.advice import Scope
from hoplens.advice.data import check_name
from hoplens.arguments import unquoted
from hoplens.report.build import build_report
from hoplens.report.output import check_output, write_output
from hoplens_schemas.errors import InputError
from hoplens_schemas.site import load_site
from hoplens_sql.store import Store, query_errors


def write_report(
    out: str | os.PathLike[str],
    *,
    db: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
    service: str | None = None,
    request: int | str | None = None,
) -> None:
    """Do what `hoplens report` does. A time without a zone is UTC. Bad input raises `hoplens.InputError`."""
    start, end = (time.replace(tzinfo=time.tzinfo or UTC) if time else None for time in (start, end))
    if start and end and start >= end:
        raise InputError(f"the range ends before it begins: {start.isoformat()} to {end.isoformat()}")
    wanted = None if request is None else unquoted(str(request))
    site, place = load_site(os.fspath(config) if config else None), os.fspath(out)
    check_output(place)
    with query_errors(), Store(os.fspath(db), create=False) as store:
        check_name(store, "service", service)
        write_output(place, build_report(store, site, Scope(start, end, service), wanted))
