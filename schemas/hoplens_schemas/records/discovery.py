"""What Kubernetes says: who had which address when, and what happened to pods."""

from hoplens_schemas import fields as f
from hoplens_schemas.clock import SECOND
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record

_TOPIC = "hoplens.discovery"

REPEAT_NS = 120 * SECOND
"""How often the collector reports an endpoint that has not changed."""

_WORKLOAD = optional("workload", f.LABEL, "namespace/name of the pod's Deployment, StatefulSet or the like")
_SERVICE = optional("service", f.LABEL, "namespace/name of the Service; for a pod in none, its workload")
_VERSION = optional("version", f.LABEL, "The pod's revision: the hash of its template")
_MODEL = optional("model", f.LABEL, "The model that the pod's labels or arguments name")

ENDPOINTS = Record(
    "endpoints",
    "One pod, Service or node at one address, as last seen.",
    (
        Field("start", f.TIME, "When the pod started, or the Service or node was made"),
        optional("end", f.TIME, "When it gave up the address"),
        Field("time", f.TIME, "From when this row counts. Watermarks refer to this"),
        optional("expires", f.TIME, "Without a later row, it is not believed after this. NULL from a file"),
        Field("address", f.TEXT, "An IP address"),
        Field("port", f.UINT16, "The port, or 0 for every port that has no row of its own"),
        Field("name", f.TEXT, "namespace/name of the pod or Service, or the node's name"),
        Field("role", f.LABEL, "engine, gateway or other for a pod; else service or node"),
        optional("state", f.LABEL, "A pod's: ready, not_ready or terminating"),
        optional("node", f.LABEL, "The machine. NULL for a Service"),
        optional("namespace", f.LABEL, "The pod's or Service's namespace"),
        _WORKLOAD,
        _SERVICE,
        _VERSION,
        _MODEL,
        optional("gpu_kind", f.LABEL, "The node's GPU product, and the pod's MIG profile if it has one"),
        optional("gpus", f.UINT16, "GPUs or MIG instances that the pod holds, or that the node has"),
    ),
    topic=_TOPIC,
    key=("start", "address", "port", "name"),
    revision="time",
)

POD_EVENTS = Record(
    "pod_events",
    "A change in the life of an engine's or gateway's pod, or of its workload.",
    (
        Field("time", f.TIME, "When it was seen; from a file, when it happened"),
        Field("replica", f.LABEL, "namespace/pod. For a change of the workload, the pod that showed it"),
        Field(
            "event",
            f.LABEL,
            "ready, not_ready, restarted, oom_killed, evicted or failed; in good order, terminating and "
            "ended; of the workload, rollout, scaled_up or scaled_down",
        ),
        Field("role", f.LABEL, "engine or gateway"),
        optional("node", f.LABEL, "The machine. NULL for a pod that has none yet"),
        _WORKLOAD,
        _SERVICE,
        _VERSION,
        optional("previous_version", f.LABEL, "The revision that a rollout replaces"),
        _MODEL,
        Field("detail", f.TEXT, "Such as the container and its exit code, or the number of pods"),
    ),
    topic=_TOPIC,
    key=("time", "replica", "event"),
)

RECORDS = (ENDPOINTS, POD_EVENTS)
