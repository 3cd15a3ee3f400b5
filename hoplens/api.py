"""`analyze` for Python programs and notebooks."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import pandas as pd

from hoplens.analysis.run import Run
from hoplens.analysis.warnings import warnings_of
from hoplens.report.of_run import report_run
from hoplens.report.output import check_output
from hoplens_collectors.packets.taps import parse_taps
from hoplens_schemas.records import all_records
from hoplens_schemas.site import load_site
from hoplens_sql.store import Store, query_errors

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Analysis:
    """The rows of each view, in order of time, and the warnings that the command would print."""

    frames: Mapping[str, pd.DataFrame]
    warnings: Sequence[str]

    @property
    def requests(self) -> pd.DataFrame:
        return self.frames["requests"]

    @property
    def connections(self) -> pd.DataFrame:
        return self.frames["connections"]

    @property
    def captures(self) -> pd.DataFrame:
        return self.frames["captures"]

    @property
    def storage_ops(self) -> pd.DataFrame:
        return self.frames["storage_ops"]


def analyze(
    capture: PathLike | None = None,
    *,
    taps: Mapping[str, PathLike] | None = None,
    telemetry: Sequence[PathLike] = (),
    config: PathLike | None = None,
    servers: Sequence[str] = (),
    storage: Sequence[str] = (),
    link_rate: str | None = None,
    db: PathLike | None = None,
    report: PathLike | None = None,
) -> Analysis:
    """Do what `hoplens analyze` does, and return the results as pandas frames.

    The arguments are those of the command. Without `db` nothing is kept. With it, the frames also hold the
    rows that the database already had for the same time. Bad input raises `hoplens.InputError`.
    """
    site = load_site(os.fspath(config) if config else None, _listed(servers), _listed(storage), link_rate)
    if report is not None:
        check_output(os.fspath(report))
    named = [*([("edge", capture)] if capture else []), *(taps or {}).items()]
    run = Run(site, parse_taps([f"{name}={os.fspath(path)}" for name, path in named]), _listed(telemetry))
    with query_errors(), ExitStack() as stack:
        place = os.fspath(db) if db else stack.enter_context(tempfile.TemporaryDirectory(prefix="hoplens-"))
        store = stack.enter_context(Store(place, retention_days=site.store.retention_days))
        outcome = run.into(store)
        frames = {
            name: store.frame(
                f"SELECT * FROM `{name}` WHERE {outcome.where(record)} ORDER BY `{record.key[0]}`"
            )
            if outcome.rows[name]
            else record.empty().to_pandas()
            for name, record in all_records().items()
            if record.stored
        }
        warnings = warnings_of(outcome, store)
        if report is not None:
            report_run(os.fspath(report), outcome, store, warnings)
        return Analysis(frames, warnings)


def _listed(values: Sequence[PathLike] | PathLike) -> list[str]:
    return [os.fspath(value) for value in ([values] if isinstance(values, str | os.PathLike) else values)]
