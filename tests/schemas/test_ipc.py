import pyarrow as pa
import pytest

from hoplens_schemas.ipc import IpcError, read_table, write_table

TABLE = pa.table({"n": [1, None, 3], "text": ["a", "bc", None], "list": [[1], [], [2, 3]]})


def stream(table, compression=None):
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


@pytest.mark.parametrize("table", [TABLE, TABLE.slice(0, 0), pa.table({})])
def test_table_comes_back(table):
    assert read_table(write_table(table), 1000).equals(table)


def test_chunks_do_not_change_the_bytes():
    whole = pa.table({"n": [1, 2, 3], "text": ["a", "bc", "d"]})
    assert write_table(pa.concat_tables([whole.slice(0, 1), whole.slice(1)])) == write_table(whole)


@pytest.mark.parametrize("table", [TABLE, TABLE.slice(1), pa.table({}, metadata={"a": "b"})])
def test_bytes_are_those_of_arrows_own_writer(table):
    assert write_table(table) == stream(table, None)


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_compressed_table_is_read_up_to_the_limit_and_refused_past_it(compression):
    table = pa.table({"n": pa.repeat(0, 100_000)})
    data = stream(table, compression)
    assert len(data) < 10_000
    assert read_table(data, 800_000).equals(table)
    with pytest.raises(IpcError, match="unpacks to 800,000 bytes, and the limit is 799,999"):
        read_table(data, 799_999)


@pytest.mark.parametrize(
    "table",
    [
        pa.table({"n": pa.nulls(10**9)}),
        pa.table({"n": pa.nulls(10**9)}).select([]),
        pa.table({"n": pa.ListArray.from_arrays([0, 10**9], pa.nulls(10**9))}),
        pa.table({"n": pa.array(["x" * 10**6]).dictionary_encode()}),
        pa.concat_tables([pa.table({"n": pa.repeat(0, 10_000)})] * 2),
    ],
    ids=["nulls", "no columns", "nested nulls", "dictionary", "two batches"],
)
def test_few_bytes_that_stand_for_many_are_refused(table):
    with pytest.raises(IpcError, match="the limit is 100,000"):
        read_table(stream(table, "zstd"), 100_000)


def test_offset_past_its_buffer_is_refused():
    data = write_table(pa.table({"text": ["abc", "de"]}))
    offsets = b"\0\0\0\0\3\0\0\0\5\0\0\0"
    assert offsets in data
    with pytest.raises(IpcError, match="not an Arrow table"):
        read_table(data.replace(offsets, b"\0\0\0\0\0\0\0\x70\5\0\0\0"), 1000)


@pytest.mark.parametrize("data", [b"", b"junk", write_table(TABLE)[:-30]])
def test_other_bytes_are_refused(data):
    with pytest.raises(IpcError):
        read_table(data, 1000)
