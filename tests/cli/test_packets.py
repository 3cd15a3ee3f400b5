"""The packets of an incident: the ring, the slices and `hoplens packets`, read back by tshark."""

import random
import struct
from collections import Counter

import pytest

from hoplens.analysis.run import Run
from hoplens.cli.packets import packets
from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.slices.cut import Allowance, Cut, decoded
from hoplens_collectors.packets.slices.ring import unpack
from hoplens_collectors.packets.slices.wanted import Wanted, wanted_for
from hoplens_collectors.packets.wire.summary import headers_of
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.records.incidents import INCIDENTS
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from tests.support import tshark
from tests.support.captures import frames_of, incident, saved, site_of
from tests.support.corpus import folder_of, recording
from tests.support.packets import (
    ACK,
    CLIENT,
    MACS,
    RST,
    SERVER,
    SYN,
    Connection,
    block,
    chat,
    in_order,
    ip_packet,
    udp_frame,
)
from tests.support.rows import at

MARKER = b"s3cr3tmarker"
EVERYTHING = Wanted(1, 0, END, else_all=True)


def ring_of(frames, megabytes=1):
    collector = PacketCollector("edge", Site(), megabytes)
    collector.feed(block(frames))
    return collector.ring


def cut_of(ring, wanted=EVERYTHING, most_bytes=1 << 20):
    cut = Cut(wanted, most_bytes)
    list(cut.add_from(ring))
    return cut


def kept(cut):
    parts = [unpack(records).frames for _, records in cut.parts()]
    return [
        (time, part.data[start : start + size].tobytes())
        for part in parts
        for time, start, size in part.index[["time", "offset", "captured"]].tolist()
    ]


def many(count, server="10.0.2.5", **options):
    return [
        chat(Connection(server=server, ports=(20000 + n, 8000)).open(n - 30), n, **options)
        for n in range(count)
    ]


def test_no_payload_is_kept_in_tunnels_fragments_or_what_is_not_understood():
    tcp = Connection().packet(0, CLIENT, MARKER * 9).frames[0][1]
    inner, ends = udp_frame("10.0.0.1", "10.0.0.2", MARKER * 9), ("192.0.2.1", "192.0.2.2")
    icmp = MACS + ip_packet(*ends, 1, MARKER * 9)
    vxlan, bth = bytes.fromhex("0800000000000100"), bytes.fromhex("040000000000001100000001")
    headers_of_frame = {
        tcp: 54,
        inner: 42,
        udp_frame(*ends, vxlan + tcp, (1, 4789)): 104,
        udp_frame(*ends, bytes.fromhex("0000655800000100") + inner, (1, 6081)): 92,
        MACS
        + ip_packet(*ends, 47, bytes.fromhex("00000800") + tcp[14:].replace(b"\x9c\x40", b"\x9c\x41", 1)): 78,
        udp_frame(*ends, bth + MARKER * 9, (1, 4791)): 54,
        udp_frame(*ends, vxlan + icmp, (1, 4789)): 0,
        icmp: 0,
        tcp[:20] + struct.pack(">H", 3) + tcp[22:34] + MARKER * 9: 0,
    }
    ring = ring_of([(at(100 * n), frame) for n, frame in enumerate(headers_of_frame)])
    assert [frame for _, frame in kept(cut_of(ring))] == [
        f[:size] for f, size in headers_of_frame.items() if size
    ]
    assert MARKER[:4] not in ring._pages.tobytes()


@pytest.mark.parametrize("seed", range(3))
def test_damaged_headers_never_let_more_than_a_headers_length_through(seed):
    rng, frames = random.Random(seed), []
    for number in range(2000):
        frame = bytearray(Connection().packet(0, CLIENT, bytes(100) + MARKER).frames[0][1])
        for _ in range(rng.randrange(4)):
            frame[rng.randrange(54)] = rng.randrange(256)
        frames.append((at(number * 100), bytes(frame)))
    ring = ring_of(frames)
    assert len(kept(cut_of(ring))) > 1000
    assert MARKER not in ring._pages.tobytes()


def test_slice_holds_the_incidents_replica_and_a_tap_that_lacks_it_keeps_all():
    ring = ring_of(in_order(*many(3), *many(2, "10.0.2.6")))
    fault = {
        "id": 1,
        "start": at(0),
        "opened": at(5000),
        "hop": "cluster",
        "nodes": ["gpu-6"],
        "clients": [],
    }
    site = Site(nodes={"gpu-6": {"addresses": "10.0.2.6"}})

    def servers(replicas, site, tap="cluster"):
        wanted = wanted_for(fault | {"replicas": replicas}, site, tap)
        return wanted and {frame[33] for _, frame in kept(cut_of(ring, wanted))} - {9}

    assert servers(["10.0.2.5:8000"], site) == {5}
    assert servers(["chat/vllm-0"], site) == {6}
    assert servers(["10.9.9.9:8000"], site) == servers(["chat/vllm-0"], Site(), "node.gpu-6") == {5, 6}
    assert servers(["chat/vllm-0"], Site(), "node.gpu-7") is None


