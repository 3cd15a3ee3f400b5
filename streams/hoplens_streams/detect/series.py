"""Each series' state in the test: sums a block's evidence by step, scores it, and reports what is suspect."""

from typing import Final

import numpy as np

from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.windows import ALARMS
from hoplens_streams.detect import alarm
from hoplens_streams.detect.alarm import ALTERNATIVES, FIRES, SUSPECT
from hoplens_streams.detect.causes import of_mode
from hoplens_streams.detect.expect.block import Block, by_rank
from hoplens_streams.detect.expect.history import YARDSTICK
from hoplens_streams.detect.signals import MINUTE, STEP_S, Floats, Ints, Mask
from hoplens_streams.detect.slots import Columns, Slots
from hoplens_streams.runs import heads, latest

COLUMNS: Final[Columns] = {
    "group": (np.uint64, ()),
    "scores": (np.int64, (ALTERNATIVES,)),
    # `start`, `total` and `trials` are of the run: the steps since the score was last 0.
    **dict.fromkeys(("seen", "start", "total", "trials"), (np.int64, ())),
    "firing": (np.bool_, ()),
    # Whether it speaks for all peers together, and whether it is a replica's own work.
    **dict.fromkeys(("common", "work"), (np.bool_, ())),
    # As they were when the block began.
    "suspect_since": (np.int64, ()),
    "was_firing": (np.bool_, ()),
}

