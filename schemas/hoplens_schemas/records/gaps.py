"""Messages that the workers never got, and time in which a tap was not watched."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record

GAPS = Record(
    "gaps",
    "Why results are missing rows: messages that the workers never got, or a tap that was not watched.",
    (
        Field("time", f.TIME, "When it was noticed, on Kafka's clock"),
        Field(
            "cause",
            f.LABEL,
            "expired: Kafka deleted them unread; missing: no readable copy came from their collector; "
            "unwatched: no collector read the tap",
        ),
        Field("place", f.TEXT, "topic/partition if they expired, else the collector"),
        Field("first", f.UINT64, "Offset or sequence number of the first"),
        Field("messages", f.UINT64, "How many"),
        optional("tap", f.LABEL, "The tap that was not watched"),
        optional("start", f.TIME, "From when it was not"),
        optional("end", f.TIME, "Until when"),
    ),
    key=("time", "place", "first"),
)

RECORDS = (GAPS,)
