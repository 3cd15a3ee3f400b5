"""Whether a replica still gives anyone output. A hang shows in this while its clients still wait."""

from typing import Final

import numpy as np

from hoplens_streams.detect.runs import running_max
from hoplens_streams.detect.signals import Floats, Ints, Keys, Mask
from hoplens_streams.detect.windows.overlaps import NEVER, Reports

LONGEST_MS: Final = 60_000
"""A longer silence counts as this long."""

_OVERDUE_MS, _DESPITE_STREAMS_MS = 4000, 18_000
_FIRST_PROMPTS_MS = 1000


def quiet_since(reports: Reports) -> Floats:
    return np.where(reports["last"] < NEVER, reports["last"], reports["arrival"])


def is_overdue(reports: Reports) -> Mask:
    overdue: Mask = (reports["end"] == NEVER) & (reports["reported"] - quiet_since(reports) >= _OVERDUE_MS)
    return overdue


class Output:
    def __init__(self, reports: Reports) -> None:
        self._replicas, rank = np.unique(reports["replica"], return_inverse=True)
        order = np.argsort(keys := rank << 42 | reports["step"])
        last = np.where(reports["last"] < NEVER, reports["last"], 0).astype(np.int64)
        self._keys, self._last = keys[order], running_max(last[order], rank[order])
        # A stream is reported again only while it stalls, so one without a fresh report flows.
        since = reports["step"] + 2 * is_overdue(reports)
        flows = (reports["end"] == NEVER) & (reports["first"] < NEVER) & (since < reports["until"])
        self._begun, self._ended = (np.sort((rank << 42 | own)[flows]) for own in (since, reports["until"]))

    def as_of(self, reports: Reports) -> tuple[Ints, Ints]:
        """For these reports' replicas and steps: the latest known output, and the streams that flow."""
        keys = self._key(reports["replica"], reports["step"])
        flowing = np.searchsorted(self._begun, keys, "right") - np.searchsorted(self._ended, keys, "right")
        return self._last[np.searchsorted(self._keys, keys, "right") - 1], flowing

    def silences(self, reports: Reports, overdue: Mask, firsts: Ints) -> dict[str, Ints]:
        """For each window of reports: how many attempts wait, for how long, and their first prompts."""
        last, flowing = self.as_of(reports[firsts])
        window = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(reports)))
        now = np.maximum.reduceat(reports["reported"] * overdue, firsts)
        longest = np.minimum.reduceat(np.where(overdue, quiet_since(reports), NEVER), firsts)
        began, waiting = (
            np.maximum(np.maximum(last, longest), now - LONGEST_MS),
            np.add.reduceat(overdue * 1, firsts),
        )
        # An engine may work on all its prompts at once. Once it has streams, those show that it lives.
        first = (reports["arrival"] <= began[window] + _FIRST_PROMPTS_MS) | (last[window] == 0)
        due = overdue & (reports["first"] == NEVER) & first
        # A few streams may only seem to flow, because their end has not been reported.
        silent = (4 * flowing <= waiting) & (
            now - began >= np.where(flowing, _DESPITE_STREAMS_MS, _OVERDUE_MS)
        )
        columns = {
            "waiting": waiting,
            "waiting_bytes": np.add.reduceat(reports["bytes"] * due, firsts),
            "silent_ms": now - began,
        }
        return {name: (own * silent).astype(np.int64) for name, own in columns.items()}

    def _key(self, replicas: Keys, steps: Ints) -> Ints:
        return np.searchsorted(self._replicas, replicas) << 42 | steps
