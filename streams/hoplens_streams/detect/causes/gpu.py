"""GPUs that fail, are held back or are full."""

from collections.abc import Iterator
from typing import Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES
from hoplens_streams.columns import equals, flags, floats
from hoplens_streams.detect.causes.family import Cause, Family, event, level, state
from hoplens_streams.detect.causes.load import follows_prompts, not_from_demand
from hoplens_streams.detect.incidents.scene import Alarm, Finding, Scene
from hoplens_streams.detect.signals import FULL_BATCH, HOUR, MINUTE
from hoplens_streams.detect.windows.lists import has_label
from hoplens_streams.detect.windows.memory import note_change
from hoplens_streams.detect.windows.rows import Samples, SignalTable
from hoplens_streams.runs import heads, order_by

_SLOWDOWNS = ("hardware_slowdown", "software_thermal", "hardware_thermal", "power_brake")
_WORKS = 0.05
"""The utilization from which a GPU is back, once `_RESET` has passed since its XID."""
_RESET = MINUTE // 2
_GIVEN_UP = 24 * HOUR

_CAUSES = (
    Cause(
        "xid",
        10,
        "Take the node out of service, read its kernel log for the XID, and reset the GPU or the machine.",
    ),
    Cause(
        "gpu_throttling",
        130,
        "Check the node's cooling and power, and move traffic away until its clocks recover.",
    ),
    Cause(
        "gpu_saturation",
        310,
        "Find what else runs on the GPU; if nothing does, add replicas or shed load.",
        load=True,
        doubt=0.2,
    ),
)

_SIGNALS = (
    event("xid", "cluster", "xid", "{note}"),
    event("unclear_xid", "cluster", "unknown", "{note}", power="explains", window_s=300),
    state("gpu_slowdown", "gpu_throttling", "heat or a hardware slowdown holds a GPU's clocks down"),
    # These two are negated, since it is their fall that counts.
    level(
        "capped_clock", "gpu_throttling", "under its power cap, a GPU's clock runs at", "MHz", 200, "confirms"
    ),
    level("power_limit", "gpu_throttling", "a GPU is held at a power cap of", "W", 20, "confirms"),
    # This is the share of time in which any kernel runs. Where one stream often fills it, it says nothing.
    level(
        "gpu_utilization",
        "gpu_saturation",
        "GPU utilization is",
        "ratio",
        0.7,
        "confirms",
        steps=4,
        tails=1.02,
    ),
    level("tensor_active", "gpu_saturation", "tensor activity is", "ratio", 0.15, "explains"),
)


def _xids(rows: SignalTable) -> Iterator[Samples]:
    """Only an XID for which NVIDIA's catalog asks for a reset is a fault. An old code may be dealt with."""
    table, events = rows.table, rows.table.select(["node", "uuid", "xid", "description"]).to_pylist()
    texts = [
        f"GPU {e['uuid']} reported XID {e['xid']}" + f" ({e['description']})" * bool(e["description"])
        for e in events
    ]
    rows.name("text", pa.array(texts, pa.string()))
    new = flags(table, "onset_known")
    grave = new & equals(table, "action", "reset_gpu", "restart_machine")
    unclear = new & equals(table, "action", "investigate")
    for step, text, row in sorted((int(rows.steps[row]), texts[row], row) for row in np.flatnonzero(grave)):
        rows.memory.failed_gpus.setdefault(f"{events[row]['uuid']} {events[row]['node']}", []).append(
            (step, text)
        )
    yield rows.read("xid", grave, grave, subject="uuid", note="text")
    yield rows.read("unclear_xid", unclear, unclear, subject="uuid", note="text")


def _samples(rows: SignalTable) -> Iterator[Samples]:
    table, capped = rows.table, has_label(rows.table, "throttle_reasons", "power_cap")
    yield rows.read(
        "gpu_slowdown", has_label(table, "throttle_reasons", *_SLOWDOWNS) + 0 * floats(table, "throttled")
    )
    yield rows.read("capped_clock", -floats(table, "sm_clock_mhz"), capped)
    yield rows.read("power_limit", -floats(table, "power_limit_watts"))
    yield rows.read("gpu_utilization", floats(table, "utilization"))
    yield rows.read("tensor_active", floats(table, "tensor_active"))
    yield from _not_back(rows)
    _note_kinds(rows)


