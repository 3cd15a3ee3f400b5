"""Connections, and what each tap saw in all."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.flow_fields import ADDRESSES, PACKETS_TOPIC, REPORTED, ROLE, TAP


def _sent_by(sender: str) -> tuple[Field, ...]:
    return (
        Field(f"{sender}_bytes", f.UINT64, f"Payload from the {sender}, repeats included", "bytes"),
        Field(f"{sender}_repeats", f.UINT32, f"Segments from the {sender} that passed the tap again"),
        Field(f"{sender}_refills", f.UINT32, "Its retransmissions whose first copy never reached the tap"),
        Field(f"{sender}_needless", f.UINT32, "Its retransmissions that the receiver had already (D-SACK)"),
    )


CONNECTIONS = Record(
    "connections",
    "A TCP connection or UDP flow at one tap. While it is open, its row is replaced every minute.",
    (
        Field("start", f.TIME, "First packet"),
        Field("end", f.TIME, "Last packet so far"),
        REPORTED,
        TAP,
        ROLE,
        Field("transport", f.LABEL, "tcp or udp"),
        *ADDRESSES,
        optional("vlan", f.UINT16, "The innermost VLAN id"),
        Field("network", f.UINT32, "Tells apart VLANs and tunnel networks that use the same addresses"),
        optional("initial_seq", f.UINT32, "The client's initial sequence number, if its SYN was seen"),
        Field("purpose", f.LABEL, "inference, storage or other"),
        optional("protocol", f.LABEL, "What it carried, where that was looked for and recognised"),
        Field("state", f.LABEL, "open, closed, reset, idle or evicted"),
        Field("packets", f.UINT64, "Packets both ways"),
        Field("payload_bytes", f.UINT64, "Payload both ways, repeats included", "bytes"),
        Field("retransmits", f.UINT32, "Segments sent again, both ways"),
        *_sent_by("client"),
        *_sent_by("server"),
        Field("reordered", f.UINT32, "Segments that were overtaken, not sent again"),
        Field("duplicates", f.UINT32, "Copies that a mirror port made"),
        Field("zero_windows", f.UINT32, "Packets that advertised a zero window"),
        Field("ecn_marked", f.UINT32, "Packets marked as having met congestion"),
        Field("ecn_echoes", f.UINT32, "Packets that echoed such a mark"),
        Field("missed_bytes", f.UINT64, "Acknowledged bytes that the tap never saw", "bytes"),
        optional("client_rtt_ms", f.FLOAT32, "Least round trip from the tap to the client", "ms"),
        optional("server_rtt_ms", f.FLOAT32, "Least round trip from the tap to the server", "ms"),
        optional("rtt_ms", f.FLOAT32, "Their sum: the round trip between the two ends", "ms"),
    ),
    topic=PACKETS_TOPIC,
    key=("start", "tap", "client_ip", "client_port", "server_ip", "server_port", "transport", "network"),
    revision="time",
)

CAPTURES = Record(
    "captures",
    "What one tap saw in one second. A second with nothing to count has no row.",
    (
        Field("time", f.TIME, "End of the second"),
        TAP,
        Field("start", f.TIME, "Its first frame"),
        Field("frames", f.UINT64, "Frames read"),
        Field("wire_bytes", f.UINT64, "Their length on the wire", "bytes"),
        Field("captured_bytes", f.UINT64, "The part of that which was captured", "bytes"),
        Field("dropped", f.UINT64, "Frames the tap lost: the larger of reported_drops and missed_segments"),
        optional("reported_drops", f.UINT64, "Frames that the kernel or the capture file says were dropped"),
        Field("missed_segments", f.UINT64, "TCP segments that were acknowledged but never seen, estimated"),
        Field("missed_bytes", f.UINT64, "Their payload", "bytes"),
        Field("undecoded", f.UINT64, "Frames that were malformed, cut too short or of an unknown link type"),
        Field("duplicates", f.UINT64, "Second copies of packets, from a mirror port or on `any`"),
        Field("bad_times", f.UINT64, "Frames whose time was wild, stepped back or lacked its hardware stamp"),
        Field("evicted", f.UINT64, "Open flows forgotten because the table was full"),
        Field("overflows", f.UINT64, "Requests, rows and buffered bytes given up at another limit"),
        Field("desyncs", f.UINT64, "Times that a decoder lost its place in a stream"),
        Field("unpaired_bytes", f.UINT64, "Response bytes that belonged to no known request", "bytes"),
        optional(
            "one_way_frames", f.UINT64, "TCP frames of connections whose other direction was never seen"
        ),
    ),
    topic=PACKETS_TOPIC,
    key=("time", "tap", "start"),
)

RECORDS = (CONNECTIONS, CAPTURES)
