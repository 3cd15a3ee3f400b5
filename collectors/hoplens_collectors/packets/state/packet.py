"""A frame, and the packet decoded from it."""

from typing import Final

from hoplens_collectors.packets.jit.structs import Int8, Int32, Struct, accessor

TCP: Final = 6
UDP: Final = 17

FIN: Final = 0x01
SYN: Final = 0x02
RST: Final = 0x04
ACK: Final = 0x10
ECE: Final = 0x40

CONGESTION_EXPERIENCED: Final = 3
IPV4_MAPPED: Final = 0xFFFF << 32


class Frame(Struct):
    """Laid out as frames.FRAME."""

    time: int
    offset: int
    captured: Int32
    length: Int32
    link_type: Int32
    vlan: Int32


class Address(Struct):
    """An IPv6 address, or an IPv4 address mapped into ::ffff:0:0/96."""

    high: int
    low: int


class Packet(Struct, whole_lines=True):
    """The innermost packet of a frame."""

    layer: int
    """Where decoding ended: DONE, MAC_CONTROL, UNINTERESTING or MALFORMED."""
    content_address: int
    content_size: int
    """The frame's captured bytes."""
    time: int
    length: int
    """Of the whole frame on the wire."""
    at: int
    """Where the next header begins, and at last the payload."""
    end: int
    """Where the packet ends on the wire, which may be beyond what was captured."""
    source_mac_at: int
    """0 where the link type has none."""
    stamp_at: int
    """Where an Arista header begins, or 0."""
    vlan: int
    network: int
    """A hash of its VLAN tags and tunnel ids."""
    source: Address
    destination: Address
    addressed: bool
    bad_time: bool
    congested: bool
    more_fragments: bool
    already_received: bool
    """It carries a D-SACK."""
    resent: bool
    mirrored: bool
    """It is a second copy, from a mirror port or another interface."""
    hop_limit: Int8
    fragment_offset: int
    ip_id: int
    transport: int
    source_port: int
    destination_port: int
    size: int
    """Of its payload."""
    seq: int
    ack: int
    flags: int
    window: int
    timestamp: int
    digest: int
    """Of the TCP header, the addresses and the network, to know a mirror port's copy by."""
    flow_hash: int
    direction: int
    """CLIENT or SERVER, once its flow is found."""
    flow: Int32
    exchange: Int32
    """Where its state is likely to be. These two serve only to prefetch it."""


class Fragmented(Struct):
    """The TCP header of a fragmented packet, kept for its later fragments."""

    digest: int
    source_port: int
    destination_port: int
    base_seq: int
    ack: int


frame_at = accessor(Frame)
fragmented_at = accessor(Fragmented)
