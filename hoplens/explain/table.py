"""Figures in rows and columns, for a terminal or a page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    caption: str
    headings: tuple[str, ...]
    rows: Sequence[Sequence[object]]
    folded: bool = False
    """Whether a page shows only its caption at first."""

    def lines(self) -> Iterator[str]:
        cells = [[str(cell) for cell in row] for row in (self.headings, *self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        yield self.caption
        for name, *rest in cells:
            yield "  " + "  ".join((name.ljust(first), *map(str.rjust, rest, widths)))
