"""What to do about each XID error: the immediate actions of NVIDIA's Xid catalog of October 2025.

Only `reset_gpu` and `restart_machine` say that the GPU is unfit. `investigate` stands for the catalog's
"contact support" and its manual checks, and for every code that it gives no action.
"""

import re

from hoplens_collectors.sampling.rows import Row

OFF_THE_BUS = 79
RECOVERY_CHANGED = 154

_NVLINK_5 = range(144, 151)
_CATALOG = {
    "none": {
        "an application's channel was stopped": [43],
        "clean-up after an earlier error": [45],
        "a memory row was remapped": [63],
        "many single-bit ECC errors": [92],
        "firmware error": [37, 38],
        "fault during a context switch": [44],
        "the driver made an illegal access": [66, 67],
        "the InfoROM is past its wear limit": [93],
        "test message": [14, 106, 107],
        "a peer made an illegal NVLink access": [108, 137],
        "corrected errors on the link to the CPU": [121],
        "CUDA fast path error": [141],
        "deep learning accelerator error": [152, 153],
        "retiring a resource failed": [157],
        "a memory channel was marked for retirement": [160],
        "retiring a memory channel failed": [161],
    },
    "restart_application": {
        "the GPU stopped processing": [8],
        "invalid or corrupted commands": [11, 25, 32, 80],
        "graphics engine exception": [13, 69],
        "memory page fault": [31],
        "copy engine error": [39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)],
        "video engine error": [60, 68, 83, 84, 88, 89, 96, 97, 98],
        "JPEG engine error": [82, *range(99, 106)],
        "optical flow engine error": [86, 139],
        "contained memory error": [94],
    },
    "reset_gpu": {
        "the GPU timed out": [46, 158],
        # Its workflow resets the GPU, whether or not 63 or 64 follows.
        "double-bit ECC error": [48],
        "an internal microcontroller halted": [62],
        "remapping a memory row failed": [64],
        "uncontained memory error": [95],
        "a context switch timed out": [109],
        "security fault": [110],
        "the GPU's system processor timed out": [119],
        "error in the GPU's system processor": [120],
        "NVLink training failed": [136],
        "unrecovered ECC error": [140],
        "the GPU failed to initialize": [143],
        "software took an NVLink down": [155],
        "a resource was retired": [156],
    },
    "restart_machine": {
        "the GPU has fallen off the bus": [OFF_THE_BUS],
        "key rotation error": [151],
    },
    "investigate": {
        "auxiliary power is not connected": [54],
        "NVLink error": [74, *_NVLINK_5],
        "a vGPU failed to start": [78],
        "the driver's recovery action changed": [RECOVERY_CHANGED],
        "error on the link to the CPU": [159],
    },
}
_XIDS = {
    xid: (description, action)
    for action, groups in _CATALOG.items()
    for description, xids in groups.items()
    for xid in xids
}

# nvmlDeviceGpuRecoveryAction_t. The others, such as draining peer-to-peer traffic, leave the GPU usable.
_RECOVERY = {0: "none", 1: "reset_gpu", 2: "restart_machine", 4: "reset_gpu", 6: "reset_gpu"}
_RECOVERY[7] = "restart_machine"
_RECOVERY_TEXT = re.compile(r"\bto (0x[0-9a-f]+)")

_NVLINK_TEXT = re.compile(
    r"(?P<unit>\w+)\s+(?P<severity>Fatal|Non-?fatal)\b"
    r"(?:[^(]*\((?P<info>0x[0-9a-f]+)\s+(?P<status>0x[0-9a-f]+))?",
    re.IGNORECASE,
)
_HARMLESS_LINK_DOWN = (0b100110, 0b101000)
"""Reasons, in bits 20 to 25 of the first word, for which the catalog ignores a fatal link event."""
_ENDS_APPLICATION = {"RLW_REMAP": 0x3F, "RLW_SRC_TRACK": 0x0C}
"""Status bits of errors that are not fatal to the GPU. Where more is needed, XID 154 follows and says so."""


def xid_event(
    uuid: str, xid: int, source: str, *, onset_known: bool = True, text: str = "", recovery: int | None = None
) -> Row:
    """`text` is the kernel's message, and `recovery` the driver's recovery action, where they are known."""
    description, action = _XIDS.get(xid, (None, "investigate"))
    if xid == RECOVERY_CHANGED:
        stated = _RECOVERY_TEXT.search(text)
        recovery = int(stated[1], 16) if stated else recovery
        action = action if recovery is None else _RECOVERY.get(recovery, action)
    elif xid in _NVLINK_5 and (parts := _NVLINK_TEXT.search(text)):
        action = _nvlink_action(parts)
    return {
        "uuid": uuid,
        "xid": xid,
        "description": description,
        "action": action,
        "source": source,
        "onset_known": onset_known,
    }


def _nvlink_action(parts: re.Match[str]) -> str:
    info, status = (int(parts[word] or "0", 16) for word in ("info", "status"))
    if parts["severity"].lower() != "fatal":
        return "restart_application" if status & _ENDS_APPLICATION.get(parts["unit"], 0) else "none"
    harmless = parts["unit"].startswith("NETIR_LINK") and (info >> 20) & 0x3F in _HARMLESS_LINK_DOWN
    return "none" if harmless else "reset_gpu"
