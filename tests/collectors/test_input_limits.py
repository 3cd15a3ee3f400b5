"""Input past a limit is refused quickly, and large input within the limits takes little memory."""

import gzip
import struct
import zlib
from pathlib import Path

import pyarrow as pa

from hoplens_collectors.jobs import files as job_files
from hoplens_collectors.jobs import slurm
from hoplens_collectors.publish import recording
from hoplens_collectors.sampling import text_file
from hoplens_collectors.telemetry import loading, read_telemetry
from hoplens_collectors.telemetry.exporters import Endpoint
from hoplens_schemas import wire
from hoplens_schemas.clock import END
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.records.bursts import PORT_RATES
from hoplens_schemas.site import Site
from hoplens_schemas.site.telemetry import Scrape, Telemetry
from tests.support import capped
from tests.support.telemetry import read, saved, serving

CAPS = {"memory_mb": 350, "cpu_s": 60}
MIB = 1 << 20
UTILIZATION = 'DCGM_FI_DEV_GPU_UTIL{gpu="0"} 50\n'
SACCT = "JobID|Start|End|NodeList\n"


def outcomes(*paths):
    """For each file, its number of rows or why it was refused."""

    def outcome(path):
        try:
            reports = (report for source in read_telemetry([path], Site()) for report in source)
            return sum(len(batch.table) for report in reports for batch in report.batches)
        except InputError as error:
            return str(error).removeprefix(f"{path}: ")

    return list(map(outcome, paths))


def packed(path, start, piece, times):
    """A small gzip file that holds `piece` many times."""
    path.write_bytes(gzip.compress(start.encode()) + gzip.compress(piece.encode()) * times)
    return path


def test_text_larger_than_memory_is_read(tmp_path):
    line = f'bucket{{le="{"0" * 4000}"}} 1\n'
    path = packed(tmp_path / "a.prom.gz", UTILIZATION, line * 256, CAPS["memory_mb"] + 10)
    assert capped.call(outcomes, path, **CAPS) == [1]


def test_text_that_is_costly_for_its_size_is_refused_or_read_at_once(tmp_path):
    spaces, digits = " " * 900_000, "1" * 900_000
    cases = {
        "line 1: over 1,048,576 characters long": "x" * 2 * MIB,
        "line 2: a series has over 8,192": f'{UTILIZATION}DCGM_FI_DEV_XID_ERROR{{a="{digits}"}} 1\n',
        "line 2: expected DCGM_FI_DEV_XID_ERROR{": f"{UTILIZATION}DCGM_FI_DEV_XID_ERROR{spaces}{{\n",
        "line 2: utilization.gpu: expected a number": f"index, utilization.gpu\n0, {digits}x1\n",
        "line 2: expected a date and a time": f"timestamp, utilization.gpu\n2025/01/01 10:00{spaces}x, 5\n",
        "names over 100000 nodes": f"{SACCT}1|1700000000||{'[1-99999]' * 40}\n",
        "has a name of over 255 characters": f"{SACCT}1|1700000000||{digits}[1-99999]\n",
        "has a range that runs backwards": f"{SACCT}1|1700000000||[2-1]{'[1-99999]' * 40}\n",
        "not a list of jobs": '{"jobs": ' + "[" * 100_000,
        0: f"#Entity GPUTL\n{spaces}x\n",
        1: f"{'Linux a (' * 100_000}\nDevice r/s\nsda 1\n",
    }
    paths = [saved(tmp_path / f"{number}.txt", text) for number, text in enumerate(cases.values())]
    for expected, found in zip(cases, capped.call(outcomes, *paths, **CAPS), strict=True):
        assert expected in found if isinstance(expected, str) else expected == found


def outcomes_under_low_limits(*paths):
    """The true limits take gigabytes or minutes to reach."""
    loading.MAX_TEXT_BYTES, job_files.MAX_JSON_CHARACTERS = 32 * MIB, MIB
    text_file.MAX_SAMPLES, slurm.MAX_ROWS = 1000, 100_000
    return outcomes(*paths)


