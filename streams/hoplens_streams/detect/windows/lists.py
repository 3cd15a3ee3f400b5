"""Columns that hold a list of labels for each row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_streams.detect.signals import Mask


def has_label(table: pa.Table, name: str, *labels: str) -> Mask:
    lists, found = table[name].combine_chunks(), np.zeros(len(table), bool)
    if len(flat := lists.flatten()):
        found[pc.list_parent_indices(lists).filter(pc.is_in(flat, pa.array(labels))).to_numpy()] = True
    return found
