"""The samples in a file of Prometheus text, by column. The name and labels of a series are parsed once."""

import math
import re
from array import array
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_collectors.sampling.columns import (
    Integers,
    Lines,
    check_length,
    count_samples,
    lines_of,
    matches,
    untimed,
)
from hoplens_collectors.sampling.prometheus import parse_line, parse_value
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times, date_line, epoch_ns
from hoplens_collectors.telemetry.spool import Spool, times_of
from hoplens_collectors.telemetry.targets import Origin, Series
from hoplens_schemas.clock import SECOND

CLOCK = "node_time_seconds"
_SAMPLE = r"^[A-Za-z_:][\w:]*(\s*\{.*\s|\s+[-+.\dN<]\S*(\s+[\d.e+]+)?$)"
_STAMPED = r'\s[^\s"}]+\s+[0-9][0-9.e+]*$'
_PLAIN = r"\d{1,19}(\.\d*)?|\d(\.\d+)?e(-\d\d?|\+0\d|\+1[0-8])"
_MAX_IGNORED = 100_000


class SeriesIndex:
    """Numbers the series of wanted metrics, across files."""

    def __init__(self, wanted: Mapping[str, str]) -> None:
        self.wanted = wanted
        self.series: list[Series] = []
        self.clocks: list[int] = []
        self._numbers: dict[str, int] = {}
        self._ignored: set[str] = set()

    def number(self, text: str) -> int:
        """Of a line without its value, or -1."""
        if (number := self._numbers.get(text)) is not None or text in self._ignored:
            return -1 if number is None else number
        if (sample := parse_line(f"{text} 0", self.wanted)) is None:
            if len(self._ignored) == _MAX_IGNORED:
                self._ignored.clear()
            self._ignored.add(text[:1000])
            return -1
        number = self._numbers[text] = len(self.series)
        self.series.append(Series(*sample[:2], Origin.of(sample[1])))
        self.clocks += [number] * (sample[0] == CLOCK)
        return number


def read_samples(file: TextFile, index: SeriesIndex) -> Iterator[pa.Table]:
    """Tables of `time`, `timed`, `series` and `value`, which is NaN where it is no measurement."""
    check_length(file, lambda: _early_metrics(file, index))
    pages, waiting = _Pages(file), Spool[None]()
    count = stamp_digits = 0
    for every in lines_of(file):
        is_sample = matches(every.texts, _SAMPLE)
        dates = [date for item in _remarks(every.where(~is_sample)) for date in _date(file, index, *item)]
        lines, series, texts, stamps = _split(every.where(is_sample), index)
        count = count_samples(lines, count + len(dates))
        values = lines.floats(texts, parse_value, _PLAIN)
        times = lines.parsed(stamps, lambda text: epoch_ns(text) if text else 0, np.int64)
        if len(times):
            digits = len(stamps[-1].as_py().partition(".")[0])
            if file.is_cut(lines.numbers[-1]) and digits < stamp_digits:
                lines.reject(len(times) - 1, "its timestamp is incomplete")
            stamp_digits = digits
        bare = lines.keep & (times == 0)
        times[bare] = untimed(pages.turn(lines.numbers[bare], series[bare], dates))
        for at in np.flatnonzero(bare & np.isin(series, index.clocks) & (values > 0) & (values < 2**32)):
            pages.set_clock(untimed(times[at]), round(values[at] * SECOND))
        waiting.add(None, pa.table({"time": times, "series": series, "value": values}).filter(lines.keep))
    page_times, page_timed = pages.times()
    for _, table in waiting.as_added():
        times = times_of(table)
        page = np.maximum(untimed(times), 0)
        table = table.set_column(0, "time", pa.array(np.where(times < 0, page_times[page], times)))
        yield table.append_column("timed", pa.array((times > 0) | page_timed[page]))


def _early_metrics(file: TextFile, index: SeriesIndex) -> str:
    """Finds the lines of the wanted metrics that the file starts with, which are nearly all."""
    names = index.wanted.keys() & re.findall(r"(?m)^[\w:]+", next(iter(file.blocks())))
    return f"^({'|'.join(names)})[{{ ]"


