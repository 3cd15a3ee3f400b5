"""A file of some tool's output: its lines, its time, and errors that name their place."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.telemetry import Telemetry

HEAD_LINES = 200
"""How far into a file its kind must show."""
MAX_LINE_CHARACTERS = 1 << 20
MAX_SAMPLES = 5_000_000

_log = logging.getLogger(__name__)


class LongLineError(InputError):
    """No tool writes such a line."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    blocks: Callable[[], Iterable[str]]
    """Gives the text anew, in pieces of any size."""
    time_ns: int
    """When it was last written."""
    settings: Telemetry
    _unended: set[int] = field(default_factory=set)
    _left_out: set[int] = field(default_factory=set)

    @cached_property
    def head(self) -> list[str]:
        return list(islice(self.lines(), HEAD_LINES))

    def lines(self) -> Iterator[str]:
        count, rest = 0, ""
        for block in self.blocks():
            lines = (rest + block).split("\n")
            if len(longest := max(lines, key=len)) > MAX_LINE_CHARACTERS:
                place = f"{self.path}: line {count + lines.index(longest) + 1}"
                raise LongLineError(f"{place}: over {MAX_LINE_CHARACTERS:,} characters long")
            rest = lines.pop()
            count += len(lines)
            yield from lines
        self._unended.add(count + 1)
        yield rest

    def numbered(self, start: int = 0, *, all_samples: bool = True) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, with their numbers from 1.

        A reader that passes over most lines turns `all_samples` off, and calls `check_count` itself.
        """
        lines = enumerate(islice(self.lines(), start, None), start + 1)
        for count, (number, line) in enumerate((item for item in lines if item[1].strip()), 1):
            if all_samples:
                self.check_count(number, count)
            yield number, line

    def check_count(self, number: int, samples: int) -> None:
        if samples > MAX_SAMPLES:
            raise self.error(number, f"over {MAX_SAMPLES:,} samples in one file; analyze it in parts")

    def is_cut(self, number: int) -> bool:
        """Whether this is the last line and has no end, as when the tool was stopped while writing it."""
        return number in self._unended

    def leave_out(self, number: int) -> None:
        """Say, once, that a line which is cut is not used."""
        if number not in self._left_out:
            self._left_out.add(number)
            _log.warning("%s: line %d is cut short and was left out", self.path, number)

    def error(self, number: int, cause: object) -> InputError:
        return InputError(f"{self.path}: line {number}: {cause}")

    def assumed_time(self, index: int, count: int) -> int:
        """The time of one of `count` samples that have none."""
        return self.time_ns - round((count - 1 - index) * self.settings.untimed_interval_s * SECOND)
