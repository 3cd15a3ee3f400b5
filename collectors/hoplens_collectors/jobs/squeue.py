"""Asking Slurm for one node's jobs."""

import logging
import os
import subprocess
import time
from collections.abc import Collection
from pathlib import Path

from hoplens_collectors.jobs import slurm
from hoplens_collectors.jobs.tracker import JobTracker
from hoplens_collectors.sampling.rows import Row
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.telemetry import Telemetry

# squeue's names for sacct's columns.
_COLUMNS = {
    "JobID": "JobArrayID",
    "JobIDRaw": "JobID",
    "State": "State",
    "Start": "StartTime",
    "End": "EndTime",
    "NodeList": "NodeList",
    "AllocTRES": "tres-alloc",
    "User": "UserName",
    "Partition": "Partition",
    "JobName": "Name",
}
_REQUESTED = {"tres_per_node": "tres-per-node", "tres_per_job": "tres-per-job"}
"""Only squeue has these."""
_log = logging.getLogger(__name__)


def slurm_jobs(node: str, settings: Telemetry) -> JobTracker:
    def ask(columns: Collection[str], *command: str) -> list[Row]:
        lines = ["|".join(columns), *_run(command, settings.timeout_s).splitlines()]
        # What a user puts after a line break in a job's name must not spoil the list.
        whole = [f"{line}\n" for line in lines if line.count("|") >= len(columns) - 1]
        try:
            rows = slurm.read(TextFile(Path(command[0]), lambda: whole, time.time_ns(), settings))
        except InputError as error:
            raise OSError(str(error)) from error
        jobs = {(row["id"], row["start"]): row for row in rows}
        return [{k: v for k, v in job.items() if k not in ("node", "last_seen")} for job in jobs.values()]

    def current() -> list[Row]:
        columns = _REQUESTED | _COLUMNS
        layout = ":|,".join(columns.values()) + ":"
        return ask(columns, "squeue", "--noheader", "--all", f"--nodelist={node}", f"--Format={layout}")

    def endings(gone: list[Row]) -> list[Row]:
        ids = ",".join(job["uid"] for job in gone)
        try:
            return ask(
                _COLUMNS, "sacct", "-nPX", "--allusers", f"--jobs={ids}", f"--format={','.join(_COLUMNS)}"
            )
        except OSError as error:
            _log.debug("jobs are taken to have ended now, since %s", error)
            return []

    return JobTracker(current, endings)


def _run(command: tuple[str, ...], timeout_s: float) -> str:
    # A user's own defaults for these programs would filter the list.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SACCT_"))}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")
