"""Link types, tunnels and hardware timestamps. scapy makes the headers."""

import struct

import pytest
from scapy.contrib.erspan import ERSPAN_II, ERSPAN_III
from scapy.contrib.geneve import GENEVE
from scapy.contrib.gtp import GTP_U_Header
from scapy.contrib.mpls import MPLS
from scapy.layers.inet import GRE, IP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrHopByHop
from scapy.layers.l2 import CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q, Ether
from scapy.layers.ppp import PPP, PPPoE
from scapy.layers.vxlan import VXLAN

from hoplens_collectors.packets.files import read_capture
from hoplens_schemas.clock import SECOND
from hoplens_schemas.site import Site
from tests.support import needs
from tests.support.packets import (
    MACS,
    Connection,
    chat,
    collect,
    collect_blocks,
    exchanges,
    in_order,
    pick,
    post,
    total,
    udp_frame,
    whole,
)

FRAMES = in_order(chat(Connection().open()))
ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
OUTER = ETHER / IP(src="192.0.2.1", dst="192.0.2.2")

WRAPPERS = {
    "vlan": (1, lambda f: ETHER / Dot1Q(vlan=7) / IP(f[14:])),
    "qinq": (1, lambda f: ETHER / Dot1AD(vlan=1) / Dot1Q(vlan=7) / IP(f[14:])),
    "mpls": (1, lambda f: ETHER / MPLS(s=0) / MPLS(s=1) / IP(f[14:])),
    "pppoe": (1, lambda f: ETHER / PPPoE() / PPP() / IP(f[14:])),
    "ip in ip": (1, lambda f: OUTER / IP(f[14:])),
    "ip in ipv6": (
        1,
        lambda f: (
            ETHER
            / IPv6(src="fd00::1", dst="fd00::2")
            / IPv6ExtHdrHopByHop()
            / IPv6ExtHdrDestOpt(nh=4)
            / f[14:]
        ),
    ),
    "gre": (1, lambda f: OUTER / GRE(chksum_present=1, key_present=1, seqnum_present=1) / IP(f[14:])),
    "nvgre": (1, lambda f: OUTER / GRE(key_present=1, key=0x100, proto=0x6558) / f),
    "erspan 1": (1, lambda f: OUTER / GRE(proto=0x88BE) / f),
    "erspan 2": (1, lambda f: OUTER / GRE(seqnum_present=1, proto=0x88BE) / ERSPAN_II() / f),
    "erspan 3": (1, lambda f: OUTER / GRE(seqnum_present=1, proto=0x22EB) / ERSPAN_III() / f),
    "vxlan": (1, lambda f: OUTER / UDP(sport=5, dport=4789) / VXLAN(flags=8, vni=9) / f),
    "geneve": (1, lambda f: OUTER / UDP(sport=5, dport=6081) / GENEVE(proto=0x6558, vni=9) / f),
    "gtp": (1, lambda f: OUTER / UDP(sport=5, dport=2152) / GTP_U_Header(gtp_type=255) / IP(f[14:])),
    "padding and trailer": (1, lambda f: f + bytes(range(20))),
    "length left to the card": (1, lambda f: f[:16] + bytes(2) + f[18:]),
    "cooked": (113, lambda f: CookedLinux() / IP(f[14:])),
    "cooked 2": (276, lambda f: CookedLinuxV2() / IP(f[14:])),
    "raw": (101, lambda f: f[14:]),
    "loopback": (0, lambda f: struct.pack("<I", 2) + f[14:]),
    "openbsd loopback": (108, lambda f: struct.pack(">I", 2) + f[14:]),
    "ppp": (9, lambda f: b"\xff\x03\x00\x21" + f[14:]),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_request_is_the_same_inside_each_link_type_and_tunnel(name):
    link_type, wrap = WRAPPERS[name]
    assert exchanges(
        [(time, bytes(wrap(frame))) for time, frame in FRAMES], link_type=link_type
    ) == exchanges(FRAMES)


def test_ipv6_addresses_print_in_their_short_form():
    (row,) = exchanges(chat(Connection("2001:db8::1:2:33", "fd00::5").open()))
    assert pick(row, "client_ip", "server_ip", "first_content") == ("2001:db8::1:2:33", "fd00::5", 300)


def test_fragmented_tcp_segments_are_followed():
    frames = in_order(Connection().open().ask(0, post(body=bytes(900))).say(50, whole(bytes(1200))))
    pieces = [
        (time, MACS + b"\x08\0" + bytes(part)) for time, f in frames for part in fragment(IP(f[14:]), 400)
    ]
    assert len(pieces) > len(frames) + 3
    assert exchanges(pieces) == exchanges(frames)


def test_one_direction_tagged_is_still_one_connection():
    from_client = bytes([10, 0, 1, 9])
    frames = [(t, f[:12] + b"\x81\0\0\x07" + f[12:] if f[26:30] == from_client else f) for t, f in FRAMES]
    assert len(collect(frames)["connections"]) == 1
    assert exchanges(frames) == exchanges(FRAMES)


def test_vlan_that_the_kernel_took_out_is_kept():
    assert [row["vlan"] for row in collect(FRAMES, vlan=100)["connections"]] == [100]


def test_udp_flow_counts_both_directions():
    frames = [
        (SECOND, udp_frame("10.0.0.1", "10.0.0.2", bytes(30), (5353, 53))),
        (SECOND + 9, udp_frame("10.0.0.2", "10.0.0.1", bytes(70), (53, 5353))),
    ]
    (row,) = collect(frames)["connections"]
    assert pick(row, "transport", "server_port", "packets", "payload_bytes", "rtt_ms") == (
        "udp",
        53,
        2,
        100,
        None,
    )


def test_undecodable_frames_are_counted_and_skipped():
    time, good = FRAMES[3]
    nested = b"\x81\0\0\x01" * 40
    bad = [
        good[:9],
        good[:30],
        good[:14] + b"\x41" + good[15:],
        good[:46] + b"\x10" + good[47:],
        good[:12] + nested + good[12:],
    ]
    arp = MACS + b"\x08\x06" + bytes(28)
    rows = collect(FRAMES, [(time, frame) for frame in (*bad, arp)])
    assert total(rows["captures"], "undecoded") == len(bad)
    assert len(rows["exchanges"]) == 1
    assert total(collect(FRAMES, link_type=147)["captures"], "undecoded") == len(FRAMES)


def stamped(kind, wrap):
    """The frames as a capture card with a coarse clock, 3 s behind the broker's, would record them."""
    frames = [
        ((time - 3 * SECOND) // 50_000_000 * 50_000_000, wrap(frame, *divmod(time, SECOND)))
        for time, frame in FRAMES
    ]
    return exchanges(frames, site=Site(taps={"edge": {"timestamps": kind}}))


@pytest.mark.parametrize("kind", ["metamako", "cpacket"])
@pytest.mark.parametrize("new_fcs", [b"", b"\x01\x02\x03\x04"])
def test_trailer_times_replace_the_captures(kind, new_fcs):
    rows = stamped(kind, lambda f, s, ns: f + b"FCS!" + struct.pack(">IIBHB", s, ns, 1, 7, 3) + new_fcs)
    assert rows == exchanges(FRAMES)


@pytest.mark.parametrize(
    "header",
    [
        lambda s, ns: struct.pack(">HBBII", 1, 1, 0x10, s, ns),
        lambda s, ns: struct.pack(">HBBII", 1, 0, 0x10, s + 37, ns),
        lambda s, ns: struct.pack(">HBBHI", 1, 1, 0x20, s & 0xFFFF, ns),
    ],
    ids=["utc", "tai", "48 bits"],
)
def test_arista_times_replace_the_captures(header):
    assert stamped("arista", lambda f, s, ns: f[:12] + b"\xd2\x8b" + header(s, ns) + f[12:]) == exchanges(
        FRAMES
    )


def test_real_arista_frames_all_have_their_stamp():
    path = needs.shared("public", "captures", "arista-timestamp-header.pcap")
    plain, hardware = (
        collect_blocks(read_capture(str(path)), Site(taps={"edge": {"timestamps": kind}}))["captures"]
        for kind in ("capture", "arista")
    )
    assert total(hardware, "frames") == 16
    assert {row["start"] for row in plain}.isdisjoint(row["start"] for row in hardware)


def test_frames_without_the_promised_stamp_are_counted():
    rows = collect(FRAMES, site=Site(taps={"edge": {"timestamps": "metamako"}}))
    assert total(rows["captures"], "bad_times") == len(FRAMES)
    assert len(rows["exchanges"]) == 1


def test_first_fragment_of_a_tunnel_packet_stands_for_all_of_it():
    inner = Connection().packet(0, 0, b"x" * 1448).frames[0][1]
    outer = (
        IP(src="192.0.2.1", dst="192.0.2.2") / UDP(dport=4789) / (bytes.fromhex("0800000000000100") + inner)
    )
    frames = [
        (SECOND, bytes(Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / part))
        for part in outer.fragment(1480)
    ]
    assert [row["client_bytes"] for row in collect(frames)["connections"]] == [1448]
