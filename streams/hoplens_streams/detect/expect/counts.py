"""Shares of failures, demand and events, against their usual rates."""

import numpy as np

from hoplens_streams.detect.alarm import ALTERNATIVES
from hoplens_streams.detect.expect.block import Block, by_rank
from hoplens_streams.detect.signals import MINUTE, STEP_S, Floats, Ints
from hoplens_streams.detect.slots import Columns, Slots
from hoplens_streams.hashing import mix

COLUMNS: Columns = {
    "group": (np.uint64, ()),
    "seen": (np.int64, ()),
    # Those of this block are whole numbers, so that their sums do not depend on the batches.
    **dict.fromkeys(("hits", "trials", "earlier_hits", "earlier_trials", "memory"), (np.float64, ())),
}

_SURGE = 1.8
_LEAST_STEPS = 6
_PRIOR_TRIALS = 20
_MEMORY = by_rank(lambda s: 20 * MINUTE if s.mode == "surge" else 20_000)
_CHANCE, _ALONE = by_rank(lambda s: s.chance), by_rank(lambda s: s.place == "replica")
_FAULTY = by_rank(lambda s: (*s.faulty, *[np.nan] * ALTERNATIVES)[:ALTERNATIVES])
_ENOUGH, _TOLERATED = by_rank(lambda s: s.rise), by_rank(lambda s: s.tolerated)
_FADES = by_rank(lambda s: STEP_S / s.window_s / 2 if s.mode == "event" else 0)


def refresh(rates: Slots, slots: Ints) -> None:
    """Add the last block's counts to the earlier ones, and let the oldest fade."""
    trials = rates["earlier_trials"][slots] + rates["trials"][slots]
    kept = np.minimum(rates["memory"][slots] / np.maximum(trials, 1), 1)
    rates["earlier_hits"][slots] = kept * (rates["earlier_hits"][slots] + rates["hits"][slots])
    rates["earlier_trials"][slots] = kept * trials
    rates.clear(slots, "hits", "trials")


class Counts:
    """Of one block."""

    def __init__(self, block: Block, rates: Slots, gaps: Ints, most: int) -> None:
        """`gaps` has, for each sample, the steps since its series' last one."""
        self._block, self._rates = block, rates
        self._shares, self._surges = shares, surges = block.of_mode("share"), block.of_mode("surge")
        self._rows = rows = np.concatenate([shares, shares, surges])
        pools = mix(block.hashes("signal", shares), block.hashes("group", shares))
        self._slots, new = rates.add(np.concatenate([block.keys[shares], pools, block.keys[surges]]), most)
        rates["group"][self._slots[new]] = block.hashes("group", rows[new])
        rates["memory"][self._slots[new]] = _MEMORY[block["signal"][rows[new]]]
        np.maximum.at(rates["seen"], self._slots, block["step"][rows])
        self._trials = np.concatenate(
            [block["size"][shares], block["size"][shares], gaps[surges].clip(1, MINUTE)]
        )

    def weigh(self, thresholds: Floats) -> None:
        hits, trials = (self._rates[name][self._slots] for name in ("earlier_hits", "earlier_trials"))
        count = 2 * len(self._shares)
        if count:
            self._weigh_shares(hits[:count].reshape(2, -1), trials[:count].reshape(2, -1))
        if len(self._surges):
            self._weigh_surges(hits[count:], trials[count:], self._trials[count:])
        self._weigh_events(thresholds)

    def learn(self) -> None:
        """Demand is learned whatever it is, since it is no fault."""
        block, rates = self._block, self._rates
        own = block.learnable[self._rows] | (np.arange(len(self._rows)) >= 2 * len(self._shares))
        np.add.at(rates["hits"], self._slots[own], block["value"][self._rows[own]].round())
        np.add.at(rates["trials"], self._slots[own], self._trials[own].round())
        rates["hits"][0] = rates["trials"][0] = 0

    def _weigh_shares(self, hits: Floats, trials: Floats) -> None:
        block, rows = self._block, self._shares
        signal, failed = block["signal"][rows], block["value"][rows]
        passed, chance = np.maximum(block["size"][rows] - failed, 0), _CHANCE[signal]
        own, pool = (hits + np.sqrt(hits) + 10 * _PRIOR_TRIALS * chance) / (trials + _PRIOR_TRIALS)
        # A replica that has always failed more than its peers is at fault. A tenant that has is just so.
        usual = np.where(_ALONE[signal] | (trials[0] < _PRIOR_TRIALS), pool, np.maximum(own, pool))
        usual = usual.clip(chance, 0.5)[:, None]
        faulty = np.maximum(_FAULTY[signal], np.minimum(3 * usual, (1 + usual) / 2))
        ratio = failed[:, None] * np.log(faulty / usual) + passed[:, None] * np.log(
            (1 - faulty) / (1 - usual)
        )
        block.evidence[rows], block.abnormal[rows] = np.nan_to_num(ratio), failed > 0
        block.usual[rows] = hits[1] / np.maximum(trials[1], 1)

    def _weigh_surges(self, hits: Floats, trials: Floats, steps: Floats) -> None:
        block, rows = self._block, self._surges
        usual, value = hits / np.maximum(trials, 1), block["value"][rows]
        # Requests come in clumps, so they say less than a Poisson process's would.
        ratio = (value * np.log(_SURGE) - (_SURGE - 1) * usual * steps) / np.maximum(usual / 12, 1.5)
        block.evidence[rows, 0] = ratio = ratio * (trials >= _LEAST_STEPS)
        block.abnormal[rows], block.usual[rows] = ratio > 0, usual

    def _weigh_events(self, thresholds: Floats) -> None:
        """They have no healthy rate. So many of them are as much evidence as the threshold asks."""
        block = self._block
        rows = block.of_mode("event")
        signal, value = block["signal"][rows], block["value"][rows]
        excess = (value - _TOLERATED[signal] * block["size"][rows]) / _ENOUGH[signal]
        block.evidence[rows, 0] = thresholds[rows] * (1.1 * excess - _FADES[signal] * (value == 0))
        block.abnormal[rows], block.usual[rows] = value > 0, 0
