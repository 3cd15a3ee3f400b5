"""A file of some tool's output: its lines, its time, and what becomes of lines that are no samples."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.telemetry import Telemetry

HEAD_LINES = 200
"""How far into a file its kind must show."""
MAX_LINE_CHARACTERS = 1 << 20
MAX_SAMPLES = 5_000_000

_MESSAGE = re.compile(r"[a-z]{2} [a-z]{2}|[a-z]: |\b(?:[Ee]rror|Killed|Terminated)\b")


class LongLineError(InputError):
    """No tool writes such a line."""


@dataclass
class TextFile:
    path: Path
    blocks: Callable[[], Iterable[str]]
    """Gives the text anew, in pieces that are no longer than a line may be."""
    time_ns: int
    """When it was last written."""
    settings: Telemetry
    zone_assumed: bool = False
    """Whether a time in it was read as UTC for want of a zone."""
    left_out: int = 0
    """How many lines were neither samples nor any other part of the tool's layout."""
    first_left_out: tuple[int, str] | None = None
    _unended: int = field(default=0, init=False)
    _torn: int = field(default=0, init=False)

    @cached_property
    def head(self) -> list[str]:
        return list(islice(self.lines(), HEAD_LINES))

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Runs of whole lines, each with the number of its first. Lines count from 1."""
        number, rest = 1, ""
        for block in self.blocks():
            end = block.find("\n")
            if len(rest) + (len(block) if end < 0 else end) > MAX_LINE_CHARACTERS:
                place = f"{self.path}: line {number}"
                raise LongLineError(f"{place}: over {MAX_LINE_CHARACTERS:,} characters long")
            text, ended, rest = (rest + block).rpartition("\n")
            if ended:
                yield number, text
                number += text.count("\n") + 1
        self._unended = number
        yield number, rest

    def lines(self) -> Iterator[str]:
        return (line for _, text in self.pieces() for line in text.split("\n"))

    def numbered(self, start: int = 0) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, with their numbers."""
        lines = enumerate(islice(self.lines(), start, None), start + 1)
        return (item for item in lines if item[1].strip())

    def too_many(self, number: int) -> InputError:
        return self.error(number, f"over {MAX_SAMPLES:,} samples in one file; analyze it in parts")

    def is_cut(self, number: int) -> bool:
        """Whether this is the last line and has no end, as when the tool was stopped while writing it."""
        return number == self._unended

    def leave_out(self, number: int, line: str) -> None:
        self.left_out += 1
        self.first_left_out = min(self.first_left_out or (number, line), (number, line))

    def reject(self, number: int, line: str, cause: object) -> None:
        """Deals with a line that starts like a sample but cannot be read.

        It is left out if it was cut short, or torn in two by one of the tool's error messages. Any other
        cause, such as a spreadsheet's way with numbers, may also have changed the lines that can be read.
        """
        if _MESSAGE.search(line):
            self._torn = number
        elif not self.is_cut(number) and not 0 < self._torn == number - 1:
            raise self.error(number, cause)
        self.leave_out(number, line)

    def error(self, number: int, cause: object) -> InputError:
        return InputError(f"{self.path}: line {number}: {cause}")

    def assumed_time(self, index: Any, count: int) -> Any:
        """The time of one of `count` samples that have none, or of an array of them."""
        return self.time_ns - (count - 1 - index) * round(self.settings.untimed_interval_s * SECOND)
