"""What `hoplens probe` measured, and what it found."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record

_TOPIC = "hoplens.probes"
_TIME = Field("time", f.TIME, "When its round of probes ended")
_KIND = Field("kind", f.LABEL, "replica, network or host")

PROBES = Record(
    "probes",
    "One path in one round of active probes.",
    (
        _TIME,
        _KIND,
        Field("node", f.LABEL, "The machine that probed"),
        Field("test", f.LABEL, "token; round_trip; to_gpu, from_gpu, gpu_to_gpu or rdma_loopback"),
        Field("source", f.LABEL, "Inside a host, the NUMA node or GPU that it began at; else empty"),
        Field("target", f.LABEL, "The replica, node, GPU or RDMA port"),
        Field("verdict", f.LABEL, "ok; slow or lossy; failed; silent, if a node never answered; or skipped"),
        Field("detail", f.TEXT, "Why, if it is not ok"),
        optional("sent", f.UINT32, "Probes to a node"),
        optional("lost", f.UINT32, "Those without an answer"),
        optional("connect_ms", f.FLOAT32, "Time to connect to a replica", "ms"),
        optional(
            "latency_ms", f.FLOAT32, "To one token; between nodes, the median round trip on the wire", "ms"
        ),
        optional("own_delay_ms", f.FLOAT32, "What the probing host added to that round trip", "ms"),
        optional("target_delay_ms", f.FLOAT32, "What the answering host added", "ms"),
        optional("bytes_per_s", f.FLOAT64, "Bandwidth", "bytes/s"),
        optional("rated_bytes_per_s", f.FLOAT64, "The link's rated bandwidth", "bytes/s"),
    ),
    topic=_TOPIC,
    key=("time", "node", "test", "source", "target"),
)

PROBE_FINDINGS = Record(
    "probe_findings",
    "A fault that one machine's probes showed. It is evidence for incidents on that replica or node.",
    (
        _TIME,
        _KIND,
        Field("subject", f.LABEL, "The replica for the kind replica, else the node"),
        Field("text", f.TEXT, "What was measured, against its twins"),
    ),
    topic=_TOPIC,
    key=("time", "subject", "text"),
)

RECORDS = (PROBES, PROBE_FINDINGS)
