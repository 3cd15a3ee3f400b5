"""What the engines' and GPUs' exporters would say of a simulation's attempts."""

from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.support.fleet import rows
from benchmarks.support.fleet.cluster import Replica
from benchmarks.support.fleet.traffic import Request
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.records.gpu import GPU_SAMPLES

_INTERVAL_S = 5
_TENSOR_IN_DECODE, _TENSOR_IN_PREFILL = 0.05, 0.55


def batches(attempts: list[Request], replicas: list[Replica], until_s: float, dcgm: bool) -> list[Batch]:
    """Only DCGM has the GPUs' tensor activity."""
    served: list[list[Request]] = [[] for _ in replicas]
    for own in attempts:
        if own.first_s is not None:
            served[own.replica].append(own)
    edges, parts = np.arange(0, until_s, _INTERVAL_S), []
    for number, replica in enumerate(replicas):
        count = len(edges) - 1
        texts = {"node": rows.node(number), "uuid": "gpu0", "source": "nvml", "engine": "vllm"}
        texts |= {"model": replica.gpu, "mig_instance": "", "instance": ""}
        columns = {name: pa.repeat(text, count) for name, text in texts.items()}
        columns["time"] = pa.array(rows.EPOCH_NS + edges[1:].astype(np.int64) * SECOND)
        for name, own_values in _samples(served[number], replica, edges).items():
            columns[name] = pa.array(own_values, from_pandas=True)
        parts.append(pa.table(columns))
    table = pa.concat_tables(parts).drop_columns([] if dcgm else ["tensor_active"])
    return [
        Batch(
            record, record.from_columns({n: table[n] for n in table.column_names if n in record.arrow.names})
        )
        for record in (ENGINE_SAMPLES, GPU_SAMPLES)
    ]


def _samples(served: list[Request], replica: Replica, edges: Any) -> dict[str, Any]:
    start, begun, first, end, prompt = (
        np.array([getattr(own, name) for own in served], float)
        for name in ("queued_s", "begun_s", "first_s", "end_s", "prompt")
    )

    def passed(times: Any, weights: Any = None) -> Any:
        return np.histogram(times, edges, weights=weights)[0]

    # As in vLLM, a request's times are counted when it has finished.
    finished, busy = np.where(passed(end) > 0, passed(end), np.nan), _covered(begun, end, edges)
    held = (passed(begun, prompt) - passed(end, prompt)).cumsum()
    return {
        "waiting": (passed(start) - passed(begun)).cumsum().astype(float),
        "queue_ms": 1000 * passed(end, begun - start).clip(0) / finished,
        "request_ms": 1000 * passed(end, end - start) / finished,
        "kv_cache_usage": (held / replica.model.cache_tokens).clip(0, 1),
        "utilization": busy,
        "tensor_active": _TENSOR_IN_DECODE * busy + _TENSOR_IN_PREFILL * _covered(begun, first, edges),
    }


def _covered(begins: Any, ends: Any, edges: Any) -> Any:
    """The share of each interval that lies in any of the spans."""
    times = np.concatenate([[0], begins, ends])
    order = np.argsort(times, kind="stable")
    changes = np.repeat([0, 1, -1], [1, len(begins), len(ends)])[order]
    spent = np.append(0, (np.diff(times[order]) * (changes.cumsum() > 0)[:-1]).cumsum())
    return (np.diff(np.interp(edges, times[order], spent)) / _INTERVAL_S).clip(0, 1)