_USUAL_AFTER_NS = 30 * 60 * SECOND
"""What cannot open an incident may stay high with load, and is learned after this long."""
_MOST_GAIN = by_rank(lambda s: -(-FIRES // s.steps))
_MOST_LOSS = np.minimum(3 * _MOST_GAIN, FIRES // 2)
_COUNTED, _OPENS = by_rank(lambda s: s.mode in ("share", "event")), by_rank(lambda s: s.power == "opens")
_QUICK = by_rank(lambda s: s.mode == "latency" and s.steps <= 2)
_WINDOW = by_rank(lambda s: s.window_s // STEP_S if s.mode == "event" else np.inf)
_COMMON = by_rank(lambda s: s.place == "group" and s.mode in ("latency", "savings"))
_WORK = by_rank(lambda s: s.mode == "work")
_OF_REQUESTS = by_rank(lambda s: s.mode == "latency" and s.place == "node" and s.floor_ms is None)


def begin(state: Slots, slots: Ints) -> tuple[Mask, Mask]:
    """Note how the series stand as a block begins, and return those that make each kind of `Trouble`."""
    score = alarm.best(state["scores"].take(slots, axis=0))
    state["suspect_since"][slots] = state["start"][slots] * (score >= SUSPECT)
    state["was_firing"][slots] = state["firing"][slots]
    return (score >= SUSPECT) & state["common"][slots], (score >= SUSPECT // 4) & state["work"][slots]


def clear(state: Slots, slots: Ints) -> None:
    state.clear(slots, "scores", "firing", "suspect_since", "was_firing")


class Steps:
    """A block's samples, gathered by series and step."""

    def __init__(self, block: Block, state: Slots) -> None:
        self._block, self._state = block, state
        first = heads(block.series, block["step"])
        self._firsts, self._of = np.flatnonzero(first), first.cumsum() - 1
        self._slots, self._steps = block.series[self._firsts], block["step"][self._firsts]
        self._signal, self._first = block["signal"][self._firsts], heads(self._slots)
        before = np.where(self._first, state["seen"][self._slots], np.roll(self._steps, 1))
        self._gaps = np.where(before > 0, self._steps - before, 1)

    def gaps(self) -> Ints:
        """For each sample, the steps since its series' step before."""
        gaps: Ints = self._gaps[self._of]
        return gaps

    def test(self, thresholds: Floats, no_data_minutes: float) -> Batch | None:
        block, state, slots, signal = self._block, self._state, self._slots, self._signal
        waits = signal == block.labels.ranks[YARDSTICK]
        whole = (block.evidence * (FIRES / thresholds[:, None])).clip(-1e9, 1e9).round().astype(np.int64)
        gain, loss = (own[signal, None] * ~waits[:, None] for own in (_MOST_GAIN, _MOST_LOSS))
        sums = whole.cumsum(axis=0)
        before_each, ends = sums - whole, sums.take(np.append(self._firsts[1:], len(whole)) - 1, axis=0)
        evidence = np.minimum(np.maximum(ends - before_each.take(self._firsts, axis=0), -loss), gain)
        least = np.minimum(
            (ends - np.minimum.reduceat(before_each, self._firsts)).clip(0), gain * _QUICK[signal, None]
        )
        fresh = self._gaps > np.minimum(_WINDOW[signal], no_data_minutes * MINUTE)
        earlier = state["scores"].take(slots, axis=0)
        scores = alarm.test(evidence, least, self._first, earlier, state["firing"][slots], fresh)
        before = np.where(self._first, alarm.best(earlier), np.roll(scores.highest, 1))
        run = self._runs(scores.run)
        last = np.flatnonzero(np.roll(self._first, -1))
        news = {"scores": scores.by_alternative, "firing": scores.firing, "seen": self._steps}
        for name, own in (run | news | {"common": _COMMON[signal], "work": _WORK[signal]}).items():
            state[name][slots[last]] = own.take(last, axis=0)
        suspect = np.maximum(scores.highest, before) >= SUSPECT
        lasting = ~_OPENS[signal] & (block["at"][self._firsts] - run["start"] >= _USUAL_AFTER_NS)
        self._choose_lessons(suspect[self._of], lasting[self._of])
        if not len(rows := np.flatnonzero(suspect[self._of])):
            return None
        own = self._of[rows]
        columns = {name: column[own] for name, column in run.items()} | {
            "score": scores.highest[own],
            "firing": scores.firing[own],
            "usual": np.nan_to_num(block.usual[rows]),
            "abnormal": block.abnormal[rows]
            & ((alarm.best(np.maximum(evidence, least)) > 0) | (_QUICK[signal] & (before >= FIRES)))[own],
        }
        return Batch(ALARMS, block.labels.table(ALARMS, block.take(rows), **columns))

    def _runs(self, begins: Ints) -> dict[str, Ints]:
        """For each step, when its run began and what it has counted."""
        block, state, slots = self._block, self._state, self._slots
        counted, earlier = _COUNTED[block["signal"]], begins < 0
        since = np.where(earlier, latest(self._first), begins)
        # A silence began as long ago as it has lasted.
        began = block["at"] - (of_mode(block, "silence") * block["value"] * MILLISECOND).astype(np.int64)
        signs = np.minimum.reduceat(np.where(block.abnormal, began, END), self._firsts)
        signs = np.where(signs == END, block["at"][self._firsts], signs)
        run = {"start": np.where(earlier, state["start"][slots], signs[since])}
        totals = np.where(counted, block["value"], block.abnormal * block["weight"])
        for name, own in (("total", totals), ("trials", np.where(counted, block["size"], block["weight"]))):
            by_step = np.add.reduceat(own.clip(0, 1e12).round().astype(np.int64), self._firsts)
            sums = by_step.cumsum()
            run[name] = sums - (sums - by_step)[since] + earlier * state[name][slots]
        return run

    def _choose_lessons(self, suspect: Mask, lasting: Mask) -> None:
        """The whole wait moves with a fault at any hop, so it is not learned from those requests either."""
        block = self._block
        block.learnable = ~suspect | lasting
        held, waits = _OF_REQUESTS[block["signal"]] & ~block.learnable, block.of_signal(YARDSTICK)
        if held.any():
            block.learnable[waits] &= ~np.isin(block["row"][waits], block["row"][held]) | np.isnan(
                block.usual[waits]
            )
