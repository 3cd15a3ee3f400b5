"""Damage for the packet fuzzer. Most of it leaves the outer layers valid, to reach the inner ones."""

import bz2
import gzip
import lzma
import struct
from random import Random
from typing import NamedTuple

from backports import zstd

_NUMBERS = [0, 1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 20, 24, 28, 61, 62, 112, 2047, 2048, 2049, 16384, 18432]
_NUMBERS += [
    2**bits + step for bits in (7, 8, 15, 16, 24, 26, 28, 31, 32, 62, 63, 64) for step in (-4, -1, 0)
]
_TEXTS = (
    b"\r\n", b"\r\n\r\n", b"\n", b":", b" ", b'"', b"0\r\n\r\n", b"f" * 15, b"9" * 15, b"9" * 20, b"-1",
    b"a" * 2100, b"Content-Length: ", b"Transfer-Encoding: chunked\r\n", b"Upgrade: h2c\r\n",
    b"Upgrade: websocket\r\n", b"HTTP/1.1 101 \r\n\r\n", b"HTTP/1.1 100 \r\n\r\n",
    b"CONNECT a HTTP/1.1\r\n\r\n", b"data: ", b"[DONE]", b'"content":"', b'"prompt_tokens":',
    b"X-Forwarded-For: ", b"Forwarded: for=[", b"::", b"1.2.3.4", b"ffff:" * 9, b"PROXY TCP6 ",
    b"\r\n\r\n\0\r\nQUIT\n\x21\x21", b"*999999999999\r\n", b"$-1\r\n", b"%3\r\n", b"\xff" * 12,
)  # fmt: skip
_LINK_TYPES = (0, 1, 9, 12, 50, 101, 104, 108, 113, 228, 229, 239, 276, 999)
_ETHERTYPES = (0x8100, 0x88A8, 0x8847, 0x8864, 0x8926, 0x893F, 0x8909, 0x88E7, 0xD28B, 0x8808, 0x86DD, 0x0020)
_COMPRESSORS = (
    lambda data: gzip.compress(data, 1, mtime=0),
    zstd.compress,
    lambda data: bz2.compress(data, 1),
    lambda data: lzma.compress(data, preset=0),
)
_PCAPNG = b"\n\r\r\n"


class Frame(NamedTuple):
    time: int
    data: bytes
    missing: int
    """Bytes on the wire that were not captured."""
    link_type: int


def of_bytes(data: bytes, other: bytes, rng: Random) -> bytes:
    """One edit. Lengths and types stand near the start, so edits favour it."""
    at = rng.randint(0, min(len(data), rng.choice([4, 12, 48, 128, len(data)])))
    match rng.randrange(8):
        case 0 | 1 | 2:
            size = rng.choice([1, 1, 2, 3, 4, 8])
            value = rng.choice([*_NUMBERS, len(data) - at + rng.randint(-9, 9), rng.getrandbits(64)])
            new, stop = (value % 256**size).to_bytes(size, rng.choice(["big", "little"])), at + size
        case 3:
            new, stop = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]), at + 1
        case 4:
            new, stop = rng.choice(_TEXTS), at + rng.choice([0, 0, 1, 4])
        case 5:
            new, stop = b"", at + rng.choice([1, 2, 4, 16, len(data)])
        case 6:
            new, stop = data[at : at + rng.choice([1, 4, 9, 40])] * rng.choice([1, 3, 40, 200]), at
        case _:
            start = rng.choice([0, rng.randint(0, len(other))])
            new, stop = other[start : start + rng.choice([8, 64, 2000])], rng.choice([at, len(data)])
    return data[:at] + new + data[stop:]


