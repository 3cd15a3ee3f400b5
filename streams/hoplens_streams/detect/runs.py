"""Arrays in which the rows of each series, window or other group follow each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoplens_streams.detect.signals import Ints, Mask


def heads(*columns: NDArray[Any]) -> Mask:
    """Which rows differ from the row before in one of the columns."""
    first = np.zeros(len(columns[0]), bool)
    first[:1] = True
    for column in columns:
        first[1:] |= column[1:] != column[:-1]
    return first


def latest(marked: Mask) -> Ints:
    """For each row, the number of the last marked row up to it."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), 0))


def ranks(first: Mask) -> Ints:
    """Numbers the rows of each group from 0."""
    return np.arange(len(first)) - latest(first)


def running_max(values: Ints, groups: Ints) -> Ints:
    """The greatest value so far in each group. Values are 0 to 2**42, and groups ascend."""
    return np.maximum.accumulate(groups << 42 | values) & (1 << 42) - 1
