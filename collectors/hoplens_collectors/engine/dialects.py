"""Which metrics give each column of `engine_samples`, for vLLM, Triton and the site's own applications."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hoplens_schemas.site.telemetry import ENGINE_LEVELS, ENGINE_MEANS, Application, Metric


@dataclass(frozen=True)
class Formula:
    """The sum of some metrics, perhaps over another. Counters stand for their increase."""

    terms: Sequence[Metric]
    over: Metric | None = None
    scale: float = 1.0
    counts: bool = True


@dataclass(frozen=True)
class Dialect:
    engine: str
    model_label: str
    columns: Mapping[str, Sequence[Formula]]
    """The first formula whose metrics are there is used, so current names come before old ones."""
    rank_label: str = ""
    serves_on_metrics_port: bool = False


def _metric(name: str, **labels: str) -> Metric:
    return Metric(metric=name, labels=labels)


def _level(*terms: Metric) -> Formula:
    return Formula(terms, counts=False)


def _mean(histogram: Metric, scale: float) -> Formula:
    total, count = (_metric(histogram.metric + end, **histogram.labels) for end in ("_sum", "_count"))
    return Formula([total], count, scale)


def _vllm(prefix: str) -> Dialect:
    def metric(name: str, **labels: str) -> Metric:
        return _metric(prefix + name, **labels)

    def seconds(*names: str) -> list[Formula]:
        return [_mean(metric(name), 1000) for name in names]

    hits = [
        Formula([metric(f"{old}prefix_cache_hits_total")], metric(f"{old}prefix_cache_queries_total"))
        for old in ("", "gpu_")
    ]
    columns = {
        "running": [_level(metric("num_requests_running"))],
        "waiting": [_level(metric("num_requests_waiting"), metric("num_requests_swapped"))],
        # Despite their names, these run from 0 to 1.
        "kv_cache_usage": [_level(metric("kv_cache_usage_perc")), _level(metric("gpu_cache_usage_perc"))],
        "prefix_hit_ratio": [*hits, _level(metric("gpu_prefix_cache_hit_rate"))],
        "preemptions": [Formula([metric("num_preemptions_total")])],
        "prompt_tokens": [Formula([metric("prompt_tokens_total")])],
        "output_tokens": [Formula([metric("generation_tokens_total")])],
        "requests": [
            Formula([metric(n)]) for n in ("request_success_total", "e2e_request_latency_seconds_count")
        ],
        "failures": [Formula([metric("request_success_total", finished_reason="error")])],
        "queue_ms": seconds("request_queue_time_seconds", "time_in_queue_requests"),
        "prefill_ms": seconds("request_prefill_time_seconds"),
        "decode_ms": seconds("request_decode_time_seconds"),
        "compute_ms": seconds("request_inference_time_seconds"),
        "ttft_ms": seconds("time_to_first_token_seconds"),
        "tpot_ms": seconds("inter_token_latency_seconds", "time_per_output_token_seconds"),
        "request_ms": seconds("e2e_request_latency_seconds"),
        "rdma_completion_ms": seconds("nixl_xfer_time_seconds"),
    }
    return Dialect("vllm", "model_name", columns, rank_label="engine", serves_on_metrics_port=True)


def _triton() -> Dialect:
    succeeded = _metric("nv_inference_request_success")
    failed = _metric("nv_inference_request_failure")

    def per_request(name: str) -> list[Formula]:
        return [Formula([_metric(f"nv_inference_{name}_duration_us")], succeeded, 0.001)]

    def requests(kind: str) -> Metric:
        return _metric("nv_trt_llm_request_metrics", request_type=kind)

    def blocks(kind: str) -> Metric:
        return _metric("nv_trt_llm_kv_cache_block_metrics", kv_cache_block_type=kind)

    columns = {
        "running": [_level(requests("scheduled"))],
        "waiting": [_level(_metric("nv_inference_pending_request_count"), requests("waiting"))],
        "kv_cache_usage": [
            Formula([blocks("used")], blocks("max"), counts=False),
            _level(blocks("fraction")),
        ],
        "prompt_tokens": [Formula([_metric("nv_llm_input_token_len_sum")])],
        "output_tokens": [Formula([_metric("nv_llm_output_token_len_sum")])],
        "requests": [Formula([succeeded, failed])],
        "failures": [Formula([failed])],
        "queue_ms": per_request("queue"),
        "compute_ms": per_request("compute_infer"),
        "request_ms": per_request("request"),
        "ttft_ms": [_mean(_metric("nv_inference_first_response_histogram_ms"), 1)],
    }
    return Dialect("triton", "model", columns)


def dialects(applications: Mapping[str, Application]) -> list[Dialect]:
    # Some pipelines, such as OpenTelemetry's, replace the colon in vLLM's names.
    known = [_vllm("vllm:"), _vllm("vllm_"), _triton()]
    for name, application in applications.items():
        columns = {
            column: [
                _mean(metric, metric.scale or 1000)
                if column in ENGINE_MEANS
                else Formula([metric], scale=metric.scale or 1, counts=column not in ENGINE_LEVELS)
            ]
            for column, metric in application.names.items()
        }
        known.append(Dialect(name, application.model_label, columns))
    return known
