"""Where object code is kept: outside the installation, which may be read-only.

A file is the SHA-256 of the code, and then the code. One that does not check is made again.
"""

import contextlib
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_DIGEST_BYTES = 32
_WRITABLE_BY_OTHERS = 0o022


def stored(name: str, build: Callable[[], bytes]) -> bytes:
    """The code of this name. Of the processes that lack it, one builds it and the others wait."""
    files = [folder / f"{name}.bin" for folder in _folders()]
    for file in files:
        if code := _read(file):
            return code
    for file in files:
        try:
            lock = file.with_suffix(".lock").open("w")
        except OSError:
            continue
        with lock:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                return _read(file) or _write(file, build())
            finally:
                Path(lock.name).unlink(missing_ok=True)
    return build()


def _folders() -> Iterator[Path]:
    """The usual places, less those that another user controls. What lies there is run."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    places = [Path(home, "hoplens"), Path(tempfile.gettempdir(), f"hoplens-{os.geteuid()}")]
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        places.insert(0, Path(chosen, "hoplens"))
    for place in places:
        folder = place / "code"
        with contextlib.suppress(OSError):
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            if place.stat().st_uid not in (0, os.geteuid()):
                continue
            folder.mkdir(mode=0o755, exist_ok=True)
            status = folder.stat()
            if status.st_uid in (0, os.geteuid()) and not status.st_mode & _WRITABLE_BY_OTHERS:
                yield folder
                if os.access(folder, os.W_OK):
                    return


def _read(file: Path) -> bytes | None:
    try:
        content = file.read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(file: Path, code: bytes) -> bytes:
    # A cache that cannot be written costs time at the next start, and nothing else.
    with contextlib.suppress(OSError):
        file.write_bytes(hashlib.sha256(code).digest() + code)
    return code
