"""GPUs: NVML, DCGM and the output of their tools."""
