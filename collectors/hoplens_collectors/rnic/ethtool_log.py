"""The output of `ethtool -S`, once or again and again."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from hoplens_collectors.rnic import link
from hoplens_collectors.sampling.columns import count_samples, lines_of, matches, untimed
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.rows import BASELINE, Row
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times, date_line
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Record
from hoplens_schemas.records.ports import RNIC_SAMPLES

_STATISTIC = r"^(\[\w+\]: )?[\w.]+: \d{1,20}$"
_WANTED = f"^({'|'.join(map(re.escape, sorted(link.STATISTICS | link.TRAFFIC)))}):"
_COMMAND = re.compile(r"ethtool +(?:-S|--statistics) +(\S+)")


@dataclass
class _Page:
    interface: str
    time_ns: int
    readings: dict[tuple[str, str], float | None] = field(default_factory=dict)


def recognises(file: TextFile) -> bool:
    lines = map(str.strip, file.head)
    return any(line == "NIC statistics:" or re.fullmatch(r"[rt]x_\w+: \d+", line) for line in lines)


def read(file: TextFile) -> Iterator[tuple[Record, Row]]:
    """ethtool does not name the interface. A line with the command does, or else the file's name."""
    counters: dict[str, Counters] = {}
    counts: dict[str, int] = {}
    alone: dict[str, Row] = {}
    for page in _pages(file):
        own = counters.setdefault(page.interface, Counters(wrap=False))
        own.start_round(page.time_ns / SECOND or None)
        counts[page.interface] = counts.get(page.interface, -1) + 1
        row = link.link_row(own, page.interface, 0, page.readings)
        row["time"] = page.time_ns or untimed(counts[page.interface])
        if row[BASELINE]:
            alone[page.interface] = row
        else:
            alone.pop(page.interface, None)
            yield RNIC_SAMPLES, row
    yield from ((RNIC_SAMPLES, row) for row in alone.values())


def _pages(file: TextFile) -> Iterator[_Page]:
    times, page, count = Times(file), _Page(file.path.name.partition(".")[0], 0), 0
    for every in lines_of(file):
        lines = every.where(matches(every.texts, _WANTED) | ~matches(every.texts, _STATISTIC))
        count = count_samples(lines, count)
        for number, line in lines.items():
            name, _, value = line.partition(": ")
            after = None
            try:
                if re.match(_STATISTIC, line, re.ASCII):
                    if (page.interface, name) in page.readings:
                        if page.time_ns:
                            raise ValueError(
                                "a second interface under one date: echo each one's command first"
                            )
                        yield page
                        page = _Page(page.interface, 0)
                    page.readings[page.interface, name] = int(value)
                elif command := _COMMAND.search(line):
                    after = _Page(command[1], page.time_ns)
                elif text := date_line(line):
                    after = _Page(page.interface, times.parse(text, rising=True))
                elif line != "NIC statistics:":
                    file.leave_out(number, line)
            except ValueError as error:
                raise file.error(number, error) from None
            if after:
                yield from [page] * bool(page.readings)
                page = after
    yield from [page] * bool(page.readings)
