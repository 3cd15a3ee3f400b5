"""RoCEv2 and pause frames, made with scapy and also read by tshark."""

import struct

import pytest
from scapy.contrib.mac_control import MACControlClassBasedFlowControl, MACControlPause
from scapy.contrib.roce import AETH, BTH, cnp
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from hoplens_schemas.record import Batch
from hoplens_schemas.records.fabric import ROCE_FLOWS
from hoplens_schemas.site import load_site
from tests.support import tshark
from tests.support.packets import collect, in_order, pcap, pick, total
from tests.support.rows import at

NODE, STORE, STRANGER = "10.0.2.5", "10.0.3.7", "10.0.9.9"
SEND, WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST, WRITE, READ = 0x04, 0x06, 0x07, 0x08, 0x0A, 0x0C
READ_FIRST, READ_MIDDLE, READ_LAST, ACK = 0x0D, 0x0E, 0x0F, 0x11
ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")


def frame(us, source, destination, transport, ecn=2):
    return at(us / 1000), bytes(
        ETHER / IP(src=source, dst=destination, tos=ecn) / UDP(sport=50000, dport=4791) / transport
    )


def request(us, opcode, psn, size=0, length=None, source=NODE, destination=STORE, pair=0x11, **options):
    reth = b"" if length is None else struct.pack(">QII", 0x1000, 7, length)
    return frame(
        us,
        source,
        destination,
        BTH(opcode=opcode, dqpn=pair, psn=psn % 2**24) / (reth + bytes(size)),
        **options,
    )


def answer(us, psn, syndrome=0x1F, opcode=ACK, size=0, source=STORE, destination=NODE, pair=0x22):
    header = BTH(opcode=opcode, dqpn=pair, psn=psn % 2**24)
    return frame(
        us,
        source,
        destination,
        (header if opcode == READ_MIDDLE else header / AETH(syndrome=syndrome)) / bytes(size),
    )


def traffic(psn=100):
    return [
        request(0, WRITE_FIRST, psn, 1024, 3072),
        request(1, WRITE_MIDDLE, psn + 1, 1024, ecn=3),
        request(2, WRITE_LAST, psn + 2, 1024),
        answer(10, psn + 2),
        frame(11, STORE, NODE, cnp(0x22)),
        request(100, READ, psn + 3, length=3072),
        answer(112, psn + 3, opcode=READ_FIRST, size=1024),
        answer(113, psn + 4, opcode=READ_MIDDLE, size=1024),
        answer(140, psn + 5, opcode=READ_LAST, size=1024),
        request(200, SEND, psn + 6, 64),
        request(201, SEND, psn + 7, 64),
        answer(210, psn + 6, 0x60),
        request(220, SEND, psn + 6, 64),
        request(221, SEND, psn + 7, 64),
        answer(230, psn + 7, 0x21),
        request(900, SEND, psn + 7, 64),
        answer(910, psn + 7),
    ]


def by_source(rows):
    return {row["source_ip"]: row for row in rows["roce_flows"]}


@pytest.mark.parametrize("psn", [100, 2**24 - 4])
def test_queue_pairs_have_their_counts_and_round_trips(psn):
    flows = by_source(collect(traffic(psn)))
    names = (
        "queue_pair",
        "packets",
        "bytes",
        "writes",
        "reads",
        "sends",
        "retransmits",
        "ecn_marked",
        "rtt_us",
        "rtt_max_us",
        "answered",
    )
    assert pick(flows[NODE], *names) == (0x11, 9, 3072 + 5 * 64, 1, 1, 2, 3, 1, 10, 12, True)
    assert pick(
        flows[STORE], "packets", "bytes", "acks", "naks", "rnr_naks", "cnps", "retransmits", "rtt_us"
    ) == (8, 3072, 2, 1, 1, 1, 0, None)


def test_counts_agree_with_tshark(tmp_path):
    (tmp_path / "roce.pcap").write_bytes(pcap(traffic()))
    names = (
        "ip.src",
        "infiniband.bth.opcode",
        "infiniband.bth.destqp",
        "infiniband.bth.psn",
        "infiniband.aeth.syndrome.opcode",
        "ip.dsfield.ecn",
    )
    theirs = tshark.fields(tmp_path / "roce.pcap", "infiniband", *names)
    assert len(theirs) == len(traffic())
    for source, ours in by_source(collect(traffic())).items():
        own = [row for row in theirs if row[0] == source]
        requests = [row[3] for row in own if int(row[1]) <= READ]
        assert pick(
            ours, "packets", "retransmits", "naks", "rnr_naks", "cnps", "ecn_marked", "queue_pair"
        ) == (
            len(own),
            len(requests) - len(set(requests)),
            sum(row[4] == "3" for row in own),
            sum(row[4] == "1" for row in own),
            sum(row[1] == "129" for row in own),
            sum(row[5] == "3" for row in own),
            int(own[0][2], 16),
        )


