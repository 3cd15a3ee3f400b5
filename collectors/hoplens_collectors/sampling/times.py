"""Times as tools print them and spreadsheets rewrite them."""

import logging
import re
import time
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import cached_property

from hoplens_collectors.sampling.text_file import TextFile
from hoplens_schemas.clock import SECOND
from hoplens_schemas.site.telemetry import zone_of

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = (
    r"(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[AP]M)?"
    r"\s*(?P<zone>Z|[A-Z]{3,5}|[+-]\d\d(?::?\d\d)?)?"
)
_DATE = r"(?P<a>\d{1,4})(?P<mark>[-/. ]) ?(?P<b>\d{1,2}|[A-Z]{3,9})[-/. ] ?(?P<c>\d{1,4})"
_WEEKDAY = r"(?:[A-Z]{2,9}[.,]?\s+)?"
_FORMS = [
    re.compile(form, re.IGNORECASE | re.ASCII)
    for form in (
        rf"{_WEEKDAY}{_DATE}[T_, ]+{_CLOCK}",
        rf"(?P<a>\d{{4}})(?P<b>\d\d)(?P<c>\d\d)[T_ ]+{_CLOCK}",
        rf"{_WEEKDAY}(?P<b>[A-Z]{{3,9}})\s+(?P<a>\d{{1,2}}),?\s+(?P<c>\d{{4}}),?\s+{_CLOCK}",
        rf"{_WEEKDAY}(?P<b>[A-Z]{{3}})\s+(?P<a>\d{{1,2}})\s+{_CLOCK}\s+(?P<c>\d{{4}})",
        rf"{_WEEKDAY}(?P<a>\d{{1,2}})\.?\s+(?P<b>[A-Z]{{3}})\s+{_CLOCK}\s+(?P<c>\d{{4}})",
    )
]
_EPOCH = re.compile(r"\d{9,19}(?:\.\d+)?", re.ASCII)
_SERIAL = re.compile(r"\d{5}[.,]\d{5,}", re.ASCII)
_SERIAL_ZERO = datetime(1899, 12, 30)
_SHORT_DATE = re.compile(r"(?<![\w/.-])(\d\d?)[-/ ](\d\d?)[-/ ]\d{2,4}[T_, ]+\d\d?:")
_FOREIGN_DATE = re.compile(
    r"(?=.*\d{4})(?:\d|[^\W\d]{1,3}[.,]? ).{6,24}\d:\d\d:\d\d(?: [A-Z]{2,5})*(?: \d{4})?"
)
# Hours east of UTC, for the names that `date` prints. CST and IST are missing, since each has three meanings.
_ZONES = {
    name: timezone(timedelta(hours=hours))
    for hours, names in {
        -10: "HST",
        -9: "AKST",
        -8: "PST AKDT",
        -7: "MST PDT",
        -6: "MDT",
        -5: "EST CDT",
        -4: "EDT AST",
        -3: "ADT",
        0: "Z UTC GMT WET",
        1: "CET WEST BST WAT",
        2: "CEST EET SAST CAT",
        3: "EEST MSK EAT IDT",
        5: "PKT",
        7: "WIB",
        8: "HKT SGT AWST",
        9: "JST KST",
        9.5: "ACST",
        10: "AEST",
        10.5: "ACDT",
        11: "AEDT",
        12: "NZST",
        13: "NZDT",
    }.items()
    for name in names.split()
}
_LAST_YEAR = 2200
_LONGEST = 100
_log = logging.getLogger(__name__)


def is_time(text: str) -> bool:
    return bool(_match(text.strip()) or _EPOCH.fullmatch(text.strip()))


def date_line(line: str) -> str | None:
    """The time, if the line is one that `date` printed. It may be in a language that cannot be read."""
    text = line.strip("#=-[] \t")
    return text if len(text) <= _LONGEST and (is_time(text) or _FOREIGN_DATE.fullmatch(text)) else None


def epoch_ns(text: str) -> int:
    """A Unix time in seconds, ms, µs or ns, told apart by its size."""
    try:
        number = Decimal(text)
        nanoseconds = next((number * 10**k for k in (9, 6, 3) if number < 10 ** (20 - k)), number)
    except ArithmeticError:
        raise ValueError(f"expected a Unix time, got {text!r:.40}") from None
    if not 1 <= nanoseconds < (_LAST_YEAR - 1970) * 365 * 86_400 * SECOND:
        raise ValueError(f"the time {text!r:.40} is out of range")
    return int(nanoseconds)


