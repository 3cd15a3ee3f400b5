"""Times as tools print them and spreadsheets rewrite them."""

import logging
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from zoneinfo import ZoneInfo

from hoplens_collectors.sampling.text_file import TextFile
from hoplens_schemas.clock import SECOND

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = (
    r"(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[AP]M)?"
    r"\s*(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?"
)
_DATE = r"(?P<a>\d{1,4})(?P<mark>[-/. ]) ?(?P<b>\d{1,2}|[A-Z]{3,9})[-/. ] ?(?P<c>\d{1,4})"
_WEEKDAY = r"(?:[A-Z]{3,9},?\s+)?"
_FORMS = [
    re.compile(form, re.IGNORECASE | re.ASCII)
    for form in (
        rf"{_WEEKDAY}{_DATE}[T_, ]+{_CLOCK}",
        rf"{_WEEKDAY}(?P<b>[A-Z]{{3,9}})\s+(?P<a>\d{{1,2}}),?\s+(?P<c>\d{{4}}),?\s+{_CLOCK}",
        rf"{_WEEKDAY}(?P<b>[A-Z]{{3}})\s+(?P<a>\d{{1,2}})\s+{_CLOCK}\s+(?P<c>\d{{4}})",
    )
]
_EPOCH = re.compile(r"\d{9,19}(?:\.\d+)?", re.ASCII)
_SERIAL = re.compile(r"\d{5}[.,]\d{5,}", re.ASCII)
_SERIAL_ZERO = datetime(1899, 12, 30)
_LAST_YEAR = 2200
_LONGEST = 100
_log = logging.getLogger(__name__)


def is_time(text: str) -> bool:
    return bool(_match(text.strip()) or _EPOCH.fullmatch(text.strip()))


def epoch_ns(text: str) -> int:
    """A Unix time in seconds, ms, µs or ns, told apart by its size."""
    try:
        number = Decimal(text)
        nanoseconds = next((number * 10**k for k in (9, 6, 3) if number < 10 ** (20 - k)), number)
    except ArithmeticError:
        raise ValueError(f"expected a Unix time, got {text!r:.40}") from None
    if not 0 < nanoseconds < (_LAST_YEAR - 1970) * 365 * 86_400 * SECOND:
        raise ValueError(f"the time {text!r:.40} is out of range")
    return int(nanoseconds)


class Times:
    """Reads the times of one file. All of them together settle whether day or month comes first."""

    def __init__(self, file: TextFile, texts: Iterable[str], *, usually_month_first: bool = False) -> None:
        self._zone = ZoneInfo(file.settings.timezone) if file.settings.timezone else UTC
        self._path = file.path
        self._zone_in_doubt = not file.settings.timezone and time.localtime().tm_gmtoff != 0
        self._latest = 0
        dates = {
            (int(parts["a"]), int(parts["b"]))
            for parts in map(_match, map(str.strip, texts))
            if parts and len(parts["a"]) <= 2 and parts["b"].isdigit() and parts["mark"] != "."
        }
        self._day_first: bool | None = None
        if any(a > 12 for a, _ in dates) or any(b > 12 for _, b in dates):
            self._day_first = any(a > 12 for a, _ in dates)
        elif file.settings.date_order:
            self._day_first = file.settings.date_order == "day-first"
        elif usually_month_first and any(a != b for a, b in dates):
            self._day_first = False
            _log.warning("%s: dates are read as month/day; if not, set telemetry.date_order", file.path)

    def parse(self, text: str, *, rising: bool = False) -> int:
        """Nanoseconds. With `rising`, the hour that the end of summer time repeats is told by its order."""
        text = text.strip()
        if _EPOCH.fullmatch(text):
            return epoch_ns(text)
        if _SERIAL.fullmatch(text):
            milliseconds = round(float(text.replace(",", ".")) * 86_400_000)
            moment = (_SERIAL_ZERO + timedelta(seconds=milliseconds // 1000)).replace(tzinfo=self._zone)
            fraction = milliseconds % 1000 * 1_000_000
        else:
            moment, fraction = self._moment(text)
        seconds = round(moment.timestamp())
        if rising and seconds < self._latest - 60:
            seconds = round(moment.replace(fold=1).timestamp())
        self._latest = seconds
        return seconds * SECOND + fraction

    def _moment(self, text: str) -> tuple[datetime, int]:
        parts = _match(text)
        if parts is None or parts["second"] is None:
            raise ValueError(
                f"expected a date and a time with seconds, such as 2025/03/15 13:57:59.791, got {text!r:.60}"
                " (a spreadsheet keeps them if the column is imported as text)"
            )
        hour = int(parts["hour"])
        if parts["half"]:
            hour = hour % 12 + (12 if parts["half"].upper() == "PM" else 0)
        if self._zone_in_doubt and not parts["zone"]:
            self._zone_in_doubt = False
            _log.warning(
                "%s: its times are read as UTC; if they are local, set telemetry.timezone", self._path
            )
        year, month, day = self._date(parts, text)
        try:
            if not 1970 < year < _LAST_YEAR:
                raise ValueError
            zone = _zone(parts["zone"]) if parts["zone"] else self._zone
            moment = datetime(year, month, day, hour, int(parts["minute"]), int(parts["second"]), tzinfo=zone)
        except ValueError:
            raise ValueError(f"{text!r} is no possible time") from None
        return moment, int((parts["fraction"] or "0")[:9].ljust(9, "0"))

    def _date(self, parts: re.Match[str], text: str) -> tuple[int, int, int]:
        name = parts["b"][:3].lower()
        a, c = int(parts["a"]), int(parts["c"])
        b = int(name) if name.isdigit() else _MONTHS.index(name) + 1 if name in _MONTHS else 0
        if len(parts["a"]) == 4:
            return a, b, c
        day_first = not name.isdigit() or parts["mark"] == "." or a == b or self._day_first
        if day_first is None:
            raise ValueError(
                f"{text!r} may be day/month or month/day: "
                'set telemetry.date_order to "day-first" or "month-first" in the site file'
            )
        return c + 2000 if c < 100 else c, *((b, a) if day_first else (a, b))


def _match(text: str) -> re.Match[str] | None:
    if len(text) > _LONGEST:
        return None
    return next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)


def _zone(text: str) -> tzinfo:
    digits = text[1:].replace(":", "") if text[0] in "+-" else "0"
    offset = timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0))
    return timezone(-offset if text[0] == "-" else offset)
