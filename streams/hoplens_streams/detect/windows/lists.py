"""Columns that hold a list of labels for each row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_streams.columns import equals
from hoplens_streams.detect.signals import Mask


def has_label(table: pa.Table, name: str, *labels: str) -> Mask:
    found, flat = np.zeros(len(table), bool), pa.table({name: pc.list_flatten(table[name])})
    if (own := equals(flat, name, *labels)).any():
        found[pc.list_parent_indices(table[name]).to_numpy()[own]] = True
    return found
