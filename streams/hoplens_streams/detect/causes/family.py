"""What a family of causes declares."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.record import Record
from hoplens_streams.columns import floats
from hoplens_streams.detect.incidents.scene import Alarm, Finding, Scene
from hoplens_streams.detect.signals import Floats, Power, Signal
from hoplens_streams.detect.windows.rows import Samples, SignalTable

Reader = Callable[[SignalTable], Iterable[Samples]]
Rule = Callable[[Alarm, Scene], bool]

_USUALLY = " {now}, usually {usual}"


@dataclass(frozen=True)
class Cause:
    name: str
    rank: int
    """A cause ranks before those that it can bring about: a throttled GPU is also busy, slow and queues."""
    next_step: str
    load: bool = False
    """Whether mere load can look like it. Such causes come and go together, and are less sure."""
    doubt: float = 0
    """What it takes off an incident's confidence."""


@dataclass(frozen=True)
class Family:
    causes: tuple[Cause, ...]
    signals: tuple[Signal, ...]
    readers: Mapping[Record, Reader]
    """How its signals are read from rows, or from the windows of requests and attempts."""
    rules: Mapping[str, Rule] = field(default_factory=dict)
    """By signal: what else must be so before its alarm counts."""
    lingers: Mapping[str, Rule] = field(default_factory=dict)
    """By signal: what keeps its alarm on after its last sign."""
    refine: Callable[[Finding, Scene], bool] = lambda finding, scene: True
    """Adds what the family knows to any finding, and says whether the finding stands."""
    columns: str = ""
    """Those that its readers use of collectors' rows, with spaces between. No others are held."""


def latency(name: str, hop: str, cause: str, text: str, **more: Any) -> Signal:
    return replace(Signal(name, "latency", hop, cause, text + _USUALLY, "ms", rise=0.5), **more)


def level(
    name: str, cause: str, text: str, unit: str, rise: float, power: Power = "opens", **more: Any
) -> Signal:
    own = Signal(
        name, "level", "cluster", cause, text + _USUALLY, unit, power, rise=rise, chance=0.002, steps=3
    )
    return replace(own, **more)


def state(name: str, cause: str, text: str) -> Signal:
    """Something that is so or not."""
    return replace(level(name, cause, "", "ratio", 0.5), text=text + ", which is not usual")


def share(name: str, cause: str, text: str, *faulty: float, **more: Any) -> Signal:
    own = Signal(name, "share", "cluster", cause, text, "ratio", place="replica", chance=0.001, faulty=faulty)
    return replace(own, **more)


def event(name: str, hop: str | None, cause: str, text: str, enough: float = 1, **more: Any) -> Signal:
    return replace(Signal(name, "event", hop, cause, text, rise=enough, steps=1), **more)


def rate(table: pa.Table, *names: str) -> Floats:
    """The sum of some counters per second; unknown if they all are."""
    counts, interval = [floats(table, name) for name in names], floats(table, "interval_s")
    total = reduce(lambda a, b: np.where(np.isnan(a + b), np.fmax(a, b), a + b), counts)
    rates: Floats = total / np.where(interval > 0, interval, np.nan)
    return rates


def nodes_at(rows: SignalTable, column: str) -> pa.Array:
    """From addresses, or the site's names for switch ports."""
    encoded, site = rows.table[column].combine_chunks().dictionary_encode(), rows.site
    names = encoded.dictionary.to_pylist()
    addresses = [str(site.ports[n].addresses[0].network_address) if n in site.ports else n for n in names]
    endpoints = pa.table({"server_ip": addresses, "server_port": np.zeros(len(names), np.int64)})
    nodes = rows.context.directory.server_nodes(endpoints)
    # A port that only its collector's site file names is no address, and stands for itself.
    return pc.if_else(pc.equal(nodes, "::"), encoded.dictionary, nodes).take(encoded.indices)


def per_request(rows: SignalTable, name: str, values: Any, where: Any = True, **more: Any) -> Samples:
    """A signal of the sampled requests, for each service and node."""
    place: dict[str, Any] = {"note": "client_id", "at": "start", "sampled": True}
    return rows.read(name, values, where, subject="service", group="service", **place | more)
