"""The store client."""

import hashlib
import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
from clickhouse_connect.driver.exceptions import ClickHouseError

from hoplens_schemas.errors import InputError, full_disk
from hoplens_schemas.ipc import write_table
from hoplens_schemas.record import Batch
from hoplens_sql import ddl
from hoplens_sql.connect import connect, is_url
from hoplens_sql.migrate import migrate

if TYPE_CHECKING:
    import pandas as pd

# An insert may span many days, and is not done until it is on disk.
_INSERT_SETTINGS = {"max_partitions_per_insert_block": 0, "async_insert": 0}
_COMPRESSED_FROM_BYTES = 1 << 20
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_OWN_FORMAT = re.compile(r"\sFORMAT\s+(\w+)(\s+SETTINGS\s[^()]*)?$", re.IGNORECASE)
_NOISE = re.compile(r"Code: \d+\. DB::Exception: | Expected one of: .{200,}(?= \(SYNTAX_ERROR\))")
"""What ClickHouse puts before each message, and its list of every word that could have come next."""
_HAS_RESULT = re.compile(
    r"(?!(INSERT|CREATE|ALTER|DROP|DELETE|TRUNCATE|RENAME|SYSTEM|SET|USE)\b)", re.IGNORECASE
)


class Store:
    """The `hoplens` database in a directory or behind a URL.

    With `create`, it is made if missing. Without, a server's schema is left alone, so that a read-only
    account is enough. Until `retention_days` is given, a folder keeps its rows for ever, unless it was made
    for a `live` writer: that gets the default, as a server does.
    """

    def __init__(
        self, db: str | Path, *, create: bool = True, retention_days: int | None = None, live: bool = False
    ) -> None:
        self.is_folder = not is_url(str(db))
        live = live or not self.is_folder
        self.client = connect(str(db), create=create)
        try:
            self.applied = migrate(self.client, retention_days, live) if create or self.is_folder else []
        except BaseException:
            self.client.close()
            raise
        self.client.database = ddl.DATABASE

    def insert(self, batch: Batch, token: str | None = None, *, analysis: int | None = None) -> None:
        """Store a batch. A second insert under one token, by default the content's hash, does nothing."""
        if len(batch.table):
            table = batch.table
            if analysis is not None:
                table = table.append_column(
                    "analysis", pa.repeat(pa.scalar(analysis, pa.uint64()), len(table))
                )
            token = token or _content_hash(batch.table)
            self.insert_table(ddl.table_of(batch.record), table, insert_deduplication_token=token)

    def insert_table(self, name: str, table: pa.Table, **settings: str) -> None:
        """The client's own call would hand each buffer, however small, to a thread to be compressed."""
        if self.is_folder or table.get_total_buffer_size() < _COMPRESSED_FROM_BYTES:
            data = write_table(table)
        else:
            with pa.ipc.new_stream(sink := io.BytesIO(), table.schema, options=_COMPRESSED) as writer:
                writer.write_table(table)
            data = sink.getvalue()
        self.client.raw_insert(name, table.schema.names, data, _INSERT_SETTINGS | settings, "ArrowStream")

    def arrow(self, query: str, parameters: Mapping[str, Any] | None = None) -> pa.Table:
        """Run a query with `{name:Type}` parameters."""
        return self.client.query_arrow(query, dict(parameters or {}), use_strings=True)

    def rows(self, query: str, parameters: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = self.arrow(query, parameters).to_pylist()
        return rows

    def frame(self, query: str, parameters: Mapping[str, Any] | None = None) -> "pd.DataFrame":
        frame: pd.DataFrame = self.arrow(query, parameters).to_pandas()
        return frame

    def formatted(self, statement: str, output_format: str) -> Iterator[bytes]:
        """Run a user's statement, and give its result in a ClickHouse format, unless it names its own."""
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", output_format):
            raise InputError(f"--format: expected the name of a ClickHouse format, got {output_format!r}")
        statement = statement.strip().rstrip("; \n\t")
        named = own_format(statement) or not _HAS_RESULT.match(statement)
        with query_errors():
            yield self.client.raw_query(statement, fmt=None if named else output_format)

    def close(self) -> None:
        self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def own_format(statement: str) -> str | None:
    """The format that a statement names at its end."""
    found = _OWN_FORMAT.search(statement.rstrip("; \n\t"))
    return found[1] if found else None


@contextmanager
def query_errors() -> Iterator[None]:
    """Turn a failure in ClickHouse into one message."""
    try:
        yield
    except ClickHouseError as error:
        if full := full_disk(error):
            raise InputError(full) from error
        raise InputError(f"the query failed: {_NOISE.sub('', ' '.join(str(error).split()))}") from error


def _content_hash(table: pa.Table) -> str:
    return hashlib.sha256(write_table(table)).hexdigest()
