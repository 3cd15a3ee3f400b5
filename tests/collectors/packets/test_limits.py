"""Each limit of the packet collector is passed, in one child under a cap on memory and time."""

import logging
import lzma
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from backports import zstd

from hoplens_collectors.packets import tables
from hoplens_collectors.packets.app import hpack
from hoplens_collectors.packets.app.exchanges import MAX_OPEN
from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.fabric.bursts import MAX_SENDERS
from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.packets.files.pcapng import MAX_INTERFACES
from hoplens_collectors.packets.files.window import MAX_RECORD_BYTES
from hoplens_collectors.packets.frames import Frames
from hoplens_collectors.packets.names import MAX_ROUTES
from hoplens_collectors.packets.state.fabric import PENDING_MESSAGES
from hoplens_collectors.packets.transport.flows import MAX_NETWORKS
from hoplens_collectors.packets.transport.reassembly import MAX_HELD_BLOCKS
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Site
from tests.support import capped
from tests.support.packets import (
    CLIENT,
    MACS,
    Connection,
    block,
    chat,
    collect,
    collect_blocks,
    in_order,
    pcap,
    post,
    total,
    udp_frame,
    whole,
)
from tests.support.rows import at

VLAN, SOURCE, DESTINATION, ROCE_PSN = 12, 26, 30, 50
SECTION = struct.pack("<IIIHHqI", 0x0A0D0D0A, 28, 0x1A2B3C4D, 1, 0, -1, 28)
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MORE = 100
SEGMENTS = ("v1", "v2", "api", "chat", "embed", "score", "audio", "images", "files", "batches")


def copies(frames, count, *places, step=1):
    """The frames of one sender many times over, with a count in the three bytes before each place + 4."""
    one = block(frames)
    data, index = np.tile(one.data, (count, 1)), np.tile(one.index, (count, 1))
    numbers = (np.arange(count) * step).astype(">u4").view(np.uint8).reshape(-1, 4)[:, 1:]
    for offset in one.index["offset"]:
        for place in places:
            data[:, offset + place + 1 : offset + place + 4] = numbers
    index["offset"] += np.arange(count)[:, None] * len(one.data)
    return Frames(data.ravel(), index.ravel())


def outcome(frames, **site):
    """The sums of `captures`, the number of rows of each record, and the distinct values of a few columns."""
    collector = PacketCollector("edge", Site(**site))
    batches = [batch for report in collector.collect([frames]) for batch in report.batches]
    assert collector.faults == 0
    names = {batch.record.name for batch in batches}
    rows = {name: pa.concat_tables(b.table for b in batches if b.record.name == name) for name in names}
    sums = {n: sum(rows["captures"][n].to_pylist()) for n in ("frames", "undecoded", "evicted", "overflows")}
    assert sums.pop("frames") == len(frames.index)
    columns = ("exchanges", "route"), ("exchanges", "user_agent"), ("microbursts", "senders")
    values = {column: rows[name][column].unique().to_pylist() for name, column in columns if name in rows}
    return sums | {name: len(table) for name, table in rows.items()} | values


def sent(payload):
    return Connection().packet(0, CLIENT, payload).frames


def headers(stream, fields):
    return struct.pack(">IBI", len(fields) << 8 | 1, 4, stream) + fields


def tunnelled(depth):
    frame = udp_frame("10.0.0.1", "10.0.0.2", b"")
    for _ in range(depth):
        frame = udp_frame("10.1.0.1", "10.1.0.2", b"\x08" + bytes(7) + frame, (1, 4789))
    return block([(at(0), frame)])


def after_a_hole(count):
    c = Connection().packet(0, CLIENT, b"x")
    c.next[CLIENT] += 1
    for _ in range(count):
        c.packet(0, CLIENT, b"x")
    return c.frames


def many_routes(count):
    c = Connection().open()
    for number in range(count):
        name = "/".join(SEGMENTS[int(digit)] for digit in str(number))
        c.packet(number, CLIENT, post(f"/{name}")).packet(number, 1 - CLIENT, whole())
    return block(c.frames)


def long_header():
    head = post("/v1/" + "x/" * 5000, headers=f"Cookie: {'a' * 5_000_000}\r\n")
    return block(Connection().open().ask(0, head, mss=50_000).say(500, whole()).frames)


