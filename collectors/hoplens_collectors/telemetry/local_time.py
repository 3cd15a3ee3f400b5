"""Finds out that a log whose times have no zone was written in local time, by the captures beside it."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime

from hoplens_collectors.sampling.text_file import TextFile
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError

Span = tuple[int, int]
CaptureSpan = Callable[[], Span | None]
"""Gives the times of the captures' first and last packet, where they are known."""

_MINUTE = 60 * SECOND
_OFFSETS = [minutes * _MINUTE for minutes in (*range(-12 * 60, 14 * 60 + 1, 30), 345) if minutes]
_WRITING_NS = 3 * SECOND
"""A tool writes a sample this soon after it has taken it."""
_log = logging.getLogger(__name__)


def offset_of(file: TextFile, samples: Span, capture_span: CaptureSpan) -> int:
    """What to take off the file's times, which were read as UTC.

    That the samples would cover the captures in some zone is only a hint, since they may be of another hour.
    It is settled if the file was also last written at the time of its last sample in that zone.
    """
    if not file.zone_assumed or (captures := capture_span()) is None:
        return 0
    first, last = samples
    stale_ns = round(file.settings.max_age_s * SECOND)

    def covers(offset: int) -> bool:
        return first - offset <= captures[1] and captures[0] <= last - offset + stale_ns

    def doubt(offset: int) -> tuple[bool, int]:
        return offset % (60 * _MINUTE) > 0, abs(first + last - 2 * offset - sum(captures))

    fitting = list(filter(covers, _OFFSETS))
    if written := next((offset for offset in fitting if abs(last - offset - file.time_ns) <= _WRITING_NS), 0):
        # A file cannot be older than its samples, but one in UTC may have been copied at just that time.
        if written < 0 and covers(0):
            raise InputError(
                f"{file.path}: its times seem to be local, at UTC{_text(written)}. "
                f'Set telemetry.timezone in the site file to "{_text(written)}", or to "UTC" if they are not'
            )
        _log.warning(
            "%s: its times are read as UTC%s, which fits the captures and when the file was written. "
            "If that is wrong, set telemetry.timezone",
            file.path,
            _text(written),
        )
    elif not covers(0):
        hint = ""
        if fitting:
            likely = _text(min(fitting, key=doubt))
            hint = f'. They are probably local, at UTC{likely}: set telemetry.timezone = "{likely}"'
        message = "%s joins to no request: read as UTC, its times are %s, and the captures' are %s%s"
        _log.warning(message, file.path, span_text(samples), span_text(captures), hint)
    return written


def span_text(span: Span) -> str:
    return " to ".join(f"{datetime.fromtimestamp(ns // SECOND, UTC):%Y-%m-%d %H:%M:%S}" for ns in span)


def _text(offset: int) -> str:
    hours, minutes = divmod(abs(offset) // _MINUTE, 60)
    return f"{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}"
