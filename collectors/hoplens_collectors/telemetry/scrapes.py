"""Saved Prometheus text: one scrape, many in one file, or a file for each."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hoplens_collectors.sampling.kernel_files import to_count
from hoplens_collectors.sampling.prometheus import Exporter, Labels, Scrape, is_sample, parse_line
from hoplens_collectors.sampling.rows import BASELINE, Row
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.sampling.times import Times, epoch_ns, is_time
from hoplens_collectors.switch.metrics import SwitchPorts
from hoplens_collectors.telemetry.exporters import Exporters
from hoplens_collectors.telemetry.nodes import NodeNames, stem
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Record
from hoplens_schemas.site.telemetry import Telemetry

_CLOCK = "node_time_seconds"
_UNAME = "node_uname_info"
_SPREAD_NS = SECOND // 2
"""How far apart the timestamps of one scrape's lines may be."""
_log = logging.getLogger(__name__)


class UnknownMetricsError(InputError):
    """A file is Prometheus text, but holds nothing that is stored."""


class _Sample(NamedTuple):
    time_ns: int
    timed: bool
    name: str
    labels: Labels
    value: float | None


@dataclass
class _Stream:
    """One exporter's scrapes, in order."""

    path: Path
    scrapes: list[tuple[int, Scrape]] = field(default_factory=list)


def recognises(file: TextFile) -> bool:
    return any(line.startswith("# TYPE ") or is_sample(line) for line in file.head)


class ScrapeFiles:
    """Gathers files first, since a counter's increase may lie between two of them."""

    def __init__(self, settings: Telemetry, nodes: NodeNames) -> None:
        self._settings = settings
        self._nodes = nodes
        self._streams: dict[tuple[str | None, str, str, int], list[_Stream]] = defaultdict(list)

    def add(self, file: TextFile, given: str | None) -> None:
        switch = next((name for name in (given, stem(file.path)) if name in self._settings.switches), "")
        exporters = Exporters(self._settings, switch)
        targets: dict[tuple[str, str], list[_Sample]] = defaultdict(list)
        for sample in _samples(file, exporters.wanted | {_CLOCK, _UNAME}):
            labels = sample.labels
            targets[labels.get("instance", ""), labels.get("Hostname") or labels.get("hostname", "")].append(
                sample
            )
        hosts = {target: _host(target, samples) for target, samples in targets.items()}
        named = {self._nodes.resolve(host) for host in hosts.values() if host}
        chosen = self._nodes.for_file(file.path, given, named)
        # Only some exporters name their host. In a file of one host, the others are its too.
        only = next(iter(named)) if len(named) == 1 else None
        found = False
        for target, samples in targets.items():
            node = chosen or (self._nodes.resolve(hosts[target]) if hosts[target] else only)
            present = {sample.name for sample in samples}
            for kind, exporter in enumerate(exporters.each):
                if not exporter.names.isdisjoint(present):
                    found = True
                    stream = _Stream(file.path, _cut(samples, exporter))
                    self._streams[node, target[0], switch, kind].append(stream)
        if not found:
            raise UnknownMetricsError(f"{file.path}: no metric in it is known or mapped in the site file")

    def rows(self) -> Iterator[tuple[Record, Row]]:
        for (node, target, switch, kind), streams in self._streams.items():
            for lane, stream in enumerate(self._chain(streams)):
                name = node or stem(stream.path)
                exporter = Exporters(
                    self._settings,
                    switch or name,
                    stem(stream.path) if lane else target,
                    metrics_port=to_count(target.rpartition(":")[2]) if ":" in target else None,
                ).each[kind]
                for time_ns, scrape in stream.scrapes:
                    for record, row in exporter.rows(scrape):
                        if len(stream.scrapes) == 1 or not row.get(BASELINE):
                            yield record, {"node": name, "time": time_ns} | row
                if not isinstance(exporter, SwitchPorts):
                    self._nodes.note(stream.path, name)

    def _chain(self, streams: list[_Stream]) -> list[_Stream]:
        """Files that follow each other are one endpoint's. Those that overlap in time are several's."""
        lanes: list[_Stream] = []
        for stream in sorted(streams, key=lambda stream: stream.scrapes[0][0]):
            lane = next((lane for lane in lanes if lane.scrapes[-1][0] < stream.scrapes[0][0]), None)
            if lane is not None:
                lane.scrapes += stream.scrapes
                continue
            if lanes and len(stream.scrapes) == 1:
                _log.warning(
                    "%s has the time of %s, so it is not taken to follow it", stream.path, lanes[0].path
                )
            lanes.append(stream)
        return lanes


