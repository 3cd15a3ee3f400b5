"""Times and ids as they are typed on the command line, or given to a tool of the MCP server."""

import re
from datetime import UTC, datetime

from hoplens_schemas.errors import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd]) ?")


def parse_time(flag: str, text: str) -> datetime:
    """ISO 8601. Without a zone it is UTC, as in the views."""
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f"{flag}: expected a time such as 2026-01-05T09:30, got {text!r}") from None
    if not 1971 <= time.year <= 2100:
        raise InputError(f"{flag}: expected a time from 1971 to 2100, got {text!r}")
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def parse_range(flag: str, text: str) -> tuple[datetime, datetime]:
    """FROM..TO."""
    start, dots, end = text.partition("..")
    if not dots:
        raise InputError(
            f"{flag}: expected FROM..TO, such as 2026-01-05T09:00..2026-01-05T10:00, got {text!r}"
        )
    times = parse_time(flag, start), parse_time(flag, end)
    if times[0] >= times[1]:
        raise InputError(f"{flag}: the range ends before it begins: {text!r}")
    return times


def parse_duration(flag: str, text: str) -> float:
    """Seconds, from the likes of 90s, 2h or 1h30m."""
    typed = text.strip().lower()
    if typed != "0" and (not typed or _PART.sub("", typed)):
        raise InputError(f"{flag}: expected a length of time such as 30m, 2h or 1d, got {text!r}")
    return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(typed))


def unquoted(text: str) -> str:
    """An id may be pasted with the quotes that JSON and CSV put around it."""
    return text.strip().strip("\"'")


def as_id(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) and int(text) < 2**64 else None


def parse_id(text: str, of: str) -> int:
    if (number := as_id(unquoted(text))) is None:
        raise InputError(f"expected the id of {of}, which is a number, got {text!r}")
    return number
