"""Telemetry rows and matched requests for tests of the join. Times are seconds after T0."""

from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.engines import ENGINE_SAMPLES, JOBS
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_schemas.records.requests import MATCHED_REQUESTS
from tests.support.rows import T0

__all__ = ["T0", "at", "engine", "gpu", "job", "matched", "sample"]


def at(seconds):
    return T0 + round(seconds * SECOND)


def sample(record, seconds, **values):
    return record, {"time": at(seconds), "node": "gpu-1"} | values


def gpu(seconds, uuid, source="nvml", **values):
    return sample(GPU_SAMPLES, seconds, uuid=uuid, mig_instance="", source=source, **{"jobs": []} | values)


def engine(seconds, instance="", **values):
    return sample(ENGINE_SAMPLES, seconds, engine="vllm", instance=instance, model="m", **values)


def job(name, *, start, seen, end=None, **values):
    span = {"start": at(start), "end": end and at(end), "last_seen": at(end or seen)}
    return sample(JOBS, seen, id=name, scheduler="slurm", state="running", **span, **values)


def matched(start, took=1, **values):
    """A request with nothing but its times and place. Its id follows its start."""
    blanks = {"timestamp[ns, tz=UTC]": at(start), "string": "", "bool": False, "list<item: string>": []}
    row = {f.name: blanks.get(str(f.type), 0) for f in MATCHED_REQUESTS.arrow if not f.nullable}
    row |= {"id": at(start), "time": at(start + took), "node": "gpu-1", "kind": "stream"}
    return MATCHED_REQUESTS, row | values
