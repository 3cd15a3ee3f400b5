"""Faults of the monitoring itself. While one lasts, what it could fake is not blamed on the cluster."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Final

import numpy as np

from hoplens_schemas.records.connections import CAPTURES
from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_schemas.records.host import HOST_SAMPLES
from hoplens_schemas.records.incidents import SILENCES
from hoplens_schemas.records.ports import RNIC_SAMPLES
from hoplens_streams.columns import equals, floats
from hoplens_streams.detect.causes.family import Cause, Family, event
from hoplens_streams.detect.incidents.scene import Alarm, Scene
from hoplens_streams.detect.signals import STEP_NS, STEP_S, Signal
from hoplens_streams.detect.windows.rows import Samples, SignalTable

_LAYERS = {GPU_SAMPLES: "GPU", RNIC_SAMPLES: "RNIC", HOST_SAMPLES: "host", ENGINE_SAMPLES: "engine"}

_CAUSES = (
    Cause("dead_collector", 10, "Check that the collector and its exporter run. The cluster may be fine."),
    Cause(
        "one_way_tap",
        20,
        "Mirror both directions, or give both files of an optical tap. The cluster may be fine.",
    ),
    Cause(
        "lossy_tap", 30, "Check the mirror port's rate and the collector's drops. The cluster may be fine."
    ),
)

_SIGNALS = (
    event("tap_loss", None, "lossy_tap", "tap {subject} lost {now} frames", 10, window_s=30, tolerated=0.001),
    event(
        "one_way",
        None,
        "one_way_tap",
        "tap {subject} sees one direction only, in {now} frames",
        15,
        tolerated=0.25,
    ),
    Signal(
        "samples",
        "told",
        None,
        "dead_collector",
        "no {subject} samples for {now}, usually {usual}",
        "s",
        window_s=0,
    ),
    Signal(
        "frames",
        "told",
        None,
        "dead_collector",
        "tap {subject} is silent for {now}, usually {usual}",
        "s",
        window_s=0,
    ),
    Signal(
        "unwatched",
        "told",
        None,
        "dead_collector",
        "tap {subject} was not watched for {now}",
        "s",
        window_s=75,
    ),
    event("silence", None, "dead_collector", "no collector reports any more", window_s=20),
)


def _captures(rows: SignalTable) -> Iterator[Samples]:
    lost, frames = floats(rows.table, "dropped"), floats(rows.table, "frames")
    place: dict[str, Any] = {"node": "", "subject": "tap", "group": "tap"}
    yield rows.read("tap_loss", lost, size=lost + frames, **place)
    yield rows.read("one_way", floats(rows.table, "one_way_frames"), size=frames, **place)
    # A storage tap may rightly be silent while requests go on, and so may one that sees a single node.
    own = {"edge", "cluster", *(tap for tap in rows.site.taps if rows.site.role_of(tap) != "storage")}
    yield rows.read("frames", frames, equals(rows.table, "tap", *sorted(own)), **place)


def _layer(layer: str, rows: SignalTable) -> Iterator[Samples]:
    rows.name("layer", layer)
    yield rows.read("samples", np.zeros(len(rows.table)), subject="layer")


def _silences(rows: SignalTable) -> Iterator[Samples]:
    yield rows.read("silence", np.ones(len(rows.table)), node="")


def _others_reported(alarm: Alarm, scene: Scene) -> bool:
    """After a time in which nothing reported, each source gets time to come back."""
    interval = round(alarm.signs[-1].usual / STEP_S)
    return alarm.raised - alarm.seen <= interval or scene.step >= alarm.raised + 2 * interval


def _requests_go_on(alarm: Alarm, scene: Scene) -> bool:
    return scene.newest_request_ns >= alarm.start_ns + 4 * STEP_NS


def sees_both_ways(alarm: Alarm, scene: Scene) -> bool:
    return not any(own.firing for own in scene.on("", "one_way", "unwatched"))


def sees_everything(alarm: Alarm, scene: Scene) -> bool:
    return sees_both_ways(alarm, scene) and not any(own.firing for own in scene.on("", "tap_loss"))


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {CAPTURES: _captures, SILENCES: _silences} | {r: partial(_layer, layer) for r, layer in _LAYERS.items()},
    {"samples": _others_reported, "frames": _requests_go_on, "tap_loss": sees_both_ways},
    columns="tap frames dropped one_way_frames",
)
