"""Slurm's jobs, from what sacct and squeue print."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hoplens_collectors.jobs.hostlist import expand
from hoplens_collectors.jobs.ids import job_id
from hoplens_collectors.sampling.rows import Row
from hoplens_collectors.sampling.tables import Table
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError

Cells = Mapping[str, str]

MAX_ROWS = 1_000_000
"""One for each job and node. A line of a few bytes can name 100,000 nodes."""

# The headings of sacct and squeue, in lower case, under sacct's names.
_ALIASES = {
    "name": "jobname",
    "st": "state",
    "start_time": "start",
    "end_time": "end",
    "time": "elapsed",
    "nodelist(reason)": "nodelist",
    "tres_alloc": "alloctres",
}
_STATES = {"r": "running", "pd": "pending", "cg": "completing", "s": "suspended", "cf": "configuring"}
# squeue gives the time limit of these as their end.
_NOT_ENDED = ("running", "suspended", "configuring")
_UNSET = ("", "unknown", "none", "n/a", "(null)", "none assigned", "invalid")
_IDS = ("jobid", "jobidraw")
_COMPLAINT = re.compile(r"\w+: ")
_DURATION = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,3}):)?(\d{1,3}):(\d\d)")
_GPUS = re.compile(r"(?:^|,)(?:gres[/:])?gpu(:(?!\d+(?:$|[,(]))[^=:,(]+)?(?:[=:](\d{1,9}))?(?=$|[,(])")


def recognises(file: TextFile) -> bool:
    return any(_is_header(re.split(r'[\s,;|#"]+', line)) for line in file.head)


def read(file: TextFile) -> list[Row]:
    """One row per job and node. Steps count as their job, and jobs that never started are left out."""
    times = Times(file)
    jobs: dict[tuple[str, str, int], Row] = {}
    from_steps: dict[tuple[str, str], Row] = {}
    made = itertools.count(1)
    listed: set[str] = set()
    for number, cells in _lines(file):
        if "nodelist" not in cells or not cells.keys() & {"start", "elapsed"}:
            raise InputError(
                f"{file.path}: the jobs have no nodes or times: "
                "use sacct -P -o JobID,JobName,User,Partition,State,Start,End,NodeList,AllocTRES"
            )
        try:
            cells = {**cells, **{name: job_id(cells, name, listed) for name in _IDS if cells.get(name)}}
            listed.update(cells.get(name, "") for name in _IDS)
            for job in _rows(file, times, cells, made):
                if "." in cells["jobid"]:
                    _add_step(from_steps.setdefault((job["id"], job["node"]), job), job)
                else:
                    jobs[job["id"], job["node"], job["start"]] = job
        except ValueError as error:
            raise file.error(number, error) from None
    return [*jobs.values(), *(job for job in from_steps.values() if job["id"] not in listed)]


def read_json(file: TextFile, document: Mapping[str, Any]) -> Iterator[Row]:
    """`squeue --json` or `sacct --json`. Since Slurm 23.02 a number may be a table and a state a list."""
    times, made = Times(file), itertools.count(1)
    for job in document["jobs"]:
        span = job.get("time") if isinstance(job.get("time"), dict) else {}
        state = job.get("job_state") or job.get("state", {}).get("current") or ""
        array, task = _number(job.get("array_job_id")), _number(job.get("array_task_id"))
        allocated = (
            f"{t['type']}/{t['name']}={t['count']}" for t in job.get("tres", {}).get("allocated", ())
        )
        cells = {
            "jobid": f"{array}_{task}" if array and task is not None else job["job_id"],
            "jobidraw": job["job_id"],
            "jobname": job.get("name"),
            "user": job.get("user_name") or job.get("user"),
            "partition": job.get("partition"),
            "state": state[0] if isinstance(state, list) else state,
            "start": _number(job.get("start_time", span.get("start"))),
            "end": _number(job.get("end_time", span.get("end"))),
            "nodelist": job.get("nodes"),
            "alloctres": job.get("tres_alloc_str") or ",".join(allocated),
            "tres_per_node": job.get("tres_per_node"),
            "tres_per_job": job.get("tres_per_job"),
        }
        yield from _rows(file, times, {name: str(value or "") for name, value in cells.items()}, made)


def _number(value: Any) -> Any:
    return (value.get("number") if value.get("set") else None) if isinstance(value, dict) else value


def _is_header(cells: list[str]) -> bool:
    names = {cell.lower() for cell in cells}
    return bool(names & {"jobid", "jobidraw"} and names & {"state", "st", "start", "start_time", "nodelist"})


def _lines(file: TextFile) -> Iterator[tuple[int, Cells]]:
    table = Table.find(file, _is_header, free_text=("JobName", "NAME"))
    for number, header, cells in table.rows() if table else _aligned(file):
        names = (_ALIASES.get(name.lower(), name.lower()) for name in header)
        given = {name: "" if c.lower() in _UNSET else c for name, c in zip(names, cells, strict=False)}
        given = {"jobid": given.get("jobidraw", "")} | given
        if given["jobid"][:1].isdigit():
            yield number, given
        else:
            file.leave_out(number, " ".join(cells))


def _aligned(file: TextFile) -> Iterator[tuple[int, list[str], list[str]]]:
    """The tables for the eye: sacct's, whose columns a line of dashes marks, and squeue's."""
    header: list[str] = []
    spans: list[tuple[int, int]] = []
    for number, line in file.numbered():
        if _is_header(line.split()):
            header = line.split()
        elif header and not line.strip("- "):
            spans = [dashes.span() for dashes in re.finditer("-+", line)]
        elif header:
            cells = [line[a:b].strip() for a, b in spans] or line.split(maxsplit=len(header) - 1)
            shifted = not spans and " " in cells[-1].strip() and not cells[-1].startswith("(")
            if _COMPLAINT.match(line):
                file.leave_out(number, line)
            elif len(cells) != len(header) or shifted:
                raise file.error(number, "the columns cannot be told apart: use sacct -P, or squeue --json")
            else:
                yield number, header, cells


def _rows(file: TextFile, times: Times, cells: Cells, made: Iterator[int]) -> list[Row]:
    state = cells.get("state", "").partition(" ")[0].rstrip("+").lower()
    state = _STATES.get(state, state)
    nodelist = cells["nodelist"]
    if state == "pending" or nodelist.lower() in _UNSET or nodelist.startswith("("):
        return []
    elapsed = _duration_ns(cells.get("elapsed", ""))
    end = times.parse(cells["end"]) if cells.get("end") and state not in _NOT_ENDED else None
    if cells.get("start"):
        start = times.parse(cells["start"])
    elif "start" in cells or elapsed is None:
        return []
    elif end or state in _NOT_ENDED:
        start = (end or file.time_ns) - elapsed
    else:
        raise ValueError("a job that has ended needs a Start or an End column")
    if end is None and elapsed is not None and state and state not in (*_NOT_ENDED, "completing"):
        end = start + elapsed
    nodes = expand(nodelist)
    if any(next(made) > MAX_ROWS for _ in nodes):
        raise ValueError(
            f"over {MAX_ROWS:,} pairs of job and node; list fewer jobs in each file, or use sacct -X"
        )
    job = {
        "start": start,
        "end": end,
        "last_seen": end or (max(file.time_ns, start) if elapsed is None else start + elapsed),
        "scheduler": "slurm",
        "id": cells["jobid"].partition(".")[0],
        "uid": (cells.get("jobidraw") or cells["jobid"]).partition(".")[0],
        "name": cells.get("jobname") or None,
        "user": cells.get("user") or None,
        "group": cells.get("partition") or None,
        "state": state or ("ended" if end else "running"),
        "gpus": _gpus_per_node(cells, len(nodes)),
    }
    return [job | {"node": node} for node in nodes]


def _add_step(job: Row, step: Row) -> None:
    """A step's name is not its job's, and a job runs as long as any step does."""
    job["name"] = None
    job["start"] = min(job["start"], step["start"])
    job["gpus"] = max((n for n in (job["gpus"], step["gpus"]) if n is not None), default=None)
    if job["end"] is not None and (step["end"] is None or step["end"] > job["end"]):
        job |= {"end": step["end"], "state": step["state"]}
    job["last_seen"] = max(job["last_seen"], step["last_seen"])


def _duration_ns(text: str) -> int | None:
    parts = _DURATION.fullmatch(text)
    if parts is None:
        return None
    return SECOND * sum(
        int(n or 0) * unit for n, unit in zip(parts.groups(), (86_400, 3600, 60, 1), strict=True)
    )


def _gpus_per_node(cells: Cells, nodes: int) -> int | None:
    """Slurm gives the job's total, and again by model. Where that does not divide evenly it is unknown.

    No mention is not zero, since only a cluster that accounts for GPUs lists them among what is allocated.
    """
    for name, spread in (("alloctres", nodes), ("tres_per_node", 1), ("tres_per_job", nodes)):
        if found := _GPUS.findall(cells.get(name, "")):
            counts = {model: int(count or 1) for model, count in found}
            count = counts.get("", sum(counts.values()))
            return count // spread if spread and count % spread == 0 else None
    return None
