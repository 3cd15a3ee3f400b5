"""SQL that follows from a record's declaration.

Migrations are fixed files. `python -m hoplens_sql.ddl RECORD...` drafts the table for a new one.
"""

import re
import sys

from hoplens_schemas.fields import Field
from hoplens_schemas.record import Record
from hoplens_schemas.records import all_records

DATABASE = "hoplens"
DEFAULT_RETENTION_DAYS = 30
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


def table_of(record: Record) -> str:
    return f"{DATABASE}.{record.name}_data"


def quote(text: str) -> str:
    """A string literal on one line. Control characters, and bytes that were not UTF-8, are escaped."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return "'" + _UNPRINTABLE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", escaped) + "'"


def column(field: Field) -> str:
    return f"`{field.name}` {field.sql_type} CODEC({field.type.codec})"


def create_table(record: Record) -> str:
    """Rows with the same key replace each other, so storing them twice is harmless."""
    columns = [
        *map(column, record.fields),
        "`ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))",
    ]
    body = ",\n    ".join(columns)
    revision = f"(`{record.revision}`)" if record.revision else ""
    return (
        f"CREATE TABLE IF NOT EXISTS {table_of(record)}\n(\n    {body}\n)\n"
        f"ENGINE = ReplacingMergeTree{revision}\n"
        f"PARTITION BY toYYYYMMDD(`{record.key[0]}`)\n"
        f"ORDER BY ({', '.join(f'`{name}`' for name in record.key)})\n"
        f"TTL ingested + toIntervalDay({DEFAULT_RETENTION_DAYS})\n"
        "SETTINGS non_replicated_deduplication_window = 10000;\n"
    )


def view_columns(record: Record) -> str:
    return ", ".join(f"`{f.name}` {f.sql_type} COMMENT {quote(f.comment)}" for f in record.fields)


def create_view(record: Record) -> str:
    """The public view of a stored record: no duplicates, and a comment on every column."""
    names = ", ".join(f"`{field.name}`" for field in record.fields)
    return (
        f"CREATE OR REPLACE VIEW {DATABASE}.{record.name} ({view_columns(record)}) "
        f"AS SELECT {names} FROM {table_of(record)} FINAL"
    )


if __name__ == "__main__":
    print(*(create_table(all_records()[name]) for name in sys.argv[1:]), sep="\n", end="")
