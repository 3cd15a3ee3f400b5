"""Fields that the telemetry records share."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional

HOST_TOPIC = "hoplens.host"

SAMPLED = Field("time", f.TIME, "When it was sampled, on the node's clock. An interval ends here")
NODE = Field("node", f.LABEL, "The machine")
INTERVAL = optional(
    "interval_s", f.FLOAT32, "Time since the sample before, which increases and rates refer to", "s"
)


def ratio(name: str, meaning: str) -> Field:
    """A share from 0 to 1."""
    return optional(name, f.FLOAT32, meaning, "ratio")


def increase(name: str, meaning: str, unit: str = "") -> Field:
    """What a counter gained in the interval."""
    return optional(name, f.UINT64, f"{meaning}, in the interval", unit)


def gauge(name: str, meaning: str, unit: str = "") -> Field:
    return optional(name, f.FLOAT32, meaning, unit)
