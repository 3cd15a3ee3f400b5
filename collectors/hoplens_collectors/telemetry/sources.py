"""The sources of `collect host`. None asks a server that the user has not named."""

from collections.abc import Callable
from functools import partial

from hoplens_collectors.host.interrupts import Interrupts
from hoplens_collectors.host.pcie import Pcie
from hoplens_collectors.host.system import System
from hoplens_collectors.jobs.kubernetes import kubernetes_jobs
from hoplens_collectors.jobs.squeue import slurm_jobs
from hoplens_collectors.jobs.tracker import JobTracker, owner_of
from hoplens_collectors.rnic.pause import Pauses
from hoplens_collectors.rnic.sysfs import Rnics
from hoplens_collectors.sampling.rows import AbsentError, Rows, Source
from hoplens_collectors.storage.block import Disks
from hoplens_collectors.storage.nfs import NfsMounts
from hoplens_collectors.telemetry.exporters import Endpoint
from hoplens_collectors.telemetry.runner import Runner
from hoplens_schemas.site.telemetry import Telemetry

_JOBS_EVERY_S = 15
_SLOW_EVERY_S = 30


def host_runners(root: str, node: str, scheduler_node: str, settings: Telemetry) -> list[Runner]:
    """Where two sources describe one device, the earlier one's values win."""
    trackers: dict[str, JobTracker] = {}
    if settings.slurm:
        trackers["slurm"] = slurm_jobs(scheduler_node.partition(".")[0], settings, root)
    if settings.kubernetes:
        trackers["kubernetes"] = kubernetes_jobs(scheduler_node, settings.kubernetes, settings.timeout_s)
    return [
        Runner("system", System(root)),
        Runner("disks", Disks(root)),
        Runner("nfs", NfsMounts(root)),
        # On RoCE, the RDMA device's counters of physical errors stay at 0.
        Runner("pause", Pauses(root)),
        Runner("rnic", Rnics(root)),
        Runner("nvml", _LateNvml(partial(owner_of, root, list(trackers.values())), root)),
        Runner("pcie", Pcie(root), _SLOW_EVERY_S),
        Runner("interrupts", Interrupts(root), _SLOW_EVERY_S),
        *(Runner(name, tracker, _JOBS_EVERY_S) for name, tracker in trackers.items()),
        *(
            Runner(f"scrape:{name}", Endpoint(name, s, settings), s.interval_s or 0, apart=bool(s.interval_s))
            for name, s in settings.scrape.items()
            if s.node in (None, node)
        ),
    ]


class _LateNvml:
    """Imports the binding at the first sample, so that an install without it lacks only this source."""

    def __init__(self, owner: Callable[[int], str | None], root: str) -> None:
        self._owner = owner
        self._root = root
        self._source: Source | None = None

    def __call__(self) -> Rows:
        if self._source is None:
            try:
                from hoplens_collectors.gpu.nvml import Nvml
            except ModuleNotFoundError as error:
                raise AbsentError("nvidia-ml-py is not installed") from error
            self._source = Nvml(self._owner, self._root)
        return self._source()
