"""The samples of one block of steps, and what is made of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams.detect.alarm import ALTERNATIVES
from hoplens_streams.detect.causes import SIGNALS, of_mode
from hoplens_streams.detect.signals import Floats, Ints, Keys, Mask, Mode, Signal
from hoplens_streams.detect.windows.rows import Labels, Samples
from hoplens_streams.hashing import mix


def by_rank(of: Callable[[Signal], Any], kind: type | None = None) -> NDArray[Any]:
    """Something of each signal, to be indexed by samples' `signal`."""
    return np.array([of(signal) for signal in SIGNALS.values()], kind)


def series_keys(samples: Samples, labels: Labels) -> Keys:
    return mix(*(labels.hashes(samples[name]) for name in ("signal", "group", "node", "subject")))


class Block:
    """Samples are in the order of their series, and then of their times."""

    def __init__(self, samples: Samples, labels: Labels, keys: Keys, series: Ints) -> None:
        self.labels, self.keys, self.series = labels, keys, series
        self._samples = samples
        self._columns: dict[str, NDArray[Any]] = {}
        self.evidence: Floats = np.zeros((len(samples), ALTERNATIVES))
        """For each sample and alternative, in nats."""
        self.usual: Floats = np.full(len(samples), np.nan)
        self.abnormal: Mask = np.zeros(len(samples), bool)
        self.learnable: Mask = np.zeros(len(samples), bool)
        """Set by the test: the samples whose series is not suspect."""

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._columns:
            # NumPy would widen a code anew each time that it is used as an index.
            own = self._samples[name]
            self._columns[name] = own.astype(np.int64 if own.dtype == np.int32 else own.dtype)
        return self._columns[name]

    def annotate(self, rows: Ints, note: str) -> None:
        """For their rows of alarms."""
        if len(rows):
            self._samples["note"][rows] = self.labels.add(pa.array([note]))[0]

    def take(self, rows: Ints) -> Samples:
        return self._samples.take(rows)

    def of_mode(self, *modes: Mode) -> Ints:
        return np.flatnonzero(of_mode(self, *modes))

    def of_signal(self, name: str) -> Ints:
        return np.flatnonzero(self["signal"] == self.labels.ranks[name])

    def hashes(self, name: str, rows: Ints) -> Keys:
        return self.labels.hashes(self[name][rows])
