"""Storage operations seen on the wire."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.flow_fields import ADDRESSES, NODE, PACKETS_TOPIC, REPORTED, ROLE, TAP

_OPERATION = (
    Field("start", f.TIME, "First byte of the request"),
    Field("end", f.TIME, "Last byte of the response, or of the request if there was none"),
    REPORTED,
    TAP,
    *ADDRESSES,
    Field("protocol", f.LABEL, "nvme-tcp, nfs, http, redis or rdma; tls or tcp for plain timing"),
    Field("operation", f.LABEL, "read, write or other, from the node's side"),
    Field("bytes", f.UINT64, "Data moved; for plain timing, the larger direction", "bytes"),
    optional("latency_ms", f.FLOAT32, "start to end; NULL if it was not seen to finish", "ms"),
    Field("outstanding", f.UINT32, "Operations open on its connection when it began, itself included"),
    optional("failed", f.BOOL, "Whether the server reported an error; NULL where that cannot be read"),
    Field("inferred", f.BOOL, "Its bounds or its operation come from sizes and turns, not from ids"),
)
_SEQ = Field("seq", f.UINT32, "TCP sequence number of its first byte, or its RDMA packet sequence number")
_STORE = Field("store", f.LABEL, "The site's name for the storage server, else its endpoint")

STORAGE_EXCHANGES = Record(
    "storage_exchanges",
    "One storage operation as one tap saw it.",
    (*_OPERATION, ROLE, _SEQ),
    topic=PACKETS_TOPIC,
)

NODE_STORAGE_EXCHANGES = Record(
    "node_storage_exchanges",
    "The same, with the node that asked for it.",
    (*STORAGE_EXCHANGES.fields, NODE, _STORE),
)

STORAGE_OPS = Record(
    "storage_ops",
    "One storage operation, timed at the tap nearest to the node.",
    (
        Field("id", f.HASH, "The same on every replay"),
        NODE,
        _STORE,
        *_OPERATION,
        Field("kv_cache", f.BOOL, "The site says that this storage holds KV cache"),
        optional("far_tap", f.LABEL, "The storage tap, if it saw the operation as well"),
        optional("server_ms", f.FLOAT32, "The latency at that tap: the storage server's own part", "ms"),
        optional("clock_offset_ms", f.FLOAT32, "How far that tap's clock is ahead of this one's", "ms"),
    ),
    key=("start", "id"),
)

RECORDS = (STORAGE_EXCHANGES, NODE_STORAGE_EXCHANGES, STORAGE_OPS)
