"""GPUs through NVML. Every call may fail alone, and a GPU may be lost or come back."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from hoplens_collectors.gpu.device import Device, member, mig_instances
from hoplens_collectors.gpu.driver import close_driver, open_driver
from hoplens_collectors.gpu.facts import pci_address, throttling
from hoplens_collectors.gpu.profiling import Profiler
from hoplens_collectors.gpu.xids import OFF_THE_BUS, RECOVERY_CHANGED, xid_event
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.rows import AbsentError, Row, Rows, share, total
from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES

_REFRESH_S = 10
"""How often to ask for what rarely changes: the list of GPUs, MIG, limits and processes."""
_RETRY_S = 30
_MAX_EVENTS = 256
_IDLE_S = 60
"""Once no GPU has had work for this long, as before a reset or an upgrade, the driver is kept closed."""
_CLOSED_S = 20
"""It is then opened this often, for one sample."""
_IDLE_BYTES = 1 << 30
_RECOVERY_ACTION = 230
"""NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings lack."""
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

Owner = Callable[[int], str | None]
"""The job or pod that a process belongs to."""


class Nvml:
    def __init__(self, owner: Owner, root: str = "") -> None:
        self._owner = owner
        self._root = root
        self._devices: dict[tuple[str, str], Device] = {}
        self._answering: dict[int, str] = {}
        """The UUID of each index, as long as that GPU is not known to be lost."""
        self._counters = Counters(wrap=False)
        self._events: Any = None
        self._lost: set[str] = set()
        self._is_open = False
        self._problem: Exception | None = None
        self._next_refresh = 0.0
        self._busy_at = time.monotonic()

    def __call__(self) -> Rows:
        now = time.monotonic()
        if now >= self._next_refresh:
            self._problem = self._try_refresh()
            self._next_refresh = now + (_RETRY_S if self._problem else _REFRESH_S)
        samples = self._samples(now) if self._devices else []
        rows: Rows = [(GPU_SAMPLES, row) for row in samples] + [(GPU_EVENTS, row) for row in self._xids()]
        if any(map(_is_busy, samples)) or any(device.has_processes for device in self._devices.values()):
            self._busy_at = now
        if self._is_open and (self._problem or now - self._busy_at >= _IDLE_S):
            self._close()
            self._next_refresh = now + _CLOSED_S
        if self._problem and not rows:
            raise self._problem.with_traceback(None)
        return rows

    def _samples(self, now: float) -> list[Row]:
        self._counters.start_round(now)
        rows = []
        for key, device in list(self._devices.items()):
            row = device.facts | device.memory() | ({} if key[1] else self._whole_gpu(key[0], device))
            row |= device.profiler.sample(now)
            if device.lost:
                self._note_lost(row["gpu_index"])
                self._devices.pop(key).profiler.close()
            else:
                rows.append(row)
        return rows

    def _note_lost(self, index: int) -> None:
        if uuid := self._answering.pop(index, None):
            self._lost.add(uuid)

    def _close(self) -> None:
        while self._devices:
            self._devices.popitem()[1].profiler.close()
        if self._events is not None:
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlEventSetFree(self._events)
        close_driver()
        self._events, self._is_open = None, False

    def _whole_gpu(self, uuid: str, gpu: Device) -> Row:
        fields = gpu.fields(_QUERY)
        change = self._counters.change(uuid, fields)
        busy = gpu.ask(nvml.nvmlDeviceGetUtilizationRates)
        reasons = gpu.ask(nvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:
            reasons = gpu.ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return throttling(reasons) | {
            "interval_s": change.seconds,
            "utilization": busy and share(member(busy, "gpu") / 100),
            "memory_busy": busy and share(member(busy, "memory") / 100),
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
            if not self._is_open:
                open_driver(self._root)
                self._is_open = True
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
                if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                    self._note_lost(index)
        for key in before.keys() - self._devices.keys():
            before[key].profiler.close()
        return None if self._devices else problem

    def _add_gpu(self, index: int, before: dict[tuple[str, str], Device]) -> None:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid = nvml.nvmlDeviceGetUUID(handle)
        gpu = before.get((uuid, ""))
        if gpu is None:
            gpu = Device(handle, Profiler(handle))
            if self._events is not None:
                gpu.ask(nvml.nvmlDeviceRegisterEvents, nvml.nvmlEventTypeXidCriticalError, self._events)
        gpu.handle = handle
        # Turning MIG or ECC on or off changes what it supports.
        gpu.unsupported.clear()
        self._devices[uuid, ""], self._answering[index] = gpu, uuid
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
        for instance, mig_handle in mig_instances(gpu):
            key = (uuid, str(instance))
            device = self._devices.get(key) or before.get(key) or Device(None, Profiler(handle, instance))
            device.handle = mig_handle
            profile = (device.ask(nvml.nvmlDeviceGetName) or "").partition(" MIG ")[2] or None
            device.facts = identity | {"mig_instance": key[1], "mig_profile": profile}
            device.facts["jobs"] = self._jobs(device)
            self._devices[key] = device

    def _jobs(self, device: Device) -> list[str]:
        processes = device.ask(nvml.nvmlDeviceGetComputeRunningProcesses) or ()
        device.has_processes = bool(processes)
        return sorted({job for process in processes if (job := self._owner(process.pid))})

    def _xids(self) -> list[Row]:
        """An event has no text, so the driver is asked what XID 154 has changed its recovery action to."""
        found: dict[tuple[str, int], int | None] = {(uuid, OFF_THE_BUS): None for uuid in self._lost}
        self._lost.clear()
        for _ in range(_MAX_EVENTS if self._events is not None else 0):
            try:
                event = nvml.nvmlEventSetWait(self._events, 0)
            except nvml.NVMLError:
                break
            for (uuid, instance), device in self._devices.items():
                if not instance and bytes(device.handle) == bytes(member(event, "device")):
                    fields = (
                        device.fields([(_RECOVERY_ACTION, 0)]) if event.eventData == RECOVERY_CHANGED else {}
                    )
                    found[uuid, event.eventData] = fields.get(_RECOVERY_ACTION)
        return [xid_event(*key, "nvml", recovery=found[key]) for key in sorted(found)]


def _is_busy(row: Row) -> bool:
    """In a container, the driver may not list the processes of others."""
    return bool(row.get("utilization") or row.get("memory_used_bytes", 0) > _IDLE_BYTES)


def _scaled(value: float | None, scale: float = 1.0) -> float | None:
    return None if value is None else value * scale