def _not_back(rows: SignalTable) -> Iterator[Samples]:
    """An XID is repeated with each sample of its node, until its own GPU is seen to work."""
    table, failed, steps = rows.table, rows.memory.failed_gpus, rows.steps
    for key, xids in list(failed.items()):
        uuid, node = key.split(" ", 1)
        if not (here := equals(table, "node", node)).any():
            continue
        busy = np.fmax(floats(table, "utilization"), floats(table, "graphics_active"))
        works = steps[here & equals(table, "uuid", uuid) & (busy >= _WORKS)]
        failed[key] = []
        for since, text in xids:
            # The kernel log may know a GPU only by its PCI address, which no sample's UUID will ever be.
            until = works[works > since + _RESET].min(
                initial=since + _GIVEN_UP * uuid.lower().startswith("gpu")
            )
            rows.name("text", text)
            rows.name("failed", uuid)
            gone = here & (steps > since) & (steps < until)
            away = rows.read("xid", np.ones(len(table)), gone, subject="failed", note="text")
            away["value"] = 1
            yield away
            failed[key] += [(since, text)] * bool(until > steps[here].max())
        del failed[key][1:-1]
        if not failed[key]:
            del failed[key]


def _note_kinds(rows: SignalTable) -> None:
    """Of a node's unlike GPUs, the first in the alphabet stands for all."""
    table = rows.table
    if not len(known := np.flatnonzero(pc.is_valid(table["model"]).to_numpy())):
        return
    nodes = rows.codes("node", known)
    kinds = table["model"].combine_chunks().dictionary_encode()
    ranks = pc.rank(kinds.dictionary).to_numpy()[kinds.indices.drop_null().to_numpy()]
    order = order_by(nodes, steps := rows.steps[known], ranks)
    order = order[heads(nodes[order], steps[order])]
    changes = known[order[heads(nodes[order], ranks[order])]]
    names = (table[name].take(changes).to_pylist() for name in ("node", "model"))
    for step, node, kind in zip(rows.steps[changes].tolist(), *names, strict=True):
        note_change(rows.memory.gpu_kinds, node, step, kind)


def _no_answer_since(alarm: Alarm, scene: Scene) -> bool:
    return scene.node(alarm.node).served <= alarm.seen + _RESET


def is_busier(node: str, scene: Scene) -> bool:
    return bool(scene.on(node, "gpu_utilization", "tensor_active"))


def _is_saturated(alarm: Alarm, scene: Scene) -> bool:
    """Requests that only queue show a GPU that is busy with them, and no slower for it."""
    names = (
        ("prefill", "decode", "whole") if scene.replicas_on(alarm.node) else ("first_content", "whole_answer")
    )
    slower = any(own.firing and not own.mostly(FULL_BATCH) for own in scene.on(alarm.node, *names))
    tensors = (own for own in scene.on(alarm.node, "tensor_active") if own.firing)
    felt = slower or any(not follows_prompts(own, scene) for own in tensors)
    # If what is usual was learned without requests, any at all fill the GPU.
    return felt and scene.step - scene.node(alarm.node).woke >= HOUR and not_from_demand(alarm, scene)


def _is_capped(alarm: Alarm, scene: Scene) -> bool:
    return any(
        own.score for own in scene.on(alarm.node, "capped_clock", "gpu_utilization", "prefill", "decode")
    )


def _refine(finding: Finding, scene: Scene) -> bool:
    if "xid" in finding.causes:
        scene.note_node(finding.node)
    return True


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {GPU_EVENTS: _xids, GPU_SAMPLES: _samples},
    {"gpu_utilization": _is_saturated, "power_limit": _is_capped},
    {"xid": _no_answer_since},
    _refine,
    columns="uuid model xid description onset_known action throttle_reasons throttled sm_clock_mhz "
    "power_limit_watts utilization tensor_active graphics_active",
)
