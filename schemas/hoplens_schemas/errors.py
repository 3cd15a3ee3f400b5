"""The errors that users are meant to read."""

import re

# ClickHouse gives the cause only as text.
_FULL = re.compile("No space left on device|Disk quota exceeded|NOT_ENOUGH_SPACE|KEEP_FREE_SPACE")
_PATH = re.compile(r"(?:file|directory|directories|rename|mkdir)\W+(/[^'\"\]:,]+)")


class InputError(Exception):
    """Something the user gave is wrong. The message names the file, the place and the cause.

    The command line prints it without a traceback and exits 2.
    """


class UnreachableError(InputError):
    """A server does not answer. Unlike a refused password, this may pass."""


def full_disk(error: BaseException) -> str | None:
    """What to tell the user, if a full disk lies behind this error."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    text = " ".join(map(str, reversed(causes)))
    if not _FULL.search(text):
        return None
    paths = [*(getattr(cause, "filename", None) for cause in causes), *_PATH.findall(text)]
    path = next((str(path).partition("/store/")[0] for path in paths if path), None)
    place = (
        f"the disk that holds {path} is full"
        if path
        else "the disk of the database, the output or TMPDIR is full"
    )
    return f"{place}. What was stored before is kept; free some space and run the same command again"
