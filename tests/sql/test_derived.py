"""A value that is stored as a mark comes back from the view exactly."""

import random

import pyarrow as pa
import pytest

from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_sql import ddl, derived

START_NS = 1_700_000_000 * 10**9


def noise(rng, field):
    kind = field.type.arrow
    if pa.types.is_list(kind):
        return []
    if field.nullable and rng.random() < 0.1:
        return None
    if pa.types.is_timestamp(kind):
        return START_NS + rng.randrange(10 ** rng.randrange(1, 14))
    if pa.types.is_integer(kind):
        return rng.randrange(2 ** rng.randrange(kind.bit_width))
    if pa.types.is_floating(kind):
        return rng.lognormvariate(0, 5)
    return rng.random() < 0.5 if pa.types.is_boolean(kind) else f"10.0.0.{rng.randrange(256)}"


def rows_of(record):
    """Noise, in every other row of which the formulas hold."""
    rng = random.Random(record.name)
    rows = [{field.name: noise(rng, field) for field in record.fields} for _ in range(400)]
    for number, row in enumerate(rows):
        row[record.key[0]] = START_NS + number
    table = record.from_rows(rows)
    for name, formula in derived.FORMULAS[record.name].items():
        given = table[name].to_pylist()
        given[::2] = formula.compute(table).cast(table[name].type, safe=False).to_pylist()[::2]
        given = [0.0 if value != value else value for value in given]
        table = table.set_column(
            table.column_names.index(name), table.field(name), pa.array(given, table[name].type)
        )
    return table


@pytest.mark.parametrize("name", derived.FORMULAS)
def test_view_gives_back_every_value_whether_or_not_it_follows(store, name):
    record = all_records()[name]
    table = rows_of(record)
    store.insert(Batch(record, table))
    order = f"ORDER BY {record.key[0]}"
    shown = store.arrow(f"SELECT * FROM {name} {order}")
    held = store.arrow(f"SELECT * FROM {ddl.table_of(record)} {order}")
    for column in derived.FORMULAS[name]:
        given = table[column].to_pylist()
        assert shown[column].to_pylist() == given
        marks = sum(a != b for a, b in zip(held[column].to_pylist(), given, strict=True))
        assert 130 < marks < 230, column


@pytest.mark.parametrize("name", derived.FORMULAS)
def test_rows_from_before_the_marks_are_shown_as_they_are(store, name):
    record = all_records()[name]
    table = rows_of(record)
    store.client.insert_arrow(ddl.table_of(record), table)
    shown = store.arrow(f"SELECT * FROM {name} ORDER BY {record.key[0]}")
    assert all(shown[column].to_pylist() == table[column].to_pylist() for column in derived.FORMULAS[name])
