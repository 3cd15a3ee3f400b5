"""Saved Prometheus text: one scrape, many in one file, or a file for each."""

import itertools
import logging
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from hoplens_collectors.sampling.columns import groups
from hoplens_collectors.sampling.prometheus import is_sample
from hoplens_collectors.sampling.text_file import TextFile
from hoplens_collectors.switch.metrics import SwitchPorts
from hoplens_collectors.telemetry.exporters import Exporters, nothing_known_in
from hoplens_collectors.telemetry.local_time import CaptureSpan, offset_of
from hoplens_collectors.telemetry.nodes import NodeNames, stem
from hoplens_collectors.telemetry.replay import with_column
from hoplens_collectors.telemetry.scrape_text import CLOCK, SeriesIndex, read_samples
from hoplens_collectors.telemetry.spool import Spool, times_of
from hoplens_collectors.telemetry.targets import UNAME, Found, Origin, Target
from hoplens_schemas.clock import END
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.telemetry import Telemetry

_log = logging.getLogger(__name__)


class UnknownMetricsError(InputError):
    """A file is Prometheus text, but holds nothing that is stored."""


@dataclass
class _Stream:
    """What one file has of one target."""

    number: int
    path: Path
    first_ns: int = END
    last_ns: int = 0
    names: set[str] = field(default_factory=set)
    uname: str = ""
    kinds: set[int] = field(default_factory=set)
    """The exporters that know its metrics."""


def recognises(file: TextFile) -> bool:
    return any(line.startswith("# TYPE ") or is_sample(line) for line in file.head)


class ScrapeFiles:
    """Gathers files first, since a counter's increase may lie between two of them."""

    def __init__(self, settings: Telemetry, nodes: NodeNames, capture_span: CaptureSpan) -> None:
        self._settings = settings
        self._nodes = nodes
        self._capture_span = capture_span
        self._exporters = {name: Exporters(settings, name) for name in ("", *settings.switches)}
        wanted = {text: name for each in self._exporters.values() for text, name in each.wanted.items()}
        self._index = SeriesIndex(wanted | {CLOCK: CLOCK, UNAME: UNAME})
        self._samples = Spool[None]()
        self._numbers = itertools.count()
        self._streams: dict[tuple[str, str, Origin, str | None], list[_Stream]] = defaultdict(list)
        """By node, switch, origin and pod."""

    def add(self, file: TextFile, given: str | None) -> None:
        switch = next((name for name in (given, stem(file.path)) if name in self._settings.switches), "")
        streams = self._read(file)
        exporters = self._exporters[switch].each
        for stream in streams.values():
            stream.kinds = {
                kind for kind, one in enumerate(exporters) if not one.names.isdisjoint(stream.names)
            }
            stream.names.clear()
        if not any(stream.kinds for stream in streams.values()):
            raise UnknownMetricsError(f"{file.path}: {nothing_known_in(next(iter(file.blocks())))}")
        hosts = {origin: origin.node(self._nodes, stream.uname) for origin, stream in streams.items()}
        named = set(hosts.values()) - {""}
        # Only some exporters name their host. In a file of one host, the others are its too.
        only = next(iter(named)) if len(named) == 1 else ""
        chosen = self._nodes.for_file(file.path, given, named)
        for origin, stream in streams.items():
            if stream.kinds:
                pod = self._nodes.pod_at(origin.address) or self._nodes.pod_at(given or stem(file.path))
                self._streams[chosen or hosts[origin] or only, switch, origin, pod].append(stream)

    def rows(self) -> Found:
        targets: list[Target] = []
        target_of = np.full(next(self._numbers), -1)
        for (node, switch, origin, pod), streams in self._streams.items():
            for chain, name in _chains(streams):
                path, kinds = chain[0].path, self._exporters[switch].each
                target_of[[stream.number for stream in chain]] = len(targets)
                targets.append(
                    Target(
                        self._settings,
                        node or stem(path),
                        origin,
                        switch or node or stem(path),
                        name or pod or "",
                    )
                )
                targets[-1].replica = pod
                if not all(isinstance(kinds[kind], SwitchPorts) for kind in chain[0].kinds):
                    self._nodes.note(path, node or stem(path))
        for window, _ in self._samples.windows():
            if window:
                table = pa.concat_tables(window[None])
                yield from self._feed(table, target_of[table["stream"].to_numpy()], targets)
        for target in targets:
            yield from target.close()

    def _read(self, file: TextFile) -> dict[Origin, _Stream]:
        streams: dict[Origin, _Stream] = {}
        waiting = Spool[None]()
        for table in read_samples(file, self._index):
            times, series = times_of(table), table["series"].to_numpy()
            distinct, places = np.unique(series, return_inverse=True)
            owners = [self._owner(file.path, streams, number) for number in distinct.tolist()]
            numbers = np.array([stream.number for stream in owners])[places]
            for group in groups(numbers):
                stream = owners[places[group[0]]]
                stream.first_ns = min(stream.first_ns, int(times[group].min()))
                stream.last_ns = max(stream.last_ns, int(times[group].max()))
            waiting.add(None, table.append_column("stream", pa.array(numbers)))
        if streams:
            span = min(s.first_ns for s in streams.values()), max(s.last_ns for s in streams.values())
            offset = offset_of(file, span, self._capture_span)
            for _, table in waiting.as_added():
                self._samples.add(None, with_column(table, "time", pa.array(times_of(table) - offset)))
            for stream in streams.values():
                stream.first_ns, stream.last_ns = stream.first_ns - offset, stream.last_ns - offset
        return streams

    def _owner(self, path: Path, streams: dict[Origin, _Stream], number: int) -> _Stream:
        series = self._index.series[number]
        if (stream := streams.get(series.origin)) is None:
            stream = streams[series.origin] = _Stream(next(self._numbers), path)
        stream.names.add(series.name)
        if series.name == UNAME:
            stream.uname = series.labels.get("nodename", "")
        return stream

    def _feed(self, table: pa.Table, owners: np.ndarray, targets: list[Target]) -> Found:
        order = np.lexsort((times_of(table), owners))
        table, owners = table.take(order), owners[order]
        times, timed = times_of(table), table["timed"].to_numpy()
        series = [self._index.series[number] for number in table["series"].to_numpy().tolist()]
        values = pa.array(table["value"].to_numpy(), from_pandas=True).to_pylist()
        starts = np.flatnonzero((np.diff(owners, prepend=-1) != 0) | (np.diff(times, prepend=0) != 0))
        for start, end in itertools.pairwise([*starts.tolist(), len(times)]):
            if owners[start] >= 0:
                samples = dict(zip(series[start:end], values[start:end], strict=True))
                yield from targets[owners[start]].add(int(times[start]), samples, timed=timed[start])


def _chains(streams: list[_Stream]) -> list[tuple[list[_Stream], str]]:
    """Files of like metrics that follow each other are one endpoint's. Those that overlap are several's.

    Each but the first of those comes with its file's name, to tell its engines apart.
    """
    chains: list[tuple[list[_Stream], str]] = []
    for stream in sorted(streams, key=lambda stream: stream.first_ns):
        alike = [chain for chain, _ in chains if chain[-1].kinds & stream.kinds]
        if earlier := next((chain for chain in alike if chain[-1].last_ns < stream.first_ns), None):
            earlier.append(stream)
            continue
        if alike and stream.first_ns == stream.last_ns:
            _log.warning(
                "%s has the time of %s, so it is not taken to follow it", stream.path, alike[0][0].path
            )
        chains.append(([stream], stem(stream.path) if alike else ""))
    return chains
