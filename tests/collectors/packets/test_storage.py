import random
import struct

import pytest
from scapy.fields import ByteField, FieldLenField, LEIntField, LEShortField, StrField, StrFixedLenField
from scapy.packet import Packet

from hoplens_collectors.packets.files import read_capture
from hoplens_schemas.site import load_site
from tests.support import needs, tshark
from tests.support.packets import (
    CLIENT,
    SERVER,
    Connection,
    collect,
    collect_blocks,
    in_order,
    pcap,
    pick,
    total,
    whole,
)
from tests.support.rows import at

STORE = "10.0.3.7"
SITE = load_site(storage=[STORE])
SHOWN = ("protocol", "operation", "bytes", "latency_ms", "outstanding", "failed")


class NvmeTcp(Packet):
    fields_desc = (
        ByteField("type", 0),
        ByteField("flags", 0),
        FieldLenField("hlen", None, "header", "B", adjust=lambda _, size: size + 8),
        ByteField("pdo", 0),
        LEIntField("plen", 0),
        StrField("header", b""),
    )


class Command(Packet):
    fields_desc = (
        ByteField("opcode", 0),
        ByteField("flags", 0x40),
        LEShortField("cid", 0),
        LEIntField("nsid", 1),
        StrFixedLenField("unused", bytes(24), 24),
        LEIntField("length", 0),
        StrFixedLenField("sgl_type", b"\0\0\0\x5a", 4),
        StrFixedLenField("words", bytes(24), 24),
    )


def pdu(kind, header, data=b"", flags=0):
    size = 8 + len(header)
    return (
        bytes(NvmeTcp(type=kind, flags=flags, header=header, pdo=size if data else 0, plen=size + len(data)))
        + data
    )


def command(opcode, cid, length=0, data=b"", **fields):
    return pdu(4, bytes(Command(opcode=opcode, cid=cid, length=length, **fields)), data)


def completion(cid, status=0):
    return pdu(5, struct.pack("<QHHHH", 0, 0, 1, cid, status << 1))


def data_pdu(kind, cid, offset, size, flags=0):
    return pdu(kind, struct.pack("<HHIII", cid, 0, offset, size, 0), bytes(size), flags)


def nvme_queue(queue=1, mss=1400):
    c = Connection("10.0.2.5", STORE, (50000, 4420), rtt=(0.01, 0.01)).open()
    c.ask(-9, pdu(0, bytes(120))).say(-8, pdu(1, bytes(120)))
    connect = command(0x7F, 0, 1024, bytes(1024), nsid=1, words=struct.pack("<HH20x", 0, queue))
    return c.ask(-7, connect, mss).say(-6, completion(0), mss)


def nvme_traffic(mss=1400):
    c = nvme_queue(mss=mss)
    c.ask(0, command(2, 11, 8192) + command(2, 12, 4096) + command(1, 13, 16384), mss)
    c.say(2, pdu(9, struct.pack("<HHIII", 13, 0, 0, 16384, 0)), mss).ask(3, data_pdu(6, 13, 0, 16384, 4), mss)
    c.say(5, data_pdu(7, 12, 0, 4096, 4) + completion(12), mss)
    c.say(7, data_pdu(7, 11, 0, 4096), mss).say(9, data_pdu(7, 11, 4096, 4096, 4), mss).say(
        10, completion(11), mss
    )
    return c.say(20, completion(13, status=0x80), mss)


def operations(*parts, site=SITE, **options):
    rows = sorted(
        collect(*parts, site=site, **options)["storage_exchanges"], key=lambda row: (row["start"], row["seq"])
    )
    return [row | {"latency_ms": row["latency_ms"] and round(row["latency_ms"], 1)} for row in rows]


def test_nvme_commands_are_timed_by_their_ids():
    assert [pick(row, *SHOWN) for row in operations(nvme_traffic())[1:]] == [
        ("nvme-tcp", "read", 8192, 10, 1, False),
        ("nvme-tcp", "read", 4096, 5, 2, False),
        ("nvme-tcp", "write", 16384, 20, 3, True),
    ]