def test_file_that_unpacks_to_too_much_is_refused_before_memory_runs_out(tmp_path):
    cases = {
        "GiB of text; split it": ("", "\n" * MIB, 5000),
        "over 1 MiB of JSON": ('{"jobs": [', "{}," * MIB, 10),
        "1001: over 1,000 samples": ("", UTILIZATION.replace("50", "5 1700000000") * 30_000, 20),
        "line 1001: over 1,000 samples": ("#Entity GPUTL\n", "GPU 0 1\n" * MIB, 3),
        "line 1002: over 1,000 samples": ("a\n", "NVRM: Xid (0:0:0): 1\n" * 50_000, 20),
        "line 3: over 100,000 pairs of job and node": (SACCT, "1|1700000000||a[1-99999]\n", 900),
    }
    paths = [packed(tmp_path / f"{number}.gz", *case) for number, case in enumerate(cases.values())]
    for expected, found in zip(cases, capped.call(outcomes_under_low_limits, *paths, **CAPS), strict=True):
        assert expected in found


def test_rows_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch):
    lines = (f"{n}, \x1b[1;31mT\N{MICRO SIGN}4\x1b[0m, {n}\r\n" for n in range(20))
    path = saved(tmp_path / "a.csv", f"index, name, utilization.gpu\r\n{''.join(lines)}")
    whole = read(path)
    assert [row["model"] for row in whole["gpu_samples"]] == ["T\N{MICRO SIGN}4"] * 20
    for size in (5, 7):
        monkeypatch.setattr(loading, "_BLOCK_BYTES", size)
        assert read(path) == whole


def scraped(*paths):
    def outcome(path):
        with serving(lambda _: gzip.decompress(Path(path).read_bytes()).decode()) as url:
            try:
                return max(len(row["jobs"]) for _, row in Endpoint("e", Scrape(url=url), settings)())
            except OSError as error:
                return str(error)

    settings = Telemetry(timeout_s=300)
    return list(map(outcome, paths))


def test_huge_scrape_fails_with_its_cause(tmp_path):
    pods = "".join(f'DCGM_FI_DEV_GPU_UTIL{{pod="{n}"}} 1\n' for n in range(50_000))
    large, many, blank, busy = capped.call(
        scraped,
        packed(tmp_path / "large", "", "x" * MIB, 33),
        packed(tmp_path / "many", "", UTILIZATION * 10_000, 90),
        packed(tmp_path / "blank", UTILIZATION, "\n" * MIB, 31),
        packed(tmp_path / "busy", pods, "", 0),
        **CAPS,
    )
    assert large.endswith("sent over 32 MiB")
    assert many == "it has over 100,000 series of the metrics that are read"
    assert (blank, busy) == (0, 50_000)


def message(rows=1, **columns):
    """Compressed within Arrow's own format, as another producer may send it."""
    row = {"time": 1, "start": 1, "tap": "edge", "port": "p", "mean_bps": 1.0, "peak_bps": 2.0}
    sound = wire.encode(wire.Message("s", 0, END, Batch(PORT_RATES, PORT_RATES.from_rows([row]))))
    one = pa.ipc.open_stream(sound).read_all()
    columns = {name: pa.repeat(one[name][0], rows) for name in one.column_names} | columns
    table, sink = pa.table(columns, metadata=one.schema.metadata), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def test_recording_of_messages_that_stand_for_gigabytes(tmp_path):
    def shared(values, rows):
        return pa.DictionaryArray.from_arrays(pa.repeat(0, rows), pa.array(values, pa.string()))

    def file(name, data, times=1):
        return saved(tmp_path / name, recording.SIGNATURE + data * times)

    def framed(*arguments, **columns):
        return recording.frame(message(*arguments, **columns))

    stored = pa.compress(bytes(3 * MIB), "zstd", asbytes=True)
    views = pa.repeat(pa.scalar("x" * 20, pa.string_view()), 10)
    cases = {
        "damaged at byte 12": file("a", recording.frame(bytes(3 * MIB))),
        "damaged at": file("b", struct.pack("<III", len(stored), 1000, zlib.crc32(stored)) + stored),
        "the table unpacks to": file("c", framed(port=["x" * 17 * MIB])),
        "125,001 rows, and the limit is 125,000": file("d", framed(125_001)),
        "its rows take 10,000,000,000 bytes": file("e", framed(10_000, port=shared(["x" * 10**6], 10_000))),
        "type string_view is not one": file("f", framed(10, port=views)),
        "port may not be NULL": file("g", framed(port=shared([None], 1))),
        3: file("h", framed(3, port=shared(["p"], 3))),
        60: file("i", framed(port=["x" * 10 * MIB]), 60),
    }
    found = capped.call(outcomes, *cases.values(), **CAPS | {"memory_mb": 550})
    for expected, outcome in zip(cases, found, strict=True):
        assert expected in outcome if isinstance(expected, str) else expected == outcome
