"""Small captures, built packet by packet. Times are milliseconds after T0."""

import ipaddress
import json
import struct

import numpy as np

from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.frames import FRAME, NO_VLAN, Frames
from hoplens_schemas.site import Site
from tests.support.corpus import by_record
from tests.support.rows import at

FIN, SYN, RST, ACK, ECE = 0x01, 0x02, 0x04, 0x10, 0x40
CLIENT, SERVER = 0, 1
MACS = bytes.fromhex("020000000001020000000002")


def ip_packet(source, destination, protocol, body, *, ip_id=0, ecn=0):
    """An EtherType, and the IPv4 or IPv6 packet that follows it."""
    source, destination = ipaddress.ip_address(source), ipaddress.ip_address(destination)
    addresses = source.packed + destination.packed
    if source.version == 6:
        return struct.pack(">HIHBB", 0x86DD, 6 << 28 | ecn << 20, len(body), protocol, 64) + addresses + body
    header = struct.pack(">HBBHHHBBH", 0x0800, 0x45, ecn, 20 + len(body), ip_id, 0x4000, 64, protocol, 0)
    return header + addresses + body


def udp_frame(source, destination, payload, ports=(40000, 9999)):
    return MACS + ip_packet(
        source, destination, 17, struct.pack(">HHHH", *ports, 8 + len(payload), 0) + payload
    )


class Connection:
    """Both ends of a TCP connection as a tap between them sees it. `frames` holds (time, bytes)."""

    def __init__(
        self, client="10.0.1.9", server="10.0.2.5", ports=(40000, 8000), isn=(1000, 5000), rtt=(10, 0.2)
    ):
        self.addresses, self.ports, self.rtt = (client, server), ports, rtt
        self.next, self.ip_ids = list(isn), [100, 700]
        self.frames = []

    def packet(
        self, ms, side, payload=b"", flags=ACK, *, seq=None, ack=None, window=1000, options=b"", ecn=0
    ):
        seq = self.next[side] if seq is None else seq
        ack = (self.next[1 - side] if ack is None else ack) if flags & ACK else 0
        ports = self.ports[side], self.ports[1 - side]
        offset = (20 + len(options)) // 4 << 4
        header = (
            struct.pack(">HHIIBBHHH", *ports, seq % 2**32, ack % 2**32, offset, flags, window, 0, 0) + options
        )
        self.ip_ids[side] = self.ip_ids[side] % 65000 + 1
        ends = self.addresses[side], self.addresses[1 - side]
        self.frames.append(
            (at(ms), MACS + ip_packet(*ends, 6, header + payload, ip_id=self.ip_ids[side], ecn=ecn))
        )
        self.next[side] = max(self.next[side], seq + len(payload) + bool(flags & (SYN | FIN)))
        return self

    def open(self, ms=-30):
        self.packet(ms, CLIENT, flags=SYN).packet(ms + self.rtt[SERVER], SERVER, flags=SYN | ACK)
        return self.packet(ms + sum(self.rtt), CLIENT)

    def send(self, ms, side, payload, mss=1400):
        """Send in segments 1 µs apart, and have the other end acknowledge them."""
        for number, start in enumerate(range(0, len(payload), mss)):
            self.packet(ms + number / 1000, side, payload[start : start + mss])
        return self.packet(ms + len(payload) // mss / 1000 + self.rtt[1 - side], 1 - side)

    def ask(self, ms, payload, mss=1400):
        return self.send(ms, CLIENT, payload, mss)

    def say(self, ms, payload, mss=1400):
        return self.send(ms, SERVER, payload, mss)

    def close(self, ms, first=CLIENT):
        self.packet(ms, first, flags=FIN | ACK).packet(ms + self.rtt[1 - first], 1 - first, flags=FIN | ACK)
        return self.packet(ms + sum(self.rtt), first)


def in_order(*parts):
    return sorted(
        (frame for part in parts for frame in getattr(part, "frames", part)), key=lambda frame: frame[0]
    )


def block(frames, snaplen=1 << 20, link_type=1, vlan=NO_VLAN):
    index, offset = np.zeros(len(frames), FRAME), 0
    for number, (time, frame) in enumerate(frames):
        index[number] = time, offset, min(len(frame), snaplen), len(frame), link_type, vlan
        offset += min(len(frame), snaplen)
    return Frames(np.frombuffer(bytearray(b"".join(frame[:snaplen] for _, frame in frames)), np.uint8), index)


def collect_blocks(blocks, site=None, tap="edge"):
    """One tap's rows by record. The engine must not have reached out of bounds."""
    collector = PacketCollector(tap, site or Site())
    reports = [*map(collector.feed, blocks), collector.finish()]
    assert collector.faults == 0
    return by_record(batch for report in reports for batch in report.batches)


def collect(*parts, site=None, tap="edge", **options):
    return collect_blocks([block(in_order(*parts), **options)], site, tap)


def exchanges(*parts, **options):
    """The requests in order of their start, with their times as milliseconds after T0."""
    rows = sorted(collect(*parts, **options)["exchanges"], key=lambda row: row["start"])
    times = ("time", "start", "request_end", "first_byte", "first_content", "last_content", "end")
    return [row | {name: row[name] and round((row[name] - at(0)) / 1e6, 1) for name in times} for row in rows]


def total(rows, name):
    return sum(row[name] for row in rows)


def pick(row, *names):
    return tuple(row[name] for name in names)


def pcap(frames, order="<", nanoseconds=True, link_type=1):
    data = struct.pack(
        f"{order}IHHiIII", 0xA1B23C4D if nanoseconds else 0xA1B2C3D4, 2, 4, 0, 0, 262144, link_type
    )
    records = (
        struct.pack(
            f"{order}IIII",
            time // 10**9,
            time % 10**9 // (1 if nanoseconds else 1000),
            len(frame),
            len(frame),
        )
        + frame
        for time, frame in frames
    )
    return data + b"".join(records)


def post(path="/v1/chat/completions", body=b'{"stream": true}', headers=""):
    return (
        f"POST {path} HTTP/1.1\r\nHost: llm\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body
    )


SSE_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\nTransfer-Encoding: chunked\r\n\r\n"
)
LAST_CHUNK = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(value):
    return b"data: " + (value if isinstance(value, bytes) else json.dumps(value).encode()) + b"\n\n"


def delta(**fields):
    return event({"id": "chatcmpl-1", "choices": [{"index": 0, "delta": fields, "finish_reason": None}]})


def whole(body=b"{}", status="200 OK", kind="application/json"):
    return f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def chat(connection, start=0, first=300, tokens=5, gap=20, **request):
    """A streamed answer as vLLM frames it: early headers, then a role-only event with the first token."""
    connection.ask(start, post(**request)).say(start + 2, SSE_HEAD)
    connection.say(start + first - 0.1, chunk(delta(role="assistant", content="")))
    for number in range(tokens):
        connection.say(start + first + number * gap, chunk(delta(content="word")))
    usage = event({"choices": [], "usage": {"prompt_tokens": 12, "completion_tokens": tokens}})
    return connection.say(
        start + first + (tokens - 1) * gap + 0.2, chunk(usage) + chunk(event(b"[DONE]")) + LAST_CHUNK
    )
