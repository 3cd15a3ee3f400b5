"""Sentences for many sessions at once."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


class Reasons:
    """A list of sentences for each session, in the order in which they were added."""

    def __init__(self, count: int, *, wanted: bool) -> None:
        self._count, self._wanted = count, wanted
        self._rows = [np.zeros(0, np.int64)]
        self._texts = [pa.array([], pa.string())]

    def add(self, where: NDArray[np.bool_], template: str, *numbers: NDArray[Any]) -> None:
        """Give the sessions in `where` a sentence, with their own numbers in place of each `{}`."""
        if not self._wanted or not len(rows := np.flatnonzero(where)):
            return
        first, *rest = template.split("{}")
        parts = [pa.repeat(first, len(rows))]
        for values, text in zip(numbers, rest, strict=True):
            parts += [_spell(values[rows]), text]
        self._rows.append(rows)
        self._texts.append(pc.binary_join_element_wise(*parts, ""))

    def column(self) -> pa.Array:
        rows = np.concatenate(self._rows)
        offsets = np.concatenate([[0], np.bincount(rows, minlength=self._count).cumsum()])
        texts = pa.concat_arrays(self._texts).take(np.argsort(rows, kind="stable"))
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), texts)


def _spell(values: NDArray[Any]) -> pa.Array:
    return pa.array(np.where(values < 10, np.round(values, 1), np.round(values))).cast(pa.string())
