"""Keeps one copy of each packet in a capture of all of a host's interfaces (`tcpdump -i any`).

There a packet shows on each interface that it crosses (veth, bridge, overlay, NIC), perhaps cut into other
segments, and under other addresses after NAT. Each direction of a connection is followed on the interface
where its new bytes show first. Of the two connections that NAT makes of one, one is dropped whole.
"""

from typing import Annotated, Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.frames import NO_FRAMES, Frames, join
from hoplens_collectors.packets.jit.octets import bytes_of, copy, zero
from hoplens_collectors.packets.jit.structs import Int32, Struct, Table, accessor, attach
from hoplens_collectors.packets.state.engine import look_up, same_address
from hoplens_collectors.packets.state.packet import ACK, FIN, SYN, TCP
from hoplens_collectors.packets.wire.headers import seq_diff
from hoplens_collectors.packets.wire.link import SEEN_BEFORE, SLL, SLL2
from hoplens_collectors.packets.wire.summary import Header, Headers, header_at, headers_of
from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.jit import entry, kernel

MAX_PATHS: Final = 262_144
_WAYS: Final = 8
_RECENT_PACKETS: Final = 16_384
# A packet may wait for ARP between two interfaces.
_CROSSING_NS: Final = 20 * MILLISECOND
_UDP_MOVE_NS: Final = SECOND

_COPY, _KEPT, _FIRST, _FIRST_AFTER_NAT = range(4)
"""What is found of each frame. The last two are kept too, as the first of their direction."""


class _Sender(Struct):
    next: int
    ack: int
    time: int
    interface: Int32


class _Path(Struct):
    """A connection's way through the host."""

    flow: int
    time: int
    syn: int
    dropped: bool
    senders: Annotated[list[_Sender], 2]


class _Recent(Struct):
    header: Header
    time: int
    number: int


class _State(Struct):
    paths: Table
    recent: Table
    headers: Table
    rules: Table
    first_number: int
    """Of the frames at hand, among all so far."""
    outer_if_both_named: bool
    outer_if_none_named: bool


_path_at, _recent_at = accessor(_Path), accessor(_Recent)


class CopyFilter:
    """NAT's inner side, nearer to the server, is kept, unless the site names only the outer one's server."""

    def __init__(self, rules: NDArray[np.void], *, at_edge: bool, behind_edge: bool) -> None:
        self._tables = {
            "paths": np.zeros(MAX_PATHS, _Path.dtype),
            "recent": np.zeros(_RECENT_PACKETS, _Recent.dtype),
            "rules": rules,
        }
        self._state: Any = np.zeros(1, _State.dtype)[0]
        for name, rows in self._tables.items():
            attach(self._state[name], rows, count=len(rows))
        # An edge tap in front of this host sees the outer addresses, and the two taps have to agree.
        self._state["outer_if_both_named"], self._state["outer_if_none_named"] = at_edge, behind_edge
        self._held, self._held_verdicts = NO_FRAMES, np.zeros(0, np.int8)
        self.first_packets: Headers = np.zeros(0, Header.dtype)
        """Of the frames last filtered, those that were the host's first sight of a sender."""

    def filter(self, frames: Frames) -> list[Frames]:
        """The frames, with copies marked. Those after a connection's first wait a while for NAT's copy."""
        self.first_packets = self.first_packets[:0]
        link_types = frames.index["link_type"]
        if not len(frames) or link_types.max() < SLL or not np.isin(link_types, (SLL, SLL2)).any():
            return [*self.release(), frames] if len(frames) else []
        headers, times, held = headers_of(frames), frames.index["time"].copy(), len(self._held)
        verdicts = np.concatenate([self._held_verdicts, np.zeros(len(frames), np.int8)])
        attach(self._state["headers"], headers, count=len(headers))
        _judge_all(self._state, times, verdicts)
        self._state["first_number"] += len(frames)
        self.first_packets = headers[verdicts[held:] == _FIRST]
        young = np.concatenate([self._held.index["time"], times]) > times[-1] - _CROSSING_NS
        waiting = np.flatnonzero(young & (verdicts == _FIRST))
        cut = (
            int(waiting[0])
            if len(waiting) and len(verdicts) - waiting[0] < _RECENT_PACKETS
            else len(verdicts)
        )
        kept = [_marked(self._held, verdicts[: min(cut, held)]), _marked(frames, verdicts[held:cut])]
        self._held = join([self._held[cut:], frames[max(cut - held, 0) :]])
        self._held_verdicts = verdicts[cut:]
        return kept

    def release(self, before_ns: int = END) -> list[Frames]:
        """What is held back, if no frame before this time is to come and it has waited long enough."""
        if not len(self._held) or self._held.index["time"][-1] > before_ns - _CROSSING_NS:
            return []
        kept, self._held = _marked(self._held, self._held_verdicts), NO_FRAMES
        self._held_verdicts = self._held_verdicts[:0]
        return [kept]


