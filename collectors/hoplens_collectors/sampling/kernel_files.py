"""Reading sys/ and proc/, where any file may be missing, unreadable or not what it should be."""

import os
from collections.abc import Sequence

_BLOCK = 1 << 16
_MAX_BYTES = 64 << 20


def read_text(path: str) -> str | None:
    """The whole file without the white space around it."""
    blocks: list[bytes] = []
    size = 0
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            while size < _MAX_BYTES and (block := os.read(file, _BLOCK)):
                blocks.append(block)
                size += len(block)
        finally:
            os.close(file)
    except OSError:
        return None
    return b"".join(blocks).decode(errors="replace").strip()


def read_counts(folder: str, names: Sequence[bytes]) -> list[int | None]:
    """The counts in several files of one folder, which is looked up only once."""
    try:
        opened = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return [None] * len(names)
    try:
        return [read_count(name, opened) for name in names]
    finally:
        os.close(opened)


def read_count(path: str | bytes, folder: int | None = None) -> int | None:
    """A file that holds one number. Some hold `N/A (no PMA)` or -1 instead."""
    try:
        file = os.open(path, os.O_RDONLY, dir_fd=folder)
        try:
            count = int(os.read(file, 64))
        finally:
            os.close(file)
    except (OSError, ValueError):
        return None
    return count if count >= 0 else None


def list_folder(path: str) -> list[str]:
    try:
        return sorted(filter(str.isprintable, os.listdir(path)))
    except OSError:
        return []


def to_count(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 else None


def leading_number(text: str | None) -> float | None:
    """The 400 of `400 Gb/sec (4X NDR)`, or the 16.0 of `16.0 GT/s PCIe`."""
    word = (text or "").partition(" ")[0]
    return float(word) if to_count(word.replace(".", "", 1)) is not None else None
