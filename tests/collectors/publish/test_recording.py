import random

import pyarrow as pa
import pytest

from hoplens_collectors.publish import open_publisher
from hoplens_collectors.publish.recording import is_recording, read_recording
from hoplens_schemas import topics, wire
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.bursts import PORT_RATES


def rates(count, tap="edge"):
    row = {"tap": tap, "port": "p", "mean_bps": 1.0, "peak_bps": 2.0}
    return Batch(PORT_RATES, PORT_RATES.from_rows(row | {"start": i, "time": i} for i in range(count)))


def record(path, *reports):
    with open_publisher("test", kafka=None, out=path) as publisher:
        for report in reports:
            publisher.publish(report)
    return path


def test_recording_holds_rows_then_watermarks_in_sequence(tmp_path):
    path = record(tmp_path / "out", Report([rates(3), rates(2)], 10), Report([], 10), Report([], 20))
    messages = list(read_recording(path))
    assert is_recording(path)
    assert [(m.sequence, m.watermark_ns, m.batch and len(m.batch.table)) for m in messages] == [
        (0, BEGINNING, 3),
        (1, 10, 2),
        (2, 20, None),
        (3, END, None),
    ]


def test_large_batch_is_cut_to_fit_kafka(tmp_path):
    batch = rates(60_000)
    messages = [m for m in read_recording(record(tmp_path / "out", Report([batch], 5))) if m.batch]
    assert len(messages) > 2
    assert all(len(wire.encode(message)) <= topics.MAX_MESSAGE_BYTES for message in messages)
    assert pa.concat_tables(message.batch.table for message in messages) == batch.table


def test_oversized_row_is_dropped_and_leaves_no_hole(tmp_path, caplog):
    path = record(tmp_path / "out", Report([rates(1), rates(1, "x" * 2_000_000)], 5))
    assert [(m.sequence, m.watermark_ns) for m in read_recording(path)] == [(0, BEGINNING), (1, 5), (2, END)]
    assert "dropped a row of port_rates" in caplog.text


def test_out_does_not_overwrite_another_kind_of_file(tmp_path):
    path = tmp_path / "edge.pcap"
    path.write_bytes(b"precious")
    with pytest.raises(InputError, match="would overwrite"):
        record(path)
    assert path.read_bytes() == b"precious"
    assert not is_recording(path)


def test_out_does_not_overwrite_a_recording_unless_it_holds_nothing(tmp_path):
    path = record(tmp_path / "out", Report([rates(5)], 1))
    before = path.read_bytes()
    with pytest.raises(InputError, match="out: --out would overwrite this file"):
        record(path)
    assert path.read_bytes() == before
    path.write_bytes(before[:12])
    assert len(next(read_recording(record(path, Report([rates(3)], 1)))).batch.table) == 3


def test_file_cut_anywhere_keeps_its_whole_messages(tmp_path):
    path = record(tmp_path / "out", *(Report([rates(5)], step) for step in range(1, 5)))
    data, whole = path.read_bytes(), list(read_recording(path))
    counts = set()
    for size in range(12, len(data), 7):
        path.write_bytes(data[:size])
        kept = list(read_recording(path))
        assert kept == whole[: len(kept)]
        counts.add(len(kept))
    assert counts == {0, 1, 2, 3, 4}


def test_damage_never_gives_wrong_rows(tmp_path):
    path = record(tmp_path / "out", *(Report([rates(5)], step) for step in range(1, 5)))
    data, whole = path.read_bytes(), list(read_recording(path))
    rng = random.Random(1)
    complaints = []
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            kept = list(read_recording(path))
        except InputError as error:
            complaints.append(str(error))
        else:
            assert kept == whole[: len(kept)]
    assert len(complaints) > 250
    assert all(text.startswith(str(path)) for text in complaints)
