import numpy as np
import pytest

from hoplens_streams.runs import distinct, order_by


@pytest.mark.parametrize("seed", range(20))
def test_order_is_that_of_lexsort_for_any_types_ranges_and_ties(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(700, 9000))
    pools = [
        np.array([False, True]),
        np.array([7]),
        np.array([-(2**63), -1, 0, 2**63 - 1]),
        np.array([0, 1, 2**63, 2**64 - 1], np.uint64),
        np.array([-np.inf, -2.5, -1e-300, -0.0, 0.0, 1.5, np.inf]),
        rng.integers(-50, 50, 30, np.int32),
        rng.integers(0, 2**64, count // 2, np.uint64),
        rng.normal(size=100).astype(np.float32),
    ]
    columns = [rng.choice(pools[at], count) for at in rng.integers(0, len(pools), 1 + seed % 5)]
    assert (order_by(*columns) == np.lexsort(columns[::-1])).all()


def test_distinct_keys_are_numbered_in_their_order():
    examples, numbers = distinct(keys := np.array([9, 4, 9, 7, 4]))
    assert (keys[examples].tolist(), numbers.tolist()) == ([4, 7, 9], [2, 0, 2, 1, 0])
