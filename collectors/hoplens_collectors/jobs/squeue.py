"""One node's Slurm jobs, at a cost to the controller that follows those jobs and not the cluster's.

`squeue --nodelist` has the controller send every job, and filters them itself. Only `--jobs` with a single
id asks for less. So the ids come from the node's own processes and cgroups.
"""

import glob
import logging
import os
import re
import subprocess
import time
from collections.abc import Collection
from pathlib import Path

from hoplens_collectors.jobs import slurm
from hoplens_collectors.jobs.tracker import JobTracker
from hoplens_collectors.sampling.kernel_files import list_folder, read_text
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
_CGROUPS = ("system.slice/*slurmstepd.scope", "freezer/slurm*/uid_*")
_STEP = re.compile(r"slurmstepd: \[(\d+)\.")
_ASK_AGAIN_S = 300
"""How often to ask about a job whose processes are still there, which may have been suspended."""
_LISTED_PER_S = 5
"""Where Slurm's processes cannot be seen, whole lists are spaced out to this many rows a second."""
_log = logging.getLogger(__name__)


def slurm_jobs(node: str, settings: Telemetry, root: str = "") -> JobTracker:
    jobs = _NodeJobs(node, settings, root)
    return JobTracker(jobs.current, jobs.endings)


class _NodeJobs:
    def __init__(self, node: str, settings: Telemetry, root: str) -> None:
        self._node = node
        self._settings = settings
        self._root = root
        self._known: dict[str, tuple[list[Row], float]] = {}
        """By raw id: what squeue said, and when."""
        self._next_listing = 0.0

    def current(self) -> list[Row]:
        now, here = time.monotonic(), _local_ids(self._root)
        if here is None and now >= self._next_listing:
            every = self._squeue("--all")
            self._next_listing = now + len(every) / _LISTED_PER_S * (len(every) > 50)
            self._known = {job["uid"]: ([job], now) for job in every if job["node"] == self._node}
        else:
            # Between two steps, a job may have no process on this node.
            running = {id for id, (rows, _) in self._known.items() if any(map(_may_change, rows))}
            here = here or set()
            self._known = {id: self._job(id, now, id in here) for id in sorted(here | running)}
        jobs = (job for rows, _ in self._known.values() for job in rows)
        return [{k: v for k, v in job.items() if k not in ("node", "last_seen")} for job in jobs]

    def endings(self, gone: list[Row]) -> list[Row]:
        ids, columns = ",".join(job["uid"] for job in gone), ",".join(_COLUMNS)
        try:
            return self._ask(_COLUMNS, "sacct", "-nPX", "--allusers", f"--jobs={ids}", f"--format={columns}")
        except OSError as error:
            _log.debug("jobs are taken to have ended now, since %s", error)
            return []

    def _job(self, id: str, now: float, has_processes: bool) -> tuple[list[Row], float]:
        rows, asked = self._known.get(id, ([], 0.0))
        if rows and has_processes and now - asked < _ASK_AGAIN_S:
            return rows, asked
        try:
            # The id of an array gives all of its tasks. The job has a row for each of its nodes.
            rows = [job for job in self._squeue("--all", "--states=all", f"--jobs={id}") if job["uid"] == id]
        except OSError as error:
            if "Invalid job id" not in str(error):
                raise
            rows = []
        self._known[id] = rows[:1], now
        return self._known[id]

    def _squeue(self, *flags: str) -> list[Row]:
        columns = _REQUESTED | _COLUMNS
        return self._ask(columns, "squeue", "--noheader", *flags, f"--Format={':|,'.join(columns.values())}:")

    def _ask(self, columns: Collection[str], *command: str) -> list[Row]:
        lines = ["|".join(columns), *_run(command, self._settings.timeout_s).splitlines()]
        # What a user puts after a line break in a job's name must not spoil the list.
        whole = [f"{line}\n" for line in lines if line.count("|") >= len(columns) - 1]
        try:
            return slurm.read(TextFile(Path(command[0]), lambda: whole, time.time_ns(), self._settings))
        except InputError as error:
            raise OSError(str(error)) from error


def _may_change(job: Row) -> bool:
    return not job["end"] or job["state"] == "completing"


def _local_ids(root: str) -> set[str] | None:
    """None if nothing of Slurm shows, as in a container."""
    scopes = [path for scope in _CGROUPS for path in glob.glob(f"{glob.escape(root)}/sys/fs/cgroup/{scope}")]
    ids = {name[4:] for scope in scopes for name in list_folder(scope) if re.fullmatch(r"job_\d+", name)}
    visible = bool(ids)
    for pid in filter(str.isdigit, list_folder(f"{root}/proc")):
        # A command line is read under its process's memory lock, and a name is not.
        if read_text(f"{root}/proc/{pid}/comm") in ("slurmd", "slurmstepd"):
            visible = True
            ids.update(_STEP.findall(read_text(f"{root}/proc/{pid}/cmdline") or ""))
    return ids if visible else None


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
