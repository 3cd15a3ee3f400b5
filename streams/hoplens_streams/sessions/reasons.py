"""Sentences for many sessions at once."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams.hashing import mix
from hoplens_streams.runs import distinct, order_by


class Reasons:
    """A list of sentences for each session, in the order in which they were added."""

    def __init__(self, count: int, *, wanted: bool) -> None:
        self._count, self._wanted = count, wanted
        self._sentences: list[str] = []
        self._rows, self._codes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]

    def add(self, where: NDArray[np.bool_], template: str, *numbers: NDArray[Any]) -> None:
        """Give the sessions in `where` a sentence, with their own numbers in place of each `{}`."""
        if not self._wanted or not len(rows := where.nonzero()[0]):
            return
        values = np.array([own[rows] for own in numbers] or [rows * 0], np.float64)
        values = np.where(values < 10, values.round(1), values.round())
        examples, codes = distinct(mix(*values.view(np.uint64)))
        self._rows.append(rows)
        self._codes.append(codes + len(self._sentences))
        spell = template.replace("{}", "{:.10g}").format
        self._sentences += [spell(*own) for own in values[:, examples].T.tolist()]

    def column(self) -> pa.Array:
        rows, codes = np.concatenate(self._rows), np.concatenate(self._codes)
        offsets = np.concatenate([[0], np.bincount(rows, minlength=self._count).cumsum()])
        texts = pa.array(self._sentences, pa.string()).take(codes[order_by(rows)])
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), texts)
