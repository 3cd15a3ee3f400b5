"""The columns of `requests` that come from its node's telemetry."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import optional

FIELDS = (
    optional("gpu_utilization", f.FLOAT32, "Share of time in which the node's GPUs ran a kernel", "ratio"),
    optional("tensor_active", f.FLOAT32, "Share of cycles with a tensor pipe active", "ratio"),
)
