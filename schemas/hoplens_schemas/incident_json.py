"""Incidents as JSON, for anyone's consumer.

`python -m hoplens_schemas.incident_json` prints the JSON Schema that is published as incident.schema.json.
"""

import json
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from hoplens_schemas import fields as f
from hoplens_schemas.clock import SECOND
from hoplens_schemas.fields import Field
from hoplens_schemas.records.incidents import CAUSES, HOPS, INCIDENTS, SCOPES, STATES

FORMAT = 1
_MAX_TEXT = 2000
_MAX_LIST_BYTES = 150_000
"""With these two, a message fits Kafka's limit whatever names the telemetry has."""
_LAST_REQUIRED = "baseline_wait_ms"
"""The properties after it are missing from messages that an earlier release wrote."""
_OPEN_SETS = {"scope": SCOPES, "hop": HOPS, "cause": CAUSES}


def messages(table: pa.Table) -> Iterator[tuple[bytes, bytes]]:
    """The Kafka key and value of each row."""
    columns = {field.name: _values(field, table[field.name]) for field in INCIDENTS.fields}
    for values in zip(*columns.values(), strict=True):
        document = {"format": FORMAT} | dict(zip(columns, values, strict=True))
        yield str(document["id"]).encode(), json.dumps(document, separators=(",", ":")).encode()


def timestamp(time_ns: int) -> str:
    """RFC 3339 to the microsecond, which is as far as most parsers go."""
    seconds, rest = divmod(time_ns, SECOND)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{rest // 1000:06d}Z"


def json_schema() -> dict[str, Any]:
    properties = {"format": {"description": "The version of this layout", "const": FORMAT}}
    properties |= {field.name: _property(field) for field in INCIDENTS.fields}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "hoplens incident",
        "description": "One change of an incident. Later releases may add properties, scopes and causes.",
        "type": "object",
        "required": list(properties)[: list(properties).index(_LAST_REQUIRED) + 1],
        "properties": properties,
    }


def _values(field: Field, column: pa.ChunkedArray) -> list[Any]:
    if field.type is f.TIME:
        column = column.cast(pa.int64())
    return [None if value is None else _value(field, value) for value in column.to_pylist()]


def _value(field: Field, value: Any) -> Any:
    if field.type is f.TIME:
        return timestamp(value)
    if field.type is f.HASH:
        # JavaScript and jq round a number of 64 bits.
        return str(value)
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    if isinstance(value, list):
        kept, size = [], 0
        for item in value:
            size += len(json.dumps(text := item[:_MAX_TEXT])) + 1
            if size > _MAX_LIST_BYTES:
                break
            kept.append(text)
        return kept
    return value[:_MAX_TEXT] if isinstance(value, str) else value


def _property(field: Field) -> dict[str, Any]:
    arrow = field.type.arrow
    shape: dict[str, Any] = {"type": "string"}
    if field.type is f.TIME:
        shape["format"] = "date-time"
    elif field.type is f.HASH:
        shape["pattern"] = "^[0-9]{1,20}$"
    elif field.name == "state":
        shape["enum"] = list(STATES)
    elif field.name in _OPEN_SETS:
        shape["examples"] = list(_OPEN_SETS[field.name])
    elif pa.types.is_list(arrow):
        shape = {"type": "array", "items": shape}
    elif pa.types.is_unsigned_integer(arrow):
        shape = {"type": "integer", "minimum": 0}
    elif pa.types.is_floating(arrow):
        shape = {"type": "number"} | ({"minimum": 0, "maximum": 1} if field.unit == "ratio" else {})
    if field.nullable:
        shape["type"] = [shape["type"], "null"]
    return {"description": field.comment} | shape


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
