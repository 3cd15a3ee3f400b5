"""Splits a request's wait into hops. Each hop is a difference of durations, so clocks need not agree."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND
from hoplens_streams.columns import flags, floats, integers, span_ms
from hoplens_streams.pairing import Paired

# Two taps' stamps of one packet jitter by this much, which can make a hop slightly negative.
_JITTER_MS = 0.1
_SAME_CHUNK_MS = 5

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
    doubtful: NDArray[np.bool_]
    """Loss, or taps that disagree on first content, may have moved time from one hop to another."""


def split_wait(paired: Paired, same_bytes: NDArray[np.bool_]) -> Hops:
    """`same_bytes` is false where a proxy may have framed the response anew between the taps."""
    outer, inner = paired.outer, paired.inner
    outer_wait, inner_wait = (
        np.maximum(span_ms(t, "request_end", "first_content"), 0) for t in (outer, inner)
    )
    agree = ~same_bytes | (integers(outer, "content_offset") == integers(inner, "content_offset"))
    agree &= ~np.isnan(outer_wait - inner_wait)
    by_last_content = span_ms(outer, "request_end", "last_content") - span_ms(
        inner, "request_end", "last_content"
    )
    too_early = flags(outer, "inferred") & (integers(outer, "chunks") > integers(inner, "chunks"))
    agree &= same_bytes | ~(too_early & (by_last_content > outer_wait - inner_wait + _SAME_CHUNK_MS))

    # Where the taps chose different chunks, the response's first byte is a point that both timed.
    # A proxy may send headers of its own, so through one it is the last content.
    by_first_byte = span_ms(outer, "request_end", "first_byte") - span_ms(inner, "request_end", "first_byte")
    between = np.where(agree, outer_wait - inner_wait, np.where(same_bytes, by_first_byte, by_last_content))
    between = np.where(paired.both, between, np.nan)
    negative = between < -_JITTER_MS
    between = np.maximum(between, 0)

    trust_inner = (
        ~agree
        & ~np.isnan(inner_wait)
        & (np.isnan(outer_wait) | ~flags(inner, "inferred") | flags(outer, "inferred"))
    )
    between = np.where(
        trust_inner, between, np.minimum(between, np.where(np.isnan(outer_wait), np.inf, outer_wait))
    )
    inner_wait = np.where(trust_inner, inner_wait, outer_wait - np.nan_to_num(between))

    client_network, upload = floats(outer, "client_rtt_ms"), span_ms(outer, "start", "request_end")
    upload = np.maximum(upload, 0)
    wait = np.nan_to_num(client_network) + upload + np.nan_to_num(between) + inner_wait
    disturbed = flags(outer, "disturbed") | flags(inner, "disturbed")
    return Hops(
        client_network, upload, between, inner_wait, wait, disturbed | negative | (paired.both & ~agree)
    )


def transit_ms(paired: Paired, outward: str) -> tuple[Floats, Floats]:
    """The request's way in and the response's way out, each across the two clocks. NaN for a lone copy."""

    def lag(name: str) -> Floats:
        outer, inner = integers(paired.outer, name), integers(paired.inner, name)
        return np.where(paired.both & (outer >= 0) & (inner >= 0), (inner - outer) / MILLISECOND, np.nan)

    return lag("start"), -lag(outward)


def inner_lead_ms(paired: Paired) -> Floats:
    """How much nearer the inner tap is to the server, by round trips. It is negative if taps are swapped."""
    to_server, to_client = (
        floats(paired.outer, n) - floats(paired.inner, n) for n in ("server_rtt_ms", "client_rtt_ms")
    )
    same_connection = integers(paired.outer, "seq") == integers(paired.inner, "seq")
    return np.where(same_connection, np.nan_to_num(to_server) - np.nan_to_num(to_client), 0)
