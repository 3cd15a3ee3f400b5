"""Turns the gateway stage's decisions into requests and attempts."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import MATCHED_REQUESTS
from hoplens_schemas.site import Site
from hoplens_streams.columns import NO_TIME, flags, integers, rows_at, with_columns
from hoplens_streams.match.hops import count_tap_order
from hoplens_streams.match.legs import LAST_ATTEMPT, NO_LEG, REQUEST, RETRIED, WRITES
from hoplens_streams.match.memory import Flags, Ints, Names, Records
from hoplens_streams.match.outcome import OK, UNKNOWN, of_attempt, through_gateway
from hoplens_streams.match.rows import Passage, attempts, requests
from hoplens_streams.pairing import Paired

# A tap counts writes within a millisecond as one, at the time of the first.
_SAME_WRITE_NS = 1_200_000


def results_of(
    rows: pa.Table, legs: Records, names: Names, site: Site, counters: Counter[str]
) -> list[Batch]:
    heads, early = np.flatnonzero(legs["fate"] == REQUEST), np.flatnonzero(legs["early_at"])
    shown = np.flatnonzero(legs["shown"])
    if not len(heads) + len(early) + len(shown):
        return []
    rows = with_columns(rows, service=names.texts(legs["service"]))
    whole = _requests(rows, legs, heads, names, site, counters)
    # An attempt that is shown and has left is its own request's, or its partner's.
    request = np.full(len(legs) + 1, NO_LEG)
    request[heads] = np.arange(len(heads))
    own = np.where(legs["fate"][shown] == REQUEST, shown, legs["partner"][shown])
    chosen, of = np.concatenate([early, shown]), np.concatenate([np.full(len(early), NO_LEG), request[own]])
    linked = of != NO_LEG
    whole_of = whole.take(pa.array(of, mask=~linked))
    tries, fate = rows_at(rows, chosen), legs["fate"][chosen]
    outcome, inferred = of_attempt(
        tries, whole_of, linked & (fate == LAST_ATTEMPT), linked & (fate == RETRIED)
    )
    tries = with_columns(
        tries,
        time=np.concatenate([legs["early_at"][early], legs["shown_at"][shown]]),
        service=names.texts(np.concatenate([legs["early_service"][early], legs["service"][shown]])),
        outcome=outcome,
        outcome_inferred=inferred,
    )
    amends = linked & legs["reported"][chosen]
    return [Batch(MATCHED_REQUESTS, whole), attempts(tries, whole_of, amends)]


def _requests(
    rows: pa.Table, legs: Records, heads: Ints, names: Names, site: Site, counters: Counter[str]
) -> pa.Table:
    if not len(heads):
        return MATCHED_REQUESTS.empty()
    head = legs.take(heads)
    both = head["partner"] != NO_LEG
    tails = np.where(both, head["partner"], heads)
    tail, proxied = legs.take(tails), both & ~head["twin"]
    outer, inner = rows.take(heads), rows.take(tails)
    outer = with_columns(outer, multiplexed=head["multiplexed"].copy())
    outcome, inferred = _outcomes(outer, inner, head, proxied)
    if tail["at_gateway"].any():
        only_model = pc.if_else(both, None, names.texts(head["model"]))
        hidden = {name: pc.if_else(tail["at_gateway"], None, inner[name]) for name in ("replica", "version")}
        usual_model = pc.if_else(tail["at_gateway"], only_model, inner["usual_model"])
        inner = with_columns(inner, **hidden, usual_model=usual_model)
    if proxied.any():
        outer, inner = _aligned(outer, inner, head, tail, proxied)
    paired = Paired(outer, inner, both, head["left_at"].copy())
    count_tap_order(paired, head["twin"], counters)
    passage = Passage(outcome, inferred, proxied, head["attempts"].copy(), head["retry_ns"] / MILLISECOND)
    return requests(paired, passage, site)


def _outcomes(outer: pa.Table, inner: pa.Table, head: Records, proxied: Flags) -> tuple[Ints, Flags]:
    outcome, inferred = integers(outer, "outcome"), flags(outer, "outcome_inferred")
    by_copy = head["twin"] & ((outcome == UNKNOWN) | (inferred & ~flags(inner, "outcome_inferred")))
    through, guessed = through_gateway(outer, inner) if proxied.any() else (outcome, inferred)
    outcome = np.select([proxied, by_copy], [through, integers(inner, "outcome")], outcome)
    inferred = np.select([proxied, by_copy], [guessed, flags(inner, "outcome_inferred")], inferred)
    return np.where(outcome == UNKNOWN, head["verdict"], outcome), inferred


def _aligned(
    outer: pa.Table, inner: pa.Table, head: Records, tail: Records, proxied: Flags
) -> tuple[pa.Table, pa.Table]:
    """Make both legs mean the same chunk by first content, so that their difference is the gateway's.

    A leg in clear text knows which chunk that is. Of two encrypted ones, the inner shows the engine's own
    timing. The other leg's first content is then the write that lies where the gateway's delay puts it, or
    the next one if the gateway held it back.
    """
    outside, inside = integers(outer, "first_content"), integers(inner, "first_content")
    unread = flags(outer, "inferred") | head["multiplexed"]
    sure = ~np.isnan(head["lag_ms"])
    lag = np.round(np.nan_to_num(head["lag_ms"]) * MILLISECOND).astype(np.int64)
    least_lag = head["request_end"] - tail["request_end"] - _SAME_WRITE_NS
    inside = np.where(proxied & tail["multiplexed"], NO_TIME, inside)

    outward = _nearest(head, outside, inside + lag, inside + least_lag, head["finish"] + _SAME_WRITE_NS)
    outward = np.where(head["multiplexed"], inside + lag, np.maximum(outward, inside + lag))
    missed = ~head["multiplexed"] & (outward > head["closed"] + _SAME_WRITE_NS)
    lends_out = proxied & unread & (inside != NO_TIME)
    # What passed for output outside was an error or an opening event.
    silent = proxied & unread & (inside == NO_TIME) & ~np.isin(integers(inner, "outcome"), (OK, UNKNOWN))
    lends_in = proxied & ~unread & flags(inner, "inferred") & (outside != NO_TIME) & sure
    inward = _nearest(tail, inside, outside - lag, tail["request_end"], outside - least_lag)

    outside = np.where(
        silent | (lends_out & (missed | ~sure)), NO_TIME, np.where(lends_out, outward, outside)
    )
    inside = np.where(lends_out & missed, NO_TIME, np.where(lends_in, inward, inside))
    borrowed = proxied & head["multiplexed"] & sure
    end = np.where(borrowed, np.maximum(tail["finish"] + lag, head["request_end"]), head["end"])
    return (
        with_columns(
            outer,
            first_content=_times(outside),
            end=end,
            closed=np.where(borrowed, end, head["closed"]),
            response_bytes=np.where(
                borrowed, integers(inner, "response_bytes"), integers(outer, "response_bytes")
            ),
        ),
        with_columns(inner, first_content=_times(inside)),
    )


def _nearest(legs: Records, own_guess: Ints, expected: Ints, earliest: Ints, latest: Ints) -> Ints:
    """Of each leg's writes between two times, that nearest to the expected one. That itself if none is."""
    writes = np.column_stack([legs["writes"], own_guess])
    known = np.arange(WRITES + 1) < legs["written"][:, None]
    # Beyond the listed writes, the leg's own guess may be any later one.
    known[:, -1] = (own_guess != NO_TIME) & (legs["written"] < WRITES)
    possible = known & (writes >= earliest[:, None]) & (writes <= latest[:, None])
    best = np.where(possible, np.abs(writes - expected[:, None]), np.iinfo(np.int64).max).argmin(axis=1)
    return np.where(possible.any(axis=1), writes[np.arange(len(legs)), best], expected)


def _times(values: Ints) -> pa.Array:
    return pa.array(values, mask=values == NO_TIME)
