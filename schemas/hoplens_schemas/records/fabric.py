"""RoCEv2 and priority flow control, as seen on the wire."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.flow_fields import PACKETS_TOPIC, TAP

_SECOND = (Field("time", f.TIME, "End of the second"), Field("start", f.TIME, "Its first packet"), TAP)

ROCE_FLOWS = Record(
    "roce_flows",
    "RoCEv2 packets from one address to one queue pair in one second.",
    (
        *_SECOND,
        Field("source_ip", f.LABEL, "The sender"),
        Field("destination_ip", f.LABEL, "The receiver"),
        Field("queue_pair", f.UINT32, "The destination queue pair"),
        Field("packets", f.UINT64, "All packets, acknowledgements and CNPs included"),
        Field("bytes", f.UINT64, "RDMA payload, repeats included", "bytes"),
        Field("sends", f.UINT32, "SEND messages"),
        Field("writes", f.UINT32, "RDMA WRITE messages"),
        Field("reads", f.UINT32, "RDMA READ requests"),
        Field("atomics", f.UINT32, "Atomic requests"),
        Field("acks", f.UINT32, "Positive acknowledgement packets"),
        Field("retransmits", f.UINT32, "Request packets whose sequence number had been passed"),
        Field("naks", f.UINT32, "NAKs in this direction, other than RNR"),
        Field("rnr_naks", f.UINT32, "Receiver-not-ready NAKs in this direction"),
        Field("access_errors", f.UINT32, "The NAKs that report a remote access error"),
        Field("cnps", f.UINT32, "Congestion notification packets"),
        Field("ecn_marked", f.UINT32, "Packets marked as having met congestion"),
        optional("rtt_us", f.FLOAT32, "Mean time from these requests to their acknowledgements", "µs"),
        optional("rtt_max_us", f.FLOAT32, "The longest of those", "µs"),
        Field("answered", f.BOOL, "The queue pair has accepted a request from this source"),
        Field("foreign_packets", f.UINT32, "Packets sent while another source was connected to it"),
    ),
    topic=PACKETS_TOPIC,
    key=("time", "tap", "source_ip", "destination_ip", "queue_pair", "start"),
)

PFC_PAUSES = Record(
    "pfc_pauses",
    "Pause frames from one MAC address for one priority in one second.",
    (
        *_SECOND,
        Field("source_mac", f.LABEL, "Who asked for the pause"),
        Field("priority", f.UINT8, "0 to 7; 8 stands for a pause of the whole link"),
        Field("pauses", f.UINT32, "Frames that asked for a pause"),
        Field("resumes", f.UINT32, "Frames that ended one"),
        Field("quanta", f.UINT64, "Pause time asked for", "512 bit times"),
        optional("requested_us", f.FLOAT32, "The same at the site's link rate", "µs"),
    ),
    topic=PACKETS_TOPIC,
    key=("time", "tap", "source_mac", "priority", "start"),
)

RECORDS = (ROCE_FLOWS, PFC_PAUSES)
