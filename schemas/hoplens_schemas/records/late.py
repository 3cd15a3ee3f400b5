"""Rows that came after their window had closed."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field
from hoplens_schemas.record import Record

LATE_RECORDS = Record(
    "late_records",
    "A row that reached a stage after the watermark had passed it.",
    (
        Field("time", f.TIME, "The row's own time"),
        Field("id", f.HASH, "Hash of the row"),
        Field("stage", f.LABEL, "The stage that it was late for"),
        Field("record", f.LABEL, "What kind of row it is"),
        Field("late_ms", f.FLOAT64, "How far it was behind the watermark", "ms"),
        Field("row", f.TEXT, "The whole row as JSON, times in nanoseconds"),
    ),
    key=("time", "id"),
)

RECORDS = (LATE_RECORDS,)
