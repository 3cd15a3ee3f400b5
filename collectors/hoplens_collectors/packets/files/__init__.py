"""Reading pcap and pcapng: a file, compressed or not, a folder of rotated files, or standard input."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from hoplens_collectors.packets.files import pcap, pcapng
from hoplens_collectors.packets.files.window import STDIN, Damage, Window
from hoplens_collectors.packets.frames import Frames
from hoplens_schemas.errors import InputError

log = logging.getLogger(__name__)

_BLOCK_BYTES = 8 << 20
_PEEK_BYTES = 1 << 16


def read_capture(location: str, progress: Callable[[int], None] | None = None) -> Iterator[Frames]:
    """Blocks of frames. A file that is no capture is refused at once; `progress` gets the bytes read."""
    if location == STDIN:
        return _blocks(_open(location, progress))
    files = _capture_files(location)
    return (frames for file in files for frames in _blocks(_open(str(file), progress)))


def _capture_files(location: str) -> list[Path]:
    """The file itself, or a folder's captures in the order of their first frames."""
    path = Path(location)
    if not path.is_dir():
        # A pipe can be opened only once.
        if path.is_file() or not path.exists():
            _open(location).close()
        return [path]
    starts = {}
    for file in sorted(path.iterdir()):
        if file.is_file() and not file.name.startswith("."):
            try:
                starts[file] = _first_time(file)
            except InputError as error:
                log.warning("%s; skipped", error)
    if not starts:
        raise InputError(f"{location}: this folder holds no pcap or pcapng file")
    return sorted(starts, key=starts.__getitem__)


def _open(location: str, progress: Callable[[int], None] | None = None, size: int = _BLOCK_BYTES) -> Window:
    window = Window(location, size, progress)
    window.need(pcap.HEADER_BYTES, patient=False)
    magic = window.peek(4)
    if magic in pcap.MAGICS or magic == pcapng.MAGIC:
        return window
    window.close()
    found = f"it starts with {magic!r}" if magic else window.failure or "it is empty"
    raise InputError(f"{window.name}: not a pcap or pcapng capture: {found}")


def _parse(window: Window) -> Iterator[Frames]:
    return pcapng.read(window) if window.peek(4) == pcapng.MAGIC else pcap.read(window)


def _blocks(window: Window) -> Iterator[Frames]:
    count = 0
    with closing(window):
        try:
            for frames in _parse(window):
                count += len(frames.index)
                yield frames
            problem = window.failure or ("it is cut short" if len(window) else None)
        except Damage as damage:
            problem = f"{damage}, so the rest is not read"
        if problem:
            log.warning(
                "%s: at byte %d, %s. Its %d whole packets are kept",
                window.name,
                window.position,
                problem,
                count,
            )


def _first_time(file: Path) -> list[int]:
    """That of its first frame, if it has one."""
    with closing(_open(str(file), size=_PEEK_BYTES)) as window, suppress(Damage):
        for frames in _parse(window):
            if len(frames.index):
                return [int(frames.index["time"][0])]
    return []
