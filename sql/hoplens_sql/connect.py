"""Opening a database: embedded chDB for a directory, HTTP for a URL."""

import logging
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import clickhouse_connect
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError
from clickhouse_connect.driver.httputil import default_pool_manager

from hoplens_schemas.errors import InputError
from hoplens_schemas.secrets import file_named_by, secret
from hoplens_sql.retention import lift_old_default

# REQUIRED_PASSWORD, WRONG_PASSWORD, UNKNOWN_USER and AUTHENTICATION_FAILED.
_LOGIN_CODES = (194, 193, 192, 516)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

# Both log each failed attempt, and the caller says once what is wrong.
logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)
logging.getLogger("urllib3").setLevel(logging.ERROR)


def is_url(db: str) -> bool:
    return db.lower().startswith(("http://", "https://"))


def shown(db: str) -> str:
    """`db` without credentials, for messages."""
    return re.sub(r"://.*@", "://", db).partition("?")[0] if "://" in db else db


def connect(db: str, *, create: bool) -> Client:
    """A client for `db`. A directory that holds no database is made only if `create` is set."""
    if is_url(db):
        return _server(db)
    if not db.strip() or re.match(r"\w+://|[\w.-]+:[0-9]+$", db):
        raise InputError(f"--db: expected a directory or a URL such as http://host:8123, got {shown(db)!r}")
    return _embedded(Path(db).expanduser(), create)


def cause_of(error: BaseException) -> str:
    """The innermost reason for a failed request, on one line."""
    while deeper := error.__cause__ or getattr(error, "reason", None):
        if not isinstance(deeper, BaseException):
            break
        error = deeper
    return " ".join((getattr(error, "strerror", None) or str(error)).split())[:400]


def _server(db: str) -> Client:
    try:
        url = urlsplit(db)
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host:
        raise InputError(f"--db: expected a URL such as http://host:8123, got {shown(db)!r}")
    user = unquote(url.username or "") or secret("HOPLENS_DB_USERNAME") or "default"
    try:
        return clickhouse_connect.get_client(
            interface=url.scheme,
            host=f"[{host}]" if ":" in host else host,
            port=port,
            proxy_path=url.path.strip("/"),
            username=user,
            password=unquote(url.password or "") or secret("HOPLENS_DB_PASSWORD") or "",
            ca_cert=file_named_by("HOPLENS_DB_CA_FILE"),
            # A session allows one query at a time, and stays locked after a request that timed out.
            autogenerate_session_id=False,
            client_name="hoplens",
            # Without a pool of its own, the client would send even this through an HTTP_PROXY.
            pool_mgr=default_pool_manager() if url.scheme == "http" and host in _LOOPBACK else None,
        )
    except ClickHouseError as error:
        if getattr(error, "code", None) in _LOGIN_CODES:
            raise InputError(
                f"ClickHouse at {shown(db)} refused the login of {user!r}. "
                "Check HOPLENS_DB_USERNAME and HOPLENS_DB_PASSWORD, or the password in the URL"
            ) from None
        cause = cause_of(error)
        hint = "HOPLENS_DB_CA_FILE" if "CERTIFICATE" in cause else "--db, which needs the HTTP(S) port"
        raise InputError(f"cannot reach ClickHouse at {shown(db)}: {cause}. Check {hint}") from None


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
    lift_old_default(path)
    try:
        return clickhouse_connect.get_client(interface="chdb", path=str(path.resolve()))
    except ClickHouseError as error:
        if "Cannot lock file" in str(error):
            raise InputError(
                f"{path}: another process has this database open. An embedded database serves one process "
                "at a time: wait for that one to end, or give another --db"
            ) from error
        raise InputError(f"{path}: cannot open the database: {error}") from error
