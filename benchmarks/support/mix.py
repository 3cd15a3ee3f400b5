"""The messages that a healthy cluster's collectors send, made up from a seed.

A node has 8 GPUs and serves 16 streamed requests a second. Each request is seen at two taps, as a start and
as an exchange. One in four ends a connection, and one in two reads its KV cache past a storage tap. A client
asks every 20 s on average. Each tap has a collector for every 32 nodes, which reports every 0.4 s. Each node
has one too, which sends five messages a second.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_collectors.publish.outlet import Letter
from hoplens_collectors.publish.publisher import Publisher
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.engines import ENGINE_SAMPLES, JOB_REPEAT_NS, JOBS
from hoplens_schemas.records.exchanges import EXCHANGES, REQUEST_STARTS
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_schemas.records.host import HOST_SAMPLES, STORAGE_SAMPLES
from hoplens_schemas.records.ports import RNIC_SAMPLES
from hoplens_schemas.records.storage_ops import STORAGE_EXCHANGES

GPUS_PER_NODE = 8
REQUESTS_PER_NODE_S = 16
CLIENTS_PER_NODE = 20 * REQUESTS_PER_NODE_S
NODES_PER_TAP = 32
TURNS_PER_S = 5

_QUIET_NS = 60 * SECOND
"""The last watermark is this far ahead, so that no request stays held."""
_STORE = "10.9.0.1"
_PROXY, _PROXY_INSIDE = "10.7.0.1", "10.7.0.2"
_TAPS = ("edge", "cluster", "storage")

Tables = dict[Record, pa.Table]


@dataclass
class Mix:
    nodes: int
    seconds: int
    proxied: bool = False
    """Whether one proxy stands between the taps. Its legs carry no request id."""
    start_ns: int = 1_700_000_000 * SECOND
    rows: Counter[str] = field(default_factory=Counter)
    """How many of each record `letters` has given."""

    @property
    def requests(self) -> int:
        return self.rows[EXCHANGES.name] // 2

    @property
    def site(self) -> str:
        """The site file."""
        text = '[services.chat]\nendpoints = ":8000"\n'
        text += f'[storage.kv]\nendpoints = "{_STORE}:6379"\nkv_cache = true\n'
        text += "".join(f"[taps.{tap}]\n" for tap in _TAPS)
        if self.proxied:
            text += f'[address_maps.front]\noutside = "{_PROXY}:8000"\nmode = "proxy"\n'
            text += f'inside = "{_address(8, 0)}/16:8000"\n'
        return text + "".join(f'[nodes.gpu-{n}]\naddresses = "{_address(8, n)}"\n' for n in range(self.nodes))

    def letters(self) -> Iterator[list[Letter]]:
        """What is sent in each turn. A letter's `created_ns` is on the cluster's clock."""
        outlet = _Pile()
        sources = [(Publisher(name, outlet, labels), reports) for name, labels, reports in self._sources()]
        for turn in range(TURNS_PER_S * self.seconds + 1):
            now_ns = self.start_ns + turn * SECOND // TURNS_PER_S
            for publisher, reports in sources:
                if (
                    report := next(reports)
                    if turn < TURNS_PER_S * self.seconds
                    else Report((), now_ns + _QUIET_NS)
                ):
                    self.rows.update({batch.record.name: len(batch.table) for batch in report.batches})
                    publisher.publish(report)
            letters, outlet.letters = outlet.letters, []
            yield [replace(letter, created_ns=now_ns) for letter in letters]

    def _sources(self) -> Iterator[tuple[str, dict[str, str], Iterator[Report | None]]]:
        for first in range(0, self.nodes, NODES_PER_TAP):
            nodes = range(first, min(first + NODES_PER_TAP, self.nodes))
            for tap, tables in self._packets(nodes).items():
                labels = {"taps": json.dumps([tap]), "expects": json.dumps(_TAPS)}
                yield f"packets/{tap}-{first}@1", labels, self._reports(tables, 2, 0)
        for node in range(self.nodes):
            yield (
                f"host/gpu-{node}@1",
                {},
                self._reports(self._telemetry(node), TURNS_PER_S, node % TURNS_PER_S),
            )

    def _reports(self, tables: Tables, every: int, phase: int) -> Iterator[Report | None]:
        times = {record: table["time"].cast(pa.int64()).to_numpy() for record, table in tables.items()}
        sent = dict.fromkeys(tables, 0)
        for turn in itertools.count():
            if turn % every != phase:
                yield None
                continue
            now_ns = self.start_ns + turn * SECOND // TURNS_PER_S
            due = {record: int(np.searchsorted(times[record], now_ns)) for record in tables}
            yield Report([Batch(r, tables[r][sent[r] : due[r]]) for r in tables if due[r] > sent[r]], now_ns)
            sent = due

    def _packets(self, nodes: range) -> dict[str, Tables]:
        rng = np.random.default_rng([0, nodes.start])
        count = len(nodes) * REQUESTS_PER_NODE_S * (self.seconds - 1)

        def ms(median: float, spread: float) -> NDArray[np.int64]:
            return (rng.lognormal(np.log(median), spread, count) * MILLISECOND).astype(np.int64)

        start = self.start_ns + np.sort(rng.integers(0, (self.seconds - 1) * SECOND, count))
        switch, upload, read, prefill = ms(0.05, 0.2), ms(1, 0.5), ms(8, 0.3), ms(120, 0.3)
        reads, closes, chunks = (
            rng.random(count) < 0.5,
            rng.random(count) < 0.25,
            rng.integers(20, 300, count),
        )
        first = start + upload + 2 * switch + read * reads + prefill
        end = first + chunks * ms(15, 0.1)
        seen = end < self.start_ns + (self.seconds - 1) * SECOND
        clients = rng.integers(nodes.start * CLIENTS_PER_NODE, nodes.stop * CLIENTS_PER_NODE, count)
        servers = _addresses(8, rng.integers(nodes.start, nodes.stop, count))
        flow = {"client_ip": _addresses(64, clients), "client_port": rng.integers(1024, 65536, count)}
        flow |= {"server_ip": servers, "server_port": 8000, "seq": rng.integers(0, 2**32, count)}
        told = {"protocol": "http1", "kind": "stream", "ending": "complete", "method": "POST", "status": 200}
        told |= {"route": "/v1/chat/completions", "user_agent": "OpenAI", "grpc_status": None}
        told |= {"request_bytes": ms(3, 1) // 1000, "response_bytes": chunks * 230, "chunks": chunks}
        told |= {"content_offset": 400, "inter_chunk_mean_ms": (end - first) / chunks / MILLISECOND}
        told |= {"retransmits": 0, "microburst": None, "forwarded_for": None, "request_id": None}
        told |= {"client_rtt_ms": ms(20, 0.3) / MILLISECOND}
        taps: dict[str, Tables] = {}
        for tap, lag in (("edge", 0), ("cluster", switch)):
            times = {"start": start + lag, "request_end": start + upload + lag}
            times |= dict.fromkeys(("first_byte", "first_content"), first - lag)
            times |= dict.fromkeys(("last_content", "end", "time"), end - lag)
            row = {"tap": tap, "role": tap, **flow, **times}
            if self.proxied and tap == "edge":
                row |= {"server_ip": _PROXY}
            elif self.proxied:
                row |= {"client_ip": _PROXY_INSIDE, "seq": rng.integers(0, 2**32, count)}
            closed = {"transport": "tcp", "purpose": "inference", "state": "closed", "protocol": "http1"}
            taps[tap] = {
                REQUEST_STARTS: _table(REQUEST_STARTS, rng, row | {"time": start + lag}),
                EXCHANGES: _table(EXCHANGES, rng, row | told, seen),
                CONNECTIONS: _table(CONNECTIONS, rng, row | closed | {"packets": chunks}, seen & closes),
            }
        began = start + upload + switch + MILLISECOND // 2
        op = {"tap": "storage", "role": "storage", "client_ip": servers, "server_ip": _STORE}
        op |= {"client_port": 40_000 + rng.integers(0, 8, count), "server_port": 6379, "seq": flow["seq"]}
        op |= {"start": began, "end": began + read, "time": began + read, "latency_ms": read / MILLISECOND}
        op |= {"protocol": "redis", "operation": "read", "bytes": ms(4, 0.5)}
        taps["storage"] = {STORAGE_EXCHANGES: _table(STORAGE_EXCHANGES, rng, op, reads)}
        ticks = self.start_ns + np.arange(1, self.seconds - 1) * SECOND + nodes.start
        for tap, tables in taps.items():
            row = {"time": ticks, "start": ticks - SECOND, "tap": tap, "frames": 100_000}
            tables[CAPTURES] = _table(CAPTURES, rng, row)
        return taps

    def _telemetry(self, node: int) -> Tables:
        rng = np.random.default_rng([1, node])
        ticks = self.start_ns + np.arange(self.seconds - 1) * SECOND + rng.integers(0, SECOND // TURNS_PER_S)

        def samples(record: Record, devices: int, name: str | None = None, **values: Any) -> pa.Table:
            row = {"time": ticks.repeat(devices), "node": f"gpu-{node}", "interval_s": 1.0, **values}
            if name:
                row[name] = [f"{name}-{node}-{number}" for number in range(devices)] * len(ticks)
            return _table(record, rng, row)

        reported = ticks[:: JOB_REPEAT_NS // SECOND]
        job = {"time": reported, "last_seen": reported, "start": self.start_ns - SECOND, "end": None}
        return {
            GPU_SAMPLES: samples(GPU_SAMPLES, GPUS_PER_NODE, "uuid", source="nvml", mig_instance=""),
            RNIC_SAMPLES: samples(RNIC_SAMPLES, GPUS_PER_NODE, "device", state="active"),
            STORAGE_SAMPLES: samples(STORAGE_SAMPLES, 2, "device", kind="disk"),
            HOST_SAMPLES: samples(HOST_SAMPLES, 1, cpus=128),
            ENGINE_SAMPLES: samples(ENGINE_SAMPLES, 1, port=8000),
            JOBS: _table(JOBS, rng, job | {"node": f"gpu-{node}", "id": f"chat-{node}", "gpus": 8}),
        }


class _Pile:
    def __init__(self) -> None:
        self.letters: list[Letter] = []

    def send(self, letters: list[Letter]) -> None:
        self.letters += letters

    def problem(self) -> str | None:
        return None

    def close(self) -> None:
        pass


def _address(network: int, number: int) -> str:
    return f"10.{network + (number >> 16)}.{number >> 8 & 255}.{number & 255}"


def _addresses(network: int, numbers: NDArray[np.int64]) -> pa.Array:
    distinct, inverse = np.unique(numbers, return_inverse=True)
    return pa.array([_address(network, number) for number in distinct.tolist()]).take(inverse)


def _table(
    record: Record, rng: np.random.Generator, given: dict[str, Any], chosen: NDArray[np.bool_] | None = None
) -> pa.Table:
    """Rows in order of time. Of the fields not given, gauges get noise, counts 0 and texts their name."""
    count, columns = len(given["time"]), {}
    for name, kind in zip(record.arrow.names, record.arrow.types, strict=True):
        if name in given:
            values = given[name]
        elif pa.types.is_floating(kind):
            values = rng.normal(0.2, 0.01, count)
        elif pa.types.is_list(kind):
            continue
        else:
            values = {pa.string(): name, pa.bool_(): False}.get(kind, 0)
        many = isinstance(values, np.ndarray | list | pa.Array)
        columns[name] = values if many else pa.repeat(pa.scalar(values, kind), count)
    table = record.from_columns(columns)
    return (table if chosen is None else table.filter(chosen)).sort_by("time")
