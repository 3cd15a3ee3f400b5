"""Rows that wait on disk until all files are read and checked, so that memory does not follow their size."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from hoplens_collectors.sampling.columns import Integers
from hoplens_schemas.clock import END
from hoplens_schemas.errors import InputError

Kind = TypeVar("Kind", bound=Hashable)

ROWS_AT_ONCE = 10_000
_PIECES_A_WINDOW = 4
"""Each step of the stages, and each insert, has a fixed cost."""
_IN_MEMORY_BYTES = 4 << 20
_PACKED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


class _Piece(NamedTuple):
    first_ns: int
    offset: int
    size: int


class Spool(Generic[Kind]):
    """Tables with a column `time`, of several kinds. Whatever is added must be added before reading."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._pieces: list[tuple[Kind, _Piece]] = []

    def add(self, kind: Kind, table: pa.Table) -> None:
        table = by_time(table)
        for start in range(0, len(table), ROWS_AT_ONCE):
            piece, sink = table.slice(start, ROWS_AT_ONCE), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, piece.schema, options=_PACKED) as writer:
                writer.write_table(piece)
            try:
                offset, size = self._file.tell(), self._file.write(sink.getvalue())
                self._file.flush()
            except OSError as error:
                raise InputError(f"cannot keep the telemetry's rows in TMPDIR: {error.strerror}") from error
            self._pieces.append((kind, _Piece(int(times_of(piece)[0]), offset, size)))

    def as_added(self) -> Iterator[tuple[Kind, pa.Table]]:
        return ((kind, self._read(piece)) for kind, piece in self._pieces)

    def windows(self) -> Iterator[tuple[dict[Kind, list[pa.Table]], int]]:
        """All rows before some time, and that time, again and again. Only pieces that span it are held."""
        order = sorted(range(len(self._pieces)), key=lambda at: self._pieces[at][1].first_ns)
        ends = [self._pieces[at][1].first_ns for at in order[1:]]
        held: dict[int, pa.Table] = {}
        fresh = 0
        for at, end_ns in zip(order, [*ends, END], strict=False):
            held[at] = self._read(self._pieces[at][1])
            fresh += len(held[at])
            if fresh >= _PIECES_A_WINDOW * ROWS_AT_ONCE or end_ns == END:
                window: dict[Kind, list[pa.Table]] = defaultdict(list)
                for key, table in sorted(held.items()):
                    if count := int(np.searchsorted(times_of(table), end_ns)):
                        window[self._pieces[key][0]].append(table.slice(0, count))
                        held[key] = table.slice(count)
                held, fresh = {key: table for key, table in held.items() if len(table)}, 0
                yield window, end_ns

    def _read(self, piece: _Piece) -> pa.Table:
        self._file.seek(piece.offset)
        return pa.ipc.open_stream(self._file.read(piece.size), options=_ONE_THREAD).read_all()


def times_of(table: pa.Table) -> Integers:
    times: Integers = table["time"].to_numpy().view(np.int64)
    return times


def by_time(table: pa.Table) -> pa.Table:
    times = times_of(table)
    return table if (times[1:] >= times[:-1]).all() else table.take(np.argsort(times, kind="stable"))
