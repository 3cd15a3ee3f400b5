"""The values that stages can take, beyond what a record's types allow."""

import ipaddress
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.fields import LABEL, LABELS, TEXT, TIME, Field
from hoplens_schemas.record import Batch
from hoplens_schemas.wire import WireError

MAX_LABEL_BYTES = 4096
"""Stages keep such texts for every node, session and job."""
_HELD_TEXTS = ("forwarded_for", "id")
_LATEST_NS = 2**62
"""Leaves room to add any window to a time."""
_MAX_ADDRESS = 512
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = pc.MatchSubstringOptions("^" + r"\.".join([_OCTET] * 4) + "$")


def check_values(batch: Batch) -> None:
    """A stage would fail on these long after the message that held them could be told apart."""
    for field in batch.record.fields:
        if problem := _problem(field, batch.table):
            raise WireError(f"{batch.record.name}.{field.name}: {problem}")


def _problem(field: Field, table: pa.Table) -> str | None:
    if field.type is TIME:
        column = table.column(field.name)
        times = (column.drop_null() if column.null_count else column).to_numpy().view(np.uint64)
        return "a time is before 1970 or after 2116" if times.max(initial=0) > _LATEST_NS else None
    held = field.type in (LABEL, LABELS) or (field.type is TEXT and field.name in _HELD_TEXTS)
    if held and any(_longest(chunk) > MAX_LABEL_BYTES for chunk in table.column(field.name).chunks):
        return f"a value has over {MAX_LABEL_BYTES} bytes"
    if field.name.endswith("_ip") and field.type.arrow == pa.string():
        texts = table.column(field.name).unique()
        if pc.any(odd := pc.invert(pc.match_substring_regex(texts, options=_IPV4))).as_py():
            for text in texts.filter(odd).to_pylist():
                if len(text) > _MAX_ADDRESS or not _is_address(text):
                    return f"{text!r:.80} is not an IP address"
    return None


def _longest(texts: pa.Array) -> int:
    if isinstance(texts, pa.ListArray):
        texts = texts.flatten()
    if texts.null_count == len(texts):
        return 0
    offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
    return int((offsets[1:] - offsets[:-1]).max())


@lru_cache(maxsize=65_536)
def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
