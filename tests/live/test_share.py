"""Collectors that share an interface, on a veth pair between namespaces."""

import contextlib
import struct
import subprocess
import sys
from collections import Counter

import pytest

from hoplens_collectors.packets.live_ring import Ring
from hoplens_collectors.packets.live_share import Share, parse_share
from hoplens_collectors.publish.recording import read_recording
from hoplens_schemas.errors import InputError
from tests.support.corpus import by_record
from tests.support.packets import MACS, Connection, chat, in_order, ip_packet, total, udp_frame
from tests.support.stack import wait_for

PAIRS = 40
TAG = struct.pack(">HH", 0x8100, 7)


def between(a, b, mark):
    """Frames from one address to another that differ in all else, each ending in the mark."""
    plain = udp_frame(a, b, mark, (len(a), 9))
    fragment = ip_packet(a, b, 44, struct.pack(">BxHI", 6, 800, 1) + mark)
    if "." in a:
        fragment = bytearray(ip_packet(a, b, 6, mark))
        fragment[8:10] = (100).to_bytes(2)
    return [plain, MACS + fragment, *(MACS + TAG * tags + plain[12:] for tags in (1, 2, 3))]


def test_each_frame_has_one_share_and_each_address_pair_keeps_to_it(network):
    frames = [
        MACS + b"\x88\x08" + bytes(40) + b"pause.",
        MACS + ip_packet("10.0.0.1", "10.9.0.2", 47, b"mirror"),
    ]
    for number in range(PAIRS):
        ends = (f"10.0.{number}.1", "10.9.0.2") if number % 2 else (f"fd00:{number}::1", "fd00::2")
        frames += between(*ends, b"%6d" % number) + between(*reversed(ends), b"%6d" % number)
    seen = Counter()
    with contextlib.ExitStack() as opened:
        rings = network.inside("switch", lambda: [Ring("edge", 2, None, Share(k, 3)) for k in (1, 2, 3)])
        for ring in rings:
            opened.callback(ring.close)

        def all_came():
            for share, ring in enumerate(rings, 1):
                with ring.take() as taken:
                    read = (taken.data[f["offset"] :][: f["captured"]].tobytes() for f in taken.index)
                    seen.update((frame[-6:], share) for frame in read if frame.startswith(MACS))
            return seen.total() >= len(frames)

        network.send(frames)
        wait_for(all_came, "the frames")
    assert (seen.pop((b"pause.", 1)), seen.pop((b"mirror", 1))) == (1, 1)
    assert list(seen.values()) == [10] * PAIRS
    assert min(Counter(share for _, share in seen)[k] for k in (1, 2, 3)) >= PAIRS // 6


def test_two_collectors_are_two_sources_whose_rows_add_up(network, tmp_path):
    frames = [f for _, f in in_order(*(chat(Connection(f"10.0.1.{n}").open()) for n in range(1, PAIRS + 1)))]
    command = [*network.prefix("switch"), sys.executable, "-m", "hoplens", "collect", "packets"]
    command += ["--tap", "edge=edge", "--filter", "tcp port 8000"]
    with contextlib.ExitStack() as running:
        collectors = []
        for k in (1, 2):
            options = ["--share", f"{k}/2", "--out", tmp_path / str(k), "--listen", "0"]
            collectors.append(subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True))
            running.enter_context(collectors[-1])
            running.callback(collectors[-1].kill)
        for collector in collectors:
            assert any("capturing on" in line for line in collector.stderr)
        network.send([*frames, udp_frame("10.0.0.1", "10.0.0.2", b"filtered out")])
        for collector in collectors:
            collector.terminate()
        assert [collector.wait() for collector in collectors] == [0, 0]
    messages = [message for k in "12" for message in read_recording(tmp_path / k)]
    assert {m.source.split("@")[0] for m in messages if m.batch} == {"packets/edge/1of2", "packets/edge/2of2"}
    rows = by_record(message.batch for message in messages if message.batch)
    assert [(row["chunks"], row["ending"]) for row in rows["exchanges"]] == [(5, "complete")] * PAIRS
    assert [total(rows["captures"], name) for name in ("frames", "dropped")] == [len(frames), 0]


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "1/65", "a/b", ""])
def test_share_that_is_no_part_of_a_whole_is_refused(text):
    with pytest.raises(InputError, match="--share: expected K/N"):
        parse_share(text)
