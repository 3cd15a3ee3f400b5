"""Incidents, the baselines that they are judged against, and how fast objectives are being used up."""

from typing import Final

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.requests import REQUESTS

HOPS: Final = ("client_network", "switch", "gateway", "storage", "cluster")
STATES: Final = ("opened", "updated", "resolved")
SCOPES: Final = ("cluster", "monitoring", "objective")
CAUSES: Final = (
    "client_network",
    "switch_delay",
    "switch_loss",
    "microburst",
    "incast",
    "gateway",
    "slow_storage",
    "kv_thrash",
    "engine_queueing",
    "gpu_saturation",
    "gpu_throttling",
    "xid",
    "replica_down",
    "hung_replica",
    "slow_replica",
    "errors",
    "overload",
    "cache_misses",
    "bad_deploy",
    "rnic_congestion",
    "pfc_storm",
    "link_errors",
    "link_down",
    "rdma_security",
    "pcie_bottleneck",
    "numa_bottleneck",
    "cpu_starvation",
    "job_started",
    "noisy_tenant",
    "dead_collector",
    "lossy_tap",
    "one_way_tap",
    "budget_burn",
    "objective_at_risk",
    "unknown",
)

INCIDENTS = Record(
    "incidents",
    "One fault, however many nodes feel it. Each change of it is a row that replaces the last.",
    (
        Field("id", f.HASH, "The same in every revision, and on every replay"),
        Field("start", f.TIME, "The first sign of it. It never moves"),
        optional("end", f.TIME, "The last sign of it. NULL while it is open"),
        Field("opened", f.TIME, "When there was enough evidence to open it"),
        Field("time", f.TIME, "When this revision was made. Watermarks refer to this"),
        Field("revision", f.UINT64, "Counts from 1. Of two rows of one incident, the higher counts"),
        Field("state", f.LABEL, "opened, updated or resolved"),
        optional("resolution", f.LABEL, "recovered; accepted (as the new normal); no_data; input_ended"),
        Field(
            "scope",
            f.LABEL,
            "cluster; monitoring (a collector or tap is at fault); objective (a budget burns, or soon will)",
        ),
        optional(
            "hop", f.LABEL, "client_network, switch, gateway, storage or cluster. Only in scope cluster"
        ),
        Field("cause", f.LABEL, "The likeliest cause; unknown where the evidence is thin"),
        Field("causes", f.LABELS, "Every cause with evidence, the likeliest first"),
        Field("confidence", f.FLOAT32, "Weight of the evidence for the cause; not a probability", "ratio"),
        optional("service", f.LABEL, "The service that suffers most, if requests suffer"),
        optional("node", f.LABEL, "The node, if just one feels it"),
        Field("nodes", f.LABELS, "All nodes that feel it"),
        Field("fleet_nodes", f.UINT32, "Nodes known to serve that service; without one, all known nodes"),
        Field("summary", f.TEXT, "One sentence"),
        Field("evidence", f.TEXTS, "What was observed, against its baseline"),
        Field("affected_requests", f.UINT64, "Requests that were slow or failed at that hop"),
        Field("affected_clients", f.UINT32, "Their clients, counted up to 1,000"),
        Field("clients", f.TEXTS, "Up to ten of those, the worst hit first"),
        Field("next_step", f.TEXT, "What to check or do"),
        optional(
            "observed_wait_ms",
            f.FLOAT32,
            "Median wait of the streams (else whole answers) on its replicas or nodes, from start to end",
            "ms",
        ),
        optional("baseline_wait_ms", f.FLOAT32, "What those requests would usually have waited", "ms"),
        Field("replicas", f.LABELS, "The replicas that are at fault. Never a gateway"),
        optional("model", f.LABEL, "The model that suffers, if just one does"),
        optional("tenant", f.LABEL, "The tenant that suffers, if just one does"),
        Field("peers", f.LABELS, "The other replicas that do the same work and answer requests"),
        optional("peers_load", f.FLOAT32, "How busy the peers would be with `replicas` taken out", "ratio"),
        optional("acknowledged_by", f.TEXT, "Who said that they are on it"),
        optional("silenced_until", f.TIME, "Until then it is to page nobody, and is not mitigated"),
        Field("estimated", f.LABELS, "The columns that rest mostly on inferred values, as under TLS"),
    ),
    key=("start", "id"),
    revision="revision",
)