def of_traffic(frames: list[Frame], other: list[Frame], rng: Random) -> list[Frame]:
    frames = list(frames)
    for _ in range(rng.choice([1, 2, 4, 12])):
        at = rng.randrange(len(frames))
        edit = rng.choice([_edit_payload] * 5 + [_split, _split, _edit_header, _edit_header, _edit_capture])
        edit(frames, at, rng.choice(other).data, rng)
    if rng.random() < 0.15:
        frames = _wrapped(frames, rng)
    if rng.random() < 0.15:
        snap = rng.randint(0, 200)
        frames = [_snapped(frame, snap) for frame in frames]
    return frames


def _payload_at(data: bytes) -> int:
    """Where the payload begins in a frame of Ethernet, IPv4 without options and TCP. Else 0."""
    plain = len(data) >= 54 and data[12:15] == b"\x08\x00\x45" and data[23] == 6 and data[46] >= 0x50
    return min(34 + (data[46] >> 4) * 4, len(data)) if plain else 0


def _with_payload(frame: Frame, payload: bytes, seq_step: int = 0) -> Frame:
    data = frame.data[: _payload_at(frame.data)] + payload[:60_000]
    data = data[:16] + (len(data) - 14).to_bytes(2) + data[18:]
    return frame._replace(data=_moved(data, 38, seq_step), missing=0)


def _moved(data: bytes, at: int, step: int) -> bytes:
    return data[:at] + ((int.from_bytes(data[at : at + 4]) + step) % 2**32).to_bytes(4) + data[at + 4 :]


def _edit_payload(frames: list[Frame], at: int, other: bytes, rng: Random) -> None:
    """Later sequence numbers and acknowledgements move with it, so the stream stays whole."""
    at = next(
        (n for n in range(at, len(frames)) if 0 < _payload_at(frames[n].data) < len(frames[n].data)), at
    )
    old = frames[at].data
    if not (start := _payload_at(old)):
        return _edit_header(frames, at, other, rng)
    frames[at] = _with_payload(frames[at], of_bytes(old[start:], other[_payload_at(other) :], rng))
    if step := len(frames[at].data) - len(old):
        places = {old[34:38]: 38, old[36:38] + old[34:36]: 42}
        for later, frame in enumerate(frames[at + 1 :], at + 1):
            if _payload_at(frame.data) and (place := places.get(frame.data[34:38])):
                frames[later] = frame._replace(data=_moved(frame.data, place, step))
    return None


def _split(frames: list[Frame], at: int, other: bytes, rng: Random) -> None:
    """Cut a segment into several, which may overlap or come out of order."""
    frame = frames[at]
    start = _payload_at(frame.data)
    if payload := frame.data[start:] if start else b"":
        cuts = sorted({0, *(rng.randrange(min(len(payload), rng.choice([12, 9999]))) for _ in range(5))})
        stops = [cut + rng.choice([0, 0, 0, 3]) for cut in (*cuts[1:], len(payload))]
        pieces = [_with_payload(frame, payload[a:b], a) for a, b in zip(cuts, stops, strict=True)]
        frames[at : at + 1] = rng.sample(pieces, len(pieces)) if rng.random() < 0.3 else pieces


def _edit_header(frames: list[Frame], at: int, other: bytes, rng: Random) -> None:
    data, start = frames[at].data, rng.choice([0, 12, 14, 20, 34, 38, 42, 46, 54, 62])
    frames[at] = frames[at]._replace(data=data[:start] + of_bytes(data[start:], other[start:], rng))


def _edit_capture(frames: list[Frame], at: int, other: bytes, rng: Random) -> None:
    frame = frames[at]
    match rng.randrange(7):
        case 0:
            frames[at : at + rng.choice([1, 1, 4])] = [] if at else [frame]
        case 1:
            frames.insert(rng.randint(0, len(frames)), frame)
        case 2:
            frames[at] = _snapped(frame, rng.randint(0, min(len(frame.data), 150)))
        case 3:
            frames[at] = frame._replace(missing=rng.choice(_NUMBERS) % 2**31)
        case 4:
            frames[at] = frame._replace(link_type=rng.choice(_LINK_TYPES))
        case 5:
            frames[at] = frame._replace(time=rng.choice([0, 1, 2**62]))
        case _:
            step = rng.choice([-1, 1]) * 10 ** rng.randint(6, 13)
            frames[at:] = [later._replace(time=later.time + step) for later in frames[at:]]


