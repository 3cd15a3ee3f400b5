"""Finds where a capture's clock was stepped, so that its times can be made continuous.

Any jump between two frames' times may be a step, or just silence. Two other clocks can tell: those of the
senders, in their TCP timestamps, and that of another tap which saw the same packets.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.files.capture import Capture
from hoplens_collectors.packets.frames import NO_FRAMES, Frames
from hoplens_collectors.packets.state.packet import TCP
from hoplens_collectors.packets.wire.summary import headers_of
from hoplens_schemas.clock import END, MILLISECOND, SECOND

LEAST_STEP_NS = SECOND
_AGREEMENT_NS = 100 * MILLISECOND
# So many frames on each side of a jump are searched for connections that span it.
_CONTEXT = 1 << 15
_SENDERS_ASKED, _PACKETS_ASKED = 16, 32
# The other tap may lack the very nearest packets.
_NEAREST = np.array([0, 1, 3, 7, 15, 63])

_SAMPLE = np.dtype(
    [(name, np.int64) for name in ("number", "time", "sender", "content", "timestamp")]
    + [("upward", np.bool_)]
)
_JUMP = np.dtype(
    [
        ("number", np.int64),  # of the frame after it
        ("size", np.int64),
        ("step", np.int64),  # by the senders' clocks; 0 if they do not tell
        # Packets before and after it, in each direction, the nearest first.
        ("content", np.int64, (2, 2, len(_NEAREST))),
        ("time", np.int64, (2, 2, len(_NEAREST))),
    ]
)
Rows = NDArray[np.void]


@dataclass(frozen=True)
class Step:
    number: int
    """Of the first frame after it."""
    size_ns: int


def has_jump(frames: Frames, previous_ns: int | None) -> bool:
    times = frames.index["time"]
    gaps = np.diff(times, prepend=times[0] if previous_ns is None else previous_ns)
    return bool(gaps.max() > LEAST_STEP_NS or gaps.min() < -LEAST_STEP_NS)


def find_steps(capture: Capture, others: Sequence[Capture]) -> list[Step]:
    """It reads the capture once more, and the others too if any jump is left in doubt."""
    jumps = np.concatenate(list(_doubtful_jumps(capture)))
    steps = jumps["step"].copy()
    for other in others if len(jumps) else ():
        measured = _by_other_tap(jumps, other)
        # A silence that seems shorter here than there is taken for the other tap's step forward.
        fits = (measured <= jumps["size"] + _AGREEMENT_NS) & ((measured > 0) | (jumps["size"] < 0))
        # Where both taps share a clock, only the senders know of the step.
        refines = (jumps["step"] == 0) | (abs(measured - jumps["step"]) < _AGREEMENT_NS)
        steps = np.where((abs(measured) > LEAST_STEP_NS) & fits & refines, measured, steps)
    sizes = np.minimum(steps, jumps["size"])
    return [
        Step(int(n), int(size))
        for n, size in zip(jumps["number"][steps != 0], sizes[steps != 0], strict=True)
    ]


def without_steps(frames: Frames, first_number: int, steps: Sequence[Step]) -> Frames:
    for step in steps:
        frames.index["time"][max(step.number - first_number, 0) :] -= step.size_ns
    return frames


def _samples(frames: Frames, first_number: int) -> Rows:
    headers, samples = headers_of(frames), np.zeros(len(frames), _SAMPLE)
    samples["number"], samples["time"] = first_number + np.arange(len(frames)), frames.index["time"]
    samples["sender"], samples["timestamp"] = headers["sender"], headers["timestamp"]
    samples["content"] = np.where(headers["transport"] == TCP, headers["content"], 0)
    samples["upward"] = headers["destination_port"] < headers["source_port"]
    return samples


def _doubtful_jumps(capture: Capture) -> Iterator[Rows]:
    """The jumps that no sender's clock shows to be silence."""
    window, done, count = np.zeros(0, _SAMPLE), 0, 0
    for frames in chain(capture.blocks(again=True), [NO_FRAMES]):
        window, count = np.concatenate([window, _samples(frames, count)]), count + len(frames)
        until = count if frames is NO_FRAMES else count - _CONTEXT
        places = np.flatnonzero(abs(np.diff(window["time"])) > LEAST_STEP_NS) + 1
        numbers = window["number"][places]
        places, done = places[(done <= numbers) & (numbers < until)], max(done, until)
        yield _judge(window, places) if len(places) else np.zeros(0, _JUMP)
        window = window[-2 * _CONTEXT :]


