"""Results as plain JSON of a bounded size."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

MAX_ROWS = 200
MAX_BYTES = 40_000

_LONGEST_TEXT = 1000
_LONGEST_LIST = 50
_EXACT_IN_JAVASCRIPT = 2**53

Result = dict[str, Any]


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)


def bounded(name: str, items: Sequence[object], *, more: bool = False, **rest: object) -> Result:
    """`rest`, and under `name` as many whole items as fit. `more` says that others were left off already."""
    result: Result = {key: _plain(value) for key, value in rest.items()}
    warning = "This is only the first {} {}. Ask for a shorter range, or for one service or node."
    kept, room = [], MAX_BYTES - _size(result) - 2 * len(warning)
    for item in map(_plain, items[:MAX_ROWS]):
        if (room := room - _size(item) - 1) < 0:
            break
        kept.append(item)
    result |= {name: kept, "truncated": more or len(kept) < len(items)}
    if result["truncated"]:
        result["note"] = f"{result.get('note') or ''} {warning.format(len(kept), name)}".lstrip()
    return result


def _size(value: object) -> int:
    return len(as_json(value).encode())


def _plain(value: Any) -> Any:
    """A number that many clients would round becomes text."""
    if hasattr(value, "item"):  # A NumPy number.
        value = value.item()
    match value:
        case None | bool():
            return value
        case int():
            return str(value) if abs(value) > _EXACT_IN_JAVASCRIPT else value
        case float():
            return float(f"{value:.7g}") if math.isfinite(value) else None
        case datetime():
            return f"{value.astimezone(UTC) if value.tzinfo else value:%Y-%m-%dT%H:%M:%S.%f}Z"
        case Mapping():
            return {str(key): _plain(one) for key, one in value.items()}
        case list() | tuple():
            cut = [f"[cut: {len(value) - _LONGEST_LIST} more]"] * (len(value) > _LONGEST_LIST)
            return [_plain(one) for one in value[:_LONGEST_LIST]] + cut
    text = str(value)
    return text[:_LONGEST_TEXT] + f"[cut: {len(text) - _LONGEST_TEXT} more]" * (len(text) > _LONGEST_TEXT)
