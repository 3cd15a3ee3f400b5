"""A file of some tool's output: its lines, its time, and errors that name their place."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.telemetry import Telemetry

HEAD_LINES = 200
"""How far into a file its kind must show."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    lines: list[str]
    time_ns: int
    """When it was last written."""
    settings: Telemetry

    @property
    def head(self) -> list[str]:
        return self.lines[:HEAD_LINES]

    def numbered(self, start: int = 0) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, with their numbers from 1."""
        return ((n, line) for n, line in enumerate(self.lines[start:], start + 1) if line.strip())

    def is_cut(self, number: int) -> bool:
        """Whether this is the last line and has no end, as when the tool was stopped while writing it."""
        return number == len(self.lines)

    def error(self, number: int, cause: object) -> InputError:
        return InputError(f"{self.path}: line {number}: {cause}")

    def assumed_time(self, index: int, count: int) -> int:
        """The time of one of `count` samples that have none."""
        return self.time_ns - round((count - 1 - index) * self.settings.untimed_interval_s * SECOND)
