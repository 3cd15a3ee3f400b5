"""A replica's own work against its peers' and its own history.

Peers share a `Shape`, and each replica has an offset from it. A replica is expected to keep its own offset,
which finds what slows down or creeps up, but no offset far above all of its peers', which finds what was slow
from the start. Offsets are logarithms of a factor.
"""

from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens_streams.detect.expect.baselines import LEAST_SAMPLES, MAX_SAMPLES, Baselines, Sorted
from hoplens_streams.detect.expect.curve import TOP
from hoplens_streams.detect.expect.shape import Shape
from hoplens_streams.detect.signals import HOUR, Floats, Ints, Mask

MAX_POOLED: Final = 1536
"""Samples that a group of peers remembers of one kind of work."""

POOLED: Final = np.dtype(
    [("owner", np.uint64), ("value", np.float32), ("size", np.float32), ("shared", np.bool_)]
)

_ESTABLISHED, _ESTABLISHED_MISSES = 100, 60
"""Samples, and those not from the cache, after which an offset can rise only by `_CREEP` in an hour."""
_LEAST_MISSES = 4
_UNKNOWN = 0.7
"""The offset that a replica may have until so many of its prompts should have missed the cache."""
_YOUNG = 60
_CREEP = 0.1
_ERRORS = 1.5
"""Standard errors, by which an offset is in doubt."""
_ENDS = (0.1, 0.93)
_MOST_DOUBT = 0.3
_LEAST_SPREAD = 0.1
"""Sizes whose logarithms vary less than this show no trend."""
_UNLIKE = 0.22
"""By which a replica may be slower than all its peers while their GPUs are not known to be alike."""
_ALIKE = 0.08
_REMEMBERED = 24 * HOUR


def _no_samples() -> NDArray[Any]:
    return np.zeros(0, POOLED)


class Trouble(NamedTuple):
    """Groups whose peers are suspect together, and those in which any one's work begins to look slow."""

    of_all: set[int]
    of_any: set[int]


@dataclass
class Facts:
    group: int
    born: int
    gpu_known: bool
    model_known: bool
    seen: int = 0
    refreshed: int = 0
    unfitted: int = 0
    offered: int = 0
    recent: float = 0
    """Samples of this block, and a fading count of those of earlier ones."""
    slowest: float = 0
    """The offset of the slowest peers."""
    leeway: float = _UNLIKE
    version: str = ""
    """That of its oldest replica."""
    cacheable: bool = False
    """Whether it is prefill, which a prefix cache can shorten."""


