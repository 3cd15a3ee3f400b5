"""Keeping freed memory for the next step.

The kernel clears each page that comes back to a process, and a step would get most of its pages that way.
"""

import asyncio
import ctypes
import gc
import os
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEPT_BYTES = 512 << 20
_LARGEST_KEPT_BYTES = 2 << 20
"""Larger blocks, such as checkpoints, would leave holes that double the heap."""
_GIVE_BACK_S = 15
_OBJECTS_PER_COLLECTION = 100_000
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Make one heap serve all threads and libraries. Call it before Arrow loads or a thread starts."""
    if _GLIBC:
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)


def collect_garbage_rarely() -> None:
    """A step makes many short-lived objects, which would set off scans of all that the libraries hold."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


async def give_back_now_and_then() -> None:
    """So that a backlog does not leave the worker large for good."""
    while True:
        await asyncio.sleep(_GIVE_BACK_S)
        if _GLIBC:
            _GLIBC.malloc_trim(0)
