"""SM, tensor and PCIe activity through NVML's GPM, which Hopper and later have.

`nvmlDeviceGetPcieThroughput` is not used: it blocks for 20 ms a call while it holds the driver's lock.
"""

import contextlib
from typing import Any

import pynvml as nvml

from hoplens_collectors.gpu.facts import MIB
from hoplens_collectors.sampling.rows import Row, share

_LEAST_INTERVAL_S = 0.1
_PERCENTS = {
    "graphics_active": nvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    "sm_active": nvml.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy": nvml.NVML_GPM_METRIC_SM_OCCUPANCY,
    "tensor_active": nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "dram_active": nvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
}
_METRICS = _PERCENTS | {
    "pcie_tx_bytes_per_s": nvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
    "pcie_rx_bytes_per_s": nvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
}
_member = object.__getattribute__


class Profiler:
    """Activity of a GPU, or of one of its MIG instances, between two samples."""

    def __init__(self, gpu: Any, instance: int | None = None) -> None:
        self._gpu = gpu
        self._instance = instance
        self._samples: list[Any] = []
        self._taken: float | None = None
        self._query = nvml.c_nvmlGpmMetricsGet_t()
        self._query.version = nvml.NVML_GPM_METRICS_GET_VERSION
        self._query.numMetrics = len(_METRICS)
        self._answers = dict(zip(_METRICS, self._query.metrics, strict=False))
        for name, answer in self._answers.items():
            answer.metricId = _METRICS[name]
        with contextlib.suppress(nvml.NVMLError):
            if nvml.nvmlGpmQueryDeviceSupport(gpu).isSupportedDevice:
                self._samples = [nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()]

    def sample(self, now: float) -> Row:
        if not self._samples or (self._taken is not None and now - self._taken <= _LEAST_INTERVAL_S):
            return {}
        self._samples.reverse()
        had_sample, self._taken = self._taken is not None, None
        try:
            if self._instance is None:
                nvml.nvmlGpmSampleGet(self._gpu, self._samples[1])
            else:
                nvml.nvmlGpmMigSampleGet(self._gpu, self._instance, self._samples[1])
            self._taken = now
            if not had_sample:
                return {}
            self._query.sample1, self._query.sample2 = self._samples
            nvml.nvmlGpmMetricsGet(self._query)
        except nvml.NVMLError:
            return {}
        return {
            name: share(value / 100) if name in _PERCENTS else value * MIB
            for name, answer in self._answers.items()
            if _member(answer, "nvmlReturn") == nvml.NVML_SUCCESS and (value := _member(answer, "value")) >= 0
        }

    def close(self) -> None:
        while self._samples:
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlGpmSampleFree(self._samples.pop())
