"""Secrets come from the environment, or from a file that it names."""

import os
from pathlib import Path

from hoplens_schemas.errors import InputError


def secret(variable: str) -> str | None:
    """The value of `variable`, else the first line of the file named by `variable`_FILE."""
    if value := os.environ.get(variable):
        return value
    path = file_named_by(f"{variable}_FILE")
    return None if path is None else Path(path).read_text("utf-8-sig", "replace").partition("\n")[0]


def file_named_by(variable: str) -> str | None:
    """The path in `variable`, once it is known to be readable."""
    path = os.environ.get(variable) or None
    if path is not None:
        try:
            Path(path).open("rb").close()
        except OSError as error:
            raise InputError(f"{variable}: {path}: {error.strerror}") from error
    return path
