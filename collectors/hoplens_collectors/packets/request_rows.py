"""The columns of requests that have ended, and of those that are still open."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_collectors.packets import names, text
from hoplens_collectors.packets.columns import Columns, Partial, ends, milliseconds
from hoplens_collectors.packets.state import exchange, flow
from hoplens_collectors.packets.text import Coded
from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.site import Site

# The HTTP status that each gRPC status stands for, as google/rpc/code.proto gives them.
_HTTP_OF_GRPC = np.array(
    [0, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401, 500]
)
_FIRST_FAILURE = 300
_FIRST_WRITES = np.tri(exchange.WRITES + 1, exchange.WRITES, -1, bool)
_SMALL_HEADERS, _FULL_RECORD = 160, 16_360


class RequestColumns:
    def __init__(self, site: Site) -> None:
        self._names = names.Names(site)
        # One for each table, since the order of rows is fixed only within a table.
        self._models, self._open_models = names.Bounded(names.MAX_MODELS), names.Bounded(names.MAX_MODELS)

    def exchanges(self, rows: NDArray[np.void]) -> Columns:
        columns = self._described(rows, self._models)
        has_forwarded = (rows["forwarded"]["high"] | rows["forwarded"]["low"]) != 0
        return (
            columns
            | _chunks(rows)
            | _errors(rows)
            | _trace(rows["trace"])
            | {
                "ending": Coded(rows["ending"], exchange.ENDINGS),
                "lead_bytes": Partial(rows["first_request_piece"], _may_be_two(rows)),
                "end_marked": rows["terminated"],
                "tenant": text.coded(rows["tenant"], self._names.tenant),
                "forwarded_for": text.spread(text.addresses(rows["forwarded"][has_forwarded]), has_forwarded),
                "client_rtt_ms": milliseconds(rows["client_rtt"]),
                "server_rtt_ms": milliseconds(rows["server_rtt"]),
                "chunk_times_us": _write_times(rows),
            }
            | {n: _unless_zero(rows[n]) for n in ("first_byte", "microburst", "request_id", "response_id")}
            | {
                n: Partial(rows[n], rows[n] >= 0)
                for n in ("status", "grpc_status", "prompt_tokens", "output_tokens")
            }
        )

    def progress(self, rows: NDArray[np.void]) -> Columns:
        return self._described(rows, self._open_models)

    def _described(self, rows: NDArray[np.void], models: names.Bounded) -> Columns:
        paths, route_at = text.distinct(rows["route"])
        routes = [*map(self._names.route, paths), names.Route(None, False)]
        agent = text.coded(rows["agent"], self._names.agent)
        codes = pa.array(rows["method"].copy()).dictionary_encode()
        methods = [names.method(code.to_bytes(8, signed=True)) for code in codes.dictionary.to_pylist()]
        method = Coded(codes.indices.to_numpy(), methods)
        streams = (rows["kind"] == exchange.STREAM) & (rows["protocol"] != flow.GRPC)
        probe = np.take([route.is_probe for route in routes], route_at) & ~streams
        probe |= agent.among(names.PROBE_AGENTS) | method.among(names.PROBE_METHODS)
        # An API that nobody listed may answer with the model's own words, and "model" may be one of them.
        listed = np.take([not (route.text or "").endswith(f"/{names.MASK}") for route in routes], route_at)
        return ends(rows["ends"]) | {
            "protocol": Coded(rows["protocol"], flow.PROTOCOLS),
            "kind": Coded(np.where(probe, exchange.PROBE, rows["kind"]), exchange.KINDS),
            "method": method,
            "route": Coded(route_at, [route.text for route in routes]),
            "user_agent": agent,
            "model": _models(rows, listed, models),
            "first_content": _unless_zero(rows["first_content"]),
            "last_content": _unless_zero(rows["last_content"]),
        }


def _unless_zero(values: NDArray[np.int64]) -> Partial:
    values = values.copy()
    return Partial(values, values != 0)


def _may_be_two(rows: NDArray[np.void]) -> NDArray[np.bool_]:
    lead = rows["first_request_piece"]
    two: NDArray[np.bool_] = (rows["protocol"] == flow.TLS_HTTP2) & (rows["request_pieces"] == 2)
    return two & (lead > _SMALL_HEADERS) & (lead < _FULL_RECORD)


def _models(rows: NDArray[np.void], listed: NDArray[np.bool_], models: names.Bounded) -> Coded:
    """A name that a successful answer gave, or one in a request that an earlier such answer gave."""
    raw, at = text.distinct(rows["model"])
    spelt = [*map(names.model, raw), None]
    places = {name: place for place, name in enumerate(spelt)}
    at = np.array([places[name] for name in spelt])[at]
    succeeded = (rows["status"] < _FIRST_FAILURE) & ~(rows["error_in_body"] & (rows["chunks"] == 0))
    confirmed = rows["model_confirmed"] & succeeded & listed
    known_from = np.array([0 if name in models.known else len(rows) for name in spelt])
    # Most names are known already.
    news = np.flatnonzero(confirmed & (known_from > 0)[at] & (at < len(raw)))
    new, first = np.unique(at[news], return_index=True)
    for place, row in sorted(zip(new, news[first], strict=True), key=lambda it: it[1]):
        spelt[place] = models(spelt[place])
        if spelt[place] != names.OTHER:
            known_from[place] = min(known_from[place], row)
    named = confirmed | (np.arange(len(rows)) >= known_from[at])
    return Coded(np.where(named, at, len(raw)), spelt)


def _chunks(rows: NDArray[np.void]) -> Columns:
    has_content, is_stream = rows["first_content"] != 0, rows["kind"] == exchange.STREAM
    timed = has_content & is_stream & (rows["last_content"] != 0)
    gaps = np.where(timed & (rows["chunks"] > 1), rows["chunks"] - 1, np.nan)
    decode_ms = (rows["last_content"] - rows["first_content"]) / MILLISECOND
    variance = rows["gap_squares"] / MILLISECOND**2 / gaps - (decode_ms / gaps) ** 2
    return {
        "content_offset": Partial(rows["content_offset"], has_content),
        "chunks": Partial(rows["chunks"], (rows["chunks"] > 0) | (is_stream & ~rows["multiplexed"])),
        "inter_chunk_mean_ms": decode_ms / gaps,
        "inter_chunk_stddev_ms": np.sqrt(np.maximum(variance, 0)),
        "inter_chunk_max_ms": rows["gap_max"] / MILLISECOND + 0 * gaps,
        "tpot_ms": decode_ms
        / np.where(timed & (rows["output_tokens"] > 1), rows["output_tokens"] - 1, np.nan),
    }


def _errors(rows: NDArray[np.void]) -> Columns:
    grpc_status = rows["grpc_status"]
    failed = (rows["error_in_body"] | (grpc_status > 0)) & (rows["status"] < _FIRST_FAILURE)
    status = np.where(grpc_status > 0, _HTTP_OF_GRPC.take(grpc_status, mode="clip"), rows["error_status"])
    return {
        "error_in_body": Partial(failed, failed | rows["body_read"]),
        "error_status": Partial(status, failed & (status > 0)),
    }


def _trace(raw: NDArray[np.int8]) -> Columns:
    span = raw[:, exchange.TRACE_SPAN_AT : exchange.TRACE_FLAGS_AT].view(">u8")[:, 0].astype(np.uint64)
    return {
        "trace_id": text.hex_digits(raw[:, : exchange.TRACE_SPAN_AT]),
        "parent_span_id": Partial(span, span != 0),
        "trace_sampled": Partial(raw[:, exchange.TRACE_FLAGS_AT] & 1 == 1, span != 0),
    }


def _write_times(rows: NDArray[np.void]) -> pa.Array:
    counts: NDArray[Any] = np.minimum(rows["written"], exchange.WRITES)
    offsets = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    times = text.packed(rows["writes"])[_FIRST_WRITES.take(counts, axis=0)]
    return pa.ListArray.from_arrays(offsets, times.view(np.uint32))