def test_nvme_agrees_with_tshark(tmp_path):
    (tmp_path / "nvme.pcap").write_bytes(pcap(in_order(nvme_traffic())))
    theirs = tshark.fields(tmp_path / "nvme.pcap", "nvme.cmd_latency", "nvme.cmd_latency")
    ours = collect(nvme_traffic(), site=SITE)["storage_exchanges"]
    latencies = sorted(float(value) for (values,) in theirs for value in values.split(","))
    assert latencies == pytest.approx(
        sorted(row["latency_ms"] for row in ours if row["operation"] != "other"), abs=0.002
    )
    (opcodes,) = tshark.fields(tmp_path / "nvme.pcap", "nvme.cmd.opc <= 2", "nvme.cmd.opc")
    assert [int(code, 16) for code in opcodes[0].split(",")] == [2, 2, 1]


def test_nvme_headers_may_span_segments():
    names = ("operation", "bytes", "outstanding", "failed")
    for mss in random.Random(1).sample(range(30, 200), 5):
        assert [pick(r, *names) for r in operations(nvme_traffic(mss))] == [
            pick(r, *names) for r in operations(nvme_traffic())
        ]


def test_nvme_read_may_end_without_a_completion():
    c = nvme_queue().ask(0, command(2, 5, 512)).say(3, data_pdu(7, 5, 0, 512, flags=12))
    assert pick(operations(c)[1], *SHOWN) == ("nvme-tcp", "read", 512, 3, 1, False)


def test_nvme_admin_queue_has_no_reads_and_its_event_requests_never_time_out():
    c = (
        nvme_queue(0)
        .ask(0, command(0x0C, 1) + command(2, 2, 512))
        .say(3, data_pdu(7, 2, 0, 512, 4) + completion(2))
    )
    assert [row["operation"] for row in operations(c)] == ["other", "other"]


def test_nvme_decoder_finds_its_place_again_and_counts_it():
    c = (
        nvme_queue()
        .ask(0, command(2, 1, 512))
        .say(1, b"\xff" * 40)
        .ask(10, command(2, 1, 512))
        .say(14, completion(1))
    )
    assert [row["latency_ms"] for row in operations(c)[1:]] == [None, 4]
    assert total(collect(c, site=SITE)["captures"], "desyncs") == 1


def test_nfs_agrees_with_tshark_and_needs_no_naming():
    path = needs.shared("public", "captures", "nfs3-tcp-write.pcap")
    ours = collect_blocks(read_capture(str(path)))["storage_exchanges"]
    replies = "tcp && rpc.program == 100003 && rpc.msgtyp == 1"
    seconds = [
        float(value) for (values,) in tshark.fields(path, replies, "rpc.time") for value in values.split(",")
    ]
    assert [row["latency_ms"] / 1000 for row in ours] == pytest.approx(seconds, abs=1e-6)
    written = tshark.fields(path, f"{replies} && nfs.procedure_v3 == 7", "nfs.count3")
    assert [(str(row["bytes"]),) for row in ours if row["operation"] == "write"] == written
    statuses = ",".join(values for (values,) in tshark.fields(path, replies, "nfs.status") if values).split(
        ","
    )
    assert total(ours, "failed") == len(statuses) - statuses.count("0") > 0


def xdr(*values):
    return b"".join(
        struct.pack(">I", v) if isinstance(v, int) else struct.pack(">I", len(v)) + v + bytes(-len(v) % 4)
        for v in values
    )


def rpc(body, split=None):
    if split:
        return struct.pack(">I", split) + body[:split] + rpc(body[split:])
    return struct.pack(">I", 0x80000000 | len(body)) + body


def nfs_call(xid, version, procedure, arguments):
    return xdr(xid, 0, 2, 100003, version, procedure, 1, xdr(0, b"node", 0, 0, 0), 0, b"") + arguments


def nfs_reply(xid, results):
    return xdr(xid, 1, 0, 0, b"", 0) + results


def nfs_traffic(mss=1400):
    handle, session = b"handle-12", bytes(16)
    prefix = xdr(b"", 1, 3, 53) + session + xdr(1, 0, 0, 0, 22, handle)
    done = xdr(0, b"", 3, 53, 0) + session + xdr(1, 0, 0, 0, 0, 22, 0)
    c = Connection("10.0.2.5", STORE, (700, 2049), rtt=(0.01, 0.01)).open()
    c.ask(0, rpc(nfs_call(1, 4, 1, prefix + xdr(25) + bytes(24) + xdr(65536))), mss)
    c.ask(1, rpc(nfs_call(2, 4, 1, prefix + xdr(38) + bytes(24) + xdr(0, bytes(5000)))), mss)
    c.ask(2, rpc(nfs_call(3, 3, 6, xdr(handle, 0, 0, 4096))), mss)
    c.say(5, rpc(nfs_reply(3, xdr(0, 1) + bytes(84) + xdr(3000, 1, bytes(3000)))), mss)
    c.say(8, rpc(nfs_reply(2, done + xdr(38, 0, 5000, 2, 0, 0))), mss)
    return c.say(12, rpc(nfs_reply(1, done + xdr(25, 0, 1, bytes(9000))), split=2000), mss)


