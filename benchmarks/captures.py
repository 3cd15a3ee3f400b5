"""Writes large captures of many streaming connections. They are synthetic, and share no code with hoplens."""

import json
import random
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

SERVER = "10.200.0.1"
TOKENS = 100
_STEP_NS = 20_000_000
_START_NS = 1_800_000_000 * 10**9
_SYN, _ACK, _FIN, _PUSH = 0x02, 0x10, 0x01, 0x08
_CLIENT_AT = {True: 42, False: 46}

Packet = tuple[bool, int, bytes]
"""Whether the client sends it, its flags and its payload."""


def write_capture(path: Path, connections: int, packets: int, tls: bool) -> int:
    """Every connection streams one answer after another, a token each 20 ms. Returns the packets written."""
    rng = np.random.default_rng(1)
    clients = (np.arange(connections) + (10 << 24) + 256).astype(">u4").view(np.uint8).reshape(-1, 4)
    sent, written = {True: 1000, False: 5000}, 0
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1))
        for number, step in enumerate(_conversation(tls, -(-packets // connections)) if packets else ()):
            # Connections take their turns in a new order each time, as they would not be in step on a wire.
            order = rng.permutation(connections)
            times = _START_NS + number * _STEP_NS + np.arange(connections) * (_STEP_NS // connections)
            stamps = np.column_stack([times // 10**9, times % 10**9 // 1000]).astype("<u4").view(np.uint8)
            columns = []
            for from_client, flags, payload in step:
                record = np.tile(
                    np.frombuffer(_record(from_client, flags, payload, sent, number), np.uint8),
                    (connections, 1),
                )
                record[:, :8] = stamps
                record[:, _CLIENT_AT[from_client] :][:, :4] = clients[order]
                columns.append(record)
                sent[from_client] += len(payload) + bool(flags & (_SYN | _FIN))
            file.write(np.hstack(columns).tobytes() if columns else b"")
            written += len(step) * connections
    return written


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

    yield [(True, _SYN, b""), (False, _SYN | _ACK, b""), (True, _ACK, b"")]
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
    yield [(True, _FIN | _ACK, b""), (False, _FIN | _ACK, b""), (True, _ACK, b"")]


_RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_EVENT = (
    b'data: {"id":"chatcmpl-5b1f0c1e8a7d4f3b9c2e6a0d8f4b7c1e","object":"chat.completion.chunk",'
    b'"created":1800000000,"model":"example/model-8b-instruct","choices":[{"index":0,"delta":{"content":"%s"},'
    b'"logprobs":null,"finish_reason":null}]}\n\n'
)
