"""Microbursts, and the peak rates that one-second means hide."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.flow_fields import PACKETS_TOPIC, REPORTED, TAP

_PORT = Field("port", f.LABEL, "The site's name for the port, else the destination address")

MICROBURSTS = Record(
    "microbursts",
    "A span in which traffic toward a port outran its rate, as one tap saw it.",
    (
        Field("start", f.TIME, "When the modelled queue began to fill"),
        REPORTED,
        TAP,
        _PORT,
        Field("rate_bps", f.FLOAT64, "The port's rate", "bit/s"),
        Field("duration_us", f.FLOAT64, "Until the modelled queue was empty again", "µs"),
        Field("packets", f.UINT64, "Frames toward the port in that span"),
        Field("bytes", f.UINT64, "Their size", "bytes"),
        Field("peak_rate_bps", f.FLOAT64, "Highest rate over 100 µs", "bit/s"),
        Field("peak_queue_bytes", f.UINT64, "The buffer that would have absorbed it", "bytes"),
        Field("senders", f.UINT32, "Distinct source addresses"),
        Field("incast", f.BOOL, "Three or more senders, and none sent over half of the bytes"),
        Field("top_flows", f.TEXTS, "The largest flows, as `source > destination bytes`"),
        Field("retransmits", f.UINT32, "Segments of the burst that were sent again, so likely dropped"),
        Field("requests", f.UINT32, "Requests that had a packet in it; see requests.microburst"),
    ),
    topic=PACKETS_TOPIC,
    key=("start", "tap", "port"),
)

PORT_RATES = Record(
    "port_rates",
    "Traffic toward one port in one second. An unnamed port has a row only if 100 µs brought over 4 KB.",
    (
        Field("start", f.TIME, "First packet of the second"),
        REPORTED,
        TAP,
        _PORT,
        optional("rate_bps", f.FLOAT64, "The port's rate", "bit/s"),
        Field("mean_bps", f.FLOAT64, "Mean rate over the second", "bit/s"),
        Field("peak_bps", f.FLOAT64, "Highest rate over 100 µs", "bit/s"),
    ),
    topic=PACKETS_TOPIC,
    key=("start", "tap", "port"),
)

RECORDS = (MICROBURSTS, PORT_RATES)
