"""Turns the engine's output tables into records."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from hoplens_collectors.packets import text
from hoplens_collectors.packets.columns import Columns, Partial, ends, milliseconds, to_arrow
from hoplens_collectors.packets.request_rows import RequestColumns
from hoplens_collectors.packets.state import exchange, flow
from hoplens_collectors.packets.state.fabric import RATE_BIN_NS
from hoplens_collectors.packets.state.packet import TCP, Address
from hoplens_collectors.packets.text import Coded
from hoplens_schemas.clock import MICROSECOND, MILLISECOND, SECOND
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.bursts import MICROBURSTS, PORT_RATES
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.exchanges import EXCHANGES, REQUEST_PROGRESS, REQUEST_STARTS
from hoplens_schemas.records.fabric import PFC_PAUSES, ROCE_FLOWS
from hoplens_schemas.records.storage_ops import STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_schemas.site.values import join_endpoint

_STORAGE_PROTOCOLS = [
    {"http1": "http", "http2": "http", "tls-http2": "tls"}.get(p or "", p) for p in flow.PROTOCOLS
]
_BINS_PER_SECOND = SECOND // RATE_BIN_NS
_BITS_PER_QUANTUM = 512
_SHOWN_FLOWS = 5


class RowMaker:
    def __init__(self, tap: str, site: Site) -> None:
        self.drops_known = False
        self._constants = {"tap": pa.scalar(tap), "role": pa.scalar(site.role_of(tap))}
        self._port_names = [None, *site.ports]
        self._link_rate = site.link_rate or np.nan
        requests = RequestColumns(site)
        # Done now, before a live capture's buffer fills: the first imports pandas, and the second compiles.
        pa.array([0])
        text.addresses(np.zeros(0, Address.dtype))
        self._outputs: dict[str, tuple[Record, Callable[[NDArray[np.void]], Columns]]] = {
            "start_rows": (REQUEST_STARTS, lambda rows: ends(rows["ends"])),
            "request_rows": (EXCHANGES, requests.exchanges),
            "progress_rows": (REQUEST_PROGRESS, requests.progress),
            "operation_rows": (STORAGE_EXCHANGES, _operations),
            "connection_rows": (CONNECTIONS, _connections),
            "capture_rows": (CAPTURES, self._captures),
            "burst_rows": (MICROBURSTS, self._bursts),
            "port_rows": (PORT_RATES, self._port_rates),
            "pair_rows": (ROCE_FLOWS, _queue_pairs),
            "pause_rows": (PFC_PAUSES, self._pauses),
        }

    def take(self, engine: Any, tables: dict[str, NDArray[np.void]]) -> Iterator[Batch]:
        """Empty the engine's output tables."""
        for name, (record, convert) in self._outputs.items():
            rows = tables[name][1 : engine[name]["count"]]
            engine[name]["count"] = 1
            if len(rows):
                yield Batch(record, self._table(record, rows, {"time": rows["reported"]} | convert(rows)))

    def _table(self, record: Record, rows: NDArray[np.void], columns: Columns) -> pa.Table:
        """A field that `columns` lacks comes from the engine's field of the same name."""
        arrays = []
        for field in record.fields:
            if field.name in self._constants:
                values = pa.repeat(self._constants[field.name], len(rows))
            else:
                values = columns[field.name] if field.name in columns else rows[field.name]
            arrays.append(values if isinstance(values, pa.Array) else to_arrow(values, field.type.arrow))
        return pa.Table.from_arrays(arrays, schema=record.arrow)

    def _captures(self, rows: NDArray[np.void]) -> Columns:
        return {
            "dropped": np.maximum(rows["reported_drops"], rows["missed_segments"]),
            "reported_drops": Partial(rows["reported_drops"], np.full(len(rows), self.drops_known)),
        }

    def _port(self, rows: NDArray[np.void]) -> Columns:
        return {
            "port": pc.coalesce(
                Coded(rows["named"], self._port_names).spelt(), text.addresses(rows["address"])
            ),
            "rate_bps": np.where(
                rows["bytes_per_ns"] > 0, np.round(rows["bytes_per_ns"] * 8 * SECOND), np.nan
            ),
        }

    def _bursts(self, rows: NDArray[np.void]) -> Columns:
        return self._port(rows) | {
            "duration_us": (rows["end"] - rows["start"]) / MICROSECOND,
            "peak_rate_bps": rows["peak_bin_bytes"] * 8.0 * _BINS_PER_SECOND,
            "peak_queue_bytes": rows["peak_queue"],
            "incast": (rows["senders"] >= 3) & (2 * rows["largest_sender"] <= rows["bytes"]),
            "top_flows": _top_flows(rows["top"]),
        }

    def _port_rates(self, rows: NDArray[np.void]) -> Columns:
        peak_bps = rows["peak_bin_bytes"] * 8.0 * _BINS_PER_SECOND
        return self._port(rows) | {"mean_bps": rows["bytes"] * 8.0, "peak_bps": peak_bps}

    def _pauses(self, rows: NDArray[np.void]) -> Columns:
        return {
            "source_mac": pa.array([mac.to_bytes(8)[2:].hex(":") for mac in rows["mac"].tolist()]),
            "requested_us": rows["quanta"] * _BITS_PER_QUANTUM / self._link_rate * (SECOND / MICROSECOND),
        }


