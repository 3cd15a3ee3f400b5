"""A sliding window over the bytes of a file or pipe, decompressed."""

import bz2
import gzip
import io
import lzma
import select
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from backports import zstd
from numpy.typing import NDArray

from hoplens_schemas.errors import InputError

STDIN = "-"
MAX_RECORD_BYTES = 64 << 20
MAX_WINDOW_BYTES = 128 << 20
"""What a compressed file may ask its decompressor to remember. `zstd --long` asks this much, `xz -9` half."""
_XZ_STATE_BYTES = 1 << 20


class _Xz:
    """lzma.open has no limit on memory."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._stream = lzma.LZMADecompressor(memlimit=MAX_WINDOW_BYTES + _XZ_STATE_BYTES)

    def readinto1(self, buffer: Any) -> int:
        while True:
            more = b""
            if self._stream.eof:
                # Another stream may follow, after zeros.
                more = self._stream.unused_data.lstrip(b"\0")
                while not more and (read := self._file.read1()):
                    more = read.lstrip(b"\0")
                if not more:
                    return 0
                self._stream = lzma.LZMADecompressor(memlimit=MAX_WINDOW_BYTES + _XZ_STATE_BYTES)
            elif self._stream.needs_input and not (more := self._file.read1()):
                raise EOFError
            if data := self._stream.decompress(more, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


def _open_zstd(file: Any) -> Any:
    limit: dict[int, int] = {zstd.DecompressionParameter.window_log_max: MAX_WINDOW_BYTES.bit_length() - 1}
    return zstd.open(file, options=limit)


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # a skippable frame, which pzstd writes first
    b"BZh": bz2.open,
    b"\xfd7zXZ": _Xz,
}
# A decompressor that meets damage loses what it made in that call, so calls are kept small.
_COMPRESSED_STEP_BYTES = 1 << 16
_PIPE_PATIENCE_S = 0.05


class Damage(Exception):
    """A capture's framing is broken, so nothing after this place can be found."""


class _Source(io.RawIOBase):
    """A file whose first bytes can be looked at, even if it is a pipe."""

    def __init__(self, file: Any, progress: Callable[[int], None] | None) -> None:
        self.file = file
        self._progress = progress
        self.head = b""
        while len(self.head) < 6 and (more := file.read(6 - len(self.head))):
            self.head += more

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.head:
            count = min(len(buffer), len(self.head))
            buffer[:count], self.head = self.head[:count], self.head[count:]
        else:
            count = self.file.readinto(buffer)
        if self._progress:
            self._progress(count)
        return count


class Window:
    def __init__(self, location: str, size: int, progress: Callable[[int], None] | None) -> None:
        self.name = "standard input" if location == STDIN else location
        self.position = 0
        """Of the window's first byte in the decompressed stream."""
        self.failure: str | None = None
        """Why reading stopped before the end, if it did."""
        try:
            file = io.FileIO(sys.stdin.fileno(), closefd=False) if location == STDIN else io.FileIO(location)
            self._source = _Source(file, progress)
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}") from error
        opener = next((o for magic, o in _DECOMPRESSORS.items() if self._source.head.startswith(magic)), None)
        self._read = opener(io.BufferedReader(self._source)).readinto1 if opener else self._source.readinto
        self._step = _COMPRESSED_STEP_BYTES if opener else MAX_RECORD_BYTES
        self._pipe = not file.seekable()
        self._buffer = np.empty(size, np.uint8)
        self._start = self._stop = 0
        self._ended = False

    def __len__(self) -> int:
        return self._stop - self._start

    @property
    def data(self) -> NDArray[np.uint8]:
        return self._buffer[self._start : self._stop]

    def peek(self, count: int) -> bytes:
        return self.data[:count].tobytes()

    def consume(self, count: int) -> None:
        self._start += count
        self.position += count

    def need(self, count: int, *, patient: bool = True) -> bool:
        """Hold at least this many bytes, or say that there are no more. `patient` reads all that fits."""
        if len(self) >= count:
            return True
        kept = self.data
        if count > len(self._buffer):
            self._buffer = np.empty(count, np.uint8)
        self._buffer[: len(kept)] = kept
        self._start, self._stop = 0, len(kept)
        while not self._ended and self._stop < len(self._buffer):
            if len(self) >= count and not (patient and self._more_at_hand()):
                break
            self._read_some()
        return len(self) >= count

    def close(self) -> None:
        self._source.file.close()

    def _more_at_hand(self) -> bool:
        return not self._pipe or bool(select.select([self._source.file], [], [], _PIPE_PATIENCE_S)[0])

    def _read_some(self) -> None:
        count = 0
        try:
            count = self._read(self._buffer[self._stop : self._stop + self._step].data)
        except EOFError:
            self.failure = "its compressed data is cut short"
        except (OSError, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
            self.failure = f"it cannot be read further ({error})"
            if "memory" in str(error).lower():
                self.failure = f"it needs a window of over {MAX_WINDOW_BYTES >> 20} MB; decompress it first"
        self._stop += count
        self._ended = not count