def _remarks(lines: Lines) -> Iterator[tuple[int, str]]:
    return lines.where(~matches(lines.texts, r"^#\s*(HELP|TYPE|UNIT|EOF)\b")).items()


def _date(file: TextFile, index: SeriesIndex, number: int, line: str) -> Iterator[tuple[int, str]]:
    """Deals with a line that is no sample, and gives it if `date` printed it."""
    if text := date_line(line):
        yield number, text
        return
    try:
        parse_line(line, index.wanted)
    except ValueError as error:
        file.reject(number, line, error)
    else:
        if not line.startswith(("#", "```")):
            file.leave_out(number, line)


def _split(lines: Lines, index: SeriesIndex) -> tuple[Lines, Integers, pa.Array, pa.Array]:
    """The lines of wanted metrics, with their series, and the texts of their values and timestamps."""
    texts = pc.ascii_trim_whitespace(lines.texts)
    if pc.any(pc.match_substring(texts, " # {")).as_py():
        texts = pc.replace_substring_regex(texts, r" # \{.*", "")
    stamped = matches(texts, _STAMPED)
    padded = texts if stamped.all() else pc.binary_join_element_wise(texts, pc.if_else(stamped, "", " -"), "")
    parts = pc.ascii_split_whitespace(padded, max_splits=2, reverse=True)
    series = lines.parsed(pc.list_element(parts, 0), index.number, np.int64)
    wanted = lines.keep & (series >= 0) & (pc.list_value_length(parts).to_numpy() == 3)
    values, stamps = (pc.list_element(parts.filter(wanted), at) for at in (1, 2))
    return lines.where(wanted), series[wanted], values, pc.if_else(stamped[wanted], stamps, "")


class _Pages:
    """The scrapes of lines without timestamps. One ends at a `date` line, or where a series comes again."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._times = Times(file)
        self._dates, self._clocks = array("q"), array("q")
        self._start = math.inf
        """The first line of the page that is open."""
        self._next_date = 0
        self._last_lines: dict[int, int] = {}

    def turn(self, numbers: Integers, series: Integers, dates: list[tuple[int, str]]) -> Integers:
        """The page of each of these lines."""
        repeated = np.maximum.accumulate(self._earlier_lines(numbers, series))
        pages, at = np.zeros(len(numbers), np.int64), 0
        for number, text in [*dates, (math.inf, "")]:
            end = int(np.searchsorted(numbers, number))
            while at < end:
                if self._start > numbers[at] or repeated[at] >= self._start:
                    self._dates.append(self._next_date)
                    self._clocks.append(0)
                    self._start, self._next_date = numbers[at], 0
                stop = min(end, int(np.searchsorted(repeated, self._start)))
                pages[at:stop], at = len(self._dates) - 1, stop
            if text:
                try:
                    self._start, self._next_date = math.inf, self._times.parse(text, rising=True)
                except ValueError as error:
                    raise self._file.error(int(number), error) from None
        return pages

    def set_clock(self, page: int, time_ns: int) -> None:
        self._clocks[page] = time_ns

    def times(self) -> tuple[Integers, np.ndarray]:
        """Each page's time: that of its `date` line, else node_exporter's, else one by the file's."""
        dates = np.array([*self._dates, self._next_date], np.int64)
        # `date` may come after `curl`.
        dates = dates[1:] if dates[-1] and not dates[0] else dates[:-1]
        stated = np.append(np.where(dates > 0, dates, np.array(self._clocks, np.int64)), 0)
        assumed = self._file.assumed_time(np.arange(len(stated)), len(dates))
        return np.where(stated > 0, stated, assumed), (stated > 0) | (len(dates) == 1)

    def _earlier_lines(self, numbers: Integers, series: Integers) -> Integers:
        """For each line, the last one before it of the same series, or 0."""
        order = np.argsort(series, kind="stable")
        lines, keys = numbers[order], series[order]
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        distinct = keys[firsts].tolist()
        before, earlier = np.roll(lines, 1), np.zeros(len(order), np.int64)
        before[firsts] = [self._last_lines.get(key, 0) for key in distinct]
        self._last_lines.update(zip(distinct, lines[np.roll(firsts - 1, -1)].tolist(), strict=True))
        earlier[order] = before
        return earlier
