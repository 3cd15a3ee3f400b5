"""The types that a record's fields can have, on the wire and in ClickHouse."""

from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class Type:
    """One type in Arrow and in ClickHouse, with the codec that suits it."""

    arrow: pa.DataType
    sql: str
    codec: str = "ZSTD(1)"


TIME = Type(pa.timestamp("ns", "UTC"), "DateTime64(9, 'UTC')", "Delta(8), ZSTD(1)")
BOOL = Type(pa.bool_(), "Bool")
UINT8 = Type(pa.uint8(), "UInt8")
UINT16 = Type(pa.uint16(), "UInt16")
UINT32 = Type(pa.uint32(), "UInt32", "T64, ZSTD(1)")
UINT64 = Type(pa.uint64(), "UInt64", "T64, ZSTD(1)")
INT64 = Type(pa.int64(), "Int64", "T64, ZSTD(1)")
FLOAT32 = Type(pa.float32(), "Float32")
FLOAT64 = Type(pa.float64(), "Float64")
HASH = Type(pa.uint64(), "UInt64", "LZ4")
TEXT = Type(pa.string(), "String")
LABEL = Type(pa.string(), "LowCardinality(String)")
"""Text with few distinct values."""
TEXTS = Type(pa.list_(pa.string()), "Array(String)")
LABELS = Type(pa.list_(pa.string()), "Array(LowCardinality(String))")
UINT32S = Type(pa.list_(pa.uint32()), "Array(UInt32)")


@dataclass(frozen=True)
class Field:
    """One column. `nullable` fields are NULL where the value is unknown."""

    name: str
    type: Type
    meaning: str
    unit: str = ""
    nullable: bool = False

    @property
    def arrow(self) -> pa.Field:
        return pa.field(self.name, self.type.arrow, self.nullable)

    @property
    def sql_type(self) -> str:
        if not self.nullable:
            return self.type.sql
        if self.type is LABEL:
            return "LowCardinality(Nullable(String))"
        return f"Nullable({self.type.sql})"

    @property
    def comment(self) -> str:
        return f"{self.meaning} [{self.unit}]" if self.unit else self.meaning


def optional(name: str, type: Type, meaning: str, unit: str = "") -> Field:
    """A field that is NULL where its value is unknown."""
    return Field(name, type, meaning, unit, nullable=True)
