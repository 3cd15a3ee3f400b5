"""From a scheduler's successive lists to rows of `jobs`, and from a process to its job."""

import re
import time
from collections.abc import Callable, Iterable, Mapping

from hoplens_collectors.sampling.kernel_files import read_text
from hoplens_collectors.sampling.rows import Row, Rows
from hoplens_schemas.records.engines import JOB_REPEAT_NS, JOBS

_SLURM_JOB = re.compile(r"/job_(\d+)\b")
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


class JobTracker:
    """Reports a job when it changes, and now and then while it runs, so that a dead collector shows."""

    def __init__(
        self,
        current: Callable[[], Iterable[Row]],
        endings: Callable[[list[Row]], Iterable[Row]] | None = None,
    ) -> None:
        """`endings` gives what the scheduler still knows of jobs that have left its list."""
        self._current = current
        self._endings = endings
        self._jobs: dict[tuple[str, int], tuple[Row, int]] = {}
        self.ids: Mapping[str, str] = {}
        """The id of each listed job, by its uid."""

    def __call__(self) -> Rows:
        listed = {(job["id"], job["start"]): job for job in self._current()}
        now = time.time_ns()
        before, self._jobs = self._jobs, {}
        rows = []
        for key, job in listed.items():
            last, sent = before.pop(key, (None, 0))
            if job != last or (job["end"] is None and now - sent >= JOB_REPEAT_NS):
                rows.append(job)
                sent = now
            self._jobs[key] = job, sent
        gone = [job for job, _ in before.values() if job["end"] is None]
        known = self._endings(gone) if gone and self._endings else ()
        endings = {(job["id"], job["start"]): job for job in known if job["end"]}
        for job in gone:
            ending = endings.get((job["id"], job["start"]), {"end": now, "state": "ended"})
            rows.append(job | {"end": ending["end"], "state": ending["state"]})
        self.ids = {job["uid"]: job["id"] for job in listed.values()}
        return [(JOBS, job | {"last_seen": job["end"] or now}) for job in rows]


def owner_of(root: str, trackers: Iterable[JobTracker], pid: int) -> str | None:
    """By the process's cgroup: the job's id if a scheduler has listed it, else its raw id or pod UID."""
    cgroup = read_text(f"{root}/proc/{pid}/cgroup") or ""
    found = _SLURM_JOB.search(cgroup) or _POD.search(cgroup)
    if found is None:
        return None
    uid = found[1].replace("_", "-")
    return next((tracker.ids[uid] for tracker in trackers if uid in tracker.ids), uid)
