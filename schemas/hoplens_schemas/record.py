"""A record is declared once. Its Arrow schema, table, view and reference page follow from that."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from hoplens_schemas.fields import Field

_ARRAYS = (pa.Array, pa.ChunkedArray)


class SchemaError(ValueError):
    """Rows do not fit the record that they claim to be."""


@dataclass(frozen=True, eq=False)
class Record:
    """One kind of row.

    Adding a nullable or list field needs no new `version`: readers fill it in, or ignore it.
    """

    name: str
    meaning: str
    fields: tuple[Field, ...]
    version: int = 1
    topic: str | None = None
    """The public Kafka topic that collectors publish it to."""
    key: tuple[str, ...] = ()
    """What identifies a stored row, its time first. A record without a key is not stored."""
    revision: str | None = None
    """Of stored rows with one key, the greatest value of this field wins. Without it, the last inserted."""

    @cached_property
    def arrow(self) -> pa.Schema:
        return pa.schema([field.arrow for field in self.fields])

    @cached_property
    def serialized(self) -> bytes:
        """Its schema, as an IPC stream begins with it."""
        return bytes(self.arrow.serialize())

    @property
    def stored(self) -> bool:
        return bool(self.key)

    @cached_property
    def _empty(self) -> pa.Table:
        return self.arrow.empty_table()

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        """By the fields' names, in their order. The schema makes new objects each time that it is asked."""
        return {field.name: field.type.arrow for field in self.fields}

    @cached_property
    def _required(self) -> list[int]:
        return [at for at, field in enumerate(self.fields) if not field.nullable]

    def empty(self) -> pa.Table:
        return self._empty

    def from_rows(self, rows: Iterable[Mapping[str, Any]]) -> pa.Table:
        """Build a table from dicts. Times are integers of nanoseconds."""
        rows = list(rows)
        present = {name for row in rows for name in row}
        if not rows:
            return self.empty()
        return self.from_columns({name: [row.get(name) for row in rows] for name in present})

    def from_columns(self, columns: Mapping[str, Any]) -> pa.Table:
        """Build a table from Arrow arrays, NumPy arrays or lists. NaN becomes NULL."""
        if unknown := columns.keys() - self.types.keys():
            raise SchemaError(f"{self.name} has no field {min(unknown)!r}")
        arrays = {
            name: values
            if isinstance(values, _ARRAYS)
            else pa.array(values, self.types[name], from_pandas=True)
            for name, values in columns.items()
        }
        return self._table(arrays, len(next(iter(arrays.values()), ())))

    def conform(self, table: pa.Table) -> pa.Table:
        """Give `table` exactly this record's columns, in order and with their types."""
        schema = table.schema
        if not schema.equals(self.arrow):
            places = {name: at for at, name in enumerate(schema.names) if name in self.types}
            if len(places) == len(self.types):
                table = table.select([places[name] for name in self.types])
            if not table.schema.equals(self.arrow):
                return self._table({name: table.column(name) for name in places}, len(table))
        for at in self._required:
            if table.column(at).null_count:
                raise SchemaError(f"{self.name}.{self.fields[at].name} may not be NULL")
        return table.replace_schema_metadata() if schema.metadata else table

    def _table(self, arrays: Mapping[str, Any], rows: int) -> pa.Table:
        columns = [
            self._cast(field, arrays[field.name]) if field.name in arrays else self._fill(field, rows)
            for field in self.fields
        ]
        return pa.Table.from_arrays(columns, schema=self.arrow)

    def _cast(self, field: Field, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if column.type != field.type.arrow:
            try:
                column = column.cast(field.type.arrow)
            except pa.ArrowException as error:
                raise SchemaError(f"{self.name}.{field.name} is {column.type}: {error}") from error
        # Only now, since a dictionary's column does not count the NULLs among its values.
        if column.null_count and not field.nullable:
            raise SchemaError(f"{self.name}.{field.name} may not be NULL")
        return column

    def _fill(self, field: Field, rows: int) -> pa.Array:
        if field.nullable:
            return pa.nulls(rows, field.type.arrow)
        if pa.types.is_list(field.type.arrow):
            return pa.array([[]] * rows, field.type.arrow)
        raise SchemaError(f"{self.name}.{field.name} is missing")


@dataclass(frozen=True)
class Batch:
    """Rows of one record. `table` has exactly the record's Arrow schema."""

    record: Record
    table: pa.Table


@dataclass(frozen=True)
class Report:
    """What a source hands over in one step.

    The watermark promises that no later report of this source has a row whose `time` is before it.
    """

    batches: Sequence[Batch]
    watermark_ns: int
