"""The metrics of each engine. Above each table is where its source declares them."""

from collections.abc import Mapping

from hoplens_collectors.engine.formulas import Columns, Dialect, columns, formula
from hoplens_schemas.site.telemetry import Application

# vllm/v1/metrics/loggers.py, and vllm/engine/metrics.py before that. "perc" runs from 0 to 1.
_VLLM_NAMES = {
    "running": "num_requests_running",
    "waiting": "num_requests_waiting + num_requests_swapped",
    "kv_cache_usage": "kv_cache_usage_perc | gpu_cache_usage_perc",
    "prefix_hit_ratio": "prefix_cache_hits_total / prefix_cache_queries_total"
    "| gpu_prefix_cache_hits_total / gpu_prefix_cache_queries_total | gpu_prefix_cache_hit_rate",
    "preemptions": "num_preemptions_total",
    "prompt_tokens": "prompt_tokens_total",
    "output_tokens": "generation_tokens_total",
    "requests": "request_success_total | e2e_request_latency_seconds_count",
    "failures": "request_success_total{finished_reason=error}",
    "queue_ms": "request_queue_time_seconds | time_in_queue_requests",
    "prefill_ms": "request_prefill_time_seconds",
    "decode_ms": "request_decode_time_seconds",
    "compute_ms": "request_inference_time_seconds",
    "ttft_ms": "time_to_first_token_seconds",
    "tpot_ms": "inter_token_latency_seconds | time_per_output_token_seconds",
    "request_ms": "e2e_request_latency_seconds",
    "rdma_completion_ms": "nixl_xfer_time_seconds",
}

# Triton's vllm_backend, src/utils/metrics.py. Triton's own durations end when the request is handed to vLLM.
_TRITON_VLLM = Dialect(
    "triton",
    {
        **columns("vllm:", **_VLLM_NAMES),
        **columns(
            "",
            waiting="vllm:num_requests_waiting + nv_inference_pending_request_count",
            requests="nv_inference_request_success + nv_inference_request_failure",
            failures="nv_inference_request_failure",
        ),
    },
    model_labels=("model",),
    needs=("^nv_inference_", "^vllm:"),
)

_VLLM = Dialect(
    "vllm",
    columns("vllm:", **_VLLM_NAMES),
    ranks=("engine",),
    behind=(_TRITON_VLLM,),
    serves_on_metrics_port=True,
)

# Ray's agent serves the metrics of all replicas on its node.
_RAY = Dialect("vllm", columns("ray_vllm:", **_VLLM_NAMES), ranks=("ReplicaId", "WorkerId", "engine"))

# sglang/srt/observability/metrics_collector.py. Its gauge cache_hit_rate is only the last batch's.
_SGLANG = Dialect(
    "sglang",
    columns(
        "sglang:",
        running="num_running_reqs{priority=}",
        waiting="num_queue_reqs{priority=}",
        kv_cache_usage="token_usage",
        prefix_hit_ratio="cached_tokens_total / prompt_tokens_total | cache_hit_rate",
        preemptions="num_retracted_requests_total",
        prompt_tokens="prompt_tokens_total",
        output_tokens="generation_tokens_total",
        requests="num_requests_total | e2e_request_latency_seconds_count",
        queue_ms="queue_time_seconds",
        ttft_ms="time_to_first_token_seconds",
        tpot_ms="inter_token_latency_seconds | time_per_output_token_seconds",
        request_ms="e2e_request_latency_seconds",
    ),
    ranks=("dp_rank",),
    shards=("tp_rank", "pp_rank", "moe_ep_rank", "pid"),
    serves_on_metrics_port=True,
)

# tensorrt_llm/metrics/collector.py. Its gauge kv_cache_hit_rate counts from the start.
_TRTLLM = Dialect(
    "trtllm",
    columns(
        "trtllm_",
        running="num_requests_running",
        waiting="num_requests_waiting",
        kv_cache_usage="kv_cache_utilization | kv_cache_used_blocks / kv_cache_max_blocks",
        prefix_hit_ratio="kv_cache_reused_blocks_total"
        "/ kv_cache_reused_blocks_total + kv_cache_missed_blocks_total | kv_cache_hit_rate",
        prompt_tokens="prompt_tokens_total",
        output_tokens="generation_tokens_total",
        requests="request_success_total + request_error_total",
        failures="request_error_total",
        queue_ms="request_queue_time_seconds",
        prefill_ms="request_prefill_time_seconds",
        decode_ms="request_decode_time_seconds",
        compute_ms="request_inference_time_seconds",
        ttft_ms="time_to_first_token_seconds",
        tpot_ms="time_per_output_token_seconds",
        request_ms="e2e_request_latency_seconds",
        rdma_completion_ms="kv_transfer_latency_seconds",
    ),
    ranks=("dp_rank",),
    serves_on_metrics_port=True,
)

