"""Turns the engine's output tables into records."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_collectors.packets import text
from hoplens_collectors.packets.state import exchange, flow
from hoplens_collectors.packets.state.fabric import RATE_BIN_NS
from hoplens_collectors.packets.state.packet import TCP, Address
from hoplens_schemas.clock import MICROSECOND, MILLISECOND, SECOND
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.bursts import MICROBURSTS, PORT_RATES
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.exchanges import EXCHANGES, REQUEST_STARTS
from hoplens_schemas.records.fabric import PFC_PAUSES, ROCE_FLOWS
from hoplens_schemas.records.storage_ops import STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_schemas.site.values import join_endpoint

Rows = NDArray[np.void]
Columns = dict[str, Any]

_STORAGE_PROTOCOLS = [
    {"http1": "http", "http2": "http", "tls-http2": "tls"}.get(p or "", p) for p in flow.PROTOCOLS
]
_BINS_PER_SECOND = SECOND // RATE_BIN_NS
_BITS_PER_QUANTUM = 512
_SHOWN_FLOWS = 5
_UNREAD = (
    "trace_id", "model", "tenant", "error_in_body", "error_status", "end_marked", "multiplexed",
    "request_payload_bytes", "response_payload_bytes",
)  # fmt: skip


class RowMaker:
    def __init__(self, tap: str, site: Site) -> None:
        self.drops_known = False
        self._constants = {"tap": tap, "role": site.role_of(tap)}
        self._port_names = [None, *site.ports]
        self._link_rate = site.link_rate or np.nan
        self._routes = text.Routes()
        # Done now, before a live capture's buffer fills: the first imports pandas, and the second compiles.
        pa.array([0])
        text.addresses(np.zeros(0, Address.dtype))
        self._outputs: dict[str, tuple[Record, Callable[[Rows], Columns]]] = {
            "start_rows": (REQUEST_STARTS, lambda rows: _ends(rows["ends"])),
            "request_rows": (EXCHANGES, self._exchanges),
            "operation_rows": (STORAGE_EXCHANGES, _operations),
            "connection_rows": (CONNECTIONS, _connections),
            "capture_rows": (CAPTURES, self._captures),
            "burst_rows": (MICROBURSTS, self._bursts),
            "port_rows": (PORT_RATES, self._port_rates),
            "pair_rows": (ROCE_FLOWS, _queue_pairs),
            "pause_rows": (PFC_PAUSES, self._pauses),
        }

    def take(self, engine: Any, tables: dict[str, Rows]) -> Iterator[Batch]:
        """Empty the engine's output tables."""
        for name, (record, convert) in self._outputs.items():
            rows = tables[name][1 : engine[name]["count"]]
            engine[name]["count"] = 1
            if len(rows):
                yield Batch(record, self._table(record, rows, {"time": rows["reported"]} | convert(rows)))

    def _table(self, record: Record, rows: Rows, columns: Columns) -> pa.Table:
        """A field that `columns` lacks comes from the engine's field of the same name."""
        arrays = []
        for field in record.arrow:
            if field.name in self._constants:
                values = pa.repeat(self._constants[field.name], len(rows))
            else:
                values = columns[field.name] if field.name in columns else rows[field.name]
            if isinstance(values, np.ndarray):
                # A copy, since the engine writes over its tables.
                values = pa.array(values.copy(), from_pandas=True)
            arrays.append(values.cast(field.type, safe=False))
        return pa.Table.from_arrays(arrays, schema=record.arrow)

    def _exchanges(self, rows: Rows) -> Columns:
        routes, agents = text.texts(rows["route"], self._routes), text.texts(rows["agent"], text.word)
        probe = text.are_probes(routes, agents) & (rows["kind"] != exchange.STREAM)
        forwarded = text.addresses(rows["forwarded"])
        has_content = rows["first_content"] != 0
        stream = has_content & (rows["kind"] == exchange.STREAM)
        gaps = np.where(stream & (rows["chunks"] > 1), rows["chunks"] - 1, np.nan)
        decode_ms = (rows["last_content"] - rows["first_content"]) / MILLISECOND
        variance = rows["gap_squares"] / MILLISECOND**2 / gaps - (decode_ms / gaps) ** 2
        return _ends(rows["ends"]) | {
            "protocol": text.names(rows["protocol"], flow.PROTOCOLS),
            "kind": text.names(np.where(probe, exchange.PROBE, rows["kind"]), exchange.KINDS),
            "ending": text.names(rows["ending"], exchange.ENDINGS),
            "method": text.texts(rows["method"].astype(">i8"), text.word),
            "route": routes,
            "user_agent": agents,
            **dict.fromkeys(_UNREAD, pa.nulls(len(rows))),
            **dict.fromkeys(("chunk_times_us", "chunk_sizes"), pa.array([[]] * len(rows))),
            "forwarded_for": pc.if_else(pc.equal(forwarded, "::"), None, forwarded),
            "content_offset": _only(rows["content_offset"], has_content),
            "chunks": _only(rows["chunks"], (rows["chunks"] > 0) | (rows["kind"] == exchange.STREAM)),
            "inter_chunk_mean_ms": decode_ms / gaps,
            "inter_chunk_stddev_ms": np.sqrt(np.maximum(variance, 0)),
            "inter_chunk_max_ms": rows["gap_max"] / MILLISECOND + 0 * gaps,
            "tpot_ms": decode_ms
            / np.where(stream & (rows["output_tokens"] > 1), rows["output_tokens"] - 1, np.nan),
            "client_rtt_ms": _milliseconds(rows["client_rtt"]),
            "server_rtt_ms": _milliseconds(rows["server_rtt"]),
            **{
                n: _only(rows[n], rows[n] != 0)
                for n in ("first_byte", "first_content", "last_content", "microburst", "request_id")
            },
            **{
                n: _only(rows[n], rows[n] >= 0)
                for n in ("status", "grpc_status", "prompt_tokens", "output_tokens")
            },
        }

    def _captures(self, rows: Rows) -> Columns:
        return {
            "dropped": np.maximum(rows["reported_drops"], rows["missed_segments"]),
            "reported_drops": _only(rows["reported_drops"], np.full(len(rows), self.drops_known)),
        }

    def _port(self, rows: Rows) -> Columns:
        return {
            "port": pc.coalesce(text.names(rows["named"], self._port_names), text.addresses(rows["address"])),
            "rate_bps": np.where(
                rows["bytes_per_ns"] > 0, np.round(rows["bytes_per_ns"] * 8 * SECOND), np.nan
            ),
        }

    def _bursts(self, rows: Rows) -> Columns:
        return self._port(rows) | {
            "duration_us": (rows["end"] - rows["start"]) / MICROSECOND,
            "peak_rate_bps": rows["peak_bin_bytes"] * 8.0 * _BINS_PER_SECOND,
            "peak_queue_bytes": rows["peak_queue"],
            "incast": (rows["senders"] >= 3) & (2 * rows["largest_sender"] <= rows["bytes"]),
            "top_flows": _top_flows(rows["top"]),
        }

    def _port_rates(self, rows: Rows) -> Columns:
        peak_bps = rows["peak_bin_bytes"] * 8.0 * _BINS_PER_SECOND
        return self._port(rows) | {"mean_bps": rows["bytes"] * 8.0, "peak_bps": peak_bps}

    def _pauses(self, rows: Rows) -> Columns:
        return {
            "source_mac": text.texts(rows["mac"].astype(">i8"), lambda mac: mac[2:].hex(":")),
            "requested_us": rows["quanta"] * _BITS_PER_QUANTUM / self._link_rate * (SECOND / MICROSECOND),
        }


