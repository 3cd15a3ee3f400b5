import bz2
import gzip
import json
import lzma
import random
import struct

import pytest
from backports import zstd

from hoplens_collectors.packets.files import read_capture
from hoplens_schemas.errors import InputError
from tests.support import needs
from tests.support.packets import Connection, chat, collect_blocks, in_order, pcap, total

FRAMES = in_order(chat(Connection().open()))


def read(path):
    return [
        (int(f["time"]), frames.data[f["offset"] : f["offset"] + f["captured"]].tobytes())
        for frames in read_capture(str(path))
        for f in frames.index
    ]


def saved(folder, data, name="capture"):
    (folder / name).write_bytes(data)
    return folder / name


def ng_block(order, kind, body):
    body += bytes(-len(body) % 4)
    return struct.pack(f"{order}II", kind, len(body) + 12) + body + struct.pack(f"{order}I", len(body) + 12)


def ng_section(order, *resolutions, offset=0):
    data = ng_block(order, 0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1))
    for resolution in resolutions:
        options = struct.pack(f"{order}HHB3xHHq", 9, 1, resolution, 14, 8, offset)
        data += ng_block(order, 1, struct.pack(f"{order}HHI", 1, 0, 0) + options)
    return data


def ng_packet(order, interface, ticks, frame):
    return ng_block(
        order,
        6,
        struct.pack(f"{order}5I", interface, ticks >> 32, ticks & 0xFFFFFFFF, len(frame), len(frame)) + frame,
    )


def pcapng(frames):
    return ng_section("<", 9) + b"".join(ng_packet("<", 0, time, frame) for time, frame in frames)


def test_every_public_capture_gives_tsharks_counts():
    folder = needs.shared("public", "captures")
    files = next(
        v for v in json.loads((folder / "expected.json").read_text()).values() if isinstance(v, dict)
    )
    got, wanted = {}, {}
    for name, counts in files.items():
        rows = collect_blocks(read_capture(str(folder / name)))
        tcp = [row for row in rows["connections"] if row["transport"] == "tcp"]
        got[name] = [
            *(
                total(rows["captures"], column)
                for column in ("frames", "wire_bytes", "captured_bytes", "undecoded")
            ),
            len(tcp),
            *(total(tcp, column) for column in ("payload_bytes", "zero_windows")),
            total(tcp, "retransmits") + total(tcp, "reordered"),
        ]
        if name.startswith("vlan-qinq"):
            # tshark leaves the VLAN out of a connection's key.
            counts |= {"tcp_connections": 3, "retransmissions": 0}
        wanted[name] = [
            *(counts[key] for key in ("frames", "wire_bytes", "captured_bytes")),
            0,
            *(counts[key] for key in ("tcp_connections", "tcp_payload_bytes", "zero_window")),
            counts["retransmissions"] + counts["out_of_order"],
        ]
    assert len(got) >= 30
    assert got == wanted


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("nanoseconds", [True, False])
def test_pcap_is_read_in_either_byte_order_and_resolution(tmp_path, order, nanoseconds):
    assert read(saved(tmp_path, pcap(FRAMES, order, nanoseconds))) == FRAMES


@pytest.mark.parametrize("module", [gzip, zstd, bz2, lzma])
def test_compression_is_told_from_the_content(tmp_path, module):
    data = pcapng(FRAMES)
    assert read(saved(tmp_path, module.compress(data[:999]) + module.compress(data[999:]))) == FRAMES


@pytest.mark.parametrize("order", "<>")
def test_pcapng_interfaces_each_have_their_own_resolution(tmp_path, order):
    data = ng_section(order, 3, 0x80 | 20, 12, offset=1_700_000_000)
    data += ng_block(order, 4, b"names to skip")
    for interface, ticks in enumerate((1500, 3 << 19, 1_500_000_000_000)):
        data += ng_packet(order, interface, ticks, b"frame")
    other = ">" if order == "<" else "<"
    data += ng_section(other, 6) + ng_packet(other, 0, 1_700_000_001_500_000, b"frame")
    assert read(saved(tmp_path, data)) == [(1_700_000_001_500_000_000, b"frame")] * 4


def test_drops_that_pcapng_reports_are_counted_once(tmp_path):
    statistics = (ng_block("<", 5, struct.pack("<IQHHQ", 0, 0, 5, 8, drops)) for drops in (3, 7))
    rows = collect_blocks(read_capture(str(saved(tmp_path, pcapng(FRAMES) + b"".join(statistics)))))
    assert total(rows["captures"], "dropped") == 7


def test_rotated_files_are_read_in_order_of_time_not_name(tmp_path, caplog):
    saved(tmp_path, pcap(FRAMES[:5]), "ring9")
    saved(tmp_path, gzip.compress(pcapng(FRAMES[5:11])), "ring10")
    saved(tmp_path, pcap(FRAMES[11:]), "ring0")
    saved(tmp_path, b"some notes", "README")
    assert read(tmp_path) == FRAMES
    assert "README: not a pcap" in caplog.text


def test_files_joined_with_cat_are_read_whole(tmp_path):
    assert read(saved(tmp_path, pcap(FRAMES[:5]) + pcap(FRAMES[5:], ">", nanoseconds=False))) == FRAMES


@pytest.mark.parametrize("write", [pcap, pcapng])
def test_capture_cut_anywhere_keeps_its_whole_packets_with_a_warning(tmp_path, caplog, write):
    ends = [len(write(FRAMES[:count])) for count in range(len(FRAMES) + 1)]
    for cut in random.Random(1).sample(range(ends[0], ends[-1]), 60):
        caplog.clear()
        assert read(saved(tmp_path, write(FRAMES)[:cut])) == FRAMES[: sum(end <= cut for end in ends) - 1]
        assert ("cut short" in caplog.text) == (cut not in ends)


@pytest.mark.parametrize("module", [gzip, zstd])
def test_compressed_capture_cut_short_keeps_what_can_be_read(tmp_path, caplog, module):
    rng = random.Random(2)
    frames = [(number + 1, rng.randbytes(1000)) for number in range(1000)]
    kept = read(saved(tmp_path, module.compress(pcap(frames))[:900_000]))
    assert kept == frames[: len(kept)]
    assert len(kept) > 750
    assert "cut short" in caplog.text


@pytest.mark.parametrize(("tail", "cause"), [(b"\xff" * 40, "claims to be"), (bytes(4096), "zeros stand")])
def test_damage_keeps_what_came_before_and_names_the_place(tmp_path, caplog, tail, cause):
    assert read(saved(tmp_path, pcap(FRAMES) + tail)) == FRAMES
    assert f"at byte {len(pcap(FRAMES))}, " in caplog.text
    assert cause in caplog.text


@pytest.mark.parametrize(
    "data", [b"", b"time,bytes\n1,2\n", gzip.compress(b"hello", mtime=0), b"\x1f\x8b\x08 broken"]
)
def test_file_that_is_no_capture_is_refused_by_name(tmp_path, data):
    with pytest.raises(InputError, match=r"odd\.pcap: not a pcap or pcapng capture"):
        read_capture(str(saved(tmp_path, data, "odd.pcap")))


@pytest.mark.parametrize("write", [pcap, pcapng])
def test_mutated_files_never_fault(tmp_path, write):
    rng, frames = random.Random(3), 0
    for _ in range(150):
        data = bytearray(write(FRAMES))
        for _ in range(rng.randint(1, 8)):
            data[rng.randrange(4, len(data))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
        frames += total(collect_blocks(read_capture(str(saved(tmp_path, data))))["captures"], "frames")
    assert frames > 75 * len(FRAMES)
