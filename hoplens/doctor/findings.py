"""What a check found, and the verdict over all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "note", "warn", "fail", "skip"]
_SHOWN = 5


@dataclass(frozen=True)
class Finding:
    step: str
    status: Status
    """`fail` where the data stops, and `warn` where it goes on incomplete or wrong."""
    text: str
    advice: str = ""


def verdict(findings: Sequence[Finding]) -> str:
    """The findings are in the data's order, so the first failure may explain those after it."""
    if stop := next((found for found in findings if found.status == "fail"), None):
        return f"The data stops at {stop.step}: {stop.text}. {stop.advice}".strip()
    warnings = sum(found.status == "warn" for found in findings)
    text = f"No break found, and {counted(warnings, 'warning')}." if warnings else "No break found."
    skipped = dict.fromkeys(found.step for found in findings if found.status == "skip")
    return f"{text} Not checked: {', '.join(skipped)}." if skipped else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def span(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def printable(text: str) -> str:
    """Names come from the wire, and must not steer a terminal or end a comment."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
