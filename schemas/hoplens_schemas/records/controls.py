"""What people have said of incidents."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record

INCIDENT_CONTROLS = Record(
    "incident_controls",
    "One `hoplens incident` command. A silence covers what matches every one of its names.",
    (
        Field("time", f.TIME, "When it was given, on the clock of whoever gave it"),
        Field("id", f.HASH, "Tells apart commands of one moment"),
        Field("action", f.LABEL, "ack, silence or accept"),
        optional("incident_id", f.HASH, "The `id` in `incidents`"),
        optional("replica", f.LABEL, "The replica that a silence covers"),
        optional("node", f.LABEL, "The node that it covers"),
        optional("model", f.LABEL, "The model that it covers"),
        optional("service", f.LABEL, "The service that it covers"),
        optional("until", f.TIME, "When a silence ends. A later one with the same names replaces it"),
        Field("who", f.TEXT, "Who gave it"),
        Field("why", f.TEXT, "Their reason"),
    ),
    topic="hoplens.controls",
    key=("time", "id"),
)

RECORDS = (INCIDENT_CONTROLS,)
