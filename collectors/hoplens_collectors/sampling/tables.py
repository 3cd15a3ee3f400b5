"""Delimited tables, as a tool wrote them or as a spreadsheet saved them."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from hoplens_collectors.sampling.text_file import TextFile

_DELIMITERS = (",", ";", "\t", "|#", "|")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")


@dataclass(frozen=True)
class Table:
    """A table under the first line that its reader knows as a header. Lines above it are titles."""

    file: TextFile
    start: int
    delimiter: str
    is_header: Callable[[list[str]], bool]
    free_text: Collection[str]
    """Headings of a column in which the tool prints a user's text, delimiters and all."""

    @classmethod
    def find(
        cls, file: TextFile, is_header: Callable[[list[str]], bool], free_text: Collection[str] = ()
    ) -> "Table | None":
        for start, line in enumerate(file.head):
            found = [(len(cells), d) for d in _DELIMITERS if is_header(cells := _split(line, d))]
            if found:
                return cls(file, start, max(found, key=lambda option: option[0])[1], is_header, free_text)
        return None

    def rows(self) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each row's line number, header and cells. A header that comes again is a new list."""
        header: list[str] = []
        for number, line in self.file.numbered(self.start):
            cells = self.split(line)
            if not any(cells) or line.startswith(("#", "```")):
                continue
            if self.is_header(cells[:8]) or not header or cells == header:
                header = cells
            elif cells := self.fit(number, line, header):
                yield number, header, cells

    def split(self, line: str) -> list[str]:
        return _split(line, self.delimiter)

    def fit(self, number: int, line: str, header: Sequence[str]) -> list[str]:
        """A cell for each heading, or none if the line is left out. Empty columns at the end don't count."""
        cells = self.split(line)
        if self.delimiter == "|" and len(cells) > len(header):
            self._rejoin(header, cells)
        if not (any(header[len(cells) :]) or any(cells[len(header) :])):
            return (cells + [""] * len(header))[: len(header)]
        if cells[-1:] == [header[-1]]:
            # The tool was stopped in this line, and its next run added a header to it.
            self.file.leave_out(number, line)
        else:
            commas = self.delimiter == "," and len(cells) > len(header)
            hint = ", as decimal commas without quotes would give" * commas
            cause = f"{len(cells)} cells under a header of {len(header)}{hint}: {line!r:.80}"
            self.file.reject(number, line, cause)
        return []

    def _rejoin(self, header: Sequence[str], cells: list[str]) -> None:
        at = next((at for at, name in enumerate(header) if name in self.free_text), None)
        if at is not None:
            end = at + 1 + len(cells) - len(header)
            cells[at:end] = [self.delimiter.join(cells[at:end])]


def parse_number(text: str, *, is_whole: bool) -> float:
    """A number with a decimal point or comma. `is_whole` says that the tool never prints a fraction."""
    digits = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", text)
    if _GROUPED.fullmatch(digits):
        if not is_whole:
            raise ValueError(f"in {text!r} the mark may be a decimal one or may group thousands")
        digits = digits.replace(",", "").replace(".", "")
    elif "," in digits and "." in digits:
        digits = digits.replace(min(",.", key=digits.rindex), "")
    if not re.fullmatch(r"[+-]?(\d++[.,]?\d*+|[.,]\d+)([eE][+-]?\d{1,2})?", digits):
        raise ValueError(f"expected a number, got {text!r:.40}")
    return float(digits.replace(",", "."))


def _split(line: str, delimiter: str) -> list[str]:
    cells = line.split(delimiter)
    # Slurm quotes nothing, so between its bars a quote is text, unless a spreadsheet has quoted every cell.
    if '"' in line and len(delimiter) == 1 and (delimiter != "|" or line.startswith('"')):
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return []
        # A spreadsheet that expected another delimiter keeps the whole line in one cell.
        if len(cells) == 1:
            cells = cells[0].split(delimiter)
    return [cell.strip() for cell in cells]
