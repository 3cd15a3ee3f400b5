import random

import pytest

from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.rows import to_table
from hoplens_schemas.records.gpu import GPU_SAMPLES


def increases(*readings, wrap=True):
    counters, gains = Counters(wrap=wrap), []
    for second, reading in enumerate(readings):
        counters.start_round(second)
        gains.append(counters.change("device", {"n": reading}).count("n"))
    return gains[1:]


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        pytest.param((5, 5, 9), [0, 4], id="plain"),
        pytest.param((2**32 - 6, 10), [16], id="wrap"),
        pytest.param((2**32 - 6, 2**32 + 10), [16], id="wide counter passes 32 bits"),
        pytest.param((3_000_000_000, 4_000_000_000, 705_032_704), [10**9] * 2, id="wrap at its usual pace"),
        pytest.param((3_999_999_000, 4_000_000_000, 5, 7), [1000, None, 2], id="reset near the top"),
        pytest.param((2**40, 5), [None], id="reset of a wide counter"),
        pytest.param((2**32 - 1,) * 2, [None], id="stuck"),
        pytest.param((5, 2**64 - 1, 6), [None, None], id="sentinel"),
        pytest.param((5, None, 900), [None, None], id="gap"),
    ],
)
def test_increases(readings, expected):
    assert increases(*readings) == expected


def test_a_counter_that_cannot_wrap_was_reset():
    assert increases(2**32 - 6, 10, wrap=False) == [None]


def test_a_device_that_was_away_starts_afresh():
    counters = Counters(wrap=True)
    counters.start_round(0)
    counters.change("device", {"n": 1})
    counters.start_round(1)
    counters.start_round(2)
    assert counters.change("device", {"n": 900}).first


@pytest.mark.parametrize("seed", range(5))
def test_a_32_bit_counter_adds_up_through_many_wraps(seed):
    rng = random.Random(seed)
    steps = [rng.randrange(2**26) for _ in range(500)]
    readings = [sum(steps[:n]) % 2**32 for n in range(len(steps) + 1)]
    assert increases(*readings) == steps


def test_a_value_that_its_column_cannot_hold_loses_only_itself(caplog):
    row = {"time": 1, "node": "n", "uuid": "u", "mig_instance": "", "source": "dcgm", "power_watts": 70.0}
    table = to_table(GPU_SAMPLES, [row | {"pcie_width": 9999}, row | {"pcie_width": 16}])
    assert table.select(["pcie_width", "power_watts"]).to_pydict() == {
        "pcie_width": [None, 16],
        "power_watts": [70, 70],
    }
    assert "pcie_width" in caplog.text