def test_nfs_replies_out_of_order_find_their_calls(tmp_path):
    assert [pick(row, *SHOWN) for row in operations(nfs_traffic())] == [
        ("nfs", "read", 9000, 12, 1, False),
        ("nfs", "write", 5000, 7, 2, False),
        ("nfs", "read", 3000, 3, 3, False),
    ]
    (tmp_path / "nfs.pcap").write_bytes(pcap(in_order(nfs_traffic())))
    theirs = tshark.fields(
        tmp_path / "nfs.pcap",
        "rpc.msgtyp == 1",
        "rpc.time",
        "nfs.count3",
        "nfs.count4",
        "nfs.read.data_length",
    )
    assert [(round(float(row[0]) * 1000), int("".join(row[1:]))) for row in theirs] == [
        (3, 3000),
        (7, 5000),
        (12, 9000),
    ]


def test_nfs_headers_may_span_segments():
    assert [row["bytes"] for row in operations(nfs_traffic(mss=37))] == [9000, 5000, 3000]


def test_nfs4_under_a_short_snap_length_is_told_by_sizes():
    assert [pick(row, "operation", "inferred") for row in operations(nfs_traffic(), snaplen=128)] == [
        ("read", True),
        ("write", True),
        ("read", True),
    ]


def resp(*words):
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(word), word) for word in words)


@pytest.mark.parametrize("mss", [1400, 23])
def test_redis_pipeline_nested_replies_and_pushes(mss):
    c = Connection("10.0.2.5", STORE, (50000, 6379), rtt=(0.01, 0.01)).open()
    c.ask(
        0,
        resp(b"SET", b"k", b"\r\n" * 900)
        + resp(b"mget", b"k", b"gone")
        + resp(b"HGETALL", b"h")
        + resp(b"NOPE"),
        mss,
    )
    c.say(5, b"+OK\r\n>2\r\n+invalidate\r\n*0\r\n", mss).say(
        6, b"*2\r\n$1800\r\n" + b"\r\n" * 901 + b"$-1\r\n", mss
    )
    c.say(7, b"%1\r\n$1\r\nf\r\n$3\r\nabc\r\n-ERR unknown\r\n", mss)
    assert [pick(row, "operation", "bytes", "outstanding", "failed") for row in operations(c)] == [
        ("write", 1800, 1, False),
        ("read", 1800, 2, False),
        ("read", 4, 3, False),
        ("other", 0, 4, True),
    ]


def test_unknown_protocol_is_timed_by_turns():
    c = Connection("10.0.2.5", STORE, (50000, 7000), rtt=(0.01, 0.01)).open()
    c.send(0, CLIENT, b"\x99" * 40).send(300, SERVER, b"\x99" * 9000).send(500, CLIENT, b"\x99" * 9000).send(
        520, SERVER, b"ok"
    )
    rows = operations(c, [(at(9000), bytes(14))])
    assert [pick(row, "protocol", "operation", "bytes", "latency_ms", "inferred") for row in rows] == [
        ("tcp", "read", 9000, 300, True),
        ("tcp", "write", 9000, 20, True),
    ]
    assert rows[1]["time"] < at(2000)


def test_every_server_at_a_storage_tap_is_storage_unless_some_is_named():
    c = (
        Connection("10.0.2.5", STORE, (50000, 9000))
        .open()
        .ask(0, b"GET /kv/1 HTTP/1.1\r\n\r\n")
        .say(9, whole(bytes(700)))
    )
    assert [
        pick(row, "protocol", "operation", "bytes") for row in operations(c, site=load_site(), tap="storage")
    ] == [("http", "read", 700)]
    assert operations(c, site=load_site(storage=["10.0.3.8"]), tap="storage") == []
