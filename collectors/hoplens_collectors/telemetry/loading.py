"""From a file or pipe, perhaps gzipped, to text that can be read again and again."""

import gzip
import json
import os
import re
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from hoplens_collectors.sampling.text_file import TextFile
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.telemetry import Telemetry

MAX_TEXT_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_COLOUR = 64


class NotTextError(InputError):
    """The file is binary."""


@contextmanager
def load_text(path: Path, settings: Telemetry) -> Iterator[TextFile]:
    """It is copied aside, since a pipe can be read only once and a tool may still be adding to its file."""
    with tempfile.NamedTemporaryFile() as copy:
        try:
            time_ns, encoding = _copy(path, copy)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
        yield TextFile(path, partial(_blocks, copy.name, encoding), time_ns, settings)


def _copy(path: Path, copy: IO[bytes]) -> tuple[int, str]:
    """Returns when the file was last written, and its encoding."""
    with path.open("rb") as raw:
        status = os.fstat(raw.fileno())
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        head = stream.peek(4096)[:4096]
        if "\0" in head.decode(encoding := json.detect_encoding(head), "replace"):
            raise NotTextError(f"{path}: not text")
        for block in iter(partial(stream.read, _BLOCK_BYTES), b""):
            if max(copy.tell() + len(block), status.st_size) > MAX_TEXT_BYTES:
                limit = f"{MAX_TEXT_BYTES / 2**30:g} GiB"
                raise InputError(f"{path}: over {limit} of text; split it into a folder of files")
            try:
                copy.write(block)
                copy.flush()
            except OSError as error:
                raise InputError(f"{path}: cannot copy it to TMPDIR: {error.strerror}") from error
    return status.st_mtime_ns if stat.S_ISREG(status.st_mode) else time.time_ns(), encoding


def _blocks(path: str, encoding: str) -> Iterator[str]:
    """Without a terminal's colours and a spreadsheet's spaces."""
    rest = ""
    with open(path, encoding=encoding, errors="replace") as file:
        for block in iter(partial(file.read, _BLOCK_BYTES), ""):
            text = (rest + block).replace("\N{NO-BREAK SPACE}", " ")
            text = _COLOUR.sub("", text) if "\x1b" in text else text
            at = text.rfind("\x1b", -_LONGEST_COLOUR)
            text, rest = (text, "") if at < 0 else (text[:at], text[at:])
            yield text
    yield rest
