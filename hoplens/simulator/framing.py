"""The bytes of a call: HTTP/1.1 as vLLM and an object store frame it, in clear text or in TLS 1.3 records."""

import json
import struct
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens.simulator.calls import TCP_TURN_S, TLS_TURN_S, Call

FIN: Final = 0x01
SYN: Final = 0x02
UP: Final = 0
DOWN: Final = 1
FILLER_BYTES: Final = 4096
NOISE: Final = 0
TEXT: Final = FILLER_BYTES

WRITE: Final = np.dtype(
    [("time", np.float64)]
    + [
        (name, np.int64)
        for name in ("side", "flags", "length", "head", "head_bytes", "filler", "tail", "tail_bytes")
    ]
)
"""One write to a socket: a head, filler and a tail, each given by its place in the pool of bytes."""

_RECORD_BYTES = 16_384
_RECORD_OVERHEAD = 17  # the inner content type and the AEAD tag
_RECORD_HEADERS = 2 * FILLER_BYTES
_CHANGE_CIPHER_SPEC = b"\x14\x03\x03\x00\x01\x01"
_WORDS = (" the", " of", " cache", ",", " latency", " a", " request", ".")
_EVENT = 'data: {{"id":"chatcmpl-1","object":"chat.completion.chunk","model":"sim","choices":[{}]{}}}\n\n'
_CHOICE = '{{"index":0,"delta":{},"finish_reason":{}}}'
_ROUTES = {
    "stream": "/v1/chat/completions",
    "whole": "/v1/chat/completions",
    "media": "/v1/images/generations",
}

Write = tuple[float, int, int, int, int, int, int, int, int]


def _chunk(text: str) -> bytes:
    return f"{len(text):x}\r\n{text}\r\n".encode()


def _event(delta: dict[str, str], finish: str | None = None) -> bytes:
    return _chunk(
        _EVENT.format(_CHOICE.format(json.dumps(delta, separators=(",", ":")), json.dumps(finish)), "")
    )


def _hello(client: bool) -> bytes:
    def extension(kind: int, body: bytes) -> bytes:
        return struct.pack(">HH", kind, len(body)) + body

    key = b"\x00\x1d\x00\x20" + bytes(range(32))
    if client:
        choices = b"\x00\x02\x13\x02\x01\x00"
        extensions = extension(43, b"\x02\x03\x04") + extension(51, b"\x00\x24" + key)
        extensions += extension(10, b"\x00\x02\x00\x1d") + extension(16, b"\x00\x09\x08http/1.1")
    else:
        choices, extensions = b"\x13\x02\x00", extension(43, b"\x03\x04") + extension(51, key)
    body = b"\x03\x03" + bytes(range(64, 96)) + b"\x20" + bytes(range(32)) + choices
    body += struct.pack(">H", len(extensions)) + extensions
    message = struct.pack(">I", (1 if client else 2) << 24 | len(body)) + body
    return struct.pack(">BHH", 22, 0x0301 if client else 0x0303, len(message)) + message


