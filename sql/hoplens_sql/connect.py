"""Opening a database: embedded chDB for a directory, HTTP for a URL."""

import os
from pathlib import Path

import clickhouse_connect
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from hoplens_schemas.errors import InputError


def is_url(db: str) -> bool:
    return db.startswith(("http://", "https://"))


def connect(db: str, *, create: bool) -> Client:
    """A client for `db`. A directory that holds no database is made only if `create` is set."""
    if is_url(db):
        return clickhouse_connect.get_client(dsn=db)
    return _embedded(Path(db).expanduser(), create)


def _embedded(path: Path, create: bool) -> Client:
    if "?" in str(path.resolve()):
        raise InputError(f"{path}: the embedded database cannot open a path with '?' in it")
    if not create and not (path / "metadata").is_dir():
        raise InputError(f"{path}: no database here; `hoplens analyze --db {path}` makes one")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{path}: cannot hold a database: {cause}") from error
    if not os.access(path, os.W_OK):
        raise InputError(f"{path}: the embedded database needs write access, even to be read")
    try:
        return clickhouse_connect.get_client(interface="chdb", path=str(path.resolve()))
    except ClickHouseError as error:
        if "Cannot lock file" in str(error):
            raise InputError(
                f"{path}: another process has this database open. An embedded database serves one process "
                "at a time: wait for that one to end, or give another --db"
            ) from error
        raise InputError(f"{path}: cannot open the database: {error}") from error
