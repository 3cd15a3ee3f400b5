"""The AF_PACKET ring, on interfaces in namespaces of our own."""

import select
import socket
import time
from types import SimpleNamespace

import pytest

from hoplens.cli import collect_packets
from hoplens_collectors.packets import live
from hoplens_collectors.packets.frames import NO_VLAN
from hoplens_collectors.packets.live_ring import Ring
from hoplens_collectors.publish.recording import read_recording
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.errors import InputError

# To another host, so that only a promiscuous interface has a use for it, with a type kept for experiments.
HEAD = bytes.fromhex("020000000001 020000000002")
OURS = "ether proto 0x88b5"


def drain(ring, count):
    """(bytes, row) of each frame, and the kernel's drops, once they add up to `count`."""
    found, dropped = [], 0
    while len(found) + dropped < count:
        assert select.select([ring], [], [], 60)[0], f"only {len(found)} frames and {dropped} drops"
        with ring.take() as frames:
            dropped += frames.dropped
            found += [(frames.data[r["offset"] :][: r["captured"]].tobytes(), r.copy()) for r in frames.index]
    return found, dropped


def test_frames_come_whole_in_order_with_their_times_and_tags(network):
    ring = network.inside("switch", lambda: Ring("edge", 16, OURS))
    plain = [HEAD + b"\x88\xb5" + bytes([n]) * (50 + 7 * n) for n in range(200)]
    before_ns = time.time_ns()
    network.send([HEAD + b"\x88\xb6" + bytes(50), *plain, HEAD + b"\x81\x00\x20\x2a" + plain[0][12:]])
    found, dropped = drain(ring, 201)
    assert dropped == 0
    assert [data for data, _ in found] == [*plain, plain[0]]
    assert [row["vlan"] for _, row in found] == [NO_VLAN] * 200 + [42]
    assert all(before_ns < row["time"] < time.time_ns() and row["length"] == len(data) for data, row in found)
    ring.close()


def test_what_a_full_ring_loses_is_reported_and_capture_goes_on(network):
    ring = network.inside("switch", lambda: Ring("edge", 2, OURS))
    for _ in range(2):
        network.send([HEAD + b"\x88\xb5" + bytes(1400)] * 4000)
        found, dropped = drain(ring, 4000)
        assert min(len(found), dropped) > 0
        assert len(found) + dropped == 4000
    ring.close()


def test_loopback_frames_are_seen_once(network):
    ring = network.inside("switch", lambda: Ring("lo", 16, "udp"))
    with network.inside("switch", lambda: socket.socket(type=socket.SOCK_DGRAM)) as udp:
        udp.bind(("127.0.0.1", 0))
        for text in (b"one", b"two", b"end"):
            udp.sendto(text, udp.getsockname())
    assert [data[-3:] for data, _ in drain(ring, 3)[0]] == [b"one", b"two", b"end"]
    ring.close()


def test_interface_may_go_down_but_not_away(network):
    ring = network.inside("switch", lambda: Ring("edge", 2, OURS))
    network.ip("switch", "link set edge down")
    assert network.inside("switch", ring.exists)
    network.ip("switch", "link delete edge")
    assert not network.inside("switch", ring.exists)
    ring.close()


def test_wrong_filter_is_named(network):
    with pytest.raises(InputError, match=r"--filter 'tcp prot 80': .*syntax error"):
        network.inside("switch", lambda: Ring("edge", 2, "tcp prot 80"))


def test_clock_that_is_set_far_back_is_followed_under_a_new_source(network, monkeypatch, tmp_path):
    hour, rounds = 3600 * SECOND, []

    def exists(ring):
        rounds.append(ring)
        return len(rounds) < 4

    def time_ns():
        return time.time_ns() + (0 if rounds else hour)

    monkeypatch.setattr(Ring, "exists", exists)
    monkeypatch.setattr(live, "time", SimpleNamespace(**vars(time) | {"time_ns": time_ns}))
    monkeypatch.setattr(live, "_REPORT_S", 0.001)
    monkeypatch.setattr(live, "_IN_KERNEL_NS", 1)
    options = {
        "taps": ["edge=edge"],
        "expression": OURS,
        "ring_mb": 2,
        "out": tmp_path / "rows",
        "listen": "0",
    }
    with pytest.raises(InputError, match="the interface was removed"):
        network.inside("switch", lambda: collect_packets.packets(**options))
    hours_ahead = {}
    for message in read_recording(tmp_path / "rows"):
        ahead = END if message.watermark_ns == END else round((message.watermark_ns - time.time_ns()) / hour)
        hours_ahead.setdefault(message.source, set()).add(ahead)
    assert list(hours_ahead.values()) == [{1, END}, {0, END}]