@dataclass
class Profile:
    """One kind of work of one group of peers on one kind of GPU."""

    facts: Facts
    pooled: NDArray[Any] = field(default_factory=_no_samples)
    basis: NDArray[Any] = field(default_factory=_no_samples)
    """What the shape was fitted to: the samples of that time, without their replicas' offsets."""
    shape: Shape | None = None

    def learn(self, samples: NDArray[Any]) -> None:
        self.pooled = np.concatenate([self.pooled, samples])[-MAX_POOLED:]
        self.facts.unfitted += len(samples)

    def fit(self) -> None:
        values, sizes = (self.basis[name].astype(np.float64) for name in ("value", "size"))
        self.shape = Shape(values, sizes, self.basis["shared"], self.facts.cacheable) if len(values) else None

    def allowed(self, versions: NDArray[Any]) -> Floats:
        """The highest offset for replicas of these versions. A new version has no excuse."""
        facts = self.facts
        return facts.slowest + np.where(versions == facts.version, facts.leeway, _ALIKE)

    def refresh(self, baselines: Baselines, slots: Ints, step: int, trouble: Trouble) -> None:
        """`slots` are its replicas' baselines. A young shape would be bent by a fault's first few samples."""
        facts, hours = self.facts, (step - self.facts.refreshed) / HOUR
        facts.recent, facts.offered, facts.refreshed = facts.recent / 2 + facts.offered, 0, step
        frozen = facts.group in trouble.of_all or (facts.group in trouble.of_any and len(self.basis) < _YOUNG)
        if len(self.pooled) < LEAST_SAMPLES or (frozen and self.shape):
            return
        if self.shape is None:
            self.basis = self.pooled
            self.fit()
        slots = slots[baselines["seen"][slots] > step - _REMEMBERED]
        slots = slots[np.argsort(baselines["key"][slots])]
        if len(known := slots[baselines["learned"][slots] >= LEAST_SAMPLES]):
            self._place(baselines, known, hours)
        if 4 * facts.unfitted >= len(self.basis):
            owners, facts.unfitted = baselines.find(self.pooled["owner"]), 0
            usual = np.median(baselines["offset"][known]) if len(known) else 0
            self.basis = self.pooled.copy()
            self.basis["value"] /= np.exp(
                np.where(baselines["placed"][owners], baselines["offset"][owners], usual)
            )
            self.fit()

    def _place(self, baselines: Baselines, slots: Ints, hours: float) -> None:
        """An offset is the peers' median, unless its replica's samples demand another."""
        assert self.shape is not None
        learned, placed, before = (baselines[name][slots] for name in ("learned", "placed", "offset"))
        low, middle, high, slowest = self._estimates(baselines, slots)
        # What all have in common belongs to the shape.
        common = np.median(middle)
        established = placed & (learned >= max(_ESTABLISHED, _ESTABLISHED_MISSES / self.shape.miss_share))
        offsets = np.clip(before * established, low - common, slowest - common)
        offsets = np.where(established, np.minimum(offsets, before + _CREEP * hours), offsets)
        doubt = np.minimum((high - low) / np.where(offsets > 0, 2, 4), _MOST_DOUBT)
        doubt = np.where(established, doubt, (high - common - offsets).clip(0))
        baselines["offset"][slots], baselines["placed"][slots] = offsets, True
        baselines["expected"][slots] = self._capped(baselines, slots, offsets + doubt)

    def _estimates(self, baselines: Baselines, slots: Ints) -> list[Floats]:
        """Bounds and an estimate of each offset, and an upper bound that the cache's hits cannot lower."""
        assert self.shape is not None
        count = np.minimum(baselines["learned"][slots], MAX_SAMPLES)
        values, sizes = (baselines[name][slots].astype(np.float64) for name in ("values", "sizes"))
        filled = np.arange(MAX_SAMPLES) < count[:, None]
        logs = np.log(np.maximum(values, 1e-3) / self.shape.usual(sizes))
        logs = logs if self.facts.cacheable else _at_like_size(logs, sizes, filled)
        residuals = Sorted(np.where(filled, logs, np.nan), count)

        def quantile(share: float, errors: float) -> Floats:
            own = share + errors * np.sqrt(share * (1 - share) / count)
            return residuals.quantile(own.clip(0, 1))[:, 0]

        misses = self.shape.miss_share
        low, middle, high = (quantile(1 - (1 - TOP) * misses, errors) for errors in (-_ERRORS, 0, _ERRORS))
        high = np.where(count * misses < _LEAST_MISSES, np.maximum(high, _UNKNOWN), high)
        # A faster replica is faster at both ends too. One that only has more hits is not.
        shares = (_ENDS[0], 1 - (1 - _ENDS[1]) * misses)
        ends = [quantile(share, _ERRORS) - np.median(quantile(share, 0) - middle) for share in shares]
        return [low, middle, high, np.max([high, *ends], axis=0)]

    def _capped(self, baselines: Baselines, slots: Ints, own: Floats) -> Floats:
        facts, order = self.facts, np.argsort(-own, kind="stable")
        facts.version = baselines["workload"][slots[baselines["born"][slots].argmin()]]
        # Several that are equally slow have other hardware, unless that is known to be the same.
        outliers = (len(own) - 1) // 2 if facts.gpu_known else min(1 + len(own) // 20, 3)
        outliers *= len(own) >= 3
        others = own[order[outliers:]]
        # Replicas that only share a port may serve unlike models, and then differ among themselves.
        spread = 0 if facts.model_known else others[0] - others[len(others) * 9 // 10]
        facts.slowest = float(others[0])
        facts.leeway = float(spread) + (_ALIKE if facts.gpu_known else _UNLIKE)
        capped = np.minimum(own, self.allowed(baselines["workload"][slots]))
        return np.where(baselines["accepted"][slots], own, capped)


def _at_like_size(residuals: Floats, sizes: Floats, filled: Mask) -> Floats:
    """Each replica's residuals, less the trend with size that the replicas show one by one.

    A slower replica holds each request longer, and so has more load. A curve through all replicas' samples
    would put its slowness down to that load.
    """
    logs = np.log(np.maximum(sizes, 1)) * filled
    means = logs.sum(axis=1, keepdims=True) / filled.sum(axis=1, keepdims=True)
    spread = (logs - means) * filled
    trend = (spread * residuals).sum() / ((spread**2).sum() + _LEAST_SPREAD**2 * filled.sum())
    level: Floats = residuals - trend * (logs - np.median(means))
    return level