def test_slice_past_its_cap_keeps_whole_connections_and_says_so():
    connections = many(300)
    cut = cut_of(ring_of(in_order(*connections)), most_bytes=50_000)
    sizes = Counter(flow for _, records in cut.parts() for flow in headers_of(unpack(records).frames)["flow"])
    assert set(sizes.values()) == {len(connections[0].frames)}
    assert 35_000 < sum(len(records) for _, records in cut.parts()) <= 50_000
    assert "of its connections fit" in cut.cut_short
    alone = cut_of(ring_of(in_order(*many(1, tokens=500))), most_bytes=7000)
    assert (len(kept(alone)), "it ends early" in alone.cut_short) == (100, True)


def test_slice_whose_beginning_left_the_ring_says_so():
    frames = in_order(*many(1, tokens=10_000))
    ring = ring_of(frames)
    cut = cut_of(ring, Wanted(1, at(0), END, else_all=True))
    assert kept(cut) == [(time, frame[:54]) for time, frame in frames[-len(kept(cut)) :]]
    assert cut.cut_short.startswith(f"its first {(kept(cut)[0][0] - at(0)) / SECOND:.1f} s had left the ring")
    assert cut_of(ring, Wanted(1, frames[-100][0], END, else_all=True)).cut_short is None


def test_slices_past_the_days_allowance_are_empty_and_say_so():
    cut, allowance = cut_of(ring_of(in_order(*many(300)))), Allowance("edge", 1)
    rows = [allowance.rows(cut, at(0))[0].table.to_pylist()[0] for _ in range(100)]
    assert decoded(rows[0]["headers"]).tobytes() == next(cut.parts())[1].tobytes()
    assert (1 << 20) - len(rows[0]["headers"]) < sum(len(row["headers"]) for row in rows) <= 1 << 20
    assert (rows[-1]["packets"], "slices_mb_per_day" in rows[-1]["cut_short"]) == (0, True)
    assert allowance.rows(cut, at(86_400_000))[0].table["packets"][0].as_py() == rows[0]["packets"]


def analyzed(db, site, taps, start_ns, opened_ns):
    """The captures' rows, and the slices of an incident with the id 7, whatever detection makes of them."""
    table = incident(start_ns, opened_ns)
    run = Run(site, taps)
    run._note_incidents(table)
    with Store(db) as store:
        store.insert(Batch(INCIDENTS, table))
        run.into(store)
        return store.rows("SELECT id, client_port, retransmits FROM requests ORDER BY start")


def test_tshark_finds_the_same_retransmissions_and_round_trips(tmp_path):
    truth, paths, site = recording(folder_of("lossy"))
    frames = frames_of("lossy", "edge")
    taps = {tap: str(path) for tap, path in paths.items()}
    requests = analyzed(tmp_path / "db", site, taps, frames[0][0], frames[-1][0] + SECOND)
    names = ("frame.time_epoch", "frame.len", "tcp.analysis.ack_rtt", "tcp.analysis.retransmission")
    packets("7", str(tmp_path / "all.pcapng"), str(tmp_path / "db"))
    comments = tshark.fields(
        tmp_path / "all.pcapng", "frame.comment", "frame.interface_name", "frame.comment"
    )
    for tap, path in paths.items():
        out = tmp_path / f"{tap}.pcapng"
        packets("7", str(out), str(tmp_path / "db"), tap)
        ours = tshark.fields(out, "tcp", *names, "frame.comment")
        assert [row[:-1] for row in ours] == tshark.fields(path, "tcp", *names)
        assert all("Retransmission" in row[-1] for row in ours if row[3])
        assert sum(bool(row[3]) for row in ours) >= 3
        for part in ("first byte", "last byte", "first content"):
            texts = " ".join(text for name, text in comments if name == tap)
            assert (
                sum(f"Request {row['id']}: {part}" in texts for row in requests) >= len(truth["requests"]) - 2
            )


def test_first_content_is_the_packet_that_holds_it_and_a_request_has_its_own_file(tmp_path):
    frames = frames_of("stream-plain", "edge")
    refused = Connection(server=site_of("stream-plain").servers[0].network[0], ports=(999, 998))
    refused.packet(0, CLIENT, flags=SYN).packet(1, SERVER, flags=RST | ACK)
    path = saved(
        tmp_path / "edge",
        in_order(frames, [(frames[9][0] + n + 1, f) for n, (_, f) in enumerate(refused.frames)]),
    )
    db, out = str(tmp_path / "db"), tmp_path / "out.pcapng"
    requests = analyzed(db, site_of("stream-plain"), {"edge": path}, frames[0][0], frames[-1][0])
    packets("7", str(out), db)
    assert b"chat.completion" not in out.read_bytes()
    rows = tshark.fields(out, "frame.comment", "frame.time_epoch", "tcp.srcport", "frame.comment")
    assert [port for _, port, text in rows if text == "Connection refused"] == ["998"]
    payloads = dict(frames)
    contents = [payloads[int(time.replace(".", ""))] for time, _, text in rows if "first content" in text]
    assert sum(b'"content":"' in frame for frame in contents) >= 27
    packets(str(requests[3]["id"]), str(out), db)
    assert {port for ports in tshark.fields(out, "tcp", "tcp.srcport", "tcp.dstport") for port in ports} == {
        str(requests[3]["client_port"]),
        str(site_of("stream-plain").servers[0].port),
    }
    with pytest.raises(InputError, match="no incident or request has the id 8"):
        packets("8", str(out), db)
    with pytest.raises(InputError, match="so it is not overwritten"):
        packets("7", path, db)
