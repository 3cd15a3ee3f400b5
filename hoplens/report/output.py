"""Where a report is written."""

import os
import secrets
import sys
from pathlib import Path

from hoplens_schemas.errors import InputError

STDOUT = "-"


def check_output(place: str, *, stdout: bool = True) -> None:
    """Refuse a place that cannot be written, or that holds something else, before any work is done."""
    if place == STDOUT:
        if not stdout:
            raise InputError("--report: expected a file, since the summary goes to standard output")
        return
    path = Path(place).expanduser()
    try:
        if path.is_dir():
            raise InputError(
                f"{path}: a folder; give a file name for the report, such as {path / 'report.html'}"
            )
        if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
            with path.open("rb") as file:
                if file.read(14).lower() not in (b"", b"<!doctype html"):
                    raise InputError(f"{path}: exists and is no report, so it is not overwritten")
        if not path.exists() or path.is_file():
            folder = next(parent for parent in path.resolve().parents if parent.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise InputError(f"{path}: cannot write the report: {folder} is no writable folder")
    except OSError as error:
        raise InputError(f"{path}: cannot write the report: {error.strerror}") from error


def write_output(place: str, page: str) -> None:
    """A file is replaced in one step, so that a failure leaves the old report whole."""
    data = page.encode()
    if place == STDOUT:
        sys.stdout.buffer.write(data)
        return
    path = Path(place).expanduser()
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".hoplens-{secrets.token_hex(4)}")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write the report: {error.strerror}") from error
