"""Where compiled code is kept.

Numba's own cache notices a change to the entry function's file alone. This one is keyed by all the
engine's source, and lives outside the installation, which may be read-only.
"""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import caching

_PACKAGE = Path(__file__).parents[1]
_COMPILED = ("jit", "files", "state", "wire", "transport", "app", "storage", "fabric")


@cache
def _fingerprint() -> str:
    files = [_PACKAGE / "loop.py", _PACKAGE / "frames.py"]
    files += [file for folder in _COMPILED for file in sorted((_PACKAGE / folder).glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


@cache
def cache_directory() -> Path | None:
    """The first of the usual places that can be written, and that no other user controls."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    places = [Path(home, "hoplens"), Path(tempfile.gettempdir(), f"hoplens-{os.geteuid()}")]
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        places.insert(0, Path(chosen, "hoplens"))
    for place in places:
        try:
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            if place.stat().st_uid in (0, os.geteuid()) and (place / _fingerprint()).is_dir():
                return place / _fingerprint()
            if place.stat().st_uid == os.geteuid() and os.access(place, os.W_OK):
                return place / _fingerprint()
        except OSError:
            continue
    return None


class _Locator(caching._CacheLocator):  # type: ignore[misc]
    def __init__(self, file: str) -> None:
        self._py_file = file

    def get_cache_path(self) -> str:
        return str(cache_directory())

    def get_source_stamp(self) -> str:
        return _fingerprint()

    def get_disambiguator(self) -> str:
        return "engine"

    @classmethod
    def from_function(cls, py_func: Any, py_file: str) -> "_Locator":
        return cls(py_file)


class _Store(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class EngineCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Store

    def save_overload(self, sig: Any, data: Any) -> None:
        # A cache that cannot be written costs time at the next start, and nothing else.
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)
