"""Clients are near and far, so each is held to its own usual round trip."""

from collections import Counter
from itertools import islice
from math import nan
from typing import Final

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import SECOND
from hoplens_streams.detect.expect.block import Block
from hoplens_streams.detect.signals import Floats, Ints, Mask
from hoplens_streams.hashing import mix
from hoplens_streams.runs import order_by

MAX_CLIENTS: Final = 50_000
"""Pairs of client and service in one partition."""

_KNOWN_AFTER_NS = 8 * SECOND
_RISE_PER_NS = 0.015 / (60 * SECOND)
_MOST_RISE = 0.04
"""A usual round trip falls at once, and rises by at most these shares in a minute and in one request."""


class Clients:
    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._known: dict[int, tuple[int, int, float, int]] = {}
        """When each was first and last seen, its usual round trip, and its service."""

    def usual(self, block: Block, rows: Ints, runs: Ints) -> tuple[Floats, Mask]:
        """Each sample's usual round trip, and whether that was known before the series became suspect."""
        groups = block.hashes("group", rows)
        keys = mix(groups, block.hashes("note", rows))
        ats, values = block["at"][rows], block["value"][rows]
        order, known = order_by(block["step"][rows], ats, values), self._known
        usuals, sinces = [], []
        for key, group, at, ms, run in zip(
            *(c[order].tolist() for c in (keys, groups, ats, values, runs)), strict=True
        ):
            since, last, usual, _ = entry = known.pop(key, None) or (at, at, ms, group)
            usuals.append(nan if entry[0] == at else usual)
            sinces.append(since)
            if ms < usual:
                usual = (usual + ms) / 2
            elif not run:
                usual += min(ms - usual, usual) * min(max(at - last, 0) * _RISE_PER_NS, _MOST_RISE)
            known[key] = since, at, usual, group
        for key in list(islice(known, max(len(known) - MAX_CLIENTS, 0))):
            del known[key]
            self._counters["client_rtts_forgotten"] += 1
        back = np.argsort(order)
        return np.array(usuals)[back], np.array(sinces)[back] + _KNOWN_AFTER_NS <= np.where(runs, runs, ats)

    def forget(self, group: int) -> None:
        self._known = {key: entry for key, entry in self._known.items() if entry[3] != group}

    def save(self) -> pa.Table:
        kinds = {"since": pa.int64(), "last": pa.int64(), "usual": pa.float64(), "group": pa.uint64()}
        entries = self._known.values()
        columns = {
            name: pa.array([e[n] for e in entries], kind) for n, (name, kind) in enumerate(kinds.items())
        }
        return pa.table({"key": pa.array(list(self._known), pa.uint64())} | columns)

    def restore(self, table: pa.Table) -> None:
        columns = (table[name].to_pylist() for name in ("since", "last", "usual", "group"))
        self._known = dict(zip(table["key"].to_pylist(), zip(*columns, strict=True), strict=True))