class Framer:
    def __init__(self) -> None:
        self.pool = bytearray(np.random.default_rng(0).bytes(FILLER_BYTES) + b"word" * (FILLER_BYTES // 4))
        self.pool += b"".join(struct.pack(">BHH", 23, 0x0303, n) for n in range(_RECORD_BYTES + 256))
        self._places: dict[bytes, int] = {}
        self._hellos = _hello(client=True), _hello(client=False) + _CHANGE_CIPHER_SPEC
        self._role, self._finish = _event({"role": "assistant", "content": ""}), _event({}, "stop")
        events = [_event({"content": word}) for word in _WORDS]
        self._tokens = {
            tls: np.array([self._message(0, DOWN, tls, event)[0] for event in events], WRITE)
            for tls in (False, True)
        }

    def writes(self, call: Call) -> NDArray[Any]:
        """Each side's writes, in the order in which it makes them."""
        tls, one_way_s = call.connection.tls, call.path.one_way_s
        before = (self._handshakes(call) if call.opens else []) + self._request(call)
        if tls and call.opens:
            before += 2 * [self._record(call.sent_s + one_way_s + 10 * TCP_TURN_S, DOWN, 265)]
        tokens = self._tokens[tls][:0]
        after: list[Write] = []
        if call.first_s is not None and call.kind == "stream" and call.status == 200:
            opening, tokens, after = self._stream(call, call.first_s)
            before += opening
        elif call.first_s is not None:
            before += self._whole_answer(call, call.first_s)
        if call.connection.last is call:
            after += [
                _flag(call.closed_s, UP, FIN),
                _flag(call.closed_s + one_way_s + 4 * TCP_TURN_S, DOWN, FIN),
            ]
        result = np.empty(len(before) + len(tokens) + len(after), WRITE)
        result[: len(before)] = before
        result[len(before) : len(before) + len(tokens)] = tokens
        if after:
            result[-len(after) :] = after
        return result

    def _place(self, data: bytes) -> tuple[int, int]:
        if data not in self._places:
            self._places[data] = len(self.pool)
            self.pool += data
        return self._places[data], len(data)

    def _record(self, time_s: float, side: int, size: int) -> Write:
        size += _RECORD_OVERHEAD
        return (time_s, side, 0, 5 + size, _RECORD_HEADERS + 5 * size, 5, NOISE, 0, 0)

    def _message(
        self, time_s: float, side: int, tls: bool, head: bytes, filler: int = 0, tail: bytes = b""
    ) -> list[Write]:
        size = len(head) + filler + len(tail)
        if tls:
            return [
                self._record(time_s, side, min(size - n, _RECORD_BYTES))
                for n in range(0, size, _RECORD_BYTES)
            ]
        return [(time_s, side, 0, size, *self._place(head), TEXT, *self._place(tail))]

    def _http(
        self,
        call: Call,
        time_s: float,
        side: int,
        start: str,
        head: str = "",
        filler: int = 0,
        tail: str = "",
    ) -> list[Write]:
        size = len(head) + filler + len(tail)
        length = f"content-length: {size}\r\n" if size or side == DOWN else ""
        text = f"{start}\r\n{length}\r\n{head}".encode()
        return self._message(time_s, side, call.connection.tls, text, filler, tail.encode())

    def _handshakes(self, call: Call) -> list[Write]:
        begin_s, leg_s = call.begin_s, call.path.one_way_s + TCP_TURN_S
        writes = [_flag(begin_s, UP, SYN), _flag(begin_s + leg_s, DOWN, SYN)]
        if call.connection.tls:
            answer_s = begin_s + 3 * leg_s + TLS_TURN_S
            writes += self._message(begin_s + 2 * leg_s, UP, False, self._hellos[UP])
            writes += self._message(answer_s, DOWN, False, self._hellos[DOWN])
            # EncryptedExtensions, Certificate, CertificateVerify and Finished; then the client's Finished.
            writes += [self._record(answer_s, DOWN, size) for size in (25, 1900, 264, 52)]
            writes += self._message(call.sent_s - 2 * TCP_TURN_S, UP, False, _CHANGE_CIPHER_SPEC)
            writes += [self._record(call.sent_s - 2 * TCP_TURN_S, UP, 52)]
        return writes

    def _request(self, call: Call) -> list[Write]:
        size, host = call.request_bytes, f"HTTP/1.1\r\nhost: {call.connection.server[0]}"
        if call.kind == "bulk":
            return self._message(call.sent_s, UP, False, b"", size)
        if call.kind == "probe":
            return self._http(call, call.sent_s, UP, f"GET /health {host}\r\nuser-agent: kube-probe/1.33")
        if call.kind in ("get", "put"):
            return self._http(call, call.sent_s, UP, f"{call.kind.upper()} /kv/block {host}", filler=size)
        start = (
            f"POST {_ROUTES[call.kind]} {host}\r\nuser-agent: "
            f"python-httpx/0.28\r\ncontent-type: application/json"
        )
        if call.kind == "media":
            return self._http(call, call.sent_s, UP, start, '{"prompt":"', size, '"}')
        head = f'{{"model":"sim","stream":{json.dumps(call.kind == "stream")},"messages":[{{"content":"'
        return self._http(call, call.sent_s, UP, start, head, size, '","role":"user"}]}')

    def _whole_answer(self, call: Call, time_s: float) -> list[Write]:
        if call.status != 200:
            start = f"HTTP/1.1 {call.status} Internal Server Error\r\ncontent-type: application/json"
            return self._http(call, time_s, DOWN, start, '{"error":{"message":"engine died"}}')
        if call.kind in ("probe", "get", "put"):
            return self._http(call, time_s, DOWN, "HTTP/1.1 200 OK", filler=call.answer_bytes)
        head, tail = '{"data":[{"b64_json":"', '"}]}'
        if call.kind == "whole":
            head = f'{{"object":"chat.completion",{_usage(call)},"choices":[{{"message":{{"content":"'
            tail = '"},"finish_reason":"stop"}]}'
        start = "HTTP/1.1 200 OK\r\ncontent-type: application/json"
        return self._http(call, time_s, DOWN, start, head, call.answer_bytes, tail)

    def _stream(self, call: Call, first_s: float) -> tuple[list[Write], NDArray[Any], list[Write]]:
        """Headers go out at once, and the role with the first token."""
        tls, count = call.connection.tls, call.output_tokens
        headers = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        opening = self._message(min(call.received_s + 0.0015, first_s), DOWN, tls, headers)
        opening += self._message(first_s - TCP_TURN_S, DOWN, tls, self._role)
        chances = np.random.default_rng(call.jitter_seed).random(count)
        tokens = self._tokens[tls][(chances * 1000).astype(np.int64) % len(_WORDS)]
        steps = np.cumsum(0.85 + 0.3 * chances)
        tokens["time"] = first_s + (steps - steps[0]) / max(steps[-1] - steps[0], 0.5) * (
            call.last_s - first_s
        )
        usage = _chunk(_EVENT.format("", f",{_usage(call)}"))
        closing = (self._finish, usage, _chunk("data: [DONE]\n\n"), _chunk(""))
        ending = [w for data in closing for w in self._message(call.last_s + TCP_TURN_S, DOWN, tls, data)]
        return opening, tokens, ending


def _flag(time_s: float, side: int, flags: int) -> Write:
    return (time_s, side, flags, 0, 0, 0, 0, 0, 0)


def _usage(call: Call) -> str:
    return f'"usage":{{"prompt_tokens":{call.prompt_tokens},"completion_tokens":{call.output_tokens}}}'
