"""Whether a prefix cache is hit less often than usual."""

import numpy as np

from hoplens_streams.detect.expect.peers import Profile
from hoplens_streams.detect.signals import Floats, Ints, Mask

_LEAST_DEEP_SHARE = 0.09
"""A cache that serves fewer prompts than this is no loss that users would feel."""
_INDEPENDENT = 12
_CACHE_LOSS = 0.2
"""The share of the cache's hits that is left in the fault that is tested for."""


def weigh(profile: Profile, residuals: Floats, shared: Mask, steps: Ints, excluded: Mask) -> Floats:
    """Each prompt's evidence that the cache is hit less often than usual, and the usual share of hits."""
    assert profile.shape is not None
    limit, usual = profile.shape.hits[shared.astype(np.int64)].T
    deep = residuals <= limit
    evidence = np.where(deep, np.log(_CACHE_LOSS), np.log((1 - _CACHE_LOSS * usual) / (1 - usual)))
    evidence *= ~excluded & ~np.isnan(residuals) & (usual >= _LEAST_DEEP_SHARE) & (len(profile.basis) >= 300)
    # Few prompts at a time are of few conversations, and a conversation's prompts hit or miss together.
    at_once = np.bincount(steps - steps.min())[steps - steps.min()]
    evidence *= np.sqrt(np.minimum(at_once / _INDEPENDENT, 1)) * (profile.shape.miss_share < 1)
    return np.column_stack([evidence, usual])
