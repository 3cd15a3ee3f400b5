"""The ring of headers, as Python sees it. The engine writes it, a page at a time."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.frames import FRAME, NO_VLAN, Frames
from hoplens_collectors.packets.jit.octets import Bytes, u8, view
from hoplens_collectors.packets.jit.structs import attach
from hoplens_collectors.packets.slices.keep import KEPT_AT, PREFIX_BYTES
from hoplens_collectors.packets.state.ring import Page, Prefix
from hoplens_schemas.jit import entry

Records = NDArray[np.uint8]
"""Packets one after the other, each a Prefix and its headers."""


class Unpacked(NamedTuple):
    frames: Frames
    resent: NDArray[np.bool_]

    @property
    def sizes(self) -> NDArray[np.int64]:
        """Of each packet's record."""
        return self.frames.index["captured"].astype(np.int64) + PREFIX_BYTES


def unpack(records: Records) -> Unpacked:
    starts = np.empty(len(records) // PREFIX_BYTES, np.int64)
    starts = starts[: _find_records(view(records), starts)]
    prefixes = records[starts[:, None] + np.arange(PREFIX_BYTES)].view(Prefix.dtype)[:, 0]
    index = np.empty(len(starts), FRAME)
    index["offset"], index["captured"], index["vlan"] = starts + PREFIX_BYTES, prefixes["kept"], NO_VLAN
    for name in ("time", "length", "link_type"):
        index[name] = prefixes[name]
    return Unpacked(Frames(records, index), prefixes["resent"])


@entry
def _find_records(records: Bytes, starts: NDArray[np.int64]) -> int:
    at = count = 0
    while at + PREFIX_BYTES <= records.size and at + PREFIX_BYTES + u8(records, at + KEPT_AT) <= records.size:
        starts[count] = at
        count += 1
        at += PREFIX_BYTES + u8(records, at + KEPT_AT)
    return count


class HeaderRing:
    """Pages are numbered from 0 on. Memory is taken as they fill."""

    def __init__(self, state: Any, megabytes: int) -> None:
        self._state = state
        self._pages = np.zeros((megabytes << 20) // Page.dtype.itemsize, Page.dtype)
        attach(state["pages"], self._pages)

    @property
    def held(self) -> range:
        """The pages that are not yet written over. The last is still being filled."""
        begun = int(self._state["pages"]["count"])
        return range(max(begun - len(self._pages), 0), begun)

    def span(self, number: int) -> tuple[int, int]:
        """The first and last time in a page."""
        page = self._pages[number % len(self._pages)]
        return int(page["first"]), int(page["last"])

    def records(self, number: int) -> Records:
        page = self._pages[number % len(self._pages)]
        records: Records = page["data"][: page["used"]].view(np.uint8)
        return records
