"""What the steps of detection pass to each other. None of it is stored.

A window covers one step of 5 seconds, and its `time` is that step's last nanosecond. Windows from several
partitions merge into the one that a single partition would have made.
"""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.incidents import REQUEST_TIMINGS

_STEP = Field("time", f.TIME, "The last nanosecond of its step")
_GROUP = Field("group", f.LABEL, "What is judged together: a service, peers, a node, a store or a tap")
_NODE = Field("node", f.LABEL, "The node, or empty")
_SERIES = (
    Field("signal", f.LABEL, "What is measured"),
    _GROUP,
    _NODE,
    Field("subject", f.LABEL, "The replica, service, model, tenant or device; empty for the whole node"),
)
_SAMPLE = (
    Field("at", f.TIME, "When the sample began"),
    Field("value", f.FLOAT64, "In the signal's unit"),
    Field("note", f.TEXT, "A detail for the evidence, such as a client"),
)
_REPLICA = (
    _GROUP,
    _NODE,
    Field("replica", f.LABEL, "The replica"),
    Field("model", f.LABEL, "Its model, or empty"),
    Field("version", f.LABEL, "Its revision, or empty"),
    Field("gpu", f.LABEL, "Its kind of GPU, or empty"),
)
_NOT_JUDGED = ("ending", "grpc_status", "ttft_ms", "duration_ms", "inter_chunk_max_ms")

SIGNAL_WINDOWS = Record(
    "signal_windows",
    "One series in one step: its highest value, its sum, or a few of its samples.",
    (_STEP, *_SERIES, *_SAMPLE, Field("size", f.FLOAT64, "An operation's bytes, or what a sum is out of")),
)

REQUEST_WINDOWS = Record(
    "request_windows",
    "The requests with the lowest hashes of one service, node and replica in one step.",
    (
        *(field for field in REQUEST_TIMINGS.fields if field.name not in _NOT_JUDGED),
        Field("requests", f.UINT32, "All requests of the window, on one of its rows; 0 on the others"),
        Field("prompt_bytes", f.UINT64, "Their request bytes, on the same row", "bytes"),
    ),
)

REPLICA_WINDOWS = Record(
    "replica_windows",
    "What one replica's attempts did in one step.",
    (
        _STEP,
        *_REPLICA,
        Field("service", f.LABEL, "Its service"),
        Field("called", f.LABEL, "The same, or its port if the service is just this replica"),
        Field("at", f.TIME, "The start of the step's first attempt that went wrong, else of its first"),
        Field("last_wrong", f.TIME, "The start of its last attempt that went wrong, else 0"),
        Field("arrivals", f.UINT32, "Attempts that were first reported"),
        Field("prompt_bytes", f.UINT64, "Their request bytes", "bytes"),
        Field("answered", f.UINT32, "Attempts that first showed output"),
        Field("ended", f.UINT32, "Attempts that ended with a known outcome"),
        Field("failed", f.UINT32, "Of those, server errors and answers that were cut off"),
        Field("refused", f.UINT32, "Attempts that got no connection"),
        Field("unanswered", f.UINT32, "Attempts that were given up while the replica gave nobody output"),
        Field("inferred", f.UINT32, "Attempts whose outcome was inferred"),
        Field("waiting", f.UINT32, "Open attempts without recent output, if hardly any other has output"),
        Field("waiting_bytes", f.UINT64, "The prompts that it has had to compute since then", "bytes"),
        Field("silent_ms", f.UINT32, "How long they have all been without output", "ms"),
        Field("streams", f.UINT32, "Streams that ended"),
        Field("stream_ms", f.UINT64, "Their waits less their time in the queue, summed", "ms"),
        Field("whole_ms", f.UINT64, "The same for whole answers", "ms"),
    ),
)

