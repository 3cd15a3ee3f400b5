"""What `benchmarks.fuzz` runs. Each target swallows its parser's refusal, and uses whatever is accepted."""

import ctypes
import json
import mmap
import os
import random
import re
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from hoplens.mitigate.incident import Incident, MalformedError
from hoplens.simulator import Scenario, simulate
from hoplens_collectors.host.interrupts import Interrupts
from hoplens_collectors.host.system import System
from hoplens_collectors.publish import recording
from hoplens_collectors.publish.spool import Spool
from hoplens_collectors.sampling.rows import AbsentError, to_table
from hoplens_collectors.storage.block import Disks
from hoplens_collectors.storage.nfs import NfsMounts
from hoplens_collectors.telemetry.files import read_telemetry
from hoplens_schemas import topics, wire
from hoplens_schemas.clock import END
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.site import Site, load_site
from hoplens_sql.store import Store
from hoplens_streams.worker import bulk, snapshot
from hoplens_streams.worker.messages import COORDINATOR, Message, Output, Watermark
from hoplens_streams.worker.shuffle import Envelope
from hoplens_streams.worker.sink import Sink
from tests.formats import sets
from tests.streams.worker.chain import Chain
from tests.support.needs import SHARED

_PUBLIC = SHARED / "public/telemetry"
_WORD = re.compile(rb"[0-9]+|[A-Za-z_]+|[^0-9A-Za-z_]")
_ODD_WORDS = [
    *(b"%d" % number for number in (0, -1, 13, 60, 9999, 2**31, 2**32, 2**63, 2**64, 10**40)),
    *(b"9" * 400, b"9" * 4400, b"1e999", b"1e-999", b"nan", b"inf", b"0x10", b"1_0", b"1,5", b"N/A"),
    *(b"", b"\n", b'"', b"null", b"true", b"[]", b"{}", b"\\ud800", b"\0"),
    *(text.encode() for text in ("\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT ONE}", "\N{LINE SEPARATOR}")),
]


def change_words(data: bytes, rng: random.Random) -> bytes:
    """Changes that keep a text's shape, and so get past the checks that stop most changes of bytes."""
    lines = data.split(b"\n")
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(lines))
        if rng.random() < 0.3:
            lines[at : at + rng.randint(0, 2)] = rng.choices(lines, k=rng.randint(1, 2))
        elif words := _WORD.findall(lines[at]):
            numbers = [place for place, word in enumerate(words) if word.isdigit()]
            place = rng.choice(numbers if numbers and rng.random() < 0.6 else range(len(words)))
            words[place] = rng.choice(_ODD_WORDS if rng.random() < 0.8 else words)
            lines[at] = b"".join(words)
    return b"\n".join(lines)