def _marked(frames: Frames, verdicts: NDArray[np.int8]) -> Frames:
    """As many of the first frames as there are verdicts."""
    index = frames.index[: len(verdicts)].copy()
    index["link_type"][verdicts == _COPY] = SEEN_BEFORE
    return Frames(frames.data, index)


def compile_filter() -> None:
    headers_of(NO_FRAMES)
    state: Any = np.zeros(1, _State.dtype)[0]
    _judge_all(state, np.zeros(0, np.int64), np.zeros(0, np.int8))


@entry
def _judge_all(state: _State, times: NDArray[np.int64], verdicts: NDArray[np.int8]) -> int:
    """`verdicts` begins with those of the frames that were held back."""
    held = len(verdicts) - len(times)
    for at in range(len(times)):
        header, time = header_at(state.headers, at), times[at]
        verdicts[held + at] = _KEPT if header.interface == 0 else _judge(state, header, time)
        if header.interface == 0 or header.transport != TCP or verdicts[held + at] == _COPY:
            continue
        recent = _recent_at(state.recent, header.content & (_RECENT_PACKETS - 1))
        if _is_repeat(recent, header, time):
            verdicts[held + at] = _COPY
            continue
        if _is_translation(recent, header, time):
            if _prefers(state, recent.header, header):
                _path_of(state, header, time).dropped = True
                verdicts[held + at] = _COPY
                continue
            _path_of(state, recent.header, time).dropped = True
            if recent.number - state.first_number + held >= 0:
                verdicts[recent.number - state.first_number + held] = _COPY
            verdicts[held + at] = _FIRST_AFTER_NAT
        copy(bytes_of(recent.header), bytes_of(header))
        recent.time, recent.number = time, state.first_number + at
    return 0


@kernel
def _path_of(state: _State, header: Header, time: int) -> _Path:
    """A new connection takes the place of the longest silent among a few."""
    first = header.flow & (MAX_PATHS - _WAYS)
    path = _path_at(state.paths, first)
    for way in range(_WAYS):
        other = _path_at(state.paths, first + way)
        if other.flow == header.flow:
            other.time = time
            return other
        if other.time < path.time:
            path = other
    zero(bytes_of(path))
    path.flow, path.time, path.syn = header.flow, time, -1
    return path


@kernel
def _judge(state: _State, header: Header, time: int) -> int:
    path = _path_of(state, header, time)
    if header.flags & (SYN | ACK) == SYN and header.seq != path.syn:
        zero(bytes_of(path))
        path.flow, path.time, path.syn = header.flow, time, header.seq
    if path.dropped:
        return _COPY
    sender = path.senders[header.direction]
    end = header.seq + header.size + (header.flags & (SYN | FIN) != 0)
    first = sender.interface == 0
    more_bytes = first or seq_diff(end, sender.next) > 0
    more_acked = header.flags & ACK != 0 and (sender.ack == 0 or seq_diff(header.ack, sender.ack) > 0)
    news = more_bytes or more_acked if header.transport == TCP else time - sender.time > _UDP_MOVE_NS
    if header.interface != sender.interface and not news:
        return _COPY
    sender.interface, sender.time = header.interface, time
    sender.next = end if more_bytes else sender.next
    sender.ack = header.ack | 1 << 32 if more_acked else sender.ack
    return _FIRST if first else _KEPT


@kernel
def _is_repeat(recent: _Recent, header: Header, time: int) -> bool:
    """Version 1 of the cooked header does not tell a bridge from its port."""
    earlier = recent.header
    return (
        earlier.content == header.content and earlier.flow == header.flow and time - recent.time < MILLISECOND
    )


@kernel
def _is_translation(recent: _Recent, header: Header, time: int) -> bool:
    """Whether this very segment has just passed under other addresses."""
    earlier = recent.header
    same = earlier.content == header.content and abs(time - recent.time) < _CROSSING_NS
    # A bridge's NAT shows on one interface, where only a TCP timestamp or the client makes chance unlikely.
    one_client = header.flags == SYN and earlier.source_port == header.source_port
    sure = (
        earlier.interface != header.interface
        or header.timestamp != 0
        or (one_client and same_address(earlier.source, header.source))
    )
    return same and sure and earlier.flow != header.flow


@kernel
def _prefers(state: _State, earlier: Header, later: Header) -> bool:
    """Whether the connection of the earlier copy is the one to keep."""
    to_server = min(earlier.destination_port, later.destination_port) <= min(
        earlier.source_port, later.source_port
    )
    if later.flags & SYN:
        to_server = not later.flags & ACK
    named = _is_named(state, earlier, to_server)
    if named != _is_named(state, later, to_server):
        return named
    return to_server == (state.outer_if_both_named if named else state.outer_if_none_named)


@kernel
def _is_named(state: _State, header: Header, to_server: bool) -> bool:
    if to_server:
        return look_up(state.rules, header.destination, header.destination_port) != 0
    return look_up(state.rules, header.source, header.source_port) != 0
