"""RDMA ports and switch queues."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.sample_fields import INTERVAL, NODE, SAMPLED, gauge, increase

RNIC_SAMPLES = Record(
    "rnic_samples",
    "One port of an RDMA NIC in one interval.",
    (
        SAMPLED,
        NODE,
        Field("device", f.LABEL, "The RDMA device, such as mlx5_0"),
        Field("port", f.UINT16, "Its port, from 1; 0 where `device` is an Ethernet interface"),
        INTERVAL,
        optional("link_layer", f.LABEL, "InfiniBand or Ethernet"),
        optional("state", f.LABEL, "active, armed, init, down or active_defer"),
        optional("rate_bps", f.FLOAT64, "The link's rate", "bit/s"),
        increase("rx_bytes", "Received", "bytes"),
        increase("tx_bytes", "Sent", "bytes"),
        increase("rx_packets", "Packets received"),
        increase("tx_packets", "Packets sent"),
        increase("retransmits", "Times that it sent again after a time-out or a sequence NAK"),
        increase("ack_timeouts", "Times that its ACK timer expired"),
        increase("sequence_naks", "Sequence NAKs received"),
        increase("out_of_sequence", "Packets received out of order"),
        increase("rnr_naks", "Receiver-not-ready NAKs received"),
        increase("out_of_buffer", "Packets dropped for lack of a posted receive"),
        increase("completion_errors", "Work requests that completed with an error"),
        increase("remote_access_errors", "Remote access errors, as requester or responder"),
        increase("icrc_errors", "RoCE packets with a bad ICRC"),
        increase("ecn_marked", "Packets received with a congestion mark"),
        increase("cnps_sent", "Congestion notifications sent"),
        increase("cnps_handled", "Congestion notifications that slowed it"),
        increase("cnps_ignored", "Congestion notifications ignored, as congestion control is off"),
        increase("rx_pause_frames", "PFC and global pause frames received"),
        increase("tx_pause_frames", "PFC and global pause frames sent"),
        increase("rx_pause_us", "Time that the switch paused it, on the worst priority", "µs"),
        increase("tx_pause_us", "Time that it paused the switch, on the worst priority", "µs"),
        increase("tx_wait_ticks", "Ticks with data to send and no credit", "ticks"),
        increase("tx_discards", "Packets dropped on the way out"),
        increase("rx_discards", "Packets dropped on the way in, for lack of buffers"),
        increase("rx_errors", "Packets received with an error"),
        increase("symbol_errors", "Errors on the physical lanes"),
        increase("link_recoveries", "Times that the link retrained"),
        increase("link_downs", "Times that the link went down"),
    ),
    topic="hoplens.rnic",
    key=("time", "node", "device", "port"),
)

SWITCH_SAMPLES = Record(
    "switch_samples",
    "One port or queue of a switch in one interval.",
    (
        SAMPLED,
        Field("switch", f.LABEL, "The switch"),
        Field("port", f.LABEL, "Its port"),
        Field("queue", f.LABEL, "The queue or priority; empty for the whole port"),
        optional("node", f.LABEL, "The machine on that port, where the site file says"),
        INTERVAL,
        gauge("queue_bytes", "Queue depth", "bytes"),
        gauge("peak_queue_bytes", "The switch's own high-water mark", "bytes"),
        increase("rx_bytes", "Received", "bytes"),
        increase("tx_bytes", "Sent", "bytes"),
        increase("drops", "Packets dropped"),
        increase("ecn_marked", "Packets given a congestion mark"),
        increase("rx_pause_frames", "PFC frames received"),
        increase("tx_pause_frames", "PFC frames sent"),
    ),
    topic="hoplens.switch",
    key=("time", "switch", "port", "queue"),
)

RECORDS = (RNIC_SAMPLES, SWITCH_SAMPLES)