def open_exchanges(engine: Any, tables: dict[str, NDArray[np.void]]) -> pa.Table:
    rows = tables["exchanges"][1 : engine["exchanges"]["count"]]
    rows = repack_fields(rows[["ends", "seq", "start"]])[rows["index"] != 0]
    empty = EXCHANGES.empty().select(["client_ip", "client_port", "server_ip", "server_port", "seq", "start"])
    if not len(rows):
        return empty
    return pa.table(ends(rows["ends"]) | {name: rows[name] for name in ("seq", "start")}).cast(empty.schema)


def _operations(rows: NDArray[np.void]) -> Columns:
    finished = np.isin(rows["ending"], (exchange.COMPLETE, exchange.QUIET))
    return ends(rows["ends"]) | {
        "protocol": Coded(rows["protocol"], _STORAGE_PROTOCOLS),
        "operation": Coded(rows["operation"], exchange.OPERATIONS),
        "bytes": rows["moved"],
        "latency_ms": np.where(
            finished & ~rows["blind"], np.maximum(rows["end"] - rows["start"], 0) / MILLISECOND, np.nan
        ),
        "failed": Partial(rows["failed"] > 0, rows["failed"] >= 0),
    }


def _connections(rows: NDArray[np.void]) -> Columns:
    client, server = rows["sides"][:, flow.CLIENT], rows["sides"][:, flow.SERVER]
    # Segments from the server time the way to the client, and the other way round.
    to_client, to_server = (milliseconds(side["round_trip"]["least"]) for side in (server, client))
    columns = {
        "end": rows["last"],
        "transport": Coded((rows["transport"] == TCP).astype(int), ("udp", "tcp")),
        "vlan": Partial(rows["vlan"], rows["vlan"] > 0),
        "network": np.where(client["seen"], client["network"], server["network"]),
        "initial_seq": Partial(client["initial_seq"], client["sent_syn"]),
        "purpose": Coded(rows["purpose"], flow.PURPOSES),
        "protocol": Coded(rows["protocol"], flow.PROTOCOLS),
        "state": Coded(rows["state"], flow.STATES),
        "payload_bytes": client["bytes"] + server["bytes"],
        "client_rtt_ms": to_client,
        "server_rtt_ms": to_server,
        "rtt_ms": to_client + to_server,
    }
    for name, side in (("client", client), ("server", server)):
        columns |= {
            f"{name}_{field}": side[field] for field in ("port", "bytes", "repeats", "refills", "needless")
        }
        columns[f"{name}_ip"] = text.addresses(side["address"])
    return columns


def _queue_pairs(rows: NDArray[np.void]) -> Columns:
    samples = np.where(rows["rtt_count"] > 0, rows["rtt_count"], np.nan)
    return {
        "source_ip": text.addresses(rows["source"]),
        "destination_ip": text.addresses(rows["destination"]),
        "queue_pair": rows["number"],
        "rtt_us": rows["rtt_sum"] / MICROSECOND / samples,
        "rtt_max_us": rows["rtt_max"] / MICROSECOND + 0 * samples,
    }


def _top_flows(top: NDArray[Any]) -> pa.Array:
    top = np.take_along_axis(top, np.argsort(-top["bytes"], axis=1, kind="stable")[:, :_SHOWN_FLOWS], axis=1)
    shown = top["bytes"] > 0
    flows = ends(top[shown]["ends"])
    sources = map(join_endpoint, flows["client_ip"].to_pylist(), flows["client_port"].tolist())
    destinations = map(join_endpoint, flows["server_ip"].to_pylist(), flows["server_port"].tolist())
    lines = [
        f"{a} > {b} {size}" for a, b, size in zip(sources, destinations, top[shown]["bytes"], strict=True)
    ]
    return pa.ListArray.from_arrays(np.concatenate([[0], shown.sum(axis=1).cumsum()]).astype(np.int32), lines)
