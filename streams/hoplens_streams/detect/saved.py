"""The detector's knowledge as tables of a checkpoint."""

import json
from functools import cache
from typing import Any, Final

import pyarrow as pa
from pydantic import TypeAdapter

from hoplens_streams.detect.baseline import Baselines
from hoplens_streams.detect.causes import MISPLACED
from hoplens_streams.detect.detector import Knowledge
from hoplens_streams.stage import State

FORMAT: Final = 2


@cache
def _codec() -> TypeAdapter[Knowledge]:
    return TypeAdapter(Knowledge)


def pack(known: Knowledge, baselines: Baselines, judged_ns: int) -> dict[str, pa.Table]:
    text = pa.array([_codec().dump_json(known)], pa.large_binary())
    head = pa.table({"format": [FORMAT], "judged_ns": [judged_ns], "json": text})
    return {"known": head, "baselines": baselines.save()}


def unpack(state: State) -> tuple[Knowledge, Baselines, int]:
    (head,) = state["known"].to_pylist()
    if head["format"] == FORMAT:
        return _codec().validate_json(head["json"]), Baselines.restore(state["baselines"]), head["judged_ns"]
    if head["format"] == 1:
        return *_from_first_format(json.loads(head["json"])), head["judged_ns"]
    raise ValueError(f"detect's state has format {head['format']}; this release reads 1 and {FORMAT}")


def _from_first_format(known: dict[str, Any]) -> tuple[Knowledge, Baselines]:
    """It had baselines among the JSON, no workloads, and a watch on every series."""
    memory = known["memory"]
    baselines = Baselines.from_objects(memory.pop("baselines"))
    watches = memory["watches"].items()
    memory["watches"] = {k: w for k, w in watches if w["score"] or w["events"] or w["name"] == "wait"}
    for watch in memory["watches"].values():
        watch["pending"] = [(*sample, "") for sample in watch["pending"]]
    for incident in known["incidents"]:
        if "numa_bottleneck" in incident["steps"]:
            incident["steps"][MISPLACED] = incident["steps"].pop("numa_bottleneck")
    return _codec().validate_python(known), baselines