def _snapped(frame: Frame, size: int) -> Frame:
    return frame._replace(data=frame.data[:size], missing=frame.missing + max(len(frame.data) - size, 0))


def _wrapped(frames: list[Frame], rng: Random) -> list[Frame]:
    """All in one stack of tunnels, some of whose headers are random."""
    head = b""
    for _ in range(rng.choice([1, 1, 2, 3, 12])):
        port = rng.choice([4789, 4790, 6081, 2152, 6635, 4791])
        protocol, inner = rng.choice(
            [
                (17, struct.pack(">HHII4x", 1, 4789, 0, 8 << 24)),
                (17, struct.pack(">HHIHH4x", 1, 6081, 0, 0, 0x6558)),
                (
                    17,
                    struct.pack(">HHI", 1, port, 0)
                    + bytes([rng.choice([0, 8, 12, 0x34]), 255, 0, 3, 0, 0, 0, 0]),
                ),
                (47, struct.pack(">HH", 0, 0x6558)),
                (47, struct.pack(">HH12x", 0x1000, 0x88BE)),
                (47, struct.pack(">HH", rng.getrandbits(16), rng.choice([0x22EB, 0x88BE, 0x880B, 0x8847]))),
                (rng.choice([0, 4, 41, 43, 44, 51, 60, 137]), rng.randbytes(8)),
            ]
        )
        ip = struct.pack(">HB8xB2xII", 0x0800, 0x45, protocol, 1, 2)
        head += bytes(12) + (ip + inner if rng.random() < 0.8 else rng.choice(_ETHERTYPES).to_bytes(2))
    return [frame._replace(data=head + frame.data) for frame in frames]


def is_plain_capture(content: bytes) -> bool:
    return len(content) >= 24 and (content[:4] == _PCAPNG or b"\xa1\xb2" in (content[:2], content[3:1:-1]))


def _records(content: bytes) -> list[bytes]:
    """A capture's header and records, or blocks."""
    blocks = content[:4] == _PCAPNG
    order = "big" if content[8 if blocks else 0] in (0x1A, 0xA1) else "little"
    records, at = ([], 0) if blocks else ([content[:24]], 24)
    while at < len(content):
        stated = int.from_bytes(content[at + (4 if blocks else 8) :][:4], order)
        size = max(stated, 12) if blocks else 16 + stated
        records.append(content[at : at + size])
        at += size
    return records


def of_file(content: bytes, other: bytes, rng: Random) -> bytes:
    records, others = _records(content), _records(other)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = min(rng.randrange(len(records)), rng.choice([1, 3, 9999]))
        record, start = records[at], 4 * rng.randrange(8)
        match rng.randrange(5):
            case 0:
                records.insert(at, rng.choice(others))
            case 1:
                records[at] = of_bytes(record, rng.choice(others), rng)
            case 2:
                # A block of any type and content, in valid framing.
                body = of_bytes(record[8:-4], rng.choice(others), rng)
                body += bytes(-len(body) % 4)
                size = struct.pack("<I", len(body) + 12)
                kind = rng.choice([record[:4], struct.pack("<I", rng.randint(1, 6))])
                records[at] = kind + size + body + size
            case _:
                value = (rng.choice(_NUMBERS) % 2**32).to_bytes(4, rng.choice(["big", "little"]))
                records[at] = record[:start] + value + record[start + 4 :]
    content = b"".join(records)
    while rng.random() < 0.3:
        compress, cut = rng.choice(_COMPRESSORS), rng.choice([0, rng.randint(0, len(content))])
        content = (compress(content[:cut]) if cut else b"") + compress(content[cut:])
        if rng.random() < 0.7:
            content = of_bytes(content, other, rng)
    return content[: rng.randint(0, len(content))] if rng.random() < 0.1 else content
