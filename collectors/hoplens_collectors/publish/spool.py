"""Messages kept on disk while Kafka is away."""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

from hoplens_collectors.publish import metrics, recording
from hoplens_collectors.publish.outlet import Letter
from hoplens_schemas.errors import InputError

DEFAULT_CAP_MB = 1024
_HEAD = struct.Struct("<qIHH")  # created_ns, rows, and the sizes of topic and source
_SEGMENT = re.compile(r"[0-9]+-[0-9]+-[0-9]{1,18}\.spool")
_TALLY = "in-memory"
"""A slot's file with the number of rows that its collector holds in memory alone."""

log = logging.getLogger(__name__)


class Spool:
    """A folder of segments, each named TIME-PID-ROWS.spool. Past the cap the oldest are dropped.

    Collectors on one machine share a folder per Kafka address. Each locks one numbered slot in it, and
    takes over what ended collectors left.
    """

    def __init__(self, address: str) -> None:
        self._cap_bytes = _cap_mb() * 1_000_000
        self._root = _base() / hashlib.sha256(address.encode()).hexdigest()[:16]
        self._guard = threading.Lock()
        self._sizes: dict[Path, int] = {}
        self._in_hand: Path | None = None
        self._slot: int | None = None
        self._tally: int | None = None
        self.folder = self._root
        try:
            self._claim()
        except OSError as error:
            log.warning("%s: %s. Set HOPLENS_SPOOL_DIR, or rows are lost while Kafka is away", *_why(error))

    @property
    def was_reached(self) -> bool:
        """Whether a collector on this machine has ever reached this address."""
        return os.path.exists(self._root / "reached")

    def note_reached(self) -> None:
        with contextlib.suppress(OSError):
            (self._root / "reached").touch()

    def note_in_memory(self, rows: int) -> None:
        """If this collector is killed, the next one counts these rows as dropped."""
        if self._tally is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._tally, rows.to_bytes(8, "little"), 0)

    def add(self, letters: list[Letter]) -> None:
        rows = sum(letter.rows for letter in letters)
        path = self.folder / f"{letters[0].created_ns:020d}-{os.getpid()}-{rows}.spool"
        data = recording.SIGNATURE + b"".join(recording.frame(_pack(letter)) for letter in letters)
        with self._guard:
            while sum(self._sizes.values()) + len(data) > self._cap_bytes:
                # The segment that is being sent will arrive, so dropping it would only miscount.
                oldest = min(self._sizes.keys() - {self._in_hand}, default=None)
                if oldest is None:
                    break
                log.warning("the spool is full (HOPLENS_SPOOL_MB); dropped its oldest %d rows", _rows(oldest))
                metrics.DROPPED.labels("spool_full").inc(_rows(oldest))
                self._remove(oldest)
            try:
                path.write_bytes(data)
                self._sizes[path] = len(data)
            except OSError as error:
                log.warning("%s: %s; dropped %d rows", path, error.strerror, rows)
                metrics.DROPPED.labels("spool_failed").inc(rows)
                self._remove(path)
            metrics.SPOOL_BYTES.set(sum(self._sizes.values()))

    def oldest(self) -> tuple[Path, list[Letter]] | None:
        with self._guard:
            path = self._in_hand = min(self._sizes, default=None)
            if path is None:
                return None
            letters = []
            try:
                for data in recording.read_frames(path):
                    letters.append(_unpack(data))
            except InputError as error:
                log.warning("%s", error)
            except (struct.error, UnicodeDecodeError):
                log.warning("%s: not a file that a spool wrote", path)
        if (lost := _rows(path) - sum(letter.rows for letter in letters)) > 0:
            metrics.DROPPED.labels("spool_failed").inc(lost)
        return path, letters

    def remove(self, path: Path) -> None:
        with self._guard:
            self._remove(path)

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def close(self) -> None:
        for opened in (self._tally, self._slot):
            if opened is not None:
                os.close(opened)
        self._tally = self._slot = None

    def _remove(self, path: Path) -> None:
        self._sizes.pop(path, None)
        with contextlib.suppress(OSError):
            path.unlink()
        metrics.SPOOL_BYTES.set(sum(self._sizes.values()))

    def _claim(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder, lock in self._free_slots():
            _count_killed(folder / _TALLY)
            if self._slot is None:
                self.folder, self._slot = folder, lock
                continue
            for path in folder.glob("*.spool"):
                path.rename(self.folder / path.name)
            os.close(lock)
        segments = (path for path in self.folder.iterdir() if _SEGMENT.fullmatch(path.name))
        self._sizes = {path: path.stat().st_size for path in segments}
        metrics.SPOOL_BYTES.set(sum(self._sizes.values()))
        self._tally = os.open(self.folder / _TALLY, os.O_CREAT | os.O_WRONLY, 0o600)

    def _free_slots(self) -> Iterator[tuple[Path, int]]:
        number = 0
        while self._slot is None or (self._root / str(number)).is_dir():
            folder = self._root / str(number)
            folder.mkdir(exist_ok=True)
            lock = os.open(folder, os.O_RDONLY)
            number += 1
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
            else:
                yield folder, lock


def _count_killed(tally: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        with tally.open("rb") as file:
            rows = int.from_bytes(file.read(8), "little")
        tally.unlink()
        if rows:
            log.warning("a collector was killed with %d rows that Kafka had not confirmed", rows)
            metrics.DROPPED.labels("killed").inc(rows)


def _why(error: OSError) -> tuple[str, str | None]:
    return f"no spool in {error.filename}", error.strerror


def _rows(segment: Path) -> int:
    return int(segment.stem.rpartition("-")[2])


def _base() -> Path:
    if folder := os.environ.get("HOPLENS_SPOOL_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "hoplens/spool"


def _cap_mb() -> int:
    text = os.environ.get("HOPLENS_SPOOL_MB", "").strip() or str(DEFAULT_CAP_MB)
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise InputError(f"HOPLENS_SPOOL_MB: expected a whole number of megabytes, got {text!r}")
    return int(text)


def _pack(letter: Letter) -> bytes:
    topic, source = letter.topic.encode(), letter.source.encode()
    return _HEAD.pack(letter.created_ns, letter.rows, len(topic), len(source)) + topic + source + letter.value


def _unpack(data: bytes) -> Letter:
    created_ns, rows, topic_size, source_size = _HEAD.unpack_from(data)
    source_at = _HEAD.size + topic_size
    value_at = source_at + source_size
    topic, source = data[_HEAD.size : source_at].decode(), data[source_at:value_at].decode()
    return Letter(topic, source, created_ns, rows, data[value_at:])
