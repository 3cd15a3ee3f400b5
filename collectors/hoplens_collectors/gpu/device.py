"""One of NVML's handles. Every call may fail alone."""

import logging
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import pynvml as nvml

from hoplens_collectors.gpu.profiling import Profiler
from hoplens_collectors.sampling.rows import Row

_NEVER = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
# The binding's structures run Python code for each attribute that is read. This goes around it.
member = object.__getattribute__

_log = logging.getLogger(__name__)


class Device:
    """A GPU or MIG instance, which remembers the calls that it does not support."""

    def __init__(self, handle: Any, profiler: Profiler) -> None:
        self.handle = handle
        self.profiler = profiler
        self.facts: Row = {}
        self.lost = False
        self.has_processes = False
        self.unsupported: set[tuple[Any, ...]] = set()

    def ask(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """The answer, or None."""
        key = (call, arguments[0] if arguments and isinstance(arguments[0], int) else None)
        if key in self.unsupported:
            return None
        try:
            return call(self.handle, *arguments)
        except nvml.NVMLError as error:
            if error.value in _NEVER:
                self.unsupported.add(key)
            self.lost |= error.value == nvml.NVML_ERROR_GPU_IS_LOST
            return None

    def memory(self) -> Row:
        # Version 2 leaves out what the driver reserves, as nvidia-smi and DCGM do.
        memory = self.ask(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2)
        memory = memory or self.ask(nvml.nvmlDeviceGetMemoryInfo)
        if memory is None:
            return {}
        return {"memory_used_bytes": member(memory, "used"), "memory_total_bytes": member(memory, "total")}

    def fields(self, query: list[tuple[int, int]]) -> dict[int, int]:
        values = {}
        for (field, _), answer in zip(
            query, self.ask(nvml.nvmlDeviceGetFieldValues, query) or (), strict=False
        ):
            kind = member(answer, "valueType")
            if member(answer, "nvmlReturn") == nvml.NVML_SUCCESS and kind < len(_UNION_MEMBERS):
                values[field] = getattr(member(answer, "value"), _UNION_MEMBERS[kind])
        return values


def mig_instances(gpu: Device) -> Iterator[tuple[int, Any]]:
    mode = gpu.ask(nvml.nvmlDeviceGetMigMode)
    slots = gpu.ask(nvml.nvmlDeviceGetMaxMigDeviceCount) if mode and mode[0] else 0
    for slot in range(slots or 0):
        try:
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu.handle, slot)
            yield nvml.nvmlDeviceGetGpuInstanceId(handle), handle
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_NO_PERMISSION:
                _say_mig_is_hidden()


@cache
def _say_mig_is_hidden() -> None:
    _log.warning(
        "MIG instances are hidden: a container needs NVIDIA_MIG_MONITOR_DEVICES=all and CAP_SYS_ADMIN"
    )
