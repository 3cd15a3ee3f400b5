"""Where a publisher's messages go."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hoplens_collectors.publish import recording
from hoplens_schemas.errors import InputError


@dataclass(frozen=True)
class Letter:
    """An encoded message, with what is needed to send it."""

    topic: str
    source: str
    created_ns: int
    rows: int
    value: bytes


class Outlet(Protocol):
    def send(self, letters: list[Letter]) -> None: ...

    def problem(self) -> str | None: ...

    def close(self) -> None: ...


class FileOutlet:
    """Writes a recording. Each report reaches the file at once, so a killed collector loses none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            if path.is_file() and not recording.holds_nothing(path):
                raise InputError(f"{path}: --out would overwrite this file; remove it, or give another name")
            self._file = path.open("wb")
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        self._write(recording.SIGNATURE)

    def send(self, letters: list[Letter]) -> None:
        self._write(b"".join(recording.frame(letter.value) for letter in letters))

    def problem(self) -> str | None:
        return None

    def close(self) -> None:
        # Every write was flushed, so only one that has already failed can fail here.
        with contextlib.suppress(OSError):
            self._file.close()

    def _write(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}") from error
