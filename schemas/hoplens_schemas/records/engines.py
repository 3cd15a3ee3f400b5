"""What runs on a machine: inference engines and jobs."""

from hoplens_schemas import fields as f
from hoplens_schemas.clock import SECOND
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.sample_fields import INTERVAL, NODE, SAMPLED, gauge, increase, ratio

ENGINE_SAMPLES = Record(
    "engine_samples",
    "One model in one inference engine in one interval. Times are means over what ended in it.",
    (
        SAMPLED,
        NODE,
        Field("engine", f.LABEL, "vllm, sglang, trtllm, nim, dynamo, tgi, triton, or a name from the site"),
        Field("instance", f.LABEL, "Tells apart a node's engines: the site's name for it, and its rank"),
        Field("model", f.LABEL, "The model; empty if the engine names none"),
        optional("port", f.UINT16, "The port on which it serves requests, where known"),
        optional("replica", f.LABEL, "Its pod, as namespace/name, where known"),
        INTERVAL,
        gauge("running", "Requests being computed"),
        gauge("waiting", "Requests in the queue, those swapped out included"),
        ratio("kv_cache_usage", "Share of the GPU's KV cache in use"),
        ratio("prefix_hit_ratio", "Share of looked-up prompt tokens found in the prefix cache"),
        increase("preemptions", "Requests put back for lack of KV cache"),
        increase("prompt_tokens", "Prompt tokens processed", "tokens"),
        increase("output_tokens", "Tokens generated", "tokens"),
        increase("requests", "Requests finished"),
        increase("failures", "Requests that failed"),
        gauge("queue_ms", "Time in the queue", "ms"),
        gauge("prefill_ms", "Time in prefill", "ms"),
        gauge("decode_ms", "Time in decode", "ms"),
        gauge("compute_ms", "Time in the model, prefill and decode together", "ms"),
        gauge("ttft_ms", "The engine's own time to first token", "ms"),
        gauge("tpot_ms", "Time between output tokens", "ms"),
        gauge("request_ms", "Time of a whole request", "ms"),
        gauge("rdma_completion_ms", "The application's own time for an RDMA transfer", "ms"),
    ),
    topic="hoplens.engine",
    key=("time", "node", "engine", "instance", "model"),
)

JOB_REPEAT_NS = 60 * SECOND
"""How often a collector reports a job that goes on running."""

JOBS = Record(
    "jobs",
    "A Slurm job or Kubernetes pod on one node, as last seen.",
    (
        Field("start", f.TIME, "When it started"),
        optional("end", f.TIME, "When it ended, or was first found gone"),
        Field("last_seen", f.TIME, "The latest time at which it is known to have run"),
        Field("time", f.TIME, "From when this row counts. Watermarks refer to this"),
        NODE,
        Field("scheduler", f.LABEL, "slurm or kubernetes"),
        Field("id", f.TEXT, "The job's id, or the pod's namespace/name"),
        optional("uid", f.TEXT, "The raw id of an array task or other job, or the pod's UID"),
        optional("name", f.TEXT, "The job's name, or what owns the pod"),
        optional("user", f.LABEL, "Who submitted the job"),
        optional("group", f.LABEL, "Slurm partition or Kubernetes namespace"),
        Field("state", f.LABEL, "The scheduler's word in lower case; `ended` if it only left the list"),
        optional("gpus", f.UINT16, "GPUs that it holds on this node. NULL where Slurm names none"),
    ),
    topic="hoplens.jobs",
    key=("start", "node", "id"),
    revision="time",
)

RECORDS = (ENGINE_SAMPLES, JOBS)
