"""Writes large captures of many connections. They share no code with hoplens."""

import json
import lzma
import random
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

SERVER = "10.200.0.1"
TOKENS = 100
_STEP_NS = 20_000_000
_START_NS = 1_800_000_000 * 10**9
_SYN, _ACK, _FIN, _PUSH = 0x02, 0x10, 0x01, 0x08
# Where the client's address and port stand in a record, by whether it sends.
_ADDRESS_AT, _PORT_AT = {True: 42, False: 46}, {True: 50, False: 52}
_FIRST_CLIENT = (10 << 24) + 256
_FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
_BATCH = 50_000

Packet = tuple[bool, int, bytes]
"""Whether the client sends it, its flags and its payload."""

_OPENING = [(True, _SYN, b""), (False, _SYN | _ACK, b""), (True, _ACK, b"")]
_CLOSING = [(True, _FIN | _ACK, b""), (False, _FIN | _ACK, b""), (True, _ACK, b"")]


def write_capture(path: Path, connections: int, packets: int, tls: bool, colliding: bool = False) -> int:
    """Every connection streams one answer after another, a token each 20 ms. Returns the packets written.

    With `colliding`, address and port have one sum and one exclusive or in all of them.
    """
    numbers = np.arange(connections)
    ports = 0xFFFF - (_FIRST_CLIENT + numbers) % 0x10000 if colliding else np.full(connections, 40000)
    return _write(path, [(_FIRST_CLIENT + numbers, ports, _conversation(tls, -(-packets // connections)))])


def write_short(path: Path, connections: int, at_once: int, close: bool = True) -> int:
    """Each connection carries one small request in clear text. Clients have 5,000 addresses among them."""
    steps = [_OPENING, _exchange(), *([_CLOSING] if close else [])]
    waves = np.arange(connections).reshape(-1, at_once)
    return _write(path, ((_FIRST_CLIENT + wave % 5000, 32768 + wave // 5000, steps) for wave in waves))


def write_joined(path: Path, connections: int, packets: int) -> int:
    """TLS connections that began before the capture. Each record is on a random one, and is acknowledged.

    Records have 230 to 250 bytes, and one in a hundred is a new request. A connection has one every 20 ms.
    """
    rng, sent = np.random.default_rng(1), np.tile([5000, 1000], (connections, 1))
    head = len(_record(True, _ACK, b"", {True: 0, False: 0}, 0))
    heads = np.array(
        [list(_record(side, _ACK, b"", {True: 0, False: 0}, 0)) for side in (False, True)], np.uint8
    )
    with path.open("wb") as file:
        file.write(_FILE_HEADER)
        for first in range(0, packets // 2, _BATCH):
            who, asks = rng.integers(connections, size=_BATCH), (rng.random(_BATCH) < 0.01).astype(int)
            sizes, numbers = rng.integers(230, 251, _BATCH), np.empty((_BATCH, 2), int)
            for row, (number, side, size) in enumerate(
                zip(who.tolist(), asks.tolist(), sizes.tolist(), strict=True)
            ):
                numbers[row] = sent[number, side], sent[number, 1 - side]
                sent[number, side] += size
            times = _START_NS + (first + np.arange(_BATCH)) * (_STEP_NS // connections)
            data = _heads(heads, asks, who, times, sizes, numbers[:, 0], numbers[:, 1])
            acks = _heads(heads, 1 - asks, who, times + 1000, 0 * sizes, numbers[:, 1], numbers[:, 0] + sizes)
            body = rng.integers(256, size=(_BATCH, 250), dtype=np.uint8)
            body[:, :4], body[:, 4] = (23, 3, 3, 0), sizes - 5
            kept = np.ones((_BATCH, 2 * head + 250), bool)
            kept[:, head : head + 250] = np.arange(250) < sizes[:, None]
            file.write(np.hstack([data, body, acks])[kept].data)
    return 2 * (first + _BATCH)


def _heads(heads: np.ndarray, from_client: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    who, times, sizes, seq, ack = columns
    rows, places = heads[from_client], np.where(from_client, _ADDRESS_AT[True], _ADDRESS_AT[False])
    length = sizes + rows.shape[1] - 16
    rows[:, :16] = (
        np.column_stack([times // 10**9, times % 10**9 // 1000, length, length]).astype("<u4").view("u1")
    )
    rows[:, 32:36] = np.column_stack([length - 14, times // 4000 & 0xFFFF]).astype(">u2").view("u1")
    rows[:, 54:62] = np.column_stack([seq, ack]).astype(">u4").view("u1")
    clients = (_FIRST_CLIENT + who)[:, None].astype(">u4").view("u1")
    np.put_along_axis(rows, places[:, None] + np.arange(4), clients, axis=1)
    return rows


def write_repeated(path: Path, recordings: Iterable[Path], packets: int, at_once: bool) -> int:
    """Copies of real IPv4 captures until there are so many packets, each at its own pace and addresses.

    They follow one another, or all begin within a minute, as in a cluster of that many times the size.
    """
    pieces = [_indexed(lzma.decompress(recording.read_bytes())) for recording in recordings]
    rounds = -(-packets // sum(len(starts) for _, starts in pieces))
    rng, begin_ns, size, copies, columns = np.random.default_rng(1), _START_NS, 0, [], []
    for number, (original, starts) in enumerate(pieces * rounds):
        data, stamps = original.copy(), starts[:, None] + np.arange(8)
        times = data[stamps].view("<u4").astype(np.int64) @ (10**9, 1)
        times += (_START_NS + rng.integers(60 * 10**9) if at_once else begin_ns) - times.min()
        data[stamps] = np.column_stack(np.divmod(times, 10**9)).astype("<u4").view("u1")
        ipv4 = starts[(data[starts + 28] == 8) & (data[starts + 29] == 0)]
        for place in _ADDRESS_AT.values():
            data[ipv4 + place], data[ipv4 + place + 1] = 10 + number // 256, number % 256
        copies.append(data)
        columns.append(np.column_stack([times, size + starts, size + np.append(starts[1:], len(data))]))
        begin_ns, size = times.max() + 10**6, size + len(data)
    content, index = np.concatenate(copies).data, np.concatenate(columns)
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B23C4D, 2, 4, 0, 0, 262_144, 1))
        file.writelines(content[a:b] for a, b in index[np.argsort(index[:, 0], kind="stable"), 1:])
    return len(index)


def _indexed(capture: bytes) -> tuple[np.ndarray, np.ndarray]:
    starts, at = [], len(_FILE_HEADER)
    while at < len(capture):
        starts.append(at)
        at += 16 + struct.unpack_from("<I", capture, at + 8)[0]
    return np.frombuffer(capture, np.uint8), np.array(starts)


def _write(path: Path, waves: Iterable[tuple[np.ndarray, np.ndarray, Iterable[list[Packet]]]]) -> int:
    """A wave is clients' addresses and ports, and the steps that each of them takes."""
    rng = np.random.default_rng(1)
    written = number = 0
    with path.open("wb") as file:
        file.write(_FILE_HEADER)
        for addresses, ports, steps in waves:
            sent, count = {True: 1000, False: 5000}, len(addresses)
            for step in steps:
                # Connections take their turns in a new order each time, as they are not in step on a wire.
                order = rng.permutation(count)
                times = _START_NS + number * _STEP_NS + np.arange(count) * (_STEP_NS // count)
                stamps = np.column_stack([times // 10**9, times % 10**9 // 1000]).astype("<u4").view(np.uint8)
                columns = []
                for from_client, flags, payload in step:
                    one = np.frombuffer(_record(from_client, flags, payload, sent, number), np.uint8)
                    record = np.tile(one, (count, 1))
                    record[:, :8] = stamps
                    record[:, _ADDRESS_AT[from_client] :][:, :4] = (
                        addresses[order, None].astype(">u4").view(np.uint8)
                    )
                    record[:, _PORT_AT[from_client] :][:, :2] = (
                        ports[order, None].astype(">u2").view(np.uint8)
                    )
                    columns.append(record)
                    sent[from_client] += len(payload) + bool(flags & (_SYN | _FIN))
                file.write(np.hstack(columns).data if columns else b"")
                written += len(step) * count
                number += 1
    return written


def _exchange() -> list[Packet]:
    request = b'POST /v1/embeddings HTTP/1.1\r\nHost: llm\r\nContent-Length: 16\r\n\r\n{"input":"word"}'
    answer = b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 14\r\n\r\n{"data":[0.5]}'
    return [
        (True, _ACK | _PUSH, request),
        (False, _ACK, b""),
        (False, _ACK | _PUSH, answer),
        (True, _ACK, b""),
    ]


def _record(from_client: bool, flags: int, payload: bytes, sent: dict[bool, int], number: int) -> bytes:
    ports = (40000, 8000) if from_client else (8000, 40000)
    ack = sent[not from_client] if flags & _ACK else 0
    tcp = struct.pack(">HHIIBBHHH", *ports, sent[from_client], ack, 0x80, flags, 65535, 0, 0)
    tcp += struct.pack(">IIi", 0x0101080A, number * 20 + 1, 0)
    server = bytes(map(int, SERVER.split(".")))
    ip = (
        struct.pack(">BBHHHBBH", 0x45, 0, 52 + len(payload), (number + 2) & 0xFFFF, 0x4000, 64, 6, 0)
        + server * 2
    )
    frame = b"\2\0\0\0\0\1\2\0\0\0\0\2\x08\0" + ip + tcp + payload
    return struct.pack("<IIII", 0, 0, len(frame), len(frame)) + frame


def _conversation(tls: bool, packets: int) -> Iterator[list[Packet]]:
    rng = random.Random(1)

    def record(kind: int, body: bytes) -> bytes:
        return struct.pack(">BHH", kind, 0x0303, len(body)) + body

    def data(from_client: bool, text: bytes) -> list[Packet]:
        payload = record(23, rng.randbytes(len(text) + 17)) if tls else text
        return [(from_client, _ACK | _PUSH, payload), (not from_client, _ACK, b"")]

    def chunk(text: bytes) -> list[Packet]:
        return data(False, b"%x\r\n%s\r\n" % (len(text), text))

    yield _OPENING
    if tls:
        hello = record(22, b"\2" + bytes(121)) + record(20, b"\1") + record(23, rng.randbytes(1200))
        finished = record(20, b"\1") + record(23, rng.randbytes(53))
        yield [(True, _ACK, record(22, b"\1" + bytes(511))), (False, _ACK, hello), (True, _ACK, finished)]
    left = packets
    while left > 0:
        body = json.dumps({"messages": [{"role": "user", "content": "word " * 100}], "stream": True}).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: llm\r\nContent-Length: %d\r\n\r\n" % len(body)
        yield data(True, head + body) + data(False, _RESPONSE_HEAD)
        yield from [[]] * 5
        tokens = min(TOKENS, max(left // 2, 10))
        for _ in range(tokens - 1):
            yield chunk(_EVENT % (b"x" * rng.randint(1, 9)))
        yield chunk(_EVENT % b"end") + chunk(b"data: [DONE]\n\n") + chunk(b"")
        left -= 2 * tokens + 8
    yield _CLOSING


_RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_EVENT = (
    b'data: {"id":"chatcmpl-5b1f0c1e8a7d4f3b9c2e6a0d8f4b7c1e","object":"chat.completion.chunk",'
    b'"created":1800000000,"model":"example/model-8b-instruct","choices":[{"index":0,"delta":{"content":"%s"},'
    b'"logprobs":null,"finish_reason":null}]}\n\n'
)
