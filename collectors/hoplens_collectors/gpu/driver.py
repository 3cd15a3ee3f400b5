"""Opening NVML, wherever and whenever the driver appears, and closing it so that the driver can go."""

import contextlib
import ctypes
import glob

import pynvml as nvml

_LIBRARY = "libnvidia-ml.so.1"
# The GPU Operator's driver container, GKE's installer, and the machine's own packages.
_FOLDERS = [
    f"{root}/{folder}"
    for root in ("run/nvidia/driver/usr", "home/kubernetes/bin/nvidia", "usr")
    for folder in ("lib64", "lib/*-linux-gnu")
]


def open_driver(root: str) -> None:
    """Raises NVMLError. A container that started before the driver was given no library, and seeks one."""
    try:
        _start()
    except nvml.NVMLError as error:
        if error.value not in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH):
            raise
        for folder in _FOLDERS:
            for path in glob.glob(f"{glob.escape(root)}/{folder}/{_LIBRARY}"):
                with contextlib.suppress(OSError):
                    nvml.nvmlLib = ctypes.CDLL(path)
                    return _start()
        raise


def close_driver() -> None:
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlShutdown()


def _start() -> None:
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        # A library works only with its own version of the driver, so the next try must load it anew.
        if library := nvml.nvmlLib:
            ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
            nvml.nvmlLib = None
            nvml._nvmlGetFunctionPointer_cache.clear()
        raise
