"""The band of prompts that were computed in full, on seeded samples whose truth is known."""

import numpy as np
import pytest

from hoplens_streams.detect.expect.curve import Curve, cache_misses


def prompts(rng, count, miss_share):
    sizes, missed = rng.lognormal(11, 0.8, count), rng.random(count) < miss_share
    computed = np.where(missed, sizes, np.minimum(rng.lognormal(7.3, 1.2, count), sizes / 4))
    return (30 + computed / 200) * rng.lognormal(0, 0.07, count), sizes, missed


@pytest.mark.parametrize("miss_share", [0.05, 0.12, 0.3, 0.65, 1])
@pytest.mark.parametrize("seed", range(5))
def test_misses_are_found_however_few_they_are(seed, miss_share):
    values, sizes, missed = prompts(np.random.default_rng(seed), 1000, miss_share)
    found = cache_misses(values, sizes)
    assert found[missed].mean() >= 0.97
    assert found[~missed].sum() <= 0.03 * len(found)
    curve = Curve(values[found], sizes[found])
    assert curve.at(np.array([100_000.0])) == pytest.approx(530 * 1.06, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_stalls_among_prompts_that_follow_their_sizes_are_no_band(seed):
    rng = np.random.default_rng(seed)
    values, sizes, _ = prompts(rng, 500, 1)
    stalls = np.where(rng.random(500) < 0.08, rng.uniform(5, 20, 500), 1)
    assert cache_misses(values * stalls, sizes).all()


@pytest.mark.parametrize("seed", range(30))
def test_any_samples_give_a_curve_and_some_misses(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(6, 200))
    values, sizes = (np.exp(rng.uniform(-7, 27) + rng.choice([0, 0.1, 5]) * rng.random(count)) for _ in "vs")
    found = cache_misses(values, sizes)
    times = Curve(values[found], sizes[found]).at(sizes)
    assert np.isfinite(times).all()
    assert (times > 0).all()
