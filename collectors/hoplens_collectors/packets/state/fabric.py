"""Switch ports, microbursts, RoCE queue pairs and pause frames."""

from typing import Annotated, Final

from hoplens_collectors.packets.jit.pools import Entry
from hoplens_collectors.packets.jit.structs import Int8, Int32, Struct, accessor
from hoplens_collectors.packets.state.exchange import Ends
from hoplens_collectors.packets.state.packet import Address

TOP_FLOWS: Final = 8
SENDER_SLOTS: Final = 512
PENDING_MESSAGES: Final = 128
RATE_BIN_NS: Final = 100_000


class Share(Struct):
    """One flow's bytes. Its `client` is the sender."""

    bytes: int
    ends: Ends


class Port(Entry, whole_lines=True):
    """Where traffic to an address goes. The site's own ports are the first rows, in its order."""

    address: Address
    named: Int32
    """The site's port that this address is behind. In that port's row, itself."""
    burst: Int32
    last: int
    queue: float
    bytes_per_ns: float
    bin: int
    bin_bytes: int
    peak_bin_bytes: int
    bytes: int
    opener: Share
    """The packet that last found the queue empty. Its destination begins the third cache line."""
    start: int
    reported: int
    threshold: int


class Sender(Struct):
    tag: Int32
    bytes: Int32
    """In units of 16."""


class BurstSummary(Entry):
    address: Address
    named: Int32
    senders: Int32
    bytes_per_ns: float
    start: int
    end: int
    reported: int
    packets: int
    bytes: int
    peak_queue: int
    peak_bin_bytes: int
    largest_sender: int
    retransmits: Int32
    requests: Int32
    top: Annotated[list[Share], TOP_FLOWS]


class Burst(BurstSummary):
    """A span in which a port's queue is not empty. It is reported only if it gets `over` the threshold."""

    over: bool
    drained: bool
    bin: int
    bin_bytes: int
    first: Sender
    """Most bursts have no other, and so never touch their row of `senders`."""
    in_use: Annotated[list[int], SENDER_SLOTS // 64]
    """A bit for each of the slots in its row of `senders`."""


class Senders(Struct):
    """Apart from its burst and never cleared, since any two frames close together begin a burst."""

    slots: Annotated[list[Sender], SENDER_SLOTS]


class PairSecond(Entry):
    source: Address
    destination: Address
    number: int
    answered: bool
    start: int
    """This and the fields below start again each second."""
    reported: int
    packets: int
    bytes: int
    sends: int
    writes: int
    reads: int
    atomics: int
    acks: int
    retransmits: int
    naks: int
    rnr_naks: int
    access_errors: int
    cnps: int
    ecn_marked: int
    foreign_packets: int
    rtt_sum: int
    rtt_count: int
    rtt_max: int


class Message(Struct):
    """A request packet that awaits its acknowledgement."""

    psn: Int32
    first_psn: Int32
    operation: Int8
    repeated: bool
    outstanding: Int32
    bytes: int
    start: int
    sent: int


class QueuePair(PairSecond):
    """Packets from one address to one queue pair."""

    last: int
    requests_seen: bool
    traced: bool
    """Answers have been tied to it."""
    to_storage: bool
    from_storage: bool
    next_psn: int
    requester: int
    """The number of the queue pair whose requests these packets answer, plus one."""
    message: Message
    """The WRITE that has begun and not ended."""
    oldest: int
    count: int
    pending: Annotated[list[Message], PENDING_MESSAGES]


class Remembered(Struct):
    """A queue pair, remembered under a request that awaits its first answer, or under its destination."""

    digest: int
    number: int


class Pause(Entry):
    mac: int
    priority: int
    start: int
    reported: int
    pauses: int
    resumes: int
    quanta: int


port_at = accessor(Port)
burst_at = accessor(Burst)
senders_at = accessor(Senders)
pair_at = accessor(QueuePair)
remembered_at = accessor(Remembered)
pause_at = accessor(Pause)
