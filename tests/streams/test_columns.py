"""Hashing, reading and looking up columns."""

import hashlib

import numpy as np
import pyarrow as pa
import pytest

from hoplens_schemas.site import Site
from hoplens_streams import hashing
from hoplens_streams.columns import floats, integers
from hoplens_streams.directory import Directory
from hoplens_streams.hashing import hash_text


def test_hash_is_the_blake2b_that_stored_ids_and_keys_were_made_with():
    texts = ["left out", "a", "é" * 200, "", "a\0", None, "a"]
    digests = (hashlib.blake2b((text or "").encode(), digest_size=8).digest() for text in texts[1:])
    assert hash_text(pa.array(texts)[1:]).tobytes() == b"".join(digests)


@pytest.mark.parametrize("kind", [pa.uint16(), pa.int64(), pa.uint64(), pa.float32(), pa.bool_()])
@pytest.mark.parametrize("first", [0, 3, 11, 19, 30])
def test_slices_chunks_and_nulls_are_read_as_numbers(kind, first):
    values = [None if n % 3 == 0 and n < 18 else n % 2 for n in range(30)]
    array = pa.array(values).cast(kind)
    for column in (array, pa.chunked_array([array[:13], array[13:]])):
        table = pa.table({"x": column})[first:]
        assert integers(table, "x").tolist() == [-1 if n is None else n for n in values[first:]]
        np.testing.assert_array_equal(floats(table, "x"), np.array(values[first:], float))


def test_nodes_are_named_as_the_site_names_them():
    nodes = {"rack": {"addresses": "10.0.2.0/24"}, "one": {"addresses": ["10.0.2.5", "fd00::5"]}}
    nodes |= {"port": {"endpoints": "10.0.2.5:9000"}, "any": {"endpoints": ":7000"}}
    site = Site.model_validate({"nodes": nodes})
    asked = [
        (ip, port) for ip in ("10.0.2.5", "10.0.2.6", "fd00:0::5", "10.9.9.9") for port in (80, 7000, 9000)
    ]
    table = pa.table(list(zip(*asked, strict=True)), ["server_ip", "server_port"])
    found = Directory(site).server_nodes(table).to_pylist()
    expected = "one any port  rack any rack  one any one  10.9.9.9 any 10.9.9.9"
    assert found == expected.split()
    assert site.model_copy(update={"nodes": {}}).node_of("10.0.2.5") == "10.0.2.5"


def test_few_texts_are_kept_with_their_hashes_and_none_that_is_long(monkeypatch):
    monkeypatch.setattr(hashing, "MAX_DIGESTS", 100)
    texts = pa.array([str(number) * (1 + 100 * (number % 2)) for number in range(1000)])
    assert hash_text(texts).tolist() == [hash_text(texts[at : at + 1])[0] for at in range(1000)]
    kept = hashing._digest.__self__
    assert 0 < len(kept) <= 100
    assert max(map(len, kept)) <= 3
