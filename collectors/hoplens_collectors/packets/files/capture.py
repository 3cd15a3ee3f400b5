"""One tap's capture: a file, several files, a folder, a pattern, or a pipe."""

import glob
import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.files import pcap, pcapng
from hoplens_collectors.packets.files.directions import clock_leads
from hoplens_collectors.packets.files.interleave import Source, interleave
from hoplens_collectors.packets.files.window import STDIN, Damage, Window
from hoplens_collectors.packets.frames import NO_FRAMES, Frames, join
from hoplens_collectors.packets.wire.summary import headers_of
from hoplens_schemas.clock import BEGINNING, MICROSECOND, MILLISECOND
from hoplens_schemas.errors import InputError

log = logging.getLogger(__name__)

Location = str | tuple[str, ...]
Progress = Callable[[int], None]

_BLOCK_BYTES = 8 << 20
_PEEK_BYTES = 1 << 16
_HEAD_FRAMES = 256
_HEAD_BYTES = 160
# Two programs that capture on one interface give a packet nearly the same time.
_SAME_PLACE_NS = 20 * MICROSECOND


@dataclass
class File:
    path: str
    head: Frames = field(repr=False)
    """Its first frames, cut short."""
    end_ns: int = BEGINNING
    """The time of its last frame that has been read."""

    @property
    def start_ns(self) -> int:
        return int(self.head.index["time"][0]) if len(self.head) else BEGINNING

    @cached_property
    def fingerprint(self) -> int:
        """The same for a copy, also one that is renamed, compressed, converted or has grown."""
        index = self.head.index
        facts = np.stack([index["time"] // MICROSECOND, index["length"]]).astype("<i8").tobytes()
        return int.from_bytes(hashlib.sha256(facts + self.head.data.tobytes()).digest()[:8])


def is_pipe(location: Location) -> bool:
    if not isinstance(location, str):
        return False
    path = Path(location)
    return location == STDIN or (path.exists() and not (path.is_file() or path.is_dir()))


def paths_of(location: Location) -> list[str]:
    """The files that a location stands for. A name that is no file's is tried as a shell pattern."""
    paths = []
    for name in [location] if isinstance(location, str) else location:
        for path in map(Path, [name] if Path(name).exists() else sorted(glob.glob(name)) or [name]):
            inside = sorted(path.iterdir()) if path.is_dir() else None
            paths += [path] if inside is None else [p for p in inside if p.is_file() and p.name[0] != "."]
    return [str(path) for path in paths]


class Capture:
    """Making one refuses what is no capture. Files can be read many times, and a pipe once."""

    def __init__(self, location: Location, progress: Progress | None = None, *, live: bool = False) -> None:
        """With `live`, a pipe's times are to stay near the clock that stamps them."""
        self.is_pipe = is_pipe(location)
        self.is_live = live and self.is_pipe
        self._said: set[str] = set()
        self._leads: dict[str, int] = {}
        self._progress = progress
        if self.is_pipe:
            self.files = [File(str(location), NO_FRAMES)]
            self._piped = self._read(self.files[0], progress)
            return
        self.files = sorted(_files(location), key=lambda file: file.start_ns)
        if len(self.files) > 1:
            _check_one_place(self.files)
            self._find_leads()

    def await_pipe(self) -> None:
        """Read a pipe's first block, so that it has a fingerprint as files do."""
        if self.is_pipe:
            first = list(islice(self._piped, 1))
            self.files[0].head, self._piped = _head(iter(first)), chain(first, self._piped)

    def span(self) -> tuple[int, int] | None:
        """The times of its first and last frame, for which the last file is read. None for a pipe."""
        files = [file for file in self.files if len(file.head)]
        if self.is_pipe or not files:
            return None
        for _ in self._read(files[-1], None):
            pass
        return files[0].start_ns, files[-1].end_ns

    def blocks(self, *, again: bool = False) -> Iterator[Frames]:
        """All frames in order of time, each once. A read that is done `again` shows no progress."""
        if self.is_pipe:
            return self._piped
        progress = None if again else self._progress
        if len(self.files) == 1:
            return self._read(self.files[0], progress)
        sources = [
            Source(file.path, file.start_ns - self._leads.get(file.path, 0), self._read(file, progress))
            for file in self.files
        ]
        return interleave(sources, self._say)

    def _find_leads(self) -> None:
        by_path = {file.path: file for file in self.files}
        heads = {path: file.head for path, file in by_path.items()}
        self._leads = clock_leads(heads, lambda path: self._beginning(by_path[path]))
        for path, lead in islice(self._leads.items(), 1):
            self._say(
                f"{path}: its clock is {lead / MILLISECOND:+.1f} ms from the other direction's, if the "
                "tap is next to the servers; its times are corrected by that"
            )

    def _beginning(self, file: File) -> Frames:
        """A compressed file's first block is small."""
        return join([join([frames]) for frames in islice(self._read(file, None), 2)])

    def _read(self, file: File, progress: Progress | None) -> Iterator[Frames]:
        count = 0
        with closing(_open(file.path, progress)) as window:
            try:
                for frames in _parse(window):
                    count += len(frames)
                    if len(frames):
                        file.end_ns = int(frames.index["time"][-1])
                    if file.path in self._leads:
                        frames.index["time"] -= self._leads[file.path]
                    yield frames
                problem = window.failure or ("it is cut short" if len(window) else None)
            except Damage as damage:
                problem = f"{damage}, so the rest is not read"
            if problem:
                self._say(
                    f"{window.name}: at byte {window.position}, {problem}. Its {count} whole packets are kept"
                )

    def _say(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)


def _files(location: Location) -> Iterator[File]:
    """Among several files, one that is no capture is skipped."""
    paths, found = paths_of(location), False
    for path in paths:
        if not Path(path).is_file() and len(paths) > 1:
            raise InputError(
                f"{path}: no such file" if path != STDIN else "standard input cannot be one of several"
            )
        try:
            with closing(_open(path, size=_PEEK_BYTES)) as window:
                yield File(path, _head(_parse(window)))
                found = True
        except InputError as error:
            if len(paths) == 1 and not Path(str(location)).is_dir():
                raise
            log.warning("%s; skipped", error)
    if not found:
        name = location if isinstance(location, str) else " ".join(location)
        what = "this folder holds no" if Path(name[:4096]).is_dir() else "none of these is a"
        raise InputError(f"{name}: {what} pcap or pcapng file")


def _open(path: str, progress: Progress | None = None, size: int = _BLOCK_BYTES) -> Window:
    window = Window(path, size, progress)
    window.need(pcap.HEADER_BYTES, patient=False)
    magic = window.peek(4)
    if magic in pcap.MAGICS or magic == pcapng.MAGIC:
        return window
    window.close()
    found = f"it starts with {magic!r}" if magic else window.failure or "it is empty"
    raise InputError(f"{window.name}: not a pcap or pcapng capture: {found}")


def _parse(window: Window) -> Iterator[Frames]:
    return pcapng.read(window) if window.peek(4) == pcapng.MAGIC else pcap.read(window)


def _head(blocks: Iterator[Frames]) -> Frames:
    index = []
    contents: list[NDArray[np.uint8]] = []
    with suppress(Damage):
        for frames in blocks:
            index.append(frames.index[: _HEAD_FRAMES - len(contents)].copy())
            index[-1]["captured"] = np.minimum(index[-1]["captured"], _HEAD_BYTES)
            contents += [
                frames.data[at : at + size].copy() for at, size in index[-1][["offset", "captured"]].tolist()
            ]
            if len(contents) == _HEAD_FRAMES:
                break
    if not contents:
        return NO_FRAMES
    head = Frames(np.concatenate(contents), np.concatenate(index))
    head.index["offset"] = head.index["captured"].cumsum() - head.index["captured"]
    return head


def _check_one_place(files: Sequence[File]) -> None:
    """Refuse files that show the same packets, at the same time but not the same moments."""
    for first, second in pairwise(file for file in files if len(file.head)):
        if second.start_ns > first.head.index["time"][-1]:
            continue
        keys = [
            (headers["content"] ^ headers["sender"]) for headers in map(headers_of, (first.head, second.head))
        ]
        shared, here, there = np.intersect1d(keys[0], keys[1], return_indices=True)
        lags = abs(first.head.index["time"][here] - second.head.index["time"][there])[shared != 0]
        if len(lags) > 3 and np.median(lags) > _SAME_PLACE_NS:
            raise InputError(
                f"{first.path} and {second.path} hold the same packets at other times, so they are from two "
                "taps. Give each its own --tap, such as --tap edge=FILE --tap cluster=FILE"
            )
