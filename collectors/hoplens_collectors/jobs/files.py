"""Saved lists of jobs and pods."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from hoplens_collectors.discovery.files import cluster_in, history
from hoplens_collectors.jobs import slurm
from hoplens_collectors.sampling.rows import Row, Rows
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Record
from hoplens_schemas.records.engines import JOBS

MAX_JSON_CHARACTERS = 256 << 20
_JOB_LIST = re.compile(r'"jobs"\s*:\s*\[|"kind"\s*:\s*"(?:Pod|Service|EndpointSlice|Node)(?:List)?"')


def recognises(file: TextFile) -> bool:
    if not _is_json(file):
        return slurm.recognises(file)
    return any(_JOB_LIST.search(one + other) for one, other in pairwise(chain([""], file.blocks())))


def read(file: TextFile) -> Iterator[tuple[Record, Row]]:
    jobs, others = _read_json(file) if _is_json(file) else (slurm.read(file), [])
    yield from others
    for job in jobs:
        # The whole run is known at once, so the row counts from its start.
        job["time"] = job["start"]
        job.setdefault("last_seen", job["end"] or max(file.time_ns, job["start"]))
        yield JOBS, job


def _is_json(file: TextFile) -> bool:
    return next(filter(None, map(str.lstrip, file.blocks())), "").startswith("{")


def _read_json(file: TextFile) -> tuple[Iterable[Row], Rows]:
    """The jobs, and what else a list of pods tells."""
    if sum(map(len, file.blocks())) > MAX_JSON_CHARACTERS:
        raise InputError(
            f"{file.path}: over {MAX_JSON_CHARACTERS >> 20} MiB of JSON; list fewer jobs in each file"
        )
    try:
        document = json.loads("".join(file.blocks()))
        if "jobs" in document:
            return list(slurm.read_json(file, document)), []
        cluster = cluster_in(document)
        return list(cluster.jobs()), list(history(cluster))
    except json.JSONDecodeError as error:
        raise file.error(error.lineno, f"not valid JSON: {error.msg}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{file.path}: not a list of jobs as squeue, sacct or kubectl give it: {error!r:.120}"
        ) from None
