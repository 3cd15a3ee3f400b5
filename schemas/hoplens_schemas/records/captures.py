"""The files that `analyze` has read, and the packet headers that are kept for incidents."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.flow_fields import TAP

ANALYZED_FILES = Record(
    "analyzed_files",
    "A capture file whose results are stored. A run of `analyze` on telemetry alone has one row too.",
    (
        Field("time", f.TIME, "When it was analyzed"),
        Field("analysis", f.HASH, "The run. Its rows carry this in the `analysis` column of their tables"),
        Field("fingerprint", f.HASH, "Hash of the file's first packets, by which a rerun knows it"),
        optional("tap", f.LABEL, "The tap that it was given as. NULL for telemetry"),
        Field("path", f.TEXT, "Where it was"),
        Field("start", f.TIME, "Its first packet, on its own clock"),
        Field("end", f.TIME, "Its last packet"),
        optional("telemetry", f.HASH, "Hash of the run's telemetry files, which their rows carry instead"),
    ),
    key=("time", "analysis", "fingerprint"),
)

PACKET_SLICES = Record(
    "packet_slices",
    "Part of the packet headers that one tap kept for an incident or request. `hoplens packets` reads them.",
    (
        Field("start", f.TIME, "From when packets were wanted"),
        Field("end", f.TIME, "Until when"),
        Field("time", f.TIME, "When they were cut out. Watermarks refer to this"),
        Field("id", f.HASH, "The incident's or request's"),
        TAP,
        Field("part", f.HASH, "Hash of `headers`"),
        Field("packets", f.UINT32, "Packets in this part"),
        optional("cut_short", f.TEXT, "Why the tap's slice lacks some of what was wanted"),
        Field(
            "headers",
            f.TEXT,
            "In zstd and then base64, for each packet, little-endian: its time (8 bytes), "
            "length on the wire (4), link type (2), bytes kept (1), whether it was sent again (1), "
            "and those bytes",
        ),
    ),
    topic="hoplens.slices",
    key=("start", "id", "tap", "part"),
)

RECORDS = (ANALYZED_FILES, PACKET_SLICES)
