"""How figures, times and names are written, and the colours that go with the names."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Final, NamedTuple

from hoplens.prose import milliseconds
from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.sessions import UNKNOWN, WORKLOADS

SIMULATED: Final = r"^sim-(llm|images|media|(gpu|spare)-[0-9]+)$"
"""The simulator's services and nodes."""

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, SKY, GREEN, ORANGE, RED, PINK = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
VIOLET, GREY = "#7b61c9", "#8a929c"


class Hop(NamedTuple):
    label: str
    colour: str
    needs: str = ""
    """What it takes to measure it."""


HOPS: Final = {
    "client_network": Hop("Client network", SKY, "both directions of the traffic, with a handshake or ACKs"),
    "upload": Hop("Upload", GREEN),
    "switch": Hop("Switch", PINK, "taps on both sides of the switch, edge and cluster"),
    "gateway": Hop("Gateway", VIOLET),
    "storage": Hop("Storage", ORANGE, "a tap that sees the storage traffic, and --storage"),
    "cluster": Hop("Cluster", BLUE),
}

_WORKLOAD_COLOURS = dict(zip(WORKLOADS, (SKY, BLUE, GREEN, ORANGE, VIOLET, RED, PINK), strict=True))
_OWN_TYPE_COLOUR = "#a6761d"
_CAUSES = {
    "client_network": "Slow client network",
    "gateway": "Slow gateway",
    "xid": "GPU error",
    "rdma_security": "Suspect RDMA access",
    "ttft_ms": "TTFT",
    "chunk_gap_ms": "Chunk gap",
    "error_ratio": "Error",
    "errors": "Failing requests",
    "job_started": "A new job",
    "budget_burn": "Error budget burning",
    "unknown": "A fault of unknown cause",
}
_ACRONYMS = {word.lower(): word for word in ("CPU", "GPU", "KV", "NUMA", "PCIe", "PFC", "RNIC")}


def is_simulated(*names: str | None) -> bool:
    return any(re.match(SIMULATED, name or "") for name in names)


def workload(code: str) -> tuple[str, str]:
    """Its label and its colour."""
    if code in WORKLOADS:
        return f"{code} {WORKLOADS[code]}", _WORKLOAD_COLOURS[code]
    return code, GREY if code == UNKNOWN else _OWN_TYPE_COLOUR


def title(name: str) -> str:
    """A cause, an objective or a topic of advice, in words."""
    text = _CAUSES.get(name) or " ".join(_ACRONYMS.get(word, word) for word in name.split("_"))
    return text[:1].upper() + text[1:]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"


def ms(value: float | None, estimated: bool = False) -> str:
    return milliseconds(value, estimated).replace(" ", "\N{NO-BREAK SPACE}")


def scaled(value: float | None, unit: str) -> str:
    """Such as 1.5 MB or 25 Gbit/s."""
    if value is None:
        return UNKNOWN
    power = next((power for power in (4, 3, 2, 1) if value >= 1000**power), 0)
    return f"{number(value / 1000**power)}\N{NO-BREAK SPACE}{('', 'k', 'M', 'G', 'T')[power]}{unit}"


def duration(seconds: float) -> str:
    for unit, length, least in (("days", 86_400, 2), ("h", 3600, 2), ("min", 60, 1.5)):
        if seconds >= least * length:
            return f"{round(seconds / length, 1):g}\N{NO-BREAK SPACE}{unit}"
    return f"{seconds:.0f}\N{NO-BREAK SPACE}s"


def moment(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns // SECOND, UTC):%Y-%m-%d %H:%M:%S}"


def told_apart(names: Sequence[str], starts_ns: Sequence[int]) -> list[str]:
    """Names, each with its period's start if it occurs in several."""
    return [
        f"{name}, from {moment(start_ns)[:16]}" if names.count(name) > 1 else name
        for name, start_ns in zip(names, starts_ns, strict=True)
    ]


def span(start_ns: int, end_ns: int) -> str:
    start, end = moment(start_ns), moment(end_ns)
    return f"{start} UTC" if start == end else f"{start} to {end.removeprefix(start[:11])} UTC"
