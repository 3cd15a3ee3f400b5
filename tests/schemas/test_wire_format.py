import dataclasses
import random

import pytest

from hoplens_schemas import fields, wire
from hoplens_schemas.record import Batch, SchemaError
from hoplens_schemas.records import all_records
from hoplens_schemas.records.exchanges import EXCHANGES
from tests.support.rows import exchange

ROWS = [exchange("edge", 0), exchange("cluster", 5, status=200)]


def encoded(record):
    return wire.encode(wire.Message("tap", 7, 99, Batch(record, record.from_rows(ROWS))))


def test_every_field_is_declared_once_with_a_meaning_and_every_key_starts_with_a_time():
    for record in all_records().values():
        declared = {field.name: field for field in record.fields}
        assert len(declared) == len(record.fields), record.name
        assert all(field.meaning for field in record.fields), record.name
        assert all(field.unit for field in record.fields if field.name.endswith(("_ms", "_us", "_bytes"))), (
            record.name
        )
        assert not record.stored or declared[record.key[0]].type is fields.TIME, record.name


def test_message_comes_back_whole():
    message = wire.decode(encoded(EXCHANGES))
    assert (message.source, message.sequence, message.watermark_ns, message.batch.record) == (
        "tap",
        7,
        99,
        EXCHANGES,
    )
    assert message.batch.table == EXCHANGES.from_rows(ROWS)
    assert wire.decode(wire.encode(wire.Message("tap", 8, 100))).batch is None


def test_nullable_field_may_be_added_or_missing_within_a_version():
    others = (
        *(f for f in EXCHANGES.fields if f.name != "route"),
        fields.optional("new", fields.TEXT, "Later"),
    )
    assert wire.decode(encoded(dataclasses.replace(EXCHANGES, fields=others))) == wire.decode(
        encoded(EXCHANGES)
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"version": 2}, "version 2 is unknown"), ({"name": "other"}, "'other' is unknown")],
)
def test_unknown_version_or_record_is_refused_with_its_reason(change, reason):
    with pytest.raises(wire.WireError, match=reason):
        wire.decode(encoded(dataclasses.replace(EXCHANGES, **change)))


def test_required_field_may_not_be_null():
    with pytest.raises(SchemaError, match=r"exchanges\.tap may not be NULL"):
        EXCHANGES.from_rows([ROWS[0] | {"tap": None}])


def test_damaged_message_is_refused_or_read_and_nothing_else():
    rng, refused = random.Random(1), 0
    for _ in range(500):
        data = bytearray(encoded(EXCHANGES))
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            wire.decode(bytes(data[: rng.choice([len(data), rng.randrange(len(data))])]))
        except wire.WireError:
            refused += 1
    assert refused > 250
