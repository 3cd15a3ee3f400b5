"""Round trips between nodes over UDP, with each host's own delay told apart by the kernel's timestamps.

    prober    send() ... t1 --- request ---> t2 ... recv()    answerer
              recv() ... t4 <--- reply ----- t3 ... send()

The kernel takes t1 to t4 at the device. The answerer learns t3 only after it has sent, so t3 - t2 follows in
a second packet. The wire's round trip is (t4 - t1) - (t3 - t2), which needs no common clock.
"""

import contextlib
import secrets
import select
import socket
import statistics
import struct
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hoplens_collectors.probes.results import Result
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.values import join_endpoint

PATIENCE_NS = 2 * SECOND
"""A probe without a reply by then is lost."""
MOST_ANSWERS_PER_S = 2000

_MESSAGE = struct.Struct("!4sBQq")
"""The magic, its kind, the probe's token, and in a follow-up t3 - t2."""
_MAGIC = b"hpl1"
_REQUEST, _REPLY, _FOLLOW_UP, _GOODBYE = range(4)
# A request is larger than its two answers, so that it amplifies nothing. The message is at its end, which is
# where it is found in the copy that the kernel returns with t1.
_PADDING = bytes(128)
_SO_TIMESTAMPING = 37
_SOFTWARE_STAMPS = 1 << 1 | 1 << 3 | 1 << 4
"""SOF_TIMESTAMPING_TX_SOFTWARE, RX_SOFTWARE and SOFTWARE."""
_TIMESPEC = struct.Struct("ll")

Address = tuple[str, int]


@dataclass
class _Probe:
    peer: str
    sent_ns: int
    left_ns: int | None = None
    arrived_ns: int | None = None
    read_ns: int | None = None
    turnaround_ns: int | None = None


class Pinger:
    """Probes and answers on one socket. It answers only the addresses in `peers`."""

    def __init__(self, own: Address, peers: Mapping[str, Address]) -> None:
        self._peers, self._names = peers, {address: name for name, address in peers.items()}
        self._socket = socket.socket(socket.AF_INET6 if ":" in own[0] else socket.AF_INET, socket.SOCK_DGRAM)
        try:
            self._socket.bind(own)
        except OSError as error:
            self._socket.close()
            raise InputError(f"cannot answer probes at {join_endpoint(*own)}: {error.strerror}") from error
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPING, _SOFTWARE_STAMPS)
        self._probes: dict[int, _Probe] = {}
        self._replies: dict[int, tuple[Address, int]] = {}
        """Of each reply in this second, where it went and its t2."""
        self._second = 0
        self._heard_ns: dict[str, int] = {}
        """Since when each peer is known to run. A probe from before that is no loss."""
        self._probed_by: set[Address] = set()

    def send(self, peer: str) -> None:
        token = secrets.randbits(64)
        self._probes[token] = _Probe(peer, time.time_ns())
        self._send(self._peers[peer], _REQUEST, token)

    def serve(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while True:
            select.select([self._socket], [], [], max(until - time.monotonic(), 0))
            for kind, token, _, stamp_ns, _ in self._read(socket.MSG_ERRQUEUE):
                self._note_sent(kind, token, stamp_ns)
            for message in self._read(0):
                self._take(*message)
            if time.monotonic() >= until:
                return

    def take_results(self) -> list[Result]:
        """One for each peer, of the probes that have had their time."""
        before_ns, by_peer = time.time_ns() - PATIENCE_NS, dict[str, list[_Probe]]()
        for token, probe in list(self._probes.items()):
            if probe.sent_ns < before_ns or (probe.read_ns and probe.turnaround_ns is not None):
                by_peer.setdefault(probe.peer, []).append(self._probes.pop(token))
        return [_result(peer, probes, self._heard_ns.get(peer)) for peer, probes in sorted(by_peer.items())]

    def close(self) -> None:
        """Tell the others, so that they do not take the silence for loss."""
        for address in [*self._probed_by] * 3:
            self._send(address, _GOODBYE, 0)
        self._socket.close()

    def _send(self, address: Address, kind: int, token: int, turnaround_ns: int = 0) -> None:
        # A packet that has no route is lost like any other.
        with contextlib.suppress(OSError):
            message = _MESSAGE.pack(_MAGIC, kind, token, turnaround_ns)
            self._socket.sendto(_PADDING * (kind == _REQUEST) + message, address)

    def _read(self, flags: int) -> Iterator[tuple[int, int, int, int | None, Address | None]]:
        for _ in range(256):
            try:
                data, notes, _, address = self._socket.recvmsg(512, 512, flags)
            except OSError:
                return
            if len(data) < _MESSAGE.size:
                continue
            magic, kind, token, turnaround_ns = _MESSAGE.unpack(data[-_MESSAGE.size :])
            stamps = (note for *about, note in notes if about == [socket.SOL_SOCKET, _SO_TIMESTAMPING])
            seconds, nanoseconds = _TIMESPEC.unpack_from(next(stamps, bytes(_TIMESPEC.size)))
            if magic == _MAGIC and (kind != _REQUEST or len(data) > len(_PADDING)):
                yield (
                    kind,
                    token,
                    turnaround_ns,
                    seconds * SECOND + nanoseconds or None,
                    address and address[:2],
                )

    def _note_sent(self, kind: int, token: int, stamp_ns: int | None) -> None:
        if kind == _REQUEST and token in self._probes:
            self._probes[token].left_ns = stamp_ns
        elif kind == _REPLY and stamp_ns and token in self._replies:
            address, arrived_ns = self._replies[token]
            self._send(address, _FOLLOW_UP, token, stamp_ns - arrived_ns)

    def _take(
        self, kind: int, token: int, turnaround_ns: int, stamp_ns: int | None, address: Address | None
    ) -> None:
        if address is None or (peer := self._names.get(address)) is None:
            return
        if kind == _GOODBYE:
            self._heard_ns.pop(peer, None)
            return
        self._heard_ns.setdefault(peer, time.time_ns())
        if kind == _REQUEST:
            self._answer(address, token, stamp_ns or time.time_ns())
        elif (probe := self._probes.get(token)) and probe.peer == peer:
            if kind == _REPLY:
                probe.arrived_ns, probe.read_ns = stamp_ns, time.time_ns()
            else:
                probe.turnaround_ns = turnaround_ns

    def _answer(self, address: Address, token: int, arrived_ns: int) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._replies = second, {}
        if len(self._replies) < MOST_ANSWERS_PER_S and token not in self._replies:
            self._replies[token] = address, arrived_ns
            self._probed_by.add(address)
            self._send(address, _REPLY, token)


def _result(peer: str, probes: list[_Probe], heard_ns: int | None) -> Result:
    counted = [p for p in probes if p.read_ns or (heard_ns is not None and p.sent_ns >= heard_ns)]
    if not counted:
        return Result(
            "round_trip", peer, verdict="silent", detail="no answer: it, its link or its prober is down"
        )
    result = Result(
        "round_trip", peer, sent=len(counted), lost=sum(probe.read_ns is None for probe in counted)
    )
    parts = [
        (
            p.arrived_ns - p.left_ns - p.turnaround_ns,
            p.left_ns - p.sent_ns + p.read_ns - p.arrived_ns,
            p.turnaround_ns,
        )
        for p in counted
        if p.left_ns and p.arrived_ns and p.read_ns and p.turnaround_ns is not None
    ]
    if parts:
        medians = (max(statistics.median(column), 0) / MILLISECOND for column in zip(*parts, strict=True))
        result.latency_ms, result.own_delay_ms, result.target_delay_ms = medians
    return result
