"""Sources that have stopped reporting: a node's samples of one layer, or a tap."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hoplens_streams.detect.alarm import told
from hoplens_streams.detect.signals import HOUR, STEP_NS, STEP_S
from hoplens_streams.detect.windows.memory import Beat
from hoplens_streams.detect.windows.rows import Labels, Samples

_LEAST_BEATS = 3
_MISSED = 4
"""A source is silent after this many of its usual intervals."""
_SEPARATOR = "\n"

Row = dict[str, Any]


def listen(beats: dict[str, Beat], heard: Samples, labels: Labels, step: int) -> list[Row]:
    """Alarms for the sources that fell silent up to this step, and rows that clear those that came back."""
    rows: list[Row] = []
    for signal, subject, node, now, at in _in_order(heard, labels) if len(heard) else ():
        key = _SEPARATOR.join((signal, subject.replace(_SEPARATOR, " "), node))
        beat = beats.get(key)
        if beat is not None and now <= _deadline(beat):
            beat.usual = max(now - beat.step, beat.usual - (beat.beats % 100 == 99), 1)
            beat.step, beat.last_ns, beat.beats = now, at, beat.beats + 1
            continue
        rows += _silence(key, beat) if beat else []
        beats[key] = Beat(now, at)
        rows.append(_row(key, now, at, firing=False))
    for key in [key for key, beat in beats.items() if _deadline(beat) <= step]:
        rows += _silence(key, beats.pop(key))
    return rows


def _in_order(samples: Samples, labels: Labels) -> Iterator[tuple[Any, ...]]:
    samples = samples.take(np.argsort(samples["step"], kind="stable"))
    names = (labels.texts(samples[name]).to_pylist() for name in ("signal", "subject", "node"))
    return zip(*names, samples["step"].tolist(), samples["at"].tolist(), strict=True)


def _deadline(beat: Beat) -> int:
    return beat.step + (_MISSED * beat.usual if beat.beats >= _LEAST_BEATS else HOUR)


def _silence(key: str, beat: Beat) -> list[Row]:
    if beat.beats < _LEAST_BEATS:
        return []
    step = _deadline(beat) + 1
    figures = {"value": (step * STEP_NS - beat.last_ns) / 1e9, "usual": beat.usual * STEP_S}
    return [_row(key, step, beat.last_ns, firing=True) | figures]


def _row(key: str, step: int, at: int, firing: bool) -> Row:
    signal, subject, node = key.split(_SEPARATOR, 2)
    return told(signal, step, at, firing, node=node, subject=subject)
