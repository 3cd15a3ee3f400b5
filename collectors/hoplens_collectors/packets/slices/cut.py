"""Cuts a slice out of one tap's headers, and makes rows of it."""

import base64
import hashlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from backports import zstd
from numpy.typing import NDArray

from hoplens_collectors.packets.slices.ring import HeaderRing, Records, unpack
from hoplens_collectors.packets.slices.wanted import Wanted
from hoplens_collectors.packets.tables import network_and_mask
from hoplens_collectors.packets.wire.summary import Headers, headers_of
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.captures import PACKET_SLICES
from hoplens_schemas.site.values import Endpoint

PART_BYTES = 1 << 19
"""So that a row fits a Kafka message even if it does not compress."""
_DAY_NS = 86_400 * SECOND
_ALL = 2**64 - 1


class Cut:
    """Past `most_bytes` it keeps fewer connections, each whole. All taps give up the same ones first."""

    def __init__(self, wanted: Wanted, most_bytes: int) -> None:
        self.wanted = wanted
        self.reasons: list[str] = []
        """Why it lacks packets."""
        self._most_bytes = most_bytes
        self._endpoints = [Endpoint.parse(text) for text in wanted.endpoints]
        self._timed_flows = np.zeros(0, np.int64)
        self._keeps_all = wanted.else_all
        self._start_over()

    def _start_over(self) -> None:
        self._records: list[Records] = []
        self._sizes: list[NDArray[np.int64]] = []
        self._flows: list[NDArray[np.uint64]] = []
        self._last_flow, self._full = _ALL, False

    def add(self, records: Records) -> None:
        packets = unpack(records)
        headers, times = headers_of(packets.frames), packets.frames.index["time"]
        in_time = (self.wanted.start_ns <= times) & (times <= self.wanted.end_ns)
        chosen = in_time & self._concerns(headers, times)
        if self._keeps_all and chosen.any():
            self._keeps_all = False
            self._start_over()
        flows = headers["flow"].view(np.uint64)
        # Pause frames belong to no connection, and hold up all.
        chosen |= in_time & (self._keeps_all | ((headers["transport"] == 0) & self.wanted.else_all))
        chosen &= (flows <= self._last_flow) & (not self._full)
        self._records.append(records[: packets.sizes.sum()][np.repeat(chosen, packets.sizes)])
        self._sizes.append(packets.sizes[chosen])
        self._flows.append(flows[chosen])
        if sum(map(len, self._records)) > self._most_bytes:
            self._thin()

    def add_from(self, ring: HeaderRing) -> Iterator[None]:
        """It pauses after each page, so that a live capture can go on meanwhile."""
        lost_until = ring.span(ring.held.start)[0] if ring.held.start else 0
        for number in ring.held:
            first, last = ring.span(number if number in ring.held else ring.held.start)
            if number not in ring.held:
                lost_until = first
            elif first <= self.wanted.end_ns and last >= self.wanted.start_ns:
                self.add(ring.records(number))
                yield
        if lost_until > self.wanted.start_ns:
            seconds = (min(lost_until, self.wanted.end_ns) - self.wanted.start_ns) / SECOND
            self.reasons.append(f"its first {seconds:.1f} s had left the ring (capture.headers_mb)")

    def parts(self) -> Iterator[tuple[int, Records]]:
        """Runs of whole records, each with its count of packets."""
        if not self._records:
            return
        records, ends = np.concatenate(self._records), np.concatenate(self._sizes).cumsum()
        first = at = 0
        while first < len(ends):
            last = int(np.searchsorted(ends, at + PART_BYTES, side="right"))
            yield last - first, records[at : ends[last - 1]]
            first, at = last, int(ends[last - 1])

    @property
    def cut_short(self) -> str | None:
        reasons = list(self.reasons)
        if self._last_flow != _ALL:
            share = max(self._last_flow / _ALL, 0.001)
            reasons.append(f"only about {share:.1%} of its connections fit (capture.slice_mb)")
        if self._full:
            reasons.append("it ends early, since one connection filled it (capture.slice_mb)")
        return "; ".join(reasons) or None

    def _concerns(self, headers: Headers, times: NDArray[np.int64]) -> NDArray[np.bool_]:
        self._timed_flows = np.union1d(
            self._timed_flows, headers["flow"][np.isin(times, self.wanted.packet_times)]
        )
        concerned = np.isin(headers["flow"], self._timed_flows)
        for endpoint in self._endpoints:
            (high, low), (high_mask, low_mask) = network_and_mask(endpoint.network)
            for end in ("source", "destination"):
                inside = (headers[end]["low"] & low_mask == low) & (headers[end]["high"] & high_mask == high)
                concerned |= inside & (headers[f"{end}_port"] == endpoint.port) if endpoint.port else inside
        return concerned

    def _thin(self) -> None:
        records, sizes = np.concatenate(self._records), np.concatenate(self._sizes)
        flows = np.concatenate(self._flows)
        distinct, inverse = np.unique(flows, return_inverse=True)
        # Some room is left, so that this is not done again for every page.
        count = max(int(np.searchsorted(np.bincount(inverse, sizes).cumsum(), self._most_bytes * 7 // 8)), 1)
        if count < len(distinct):
            self._last_flow = int(distinct[count]) - 1
        chosen = inverse < count
        fits = np.cumsum(sizes * chosen) <= self._most_bytes
        self._full, chosen = not fits.all(), chosen & fits
        self._records, self._sizes, self._flows = (
            [records[np.repeat(chosen, sizes)]],
            [sizes[chosen]],
            [flows[chosen]],
        )


class Allowance:
    """Makes rows of one tap's slices, up to so many bytes a day."""

    def __init__(self, tap: str, megabytes: int) -> None:
        self._tap, self._most_bytes = tap, megabytes << 20
        self._day = self._spent = 0

    def rows(self, cut: Cut, time_ns: int) -> list[Batch]:
        if time_ns // _DAY_NS > self._day:
            self._day, self._spent = time_ns // _DAY_NS, 0
        parts, cut_short = [(count, _encoded(records)) for count, records in cut.parts()], cut.cut_short
        size = sum(len(text) for _, text in parts)
        if self._spent + size > self._most_bytes:
            parts, cut_short = [], "the day's slices had reached capture.slices_mb_per_day"
        else:
            self._spent += size
        wanted = cut.wanted
        same = {
            "start": wanted.start_ns,
            "end": wanted.end_ns,
            "time": time_ns,
            "id": wanted.id,
            "tap": self._tap,
        }
        rows = [
            same | {"part": _hash(text), "packets": count, "cut_short": cut_short, "headers": text}
            for count, text in parts or ([(0, "")] if cut_short else [])
        ]
        return [Batch(PACKET_SLICES, PACKET_SLICES.from_rows(rows))] if rows else []


def decoded(text: str) -> Records:
    """The records in a row's `headers`."""
    data = zstd.ZstdDecompressor().decompress(base64.b64decode(text), PART_BYTES)
    return np.frombuffer(bytearray(data), np.uint8)


def _encoded(records: Records) -> str:
    return base64.b64encode(pa.compress(records.data, "zstd", asbytes=True)).decode()


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
