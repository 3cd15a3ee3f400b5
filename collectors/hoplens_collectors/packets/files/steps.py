"""Finds where a capture's clock was stepped, so that its times can be made continuous.

Any jump between two frames' times may be a step, or just silence. Two other clocks can tell: those of the
senders, in their TCP timestamps, and that of another tap which saw the same packets.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.merge import SET_BACK_NS
from hoplens_collectors.packets.files.capture import Capture
from hoplens_collectors.packets.frames import CLOCK_STEP, NO_FRAMES, Frames, join
from hoplens_collectors.packets.state.packet import TCP
from hoplens_collectors.packets.wire.summary import headers_of
from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.jit import entry

LEAST_STEP_NS = SECOND
_AGREEMENT_NS = 100 * MILLISECOND
# So many frames on each side of a jump are searched for connections that span it.
_FEW_FRAMES, _MANY_FRAMES = 20, 4096
# So many are carried from one block to the next.
_CONTEXT_FRAMES = 96
_BUSY_NS = 10 * MILLISECOND
_SENDERS_ASKED, _PACKETS_ASKED = 16, 32
# The other tap may lack the very nearest packets.
_NEAREST = np.array([0, 1, 3, 7, 15])

_SAMPLE = np.dtype(
    [(name, np.int64) for name in ("number", "time", "sender", "content", "timestamp")]
    + [("upward", np.bool_)]
)
_JUMP = np.dtype(
    [
        ("number", np.int64),  # of the frame after it
        ("size", np.int64),
        ("suspect", np.bool_),  # a sender's clock disagrees with it
        ("step", np.int64),  # by the senders' clocks; 0 if they do not tell
        # Packets before and after it, in each direction, the nearest first.
        ("content", np.int64, (2, 2, len(_NEAREST))),
        ("time", np.int64, (2, 2, len(_NEAREST))),
    ]
)


class SteadyClock:
    """A capture's blocks with the steps of its clock taken out."""

    def __init__(self, capture: Capture, others: Sequence[Capture], say: Callable[[int, int], None]) -> None:
        """`say` gets the number of the first frame after each step, and the step in nanoseconds."""
        self._capture, self._say = capture, say
        self._others = [] if capture.is_pipe else [other for other in others if not other.is_pipe]
        self._said = 0

    def blocks(self, *, again: bool = False) -> Iterator[Frames]:
        number = total = 0
        for frames, jumps in _with_jumps(self._capture, again):
            steps = jumps["step"]
            if len(jumps) and self._others:
                steps = self._witnessed["step"][np.searchsorted(self._witnessed["number"], jumps["number"])]
            if total:
                frames.index["time"] -= total
            for first, size in zip(jumps["number"].tolist(), steps.tolist(), strict=True):
                if not size:
                    continue
                if self._capture.is_live and abs(total + size) > SET_BACK_NS:
                    # Corrected times would stay that far from every other collector's.
                    yield from (frames[: first - number], CLOCK_STEP)
                    frames, number, size = frames[first - number :], first, -total
                elif first > self._said:
                    self._said = first
                    self._say(first, size)
                frames.index["time"][first - number :] -= size
                total += size
            number += len(frames)
            yield frames

    @cached_property
    def _witnessed(self) -> NDArray[np.void]:
        """Every doubtful jump, with what the other taps make of it. All captures are read again for this."""
        jumps = np.concatenate([jumps for _, jumps in _with_jumps(self._capture, again=True)])
        by_senders = jumps["step"].copy()
        for other in self._others:
            measured = _by_other_tap(jumps, other)
            # A silence that seems shorter here than there is taken for the other tap's step forward.
            fits = (measured <= jumps["size"] + _AGREEMENT_NS) & ((measured > 0) | (jumps["size"] < 0))
            # Where both taps share a clock, only the senders know of the step.
            refines = (by_senders == 0) | (abs(measured - by_senders) < _AGREEMENT_NS)
            taken = (abs(measured) > LEAST_STEP_NS) & fits & refines
            jumps["step"][taken] = np.minimum(measured, jumps["size"])[taken]
        return jumps[["number", "step"]].astype([("number", np.int64), ("step", np.int64)])


def _with_jumps(capture: Capture, again: bool) -> Iterator[tuple[Frames, NDArray[np.void]]]:
    """Each block, and its jumps that no sender's clock shows to be silence.

    A file's block does not end just after a jump, since what follows is needed to judge it. The engine needs
    that too, to tell a jump from one wild time. A pipe's next frame may be long in coming.
    """
    before, held, number, none = NO_FRAMES, NO_FRAMES, 0, np.zeros(0, _JUMP)
    for block in chain(capture.blocks(again=again), [NO_FRAMES]):
        if not len(block) and block is not NO_FRAMES:
            yield block, none
            continue
        frames, held = join([held, block]) if len(held) else block, NO_FRAMES
        jumps = none
        if _has_jump(frames.index, int(before.index["time"][-1]) if len(before) else END):
            times = np.concatenate([before.index["time"], frames.index["time"]])
            places = np.flatnonzero(abs(np.diff(times)) > LEAST_STEP_NS) + 1
            places = places[places >= len(before)]
            late = places[places > len(times) - _CONTEXT_FRAMES]
            if len(late) and block is not NO_FRAMES and not capture.is_pipe:
                cut = late[0] - len(before)
                frames, held, places = frames[:cut], join([frames[cut:]]), places[places < late[0]]
            if len(places):
                jumps = _examine([before, frames, held], times, places, number - len(before))
        lacking = _CONTEXT_FRAMES - len(frames)
        before = join([before[-lacking:], frames] if lacking > 0 else [frames[-_CONTEXT_FRAMES:]])
        number += len(frames)
        yield frames, jumps


