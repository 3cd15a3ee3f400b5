"""Counts, figures and names in sentences."""

from collections.abc import Mapping, Sequence
from typing import Any


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def spelt_out(text: str) -> str:
    """Names come from the wire, and their control characters must not steer a terminal or turn a line."""
    return "".join(c if c.isprintable() or c == "\N{NO-BREAK SPACE}" else ascii(c)[1:-1] for c in text)


def milliseconds(value: float | None, estimated: bool = False) -> str:
    """`≈` marks a figure that rests on inferred values."""
    if value is None:
        return "unknown"
    if value == 0:
        text = "0 ms"
    elif value >= 10_000:
        text = f"{value / 1000:,.1f} s"
    else:
        text = f"{value:,.0f} ms" if value >= 10 else f"{value:.1f} ms" if value >= 0.1 else f"{value:.2f} ms"
    return "≈ " * estimated + text


def share(value: float | None) -> str:
    """Never 0% or 100% unless it is exactly that."""
    if value is None:
        return "unknown"
    if 0 < value < 0.001 or 0.999 < value < 1:
        return "<0.1%" if value < 0.5 else ">99.9%"
    return f"{value:.0%}" if value in (0, 1) or 0.1 <= value <= 0.99 else f"{value:.1%}"


def model_name(row: Mapping[str, Any]) -> str:
    """Of a row of `model_health`. Where the model is unknown, its service stands for it."""
    return str(row["model"] or row["service"])


def objective_subject(row: Mapping[str, Any]) -> str:
    """Of a row of the query `objectives`."""
    return " and ".join(f"{name} {row[name]}" for name in ("service", "model", "tenant") if row[name])


def objective_sentence(row: Mapping[str, Any]) -> str:
    limit = f"over {milliseconds(row['limit_ms'])}" if row["limit_ms"] else "over the limit"
    missed = {"ttft_ms": f"streams had TTFT {limit}", "chunk_gap_ms": f"streams had a gap {limit}"}
    text = f"{share(row['missed_share'])} of {missed.get(row['objective'], 'requests failed')}"
    text = text if row["requests"] else "no request could be judged"
    unknown = f", and {row['unknown']:,} more could not be judged" * bool(row["unknown"] and row["requests"])
    return f"{text}{unknown}; the objective allows {share(row['allowed_share']).replace('.0%', '%')}"


def budget(left: float | None) -> str:
    return "none" if left is not None and left <= 0 else share(left)
