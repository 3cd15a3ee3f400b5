"""ClickHouse's HTTP interface in front of the embedded engine. For labs and tests only.

Whoever has the password can read and write this user's files, so it listens on loopback alone.
"""

import asyncio
import base64
import hmac
import os
import re
import ssl
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import chdb
import pyarrow as pa
from aiohttp import web

from hoplens.lab.database import USER
from hoplens.lab.process import LOOPBACK
from hoplens_sql.ddl import quote

_MAX_BODY_BYTES = 1 << 30
# These steer the HTTP exchange. The engine would refuse or misread them as settings.
_TRANSPORT = re.compile(
    r"query|query_id|database|default_format|user|password|role|quota_key|session_\w+|param_\w+|buffer_size"
    r"|(de)?compress|wait_end_of_query|client_protocol_version|\w*http_\w+"
)
_INSERT = re.compile(
    rb"\s*(INSERT\s+INTO\s+(?:(?!\b(?:SELECT|VALUES)\b).){1,20000}?)"
    rb"(\sSETTINGS\s.*?)?\s+FORMAT\s+(\w+)[ \t]*\n?",
    re.IGNORECASE | re.DOTALL,
)
_FORMAT = re.compile(r"\sFORMAT\s+(\w+)[\s;]*$", re.IGNORECASE)


class Front:
    def __init__(self, path: str, password: str) -> None:
        self._path = path
        self._login = f"{USER}:{password}".encode()
        self._threads = ThreadPoolExecutor(4)
        # The engine lives as long as one connection does.
        self._keeper = chdb.connect(path)

    async def handle(self, request: web.Request) -> web.Response:
        if request.path == "/ping":
            return web.Response(text="Ok.\n")
        if not hmac.compare_digest(_login_of(request), self._login):
            return _failure("Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)", 403)
        options = dict(request.query)
        for name in ("Database", "Format"):
            if value := request.headers.get(f"X-ClickHouse-{name}"):
                options.setdefault("database" if name == "Database" else "default_format", value)
        if request.content_type == "multipart/form-data":
            options |= {name: str(value) for name, value in (await request.post()).items()}
            body = b""
        else:
            body = await request.read()
        encoding = request.headers.get("Content-Encoding", "identity")
        try:
            loop = asyncio.get_running_loop()
            reply = await loop.run_in_executor(self._threads, self._run, options, body, encoding)
        except Exception as error:  # The engine raises RuntimeError, and each decoder its own kind.
            return _failure(str(error), 500)
        return web.Response(body=reply, headers={"X-ClickHouse-Timezone": "UTC"})

    async def close(self, _app: web.Application) -> None:
        self._threads.shutdown()
        self._keeper.close()

    def _run(self, options: Mapping[str, str], body: bytes, encoding: str) -> bytes:
        if encoding != "identity":
            body = pa.input_stream(pa.py_buffer(body), compression=encoding).read()
        text = options["query"].encode() + b"\n" + body if "query" in options else body
        parameters = {name[6:]: value for name, value in options.items() if name.startswith("param_")}
        settings = [f"{_name(k)} = {quote(v)}" for k, v in options.items() if not _TRANSPORT.fullmatch(k)]
        with chdb.connect(self._path) as connection:
            if database := options.get("database"):
                connection.query(f"USE {_name(database)}")
            if settings:
                connection.query(f"SET {', '.join(settings)}")
            if insert := _INSERT.match(text):
                head, own_settings, data_format = (part.decode() for part in insert.groups(b""))
                with tempfile.NamedTemporaryFile() as data:
                    data.write(memoryview(text)[insert.end() :])
                    data.flush()
                    connection.query(
                        f"{head} FROM INFILE {quote(data.name)}{own_settings} FORMAT {data_format}"
                    )
                return b""
            statement = text.decode()
            named = _FORMAT.search(statement)
            output_format = named[1] if named else options.get("default_format", "TabSeparated")
            return bytes(connection.query(statement, output_format, params=parameters).bytes())


def _login_of(request: web.Request) -> bytes:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme == "Basic":
        try:
            return base64.b64decode(token)
        except ValueError:
            return b""
    user = request.headers.get("X-ClickHouse-User") or request.query.get("user", "")
    password = request.headers.get("X-ClickHouse-Key") or request.query.get("password", "")
    return f"{user}:{password}".encode(errors="replace")


def _name(text: str) -> str:
    if not re.fullmatch(r"\w+", text):
        raise ValueError(f"Code: 36. DB::Exception: {text!r} is not a name. (BAD_ARGUMENTS)")
    return f"`{text}`"


def _failure(message: str, status: int) -> web.Response:
    code = re.search(r"Code: (\d+)", message)
    headers = {"X-ClickHouse-Exception-Code": code[1] if code else "1001"}
    return web.Response(status=status, text=message, headers=headers)


def main(path: str, port: str, pem: str | None = None) -> None:
    front = Front(path, os.environ["HOPLENS_DB_PASSWORD"])
    app = web.Application(
        client_max_size=_MAX_BODY_BYTES, handler_args={"auto_decompress": False, "max_line_size": 1 << 20}
    )
    app.router.add_route("*", "/{path:(ping)?}", front.handle)
    app.on_cleanup.append(front.close)
    context = None
    if pem is not None:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(pem)
    web.run_app(app, host=LOOPBACK, port=int(port), ssl_context=context, access_log=None, print=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