BASELINES = Record(
    "baselines",
    "What is usual for one signal in one place. It is written as it changes, at most every 15 minutes.",
    (
        Field("time", f.TIME, "When it was written"),
        Field("signal", f.LABEL, "What is measured"),
        Field("node", f.LABEL, "The node; empty for all nodes together"),
        Field(
            "subject", f.LABEL, "The service, replica, peers, storage server or device; empty for the node"
        ),
        Field(
            "workload",
            f.LABEL,
            "U1 to A4 or a type of the site; the kind stream, unary or unknown; a version; or empty",
        ),
        optional("hop", f.LABEL, "The hop that it speaks for"),
        Field("unit", f.LABEL, "The unit of the next three"),
        Field("median", f.FLOAT64, "The median"),
        Field("tail", f.FLOAT64, "The 95th percentile"),
        Field("jitter", f.FLOAT64, "The median distance from the median"),
        Field("ms_per_kb", f.FLOAT64, "How much longer a request or operation takes for each 1,000 bytes"),
        Field("samples", f.UINT32, "The samples behind it"),
        Field("hours_known", f.UINT8, "Hours of the day for which it has a usual level"),
    ),
    key=("time", "signal", "node", "subject", "workload"),
)

BURN_RATES = Record(
    "burn_rates",
    "One objective of a service, model or tenant in a minute. At a rate of 1 the budget just lasts.",
    (
        Field("time", f.TIME, "End of the minute"),
        Field("service", f.LABEL, "The service; empty for the objective of a model or tenant"),
        Field("objective", f.LABEL, "ttft_ms, chunk_gap_ms or error_ratio"),
        Field("requests", f.UINT64, "The minute's requests that could be judged"),
        Field("missed", f.UINT64, "Those that missed it"),
        optional("burn_5m", f.FLOAT32, "The share that missed it in 5 minutes, over the share that may"),
        optional("burn_1h", f.FLOAT32, "The same over an hour. Both are NULL if none could be judged"),
        optional("breaks_in_s", f.FLOAT32, "When the trend will reach the limit, if it is steady", "s"),
        Field("model", f.LABEL, "The model, if the objective is a model's; else empty"),
        Field("tenant", f.LABEL, "The tenant, if the objective is a tenant's; else empty"),
        Field("unknown", f.UINT64, "The minute's requests that the wire did not let be judged"),
        optional("allowed", f.FLOAT32, "The share that may miss it", "ratio"),
        optional("limit_ms", f.FLOAT32, "The limit of a latency", "ms"),
        optional(
            "budget_left",
            f.FLOAT32,
            "The share of the budget of `detect.budget_days` that remains. Below 0 it is overspent",
        ),
        optional("unwatched_s", f.FLOAT32, "Time in the last hour in which a tap was not watched", "s"),
        optional(
            "verdict",
            f.LABEL,
            "Over the last hour: met; missed; or unknown, if what was not seen could have broken it",
        ),
    ),
    key=("time", "service", "objective", "model", "tenant"),
)

_TIMED = {"id", "start", "time", "client_id", "service", "node", "kind", "ending", "status", "grpc_status"}
_TIMED |= {"outcome", "failed", "replica", "model", "tenant"}
_SIZES = {"request_bytes", "response_bytes", "storage_bytes", "retransmits", "microburst"}
_SPANS = (*HOPS, "wait", "ttft", "duration", "inter_chunk_mean", "inter_chunk_max")

REQUEST_TIMINGS = Record(
    "request_timings",
    "The part of a request that is judged against baselines.",
    (
        *(x for x in REQUESTS.fields if x.name in _TIMED | _SIZES or x.name.removesuffix("_ms") in _SPANS),
        optional("workload", f.LABEL, "The workload of its session, as far as that was known at the time"),
        Field("estimated", f.LABELS, "The columns whose values were inferred"),
    ),
)

SILENCES = Record(
    "silences",
    "The workers' word that the last live collector has stopped reporting.",
    (Field("time", f.TIME, "How far the collectors had come"),),
)

RECORDS = (INCIDENTS, BASELINES, BURN_RATES, REQUEST_TIMINGS, SILENCES)