def _judge(window: Rows, places: NDArray[np.intp]) -> Rows:
    stamped = np.flatnonzero(window["timestamp"])
    order = stamped[np.argsort(window["sender"][stamped], kind="stable")]
    same = window["sender"][order[:-1]] == window["sender"][order[1:]]
    before, after = order[:-1][same], order[1:][same]
    lead = _lead(window, before, after)
    places = places[_spanning(before, after, abs(lead) < LEAST_STEP_NS // 2, len(window))[places] == 0]
    jumps = np.zeros(len(places), _JUMP)
    jumps["number"], jumps["size"] = (
        window["number"][places],
        window["time"][places] - window["time"][places - 1],
    )
    # A sender's clock that went back belongs to another connection on the same ports.
    odd = (abs(lead) > LEAST_STEP_NS) & (lead <= window["time"][after] - window["time"][before])
    for at in np.flatnonzero(_spanning(before, after, odd, len(window))[places] >= 2):
        spans = odd & (before < places[at]) & (places[at] <= after)
        step = _by_senders(window, places[at], after[spans][:_SENDERS_ASKED])
        if abs(step) > LEAST_STEP_NS and step <= jumps["size"][at] + _AGREEMENT_NS:
            jumps["step"][at] = step
            # These senders' lead is now explained.
            odd &= ~spans
    for direction in (0, 1):
        own = np.flatnonzero((window["content"] != 0) & (window["upward"] == direction))
        split = np.searchsorted(own, places)[:, None]
        for side, nearest in enumerate((split - 1 - _NEAREST, split + _NEAREST) if len(own) else ()):
            rows = window[own[nearest.clip(0, len(own) - 1)]]
            jumps["content"][:, side, direction] = np.where(
                (nearest >= 0) & (nearest < len(own)), rows["content"], 0
            )
            jumps["time"][:, side, direction] = rows["time"]
    return jumps


def _lead(window: Rows, before: NDArray[np.intp], after: NDArray[np.intp]) -> NDArray[np.int64]:
    """How much further the capture's clock went between two packets than their sender's, which counts ms."""
    ticks = (window["timestamp"][after] - window["timestamp"][before]).astype(np.int32).astype(np.int64)
    lead: NDArray[np.int64] = window["time"][after] - window["time"][before] - ticks * MILLISECOND
    return lead


def _spanning(
    before: NDArray[np.intp], after: NDArray[np.intp], chosen: NDArray[np.bool_], size: int
) -> NDArray[np.intp]:
    """For each frame, how many of the chosen pairs of packets begin before it and end at or after it."""
    begun, ended = (np.bincount(ends[chosen] + 1, minlength=size + 1) for ends in (before, after))
    return np.cumsum(begun - ended)


def _by_senders(window: Rows, place: int, packets: NDArray[np.intp]) -> int:
    """The step that senders in both directions agree on, or 0. A delay on the way shows in only one."""
    steps: tuple[list[int], list[int]] = [], []
    for packet in packets:
        own = np.flatnonzero((window["sender"] == window["sender"][packet]) & (window["timestamp"] != 0))
        sides = own[own < place][-_PACKETS_ASKED:], own[own >= place][:_PACKETS_ASKED]
        leads = [_lead(window, own[:1], side) for side in sides]
        # A clock that does not count milliseconds drifts away on each side of the jump too.
        if sum(map(np.ptp, leads)) < sum(np.ptp(window["time"][side]) for side in sides) / 4:
            steps[int(window["upward"][packet])].append(int(leads[1].min() - leads[0].min()))
    if not all(steps) or abs(np.median(steps[0]) - np.median(steps[1])) > _AGREEMENT_NS:
        return 0
    return int(np.median(steps[0] + steps[1]))


def _by_other_tap(jumps: Rows, other: Capture) -> NDArray[np.int64]:
    """How far each jump moved this tap's clock from the other's, or 0 where that cannot be told."""
    wanted, inverse = np.unique(jumps["content"].ravel(), return_inverse=True)
    first, last = np.full(len(wanted), END), np.zeros(len(wanted), np.int64)
    for frames in other.blocks(again=True):
        content = headers_of(frames)["content"]
        at = np.searchsorted(wanted, content).clip(max=len(wanted) - 1)
        hits = (wanted[at] == content) & (content != 0)
        np.minimum.at(first, at[hits], frames.index["time"][hits])
        np.maximum.at(last, at[hits], frames.index["time"][hits])
    shape = jumps["content"].shape
    found = ((first != END) & (last - first < _AGREEMENT_NS))[inverse].reshape(shape)
    nearest = found.argmax(axis=-1, keepdims=True)
    lags = np.take_along_axis(jumps["time"] - first[inverse].reshape(shape), nearest, axis=-1)[..., 0]
    down, up = (lags[:, 1] - lags[:, 0]).T
    told = found.any(axis=-1).all(axis=(1, 2)) & (abs(up - down) < LEAST_STEP_NS // 2)
    return np.where(told, (up + down) // 2, 0)
