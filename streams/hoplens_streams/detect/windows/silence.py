"""Whether a replica still gives anyone output. A hang shows in this while its clients still wait."""

from typing import Final

import numpy as np

from hoplens_streams.detect.signals import Floats, Ints, Mask
from hoplens_streams.detect.windows.overlaps import NEVER, Reports
from hoplens_streams.runs import running_max

LONGEST_MS: Final = 60_000
"""A longer silence counts as this long."""

_OVERDUE_MS, _DESPITE_STREAMS_MS = 4000, 18_000
_FIRST_PROMPTS_MS = 1000


def quiet_since(reports: Reports) -> Floats:
    return np.where(reports["last"] < NEVER, reports["last"], reports["arrival"])


def is_overdue(reports: Reports) -> Mask:
    overdue: Mask = (reports["end"] == NEVER) & (reports["reported"] - quiet_since(reports) >= _OVERDUE_MS)
    return overdue


def output_as_of(known: Reports, reports: Reports) -> tuple[Ints, Ints]:
    """For these reports' replicas and steps: the latest known output, and the streams that flow."""
    known = known.compress(np.isin(known["replica"], reports["replica"]))
    replicas, rank = np.unique(known["replica"], return_inverse=True)
    order = np.argsort(keys := rank << 42 | known["step"])
    last = np.where(known["last"] < NEVER, known["last"], 0).astype(np.int64)
    # A stream is reported again only while it stalls, so one without a fresh report flows.
    since = known["step"] + 2 * is_overdue(known)
    flows = (known["end"] == NEVER) & (known["first"] < NEVER) & (since < known["until"])
    asked = replicas.searchsorted(reports["replica"]) << 42 | reports["step"]
    begun, ended = (
        np.sort((rank << 42 | own)[flows]).searchsorted(asked, "right") for own in (since, known["until"])
    )
    return running_max(last[order], rank[order])[keys[order].searchsorted(asked, "right") - 1], begun - ended


def silences(known: Reports, reports: Reports, overdue: Mask, firsts: Ints) -> dict[str, Ints]:
    """For each window of reports: how many attempts wait, for how long, and their first prompts."""
    if not overdue.any():
        return dict.fromkeys(("waiting", "waiting_bytes", "silent_ms"), np.zeros(len(firsts), np.int64))
    last, flowing = output_as_of(known, reports.take(firsts))
    window = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(reports)))
    now = np.maximum.reduceat(reports["reported"] * overdue, firsts)
    longest = np.minimum.reduceat(np.where(overdue, quiet_since(reports), NEVER), firsts)
    began = np.maximum(np.maximum(last, longest), now - LONGEST_MS)
    waiting = np.add.reduceat(overdue * 1, firsts)
    # An engine may work on all its prompts at once. Once it has streams, those show that it lives.
    first = (reports["arrival"] <= began[window] + _FIRST_PROMPTS_MS) | (last[window] == 0)
    due = overdue & (reports["first"] == NEVER) & first
    # A few streams may only seem to flow, because their end has not been reported.
    silent = (4 * flowing <= waiting) & (now - began >= np.where(flowing, _DESPITE_STREAMS_MS, _OVERDUE_MS))
    columns = {
        "waiting": waiting,
        "waiting_bytes": np.add.reduceat(reports["bytes"] * due, firsts),
        "silent_ms": now - began,
    }
    return {name: (own * silent).astype(np.int64) for name, own in columns.items()}