def test_reads_and_writes_with_named_storage_are_storage_operations():
    pushed = [
        request(2000, WRITE, 9, 512, 512, STORE, NODE, 0x22),
        answer(2030, 9, source=NODE, destination=STORE, pair=0x11),
    ]
    rows = collect(traffic(), pushed, site=load_site(storage=[f"{STORE}:4420"]))["storage_exchanges"]
    assert [
        (*pick(row, "client_ip", "protocol", "operation", "bytes"), round(row["latency_ms"] * 1000))
        for row in rows
    ] == [
        (NODE, "rdma", "write", 3072, 10),
        (NODE, "rdma", "read", 3072, 40),
        (NODE, "rdma", "read", 512, 30),
    ]
    assert collect(traffic())["storage_exchanges"] == []


def test_queue_pairs_between_the_same_hosts_keep_their_own_round_trips():
    frames = [
        request(0, SEND, 5, pair=1),
        answer(7, 5, pair=101),
        request(20, SEND, 5, pair=2),
        answer(50, 5, pair=102),
    ]
    frames += [
        request(100, SEND, 6, pair=1),
        request(101, SEND, 6, pair=2),
        answer(107, 6, pair=101),
        answer(131, 6, pair=102),
    ]
    assert {row["queue_pair"]: row["rtt_us"] for row in collect(frames)["roce_flows"]} == {
        1: 7,
        2: 30,
        101: None,
        102: None,
    }


def attack():
    intrusion = [request(500, WRITE, 77, 8, 8, STRANGER), answer(510, 77, 0x62, destination=STRANGER)]
    scan = [request(1000 + n, SEND, 1, source=STRANGER, destination=NODE, pair=0x100 + n) for n in range(40)]
    return in_order(traffic(), intrusion, scan)


def test_security_signs_are_counted_and_healthy_traffic_has_none():
    rows = collect(attack())["roce_flows"]
    assert (total(rows, "foreign_packets"), total(rows, "access_errors")) == (1, 1)
    healthy = collect(traffic())["roce_flows"]
    assert (total(healthy, "foreign_packets"), total(healthy, "access_errors")) == (0, 0)


def test_security_view_names_each_sign(store):
    store.insert(Batch(ROCE_FLOWS, ROCE_FLOWS.from_rows(collect(attack())["roce_flows"])))
    assert [
        tuple(row.values())
        for row in store.rows(
            "SELECT sign, source_ip, target_ip, count FROM rdma_security_signs ORDER BY sign"
        )
    ] == [
        ("access_error", STRANGER, STORE, 1),
        ("scan", STRANGER, NODE, 40),
        ("second_source", STRANGER, STORE, 1),
    ]


def test_pause_frames_count_per_priority(tmp_path):
    def pause(ms, control):
        return at(ms), bytes(Ether(src="02:00:00:00:00:09", dst="01:80:c2:00:00:01") / control)

    frames = [
        pause(n, MACControlClassBasedFlowControl(c3_enabled=1, c3_pause_time=quanta, c5_pause_time=9))
        for n, quanta in enumerate((65535, 1000, 0))
    ]
    frames.append(pause(5, MACControlPause(pause_time=50)))
    rows = collect(frames, site=load_site(link_rate="100Gbit"))["pfc_pauses"]
    assert [pick(row, "source_mac", "priority", "pauses", "resumes", "quanta") for row in rows] == [
        ("02:00:00:00:00:09", 3, 2, 1, 66535),
        ("02:00:00:00:00:09", 8, 1, 0, 50),
    ]
    assert rows[0]["requested_us"] == pytest.approx(66535 * 0.00512)
    (tmp_path / "pfc.pcap").write_bytes(pcap(frames))
    assert (
        sum(
            int(time)
            for (time,) in tshark.fields(
                tmp_path / "pfc.pcap", "macc.cbfc.enbv.c3 == 1", "macc.cbfc.pause_time.c3"
            )
        )
        == 66535
    )


@pytest.mark.parametrize(
    ("link_type", "header", "sources"),
    [
        (113, "0000 0001 0006 020000000009 0000 8808", ["02:00:00:00:00:09"]),
        (276, "8808 0000 00000002 0001 00 06 020000000009 0000", ["02:00:00:00:00:09"]),
        (104, "0f00 8808", []),
    ],
    ids=["Linux cooked", "Linux cooked v2", "Cisco HDLC, which has none"],
)
def test_pause_frame_has_its_source_where_its_link_type_puts_it(link_type, header, sources):
    rows = collect([(at(0), bytes.fromhex(f"{header} 0001 0032"))], link_type=link_type)
    assert [row["source_mac"] for row in rows["pfc_pauses"]] == sources