WORK_WINDOWS = Record(
    "work_windows",
    "The attempts with the lowest hashes of one replica in one step, with others' work taken out.",
    (
        _STEP,
        *_REPLICA,
        Field("at", f.TIME, "Its start"),
        optional("prompt_bytes", f.FLOAT64, "Its request, and those that got first content with it", "bytes"),
        optional("queue_ms", f.FLOAT32, "Its wait behind earlier prompts, in a row of its own", "ms"),
        optional("prefill_ms", f.FLOAT32, "A stream's wait since the first token before its own", "ms"),
        optional("admitted_ms", f.FLOAT32, "The part of that after another answer had ended", "ms"),
        optional("prefill_shared", f.BOOL, "Other prompts waited at the same time"),
        optional("decode_ms", f.FLOAT32, "The gap between chunks, less the time of others' prefill", "ms"),
        optional("decode_load", f.FLOAT32, "Sequences that were decoded meanwhile, a long one counting more"),
        optional("decode_shared", f.BOOL, "Other prompts waited during most of its answer"),
        optional("whole_ms", f.FLOAT32, "The wait for an answer that was no stream, less its queue", "ms"),
        optional("whole_bytes", f.FLOAT64, "That answer and a small part of its prompt", "bytes"),
    ),
)

OBJECTIVE_WINDOWS = Record(
    "objective_windows",
    "The requests of one objective in one step whose latency falls in one bin.",
    (
        _STEP,
        Field("owner", f.LABEL, "service, model or tenant"),
        Field("name", f.LABEL, "Its name"),
        Field("objective", f.LABEL, "ttft_ms, chunk_gap_ms or error_ratio"),
        Field("bin", f.INT64, "The latency's bin on a logarithmic scale"),
        Field("requests", f.UINT64, "Those that could be judged"),
        Field("missed", f.UINT64, "Those that missed it"),
        Field("unknown", f.UINT64, "Those that could not be judged"),
    ),
)

ALARMS = Record(
    "alarms",
    "A sample of a series that is suspect or has just ceased to be, or a fact about a node.",
    (
        _STEP,
        *_SERIES,
        *_SAMPLE,
        Field("usual", f.FLOAT64, "What was expected"),
        Field("abnormal", f.BOOL, "Whether the sample speaks for a fault"),
        Field("score", f.UINT16, "The series' evidence after this step, in thousandths of the threshold"),
        Field("firing", f.BOOL, "Whether the score has reached the threshold and not fallen back"),
        Field("start", f.TIME, "The first abnormal sample since the score was 0"),
        Field("total", f.FLOAT64, "Abnormal samples, failures or events since then"),
        Field("trials", f.FLOAT64, "Out of how many"),
    ),
)

JUDGED_REQUESTS = Record(
    "judged_requests",
    "A request of `request_windows` beside what was expected, for an incident's figures.",
    (
        _STEP,
        *(
            field
            for field in REQUEST_TIMINGS.fields
            if field.name in ("start", "client_id", "service", "node", "replica", "model", "tenant", "failed")
        ),
        Field("stream", f.BOOL, "Whether it was a stream"),
        optional("wait_ms", f.FLOAT32, "Its wait, if it did not fail", "ms"),
        optional("usual_ms", f.FLOAT32, "The usual wait for its size", "ms"),
        Field("slow_hops", f.UINT8, "A bit for each hop at which it was slow, in the order of the hops"),
        Field("weight", f.FLOAT32, "The requests that it stands for"),
        Field("wait_inferred", f.BOOL, "Its wait was inferred"),
        Field("outcome_inferred", f.BOOL, "Its outcome was inferred"),
    ),
)

ACCEPTANCES = Record("acceptances", "A series whose present level is the new normal.", (_STEP, *_SERIES))

MOVED_BASELINES = Record(
    "moved_baselines",
    "A baseline or budget from a checkpoint of one partition, on the way to its own partition.",
    (_STEP, _GROUP, Field("kind", f.LABEL, "baseline or budget"), Field("json", f.TEXT, "Its state")),
)

MOVED_INCIDENTS = Record(
    "moved_incidents",
    "The open incidents of such a checkpoint, with their evidence and nodes.",
    (_STEP, Field("json", f.TEXT, "Their state")),
)

RECORDS = (
    SIGNAL_WINDOWS,
    REQUEST_WINDOWS,
    REPLICA_WINDOWS,
    WORK_WINDOWS,
    OBJECTIVE_WINDOWS,
    ALARMS,
    JUDGED_REQUESTS,
    ACCEPTANCES,
    MOVED_BASELINES,
    MOVED_INCIDENTS,
)