def change_numbers(data: bytes, rng: random.Random) -> bytes:
    """Overwrites a few aligned integers, such as Arrow's lengths and offsets, and keeps the size."""
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        width = rng.choice((1, 4, 8))
        # Arrow's streams end aligned, whatever stands before them.
        if (at := len(data) - width * rng.randint(1, max(len(data) // width, 1))) >= 0:
            old, bits = int.from_bytes(data[at : at + width], "little"), 8 * width
            new = rng.choice(
                (0, 1, -1, old + 1, old - 1, old + 8, old * 2, 1 << bits - 1, (1 << bits - 1) - 1)
            )
            changed[at : at + width] = (new % (1 << bits)).to_bytes(width, "little")
    return bytes(changed)


class Target:
    max_bytes = 8192
    change = staticmethod(change_words)
    """Makes half of the inputs. libFuzzer makes the others."""

    def __init__(self, folder: Path) -> None:
        shutil.rmtree(folder)
        self.folder = sets.unpack(sets.SETS[-1], folder)

    def seeds(self) -> Iterator[bytes]:
        raise NotImplementedError

    def run(self, data: bytes) -> None:
        raise NotImplementedError


def _check(batch: Batch) -> None:
    """What a parser hands on has its record's schema, and every byte of it can be read."""
    assert batch.table.schema.equals(batch.record.arrow)
    batch.table.validate(full=True)
    batch.record.conform(batch.table)


def _head(path: Path, size: int) -> bytes:
    return path.read_bytes()[:size].rpartition(b"\n")[0] + b"\n"


class Telemetry(Target):
    """The text files of `--telemetry`. A scrape and Slurm's and Kubernetes' answers have the same parsers."""

    _site = Site()

    def seeds(self) -> Iterator[bytes]:
        with tempfile.TemporaryDirectory() as scratch:
            simulated = simulate(scratch, Scenario(duration_s=10)).telemetry
            paths = [*simulated.rglob("*"), *_PUBLIC.glob("*/*")]
            for path in paths:
                if path.is_file() and path.suffix not in (".gz", ".xml", ".json"):
                    yield _head(path, 1600)
        job = {"job_id": 7, "job_state": ["RUNNING"], "nodes": "gpu[1-2]", "tres_alloc_str": "gres/gpu=8"}
        yield json.dumps({"jobs": [job | {"start_time": {"set": True, "number": 1_700_000_000}}]}).encode()
        spec = {"nodeName": "n", "containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]}
        status = {"phase": "Succeeded", "startTime": "2025-01-01T00:00:00Z"}
        yield json.dumps({"kind": "Pod", "metadata": {"name": "a"}, "spec": spec, "status": status}).encode()
        yield b"JobID|State|Start|End|Elapsed|NodeList\n7|FAILED|15.03.2025 13:57:59||1-00:01:00|a[1-3],b\n"
        yield b'Mon Mar  3 13:57:59 UTC 2025\nifHCInOctets{ifName="a"} 1\n1741010290\nifHCInOctets 5\n'

    def run(self, data: bytes) -> None:
        (path := self.folder / "input").write_bytes(data)
        with suppress(InputError):
            for source in read_telemetry([str(path)], self._site):
                for report in source:
                    for batch in report.batches:
                        _check(batch)


class Host(Target):
    """Files of proc/. The first byte picks one, and a form feed parts two samples of it."""

    _FILES = (
        ("stat", System),
        ("schedstat", System),
        ("meminfo", System),
        ("vmstat", System),
        ("pressure/io", System),
        ("interrupts", Interrupts),
        ("diskstats", Disks),
        ("mountstats", NfsMounts),
    )

    def seeds(self) -> Iterator[bytes]:
        for number, (name, _) in enumerate(self._FILES):
            for path in (Path("/proc", name), *_PUBLIC.glob(f"proc/{name.replace('/', '-')}*")):
                with suppress(OSError):
                    yield bytes([number]) + b"\f".join([_head(path, 2000)] * 2)

    def run(self, data: bytes) -> None:
        name, kind = self._FILES[sum(data[:1]) % len(self._FILES)]
        (path := self.folder / "proc" / name).parent.mkdir(parents=True, exist_ok=True)
        source = kind(str(self.folder))
        try:
            for text in data[1:].split(b"\f")[:3]:
                path.write_bytes(text)
                with suppress(AbsentError):
                    for record, row in source():
                        _check(Batch(record, to_table(record, [row | {"time": 1, "node": "n"}])))
        finally:
            path.unlink()


class Messages(Target):
    """A Kafka message, through the wire format and the router.

    It lies just before a page that cannot be read, so Arrow reaching past its end is a crash.
    """

    max_bytes = 16_384
    change = staticmethod(change_numbers)

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._site = Site()
        self._pages = mmap.mmap(-1, self.max_bytes + mmap.PAGESIZE)
        fence = ctypes.addressof(ctypes.c_char.from_buffer(self._pages, self.max_bytes))
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), mmap.PAGESIZE, 0) == 0

    def seeds(self) -> Iterator[bytes]:
        for data in recording.read_frames(self.folder / "rows.hoplens"):
            yield data
            table, sink = pa.ipc.open_stream(data).read_all(), pa.BufferOutputStream()
            if "tap" in table.column_names:
                at = table.column_names.index("tap")
                table = table.set_column(at, "tap", table["tap"].dictionary_encode())
                options = pa.ipc.IpcWriteOptions(compression="zstd")
                with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
                    writer.write_table(table)
                yield bytes(sink.getvalue())

    def run(self, data: bytes) -> None:
        start = self.max_bytes - len(data)
        self._pages[start : self.max_bytes] = data
        batch = None
        with suppress(wire.WireError):
            message = wire.decode(memoryview(self._pages)[start : self.max_bytes])
            wire.encode(message)
            if batch := message.batch:
                _check(batch)
        small = bulk.peek(data)
        if small or batch:
            chain = Chain(self._site, partitions=1)
            chain.append((small or batch).record.topic or topics.WATERMARKS, data)
            chain.step()
            chain.tasks[COORDINATOR].save()
        if small and batch:
            with suppress(ValueError):
                assert repr(_plain(bulk.read([small])[0])) == repr(_plain(batch.table))


def _plain(table: pa.Table) -> list[list[object]]:
    return [(c.cast(pa.int64()) if pa.types.is_timestamp(c.type) else c).to_pylist() for c in table.columns]


class Recordings(Target):
    """A file of `--out` or of the spool. By the first byte: as it is, or as a frame with a right checksum."""

    max_bytes = 16_384
    change = staticmethod(change_numbers)

    def seeds(self) -> Iterator[bytes]:
        for path in (self.folder / "rows.hoplens", *self.folder.rglob("*.spool")):
            yield b"\0" + path.read_bytes()[:4000]
            for data in recording.read_frames(path):
                yield b"\1" + data
                yield b"\2" + struct.pack("<I", len(data)) + pa.compress(data, "zstd", asbytes=True)

    def run(self, data: bytes) -> None:
        kind, rest = sum(data[:1]) % 3, data[1:]
        if kind == 1:
            rest = recording.SIGNATURE + recording.frame(rest)
        elif kind == 2:
            size, checksum = (struct.pack("<I", number) for number in (len(rest[4:]), zlib.crc32(rest[4:])))
            rest = recording.SIGNATURE + size + rest[:4] + checksum + rest[4:]
        os.environ["HOPLENS_SPOOL_DIR"] = str(self.folder / "fuzzed")
        (spool := Spool(sets.KAFKA)).close()
        (path := spool.folder / "1-1-1.spool").write_bytes(rest)
        (spool := Spool(sets.KAFKA)).close()
        spool.oldest()
        if recording.is_recording(path):
            with suppress(InputError):
                for report in read_telemetry([f"node={path}"], Telemetry._site)[0]:
                    for batch in report.batches:
                        _check(batch)


class Incidents(Target):
    """A message of `hoplens.incidents`, as `mitigate` reads it and passes it on."""

    def seeds(self) -> Iterator[bytes]:
        return (path.read_bytes() for path in self.folder.glob("incidents/*"))

    def run(self, data: bytes) -> None:
        with suppress(MalformedError):
            incident = Incident.parse(data)
            incident.age_s(0)
            json.loads(incident.model_dump_json())


class Checkpoints(Target):
    """The first byte picks a task. It is restored, and then closes all its windows."""

    max_bytes = 1 << 18

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._chain = Chain(load_site(self.folder / "site.toml"))
        self._partitions = list(self._chain.tasks)

    @staticmethod
    def change(data: bytes, rng: random.Random) -> bytes:
        head, newline, tables = data.partition(b"\n")
        if rng.random() < 0.3:
            return change_words(head, rng) + newline + tables
        return head + newline + change_numbers(tables, rng)

    def seeds(self) -> Iterator[bytes]:
        with Store(self.folder / "database") as store:
            sink = Sink(store, sets.PIPELINE, print)
            saved = [sink.load(str(partition)) for partition in self._partitions]
        for number, task in enumerate(self._chain.tasks.values()):
            task.restore(kept := saved[number] or task.save())
            for data in (kept, task.save()):
                # A checksum would stop every change before it reached the stages.
                unchecked = data.replace(b', "crc32": true', b"", 1)
                yield bytes([number]) + (data if unchecked == data else unchecked[:-4])

    def run(self, data: bytes) -> None:
        partition = self._partitions[sum(data[:1]) % len(self._partitions)]
        try:
            saved, _ = snapshot.unpack(data[1:])
        except ValueError:
            return
        task = self._chain.new_task(partition)
        try:
            task.restore(data[1:])
        except MemoryError:
            raise
        except Exception:  # The worker refuses the checkpoint, whatever the cause.
            return
        if partition == COORDINATOR:
            task.timelines.advance()
        elif "lanes" in saved:
            ending = Envelope("fuzzer", 0, None, [], dict.fromkeys(saved["lanes"], Watermark(2**62, END)))
            task.handle(Message(partition, 1000, self._chain.now_ns, ending.encode()), Output())
        task.save()


TARGETS = {kind.__name__.lower(): kind for kind in Target.__subclasses__()}
