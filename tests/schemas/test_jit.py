"""The compiler, and its cache of object code. Each run is a process of its own, as the cache is for those."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.typing import NDArray

from hoplens_schemas.jit import entry, kernel

PROGRAM = """
import sys
import numpy as np
from hoplens_schemas.jit import entry
import parts

@entry
def total(values: np.ndarray, count: int) -> int:
    return parts.scaled(values[count - 1])

print(total(np.arange(5), 4), "numba" in sys.modules)
"""
PARTS = """
from hoplens_schemas.jit import kernel
FACTOR = {}

@kernel
def scaled(value: int) -> int:
    return value * FACTOR
"""


@pytest.fixture
def run(tmp_path):
    def run(factor):
        (tmp_path / "parts.py").write_text(PARTS.format(factor))
        environment = os.environ | {
            "NUMBA_CACHE_DIR": str(tmp_path),
            "XDG_CACHE_HOME": str(tmp_path / "home"),
        }
        command = [sys.executable, "-B", "-c", PROGRAM]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    return run


def test_code_is_kept_without_pickles_until_it_changes_or_is_damaged(run, tmp_path):
    assert [run(10), run(10)] == ["30 True", "30 False"]
    (file,) = (path for path in (tmp_path / "hoplens").rglob("*") if path.is_file())
    code = file.read_bytes()
    # A pickled exception would name its class.
    assert b"IndexError" not in code
    file.write_bytes(code[:-1])
    assert run(10) == "30 True"
    assert file.read_bytes() == code
    assert run(11) == "33 True"


def test_code_in_a_folder_that_others_can_write_to_is_not_run(run, tmp_path):
    run(10)
    (tmp_path / "hoplens" / "code").chmod(0o777)
    assert run(10) == "30 True"
    assert len(list((tmp_path / "home").rglob("*.bin"))) == 1


@kernel
def _item(values: NDArray[np.float64], index: int) -> float:
    return values[index]


@entry
def scaled_item(values: NDArray[np.float64], index: int, scale: float, negate: bool) -> float:
    return _item(values, index) * (-scale if negate else scale)


def test_reach_past_an_array_raises_and_a_strided_one_is_refused():
    values = np.array([1.0, 2.0, 3.0])
    assert scaled_item(values, 2, 0.5, True) == -1.5
    with pytest.raises(IndexError):
        scaled_item(values, 3, 0.5, False)
    with pytest.raises(TypeError, match="contiguous"):
        scaled_item(values[::2], 0, 0.5, False)
