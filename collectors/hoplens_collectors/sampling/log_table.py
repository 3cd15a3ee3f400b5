"""A tool's log: rows under headers that come again, with `date` lines and error messages among them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_collectors.sampling.columns import Integers, Lines, check_length, groups, lines_of, matches
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import date_line

Header = tuple[str, ...]


class Layout(ABC):
    row: str
    """A regular expression that finds rows, and neither headers nor `date` lines."""

    @abstractmethod
    def header(self, line: str) -> Header | None: ...

    def cells(self, rows: Lines, header: Header) -> pa.ListArray:
        return pc.ascii_split_whitespace(rows.texts)

    def takes(self, number: int, line: str) -> bool:
        """Sees each line that is no row, and says whether it has dealt with it."""
        return False


@dataclass
class Block(Lines):
    """Rows under one header, each with as many cells."""

    header: Header
    cells: pa.ListArray
    dates: pa.Array
    """The `date` line above each row, or an empty text."""
    pages: Integers
    """Counts up from 0 at each `date` line, and where a header comes again."""

    def column(self, at: int) -> pa.Array:
        return pc.ascii_trim_whitespace(pc.list_element(self.cells, at))


def read_blocks(file: TextFile, layout: Layout) -> Iterator[Block]:
    check_length(file)
    place = _Place(file, layout)
    for lines in lines_of(file):
        is_row = matches(lines.texts, layout.row)
        states = [place.state, *(place.pass_line(*item) for item in lines.where(~is_row).items())]
        headers, dates, pages = zip(*states, strict=True)
        rows, above = lines.where(is_row), np.cumsum(~is_row)[is_row]
        known = list(dict.fromkeys(headers))
        for group in groups(np.array(list(map(known.index, headers)))[above]):
            # What comes before the first header is a title.
            if header := headers[above[group[0]]]:
                some = (
                    rows
                    if len(group) == len(above)
                    else Lines(file, rows.numbers[group], rows.texts.take(group))
                )
                cells = _fitting(some, layout.cells(some, header), len(header))
                at, kept = above[group][some.keep], some.where(some.keep)
                if len(at):
                    below = pa.array(dates).take(at), np.array(pages)[at]
                    yield Block(file, kept.numbers, kept.texts, header, cells, *below)


def _fitting(rows: Lines, cells: pa.ListArray, width: int) -> pa.ListArray:
    counts = pc.list_value_length(cells).to_numpy()
    for at in np.flatnonzero(counts != width).tolist():
        rows.reject(at, f"{counts[at]} values under a header of {width}")
    return cells if rows.keep.all() else cells.filter(rows.keep)


class _Place:
    """Follows the lines that are no rows."""

    def __init__(self, file: TextFile, layout: Layout) -> None:
        self._file = file
        self._layout = layout
        self._header_of = lru_cache(64)(layout.header)
        self._on_page: set[Header] = set()
        self.state: tuple[Header, str, int] = ((), "", 0)
        """The header, the date and the page that a row would have."""

    def pass_line(self, number: int, line: str) -> tuple[Header, str, int]:
        header, date, page = self.state
        if self._layout.takes(number, line):
            pass
        elif found := self._header_of(line):
            if found in self._on_page:
                page += 1
                self._on_page.clear()
            self._on_page.add(header := found)
        elif text := date_line(line):
            date, page = text, page + bool(header)
            self._on_page.clear()
        elif header and not line.startswith(("#", "```")) and any(map(str.isalnum, line)):
            self._file.leave_out(number, line)
        self.state = header, date, page
        return self.state
