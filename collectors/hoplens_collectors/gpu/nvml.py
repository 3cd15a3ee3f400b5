"""GPUs through NVML. Every call may fail alone, and a GPU may be lost or come back."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml as nvml

from hoplens_collectors.gpu.facts import pci_address, throttling
from hoplens_collectors.gpu.profiling import Profiler
from hoplens_collectors.gpu.xids import xid_event
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.rows import AbsentError, Row, Rows, share, total
from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES

_REFRESH_S = 10
"""How often to ask for what rarely changes: the list of GPUs, MIG, limits and processes."""
_RETRY_S = 30
_MAX_EVENTS = 256
_OFF_THE_BUS = 79
_NEVER = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_NO_DRIVER = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)

_ALL_LINKS = 0xFFFFFFFF
_NVLINK_ERRORS = (
    nvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
    nvml.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
    nvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
    nvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
)
_NVLINK_KIB = (nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX)
_FIELDS = (
    nvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL,
    nvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL,
    nvml.NVML_FI_DEV_MEMORY_TEMP,
    nvml.NVML_FI_DEV_PCIE_REPLAY_COUNTER,
    *_NVLINK_ERRORS,
    *_NVLINK_KIB,
)
_QUERY = [(field, _ALL_LINKS if field in _NVLINK_KIB else 0) for field in _FIELDS]
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
# The binding's structures run Python code for each attribute that is read. This goes around it.
_member = object.__getattribute__

Owner = Callable[[int], str | None]
"""The job or pod that a process belongs to."""


class _Device:
    """A GPU or MIG instance, which remembers the calls that it does not support."""

    def __init__(self, handle: Any, profiler: Profiler) -> None:
        self.handle = handle
        self.profiler = profiler
        self.facts: Row = {}
        self.lost = False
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
        return {"memory_used_bytes": _member(memory, "used"), "memory_total_bytes": _member(memory, "total")}

    def fields(self) -> dict[int, int]:
        values = {}
        for field, answer in zip(
            _FIELDS, self.ask(nvml.nvmlDeviceGetFieldValues, _QUERY) or (), strict=False
        ):
            kind = _member(answer, "valueType")
            if _member(answer, "nvmlReturn") == nvml.NVML_SUCCESS and kind < len(_UNION_MEMBERS):
                values[field] = getattr(_member(answer, "value"), _UNION_MEMBERS[kind])
        return values


class Nvml:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._devices: dict[tuple[str, str], _Device] = {}
        self._counters = Counters(wrap=False)
        self._events: Any = None
        self._started = False
        self._problem: Exception | None = None
        self._next_refresh = 0.0

    def __call__(self) -> Rows:
        now = time.monotonic()
        if now >= self._next_refresh:
            self._problem = self._try_refresh()
            self._next_refresh = now + (_RETRY_S if self._problem else _REFRESH_S)
        if self._problem:
            raise self._problem.with_traceback(None)
        self._counters.start_round(now)
        events = set(self._xids())
        rows: Rows = []
        for key, device in list(self._devices.items()):
            row = device.facts | device.memory() | ({} if key[1] else self._whole_gpu(key[0], device))
            row |= device.profiler.sample(now)
            if device.lost:
                events.add((key[0], _OFF_THE_BUS))
                self._devices.pop(key).profiler.close()
            else:
                rows.append((GPU_SAMPLES, row))
        return rows + [(GPU_EVENTS, xid_event(uuid, xid, "nvml")) for uuid, xid in sorted(events)]

    def _whole_gpu(self, uuid: str, gpu: _Device) -> Row:
        fields = gpu.fields()
        change = self._counters.change(uuid, fields)
        busy = gpu.ask(nvml.nvmlDeviceGetUtilizationRates)
        reasons = gpu.ask(nvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:
            reasons = gpu.ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return throttling(reasons) | {
            "interval_s": change.seconds,
            "utilization": busy and share(_member(busy, "gpu") / 100),
            "memory_busy": busy and share(_member(busy, "memory") / 100),
            "power_watts": _scaled(gpu.ask(nvml.nvmlDeviceGetPowerUsage), 0.001),
            "temperature_c": _scaled(gpu.ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)),
            # A GPU without the sensor says 0.
            "memory_temperature_c": _scaled(fields.get(nvml.NVML_FI_DEV_MEMORY_TEMP) or None),
            "sm_clock_mhz": _scaled(gpu.ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)),
            "memory_clock_mhz": _scaled(gpu.ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM)),
            "pcie_generation": gpu.ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration),
            "pcie_width": gpu.ask(nvml.nvmlDeviceGetCurrPcieLinkWidth),
            "pcie_replays": change.count(nvml.NVML_FI_DEV_PCIE_REPLAY_COUNTER),
            "nvlink_rx_bytes_per_s": change.rate(_NVLINK_KIB[0], 1024),
            "nvlink_tx_bytes_per_s": change.rate(_NVLINK_KIB[1], 1024),
            "nvlink_errors": total(change.count(field) for field in _NVLINK_ERRORS if field in fields),
            "ecc_corrected_total": fields.get(nvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL),
            "ecc_uncorrected_total": fields.get(nvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL),
        }

    def _try_refresh(self) -> Exception | None:
        try:
            if not self._started:
                nvml.nvmlInit()
                self._started = True
                with contextlib.suppress(nvml.NVMLError):
                    self._events = nvml.nvmlEventSetCreate()
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            return (AbsentError if error.value in _NO_DRIVER else OSError)(str(error))
        before, self._devices = self._devices, {}
        problem: Exception = AbsentError("NVML lists no GPU")
        for index in range(count):
            try:
                self._add_gpu(index, before)
            except nvml.NVMLError as error:
                problem = OSError(f"GPU {index}: {error}")
                # Asked once more, so that a GPU that has just been lost is reported as lost.
                for key, device in before.items():
                    if device.facts.get("gpu_index") == index:
                        self._devices.setdefault(key, device)
        for key in before.keys() - self._devices.keys():
            before[key].profiler.close()
        return None if self._devices else problem

    def _add_gpu(self, index: int, before: dict[tuple[str, str], _Device]) -> None:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid = nvml.nvmlDeviceGetUUID(handle)
        gpu = before.get((uuid, ""))
        if gpu is None:
            gpu = _Device(handle, Profiler(handle))
            if self._events is not None:
                gpu.ask(nvml.nvmlDeviceRegisterEvents, nvml.nvmlEventTypeXidCriticalError, self._events)
        gpu.handle = handle
        # Turning MIG or ECC on or off changes what it supports.
        gpu.unsupported.clear()
        self._devices[uuid, ""] = gpu
        pci = gpu.ask(nvml.nvmlDeviceGetPciInfo)
        identity = {
            "uuid": uuid,
            "gpu_index": index,
            "model": gpu.ask(nvml.nvmlDeviceGetName),
            "pci_address": pci and pci_address(pci.busId),
            "source": "nvml",
        }
        gpu.facts = identity | {
            "mig_instance": "",
            "power_limit_watts": _scaled(gpu.ask(nvml.nvmlDeviceGetEnforcedPowerLimit), 0.001),
            "pcie_max_generation": gpu.ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration),
            "pcie_max_width": gpu.ask(nvml.nvmlDeviceGetMaxPcieLinkWidth),
            "jobs": self._jobs(gpu),
        }
        for instance, mig_handle in _mig_instances(gpu):
            key = (uuid, str(instance))
            device = self._devices.get(key) or before.get(key) or _Device(None, Profiler(handle, instance))
            device.handle = mig_handle
            profile = (device.ask(nvml.nvmlDeviceGetName) or "").partition(" MIG ")[2] or None
            device.facts = identity | {"mig_instance": key[1], "mig_profile": profile}
            device.facts["jobs"] = self._jobs(device)
            self._devices[key] = device

    def _jobs(self, device: _Device) -> list[str]:
        processes = device.ask(nvml.nvmlDeviceGetComputeRunningProcesses) or ()
        return sorted({job for process in processes if (job := self._owner(process.pid))})

    def _xids(self) -> Iterator[tuple[str, int]]:
        for _ in range(_MAX_EVENTS if self._events is not None else 0):
            try:
                event = nvml.nvmlEventSetWait(self._events, 0)
            except nvml.NVMLError:
                return
            for (uuid, instance), device in self._devices.items():
                if not instance and bytes(device.handle) == bytes(_member(event, "device")):
                    yield uuid, event.eventData


def _mig_instances(gpu: _Device) -> Iterator[tuple[int, Any]]:
    mode = gpu.ask(nvml.nvmlDeviceGetMigMode)
    slots = gpu.ask(nvml.nvmlDeviceGetMaxMigDeviceCount) if mode and mode[0] else 0
    for slot in range(slots or 0):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu.handle, slot)
            yield nvml.nvmlDeviceGetGpuInstanceId(handle), handle


def _scaled(value: float | None, scale: float = 1.0) -> float | None:
    return None if value is None else value * scale
