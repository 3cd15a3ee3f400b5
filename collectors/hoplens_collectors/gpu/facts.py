"""What NVIDIA's numbers mean, whichever tool reports them."""

import re

from hoplens_collectors.sampling.rows import Row

MIB = 1 << 20

# The bits of nvmlClocksEventReasons, from the lowest.
_REASONS = (
    "idle",
    "application_clocks",
    "power_cap",
    "hardware_slowdown",
    "sync_boost",
    "software_thermal",
    "hardware_thermal",
    "power_brake",
    "display",
    "board_limit",
    "reliability",
)
REASON_BITS = {name: 1 << bit for bit, name in enumerate(_REASONS)}
_THROTTLING = sum(
    REASON_BITS[name]
    for name in ("power_cap", "hardware_slowdown", "software_thermal", "hardware_thermal", "power_brake")
)


def throttling(mask: int | None) -> Row:
    """An idle GPU lowers its clocks too, so a mask that is not zero is no fault in itself."""
    if mask is None:
        return {}
    reasons = [name for name, bit in REASON_BITS.items() if mask & bit] if mask else []
    return {"throttled": bool(mask & _THROTTLING), "throttle_reasons": reasons}


def pci_address(text: str | None) -> str | None:
    """As sysfs spells it: NVIDIA's tools use upper case and a domain of eight digits."""
    parts = re.fullmatch(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2})(\.[0-7])?", (text or "").lower())
    return f"{int(parts[1], 16):04x}:{parts[2]}{parts[3] or '.0'}" if parts else None
