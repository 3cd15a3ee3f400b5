"""Arrays in which the rows of each series, window or other group follow each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_FEW = 600
"""Up to so many rows, lexsort's single call is the quicker."""


def order_by(*columns: NDArray[Any]) -> Ints:
    """The order of a stable sort by the first column, then the second and so on.

    NumPy sorts plain integers with SIMD, and lexsort takes many times as long. So as many leading bits
    as fit are packed with the row's number, and only the rows that tie on those are sorted by the rest.
    """
    if (count := len(columns[0])) <= _FEW:
        return np.lexsort(columns[::-1])
    key: NDArray[Any] = np.zeros(count, np.uint64)
    rest, room = list(columns), 64 - (low := count.bit_length())
    while rest and room:
        column = _from_zero(rest.pop(0))
        if (over := (bits := int(column.max()).bit_length()) - room) > 0:
            rest.insert(0, column & (1 << over) - 1)
            column, bits = column >> over, room
        key, room = key << bits | column, room - bits
    key = np.sort(key << low | np.arange(count, dtype=np.uint64))
    order: Ints = (key & (1 << low) - 1).view(np.int64)
    if rest and not (first := heads(key >> low)).all():
        rows = order[tied := np.flatnonzero(~(first & np.roll(first, -1)))]
        order[tied] = rows[order_by(first[tied].cumsum(), *(column[rows] for column in rest))]
    return order


def _from_zero(column: NDArray[Any]) -> Any:
    """Unsigned integers from 0 that are in the same order."""
    if column.dtype.kind == "f":
        bits = (column.astype(np.float64) + 0).view(np.int64)
        column = np.where(bits < 0, bits ^ (1 << 63) - 1, bits)
    return np.subtract(column, column.min(), dtype=np.uint64, casting="unsafe")


def distinct(keys: NDArray[Any]) -> tuple[Ints, Ints]:
    """A row for each distinct key, in the keys' order, and each row's number among those."""
    first = heads(keys[order := keys.argsort()])
    numbers = np.empty_like(order)
    numbers[order] = first.cumsum() - 1
    return order.compress(first), numbers


def heads(*columns: NDArray[Any]) -> Mask:
    """Which rows differ from the row before in one of the columns."""
    first = np.ones(len(columns[0]), bool)
    np.not_equal(columns[0][1:], columns[0][:-1], out=first[1:])
    for column in columns[1:]:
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