def engine_floods():
    datagram = [(at(0), udp_frame("10.0.0.1", "10.0.0.2", bytes(1000)))]
    # A write that asks for no acknowledgement, and a pause of every priority.
    write = [(at(0), udp_frame("10.0.0.1", "10.0.0.2", b"\x0a" + bytes(31), (1, 4791)))]
    pause = [(at(0), MACS + struct.pack(">HHH", 0x8808, 1, 100) + bytes(42))]
    # An entry for the table, as often as the table has room and once more, and then the oldest by its index.
    entries = b"\x44\x02/a" + b"\x7a\x01a" * hpack.MAX_ENTRIES
    oldest = b"\xff" + bytes([61 + hpack.MAX_ENTRIES + 1 - 127])
    tagged = [(at(0), MACS + b"\x81\0\0\0" + datagram[0][1][12:])]
    request = sent(b"GET / HTTP/1.1\r\n\r\n")
    return {
        "flows": outcome(copies(datagram, 10_000, SOURCE), capture={"max_flows": 1000}),
        "requests": outcome(
            copies(sent(b"GET / HTTP/1.1\r\n\r\n" * 1000), 70, SOURCE), capture={"max_flows": 99}
        ),
        "pipelined": outcome(
            block(Connection().open().ask(0, request[0][1][54:] * (MAX_OPEN + MORE)).frames)
        ),
        "held": outcome(block(after_a_hole(MAX_HELD_BLOCKS + MORE))),
        # Eight connections fit in three quarters of the blocks.
        "held in all": outcome(copies(after_a_hole(tables.MAX_BLOCKS * 3 // 4 // 8), 10, SOURCE)),
        "networks": outcome(copies(tagged, MAX_NETWORKS + MORE, VLAN)),
        "header tables": outcome(
            copies(sent(PREFACE + headers(1, b"\x83")), tables.MAX_HEADER_TABLES + MORE, SOURCE)
        ),
        "header entries": outcome(block(sent(PREFACE + headers(1, entries) + headers(3, oldest)))),
        "ports": outcome(copies(datagram, tables.MAX_PORTS + MORE, DESTINATION)),
        "bursts": outcome(copies(datagram * 2, tables.MAX_BURSTS + MORE, DESTINATION), link_rate="1Mbit"),
        "senders": outcome(copies(datagram, MAX_SENDERS + MORE, SOURCE), link_rate="1Mbit"),
        "messages": outcome(copies(write, PENDING_MESSAGES + MORE, ROCE_PSN), storage_servers=["10.0.0.2"]),
        "queue pairs": outcome(copies(write, tables.MAX_QUEUE_PAIRS + MORE, SOURCE)),
        "pausers": outcome(copies(pause, tables.MAX_PAUSERS + MORE, 8)),
        "usual depth": outcome(tunnelled(8)),
        "depth": outcome(tunnelled(1000)),
        "routes": outcome(many_routes(MAX_ROUTES + MORE)),
        "long header": outcome(long_header()),
        "long agent": outcome(block(sent(post(headers=f"User-Agent: {'a' * 60_000}\r\n")))),
    }


def file_floods(folder):
    """For each file, the frames that were read and what was said."""
    frames = pcap(in_order(chat(Connection().open())))
    xz = bytearray(lzma.compress(frames))
    # The block's header now asks for a dictionary of 4 GB.
    xz[16] = 40
    xz[20:24] = struct.pack("<I", zlib.crc32(xz[12:20]))
    # A frame whose header asks for a window of 2 GB, and has one raw block.
    wide = b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + (len(frames) << 3 | 1).to_bytes(3, "little") + frames
    record = struct.pack("<4I", 1, 0, 1 << 20, 1 << 20) + bytes(1 << 20)
    contents = {
        "record": frames + struct.pack("<4I", 1, 0, MAX_RECORD_BYTES, MAX_RECORD_BYTES),
        "block": SECTION + struct.pack("<III", 6, MAX_RECORD_BYTES + 4, 0),
        "xz window": xz,
        "xz streams": lzma.compress(frames[:99]) + bytes(8) + lzma.compress(frames[99:], preset=9),
        "zstd window": wide,
        "zeros": zstd.compress(frames) + zstd.compress(bytes(1 << 24)) * 10_000,
        "2 GB of packets": zstd.compress(frames[:24]) + zstd.compress(record) * 2000,
    }
    said, results = [], {}
    logging.getLogger().addHandler(handler := logging.Handler())
    handler.emit = lambda entry: said.append(entry.getMessage())
    for name, content in contents.items():
        path = Path(folder, name)
        path.write_bytes(content)
        try:
            count = sum(len(frames.index) for frames in read_capture(str(path)))
        except InputError as error:
            count, said[:] = None, [str(error)]
        results[name], said[:] = (count, " ".join(said)), []
    return results


def interface_flood(folder):
    """A frame on the last interface that fits, and one on the next."""
    frame = udp_frame("10.0.0.1", "10.0.0.2", b"44")
    packets = (
        struct.pack("<7I44sI", 6, 76, interface, 1, 0, 44, 44, frame, 76)
        for interface in (MAX_INTERFACES - 1, MAX_INTERFACES)
    )
    path = Path(folder, "interfaces")
    path.write_bytes(SECTION + struct.pack("<5I", 1, 20, 1, 0, 20) * (MAX_INTERFACES + 1) + b"".join(packets))
    (frames,) = read_capture(str(path))
    return {"interfaces": outcome(frames)}


def floods(folder):
    return engine_floods() | file_floods(folder) | interface_flood(folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    # Whatever has to be compiled is, outside the caps.
    folder = tmp_path_factory.mktemp("limits")
    collect(Connection().open())
    return capped.call(floods, folder, memory_mb=900, cpu_s=60)


@pytest.mark.parametrize(
    ("flood", "expected"),
    {
        "flows": {"evicted": 9000, "connections": 10_000},
        "requests": {"overflows": 70_000 - tables.LEAST_EXCHANGES, "exchanges": tables.LEAST_EXCHANGES},
        "pipelined": {"overflows": MORE, "exchanges": MAX_OPEN + MORE},
        "held": {"overflows": 1},
        "held in all": {"overflows": 2},
        "networks": {"connections": MAX_NETWORKS},
        "interfaces": {"undecoded": 1, "connections": 1},
        "senders": {"senders": [MAX_SENDERS]},
        "messages": {"overflows": MORE},
        "long agent": {"user_agent": ["*"]},
        "header tables": {"overflows": MORE, "exchanges": tables.MAX_HEADER_TABLES + MORE},
        "header entries": {"overflows": 1, "route": ["/*", None]},
        "ports": {"overflows": MORE, "connections": tables.MAX_PORTS + MORE},
        "bursts": {"overflows": MORE},
        "queue pairs": {"overflows": MORE, "roce_flows": tables.MAX_QUEUE_PAIRS},
        "pausers": {"overflows": MORE, "pfc_pauses": tables.MAX_PAUSERS},
        "usual depth": {"undecoded": 0, "connections": 1},
        "depth": {"undecoded": 1},
        "long header": {"overflows": 0, "exchanges": 1, "route": ["/v1/" + "*/" * 46 + "*"]},
    }.items(),
)
def test_what_passes_a_limit_is_counted(results, flood, expected):
    assert {name: results[flood][name] for name in expected} == expected


def test_routes_past_the_limit_share_one_name(results):
    routes = results["routes"]["route"]
    assert (len(routes), routes[-1], results["routes"]["exchanges"]) == (
        MAX_ROUTES + 1,
        "(other)",
        MAX_ROUTES + MORE,
    )


@pytest.mark.parametrize(
    ("file", "count", "cause"),
    [
        ("record", 21, "a packet claims to be 67108880 bytes long"),
        ("block", 0, "a block claims to be 67108868 bytes long"),
        ("xz window", None, "a window of over 128 MB"),
        ("zstd window", None, "a window of over 128 MB"),
        ("zeros", 21, "zeros stand where a packet should"),
    ],
)
def test_file_past_a_limit_is_named_with_the_cause(results, file, count, cause):
    assert results[file][0] == count
    assert file in results[file][1]
    assert cause in results[file][1]


def test_decompressed_size_and_the_usual_windows_are_no_limit(results):
    assert (results["2 GB of packets"], results["xz streams"]) == ([2000, ""], [21, ""])


@pytest.mark.parametrize("places", [(SOURCE,), (SOURCE, DESTINATION)], ids=["one server", "each to itself"])
@pytest.mark.parametrize("step", [1, 256])
def test_regular_tuples_spread_over_the_flow_table(places, step):
    datagram = [(at(0), udp_frame("10.0.0.1", "10.0.0.1", b"", (7, 7)))]
    hashes = []
    for _ in range(2):
        collector = PacketCollector("edge", Site())
        collector.absorb(copies(datagram, 4096, *places, step=step))
        hashes.append(collector._tables["flows"]["hash"][1:4097])
        buckets = int(collector._engine["flow_buckets"]["count"])
        assert np.bincount(hashes[-1] % buckets).max() < 32
    assert not np.intersect1d(*hashes).size


@pytest.mark.parametrize("tag", [b"", b"\x81\x00\x00\x07"])
@pytest.mark.parametrize("ends", [("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2")])
def test_frames_cut_anywhere_are_read_safely_where_flows_are_many_enough_to_be_prefetched(tag, ends):
    ((time, frame),) = Connection(*ends).packet(0, CLIENT, b"text", options=b"\1\1\x08\x0a" + bytes(8)).frames
    frame = MACS + tag + frame[12:]
    cut = [(time, frame[:size]) for size in range(len(frame) + 1)] * 2
    rows = collect_blocks([copies(sent(b""), 200, SOURCE), block(cut)])
    assert total(rows["captures"], "frames") == 200 + len(cut)


def zeroed_times():
    c = chat(Connection().open())
    frames = in_order(c)
    frames[8:11] = [(SECOND + number, frame) for number, (_, frame) in enumerate(frames[8:11])]
    rows = collect_blocks([block(frames)])
    return total(rows["captures"], "frames"), len(rows["connections"])


def test_clock_that_falls_to_1970_and_returns_does_not_hang_the_engine():
    collect(Connection().open())
    assert capped.call(zeroed_times, cpu_s=30) == [21, 1]
