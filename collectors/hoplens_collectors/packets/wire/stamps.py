"""Hardware timestamps that packet brokers put into frames."""

from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, u8
from hoplens_collectors.packets.state.engine import ARISTA, Engine
from hoplens_collectors.packets.state.packet import Packet
from hoplens_schemas.clock import SECOND
from hoplens_schemas.jit import kernel

_TAI_AHEAD_OF_UTC = 37 * SECOND
# cPacket and Metamako both end in seconds, nanoseconds, and four bytes of flags, device and port.
_TRAILER_BYTES = 12
_FCS_BYTES = 4
_PLAUSIBLE_NS = 86_400 * SECOND


@kernel
def apply_hardware_time(engine: Engine, frame: Bytes) -> None:
    """A frame without its stamp keeps the capture's time, moved as far as the last stamped one was."""
    packet = engine.packet
    time = _arista(packet, frame) if engine.stamps == ARISTA else _trailer(engine, frame)
    if time == 0:
        packet.bad_time = True
    else:
        engine.stamp_offset = time - packet.time
    packet.time += engine.stamp_offset


@kernel
def _arista(packet: Packet, frame: Bytes) -> int:
    at = packet.stamp_at
    if at == 0 or at + 12 > frame.size:
        return 0
    if u8(frame, at + 3) >> 4 == 1:
        seconds, nanoseconds = be32(frame, at + 4), be32(frame, at + 8)
    else:
        # Only the low 16 bits are there. The rest are the capture's.
        near = packet.time // SECOND
        seconds, nanoseconds = (
            near + ((be16(frame, at + 4) - near + 0x8000) & 0xFFFF) - 0x8000,
            be32(frame, at + 6),
        )
    if nanoseconds >= SECOND:
        return 0
    return seconds * SECOND + nanoseconds - (_TAI_AHEAD_OF_UTC if u8(frame, at + 2) == 0 else 0)


@kernel
def _trailer(engine: Engine, frame: Bytes) -> int:
    """The trailer may or may not be followed by a check sequence, so both places are tried."""
    packet = engine.packet
    if frame.size < packet.length:
        return 0
    best, least = 0, _PLAUSIBLE_NS
    for at in (frame.size - _TRAILER_BYTES, frame.size - _TRAILER_BYTES - _FCS_BYTES):
        if at < (packet.end if packet.addressed else 14) or be32(frame, at + 4) >= SECOND:
            continue
        time = be32(frame, at) * SECOND + be32(frame, at + 4)
        distance = abs(time - packet.time - engine.stamp_offset)
        if distance < least:
            best, least = time, distance
    return best
