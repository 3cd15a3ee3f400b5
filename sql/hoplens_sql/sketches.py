"""The rollups' mergeable columns, declared once, and the SQL that fills and shows them."""

from typing import NamedTuple

from hoplens_sql.ddl import quote
from hoplens_sql.terms import ANSWERED, FAILURES, PARTS, UNKNOWNS, if_answered

_SKETCHED = {"wait": "wait_ms", "inter_chunk": "inter_chunk_mean_ms"} | {
    hop: f"{hop}_ms" for hop in PARTS if hop != "upload"
}


class _Column(NamedTuple):
    name: str
    type: str
    of_requests: str
    merge: str
    """The function that makes one value of several."""
    comment: str


def _count(name: str, of_requests: str, comment: str) -> _Column:
    return _Column(name, "UInt64", of_requests, "sum", comment)


def _rounded(column: str) -> str:
    """To the nearest number with six bits of mantissa. A sketch would cut at seven, always downward."""
    return f"reinterpretAsFloat32(bitAnd(reinterpretAsUInt32({column}) + 0x10000, 0xFFFE0000))"


_COLUMNS = (
    _count("requests", "count()", "How many there were"),
    _count("errors", FAILURES, "Those that failed"),
    _Column("unknown", "Nullable(UInt64)", UNKNOWNS, "sum", "Those whose outcome is unknown"),
    _count("request_bytes", "sum(request_bytes)", "Sum of request_bytes [bytes]"),
    _count("response_bytes", "sum(response_bytes)", "Sum of response_bytes [bytes]"),
    _count("answered", f"countIf({ANSWERED})", "Those that got content and no error. Only their times count"),
    _count(
        "abandoned", "countIf(ifNull(outcome, '') = 'client_left')", "Those whose client left before the end"
    ),
    _count("retransmits", "sum(retransmits)", "Segments sent again during them"),
    _Column(
        "wait_max_ms", "Nullable(Float32)", f"max({if_answered('wait_ms')})", "max", "The longest wait [ms]"
    ),
    *(
        _Column(
            f"{hop}_sum_ms",
            "Nullable(Float32)",
            f"sumIfOrNull({hop}_ms, {ANSWERED})",
            "sum",
            f"Sum of {hop}_ms over the answered [ms]",
        )
        for hop in PARTS
    ),
    *(
        _Column(
            f"{name}_sketch",
            "AggregateFunction(quantileBFloat16, Float32)",
            f"quantileBFloat16State(ifNull({_rounded(if_answered(column))}, toFloat32(nan)))",
            "quantileBFloat16MergeState",
            f"The distribution of {column}, for quantileBFloat16Merge; nan if empty [ms]",
        )
        for name, column in _SKETCHED.items()
    ),
)
_ALWAYS_KNOWN = ("service", "node", "kind")
_MAYBE_KNOWN = ("replica", "model", "tenant")
"""A sorting key holds no NULL, so the tables have an empty name where the views show NULL."""
_KEYS = (*_ALWAYS_KNOWN, *_MAYBE_KNOWN)
_NAMES = ", ".join((*_KEYS, *(column.name for column in _COLUMNS)))
_MERGED = ", ".join((*_KEYS, *(f"{column.merge}({column.name})" for column in _COLUMNS)))
_HOUR = "toDateTime64(toStartOfHour(minute), 9, 'UTC')"

# A minute is always computed whole. Its older versions may hold groups that no longer exist.
_MINUTES = """hoplens.request_minutes_data FINAL
WHERE (minute, version) IN (SELECT minute, max(version) FROM hoplens.request_minutes_data GROUP BY minute)"""
# A stored hour counts for as long as its minutes have the versions that it was made from.
_STAMPS = f"SELECT {_HOUR} AS hour, sum(version) FROM {_MINUTES} GROUP BY hour"
_STORED_HOURS = f"hoplens.request_hours_data FINAL WHERE (hour, stamp) IN ({_STAMPS})"
_OTHER_HOURS = (
    f"{_MINUTES} AND toStartOfHour(minute) NOT IN (SELECT toStartOfHour(hour) FROM {_STORED_HOURS})"
)

# To be given `spans`, a condition on `start`, and `version`.
STORE_MINUTES = f"""
INSERT INTO hoplens.request_minutes_data (minute, {_NAMES}, version, ttft_p50_ms, ttft_p95_ms, ttft_p99_ms,
    {", ".join(f"{hop}_mean_ms" for hop in (*PARTS, "wait"))})
SELECT
    fromUnixTimestamp64Nano(intDiv(toUnixTimestamp64Nano(start), 60000000000) * 60000000000, 'UTC') AS minute,
    {", ".join((*_ALWAYS_KNOWN, *(f"ifNull({key}, '')" for key in _MAYBE_KNOWN)))},
    {", ".join(column.of_requests for column in _COLUMNS)}, {{version:d}},
    {", ".join(f"quantileExact({level})({if_answered('ttft_ms')})" for level in (0.5, 0.95, 0.99))},
    {", ".join(f"avg({if_answered(hop + '_ms')})" for hop in (*PARTS, "wait"))}
FROM hoplens.requests
WHERE {{spans}}
GROUP BY minute, {", ".join(_KEYS)}
SETTINGS max_partitions_per_insert_block = 0
"""

# To be given `before`, a time.
STORE_HOURS = f"""
INSERT INTO hoplens.request_hours_data (hour, {_NAMES}, version, stamp)
SELECT {_HOUR} AS hour, {_MERGED},
    max(max(version)) OVER (PARTITION BY hour), sum(sum(version)) OVER (PARTITION BY hour)
FROM {_OTHER_HOURS} AND minute < {{before}}
GROUP BY hour, {", ".join(_KEYS)}
SETTINGS max_partitions_per_insert_block = 0
"""


def create_views() -> list[str]:
    """An hour that is not stored, or is out of date, is shown as the rows of its minutes."""
    hours = (
        f"SELECT hour, {_NAMES} FROM {_STORED_HOURS} UNION ALL SELECT {_HOUR}, {_NAMES} FROM {_OTHER_HOURS}"
    )
    return [_view("minute", f"SELECT minute, {_NAMES} FROM {_MINUTES}"), _view("hour", hours)]


def _view(step: str, select: str) -> str:
    columns = (
        f"`{step}` DateTime64(9, 'UTC') COMMENT 'The {step} in which the requests started'",
        *(f"`{key}` LowCardinality(String) COMMENT 'Their {key}'" for key in _ALWAYS_KNOWN),
        *(f"`{key}` Nullable(String) COMMENT 'Their {key}'" for key in _MAYBE_KNOWN),
        *(f"`{column.name}` {column.type} COMMENT {quote(column.comment)}" for column in _COLUMNS),
    )
    names = ", ".join(f"nullIf(toString({key}), '') AS {key}" for key in _MAYBE_KNOWN)
    return (
        f"CREATE OR REPLACE VIEW hoplens.request_{step}_sketches ({', '.join(columns)}) "
        f"AS SELECT * REPLACE (ifNull(answered, 0) AS answered, {names}) FROM ({select}) AS sketches "
        f"COMMENT 'Requests by the {step}, in rows that are to be merged.'"
    )