def _host(target: tuple[str, str], samples: list[_Sample]) -> str:
    instance, hostname = target
    uname = next((sample.labels.get("nodename") for sample in samples if sample.name == _UNAME), None)
    address = instance.rpartition(":")[0] or instance
    return hostname or uname or ("" if address in ("localhost", "127.0.0.1", "[::1]") else address)


def _samples(file: TextFile, wanted: frozenset[str]) -> list[_Sample]:
    """A line's time is its own, else that of a `date` line above, else node_exporter's, else the file's."""
    times = Times(file, ())
    samples: list[_Sample] = []
    pages: list[tuple[int | None, list[tuple[str, Labels, float | None]]]] = [(None, [])]
    seen: set[tuple[str, frozenset[tuple[str, str]]]] = set()
    stamp_digits = count = 0
    for number, line in file.numbered(all_samples=False):
        try:
            if (sample := parse_line(line, wanted)) is None:
                if len(line) < 48 and is_time(line.lstrip("# ")):
                    pages.append((times.parse(line.lstrip("# "), rising=True), []))
                    seen.clear()
            elif file.is_cut(number) and len(sample[3] or "") < stamp_digits:
                raise ValueError("its timestamp is incomplete")
            elif sample[3]:
                stamp_digits = len(sample[3].partition(".")[0])
                samples.append(_Sample(epoch_ns(sample[3]), True, *sample[:3]))
            else:
                if (series := (sample[0], frozenset(sample[1].items()))) in seen:
                    pages.append((None, []))
                    seen.clear()
                seen.add(series)
                pages[-1][1].append(sample[:3])
        except ValueError as error:
            if not (file.is_cut(number) and (samples or seen)):
                raise file.error(number, error) from None
            file.leave_out(number)
            break
        count += sample is not None
        file.check_count(number, count + len(pages))
    pages = [page for page in pages if page[1]]
    for index, (stated, lines) in enumerate(pages):
        clock = next((value for name, _, value in lines if name == _CLOCK and value and value < 2**32), None)
        stated = stated or (round(clock * SECOND) if clock else None)
        time_ns = stated or file.assumed_time(index, len(pages))
        samples += [_Sample(time_ns, bool(stated) or len(pages) == 1, *line) for line in lines]
    return sorted(samples, key=lambda sample: sample.time_ns)


def _cut(samples: list[_Sample], exporter: Exporter) -> list[tuple[int, Scrape]]:
    scrapes: list[tuple[int, Scrape]] = []
    seen: dict[tuple[str, frozenset[tuple[str, str]]], int] = {}
    for time_ns, timed, name, labels, value in samples:
        series = (name, frozenset(labels.items()))
        if (name not in exporter.names and name not in exporter.extras) or seen.get(series) == time_ns:
            continue
        if not scrapes or series in seen or time_ns - scrapes[-1][0] > _SPREAD_NS:
            scrapes.append((time_ns, Scrape(time_ns / SECOND if timed else None)))
            seen.clear()
        seen[series] = time_ns
        scrapes[-1][1].add(name, labels, value)
    return [(time_ns, scrape) for time_ns, scrape in scrapes if not exporter.names.isdisjoint(scrape.metrics)]
