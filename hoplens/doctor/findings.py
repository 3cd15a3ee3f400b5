"""What a check found, and the verdict over all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hoplens.prose import counted

Status = Literal["ok", "note", "warn", "fail", "skip"]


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


def span(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