# Triton's docs/user_guide/metrics.md, with its TensorRT-LLM backend's queue and cache.
_TRITON = Dialect(
    "triton",
    columns(
        "nv_",
        running="trt_llm_request_metrics{request_type=scheduled}",
        waiting="inference_pending_request_count + trt_llm_request_metrics{request_type=waiting}",
        kv_cache_usage="trt_llm_kv_cache_block_metrics{kv_cache_block_type=used}"
        "/ trt_llm_kv_cache_block_metrics{kv_cache_block_type=max}"
        "| trt_llm_kv_cache_block_metrics{kv_cache_block_type=fraction}",
        prompt_tokens="llm_input_token_len_sum",
        output_tokens="llm_output_token_len_sum",
        requests="inference_request_success + inference_request_failure",
        failures="inference_request_failure",
        queue_ms="inference_queue_duration_us / inference_request_success * 0.001",
        compute_ms="inference_compute_infer_duration_us / inference_request_success * 0.001",
        request_ms="inference_request_duration_us / inference_request_success * 0.001",
        ttft_ms="inference_first_response_histogram_ms * 1",
    ),
    model_labels=("model",),
    behind=(_TRITON_VLLM,),
)

# text-generation-inference, docs/source/reference/metrics.md. It names no model.
_TGI = Dialect(
    "tgi",
    columns(
        "tgi_",
        running="batch_current_size",
        waiting="queue_size",
        prompt_tokens="request_input_length_sum",
        output_tokens="request_generated_tokens_sum",
        requests="request_success + request_failure",
        failures="request_failure",
        queue_ms="request_queue_duration",
        compute_ms="request_inference_duration",
        tpot_ms="request_mean_time_per_token_duration",
        request_ms="request_duration",
    ),
    serves_on_metrics_port=True,
)

# NIM's observability page. Other programs may use some of these names, which have no prefix.
_NIM = Dialect(
    "nim",
    columns(
        "",
        **_VLLM_NAMES
        | {
            "requests": f"request_finish_total | {_VLLM_NAMES['requests']}",
            "failures": "request_failure_total",
        },
    ),
    needs=("^num_requests_|^gpu_cache_usage_perc|^time_to_first_token_seconds",),
    behind=(_VLLM, _SGLANG, _TRTLLM),
    serves_on_metrics_port=True,
)

# Dynamo's lib/runtime/src/metrics/prometheus_names.rs. A worker passes on its engine's metrics, if it can.
_DYNAMO_WORKER = Dialect(
    "dynamo",
    columns(
        "dynamo_component_",
        running="inflight_requests{dynamo_endpoint=generate}",
        kv_cache_usage="gpu_cache_usage_percent | kvstats_gpu_cache_usage_percent",
        prefix_hit_ratio="kv_cache_hit_rate | kvstats_gpu_prefix_cache_hit_rate",
        requests="requests_total{dynamo_endpoint=generate}",
        failures="errors_total{dynamo_endpoint=generate}",
        request_ms="request_duration_seconds{dynamo_endpoint=generate}",
    ),
    behind=(_VLLM, _SGLANG, _TRTLLM),
)

# A request is "queued" until its first token, and in flight all along.
_DYNAMO_FRONTEND = Dialect(
    "dynamo",
    columns(
        "dynamo_frontend_",
        running="inflight_requests | active_requests",
        waiting="queued_requests | awaiting_first_token_requests",
        prefix_hit_ratio="cached_tokens_sum / input_sequence_tokens_sum",
        prompt_tokens="input_sequence_tokens_sum",
        output_tokens="output_tokens_total | output_sequence_tokens_sum",
        requests="requests_total",
        failures="requests_total{status=error}",
        ttft_ms="time_to_first_token_seconds",
        tpot_ms="inter_token_latency_seconds",
        request_ms="request_duration_seconds",
    ),
    serves_on_metrics_port=True,
)

_KNOWN = (_TRITON_VLLM, _VLLM, _RAY, _SGLANG, _TRTLLM, _TRITON, _TGI, _NIM, _DYNAMO_FRONTEND, _DYNAMO_WORKER)


def dialects(applications: Mapping[str, Application]) -> list[Dialect]:
    """A known one gives way to a map of the site that counts the same requests."""
    own = [
        Dialect(
            name,
            {column: [formula(column, [m], [], m.scale)] for column, m in application.names.items()},
            (application.model_label,),
        )
        for name, application in applications.items()
    ]
    taken = {name for dialect in own for name in _queues(dialect.columns)}
    return [dialect for dialect in _KNOWN if taken.isdisjoint(_queues(dialect.columns))] + own


def _queues(of: Columns) -> list[str]:
    return [term.metric for name in ("running", "waiting") for one in of.get(name, ()) for term in one.terms]