class Times:
    """Reads the times of one file."""

    def __init__(self, file: TextFile, *, by_locale: bool = False) -> None:
        """`by_locale` says that the tool follows the locale, where AM and PM go with month/day/year."""
        self.zone = zone_of(file.settings.timezone) if file.settings.timezone else UTC
        self._file = file
        self._by_locale = by_locale
        self._latest = 0

    def parse(self, text: str, *, rising: bool = False) -> int:
        """Nanoseconds. With `rising`, the hour that the end of summer time repeats is told by its order."""
        text = text.strip()
        if _EPOCH.fullmatch(text):
            return epoch_ns(text)
        if _SERIAL.fullmatch(text):
            milliseconds = round(float(text.replace(",", ".")) * 86_400_000)
            moment = self._placed(_SERIAL_ZERO + timedelta(seconds=milliseconds // 1000), None)
            fraction = milliseconds % 1000 * 1_000_000
        else:
            moment, fraction = self._moment(text)
        seconds = round(moment.timestamp())
        if seconds <= 0:
            raise ValueError(f"{text!r} is no possible time")
        if rising and seconds < self._latest - 60:
            seconds = round(moment.replace(fold=1).timestamp())
        self._latest = seconds
        return seconds * SECOND + fraction

    def written(self) -> datetime:
        """When the file was last written, on the clock that its times are read by."""
        return datetime.fromtimestamp(self._file.time_ns // SECOND, self.zone)

    def _moment(self, text: str) -> tuple[datetime, int]:
        parts = _match(text)
        if parts is None or parts["second"] is None:
            raise ValueError(
                f"expected a date and a time with seconds, such as 2025/03/15 13:57:59.791, got {text!r:.60}"
                " (`date +%s.%N` prints one, and a spreadsheet keeps them if the column is imported as text)"
            )
        hour = int(parts["hour"])
        if parts["half"]:
            hour = hour % 12 + (12 if parts["half"].upper() == "PM" else 0)
        year, month, day = self._date(parts, text)
        try:
            if not 1970 < year < _LAST_YEAR:
                raise ValueError
            moment = datetime(year, month, day, hour, int(parts["minute"]), int(parts["second"]))
        except ValueError:
            raise ValueError(f"{text!r} is no possible time") from None
        return self._placed(moment, parts["zone"]), int((parts["fraction"] or "0")[:9].ljust(9, "0"))

    def _placed(self, moment: datetime, name: str | None) -> datetime:
        if name:
            return moment.replace(tzinfo=self._named_zone(moment, name.upper()))
        if not (self._file.settings.timezone or self._file.zone_assumed):
            self._file.zone_assumed = True
            if time.localtime().tm_gmtoff:
                hint = "if they are local, set telemetry.timezone"
                _log.warning("%s: its times are read as UTC; %s", self._file.path, hint)
        return moment.replace(tzinfo=self.zone)

    def _named_zone(self, moment: datetime, name: str) -> tzinfo:
        """The site's zone has the first say in what a name means."""
        if name[0] in "+-":
            return zone_of(name)
        for local in (moment.replace(tzinfo=self.zone, fold=fold) for fold in (0, 1)):
            if local.tzname() == name:
                return timezone(local.utcoffset() or timedelta())
        if name not in _ZONES:
            raise ValueError(
                f"the zone {name} is ambiguous or unknown: set telemetry.timezone in the site file to the "
                "zone that uses it, such as America/Chicago"
            )
        return _ZONES[name]

    def _date(self, parts: re.Match[str], text: str) -> tuple[int, int, int]:
        name = parts["b"][:3].lower()
        a, c = int(parts["a"]), int(parts["c"])
        if not name.isdigit() and name not in _MONTHS:
            raise ValueError(f"the month in {text!r} is not English: use `date +%s.%N`, or LC_ALL=C")
        b = int(name) if name.isdigit() else _MONTHS.index(name) + 1
        if len(parts["a"]) == 4:
            return a, b, c
        day_first = not name.isdigit() or parts["mark"] == "." or a == b or self._day_first
        if day_first is None and not (self._by_locale and parts["half"]):
            raise ValueError(
                f"{text!r} may be day/month or month/day: "
                'set telemetry.date_order to "day-first" or "month-first" in the site file'
            )
        return c + 2000 if c < 100 else c, *((b, a) if day_first else (a, b))

    @cached_property
    def _day_first(self) -> bool | None:
        """By a date that can be read in one way only, else by the site, else by the day of the file."""
        last = (0, 0)
        for _, text in self._file.pieces():
            for a, b in dict.fromkeys(_SHORT_DATE.findall(text)):
                last = int(a), int(b)
                if max(last) > 12:
                    return last[0] > 12
        if order := self._file.settings.date_order:
            return order == "day-first"
        day: date = self.written()
        return (
            None
            if day.day == day.month
            else {(day.day, day.month): True, (day.month, day.day): False}.get(last)
        )


def _match(text: str) -> re.Match[str] | None:
    if len(text) > _LONGEST or ":" not in text:
        return None
    return next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
