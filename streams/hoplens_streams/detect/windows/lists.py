"""Columns that hold a list of labels for each row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_streams.columns import equals
from hoplens_streams.detect.signals import Mask


def has_label(table: pa.Table, name: str, *labels: str) -> Mask:
    found, own = (
        np.zeros(len(table), bool),
        equals(pa.table([pc.list_flatten(table[name])], [name]), name, *labels),
    )
    if own.any():
        found[pc.list_parent_indices(table[name]).to_numpy()[own]] = True
    return found