@entry
def _has_jump(index: NDArray[np.void], time_before: int) -> bool:
    """Few blocks do, and NumPy would take four passes to say so. END stands for no frame before."""
    for number in range(len(index)):
        time = index[number].time
        if time_before != END and abs(time - time_before) > LEAST_STEP_NS:
            return True
        time_before = time
    return False


def _examine(
    blocks: Sequence[Frames], times: NDArray[np.int64], places: NDArray[np.intp], first_number: int
) -> NDArray[np.void]:
    """Silences are common, so many frames are looked at only where a few raise a suspicion."""
    # Where many connections take turns, the few do not show one of them twice.
    wide = (places >= _FEW_FRAMES) & (times[places - 1] - times[(places - _FEW_FRAMES).clip(0)] < _BUSY_NS)
    while True:
        near = _near(places, np.where(wide, _MANY_FRAMES, _FEW_FRAMES), sum(map(len, blocks)))
        jumps = _judge(_samples(blocks, near, first_number), np.searchsorted(near, places))
        suspects = np.isin(places + first_number, jumps["number"][jumps["suspect"]])
        if not (suspects & ~wide).any():
            return jumps
        wide |= suspects


def _near(places: NDArray[np.intp], reach: NDArray[np.int64], count: int) -> NDArray[np.intp]:
    """The frames within reach of these places."""
    firsts, ends = np.sort((places - reach).clip(0)), np.sort((places + reach).clip(max=count))
    # The spans are cut so that none overlaps the one before.
    firsts = np.maximum(firsts, np.concatenate([[0], ends[:-1]]))
    sizes = ends - firsts
    near: NDArray[np.intp] = np.repeat(firsts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
    return near


def _samples(blocks: Sequence[Frames], chosen: NDArray[np.intp], first_number: int) -> NDArray[np.void]:
    """`chosen` counts through all the blocks."""
    samples, at = np.zeros(len(chosen), _SAMPLE), 0
    samples["number"] = first_number + chosen
    for block in blocks:
        own = slice(*np.searchsorted(chosen, (at, at + len(block))))
        frames, rows = Frames(block.data, block.index.take(chosen[own] - at)), samples[own]
        headers, at = headers_of(frames), at + len(block)
        rows["time"], rows["sender"], rows["timestamp"] = (
            frames.index["time"],
            headers["sender"],
            headers["timestamp"],
        )
        rows["content"] = np.where(headers["transport"] == TCP, headers["content"], 0)
        rows["upward"] = headers["destination_port"] < headers["source_port"]
    return samples


def _judge(window: NDArray[np.void], places: NDArray[np.intp]) -> NDArray[np.void]:
    """The jumps before these samples, less those that are silence."""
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
    doubters = _spanning(before, after, odd, len(window))[places]
    jumps["suspect"] = (doubters > 0) | (jumps["size"] < 0)
    for at in np.flatnonzero(doubters >= 2):
        spans = odd & (before < places[at]) & (places[at] <= after)
        step = _by_senders(window, places[at], after[spans][:_SENDERS_ASKED])
        if abs(step) > LEAST_STEP_NS and step <= jumps["size"][at] + _AGREEMENT_NS:
            jumps["step"][at] = min(step, jumps["size"][at])
            # These senders' lead is now explained.
            odd &= ~spans
    for direction in (0, 1):
        own = np.flatnonzero((window["content"] != 0) & (window["upward"] == direction))
        split = np.searchsorted(own, places)[:, None]
        for side, nearest in enumerate((split - 1 - _NEAREST, split + _NEAREST) if len(own) else ()):
            rows = own[nearest.clip(0, len(own) - 1)]
            jumps["content"][:, side, direction] = np.where(
                (nearest >= 0) & (nearest < len(own)), window["content"][rows], 0
            )
            jumps["time"][:, side, direction] = window["time"][rows]
    return jumps


def _lead(window: NDArray[np.void], before: NDArray[np.intp], after: NDArray[np.intp]) -> NDArray[np.int64]:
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


def _by_senders(window: NDArray[np.void], place: int, packets: NDArray[np.intp]) -> int:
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


def _by_other_tap(jumps: NDArray[np.void], other: Capture) -> NDArray[np.int64]:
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
    each = jumps["time"] - first[inverse].reshape(shape)
    lags = np.take_along_axis(each, nearest, axis=-1)
    down, up = (lags[:, 1] - lags[:, 0])[..., 0].T
    # After a stall the lag shrinks again, and after a step it stays.
    stays = (~found | (abs(each - lags) < _AGREEMENT_NS))[:, 1].all(axis=(1, 2))
    told = stays & found.any(axis=-1).all(axis=(1, 2)) & (abs(up - down) < LEAST_STEP_NS // 2)
    return np.where(told, (up + down) // 2, 0)