def open_exchanges(engine: Any, tables: dict[str, Rows]) -> pa.Table:
    rows = tables["exchanges"][1 : engine["exchanges"]["count"]]
    rows = rows[rows["index"] != 0]
    empty = EXCHANGES.empty().select(["client_ip", "client_port", "server_ip", "server_port", "seq", "start"])
    if not len(rows):
        return empty
    return pa.table(_ends(rows["ends"]) | {name: rows[name] for name in ("seq", "start")}).cast(empty.schema)


def _only(values: NDArray[Any], known: NDArray[np.bool_]) -> pa.Array:
    return pa.array(values.copy(), mask=~known)


def _milliseconds(nanoseconds: NDArray[Any]) -> NDArray[np.float64]:
    return np.where(nanoseconds > 0, nanoseconds / MILLISECOND, np.nan)


def _ends(ends: NDArray[Any]) -> Columns:
    return {
        "client_ip": text.addresses(ends["client"]),
        "client_port": ends["client_port"],
        "server_ip": text.addresses(ends["server"]),
        "server_port": ends["server_port"],
    }


def _operations(rows: Rows) -> Columns:
    finished = np.isin(rows["ending"], (exchange.COMPLETE, exchange.QUIET))
    return _ends(rows["ends"]) | {
        "protocol": text.names(rows["protocol"], _STORAGE_PROTOCOLS),
        "operation": text.names(rows["operation"], exchange.OPERATIONS),
        "bytes": rows["moved"],
        "latency_ms": np.where(
            finished & ~rows["blind"], np.maximum(rows["end"] - rows["start"], 0) / MILLISECOND, np.nan
        ),
        "failed": _only(rows["failed"] > 0, rows["failed"] >= 0),
    }


def _connections(rows: Rows) -> Columns:
    client, server = rows["sides"][:, flow.CLIENT], rows["sides"][:, flow.SERVER]
    # Segments from the server time the way to the client, and the other way round.
    to_client, to_server = (_milliseconds(side["round_trip"]["least"]) for side in (server, client))
    columns = {
        "end": rows["last"],
        "transport": text.names((rows["transport"] == TCP).astype(int), ("udp", "tcp")),
        "vlan": _only(rows["vlan"], rows["vlan"] > 0),
        "network": np.where(client["seen"], client["network"], server["network"]),
        "initial_seq": _only(client["initial_seq"], client["sent_syn"]),
        "purpose": text.names(rows["purpose"], flow.PURPOSES),
        "protocol": text.names(rows["protocol"], flow.PROTOCOLS),
        "state": text.names(rows["state"], flow.STATES),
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


def _queue_pairs(rows: Rows) -> Columns:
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
    ends = _ends(top[shown]["ends"])
    sources = map(join_endpoint, ends["client_ip"].to_pylist(), ends["client_port"].tolist())
    destinations = map(join_endpoint, ends["server_ip"].to_pylist(), ends["server_port"].tolist())
    lines = [
        f"{a} > {b} {size}" for a, b, size in zip(sources, destinations, top[shown]["bytes"], strict=True)
    ]
    return pa.ListArray.from_arrays(np.concatenate([[0], shown.sum(axis=1).cumsum()]).astype(np.int32), lines)
