"""Reading text by column, a megabyte at a time. Python sees each distinct odd cell once, and no plain one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_collectors.sampling import text_file
from hoplens_collectors.sampling.rows import ROUNDING
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Record

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_SECONDS = r"^(?P<head>[^:]*:\d\d):(?P<seconds>[0-5]\d(?:[.,]\d+)?)(?P<tail>|[^\d.,].*)$"


@dataclass
class Lines:
    """Lines of one file. Those whose cells cannot be read are rejected, and lose their flag in `keep`."""

    file: TextFile
    numbers: Integers
    texts: pa.Array

    @cached_property
    def keep(self) -> Flags:
        return np.ones(len(self.numbers), bool)

    def where(self, wanted: Flags) -> "Lines":
        return Lines(
            self.file, self.numbers[wanted], self.texts if wanted.all() else self.texts.filter(wanted)
        )

    def items(self) -> Iterator[tuple[int, str]]:
        return zip(self.numbers.tolist(), self.texts.to_pylist(), strict=True)

    def reject(self, at: int, cause: object) -> None:
        if self.keep[at]:
            self.keep[at] = False
            self.file.reject(int(self.numbers[at]), self.texts[at].as_py(), cause)

    def parsed(self, cells: pa.Array, parse: Callable[[str], Any], dtype: type) -> NDArray[Any]:
        """What `parse` makes of each line's cell."""
        coded = pc.dictionary_encode(cells)
        values: NDArray[Any] = np.zeros(len(coded.dictionary), dtype)
        return self._fill(values, np.arange(len(values)), coded, parse)

    def floats(
        self, cells: pa.Array, parse: Callable[[str], float | None], plain: str, scale: float = 1
    ) -> Floats:
        """Cells that match `plain` are a number, and perhaps a unit that `scale` stands for."""
        coded = pc.dictionary_encode(cells)
        simple = matches(coded.dictionary, f"^(?:{plain})$")
        values = np.full(len(simple), np.nan)
        digits = pc.ascii_rtrim(coded.dictionary.filter(simple), " %WMiBHz")
        values[simple] = digits.cast(pa.float64()).to_numpy() * scale
        return self._fill(values, np.flatnonzero(~simple), coded, parse)

    def times(self, cells: pa.Array, times: Times) -> Integers:
        """Nanoseconds, or 0 for an empty cell. Each minute is parsed once, and the seconds are added."""
        parts = pc.extract_regex(cells, _SECONDS)
        head, seconds, tail = parts.flatten()
        minutes = pc.run_end_encode(pc.coalesce(pc.binary_join_element_wise(head, tail, ":00"), cells))
        ends = minutes.run_ends.to_numpy()
        lengths, starts = np.diff(ends, prepend=0), np.zeros(len(ends), np.int64)
        for run, text in enumerate(minutes.values.to_pylist()):
            try:
                starts[run] = (text and times.parse(text, rising=True)) or 0
            except ValueError as error:
                for at in range(ends[run] - lengths[run], ends[run]):
                    self.reject(at, str(error).replace(text, cells[at].as_py()))
        added = pc.replace_substring(seconds, ",", ".").cast(pa.float64()).fill_null(0).to_numpy()
        return np.asarray(np.repeat(starts, lengths) + np.rint(added * SECOND).astype(np.int64))

    def _fill(
        self, values: NDArray[Any], odd: Integers, coded: pa.DictionaryArray, parse: Callable[[str], Any]
    ) -> NDArray[Any]:
        codes, causes = coded.indices.to_numpy(), {}
        for code, text in zip(odd.tolist(), coded.dictionary.take(odd).to_pylist(), strict=True):
            try:
                values[code] = parse(text)
            except ValueError as error:
                causes[code] = str(error)
        for at in np.flatnonzero(np.isin(codes, list(causes))).tolist() if causes else ():
            self.reject(at, causes[codes[at]])
        return np.asarray(values[codes])


def lines_of(file: TextFile) -> Iterator[Lines]:
    """The lines that are not blank, without the spaces around them."""
    for first, text in file.pieces():
        texts = pc.ascii_trim(pc.split_pattern(pa.array([text]), "\n").values, " ")
        lines = Lines(file, np.arange(first, first + len(texts)), texts)
        if (filled := pc.binary_length(lines.texts).to_numpy() > 0).any():
            yield lines.where(filled)


def count_samples(lines: Lines, before: int) -> int:
    """The count with these lines. Refuses the file where it passes the limit."""
    if (total := before + len(lines.numbers)) > text_file.MAX_SAMPLES:
        raise lines.file.too_many(int(lines.numbers[max(text_file.MAX_SAMPLES - before, 0)]))
    return total


def check_length(file: TextFile, sample: Callable[[], str] = str) -> None:
    """Refuses too many samples before any is parsed. `sample` gives a regular expression that finds them."""
    if sum(block.count("\n") for block in file.blocks()) >= text_file.MAX_SAMPLES:
        count, pattern = 0, sample()
        for lines in lines_of(file):
            count = count_samples(lines.where(matches(lines.texts, pattern)), count)


def matches(texts: pa.Array, pattern: str) -> Flags:
    found: Flags = pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)
    return found


def groups(keys: NDArray[Any]) -> list[Integers]:
    """The places of each distinct key, in their order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def untimed(index: Any) -> Any:
    """Stands for the time of a file's sample number `index`, until it is known how many follow."""
    return -1 - index


def typed(record: Record, columns: Mapping[str, Any], keep: Flags) -> pa.Table:
    """Some of a record's columns. A number that its column cannot hold becomes NULL."""
    arrays = {}
    for field in record.fields:
        if (values := columns.get(field.name)) is None:
            continue
        kind = field.type.arrow
        if isinstance(values, str):
            values = pa.repeat(values, len(keep))
        elif isinstance(values, np.ndarray) and values.dtype == np.float64:
            whole = pa.types.is_integer(kind)
            most = ROUNDING if field.unit == "ratio" else 2.0**kind.bit_width - 1 if whole else 1e38
            known = (values >= 0) & (values < most)
            values = np.where(known, np.minimum(values, 1) if field.unit == "ratio" else values, 0)
            values = pa.array(np.rint(values) if whole else values, mask=~known).cast(kind, safe=False)
        arrays[field.name] = values if isinstance(values, pa.Array) else pa.array(values, kind)
    table = pa.table(arrays)
    return table if keep.all() else table.filter(keep)
