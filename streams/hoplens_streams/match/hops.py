"""Splits a request's wait into hops. Each hop is a difference of durations, so clocks need not agree."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.records.flow_fields import UNSEEN_ENDINGS
from hoplens_streams.columns import equals, flags, floats, integers, span_ms
from hoplens_streams.match.memory import Flags
from hoplens_streams.pairing import Paired

# Two taps' stamps of one packet jitter by this much, which can make a hop slightly negative.
_JITTER_MS = 0.1

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Hops:
    """Milliseconds, NaN where unknown."""

    client_network: Floats
    upload: Floats
    between: Floats
    """Between the taps: the switch, or a gateway."""
    inner_wait: Floats
    wait: Floats
    doubtful: Flags
    """Loss, or taps that disagree on first content, may have moved time from one hop to another."""


def best_account(paired: Paired) -> pa.Table:
    """The outer copy, which is nearer to what the client felt, unless the inner one shows more."""

    def worth(table: pa.Table) -> NDArray[np.int64]:
        answered, output = (integers(table, name) >= 0 for name in ("first_byte", "first_content"))
        seen_end = ~equals(table, "ending", *UNSEEN_ENDINGS) & ~flags(table, "multiplexed")
        connected = integers(table, "request_bytes") > 0
        return 4 * output + 2 * (seen_end & connected) + (answered & ~flags(table, "inferred"))

    if not paired.both.any() or not (better := worth(paired.inner) > worth(paired.outer)).any():
        return paired.outer
    return pa.concat_tables([paired.outer, paired.inner]).take(np.arange(len(better)) + len(better) * better)


def split_wait(paired: Paired, same_bytes: Flags) -> Hops:
    """`same_bytes` is false where a proxy may have framed the response anew between the taps."""
    outer, inner = paired.outer, paired.inner
    outer_wait, inner_wait = (
        np.maximum(span_ms(t, "request_end", "first_content"), 0) for t in (outer, inner)
    )
    agree = _agree(paired, same_bytes)
    between = np.where(agree, outer_wait - inner_wait, _between_otherwise(paired, same_bytes))
    between[~paired.both | np.isnan(np.fmin(outer_wait, inner_wait))] = np.nan
    negative = between < -_JITTER_MS
    between = np.maximum(between, 0)

    # The inner tap sees the server's own timing, so its choice of first content is the better guess.
    outer_knows_better = ~np.isnan(outer_wait) & flags(inner, "inferred") & ~flags(outer, "inferred")
    trust_inner = ~agree & ~np.isnan(inner_wait) & ~outer_knows_better
    between = np.where(trust_inner | np.isnan(outer_wait), between, np.minimum(between, outer_wait))
    inner_wait = np.where(trust_inner, inner_wait, outer_wait - np.nan_to_num(between))

    client_network = floats(outer, "client_rtt_ms")
    upload = np.maximum(span_ms(outer, "start", "request_end"), 0)
    wait = np.nan_to_num(client_network) + upload + np.nan_to_num(between) + inner_wait
    doubtful = flags(outer, "disturbed") | flags(inner, "disturbed") | negative | (paired.both & ~agree)
    return Hops(client_network, upload, between, inner_wait, wait, doubtful)


def _excess(paired: Paired, until: str) -> Floats:
    """How much longer the outer tap waited for this than the inner one."""
    return span_ms(paired.outer, "request_end", until) - span_ms(paired.inner, "request_end", until)


def _same(paired: Paired, name: str) -> Flags:
    same: Flags = integers(paired.outer, name) == integers(paired.inner, name)
    return same


def _agree(paired: Paired, same_bytes: Flags) -> Flags:
    """Whether both taps timed the same request and the same first content."""
    same_place = _same(paired, "content_offset") & _same(paired, "request_bytes")
    return ~np.isnan(_excess(paired, "first_content")) & (same_place | ~same_bytes)


def _between_otherwise(paired: Paired, same_bytes: Flags) -> Floats:
    """The time between the taps by the response's first byte, or failing that by round trips to the client.

    A proxy may send headers of its own, so through one it is unknown.
    """
    by_first_byte = _excess(paired, "first_byte")
    alike = _same(paired, "request_bytes") & _same(paired, "response_bytes") & ~np.isnan(by_first_byte)
    by_round_trips = floats(paired.inner, "client_rtt_ms") - floats(paired.outer, "client_rtt_ms")
    return np.where(same_bytes, np.where(alike, by_first_byte, by_round_trips), np.nan)


def transit_ms(paired: Paired, outward: str) -> tuple[Floats, Floats]:
    """The request's way in and the response's way out, each across the two clocks. NaN for a lone copy."""

    def lag(name: str) -> Floats:
        outer, inner = integers(paired.outer, name), integers(paired.inner, name)
        return np.where(paired.both & (outer >= 0) & (inner >= 0), (inner - outer) / MILLISECOND, np.nan)

    return lag("start"), -lag(outward)


def count_tap_order(paired: Paired, copies: Flags, counters: Counter[str]) -> None:
    """Count whether the inner tap is nearer to the server, by round trips. If not, the taps are swapped."""
    to_server, to_client = (
        floats(paired.outer, n) - floats(paired.inner, n) for n in ("server_rtt_ms", "client_rtt_ms")
    )
    nearer = (np.nan_to_num(to_server) - np.nan_to_num(to_client))[copies]
    counters.update(taps_in_order=int((nearer > 0).sum()), taps_reversed=int((nearer < 0).sum()))
