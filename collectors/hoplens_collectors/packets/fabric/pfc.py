"""Pause frames: priority flow control, and the plain pause of a whole link."""

from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, bytes_of
from hoplens_collectors.packets.jit.pools import NONE, first_with, insert, remove, take
from hoplens_collectors.packets.state.engine import Engine, digest, emit
from hoplens_collectors.packets.state.fabric import pause_at
from hoplens_schemas.jit import kernel

_PAUSE, _PRIORITY_PAUSE = 0x0001, 0x0101
_PRIORITIES = 8
WHOLE_LINK = _PRIORITIES


@kernel
def handle_pause(engine: Engine, frame: Bytes) -> None:
    at = engine.packet.at
    if engine.packet.source_mac_at == 0:
        return
    if at + 4 <= frame.size and be16(frame, at) == _PAUSE:
        _count(engine, frame, WHOLE_LINK, be16(frame, at + 2))
    elif at + 4 + 2 * _PRIORITIES <= frame.size and be16(frame, at) == _PRIORITY_PAUSE:
        for priority in range(_PRIORITIES):
            if be16(frame, at + 2) >> priority & 1:
                _count(engine, frame, priority, be16(frame, at + 4 + 2 * priority))


@kernel
def _count(engine: Engine, frame: Bytes, priority: int, quanta: int) -> None:
    source = engine.packet.source_mac_at
    mac = be16(frame, source) << 32 | be32(frame, source + 2)
    hash = digest(mac ^ engine.key[0], priority ^ engine.key[1])
    pause = pause_at(engine.pauses, first_with(engine.pause_buckets, hash))
    while pause.index != NONE and (pause.mac != mac or pause.priority != priority):
        pause = pause_at(engine.pauses, pause.chain)
    if pause.index == NONE:
        pause = pause_at(engine.pauses, take(engine.pauses))
        if pause.index == NONE:
            engine.counts.overflows += 1
            return
        insert(engine.pause_buckets, engine.pauses, pause.index, hash)
        pause.mac, pause.priority, pause.start = mac, priority, engine.packet.time
    pause.pauses += quanta > 0
    pause.resumes += quanta == 0
    pause.quanta += quanta


@kernel
def sweep_pauses(engine: Engine) -> None:
    for index in range(1, engine.pauses.count if engine.pauses.live else 0):
        pause = pause_at(engine.pauses, index)
        if pause.index != NONE:
            pause.reported = engine.now
            emit(engine, engine.pause_rows, bytes_of(pause))
            remove(engine.pause_buckets, engine.pauses, index)
